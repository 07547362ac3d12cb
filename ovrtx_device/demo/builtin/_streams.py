"""The renderer's own stream, the fences between it and a caller's raw handles, and operations on it."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import warp as wp

_NON_BLOCKING = 1
_SCOPES_KEPT = 32


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _gpu_of(stream: int, default: wp.Device) -> wp.Device:
    """The GPU that a caller's stream belongs to. Handle 1 names none, and is taken as ``default``'s."""
    if stream == 1 or wp.get_cuda_device_count() == 1:
        return default
    if gpus := getattr(default, "simulation", None):
        return gpus._device_of(stream)
    context = ctypes.c_void_p()
    if code := _driver().cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context)):
        raise RuntimeError(f"{stream} is not a CUDA stream: CUDA error {code}.")
    return next((gpu for gpu in wp.get_cuda_devices() if gpu.has_context and gpu.context == context.value), default)


def non_blocking_stream(device: wp.Device) -> wp.Stream:
    """A stream that is not ordered against the default one. Warp makes only the other kind."""
    if gpus := getattr(device, "simulation", None):
        return gpus.non_blocking_stream(device)
    handle = ctypes.c_void_p()
    with wp.ScopedDevice(device):
        if code := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"Could not create a stream on {device}: CUDA error {code}.")
    stream = wp.Stream(device, cuda_stream=handle.value)
    stream.owner = True  # Warp destroys it
    return stream


class Lane:
    """Where the renderer works on one device. On the CPU there is no stream, and everything happens at once."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self.stream = non_blocking_stream(device) if device.is_cuda else None
        self._kept: collections.deque[tuple[wp.Event | None, list[object]]] = collections.deque()
        weakref.finalize(self, _let_go, self._kept, 0).atexit = False

    @contextlib.contextmanager
    def current(self) -> Iterator[list[object]]:
        """A scope in which Warp works on this lane, not ordered against the caller's stream in either direction.

        Add the arrays that the work uses to the list that this yields: Warp's frees do not wait for this stream.
        """
        in_use: list[object] = []
        try:
            with wp.ScopedStream(self.stream, sync_enter=False):
                yield in_use
        finally:
            if self.stream:
                self._kept.append((self.mark(), in_use))
                _let_go(self._kept, _SCOPES_KEPT)

    def finish(self) -> None:
        _let_go(self._kept, 0)

    def wait_for(self, stream: int | None, event: int | None) -> None:
        """Order the lane behind a caller's stream and event. 0 and ``None`` both mean that there is none."""
        if not self.stream or is_gone(self.device):
            return
        if stream:
            with wp.ScopedDevice(_gpu_of(stream, self.device)) as gpu:  # an event is recorded on its own GPU
                fence = self.stream.cached_event if gpu is self.device else wp.Event(gpu)
                self.stream.wait_stream(SimpleNamespace(cuda_stream=stream), event=fence)
        if event:
            self.stream.wait_event(SimpleNamespace(cuda_event=event))

    def mark(self) -> wp.Event | None:
        return self.stream.record_event() if self.stream else None

    def to_host(self, array: wp.array) -> wp.array:
        """Blocks for this lane alone. ``numpy()`` would wait for the caller's blocking streams too."""
        host = wp.empty(array.shape, array.dtype, "cpu")
        wp.copy(host, array, stream=self.stream)
        host_wait(self.mark())
        return host


def is_gone(device: wp.Device) -> bool:
    """Whether this was a GPU of a simulation that is over. Finalizers can run that late, with nothing left to do."""
    return hasattr(device, "simulation_has_ended")


def _let_go(kept: collections.deque[tuple[wp.Event | None, list[object]]], spared: int) -> None:
    while len(kept) > spared:
        host_wait(kept[0][0])
        kept.popleft()


def make_wait(stream: int, event: wp.Event | None) -> None:
    """Order a caller's stream behind ``event``. Wrapping the handle in a ``wp.Stream`` would disturb its owner."""
    if event is not None and not is_gone(event.device):
        with wp.ScopedDevice(event.device):
            wp.Stream.wait_event(SimpleNamespace(cuda_stream=stream), event)


def host_wait(event: wp.Event | None) -> None:
    if event is not None and not is_gone(event.device):
        wp.synchronize_event(event)


class Operation:
    """Work that was queued. A wait can be repeated. The operation owns its inputs, and blocks if dropped unwaited."""

    def __init__(self, finish: Callable[[], None], inputs: object = None) -> None:
        self._finish, self._inputs = finish, inputs
        self._unwaited = weakref.finalize(self, _dropped, finish, inputs)
        self._unwaited.atexit = False

    def wait(self, timeout_ns: int | None = None) -> bool:
        if self._unwaited.detach():
            self._finish()
        return True


def _dropped(finish: Callable[[], None], inputs: object) -> None:
    finish()
    warnings.warn("An Operation was dropped without a wait, which blocks.", ResourceWarning, stacklevel=1)
