"""Bindings stay correct when the scene is edited, through the writer or directly through ovstage."""

import gc
import weakref

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, read_attribute
from tests.stage.scenes import asset, load, material, numbers, prims_of, query_of, texts, worlds, xform

pytestmark = pytest.mark.ovstage

BODIES = ["/Env/A", "/Env/B"]
PROP = asset('def Xform "Asset" {\ndef Sphere "Prop" {\n}\n}')


def usda(scale=3):
    bodies = xform("A", kind="Cube", scale=scale) + 'def Cube "B" {\n}\n'
    return "#usda 1.0\n" + xform("Env", bodies + material("/Env/Red"), x=100, scale=2)


def at(*xs):
    return wp.array([[x, 0, 0, 0, 0, 0, 1] for x in xs], wp.transform)


@pytest.fixture
def scene(stage, writer):
    load(stage, writer, usda())
    return writer


@pytest.fixture
def population(stage):
    from ovstage import population

    return population


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("edit", ["resync", "reload", "reload, not waited for", "left for spawn", "flag", "own flag"])
def test_poses_stay_world_poses_with_the_present_scale(edit, sealed, scene, stage, population):
    bodies = scene.bind_poses(BODIES)
    bodies.write(at(1, 1))
    if sealed:
        scene.commit()
    if edit.startswith("reload"):
        loading = population.open_usd_from_string_async(stage, usda(5), scene.ordinal)
        assert edit != "reload" or loading.wait()
    elif edit == "flag":
        scene.set(BODIES, "omni:resetXformStack", False)
    elif edit == "own flag":
        with query_of(stage, BODIES) as query:
            stage.write_attribute(
                query, "omni:resetXformStack", scene.ordinal, np.zeros(2, bool), is_array=False
            ).wait()
    else:
        population.add_usd_reference_from_string(stage, PROP, "/Env")
        population.apply_usd_changes(stage, scene.ordinal) if edit == "resync" else scene.spawn(["/Other"], PROP)
    bodies.write(at(2, 3))
    scene.commit()
    found = worlds(stage, BODIES)
    assert (found[:, 3, 0].tolist(), found[:, 0, 0].tolist()) == ([2, 3], [10 if "reload" in edit else 6, 2])


def test_given_scales_outlast_a_reload(scene, stage):
    bodies = scene.bind_poses(BODIES, scales=7)
    bodies.write(at(1, 1))
    load(stage, scene, usda(-5))
    bodies.write(at(2, 3))
    scene.commit()
    assert worlds(stage, BODIES)[:, [0, 3], 0].tolist() == [[7, 2], [7, 3]]


@pytest.mark.parametrize("by", ["remove", "ovstage", "inside the block"])
def test_no_write_recreates_a_removed_prim_and_other_bindings_still_work(by, scene, stage, device):
    poses, other = scene.bind_poses(BODIES), scene.bind_poses(BODIES[:1])
    sizes, made = scene.bind(BODIES, "size", wp.float64), scene.bind(BODIES, "mass", float, must_exist=False, slots=0)
    scene.set(BODIES, "size", 3.0)
    if by == "remove":
        scene.remove(BODIES[1:])
    elif by == "ovstage":
        with query_of(stage, BODIES[1:]) as query:
            stage.delete_attributes(query, [], scene.ordinal).wait()
    else:
        with pytest.raises(ValueError, match="'/Env/B'"), map_attribute_for_warp_writes(sizes, device):
            scene.remove(BODIES[1:])
    for write in (
        lambda: poses.write(at(1, 2)),
        lambda: scene.set(BODIES, "size", 4.0),
        lambda: write_attribute_from_warp(sizes, wp.ones(2, wp.float64), device, wait=False),
        lambda: write_attribute_from_warp(made, wp.ones(2), device),
    ):
        with pytest.raises(ValueError, match="'/Env/B'"):
            write()
    other.write(at(9))
    scene.commit()
    assert "/Env/B" not in prims_of(stage)
    assert worlds(stage, BODIES[:1])[0, 3, 0] == 9

    scene.spawn(BODIES[1:], asset(xform("Asset", kind="Cube", scale=4)))
    with pytest.raises(RuntimeError, match=r"commit\(\) first"):
        poses.write(at(1, 2))
    scene.commit()
    poses.write(at(1, 2))
    with map_attribute_for_warp_writes(sizes, device) as values:
        assert values.numpy().tolist() == [3, 2]
    scene.commit()
    assert worlds(stage, BODIES)[:, [0, 3], 0].tolist() == [[6, 1], [8, 2]]


@pytest.mark.parametrize("edit", ["reload", "write", "token", "batch"])
def test_a_mapped_buffer_starts_with_values_that_the_application_wrote_through_ovstage(edit, scene, stage, device):
    import ovstage

    sizes, twos = scene.bind(BODIES, "size", wp.float64), np.full(2, 2.0)
    write_attribute_from_warp(sizes, wp.full(2, 7.0, wp.float64), device)
    scene.commit()
    with query_of(stage, BODIES) as query, ovstage.PathDictionary(stage) as names:
        if edit == "reload":
            load(stage, scene, usda())
        elif edit == "batch":
            stage.write_attributes(query, iter([ovstage.WriteDesc("size", twos, is_array=False)]), scene.ordinal).wait()
        else:
            name = "size" if edit == "write" else names.intern_token("size")
            stage.write_attribute(query, attribute=name, ordinal=scene.ordinal, tensors=twos, is_array=False).wait()
    scene.commit()
    with map_attribute_for_warp_writes(sizes, device) as values:
        assert values.numpy().tolist() == [2, 2]


