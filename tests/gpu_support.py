"""Making a real GPU late on purpose, on streams that nothing waits for by default."""

import contextlib
from unittest import mock

import warp as wp

from ovrtx_device.testing._doubles.streams import non_blocking_stream
from ovrtx_device.testing._ordering.watcher import running_watcher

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
    """Hold up the device's current stream. Takes no time on the CPU or on a simulated GPU."""
    wp.launch(_delay, 1, [milliseconds], device=device)


@contextlib.contextmanager
def racing_on_purpose(races=True):
    """A control on a real GPU. Under ``--check-gpus`` it must give a finding, and its findings do not fail the test."""
    watcher, findings = running_watcher(), []
    if watcher is None or not races:
        yield
        return
    with mock.patch.object(watcher.tracker.findings, "listener", findings.append):
        yield
    assert findings, "The checker missed this control's race."
