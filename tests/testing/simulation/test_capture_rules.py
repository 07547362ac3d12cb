"""What CUDA allows during a graph capture. The same programs run on a simulated GPU and on a real one."""

import contextlib
import dataclasses
import sys

import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.processes import python, story


@dataclasses.dataclass
class Setting:
    array: wp.array
    blocking: wp.Stream
    non_blocking: wp.Stream
    default: wp.Stream


ALLOWED, FORBIDDEN = [], []
allowed, forbidden = ALLOWED.append, FORBIDDEN.append


def _clear(array, stream):
    with wp.ScopedStream(stream, sync_enter=False):
        array.zero_()


def _native():
    return wp._src.context.runtime.core


@allowed
def fill(s):
    with wp.ScopedCapture():
        s.array.fill_(1.0)


@allowed
def allocate_from_the_pool(s):
    with wp.ScopedCapture():
        wp.zeros(4)


@forbidden
def allocate_without_the_pool(s):
    with wp.ScopedMempool(s.array.device, False), wp.ScopedCapture():
        wp.zeros(4)


@forbidden
def allocate_pinned(s):
    with wp.ScopedCapture():
        wp.empty(4, device="cpu", pinned=True)


@allowed
def allocate_pinned_when_relaxed(s):
    with wp.ScopedCapture(capture_mode=wp.CaptureMode.RELAXED):
        kept = wp.empty(4, device="cpu", pinned=True)
    del kept


@forbidden
def read_with_numpy(s):
    with wp.ScopedCapture():
        s.array.numpy()


@allowed
def copy_to_pageable_memory(s):
    host = wp.zeros(4, device="cpu")
    with wp.ScopedCapture():
        wp.copy(host, s.array)


@allowed
def copy_from_pageable_memory(s):
    host = wp.zeros(4, device="cpu")
    with wp.ScopedCapture():
        wp.copy(s.array, host)


@forbidden
def capture_the_default_stream(s):
    with wp.ScopedStream(s.default), wp.ScopedCapture():
        pass


@forbidden
def use_the_default_stream(s):
    with wp.ScopedCapture():
        _clear(s.array, s.default)


@allowed
def use_the_default_stream_beside_a_non_blocking_capture(s):
    with wp.ScopedCapture(stream=s.non_blocking):
        _clear(s.array, s.default)


@allowed
def use_another_stream(s):
    with wp.ScopedCapture():
        _clear(s.array, s.blocking)


@forbidden
def ask_whether_the_stream_is_complete(s):
    with wp.ScopedCapture():
        _ = wp.get_stream().is_complete


@forbidden
def ask_whether_the_stream_is_complete_when_relaxed(s):
    with wp.ScopedCapture(capture_mode=wp.CaptureMode.RELAXED):
        _ = wp.get_stream().is_complete


@forbidden
def ask_whether_another_stream_is_complete(s):
    with wp.ScopedCapture():
        _ = s.non_blocking.is_complete


@forbidden
def ask_whether_a_captured_event_is_complete(s):
    with wp.ScopedCapture():
        _ = wp.record_event().is_complete


@forbidden
def ask_whether_an_earlier_event_is_complete(s):
    event = s.non_blocking.record_event()
    with wp.ScopedCapture():
        _ = event.is_complete


@forbidden
def block_on_another_stream(s):
    with wp.ScopedCapture():
        _native().wp_cuda_stream_synchronize(s.non_blocking.cuda_stream)


@forbidden
def block_on_an_earlier_event(s):
    event = s.non_blocking.record_event()
    with wp.ScopedCapture():
        _native().wp_cuda_event_synchronize(event.cuda_event)


@forbidden
def wait_for_earlier_work(s):
    _clear(s.array, s.blocking)
    event = s.blocking.record_event()
    with wp.ScopedCapture():
        wp.wait_event(event)


