"""Helpers that provoke races on a real GPU: a delay kernel, and streams that nothing waits for by default."""

import contextlib

import pytest
import warp as wp

from ovrtx_device.testing._doubles.streams import non_blocking_stream
from ovrtx_device.testing._ordering.watcher import running_watcher
from tests.support import remove_the_join_with_torch

__all__ = ["STREAMS", "delay", "non_blocking_stream", "racing_on_purpose"]

wp.set_module_options({"enable_backward": False})

STREAMS = {
    "warp": lambda device: device.stream,
    "non-blocking": non_blocking_stream,  # as a torch.cuda.Stream() is
    "default": lambda device: wp.Stream(device, cuda_stream=0),  # as torch's default stream is
}

_SPIN = """
#if defined(__CUDA_ARCH__)
unsigned long long start, now;
asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
} while (now - start < 1000000ull * milliseconds);
#endif
"""


@wp.func_native(_SPIN)
def _spin(milliseconds: int): ...


@wp.kernel
def _delay(milliseconds: int):
    _spin(milliseconds)


def delay(device, milliseconds=10):
    """Delay the device's current stream. Takes no time on the CPU or on a simulated GPU."""
    wp.launch(_delay, 1, [milliseconds], device=device)


@contextlib.contextmanager
def racing_on_purpose(races=True):
    """Run a deliberate race on a real GPU. Under ``--check-gpus`` it must be found, and does not fail the test.

    The library's ordering with torch is disabled here, because two streams that both synchronize with torch's would not
    race.
    """
    watcher, findings = running_watcher(), []
    with pytest.MonkeyPatch.context() as patches:
        if races:
            remove_the_join_with_torch(patches)
        if races and watcher is not None:
            patches.setattr(watcher.tracker.findings, "listener", findings.append)
        yield
    assert findings or watcher is None or not races, "The checker missed this control's race."
