"""Tests each fence on a simulated and a real GPU. A control test shows that the race occurs without the fence."""

import contextlib
import functools
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    write_attribute_from_warp,
)
from ovrtx_device._core.device import adapt
from ovrtx_device.demo.builtin import DataAccess, Device
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.support import (
    PATHS,
    bind_xforms,
    color_of,
    fill,
    held,
    make_renderer,
    remove_the_consumers_fence,
    remove_the_fence_between_streams,
    xforms_in,
)


class Simulated:
    """Works on cuda:1 while cuda:0 is current. A race raises."""

    frames = 4

    @contextlib.contextmanager
    def __call__(self):
        with simulated_gpus(2) as self.gpus:
            yield self.gpus.devices[1]

    def default_stream(self, device):
        return self.gpus.default_stream(device)

    def goes_stale(self, count_stale):
        with pytest.raises(SimulationError, match=r"^Race"):
            count_stale()
        return True


class Real:
    frames = 100

    @contextlib.contextmanager
    def __call__(self):
        yield wp.get_device("cuda:0")
        wp.synchronize_device("cuda:0")

    def default_stream(self, device):
        import torch

        return wp.stream_from_torch(torch.cuda.default_stream())

    def goes_stale(self, count_stale):
        with racing_on_purpose():
            stale = count_stale()
        print(f"control: {stale} stale")
        return stale > 0


@pytest.fixture(params=["simulated", pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.torch])])
def world(request):
    return Simulated() if request.param == "simulated" else Real()


@contextlib.contextmanager
def on(stream):
    """Make a stream current without ordering it against the last one, and without making its GPU current."""
    device, before = stream.device, stream.device.stream
    device.set_stream(stream, sync=False)
    try:
        yield
    finally:
        device.set_stream(before, sync=False)


def late_fill(out, value):
    delay(out.device, 5)
    fill(out, value)


def mapped(binding, device, value, own):
    with map_attribute_for_warp_writes(binding, device, wp.mat44d) as out:
        late_fill(out, value)


def written(binding, device, value, own):
    late_fill(own, value)
    write_attribute_from_warp(binding, own, device)


def switched_to_another_stream(binding, device, value, own):
    """The first stream fills one part late; the second, which is current at the end, fills the rest late."""
    with map_attribute_for_warp_writes(binding, device, wp.mat44d) as out:
        second = non_blocking_stream(device)
        with wp.ScopedDevice(device):
            second.wait_stream(device.stream)  # for the buffer, not for the fill that follows
        delay(device, 10 * (value % 2))
        fill(out[:1], value)
        device.set_stream(second, sync=False)
        delay(device, 10 - 10 * (value % 2))
        fill(out[1:], value)


def mapped_with_no_fence(binding, device, value, own):
    with binding.map(Device.CUDA, device.ordinal) as mapping:
        late_fill(wp.from_dlpack(mapping.tensor, dtype=wp.mat44d), value)


def written_with_the_raw_handle(binding, device, value, own):
    late_fill(own, value)
    binding.write(own, data_access=DataAccess.ASYNC, cuda_stream=device.stream.cuda_stream)


def written_with_no_fence(binding, device, value, own):
    late_fill(own, value)
    binding.write(own, data_access=DataAccess.ASYNC)


def stale_writes(world, hand_over, make_stream, buffered=False):
    with world() as device, contextlib.ExitStack() as stack:
        renderer = make_renderer(device)
        stack.callback(renderer.destroy)
        stack.enter_context(on(make_stream(device)))
        binding, own = bind_xforms(renderer), wp.zeros(3, wp.mat44d, device)
        stack.callback(wp.synchronize_device, device)
        if buffered:
            binding = stack.enter_context(BufferedBinding(binding, device, count=3))
        stale = 0
        for frame in range(1, world.frames + 1):
            hand_over(binding, device, frame, own)
            stale += not (xforms_in(renderer) == frame).all()
            wp.synchronize_device(device)
        return stale


