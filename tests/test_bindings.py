"""Raw and buffered ovrtx bindings, on the built-in renderer."""

import contextlib
import gc
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    write_attribute_from_warp,
)
from ovrtx_device.demo import builtin
from tests.processes import python, story
from tests.support import PATHS, bind_points, bind_xforms, fill, make_renderer, points_in, xforms_in

SIZES = [2, 0, 3]
POINTS = np.arange(15, dtype=np.float32).reshape(5, 3)


@pytest.fixture
def renderer(device):
    renderer = make_renderer(device)
    yield renderer
    renderer.destroy()


@pytest.fixture(params=["raw", "buffered"])
def xforms(request, renderer, device):
    raw = bind_xforms(renderer)
    with contextlib.nullcontext(raw) if request.param == "raw" else BufferedBinding(raw, device, count=3) as binding:
        write_attribute_from_warp(binding, wp.full(3, wp.mat44d(wp.float64(1)), device=device), device)
        yield binding


def test_raw_and_buffered_bindings_are_mapped_with_the_same_call(xforms, renderer, device):
    for frame in range(2, 6):
        with map_attribute_for_warp_writes(xforms, device, wp.mat44d) as out:
            assert (out.device, out.shape) == (device, (3,))
            fill(out, frame)
        assert (xforms_in(renderer) == frame).all()


def test_the_default_dtype_is_scalars_for_a_raw_binding_and_whole_values_for_a_buffered_one(xforms, device):
    with map_attribute_for_warp_writes(xforms, device) as out:
        ours = isinstance(xforms, BufferedBinding)
        assert wp.types.types_equal(out.dtype, wp.mat44d if ours else wp.float64)
        assert out.shape == ((3,) if ours else (3, 4, 4))


@pytest.mark.parametrize("dtype", [wp.mat44f, wp.vec3d, wp.mat22d, wp.int64, np.float64])
def test_a_wrong_dtype_is_refused_before_a_mapping_can_commit_undefined_values(dtype, xforms, renderer, device):
    with pytest.raises(TypeError, match="Expected"), map_attribute_for_warp_writes(xforms, device, dtype):
        pass
    assert (xforms_in(renderer) == 1).all()


@pytest.mark.parametrize(
    ("make", "error", "said"),
    [
        (lambda: wp.zeros(3, wp.mat44f), TypeError, "found mat44f"),
        (lambda: wp.zeros(3, wp.vec3d), TypeError, "found vec3d"),
        (lambda: wp.zeros(6, wp.mat44d)[::2], ValueError, "contiguous"),
        (lambda: [wp.zeros(1, wp.mat44d)] * 3, TypeError, "one array"),
        (lambda: None, TypeError, "found NoneType"),
        (lambda: wp.zeros(4, wp.mat44d), (ValueError, RuntimeError), "3 (prims|values).* found (data for )?4"),
    ],
)
def test_bad_data_is_refused_and_leaves_the_attribute_unchanged(make, error, said, xforms, renderer, device):
    with pytest.raises(error, match=said):
        write_attribute_from_warp(xforms, make(), device)
    assert (xforms_in(renderer) == 1).all()


@pytest.mark.parametrize("name", ["cpu", "cuda:0", 0, None, wp.mat44d])
def test_an_unresolved_device_is_refused(name, xforms):
    with pytest.raises(TypeError, match="resolve_device"), map_attribute_for_warp_writes(xforms, name):
        pass
    with pytest.raises(TypeError, match="resolve_device"):
        write_attribute_from_warp(xforms, wp.zeros(3, wp.mat44d), name)
    with pytest.raises(TypeError, match="resolve_device"):
        BufferedBinding(xforms, name, count=3)


@pytest.mark.parametrize("hand_off", [map_attribute_for_warp_writes, map_render_var_for_warp_reads])
def test_a_first_argument_of_the_wrong_type_is_refused(hand_off, cpu):
    with pytest.raises(TypeError, match="as the first argument, found dict"), hand_off({}, cpu):
        pass
    with pytest.raises(TypeError, match="as the first argument, found array"):
        write_attribute_from_warp(wp.zeros(1, device=cpu), {}, cpu)


