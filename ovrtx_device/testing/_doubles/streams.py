"""The double's own CUDA streams, and their synchronisation with the raw stream and event handles that callers pass."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.gpus._drivers.cuda import call_driver
from ovrtx_device.testing._simulation.running import has_ended, running_driver

_NON_BLOCKING = 1
_SCOPES_KEPT = 32


def _gpu_of(stream: int, default: wp.Device) -> wp.Device:
    """The GPU that a caller's stream belongs to. Handle 1, the default stream, is assumed to be on ``default``."""
    if stream == 1 or wp.get_cuda_device_count() == 1:
        return default
    if driver := running_driver():
        return wp.get_cuda_device(driver.stream(stream).gpu)
    context = ctypes.c_void_p()
    call_driver("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
    return next((gpu for gpu in wp.get_cuda_devices() if gpu.has_context and gpu.context == context.value), default)


def non_blocking_stream(device: wp.Device) -> wp.Stream:
    """Create a stream that does not synchronise with the default stream. Warp itself creates only blocking streams."""
    if driver := running_driver():
        return wp.Stream(device, cuda_stream=driver.create_stream(device.ordinal, blocking=False))
    handle = ctypes.c_void_p()
    with wp.ScopedDevice(device):
        call_driver("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    stream = wp.Stream(device, cuda_stream=handle.value)
    stream.owner = True  # Warp destroys it
    return stream


class ConsumerStream:
    """The double's stream on one device. On the CPU there is no stream, and all work runs immediately."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self.stream = non_blocking_stream(device) if device.is_cuda else None
        self._kept: collections.deque[tuple[wp.Event | None, list[object]]] = collections.deque()
        weakref.finalize(self, _release_oldest, self._kept, 0).atexit = False

    @contextlib.contextmanager
    def current(self) -> Iterator[list[object]]:
        """Make this stream current, without synchronising with the caller's stream on entry or on exit.

        Add the arrays that the work uses to the yielded list, which keeps them alive until the work is done. Warp's
        frees do not wait for this stream.
        """
        in_use: list[object] = []
        try:
            with wp.ScopedStream(self.stream, sync_enter=False):
                yield in_use
        finally:
            if self.stream:
                self._kept.append((self.record_event(), in_use))
                _release_oldest(self._kept, _SCOPES_KEPT)

    def synchronize(self) -> None:
        _release_oldest(self._kept, 0)

    def wait_for(self, stream: int | None, event: int | None) -> None:
        """Make this stream wait for a caller's stream and event. 0 and ``None`` both mean that there is none."""
        if not self.stream or has_ended(self.device):
            return
        if stream:
            with wp.ScopedDevice(_gpu_of(stream, self.device)) as gpu:  # an event is recorded on its own GPU
                fence = self.stream.cached_event if gpu is self.device else wp.Event(gpu)
                self.stream.wait_stream(SimpleNamespace(cuda_stream=stream), event=fence)
        if event:
            self.stream.wait_event(SimpleNamespace(cuda_event=event))

    def record_event(self) -> wp.Event | None:
        return self.stream.record_event() if self.stream else None

    def to_host(self, array: wp.array) -> wp.array:
        """Copy to the host, waiting only for this stream. ``numpy()`` would also wait for all blocking streams."""
        host = wp.empty(array.shape, array.dtype, "cpu")
        wp.copy(host, array, stream=self.stream)
        host_wait(self.record_event())
        return host


def _release_oldest(kept: collections.deque[tuple[wp.Event | None, list[object]]], keep: int) -> None:
    while len(kept) > keep:
        host_wait(kept[0][0])
        kept.popleft()


def make_wait(stream: int, event: wp.Event | None) -> None:
    """Make a caller's stream wait for ``event``. Wrapping the handle in a ``wp.Stream`` would disturb its owner."""
    if event is not None and not has_ended(event.device):
        with wp.ScopedDevice(event.device):
            wp.Stream.wait_event(SimpleNamespace(cuda_stream=stream), event)


def host_wait(event: wp.Event | None) -> None:
    if event is not None and not has_ended(event.device):
        wp.synchronize_event(event)


def gather(rows: list[wp.array], device: wp.Device, in_use: list[object]) -> wp.array:
    """Concatenate flat arrays into a new one. The owner of ``rows`` must keep them alive until the copies finish."""
    column, end = wp.empty(sum(row.size for row in rows), rows[0].dtype, device), 0
    in_use.append(column)
    for row in rows:
        if row.size:
            wp.copy(column, row, dest_offset=end)
        end += row.size
    return column


def peek(array: wp.array, start: int, end: int) -> NDArray[Any]:
    """Copy part of a flat array to the host. On a simulated GPU this does not synchronise, so it hides no race."""
    device = array.device
    if has_ended(device) or (device.is_cuda and running_driver()):
        device = "cpu"
    else:
        wp.synchronize_device(device)
    address = (array.ptr or 0) + start * array.strides[0]
    return np.array(wp.array(ptr=address, dtype=array.dtype, shape=end - start, device=device).numpy())