@pytest.mark.parametrize("hand_over", [mapped, written, switched_to_another_stream])
@pytest.mark.parametrize("buffered", [False, True], ids=["raw", "buffered"])
@pytest.mark.parametrize("stream", ["non-blocking", "default"])
def test_a_late_producer_is_waited_for(world, hand_over, buffered, stream):
    make_stream = non_blocking_stream if stream == "non-blocking" else world.default_stream
    assert stale_writes(world, hand_over, make_stream, buffered) == 0


@pytest.mark.parametrize("hand_over", [mapped_with_no_fence, written_with_no_fence])
def test_control_a_late_producer_races_without_a_fence(world, hand_over):
    assert world.goes_stale(lambda: stale_writes(world, hand_over, non_blocking_stream))


def test_control_passing_0_for_the_default_stream_races(world):
    assert world.goes_stale(lambda: stale_writes(world, written_with_the_raw_handle, world.default_stream))


def test_control_switching_streams_races_if_only_the_last_is_fenced(world, monkeypatch):
    remove_the_fence_between_streams(monkeypatch)
    assert world.goes_stale(lambda: stale_writes(world, switched_to_another_stream, non_blocking_stream))


def stale_in_a_real_stage(hand_over, make_stream):
    import ovstage

    device, stale = wp.get_device("cuda:0"), 0
    with (
        on(make_stream(device)),
        ovstage.Stage("test", stage_config(device)) as stage,
        StageWriter(stage, device) as writer,
    ):
        binding, own = writer.bind(PATHS, "omni:xform", wp.mat44d), wp.zeros(3, wp.mat44d, device)
        for frame in range(1, 101):
            hand_over(binding, device, frame, own)
            writer.commit()
            stale += not (np.array(held(stage, PATHS, "omni:xform")) == frame).all()
            wp.synchronize_device(device)
    return stale


@pytest.mark.gpu
@pytest.mark.ovstage
@pytest.mark.torch
@pytest.mark.parametrize("hand_over", [mapped, written, switched_to_another_stream])
def test_real_ovstage_waits_for_a_late_producer(hand_over, monkeypatch):
    assert stale_in_a_real_stage(hand_over, non_blocking_stream) == 0
    assert stale_in_a_real_stage(hand_over, Real().default_stream) == 0
    remove_the_consumers_fence(monkeypatch)
    assert Real().goes_stale(lambda: stale_in_a_real_stage(hand_over, non_blocking_stream))


class SlowConsumer:
    """A binding that reads each write late, on a stream of its own, and keeps what it saw. It keeps no input."""

    def __init__(self, device, frames):
        self.device, self.stream = device, non_blocking_stream(device)
        self.seen = wp.zeros((frames, 3), wp.mat44d, device)
        self.writes, self.waits = 0, []
        wp.synchronize_device(device)

    def write_async(self, data, data_access, cuda_stream):
        producer, index = self.device.stream, self.writes
        assert cuda_stream == producer.cuda_stream
        self.writes += 1
        self.stream.wait_stream(producer)
        with on(self.stream):
            delay(self.device, 30)
            wp.copy(self.seen[index], data)
        done = self.stream.record_event()

        class Operation:
            def wait(_):  # like ovrtx's: the copy may still be running, but the producer's stream waits for it
                self.waits.append(index)
                producer.wait_event(done)

        return Operation()

    def write(self, data, **options):
        self.write_async(data, **options).wait()

    def values(self):
        wp.synchronize_device(self.device)
        return self.seen.numpy()[:, 0, 0, 0].tolist()