@forbidden
def wait_for_finished_work(s):
    _clear(s.array, s.blocking)
    event = s.blocking.record_event()
    wp.synchronize_event(event)
    with wp.ScopedCapture():
        wp.wait_event(event)


@forbidden
def wait_for_an_idle_stream(s):
    with wp.ScopedCapture():
        wp.wait_stream(s.blocking)


@allowed
def wait_for_an_event_never_recorded(s):
    event = wp.Event()
    with wp.ScopedCapture():
        wp.wait_event(event)


@allowed
def wait_for_earlier_work_as_external(s):
    event = s.blocking.record_event()
    with wp.ScopedCapture():
        wp.wait_event(event, external=True)


@allowed
def fork_and_join(s):
    with wp.ScopedCapture(), wp.ScopedStream(s.blocking, sync_exit=True):
        s.array.zero_()


@allowed
def fork_without_joining(s):
    with wp.ScopedCapture(), wp.ScopedStream(s.blocking):
        s.array.zero_()


@forbidden
def fork_to_the_default_stream(s):
    with wp.ScopedCapture(stream=s.non_blocking):
        s.default.wait_stream(s.non_blocking)


@forbidden
def merge_two_captures(s):
    with wp.ScopedCapture(), wp.ScopedCapture(stream=s.non_blocking):
        wp.wait_stream(s.non_blocking)


@forbidden
def launch_a_graph(s):
    with wp.ScopedCapture() as inner:
        s.array.zero_()
    wp.capture_launch(inner.graph)
    with wp.ScopedCapture():
        wp.capture_launch(inner.graph)


@forbidden
def wait_for_a_captured_event_afterwards(s):
    with wp.ScopedCapture():
        s.array.zero_()
        event = wp.record_event()
    s.blocking.wait_event(event)


@forbidden
def block_on_a_captured_event_afterwards(s):
    with wp.ScopedCapture():
        s.array.zero_()
        event = wp.record_event()
    wp.synchronize_event(event)


@forbidden
def use_a_graph_that_allocates_as_a_conditional_body(s):
    condition = wp.ones(1, dtype=int)
    with wp.ScopedCapture() as inner:
        wp.zeros(4)
    with wp.ScopedCapture():
        wp.capture_if(condition, inner.graph)


@forbidden
def allocate_in_a_conditional_body(s):
    condition = wp.ones(1, dtype=int)
    with wp.ScopedCapture():
        wp.capture_if(condition, lambda: wp.zeros(4))


@pytest.mark.parametrize("program", ALLOWED + FORBIDDEN, ids=lambda program: program.__name__)
def test_a_simulated_gpu_rejects_only_the_forbidden_programs(program):
    refusal = pytest.raises(
        (SimulationError, RuntimeError), match=r"during a graph capture|after its capture|unsupported"
    )
    with refusal if program in FORBIDDEN else contextlib.nullcontext(), simulated_gpus() as gpus:
        setting = Setting(wp.zeros(4), wp.Stream(), gpus.non_blocking_stream(0), gpus.default_stream(0))
        wp.synchronize()
        program(setting)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("program", ALLOWED + FORBIDDEN, ids=lambda program: program.__name__)
def test_a_real_gpu_rejects_only_the_forbidden_programs(program):
    """Each program runs in its own process, because Warp does not recover from every failed capture."""
    result = python("-m", __name__, program.__name__)
    is_refused = any(words in result.stderr for words in ("Warp CUDA error", "unknown stream", "unsupported operation"))
    assert is_refused if program in FORBIDDEN else (result.returncode, is_refused) == (0, False), story(result)


if __name__ == "__main__":
    from ovrtx_device.testing._doubles.streams import non_blocking_stream

    setting = Setting(wp.zeros(4), wp.Stream(), non_blocking_stream(wp.get_device()), wp.Stream(cuda_stream=0))
    wp.synchronize()
    {program.__name__: program for program in ALLOWED + FORBIDDEN}[sys.argv[1]](setting)
