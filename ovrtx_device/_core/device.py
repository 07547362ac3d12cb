"""Per-device state and stream operations. Every device id and stream handle that the library passes on is made here.

A hand-off calls ``adapt`` once on the device that it is given, and works with the result from then on. ``adapt`` is
also the only place that detects a user's mock device. A mock gets a ``_StandInAdapter``, so other code needs no special
case for it.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import warp as wp

from ovrtx_device._core.errors import DeviceMismatchError
from ovrtx_device._core.warp_internals import context_guard, copy_bytes, gather_bytes

_NO_SCOPE = contextlib.nullcontext()
_adapters: dict[int, DeviceAdapter] = {}  # by id, because a Warp device cannot be hashed


class DeviceAdapter:
    """Wraps one Warp device with stream operations and the library's caches and state for that device."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self.memory = device
        """The device to allocate on. It differs from ``device`` only for a test's stand-in."""
        self.is_cuda = bool(getattr(device, "is_cuda", getattr(device, "ordinal", 0) != -1))
        self.has_real_streams = self.is_cuda and is_warp_device(device)
        self._is_only_gpu = is_warp_device(device) and wp.get_cuda_device_count() == 1
        self.is_released = False
        """Whether the device no longer exists, in which case there is no work to wait for."""
        self.may_stall_instances = False
        """Whether the last ``renderer_config`` chose a default with which ovrtx can stop moving instances."""
        self.array_templates: dict[object, wp.array] = {}
        self.recorded_launches: dict[object, Any] = {}
        self.torch_streams: dict[int, wp.Stream] = {}
        self.tensors_written: list[Any] | None = None
        """While this library captures a graph, the torch tensors that its calls have written."""
        self.bad_index: ctypes.c_int64 | None = None
        """Host memory to which the pose kernel writes ``index + 1`` for an out-of-range index. 0 means no error."""
        self.ring_arrays: weakref.WeakValueDictionary[int, wp.array] = weakref.WeakValueDictionary()
        """The arrays that ring bindings yield, by id. These buffers are reused, unlike those of a raw mapping."""
        self.lock = threading.RLock()  # guards the next three fields, which the `lifetimes` module manages
        self.kept_alive: collections.deque[tuple[wp.Event, wp.Stream, object]] = collections.deque()
        self.operation_owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self.postponements: list[object] = []

    @property
    def is_capturing(self) -> bool:
        return bool(self.device.is_capturing)

    def current_stream(self) -> wp.Stream | None:
        return self.device.stream if self.is_cuda else None

    def begin_hand_off(self) -> wp.Stream | None:
        """Check that a hand-off may happen now, and return the current stream."""
        if self.is_capturing:
            self.refuse_during_capture()
        return self.device.stream if self.is_cuda else None

    def refuse_during_capture(self) -> NoReturn:
        raise RuntimeError(
            f"This call must be made outside a graph capture, and {self.device} is capturing. ovrtx and ovstage "
            "calls cannot be captured: capture only the Warp work (ovrtx_device.graphs does), then hand over."
        )

    def raise_bad_index(self) -> None:
        """Raise ``IndexError``, once, if a pose kernel has reported an out-of-range index. Does not block."""
        if self.bad_index:
            index, self.bad_index.value = self.bad_index.value - 1, 0
            raise IndexError(
                f"An earlier poses_to_matrices on {self.device} was given the index {index}, which no pose has, and "
                "left that matrix as it was. Correct its indices=, or use -1 for a matrix that has no body."
            )

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        """A scope that makes this GPU current, for calls into libraries that use the thread's current GPU."""
        if self._is_only_gpu:
            return self.scope_for(self.current_stream())
        return context_guard(self.device) if self.is_cuda else _NO_SCOPE

    def scope_for(self, stream: wp.Stream | None) -> contextlib.AbstractContextManager[Any]:
        """A scope for using ``stream``. Makes this GPU current for the default stream, which CUDA resolves per GPU."""
        return _NO_SCOPE if stream is None or stream.cuda_stream else context_guard(self.device)

    def current_stream_after(self, earlier: wp.Stream | None) -> wp.Stream | None:
        """Return the current stream, after making it wait for ``earlier`` if the two differ. Does not block."""
        stream = self.current_stream()
        if stream is not earlier and stream is not None and earlier is not None:
            self.make_wait(stream, earlier)
        return stream

    def make_wait(self, stream: wp.Stream, earlier: wp.Stream) -> None:
        """Make later work on ``stream`` wait for the work now queued on ``earlier``. Does not block."""
        if stream.cuda_stream and earlier.cuda_stream:
            stream.wait_stream(earlier)
        else:
            with context_guard(self.device):
                stream.wait_stream(earlier)

    def copy(self, target: wp.array, offset: int, source: int, count: int) -> None:
        """Copy bytes from an address into ``target``, on the current stream, without changing the current GPU."""
        if self._is_only_gpu:
            copy_bytes(target, offset, source, count)
        else:
            with self.made_current():
                copy_bytes(target, offset, source, count)

    def gather(self, runs: Sequence[tuple[int, int]], target: wp.array) -> None:
        """Like ``copy``, for runs of memory that go back to back into ``target``. Each is an address and a size."""
        if len(runs) == 1:
            self.copy(target, 0, *runs[0])
        else:
            with self.made_current():
                gather_bytes(target, runs)

    def wait_for_stream(self, stream: wp.Stream | None) -> None:
        """Block until the work queued on ``stream`` is done."""
        if stream is not None:
            with self.scope_for(stream):
                wp.synchronize_stream(stream)

    def record_event(self, stream: wp.Stream | None, event: wp.Event | None) -> wp.Event | None:
        """Record ``event``, or a new one, on ``stream``. Returns ``None`` for a device that has no events."""
        if stream is None:
            return None
        with self.scope_for(stream):
            return stream.record_event(event)

    def require_same(self, found: wp.Device, what: str, fix: str | None = None) -> None:
        """Raise ``DeviceMismatchError`` unless ``found`` is this device. All device checks go through here.

        Devices are compared by identity, because ``==`` on two devices creates a CUDA context on each.
        """
        if found is not self.device and self._differs_from(_real_device(found) or found):
            fix = fix or (
                f"Allocate it with device='{self.device}', or move it there. "
                "With no device=, each library uses its default."
            )
            raise DeviceMismatchError(f"Expected {what} on {self.device}, found it on {found}. {fix}")

    def _differs_from(self, found: wp.Device) -> bool:
        return is_warp_device(found) and found is not self.memory