@pytest.mark.parametrize("wait", [True, False])
def test_a_frame_that_only_clones_or_hides_updates_world_matrices_and_visibility(wait, scene, stage):
    stage.clone("/Env/A", ["/Loose"], scene.ordinal)
    scene.commit(wait=wait)
    scene.flush()
    assert worlds(stage, ["/Loose"])[0, [0, 3], 0].tolist() == [3, 0]
    for visibility in ("invisible", "inherited"):
        scene.set(["/Env"], "visibility", visibility)
        scene.commit(wait=wait)
        scene.flush()
        assert numbers(stage, ["/Env/A", "/Loose"], "_worldVisibility") == [[visibility == "inherited"], [True]]
    scene.set(["/Env/A"], "omni:resetXformStack", True)
    scene.commit()
    assert worlds(stage, ["/Env/A"])[0, 3, 0] == 0


def test_a_clone_that_was_sealed_before_the_writer_was_made_has_its_own_scale(stage, device, population):
    population.open_usd_from_string(stage, usda(), 1)
    stage.clone("/Env/A", ["/Loose"], 1)
    stage.advance_write_floor(1).wait()
    with StageWriter(stage, device) as writer:
        writer.bind_poses(["/Loose"]).write(at(1))
        writer.commit()
    assert worlds(stage, ["/Loose"])[0, 0, 0] == 3


def test_an_earlier_ordinal_is_refused_once_usd_has_changed_the_stage(scene, stage, device, population):
    assert read_attribute(stage, BODIES, "size", device, ordinal=1).numpy().tolist() == [2, 2]
    population.update_from_usd_time(stage, scene.ordinal, 1.0)
    with pytest.raises(RuntimeError, match="newer than ordinal 1"):
        read_attribute(stage, BODIES, "size", device, ordinal=1)


@pytest.mark.parametrize("first", ["binding", "input"])
@pytest.mark.parametrize("env", ["/Env", "/Copy", "/CopyOfCopy"])
def test_a_material_that_nothing_bound_is_loaded_when_it_is_used(env, first, scene, stage, device):
    stage.clone("/Env", ["/Copy"], scene.ordinal)
    stage.clone("/Copy", ["/CopyOfCopy"], scene.ordinal)
    scene.commit()
    before, shader = prims_of(stage), [f"{env}/Red/Surface"]
    steps = [
        lambda: scene.set([f"{env}/A"], "material:binding", f"{env}/Red"),
        lambda: scene.set(shader, "inputs:diffuseColor", (0, 1, 0)),
    ]
    for step in steps if first == "binding" else steps[::-1]:
        step()
    scene.set(shader, "inputs:metallic", 1)
    scene.commit()
    assert texts(stage, shader, "info:id") == [["UsdPreviewSurface"]]
    colour, metallic = (
        read_attribute(stage, shader, f"inputs:{name}", device) for name in ("diffuseColor", "metallic")
    )
    assert (colour.dtype, colour.numpy().tolist(), metallic.dtype) == (wp.vec3f, [[0, 1, 0]], wp.float32)
    assert prims_of(stage) == before
    with pytest.raises(TypeError, match=r"Write 1\.0 for a float"):
        scene.set(shader, "inputs:sheen", 1)


def test_a_material_that_is_missing_or_cannot_be_loaded_is_refused(stage, device, population):
    population.open_usd_from_string(stage, usda(), 1)
    stage.clone("/Env", ["/Copy"], 1)
    with StageWriter(stage, device) as writer:
        writer.commit()
        before = prims_of(stage)
        for target, said in {"/Env/Blue": "missing", "/Env": "Expected a Material", "/Copy/Red": "nothing of"}.items():
            with pytest.raises(ValueError, match=said):
                writer.set(BODIES, "material:binding", target)
        assert prims_of(stage) == before


def test_watching_a_stage_does_not_keep_it_alive(device):
    import ovstage

    stage = ovstage.Stage("scene")
    StageWriter(stage, device).close()
    gc.collect()
    reference = weakref.ref(stage)
    stage.destroy()
    del stage
    assert reference() is None


def test_a_mock_on_the_class_still_gets_the_applications_calls(scene, stage, mocker):
    clone = mocker.patch.object(type(stage), "clone_async")
    stage.clone_async("/Env", target_paths=iter(["/Copy"]), ordinal=2)
    clone.assert_called_once_with("/Env", target_paths=["/Copy"], ordinal=2)


@pytest.mark.parametrize("by", ["set", "binding", "ovstage"])
def test_a_reset_flag_takes_effect_in_its_frame_whoever_writes_it(by, scene, stage, device):
    flag = "omni:resetXformStack"
    if by == "set":
        scene.set(BODIES[:1], flag, True)
    elif by == "binding":
        write_attribute_from_warp(scene.bind(BODIES[:1], flag, wp.bool), wp.ones(1, wp.bool), device)
    else:
        with query_of(stage, BODIES[:1]) as query:
            stage.write_attribute(query, flag, scene.ordinal, np.ones(1, bool), is_array=False).wait()
    scene.set(BODIES[1:], "omni:xform", np.eye(4))  # on ovstage 0.2, this applies only that prim's flag
    scene.commit()
    assert worlds(stage, BODIES)[:, 3, 0].tolist() == [0, 100]