def three_frames_in_two_slots(world):
    with world() as device:
        consumer, streams = SlowConsumer(device, 3), [non_blocking_stream(device) for _ in range(2)]
        with on(streams[0]), BufferedBinding(consumer, device, count=3, dtype=wp.mat44d) as binding:
            for frame in (1, 2, 3):
                with on(streams[frame // 3]), map_attribute_for_warp_writes(binding, device) as out:
                    fill(out, frame)
            del out
        assert sorted(consumer.waits) == [0, 1, 2]
        return sum(seen != frame for frame, seen in enumerate(consumer.values(), 1))


def test_a_slot_is_reused_only_after_its_consumer_even_on_another_stream(world, monkeypatch):
    assert three_frames_in_two_slots(world) == 0
    remove_the_fence_between_streams(monkeypatch)
    assert world.goes_stale(lambda: three_frames_in_two_slots(world))


def fill_again_after_a_failed_fill(world):
    with world() as device:
        consumer, streams = SlowConsumer(device, 1), [non_blocking_stream(device) for _ in range(3)]
        with on(streams[0]), BufferedBinding(consumer, device, count=3, dtype=wp.mat44d) as binding:
            with pytest.raises(ZeroDivisionError), map_attribute_for_warp_writes(binding, device) as out:
                device.set_stream(streams[1], sync=True)
                delay(device, 20)
                fill(out, -1)
                raise ZeroDivisionError
            with on(streams[2]), map_attribute_for_warp_writes(binding, device) as out:
                fill(out, 1)
        return consumer.values() != [1]


def test_a_failed_fill_finishes_before_its_slot_is_filled_again(world, monkeypatch):
    assert not fill_again_after_a_failed_fill(world)
    remove_the_fence_between_streams(monkeypatch)
    assert world.goes_stale(lambda: fill_again_after_a_failed_fill(world))


def overwrite_freed_memory(adapter, block, address, size):
    """A deleter that reuses the memory at once, as a memory pool may. A race is raised when the simulation ends."""
    with contextlib.suppress(SimulationError):
        if not adapter.is_released:
            fill(block, -1)


def dropped_after_the_write(world, buffered):
    with world() as device, contextlib.ExitStack() as stack:
        binding = consumer = SlowConsumer(device, 3)
        if buffered:
            binding = stack.enter_context(BufferedBinding(consumer, device, count=3, dtype=wp.mat44d))
        producer, alive = non_blocking_stream(device), []
        blocks = [wp.zeros(3, wp.mat44d, device) for _ in range(3)]
        wp.synchronize_device(device)
        for frame, block in enumerate(blocks, 1):
            with on(producer):
                reuse = functools.partial(overwrite_freed_memory, adapt(device), block)
                data = wp.array(ptr=block.ptr, dtype=wp.mat44d, shape=3, device=device, deleter=reuse)
                fill(data, frame)
                wp.synchronize_stream(producer)  # or this fill may land after the deleter's, and hide it
                write_attribute_from_warp(binding, data, device)
            alive.append(weakref.ref(data))
            del data
            gc.collect(0)
            if frame == 2:
                wp.synchronize_device(device)
        stale = sum(seen != frame for frame, seen in enumerate(consumer.values(), 1))
        return stale, [data() is not None for data in alive]


@pytest.mark.parametrize("buffered", [False, True], ids=["raw", "buffered"])
def test_an_array_that_the_caller_drops_lives_until_it_has_been_read(world, buffered, monkeypatch):
    stale, still_held = dropped_after_the_write(world, buffered)
    assert (stale, still_held[:2]) == (0, [False, False])
    monkeypatch.setattr(
        f"ovrtx_device.{'_core.ring' if buffered else '_writes'}.keep_alive_until_done", lambda *_: None
    )
    assert world.goes_stale(lambda: dropped_after_the_write(world, buffered)[0])


def stale_reads(world, read, slow, make_stream=non_blocking_stream):
    """Each frame's image is its number. Either the render or the read is slow."""
    with world() as device:
        number = 0

        def paint(_, images):
            delay(device, 5 * (slow == "render"))
            images["LdrColor"].fill_(number)

        renderer, copies = make_renderer(device, paint), wp.zeros((world.frames, 8, 8, 4), wp.uint8, device)
        streams = [make_stream(device), non_blocking_stream(device)]
        wp.synchronize_device(device)
        for number in range(1, world.frames + 1):
            with on(streams[0]), read(color_of(renderer.step({"/Product"}, 0.1)), device) as image:
                delay(device, 5 * ("read" in slow))
                wp.copy(copies[number - 1], image)
                if slow == "read, then switch":
                    device.set_stream(streams[1], sync=False)
            del image
        wp.synchronize_device(device)
        renderer.destroy()
        return sum(not (copy == number).all() for number, copy in enumerate(copies.numpy(), 1))


@pytest.mark.parametrize("slow", ["render", "read", "read, then switch"])
@pytest.mark.parametrize("host_wait", [True, False])
@pytest.mark.parametrize("stream", ["non-blocking", "default"])
def test_a_read_comes_after_its_render_and_before_the_next(world, slow, host_wait, stream):
    def read(var, device):
        return map_render_var_for_warp_reads(var, device, host_wait=host_wait)

    make_stream = non_blocking_stream if stream == "non-blocking" else world.default_stream
    assert stale_reads(world, read, slow, make_stream) == 0


@pytest.mark.parametrize("slow", ["render", "read"])
def test_control_a_read_races_if_either_fence_is_missing(world, slow):
    @contextlib.contextmanager
    def read(var, device):
        stream = device.stream.cuda_stream
        mapping = var.map(Device.CUDA, sync_stream=0 if slow == "render" else stream)
        yield wp.from_dlpack(mapping)
        mapping.unmap(stream=stream if slow == "render" else None)

    assert world.goes_stale(lambda: stale_reads(world, read, slow))


def test_the_release_stream_outlives_the_last_view():
    with simulated_gpus(1) as gpus:
        (device,) = gpus.devices
        renderer, stream = make_renderer(device), wp.Stream(device)
        with on(stream), map_render_var_for_warp_reads(color_of(renderer.step({"/Product"}, 0.1)), device) as image:
            row = image[0]
        alive = weakref.ref(stream)
        del stream, image
        assert alive() is not None
        del row
        assert alive() is None
        renderer.destroy()


@pytest.mark.parametrize("view_escapes", [False, True])
def test_a_release_on_the_default_stream_happens_with_its_gpu_current(view_escapes):
    current = []

    class Mapping:
        def __init__(self):
            self.image = wp.zeros(4, device="cuda:1")
            self.__dlpack__, self.__dlpack_device__ = self.image.__dlpack__, self.image.__dlpack_device__

        def unmap(self, stream):
            assert stream == 1

        def __del__(self):
            current.append(wp.get_device("cuda").ordinal)

    with simulated_gpus(2) as gpus, on(gpus.default_stream("cuda:1")):
        var = SimpleNamespace(map=lambda **options: Mapping())
        with map_render_var_for_warp_reads(var, gpus.devices[1], host_wait=False) as image:
            wp.set_device("cuda:0")
            image = image if view_escapes else None
        del image
        assert (current, wp.get_device("cuda").ordinal) == ([1], 0)


def test_an_output_on_another_gpu_is_refused_and_released():
    with simulated_gpus(2) as gpus:
        renderer = make_renderer(gpus.devices[1], gpus="0,1", pin=0)
        var = color_of(renderer.step({"/Product"}, 0.1))
        with (
            pytest.raises(DeviceMismatchError, match=r"on cuda:1, found it on cuda:0.*deviceIds"),
            map_render_var_for_warp_reads(var, gpus.devices[1]),
        ):
            pytest.fail("it was yielded")
        var.map(Device.CPU).unmap()  # it would refuse if it were still mapped
        renderer.destroy()


def test_data_and_bindings_of_another_gpu_are_refused_before_the_write(mocker):
    with simulated_gpus(2) as gpus:
        other, device = gpus.devices
        raw, strays = mocker.Mock(spec=["write", "write_async"]), [wp.zeros(3, wp.mat44d), np.zeros((3, 4, 4))]
        with BufferedBinding(raw, device, count=3, dtype=wp.mat44d) as buffered:
            for binding, stray in [(raw, strays[0]), (raw, strays[1]), (raw, strays), *((buffered, s) for s in strays)]:
                with pytest.raises(DeviceMismatchError, match=r"on cuda:1, found it on (cuda:0|cpu)"):
                    write_attribute_from_warp(binding, stray, device)
            with pytest.raises(DeviceMismatchError, match="binding"), map_attribute_for_warp_writes(buffered, other):
                pass
        assert raw.mock_calls == []


def test_a_mapping_that_lands_on_another_gpu_is_refused_and_unmapped(mocker):
    with simulated_gpus(2) as gpus:
        binding = mocker.Mock()
        binding.map.return_value.tensor = wp.zeros(3, wp.mat44d, "cuda:0")
        with pytest.raises(DeviceMismatchError), map_attribute_for_warp_writes(binding, gpus.devices[1]):
            pass
        binding.map.return_value.unmap.assert_called_once()