class _StandInAdapter(DeviceAdapter):
    """The adapter of a test's stand-in device, which may have only ``ordinal`` or only ``stream.cuda_stream``.

    Its streams are only handles, so nothing is ordered or waited for. Its memory is the CPU's, unless it wraps a
    real device and replaces only the stream.
    """

    def __init__(self, device: Any, wrapped: wp.Device | None) -> None:
        super().__init__(device)
        self.memory, self._is_wrapper = wrapped or wp.get_devices()[0], wrapped is not None

    @property
    def is_capturing(self) -> bool:
        return False

    def raise_bad_index(self) -> None:
        adapt(self.memory).raise_bad_index()

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return _NO_SCOPE

    def scope_for(self, stream: wp.Stream | None) -> contextlib.AbstractContextManager[Any]:
        return _NO_SCOPE

    def current_stream_after(self, earlier: wp.Stream | None) -> wp.Stream | None:
        return self.current_stream()

    def wait_for_stream(self, stream: wp.Stream | None) -> None:
        pass

    def record_event(self, stream: wp.Stream | None, event: wp.Event | None) -> None:
        return None

    def _differs_from(self, found: wp.Device) -> bool:
        if is_warp_device(found):
            return self._is_wrapper and found is not self.memory
        return bool(getattr(found, "ordinal", None) != getattr(self.device, "ordinal", None))


def adapt(device: Any) -> DeviceAdapter:
    """The adapter of a resolved Warp device, of a proxy around one, or of a test's stand-in for one."""
    if adapter := _adapters.get(id(device)):
        return adapter
    real = _real_device(device)
    if real is not None and (device is real or not real.is_cuda or device.stream is real.stream):
        return _adapters.get(id(real)) or _adapters.setdefault(id(real), DeviceAdapter(real))
    if not any(hasattr(device, name) for name in ("ordinal", "stream", "is_cuda")):
        raise TypeError(
            f"Expected a resolved Warp device, found {device!r}. Call resolve_device(...) once and pass its result, "
            "or pass the mixin's self.warp_device. If you did, check the order of the arguments."
        )
    return _StandInAdapter(device, real)


def release_device(device: wp.Device) -> DeviceAdapter | None:
    """Forget a device that no longer exists. Returns its adapter, which may still keep arrays alive."""
    adapter = _adapters.pop(id(device), None)
    if adapter is not None:
        adapter.is_released = True
    return adapter


def handle_of(stream: wp.Stream | None) -> int | None:
    """Convert a Warp stream to the integer that ovrtx and ovstage take, in which the default stream is 1."""
    return None if stream is None else stream.cuda_stream or 1


def is_warp_device(device: object) -> bool:
    return issubclass(type(device), wp.Device)  # isinstance would accept MagicMock(spec=wp.Device)


def _real_device(device: Any) -> wp.Device | None:
    """``device`` if it is a Warp device, or the one that it is a proxy for, found through a bound method's owner."""
    if is_warp_device(device):
        return device
    real: Any = getattr(getattr(device, "make_current", None), "__self__", None)
    return real if is_warp_device(real) and (device.ordinal, device.is_cuda) == (real.ordinal, real.is_cuda) else None
