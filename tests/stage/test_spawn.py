"""Spawning and removing prims, on real ovstage."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import warp as wp

from ovrtx_device import ClosedError, map_attribute_for_warp_writes
from ovrtx_device._core.device import adapt
from ovrtx_device.stage import read_attribute
from tests.stage.scenes import asset, load, material, numbers, prims_of, texts, worlds, xform

pytestmark = pytest.mark.ovstage

SCENE = "#usda 1.0\n" + xform("env_0", xform("Arm", xform("Shape", kind="Cube")), x=20, scale=2)
CRATE = asset(xform("Asset", xform("Lid", kind="Cube", x=1), x=3, scale=0.5))
ARMS = ["/env_0/Arm", "/env_1/Arm"]


@pytest.fixture
def scene(stage, writer):
    load(stage, writer, SCENE)
    stage.clone("/env_0", ["/env_1", "/env_10"], writer.ordinal)
    writer.commit()
    return writer


def at(*xs):
    return wp.array([[x, 0, 0, 0, 0, 0, 1] for x in xs], wp.transform)


@pytest.mark.parametrize("given", ["text", "text with a byte order mark", "str", "Path", "relative"])
def test_a_prim_appears_under_a_clone_and_nothing_else_changes(given, scene, stage, tmp_path, monkeypatch):
    (file := tmp_path / "my crate @1.usda").write_text(CRATE)
    monkeypatch.chdir(tmp_path)
    usd = {"text": "\n" + CRATE, "str": str(file), "Path": file, "relative": file.name}.get(given, "\ufeff" + CRATE)
    scene.bind_poses(ARMS).write(at(1, 2))
    before, crates = prims_of(stage), ["/env_0/Crate", "/env_1/Crate", "/Crate"]
    scene.spawn(crates, usd)
    scene.commit()
    lids = [f"{path}/Lid" for path in crates]
    assert prims_of(stage) == before | {*crates, *lids}
    assert worlds(stage, ARMS + lids)[:, 3, 0].tolist() == [1, 2, 27, 27, 3.5]
    assert worlds(stage, lids)[:, 0, 0].tolist() == [1, 1, 0.5]


def test_remove_takes_what_is_below_and_no_neighbour_with_a_longer_name(scene, stage):
    scene.spawn(["/env_1/Arm/Crate"], CRATE)
    before = prims_of(stage)
    scene.remove(["/env_1", "/env_1/Arm", "/env_0/Arm"])
    scene.commit()
    assert prims_of(stage) == {path for path in before if not f"{path}/".startswith(("/env_1/", "/env_0/Arm/"))}
    scene.spawn(["/env_1"], CRATE)
    scene.commit()
    assert "/env_0/Arm" not in prims_of(stage)


@pytest.mark.parametrize(
    ("paths", "usd", "said"),
    [
        (["/New"], "missing.usda", "no such file"),
        (["/New"], 'def Cube "A" {\n}', "starts with '#usda 1.0'"),
        (["/New"], "#usda 1.0\ndef Cube {", "cannot read the text as USD"),
        (["/New"], __file__, "cannot read .*test_spawn.py' as USD"),
        (["/New"], '#usda 1.0\ndef Cube "A" {\n}', "default prim"),
        (["/New"], asset('def Cube "Other" {\n}'), "default prim"),
        (["/New", "/env_1/Arm"], CRATE, "a prim at '/env_1/Arm' already"),
        (["/New", "/env_2/Crate"], CRATE, "'/env_2'. It would be the parent"),
        (["/New", "/New"], CRATE, "each prim path once"),
        (["New"], CRATE, "absolute prim path"),
    ],
)
def test_a_refused_spawn_changes_nothing(paths, usd, said, scene, stage):
    before = prims_of(stage)
    with pytest.raises(ValueError, match=said):
        scene.spawn(paths, usd)
    scene.commit()
    assert prims_of(stage) == before
    scene.spawn(["/New"], CRATE)
    assert prims_of(stage) == before | {"/New", "/New/Lid"}


def test_a_refused_remove_removes_nothing(scene, stage):
    before = prims_of(stage)
    with pytest.raises(ValueError, match="'/env_2'"):
        scene.remove(["/env_1", "/env_2"])
    scene.ordinal = 1
    for call in (lambda: scene.remove(["/env_1"]), lambda: scene.spawn(["/New"], CRATE)):
        with pytest.raises(RuntimeError, match="Ordinal 1 is sealed"):
            call()
    scene.close()
    with pytest.raises(ClosedError):
        scene.remove(["/env_1"])
    assert prims_of(stage) == before


def test_an_empty_stage_takes_a_spawn(writer, stage):
    writer.spawn(["/Crate"], CRATE)
    writer.commit()
    assert worlds(stage, ["/Crate/Lid"])[0, 3, 0] == 3.5


@pytest.mark.parametrize("root", ["", "instanceable = true"])
def test_instances_keep_their_geometry(root, scene, stage, device):
    def instance(name, of):
        return f'def Xform "{name}" (\ninstanceable = true\nreferences = </{of}>\n) {{\n}}\n'

    parts = xform("Outer", instance("Bolt", "Inner")) + xform("Inner", xform("Head", kind="Sphere"))
    before = prims_of(stage)
    scene.spawn(["/env_1/Tool"], asset(f'def Xform "Asset" ({root}) {{\n{instance("Link", "Outer")}}}\n{parts}'))
    scene.commit()
    assert read_attribute(stage, ["/env_1/Tool/Link/Bolt/Head"], "radius", device).numpy().tolist() == [1]
    scene.remove(["/env_1/Tool"])
    assert prims_of(stage) == before


def test_a_spawned_prim_has_its_materials_bound_or_not(scene, stage):
    cube = 'def Cube "Box" (prepend apiSchemas = ["MaterialBindingAPI"]) {\nrel material:binding = </Asset/Used>\n}\n'
    before = prims_of(stage)
    scene.spawn(["/env_1/A"], asset(xform("Asset", cube + material("/Asset/Used") + material("/Asset/Spare"))))
    scene.commit()
    assert texts(stage, ["/env_1/A/Box"], "material:binding", "path_to_string") == [["/env_1/A/Used"]]
    shaders = ["/env_1/A/Used/Surface", "/env_1/A/Spare/Surface"]
    assert numbers(stage, shaders, "inputs:diffuseColor") == [[1, 0, 0]] * 2
    assert len(prims_of(stage) - before) == 6


def test_a_spawn_between_two_blocks_of_a_frame_loses_neither(scene, stage, device):
    sizes = scene.bind(["/env_0/Arm/Shape", "/env_1/Arm/Shape"], "size", wp.float64)
    for index in range(2):
        with map_attribute_for_warp_writes(sizes, device) as values:
            values[index : index + 1].fill_(5.0 + index)
        scene.spawn([f"/Crate_{index}"], CRATE)
        scene.remove([f"/Crate_{index}"])
    scene.commit()
    assert numbers(stage, ["/env_0/Arm/Shape", "/env_1/Arm/Shape"], "size") == [[5], [6]]


@pytest.mark.slow
def test_repeated_spawning_and_removing_leaks_no_python_memory(scene, device):
    arms = scene.bind_poses(ARMS)

    def play(rounds):
        for number in rounds:
            path = f"/env_1/Spray_{number}"
            scene.spawn([path], asset('def Points "Asset" {\n}'))
            scene.commit()
            scene.bind_poses([path]).write(at(number))
            scene.set([path], "points", np.zeros((3, 3)))
            arms.write(at(1, 2))
            scene.commit()
            scene.remove([path])
        adapt(device).recorded_launches.clear()  # a cache of 256 at most
        sys._clear_type_cache()  # Python's type cache keeps the names of attributes that were looked up
        gc.collect()
        ours = [
            tracemalloc.Filter(True, name) for name in ("*/ovrtx_device/stage/*", "*/ovrtx_device/_core/*", __file__)
        ]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start()
    try:
        warm = play(range(60))
        assert play(range(60, 260)) - warm < 10_000  # leaking only each path's text would come to 14,000 bytes
    finally:
        tracemalloc.stop()
