"""Frames that are discarded, that change size, that do not wait, or that need no buffer."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    BusyError,
    ClosedError,
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    write_attribute_from_warp,
)
from ovrtx_device._core.device import adapt
from ovrtx_device._core.lifetimes import run_postponed_clean_ups
from ovrtx_device.stage import StageWriter
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.support import (
    PATHS,
    bind_points,
    buffered,
    fill,
    frame,
    held,
    make_renderer,
    points_in,
    remove_the_consumers_fence,
)
from tests.test_ordering import SlowConsumer


@pytest.fixture(params=["ovrtx", pytest.param("ovstage", marks=pytest.mark.ovstage)])
def scene(request, device):
    """``bind(sizes)`` binds the points of three prims, and ``points()`` says what the store holds for each."""
    if request.param == "ovstage":
        stage = request.getfixturevalue("stage")
        with StageWriter(stage, device) as writer:
            yield SimpleNamespace(
                bind=lambda sizes, **options: writer.bind(PATHS, "points", wp.vec3f, sizes, **options),
                points=lambda: writer.commit() and [row[::3].tolist() for row in held(stage, PATHS, "points")],
            )
        return
    renderer = make_renderer(device)
    raw = bind_points(renderer)
    yield SimpleNamespace(
        bind=lambda sizes, **options: BufferedBinding(raw, device, sizes=sizes, **options),
        points=lambda: [row[:, 0].tolist() for row in points_in(renderer)],
    )
    raw.unbind()
    renderer.destroy()


def ramp(count, start=0):
    return wp.array(np.repeat(np.arange(start, start + count), 3).reshape(-1, 3), dtype=wp.vec3f, shape=count)


def cut(sizes, start=0):
    return [row.tolist() for row in np.split(np.arange(start, start + sum(sizes)), np.cumsum(sizes)[:-1])]


def test_a_discarded_block_publishes_nothing_and_the_next_one_does(scene, device):
    with scene.bind([1, 1, 1]) as binding:
        for value, discarded, expected in [(1, False, 1), (2, True, 1), (3, True, 1), (4, False, 4)]:
            with map_attribute_for_warp_writes(binding, device) as out:
                out.fill_(float(value))
                if discarded:
                    binding.discard()
            assert scene.points() == [[expected]] * 3
        with pytest.raises(RuntimeError, match="nothing to discard"):
            binding.discard()


@pytest.mark.parametrize("way", ["map", "flat", "list", "copy flat", "copy list", "copy slices"])
def test_sizes_can_change_every_frame(way, scene, device):
    with scene.bind([1, 2, 3]) as binding:
        for number, sizes in enumerate([[1, 2, 3], [3, 2, 1], [9, 0, 4], [1, 1, 1], [0, 0, 0], [7, 7, 7], [2, 30, 1]]):
            binding.resize(np.array(sizes) if number % 2 else sizes)
            data, starts = ramp(sum(sizes), number), np.cumsum([0, *sizes])
            if way == "map":
                with map_attribute_for_warp_writes(binding, device) as out:
                    assert out.shape == (sum(sizes),)
                    wp.copy(out, data)
            else:
                parts = [ramp(size, number + start) for size, start in zip(sizes, starts, strict=False)]
                if "slices" in way:
                    parts = [data[int(a) : int(a) + n] if n else ramp(0) for n, a in zip(sizes, starts, strict=False)]
                write_attribute_from_warp(binding, data if "flat" in way else parts, device, wait="copy" not in way)
            assert scene.points() == cut(sizes, number)


def test_a_refused_resize_keeps_the_old_sizes(scene, device):
    with scene.bind([1, 2, 3]) as binding:
        for sizes, error in [
            ([1, 2], ValueError),
            ([1, -1, 1], ValueError),
            ([1, 2**70, 1], ValueError),
            (3, TypeError),
            (None, TypeError),
            (np.ones(3), TypeError),
        ]:
            with pytest.raises(error):
                binding.resize(sizes)
        with map_attribute_for_warp_writes(binding, device) as out:
            with pytest.raises(BusyError):
                binding.resize([1, 1, 1])
            wp.copy(out, ramp(6))
        assert scene.points() == cut([1, 2, 3])
    for call in (lambda: binding.resize([1, 1, 1]), binding.discard):
        with pytest.raises(ClosedError):
            call()


def test_only_an_array_attribute_can_be_resized(cpu, raw):
    with buffered(raw, cpu) as binding, pytest.raises(TypeError, match="made with sizes="):
        binding.resize([1, 1, 1])


def test_sizes_are_copied_and_a_set_of_them_is_refused(scene, device):
    sizes = np.array([1, 2, 3])
    with scene.bind(sizes) as binding:
        sizes[:] = 2
        write_attribute_from_warp(binding, ramp(6), device)
        assert scene.points() == cut([1, 2, 3])
        for unordered in ({5, 1, 3}, frozenset([5, 1, 3]), {5: "a", 1: "b", 3: "c"}):
            with pytest.raises(TypeError, match=r"in the order of the prims, found a .*Pass a list"):
                binding.resize(unordered)


def test_buffers_grow_rarely_and_never_while_they_are_in_use(simulated, gpu, raw, mocker):
    """The simulation reports a buffer that is freed while it is being filled."""
    with BufferedBinding(raw, gpu, sizes=[1], dtype=wp.mat44d, slots=1) as binding:
        zeros = mocker.patch.object(wp, "zeros", wraps=wp.zeros)
        for size in range(1, 200):
            binding.resize([size])
            frame(binding, gpu)
            raw.reset_mock()
            gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
    assert 5 < zeros.call_count < 16


def test_a_binding_with_0_slots_allocates_nothing_and_still_publishes(scene, device, mocker):
    data, zeros = ramp(6), mocker.spy(wp, "zeros")
    with scene.bind([1, 2, 3], slots=0) as binding:
        zeros.assert_not_called()
        with pytest.raises(ValueError, match="slots=0"), map_attribute_for_warp_writes(binding, device):
            pass
        with pytest.raises(ValueError, match="slots=0"):
            write_attribute_from_warp(binding, data, device, wait=False)
        write_attribute_from_warp(binding, data, device)
        assert scene.points() == cut([1, 2, 3])
    with pytest.raises(ClosedError):
        write_attribute_from_warp(binding, data, device)


def test_a_source_that_was_not_waited_for_can_be_overwritten_at_once(scene, device, monkeypatch):
    def arrives(start):
        data, fresh = ramp(6), ramp(6, start)
        wp.synchronize_device()
        delay(device, 50)
        wp.copy(data, fresh)
        write_attribute_from_warp(binding, data, device, wait=False)
        data.zero_()
        found = scene.points()
        wp.synchronize_device()
        return found == cut([1, 2, 3], start)

    with wp.ScopedStream(non_blocking_stream(device) if device.is_cuda else None), scene.bind([1, 2, 3]) as binding:
        assert all(map(arrives, range(1, 6)))
        if device.is_cuda:
            remove_the_consumers_fence(monkeypatch)
            with racing_on_purpose():
                assert not all(map(arrives, range(6, 11)))


def test_a_write_that_does_not_wait_keeps_its_source_alive_and_waits_for_nothing(gpu, raw):
    with buffered(raw, gpu) as binding:
        fill(data := wp.zeros(3, wp.mat44d, gpu), 5)
        write_attribute_from_warp(binding, data, gpu, wait=False)
        assert raw.write_async.call_args.args[0].ptr != data.ptr
        raw.write_async.return_value.wait.assert_not_called()
        alive = weakref.ref(data)
        del data
        gc.collect()
        assert alive() is not None
    with pytest.raises(TypeError, match="BufferedBinding"):
        write_attribute_from_warp(raw, wp.zeros(0, wp.mat44d, gpu), gpu, wait=False)


def test_each_slot_yields_the_same_array_whatever_the_dtype(cpu, raw):
    with buffered(raw, cpu) as binding:
        for dtype in (None, wp.mat44d, wp.float64, wp.types.matrix((4, 4), wp.float64)):
            seen = []
            for _ in range(6):
                with map_attribute_for_warp_writes(binding, cpu, dtype) as out:
                    seen.append(out)
            assert len(set(map(id, seen))) == 2


def test_a_stage_write_is_fenced_by_an_event_at_the_end_of_its_fill(gpu, doubles):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        frame(writer.bind(PATHS, "omni:xform", wp.mat44d), gpu)
        writer.commit()
    arguments = doubles.calls("Stage.write_attribute")[0].arguments
    assert arguments["cuda_event"] and arguments["cuda_stream"] is None


def test_each_frame_records_its_event_again(gpu, doubles):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        binding = writer.bind(PATHS, "omni:xform", wp.mat44d, slots=1)
        for _ in range(3):  # the simulation reports a write that waits only for an earlier fill
            frame(binding, gpu)
            writer.commit()
    assert len({call.arguments["cuda_event"] for call in doubles.calls("Stage.write_attribute")}) == 1


def test_a_buffer_that_a_larger_one_replaces_stays_alive_until_it_has_been_read(gpu):
    consumer = SlowConsumer(gpu, 2)
    raw = SimpleNamespace(write_async=lambda rows, **options: consumer.write_async(rows[0][:3], **options))
    with BufferedBinding(raw, gpu, sizes=[3], dtype=wp.mat44d, slots=1) as binding:
        frame(binding, gpu)
        binding.resize([9])
        with map_attribute_for_warp_writes(binding, gpu) as out:
            for _ in range(2):  # a simulated event completes when it is asked again
                run_postponed_clean_ups(adapt(gpu))
            fill(out, 2)
    assert consumer.values() == [1, 2]


def test_a_buffer_that_grew_for_a_refused_block_is_zeroed_before_the_next_fills_it(simulated, gpu, raw):
    with BufferedBinding(raw, gpu, sizes=[1], dtype=wp.mat44d) as binding:
        binding.resize([9])
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
        with pytest.raises(TypeError), map_attribute_for_warp_writes(binding, gpu, wp.vec3f):
            pass
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
        frame(binding, gpu)  # the simulation reports a fill that races with the zeroing


def test_a_resize_is_refused_during_a_capture_and_retires_the_arrays_of_the_old_size(cpu, raw):
    with BufferedBinding(raw, cpu, sizes=[1], dtype=float) as binding:
        with map_attribute_for_warp_writes(binding, cpu) as out:
            assert id(out) in adapt(cpu).ring_arrays
        with wp.ScopedCapture(cpu), pytest.raises(RuntimeError, match="capture"):
            binding.resize([2])
        binding.resize([2])
        assert id(out) not in adapt(cpu).ring_arrays


def test_a_source_that_the_next_one_replaces_lives_until_its_copy_is_done(gpu, raw):
    with buffered(raw, gpu, slots=1) as binding:
        frame(binding, gpu)
        for _ in range(2):  # the simulation reports a source that is freed while it is being copied
            write_attribute_from_warp(binding, wp.zeros(3, wp.mat44d, gpu), gpu, wait=False)
    assert raw.write_async.call_count == 3


def test_a_write_that_does_not_wait_refuses_a_binding_of_another_gpu(gpu, simulated, raw):
    other = simulated.devices[0]
    with buffered(raw, gpu) as binding, pytest.raises(DeviceMismatchError, match="the binding"):
        write_attribute_from_warp(binding, wp.zeros(3, wp.mat44d, other), other, wait=False)
    raw.write_async.assert_not_called()
