"""StageWriter on real ovstage."""

import contextlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.testing import ovrtx_doubles
from tests.support import PATHS, fill, held

pytestmark = pytest.mark.ovstage


def frame(writer, binding, value, **options):
    with map_attribute_for_warp_writes(binding, writer._device) as out:
        fill(out, value)
    return writer.commit(**options)


def value_in(stage):
    (value,) = np.unique(held(stage, PATHS, "omni:xform"))
    return value


def test_stage_config_selects_the_gpu_hierarchy_model_only_for_a_gpu(device):
    model = stage_config(device).runtime_default_hierarchy_computation_model
    assert (model and model.name) == ("GPU_INCREMENTAL" if device.is_cuda else None)
    with pytest.raises(TypeError, match="resolve_device"):
        stage_config("cuda")


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_frames_arrive_under_rising_ordinals(wait, slots, writer, stage):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d, slots=slots)
    assert [frame(writer, binding, 10 * n, wait=wait) for n in range(1, 40)] == list(range(1, 40))
    if not wait:
        writer.flush()
    assert value_in(stage) == 390


@pytest.mark.parametrize(
    "dtype", [float, wp.float64, wp.int32, wp.uint8, wp.uint64, wp.bool, wp.vec2f, wp.vec3d, wp.quatf, wp.mat33d]
)
@pytest.mark.parametrize("sizes", [None, [2, 2, 2], [1, 0, 4], [0, 0, 0]])
@pytest.mark.parametrize("way", ["map", "own"])
def test_each_prim_gets_its_own_values(dtype, sizes, way, writer, stage, device):
    data = wp.zeros(sum(sizes) if sizes else 3, dtype, device)
    values = np.arange(data.numpy().size).reshape(data.numpy().shape).astype(data.numpy().dtype)
    if data.size:
        data.assign(values)
    binding = writer.bind(PATHS, "custom", dtype, sizes)
    if way == "map":
        with map_attribute_for_warp_writes(binding, device) as out:
            wp.copy(out, data)
    else:
        write_attribute_from_warp(binding, data, device)
    writer.commit()
    rows = np.split(values, np.cumsum(sizes or [1, 1, 1])[:-1])
    assert [row.tolist() for row in held(stage, PATHS, "custom")] == [row.ravel().tolist() for row in rows]


@pytest.mark.parametrize("sizes", [[2, 2, 2], [1, 2, 3]])
def test_a_callers_arrays_are_described_once_and_never_copied(sizes, writer, stage, device, mocker):
    import ovstage

    describe, write = mocker.spy(ovstage, "make_dltensor"), mocker.spy(stage, "write_attribute")
    binding = writer.bind(PATHS, "points", wp.vec3f, sizes)
    states = [wp.zeros(6, wp.vec3f, device) for _ in range(2)]
    ends = np.cumsum([0, *sizes]).tolist()
    for step in range(9):
        if step == 3:
            describe.reset_mock()
        state = states[step % 3 % 2]
        state.fill_(wp.vec3f(step))
        data = [state[ends[i] : ends[i + 1]] for i in range(3)] if step % 3 == 2 else state
        write_attribute_from_warp(binding, data, device)
        state.fill_(wp.vec3f(-1))  # the caller may reuse the array, even before the commit
        writer.commit()
        tensors = write.call_args.kwargs["tensors"]
        assert (tensors[0] if isinstance(tensors, list) else tensors).data == state.ptr
        assert (np.concatenate(held(stage, PATHS, "points")) == step).all()
    describe.assert_not_called()


