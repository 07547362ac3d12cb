"""Tests the ring's fences and waits directly, because a consumer or the default stream can hide a missing one."""

import gc
import weakref

import pytest
import warp as wp

from ovrtx_device import (
    map_attribute_for_warp_writes,
    write_attribute_from_warp,
)
from tests.support import buffered, fill


def test_a_buffered_write_is_fenced_on_the_stream_that_ends_its_block(simulated, gpu, raw):
    with buffered(raw, gpu) as ring, map_attribute_for_warp_writes(ring, gpu):
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
    assert raw.write_async.call_args.kwargs["cuda_stream"] == gpu.stream.cuda_stream


@pytest.mark.parametrize("interrupts", [1, 2])
def test_a_write_keeps_waiting_after_one_ctrl_c_and_keeps_its_array_alive_after_two(interrupts, cpu, raw):
    wait = raw.write_async.return_value.wait
    wait.side_effect = [*[KeyboardInterrupt] * interrupts, None, None]
    with buffered(raw, cpu) as ring:
        data = wp.zeros(3, wp.mat44d, cpu)
        with pytest.raises(KeyboardInterrupt):
            write_attribute_from_warp(ring, data, cpu)
        alive, data = weakref.ref(data), wp.zeros(3, wp.mat44d, cpu)
        gc.collect()
        assert (wait.call_count, alive() is not None) == (2, interrupts == 2)
        write_attribute_from_warp(ring, data, cpu)
        assert (wait.call_count, alive()) == (interrupts + 2, None)


@pytest.mark.parametrize("waiting_for", ["write", "stream"])
def test_ctrl_c_in_close_frees_nothing(waiting_for, gpu, raw, mocker):
    ring = buffered(raw, gpu)
    with map_attribute_for_warp_writes(ring, gpu) as out:
        alive = weakref.ref(out)
    with map_attribute_for_warp_writes(ring, gpu) as out:  # the last buffer stays with the ovrtx binding
        pass
    synchronize = mocker.patch.object(wp, "synchronize_stream", wraps=wp.synchronize_stream)
    wait = synchronize if waiting_for == "stream" else raw.write_async.return_value.wait
    wait.side_effect = [KeyboardInterrupt, *[mocker.DEFAULT] * 3]
    with pytest.raises(KeyboardInterrupt):
        ring.close()
    gc.collect()
    assert alive() is not None
    ring.close()
    assert alive() is None


def test_running_out_of_memory_half_way_frees_nothing_in_use(gpu, raw, mocker):
    zeros = mocker.patch.object(wp, "zeros", side_effect=[mocker.DEFAULT, MemoryError], wraps=wp.zeros)
    with pytest.raises(MemoryError):
        buffered(raw, gpu)
    gc.collect()  # the simulation reports a buffer that is freed while it is being zeroed
    assert zeros.call_count == 2


def test_closing_a_binding_inside_its_block_waits_for_the_fill_and_publishes_nothing(gpu, raw):
    ring = buffered(raw, gpu)
    with pytest.raises(RuntimeError, match="closed"), map_attribute_for_warp_writes(ring, gpu) as out:
        ring.close()
        fill(out, 1)
    assert gpu.stream.is_complete and not raw.mock_calls
    fill(out, 2)
    assert not gpu.stream.is_complete  # the control: work that nothing waited for is still pending
    wp.synchronize_stream(gpu.stream)