@pytest.mark.torch
def test_a_slice_of_a_torch_tensor_can_be_written(xforms, renderer, device):
    import torch

    tensor = torch.arange(80, dtype=torch.float64, device=str(device)).reshape(5, 4, 4)
    write_attribute_from_warp(xforms, tensor[2:], device)
    assert np.array_equal(xforms_in(renderer), tensor[2:].cpu())


def test_a_hand_off_during_capture_is_refused_and_the_capture_survives(xforms, renderer, device):
    data = wp.zeros(3, wp.mat44d, device)
    fill(data, 0)
    with wp.ScopedCapture(device) as capture:
        fill(data, 9)
        with pytest.raises(RuntimeError, match="capture"), map_attribute_for_warp_writes(xforms, device):
            pass
        with pytest.raises(RuntimeError, match="capture"):
            write_attribute_from_warp(xforms, data, device)
    assert (xforms_in(renderer) == 1).all()
    wp.capture_launch(capture.graph)
    write_attribute_from_warp(xforms, data, device)
    assert (xforms_in(renderer) == 9).all()


def test_a_raw_array_attribute_takes_a_list_and_cannot_be_mapped(renderer, device):
    binding = bind_points(renderer)
    rows = [wp.array(row, dtype=wp.vec3f, device=device) for row in np.split(POINTS, [2, 2])]
    write_attribute_from_warp(binding, tuple(rows), device)
    with pytest.raises(TypeError, match="BufferedBinding"), map_attribute_for_warp_writes(binding, device):
        pass
    for data, said in ((rows[0], "a list"), ([], "empty list"), ([*rows[:2], wp.zeros(1, wp.vec3d)], "array 2")):
        with pytest.raises((TypeError, ValueError), match=said):
            write_attribute_from_warp(binding, data, device)
    assert [row.tolist() for row in points_in(renderer)] == [row.numpy().tolist() for row in rows]


@pytest.mark.parametrize("way", ["map", "flat", "list"])
def test_a_buffered_array_attribute_takes_a_mapping_a_flat_array_or_a_list(way, renderer, device):
    flat = wp.array(POINTS, dtype=wp.vec3f, device=device)
    with BufferedBinding(bind_points(renderer), device, sizes=np.array(SIZES)) as binding:
        if way == "map":
            with map_attribute_for_warp_writes(binding, device) as out:
                wp.copy(out, flat)
        else:
            rows = [flat[:2], wp.zeros(0, wp.vec3f), flat[2:]]
            write_attribute_from_warp(binding, flat if way == "flat" else rows, device)
    assert [row.tolist() for row in points_in(renderer)] == [row.tolist() for row in np.split(POINTS, [2, 2])]


def test_a_steady_frame_allocates_imports_describes_and_synchronises_nothing(device, mocker):
    binding = mocker.Mock(spec=["write_async"])
    state = wp.zeros(5, wp.vec3f, device)

    def frames():
        for _ in range(4):
            with map_attribute_for_warp_writes(buffered, device):
                pass
            write_attribute_from_warp(buffered, state, device)

    with BufferedBinding(binding, device, sizes=SIZES, dtype=wp.vec3f) as buffered:
        frames()
        names = ["from_dlpack", "synchronize", "synchronize_device", "synchronize_stream", "copy"]
        spies = [mocker.spy(wp.array, "__init__"), *(mocker.spy(wp, name) for name in names)]
        frames()
        assert [spy.call_count for spy in spies] == [0] * 6
    assert binding.write_async.call_args.args[0][0].ptr == state.ptr


def test_a_fill_that_raises_publishes_nothing_and_nested_maps_are_refused(renderer, device):
    with BufferedBinding(bind_xforms(renderer), device, count=3) as binding:
        with map_attribute_for_warp_writes(binding, device) as out:
            with pytest.raises(RuntimeError, match="mapped already"), map_attribute_for_warp_writes(binding, device):
                pass
            with pytest.raises(RuntimeError, match="mapped already"):
                write_attribute_from_warp(binding, out, device)
            fill(out, 1)
        with pytest.raises(KeyboardInterrupt), map_attribute_for_warp_writes(binding, device) as out:
            fill(out, 2)
            raise KeyboardInterrupt
    assert (xforms_in(renderer) == 1).all()