@pytest.mark.parametrize("way", ["map", "in place", "copy"])
def test_sizes_that_change_each_frame_need_no_new_descriptor(way, writer, stage, device, mocker):
    """Two writes are in flight at a time, and the caller's arrays are at ever new addresses."""
    import ovstage

    paths, random, kept = [f"/m{index}" for index in range(40)], np.random.default_rng(0), []
    binding, describe = writer.bind(paths, "points", wp.vec3f, [0] * 40), mocker.spy(ovstage, "make_dltensor")
    for step in range(12):
        sizes = random.integers(0, 5 + 20 * step, 40)
        points = random.random((sizes.sum(), 3), np.float32)
        kept.append(wp.array(points, wp.vec3f))
        binding.resize(sizes)
        if way == "map":
            with map_attribute_for_warp_writes(binding, device) as out:
                wp.copy(out, kept[-1])
        else:
            write_attribute_from_warp(binding, kept[-1], device, wait=way == "in place")
        if step % 2:
            writer.commit()
            found = held(stage, paths, "points")
            assert [len(row) // 3 for row in found] == sizes.tolist()
            assert np.array_equal(np.concatenate(found), points.ravel())
    assert describe.call_count == (1 if way == "in place" else 2)  # one for each slot, to copy


@pytest.mark.torch
def test_a_torch_tensor_is_published_where_it_lies(writer, stage, device, mocker):
    import ovstage
    import torch

    describe = mocker.spy(ovstage, "make_dltensor")
    binding, cloth = writer.bind(PATHS, "points", wp.vec3f, [4] * 3), torch.zeros(4, 4, 3, device=str(device))
    for step in range(3):
        cloth += torch.arange(4, device=cloth.device)[:, None, None]
        write_attribute_from_warp(binding, cloth[1:], device)
        writer.commit()
        assert [set(row) for row in held(stage, PATHS, "points")] == [{(step + 1) * i} for i in (1, 2, 3)]
    assert (describe.call_count, describe.spy_return.data) == (1, cloth[1:].data_ptr())


USDA = """#usda 1.0
def Mesh "mesh" {
    point3f[] points = [(0, 0, 0)]
    normal3f[] normals = [(0, 0, 1)]
    color3f[] primvars:displayColor = [(1, 1, 1)]
    texCoord2f[] primvars:st = [(1, 1)]
}
def PointInstancer "many" {
    point3f[] positions = [(0, 0, 0)]
    quath[] orientations = [(1, 0, 0, 0)]
    float3[] scales = [(1, 1, 1)]
    int[] protoIndices = [0]
}
"""
USUAL = [
    ("/mesh", "omni:xform", wp.mat44d),
    ("/mesh", "points", wp.vec3f),
    ("/mesh", "normals", wp.vec3f),
    ("/mesh", "primvars:displayColor", wp.vec3f),
    ("/mesh", "primvars:st", wp.vec2f),
    ("/many", "positions", wp.vec3f),
    ("/many", "orientations", wp.quath),
    ("/many", "scales", wp.vec3f),
]


@pytest.mark.parametrize("loaded_first", [True, False])
def test_the_usual_attributes_get_the_roles_that_usd_gives_them(loaded_first, writer, stage, device):
    """ovstage rejects a second role for a column, so a write that succeeds after loading USD has the loader's role."""
    import ovstage

    if loaded_first:
        ovstage.population.open_usd_from_string(stage, USDA, ordinal=writer.ordinal)
        writer.commit()
    for path, attribute, dtype in USUAL:
        binding = writer.bind([path], attribute, dtype, None if attribute == "omni:xform" else [1])
        write_attribute_from_warp(binding, wp.zeros(1, dtype, device), device)
        writer.commit()
        assert not held(stage, [path], attribute)[0].any()
    for attribute, dtype in (("points", wp.vec3f), ("primvars:displayColor", wp.vec3f), ("primvars:st", wp.vec2f)):
        other = writer.bind(["/mesh"], attribute, dtype, [1], semantic="normal")
        with pytest.raises(RuntimeError, match="semantic"):
            write_attribute_from_warp(other, wp.zeros(1, dtype, device), device)


@pytest.mark.parametrize("double", [False, True], ids=["real", "double"])
def test_must_exist_names_a_mistyped_path(double, cpu):
    with ovrtx_doubles() if double else contextlib.nullcontext():
        import ovstage

        with ovstage.Stage("test") as stage, StageWriter(stage, cpu) as writer:
            ovstage.population.open_usd_from_string(stage, USDA, ordinal=1)
            writer.commit()
            with pytest.raises(ValueError, match="2 of 3 missing, the first of them '/mseh'"):
                writer.bind(["/many", "/mseh", "/new"], "omni:xform", wp.mat44d, must_exist=True)
            frame(writer, writer.bind(["/new"], "omni:xform", wp.mat44d, must_exist=False), 1)
            assert frame(writer, writer.bind(["/new", "/mesh"], "omni:xform", wp.mat44d, must_exist=True), 2) == 3


def test_a_fill_that_raises_publishes_nothing(writer, stage, device):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
    frame(writer, binding, 1)
    with pytest.raises(ZeroDivisionError), map_attribute_for_warp_writes(binding, device) as out:
        fill(out, 2)
        raise ZeroDivisionError
    writer.commit()
    assert value_in(stage) == 1


def test_an_application_may_own_the_ordinals_and_the_floor(writer, stage, device):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
    for ordinal in (10, 20, 30):
        writer.ordinal = ordinal
        with map_attribute_for_warp_writes(binding, device) as out:
            fill(out, ordinal)
        writer.flush()
        stage.advance_write_floor(ordinal).wait()
        assert value_in(stage) == ordinal
    with pytest.raises(RuntimeError, match=r"(?s)WRITE_FLOOR.*at ordinal 30.*set writer\.ordinal"):
        frame(writer, binding, -1)
    assert value_in(stage) == 30
    writer.ordinal = 31
    assert frame(writer, binding, 31) == value_in(stage) == 31


@pytest.mark.parametrize(
    ("paths", "error", "said"),
    [
        (["/a", "/b", "/a"], ValueError, "found '/a' 2 times"),
        *((["/ok", bad], ValueError, "at index 1") for bad in ["a", "", "/", "/a/", "/a//b", "/a b", "/1a", "/a.b"]),
        *(
            (["/ok", bad], ValueError, "at index 1")
            for bad in ["/a/../b", "/a\0", "/a\n", "/a\n/b", "/a{v=x}", "/e_.*", 7, None]
        ),
        ("/a", TypeError, r"pass \[path\]"),
        ({"/a", "/b"}, TypeError, "order"),
    ],
)
def test_bad_paths_are_named(paths, error, said, writer):
    with pytest.raises(error, match=said):
        writer.bind(paths, "omni:xform", wp.mat44d)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "said"),
    [
        (("omni:xform", wp.mat44f), {}, TypeError, r"wp\.mat44d"),
        (("omni:xform", wp.mat44d, np.ones(3, int)), {}, TypeError, "found sizes="),
        (("", float), {}, ValueError, "attribute name"),
        (("x", np.float32), {}, TypeError, "a Warp scalar"),
        (("x", wp.types.vector(256, float)), {}, ValueError, "255"),
        (("points", wp.vec3f, [1, 2]), {}, ValueError, "found 2 sizes"),
        (("points", wp.vec3f), {}, TypeError, "sizes="),
        (("x", float), {"semantic": "pointy"}, ValueError, "POINT"),
    ],
)
def test_bad_bindings_are_explained(arguments, options, error, said, writer):
    with pytest.raises(error, match=said):
        writer.bind(PATHS, *arguments, **options)


