"""Bounds, normals and lengths of geometry that deforms."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device import renderer_config, write_attribute_from_warp
from ovrtx_device.stage import StageWriter
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.stage.scenes import asset, load, numbers, xform

pytestmark = pytest.mark.ovstage

MESH = """def Mesh "Asset" {
    point3f[] points = [(0, 0, 0), (1, 0, 0), (0, 1, 0)]
    int[] faceVertexCounts = [3]
    int[] faceVertexIndices = [0, 1, 2]
    normal3f[] normals = [(0, 0, 1), (0, 0, 1), (0, 0, 1)]
    normal3f[] primvars:normals = [(0, 0, 1)] (interpolation = "faceVarying")
    int[] primvars:normals:indices = [0, 0, 0]
}
"""
SCENE = f"""#usda 1.0
{MESH.replace("Asset", "Flag")}
{MESH.replace("Asset", "Wall")}
def BasisCurves "Rope" {{
    point3f[] points = [(0, 0, 0), (1, 1, 1)]
    int[] curveVertexCounts = [2]
}}
def PointInstancer "Sand" {{
    point3f[] positions = [(0, 0, 0), (1, 0, 0)]
    quath[] orientations = [(1, 0, 0, 0), (1, 0, 0, 0)]
    int[] protoIndices = [0, 0]
    rel prototypes = [</Sand/Grain>]
    {xform("Grain", xform("Shape", kind="Cube"))}
}}
"""


@pytest.fixture
def scene(stage, writer):
    load(stage, writer, SCENE)
    return writer


def publish(writer, path, attribute, count, device, dtype=wp.vec3f):
    write_attribute_from_warp(writer.bind([path], attribute, dtype, [count]), wp.ones(count, dtype), device)


@pytest.mark.parametrize("by", ["binding", "set"])
@pytest.mark.parametrize(("path", "attribute", "count"), [("/Flag", "points", 3), ("/Sand", "positions", 2)])
def test_bounds_cover_what_was_written_also_after_a_reload(path, attribute, count, by, scene, stage, device):
    binding, far = scene.bind([path], attribute, wp.vec3f, [count]), wp.full(count, wp.vec3f(5e5))
    for _ in range(2):
        write_attribute_from_warp(binding, far, device) if by == "binding" else scene.set(
            [path], attribute, far.numpy()
        )
        scene.commit()
        for name in ("extent", "_worldExtent"):
            moved, still = numbers(stage, [path, "/Wall"], name)
            assert (max(moved[:3]) < 0, min(moved[3:]) > 5e5, still) == (True, True, [0, 0, 0, 1, 1, 0])
        load(stage, scene, SCENE)


@pytest.mark.parametrize("published", [None, "normals", "primvars:normals"])
def test_a_deformed_mesh_keeps_only_the_normals_that_are_published(published, scene, stage, device):
    publish(scene, "/Flag", "points", 3, device)
    if published:
        publish(scene, "/Flag", published, 3, device)
    scene.commit()
    for name in ("normals", "primvars:normals"):
        assert numbers(stage, ["/Flag"], name) == [[1] * 9 if name == published else None]
    assert numbers(stage, ["/Wall"], "primvars:normals") == [[0, 0, 1]]


def test_an_extent_that_is_published_is_kept(scene, stage, device):
    scene.set(["/Flag"], "extent", (-2, -2, -2, 2, 2, 2))
    publish(scene, "/Flag", "points", 3, device)
    scene.commit()
    assert numbers(stage, ["/Flag"], "extent") == [[-2, -2, -2, 2, 2, 2]]


def test_a_steady_frame_reads_nothing_and_writes_only_the_points(scene, stage, device, mocker):
    binding = scene.bind(["/Flag"], "points", wp.vec3f, [3])
    spies = [mocker.spy(stage, name) for name in ("read_attributes", "write_attribute", "delete_attributes")]
    for _ in range(2):
        mocker.resetall()
        write_attribute_from_warp(binding, wp.ones(3, wp.vec3f), device)
        scene.commit()
    assert [spy.call_count for spy in spies] == [0, 1, 0]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("completed_by", ["points", "faces"])
@pytest.mark.parametrize("mesh", ["/Flag", "/Spawned"])
def test_too_few_points_are_refused_and_the_frame_can_be_completed(mesh, completed_by, wait, scene, stage, device):
    scene.spawn(["/Spawned"], asset(MESH))
    binding = scene.bind([mesh], "points", wp.vec3f, [3])
    binding.resize([2])
    write_attribute_from_warp(binding, wp.ones(2, wp.vec3f), device)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'{mesh}' has 2 points, and its faceVertexIndices need 3"):
            scene.commit(wait=wait)
    assert write_floor(stage) == 1
    scene.set([mesh], "faceVertexIndices", [0, 1, 1]) if completed_by == "faces" else publish(
        scene, mesh, "points", 4, device
    )
    scene.commit()
    assert numbers(stage, [mesh], "points") == [[1] * (6 if completed_by == "faces" else 12)]


@pytest.mark.parametrize("slots", [0, 2])
def test_faces_and_curves_that_outgrow_their_points_are_refused(slots, scene, device):
    faces = scene.bind(["/Flag"], "faceVertexIndices", int, [3], slots=slots)
    write_attribute_from_warp(faces, wp.array([0, 1, 2], int), device)
    scene.commit()
    write_attribute_from_warp(faces, wp.array([0, 1, 3], int), device)
    with pytest.raises(ValueError, match="has 3 points, and its faceVertexIndices need 4"):
        scene.commit()
    publish(scene, "/Flag", "points", 4, device)
    scene.set(["/Rope"], "curveVertexCounts", [2, 2])
    with pytest.raises(ValueError, match="'/Rope' has 2 points, and its curveVertexCounts need 4"):
        scene.commit()
    scene.remove(["/Rope"])
    assert scene.commit() == 3


def test_an_instancers_arrays_must_agree(scene, stage, device):
    publish(scene, "/Sand", "positions", 5, device)
    with pytest.raises(ValueError, match="'/Sand' has 5 positions and 2 protoIndices"):
        scene.commit()
    scene.set(["/Sand"], "protoIndices", np.zeros(5, int))
    with pytest.raises(ValueError, match="5 positions and 2 orientations"):
        scene.commit()
    publish(scene, "/Sand", "orientations", 5, device, wp.quath)
    scene.set(["/Sand"], "scales", np.ones((4, 3)))
    with pytest.raises(ValueError, match="5 positions and 4 scales"):
        scene.commit()
    scene.set(["/Sand"], "scales", [])
    assert scene.commit() == 2


@pytest.mark.parametrize("path", ["/Sand/Grain", "/Sand/Grain/Shape"])
def test_the_error_for_a_renamed_prototype_says_where_it_is(path, scene):
    with pytest.raises(ValueError, match=r"renames the prototypes.* at '/Sand/proto0/Shape'"):
        scene.set([path], "primvars:displayColor", (0, 1, 0))
    scene.set(["/Sand/proto0/Shape"], "primvars:displayColor", (0, 1, 0))


def test_flush_updates_normals_and_visibility_for_an_application_that_seals_by_itself(scene, stage, device):
    scene.ordinal = 2
    publish(scene, "/Flag", "points", 2, device)
    scene.flush()  # in the middle of the frame
    publish(scene, "/Flag", "points", 3, device)
    scene.set(["/Wall"], "visibility", "invisible")
    scene.flush()
    stage.advance_write_floor(2).wait()
    assert numbers(stage, ["/Flag"], "primvars:normals") + numbers(stage, ["/Wall"], "_worldVisibility") == [None, [0]]


def test_flush_writes_nothing_after_the_application_has_sealed_the_frame(scene, stage, mocker):
    stage.clone("/Wall", ["/Copy"], scene.ordinal)
    stage.advance_write_floor(scene.ordinal).wait()
    write = mocker.spy(stage, "write_attribute")
    scene.flush()
    assert write.call_count == 0


def test_the_error_for_a_removed_prim_is_unchanged_by_an_unsealed_instancer_clone(scene, stage):
    wall = scene.bind_poses(["/Wall"])
    stage.clone("/Sand", ["/MoreSand"], scene.ordinal)
    scene.remove(["/Wall"])
    with pytest.raises(ValueError, match=r"'/Wall'\. It was removed"):
        wall.write(wp.zeros(1, wp.transform))


@pytest.mark.parametrize("seal", ["commit", "flush"])
@pytest.mark.parametrize(
    ("version", "options", "path", "is_refused"),
    [
        ("0.5.1", {}, "/Sand", True),
        ("0.6", {}, "/Sand", True),
        ("0.6", {}, "/Rope", False),
        ("0.6", {"read_gpu_transforms": False}, "/Sand", False),
        ("0.6", {"read_gpu_transforms": True}, "/Sand", False),
        ("0.7", {}, "/Sand", False),
    ],
)
def test_instances_that_ovrtx_might_not_move_are_refused(version, options, path, is_refused, seal):
    with simulated_gpus() as gpus, ovrtx_doubles(version) as doubles:
        device = gpus.devices[0]
        renderer_config(device, **options)
        with doubles.ovstage.Stage() as stage, StageWriter(stage, device) as writer:
            load(stage, writer, SCENE)
            publish(writer, path, "positions" if path == "/Sand" else "points", 2, device)
            if is_refused:
                with pytest.raises(RuntimeError, match=r"instances of '/Sand'.*read_gpu_transforms=False"):
                    getattr(writer, seal)()
                renderer_config(device, read_gpu_transforms=False)
            assert writer.commit() == 2