def test_close_can_be_repeated_and_leaves_the_binding_bound(renderer, device):
    raw, data = bind_xforms(renderer), wp.zeros(3, wp.mat44d, device)
    binding = BufferedBinding(raw, device, count=3)
    binding.close()
    binding.close()
    with pytest.raises(RuntimeError, match="closed"), map_attribute_for_warp_writes(binding, device):
        pass
    with pytest.raises(RuntimeError, match="closed"):
        write_attribute_from_warp(binding, data, device)
    write_attribute_from_warp(raw, data, device)
    assert (xforms_in(renderer) == 0).all()


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_every_write_is_waited_for_at_the_end_even_if_one_fails(ending, cpu, mocker):
    raw, operations = mocker.Mock(spec=["write_async"]), [mocker.Mock(), mocker.Mock()]
    raw.write_async.side_effect = operations
    binding = BufferedBinding(raw, cpu, count=1, dtype=float)
    for _ in operations:
        with map_attribute_for_warp_writes(binding, cpu):
            pass
    if ending == "close":
        operations[0].wait.side_effect, operations[1].wait.side_effect = RuntimeError("one"), RuntimeError("two")
        with pytest.raises(RuntimeError, match=r"one\n.*two"):
            binding.close()
        binding.close()
    del binding
    gc.collect()
    assert [operation.wait.call_count for operation in operations] == [1, 1]


def test_an_unclosed_binding_is_drained_at_exit_before_ovrtx_shuts_down():
    script = """
import atexit, types, weakref, warp as wp
from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes
weakref.finalize(wp, int)  # as importing torch does
cpu = wp.get_device("cpu")
atexit.register(print, "shut down")
raw = types.SimpleNamespace(write_async=lambda *_, **__: types.SimpleNamespace(wait=lambda: print("waited")))
binding = BufferedBinding(raw, cpu, count=1, dtype=float)
with map_attribute_for_warp_writes(binding, cpu):
    pass
"""
    done = python("-c", script)
    assert done.returncode == 0, story(done)
    assert done.stdout.splitlines()[-2:] == ["waited", "shut down"]


def test_the_dtype_follows_from_a_semantic(renderer, device):
    raw = renderer.bind_attribute(PATHS, "omni:xform", semantic=builtin.Semantic.XFORM_MAT4x4)
    with BufferedBinding(raw, device, count=3) as binding, map_attribute_for_warp_writes(binding, device) as out:
        fill(out, 4)
    assert (xforms_in(renderer) == 4).all()


@pytest.mark.parametrize(
    ("bind", "options", "error", "said"),
    [
        (bind_xforms, {}, TypeError, "count="),
        (bind_points, {"count": 3}, TypeError, "sizes="),
        (bind_xforms, {"sizes": SIZES}, TypeError, "fixed-size"),
        (bind_points, {"sizes": 5}, TypeError, "one length for each prim"),
        (bind_points, {"sizes": [1, -1, 1]}, ValueError, "found -1"),
        (bind_points, {"sizes": [1, 1.5, 1]}, TypeError, r"found 1\.5"),
        (bind_points, {"sizes": SIZES, "count": 2}, ValueError, "found 3 sizes"),
        (bind_points, {"sizes": [2**30] * 3}, ValueError, "at most 2147483647 values"),
        (bind_xforms, {"count": 3, "slots": -1}, ValueError, "slots"),
        (bind_xforms, {"count": 3, "dtype": wp.mat44f}, TypeError, "mat44f"),
        (bind_points, {"sizes": SIZES, "dtype": wp.vec3i}, TypeError, "vec3i"),
        (lambda _: SimpleNamespace(write_async=None), {"count": 3}, TypeError, "needs dtype="),
        (bind_xforms, {"count": 3, "dtype": wp.float64}, TypeError, "whole value"),
        (lambda renderer: renderer, {"count": 3}, TypeError, "an ovrtx binding"),
    ],
)
def test_bad_arguments_to_buffered_binding_are_refused(bind, options, error, said, cpu):
    with pytest.raises(error, match=said):
        BufferedBinding(bind(make_renderer(cpu)), cpu, **options)
