"""The checks at bind time against writes that real ovstage would reject later, or accept and ignore."""

import warnings

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, write_attribute_from_warp
from tests.stage.scenes import CAMERAS, CUBES, ROOM, add_ball, load, numbers

pytestmark = pytest.mark.ovstage


@pytest.mark.parametrize(
    ("paths", "arguments", "said"),
    [
        (CAMERAS, ("focallength", float), "Did you mean 'focalLength'"),
        (CAMERAS, ("focalLenght", float), "Did you mean 'focalLength'"),
        (CAMERAS, ("focal_length", float), "Did you mean 'focalLength'"),
        (CUBES, ("omni:xfrom", wp.mat44d), "Did you mean 'omni:xform'"),
        (CUBES, ("onmi:xform", wp.mat44d), "Did you mean 'omni:xform'"),
        (["/Room/bare"], ("displayColor", wp.vec3f, [1]), "Did you mean 'primvars:displayColor'"),
        (["/Room/sky"], ("intensity", float), "Did you mean 'inputs:intensity'"),
        (CUBES, ("xformOp:translate", wp.vec3d), "would move nothing"),
        (["/Room/bare"], ("primvars:displayColor", wp.vec3f), "with sizes="),
        (["/Room/bare"], ("primvars:displayColor", wp.vec3ub, [1]), "an array of vec3fs, which renderers read"),
        (CUBES, ("omni:resetXformStack", wp.uint8), "as one bool"),
        (CUBES, ("omni:resetXformStack", wp.bool, [1, 1]), "as one bool"),
    ],
)
def test_an_attribute_that_would_do_nothing_is_refused(paths, arguments, said, room):
    with pytest.raises((TypeError, ValueError), match=said):
        room.bind(paths, *arguments)


def test_custom_allows_a_name_that_looks_misspelled(room, stage, device):
    write_attribute_from_warp(room.bind(CAMERAS, "focalLengths", float, custom=True), wp.ones(2), device)
    room.set(CAMERAS, "fStops", 2.0, custom=True)
    room.commit()
    assert [numbers(stage, CAMERAS, name) for name in ("focalLengths", "fStops")] == [[[1], [1]], [[2], [2]]]


def test_a_missing_prim_is_refused_on_a_scene_and_made_on_an_empty_stage(writer, stage, device):
    for path in ("/first", "/second"):
        write_attribute_from_warp(writer.bind([path], "mass", float), wp.ones(1), device)
        writer.commit()
    assert numbers(stage, ["/first", "/second"], "mass") == [[1], [1]]
    with pytest.raises(ValueError, match="'/third'"):
        writer.bind(["/third"], "mass", float, must_exist=True)
    load(stage, writer, ROOM)
    with pytest.raises(ValueError, match=r"'/Room/Box'.* must_exist=False"):
        writer.bind(["/Room/box", "/Room/Box"], "mass", float)


@pytest.mark.parametrize(
    "attribute", ["temperature", "primvars:st1", "sim:points", "velocities", "omni:scenePartition"]
)
def test_a_new_user_defined_attribute_is_accepted(attribute, room, stage, device):
    with warnings.catch_warnings(action="error"):
        write_attribute_from_warp(room.bind(["/Room/flag"], attribute, float, [1]), wp.ones(1), device)
    room.commit()
    assert numbers(stage, ["/Room/flag"], attribute) == [[1]]


@pytest.mark.parametrize(
    ("paths", "arguments", "said"),
    [
        (CAMERAS, ("focalLength", wp.float64), "as one float32, which the stage holds; found one float64"),
        (CAMERAS, ("focalLength", float, [1, 1]), "with no sizes="),
        (CUBES, ("primvars:displayColor", wp.vec3f), "an array of vec3f.* with sizes="),
        (CUBES, ("extent", wp.vec3f, [2, 2]), "float64"),
        (CUBES, ("visibility", wp.bool), r"writer\.set"),
        *((CUBES, ("mine", dtype), "cannot store") for dtype in (wp.int8, wp.int16, wp.uint16, wp.vec3s)),
    ],
)
def test_a_type_that_the_stage_would_refuse_is_refused_at_once(paths, arguments, said, room, stage, mocker):
    made, released = mocker.spy(stage, "query_from_path_list"), mocker.spy(stage, "release_query")
    with pytest.raises(TypeError, match=said):
        room.bind(paths, *arguments)
    assert made.call_count == released.call_count == 1


def test_a_binding_passes_a_semantic_only_if_the_column_has_one(room, stage, device, mocker):
    write = mocker.spy(stage, "write_attribute")
    for path, role in (("/Room/flag", "NONE"), ("/Room/dust", "TEXTURE_COORDINATE")):
        write_attribute_from_warp(room.bind([path], "primvars:st", wp.vec2f, [1]), wp.zeros(1, wp.vec2f), device)
        assert write.call_args.kwargs["semantic"].name == role


@pytest.mark.parametrize("sealed", [True, False])
def test_a_write_never_brings_a_removed_prim_back(sealed, room, stage, device):
    remove = add_ball(stage, room)
    ball, data = room.bind(["/Room/box", "/Ball"], "omni:xform", wp.mat44d), wp.zeros(2, wp.mat44d)
    write_attribute_from_warp(ball, data, device)
    remove()
    if sealed:
        room.commit()
    with pytest.raises(ValueError, match=r"'/Ball'\. It was removed"):
        write_attribute_from_warp(ball, data, device)
    with pytest.raises(ValueError, match="'/Ball'"), map_attribute_for_warp_writes(ball, device):
        pass
    with pytest.raises(ValueError, match="'/Ball'"):
        room.bind(["/Ball"], "radius", wp.float64, must_exist=True)
    room.commit()
    stage.clone("/Room/box", ["/Ball"], room.ordinal)  # this would fail if a write had recreated /Ball
    write_attribute_from_warp(ball, wp.array(np.ones((2, 4, 4))), device)
    room.commit()
    assert numbers(stage, ["/Ball"], "omni:xform") == [[1] * 16]


def test_must_exist_accepts_untyped_and_unsealed_prims(room, stage, device):
    write_attribute_from_warp(
        room.bind(["/made"], "size", wp.float64, must_exist=False), wp.zeros(1, wp.float64), device
    )
    stage.clone("/Room/box", ["/Copy"], room.ordinal)
    binding = room.bind(["/made", "/Copy", "/Room/box"], "size", wp.float64, must_exist=True)
    write_attribute_from_warp(binding, wp.ones(3, wp.float64), device)
    room.commit()
    assert numbers(stage, ["/made", "/Copy"], "size") == [[1], [1]]


def test_bindings_of_the_same_prims_share_one_query_until_the_last_closes(room, stage, device, mocker):
    made = mocker.spy(stage, "query_from_path_list")
    first, second = (room.bind(list(CAMERAS), name, float) for name in ("fStop", "focalLength"))
    first.close()
    write_attribute_from_warp(second, wp.ones(2), device)
    room.commit()
    assert made.call_count == 1
    assert numbers(stage, CAMERAS, "focalLength") == [[1], [1]]