def test_data_of_the_wrong_size_is_refused_and_the_earlier_write_is_kept(writer, stage, device):
    binding = writer.bind(PATHS, "points", wp.vec3f, [1, 2, 3])
    write_attribute_from_warp(binding, wp.ones(6, wp.vec3f), device)
    rows = [wp.zeros(size, wp.vec3f) for size in (1, 3, 2)]
    for data, said in ((rows[1], "6 values of vec3f, found 3"), (rows, "array 1 "), (rows[:2], "found 2 arrays")):
        with pytest.raises(ValueError, match=said):
            write_attribute_from_warp(binding, data, device)
    writer.commit()
    assert np.concatenate(held(stage, PATHS, "points")).tolist() == [1] * 18


def test_an_empty_path_list_and_non_ascii_paths_can_be_bound(writer, stage):
    paths = ["/Welt/Würfel", "/世界/立方体"]
    assert frame(writer, writer.bind([], "omni:xform", wp.mat44d), 1) == 1
    frame(writer, writer.bind(iter(paths), "omni:xform", wp.mat44d), 2)
    assert (np.array(held(stage, paths, "omni:xform")) == 2).all()


def test_a_long_list_of_paths_is_packed_for_ovstage_all_at_once(writer, stage, device, mocker):
    import ovstage

    paths = [f"/Welt/Würfel_{'世' * (index % 3)}{index}" for index in range(100)]
    pack = mocker.spy(ovstage.PathDictionary, "_string_array")
    binding = writer.bind(paths, "number", wp.int32)
    assert max(len(call.args[-1]) for call in pack.call_args_list) == 1
    write_attribute_from_warp(binding, wp.array(np.arange(100), wp.int32), device)
    writer.commit()
    assert np.concatenate(held(stage, paths, "number")).tolist() == list(range(100))


def test_a_commit_inside_a_mapping_or_a_capture_is_refused(writer, stage, device):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
    with map_attribute_for_warp_writes(binding, device) as out:
        fill(out, 1)
        with pytest.raises(RuntimeError, match="still mapped"):
            writer.commit()
    writer.commit()
    data = wp.zeros(3, wp.mat44d, device)
    with wp.ScopedCapture(device) as capture:
        fill(data, 2)
        calls = [writer.commit, writer.flush, writer.close, binding.close, lambda: frame(writer, binding, 3)]
        for call in [*calls, lambda: writer.bind(PATHS, "x", float)]:
            with pytest.raises(RuntimeError, match="capture"):
                call()
    wp.capture_launch(capture.graph)
    write_attribute_from_warp(binding, data, device)
    assert writer.commit() == value_in(stage) == 2


def test_close_keeps_a_pipelined_frame_and_the_stage(writer, stage, device):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
    frame(writer, binding, 5, wait=False)
    writer.close()
    for use in (writer.commit, writer.flush, lambda: writer.bind(PATHS, "x", float), lambda: frame(writer, binding, 6)):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    assert value_in(stage) == 5


def test_a_writer_of_a_destroyed_stage_raises_on_use_and_can_still_be_closed(writer, stage):
    binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
    frame(writer, binding, 1)
    stage.destroy()
    for use in (lambda: frame(writer, binding, 2), writer.commit, lambda: writer.bind(PATHS, "x", float)):
        with pytest.raises(RuntimeError, match="destroyed"):
            use()
    assert writer.ordinal >= 2
    writer.close()
