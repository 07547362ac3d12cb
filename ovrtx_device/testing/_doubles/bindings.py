"""The doubles of ovrtx's operations, attribute bindings and attribute mappings."""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import warp as wp
from numpy.typing import NDArray

from ovrtx_device.demo.builtin import _bindings, _streams
from ovrtx_device.demo.builtin._types import DataAccess
from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._reports import SimulationError

_HOLD_THE_BUFFER = (
    "Wait for the operation before you refill its data, and refill on the stream that was given as cuda_stream. "
    "Or let a BufferedBinding rotate the buffers."
)
_MAP_ON_YOUR_GPU = (
    'Map with device_id=device.ordinal, where device = resolve_device(...). A bare "cuda" is Warp\'s current GPU, '
    "and device_id defaults to 0. map_attribute_for_warp_writes does this."
)


def fence_advice(argument: str, stream: int | None, event: int | None, helper: str) -> str:
    """What to do about a hand-off whose fence did not cover the user's work."""
    if event and not stream:
        return f"Record the event after the work, on the stream that does it. Or use {helper}."
    if stream:
        return (
            f"The stream given as {argument}= is not the one that did the work. Read stream_handle(device) at the "
            "hand-off rather than keeping it, and put wp.ScopedStream outside the hand-off or give it sync_exit=True."
        )
    if stream == 0:
        return (
            "Handle 0 is the default stream to Warp and torch. To ovrtx it means no fence, and that stream is 1. "
            f"Pass {argument}=stream_handle(device), or use {helper}."
        )
    return (
        f"Pass {argument}=stream_handle(device), or use {helper}; leaving a `with` block sends no fence. "
        "On a real GPU the default stream can hide this, but ovrtx does not promise to work on it."
    )


class Operation:
    """A wait can be repeated, and raises a failure every time."""

    def __init__(self, call: str, work: _streams.Operation | None, result: Any = True) -> None:
        self._work, self._result, self._failure = work, result, record.take_late_failure()
        self._token = object()
        fix = "Call wait() on it. ovrtx blocks when an operation is dropped unwaited, and its failure is lost."
        record.opened(self._token, f"the operation of {call}", fix)

    @record.recorded
    def wait(self, timeout_ns: int | None = None) -> Any:
        record.closed(self._token)
        if self._work:
            self._work.wait()
        if self._failure:
            raise self._failure
        return self._result


class AttributeBinding(_bindings.AttributeBinding):
    map = record.recorded(_bindings.AttributeBinding.map)
    unbind = record.recorded(_bindings.AttributeBinding.unbind)

    @record.recorded
    def write(
        self,
        data: Any,
        dirty_bits: bytes | None = None,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> None:
        self.write_async(data, dirty_bits, data_access, cuda_stream, cuda_event).wait()

    @record.recorded
    def write_async(
        self,
        data: Any,
        dirty_bits: bytes | None = None,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Any:
        work = None
        if not record.will_fail():
            call = f"ovrtx's write of {self._attribute!r} (cuda_stream={cuda_stream}, cuda_event={cuda_event})"
            advice = fence_advice("cuda_stream", cuda_stream, cuda_event, "write_attribute_from_warp")
            with record.advised(call, advice, _HOLD_THE_BUFFER):
                work = super().write_async(data, dirty_bits, data_access, cuda_stream, cuda_event)
        return Operation(f"write_async on {self._attribute!r}", work)

    def _mapping(self, buffer: wp.array) -> AttributeMapping:
        return AttributeMapping(self, buffer)

    def _consume(self, *args: Any, **options: Any) -> wp.Event | None:
        done = super()._consume(*args, **options)
        shape = (-1, *self._shape) if self.is_array else self._shape
        for path in self._paths:
            if place := self._renderer._store._values.get((self._attribute, path)):
                self._renderer._record.committed[path, self._attribute] = functools.partial(_value, place, shape)
        return done


def _value(place: tuple[wp.array, int, int], shape: tuple[int, ...]) -> NDArray[Any]:
    return record.peek(*place).reshape(shape)


class AttributeMapping(_bindings.AttributeMapping):
    def __init__(self, binding: AttributeBinding, buffer: wp.array) -> None:
        super().__init__(binding, buffer)
        self._name = f"the mapping of {binding._attribute!r}"
        self._token = object()
        record.describe(buffer, self._name, _MAP_ON_YOUR_GPU)
        fix = "Unmap it in a `finally`, or use map_attribute_for_warp_writes. Collection commits it with no fence."
        record.opened(self._token, self._name, fix)

    unmap = record.recorded(_bindings.AttributeMapping.unmap)
    __exit__ = record.recorded(_bindings.AttributeMapping.__exit__)

    @property
    def tensor(self) -> Any:
        self._open_buffer()
        if self._binding._renderer.version >= (0, 5):
            return self
        return SimpleNamespace(__dlpack__=super().__dlpack__, __dlpack_device__=self.__dlpack_device__)

    @property
    def __dlpack__(self) -> Any:
        if self._binding._renderer.version < (0, 5):
            raise AttributeError("In ovrtx 0.4 a mapping is not a DLPack tensor: use its .tensor.")
        return super().__dlpack__

    @record.recorded
    def unmap_async(self, event: int | None = None, stream: int | None = None) -> Any:
        buffer = self._open_buffer()
        advice = fence_advice("stream", stream, event, "map_attribute_for_warp_writes")
        try:
            with record.advised(f"ovrtx's commit at unmap(event={event}, stream={stream})", advice):
                work = super().unmap_async(event, stream)
        finally:
            if self._buffer is None:
                record.closed(self._token)
                record.revoke(buffer, "unmapped", "Unmapping frees the memory. Map again for each frame.")
        return Operation(f"unmap_async on {self._name}", work)

    def __del__(self) -> None:
        if self._buffer is not None and not _streams.is_gone(self._buffer.device):
            with contextlib.suppress(SimulationError):  # recorded; the simulation raises it on exit
                super().unmap_async().wait()
