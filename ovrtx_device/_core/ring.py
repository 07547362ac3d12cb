"""The one ring of kept buffers. ovrtx and ovstage differ only in how they are told about a buffer."""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import warp as wp

from ovrtx_device._core.arrays import size_of, view_as, view_of
from ovrtx_device._core.device import DeviceAdapter, handle_of
from ovrtx_device._core.errors import BusyError, ClosedError, clean_up_after, run_all
from ovrtx_device._core.lifetimes import (
    clean_up_when_dropped,
    keep_alive_until_done,
    register_operation_owner,
    run_postponed_clean_ups,
)
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.rows import MOST_VALUES, Location, Rows, whole_number
from ovrtx_device._core.warp_internals import copy_bytes


class Consumer(Protocol):
    """Where a ring's buffers go: one attribute of some prims, in ovrtx or in ovstage."""

    waits_for_events: bool
    """Whether to fence a buffer with an event. A stream may have later work on it by the time that the write runs."""

    def describe(self, rows: Rows, location: Location, previous: Any) -> Any:
        """What ``submit`` takes for this memory. ``previous`` is ``None``, or an earlier result to reuse."""

    def submit(self, description: Any, stream: int | None, event: int | None) -> PendingOperation:
        """Start a write behind a stream or an event. On the CPU there is neither."""

    def release(self) -> None:
        """Give back whatever the consumer owns. Every write has finished."""


@dataclasses.dataclass
class _Slot:
    stream: wp.Stream | None  # all use of the memory so far is ordered before the end of this stream
    memory: Any = None  # our buffer, or a caller's arrays while they are being written
    arrays: dict[Any, wp.array] = dataclasses.field(default_factory=dict)  # what a block yields, by dtype
    sources: list[Any] = dataclasses.field(default_factory=list)  # what our own last fill of the buffer read
    event: wp.Event | None = None
    description: Any = None
    described: tuple[Rows, Location] | None = None
    operation: PendingOperation | None = None


class Ring:
    """Buffers that are filled in turn, so that one can be filled while the consumer still reads another."""

    def __init__(
        self, adapter: DeviceAdapter, rows: Rows, slots: int, consumer: Consumer, lock: threading.RLock | None = None
    ) -> None:
        stream = adapter.begin_hand_off()
        count = whole_number(slots, "slots", most=64)
        self.adapter, self.rows, self.consumer = adapter, rows, consumer
        self.is_mapped = False
        self._lock = lock or threading.RLock()
        self._slots = [_Slot(stream) for _ in range(count)]
        self._turn = 0
        self._callers = _Slot(None)  # the last write of a caller's own arrays
        self._is_discarded = self._is_closed = self.is_freed = False
        drain = functools.partial(_drain, adapter, [*self._slots, self._callers])
        self._cancel_clean_up = clean_up_when_dropped(self, adapter, drain)
        run_postponed_clean_ups(adapter)
        for slot in self._slots:  # last, so that running out of memory half way frees nothing that is being zeroed
            slot.memory = wp.zeros(rows.total, rows.dtype, adapter.memory)
        register_operation_owner(adapter, self)

    def __str__(self) -> str:
        return f"{self.consumer} on {self.rows.count} prims, on {self.adapter.device}"

    def fill(self, adapter: DeviceAdapter, dtype: Any) -> Iterator[wp.array]:
        """A ``with`` block's generator. It yields the next buffer, and submits it unless the block raises."""
        is_mine = False
        try:
            with self._lock:
                slot, array = self._next_buffer(adapter, dtype)
                self.is_mapped = is_mine = True
                self._is_discarded = False
            try:
                yield array
            except BaseException as error:
                clean_up_after(error, lambda: self._end_fill(slot))
                raise
            with self._lock:
                self.is_mapped = is_mine = False
                self._end_fill(slot)
                self._require_free(adapter)
                if not self._is_discarded:
                    self._publish(slot)
        finally:
            if is_mine:
                self.is_mapped = False

    def discard(self) -> None:
        with self._lock:
            self._require_open()
            if not self.is_mapped:
                raise RuntimeError(
                    f"The binding of {self} is not mapped, so there is nothing to discard. "
                    "Call discard() inside its `with map_attribute_for_warp_writes(...)` block."
                )
            self._is_discarded = True

    def resize(self, sizes: Iterable[int]) -> None:
        with self._lock:
            self._require_free(self.adapter)
            if self.rows.sizes is None or sizes is None:
                raise TypeError("resize takes one length for each prim, and needs a binding that was made with sizes=.")
            self.adapter.begin_hand_off()  # sizes on the GPU are about to be read
            rows = Rows(self.rows.dtype, self.rows.count, sizes)
            if rows.total != self.rows.total:
                for slot in self._slots:
                    self._forget_arrays(slot)
            self.rows = rows

    def write_in_place(self, data: Any, adapter: DeviceAdapter, stream: wp.Stream | None) -> None:
        """Submit a caller's own arrays where they lie, and wait, because the caller is free to refill them next."""
        with self._lock:
            self._require_free(adapter)
            arrays, location = self.rows.locate(data, adapter)
            slot = self._callers
            _reclaim(slot)
            slot.memory, slot.stream = arrays, stream
            try:
                if operation := self._hand_over(slot, location):
                    operation.wait()
            finally:
                if slot.operation is not None:
                    slot.operation.wait_without_raising()  # after Ctrl-C too, the arrays are the caller's again
                keep_alive_until_done(self.adapter, stream, (arrays, slot.operation))
                slot.memory = None

    def write_copy(self, data: Any, adapter: DeviceAdapter, stream: wp.Stream | None) -> None:
        """Copy a caller's arrays into the next buffer on the current stream, and submit that."""
        with self._lock:
            self._require_free(adapter)
            arrays, location = self.rows.locate(data, adapter)
            self.write_from(arrays, functools.partial(_gather, self.rows, location))

    def write_from(self, sources: list[Any], fill: Callable[[wp.array], object]) -> None:
        """Have ``fill`` queue work that reads ``sources`` and fills the next buffer, then submit that buffer.

        It is a ``with`` block for our own code, which neither changes the stream nor begins a capture.
        """
        with self._lock:
            slot, array = self._next_buffer(self.adapter, None)
            if len(sources) != len(slot.sources) or not all(map(operator.is_, sources, slot.sources)):
                keep_alive_until_done(self.adapter, slot.stream, slot.sources)
                slot.sources = sources
            try:
                self.is_mapped = True
                fill(array)
            finally:
                self.is_mapped = False
            self._publish(slot)

    def pending_operations(self) -> list[PendingOperation]:
        return [slot.operation for slot in (*self._slots, self._callers) if slot.operation is not None]

    def close(self) -> None:
        with self._lock:
            if not self.is_freed:
                self.adapter.begin_hand_off()
                self._is_closed = True
                _drain(self.adapter, [*self._slots, self._callers], then=self._free)

    def _free(self) -> None:
        if not self.pending_operations():  # otherwise Ctrl-C cut a wait short, and the next close takes it up
            self._cancel_clean_up()
            for slot in self._slots:
                self._forget_arrays(slot)
            self._slots, self._callers, self.is_freed = [], _Slot(None), True
            run_all([self.consumer.release, functools.partial(run_postponed_clean_ups, self.adapter)])

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"The binding of {self} is closed. Make a new one.")

    def _require_free(self, adapter: DeviceAdapter) -> None:
        self._require_open()
        if self.is_mapped:
            raise BusyError(
                f"The binding of {self} is mapped already, here or in another thread. Leave that `with` block first."
            )
        if adapter is not self.adapter:
            fix = "Make the binding with the device that you write from."
            adapter.require_same(self.adapter.device, "the binding", fix)

    def _next_buffer(self, adapter: DeviceAdapter, dtype: Any) -> tuple[_Slot, wp.array]:
        """Wait until the consumer is done with the next buffer, and order the current stream behind its last use."""
        self._require_free(adapter)
        if not self._slots:
            raise ValueError(
                f"The binding of {self} was made with slots=0, so it has no buffer to fill. Give it slots, or "
                "pass your own array to write_attribute_from_warp with wait=True."
            )
        slot = self._slots[self._turn]
        _reclaim(slot)
        slot.stream = self.adapter.current_stream_after(slot.stream)
        return slot, slot.arrays[dtype] if dtype in slot.arrays else self._new_array(slot, dtype)

    def _publish(self, slot: _Slot) -> None:
        if self.consumer.waits_for_events:
            slot.event = self.adapter.record_event(slot.stream, slot.event)
        self._hand_over(slot, slot.memory.ptr or 0)
        self._turn = (self._turn + 1) % len(self._slots)

    def _new_array(self, slot: _Slot, dtype: Any) -> wp.array:
        """Make the array that this slot yields from now on for ``dtype``. The buffer grows if it is too short."""
        total = self.rows.total
        if total > slot.memory.size:
            keep_alive_until_done(self.adapter, slot.stream, slot.memory)
            length = min(max(total, slot.memory.size * 3 // 2), MOST_VALUES)
            slot.memory = wp.zeros(length, self.rows.dtype, self.adapter.memory)
        if None not in slot.arrays:
            whole = slot.memory if total == slot.memory.size else view_of(slot.memory, self.rows.dtype, (total,))
            slot.arrays = {None: whole, self.rows.dtype: whole}
        if dtype not in slot.arrays:
            slot.arrays[dtype] = view_as(slot.arrays[None], dtype, "the binding")
        self.adapter.ring_arrays.update({id(array): array for array in slot.arrays.values()})
        return slot.arrays[dtype]

    def _forget_arrays(self, slot: _Slot) -> None:
        for array in slot.arrays.values():
            self.adapter.ring_arrays.pop(id(array), None)
        slot.arrays = {}

    def _end_fill(self, slot: _Slot) -> None:
        with self._lock:
            self.adapter.begin_hand_off()
            slot.stream = self.adapter.current_stream_after(slot.stream)
            if self._is_closed:  # inside the block, so the buffer is freed as soon as the caller drops it
                self.adapter.wait_for_stream(slot.stream)

    def _hand_over(self, slot: _Slot, location: Location) -> PendingOperation | None:
        if not self.rows.count:
            return None
        if not _is_described(slot, self.rows, location):
            slot.described = None  # until the description, which may be changed in place, is whole again
            slot.description = self.consumer.describe(self.rows, location, slot.description)
            slot.described = (self.rows, location)
        try:
            return self._submit(slot)
        except (KeyboardInterrupt, SystemExit) as error:
            # The write may be queued with its operation lost. A repeat runs after it, and can be waited for.
            if slot.operation is None:
                clean_up_after(error, lambda: self._submit(slot).wait())
            raise

    def _submit(self, slot: _Slot) -> PendingOperation:
        fence = (handle_of(slot.stream), None) if slot.event is None else (None, slot.event.cuda_event)
        with self.adapter.made_current():
            slot.operation = self.consumer.submit(slot.description, *fence)
        return slot.operation


def _gather(rows: Rows, location: Location, buffer: wp.array) -> None:
    """Copy the values at ``location`` into ``buffer``, one prim after the other."""
    step = size_of(rows.dtype)
    if isinstance(location, int):
        copy_bytes(buffer, 0, location, rows.total * step)
        return
    assert rows.sizes is not None
    for offset, address, size in zip(rows.offsets.tolist(), location.tolist(), rows.sizes.tolist(), strict=True):
        copy_bytes(buffer, offset, address, size * step)


def _is_described(slot: _Slot, rows: Rows, location: Location) -> bool:
    if slot.described is None or slot.described[0] is not rows or type(slot.described[1]) is not type(location):
        return False
    return bool(slot.described[1] == location if isinstance(location, int) else np.all(slot.described[1] == location))


def _reclaim(slot: _Slot) -> None:
    """Wait until the consumer has taken the slot's last write, and raise if that failed."""
    if (operation := slot.operation) is not None:
        operation.wait_without_raising()
        slot.operation = None
        operation.wait()


def _drain(adapter: DeviceAdapter, slots: list[_Slot], then: Callable[[], None] = lambda: None) -> None:
    """Wait for each write, even if some failed, and for the streams. ``then`` runs only if the streams are done."""

    def wait_for_streams() -> None:
        for stream in {id(slot.stream): slot.stream for slot in slots}.values():
            adapter.wait_for_stream(stream)
        then()

    run_all([*(functools.partial(_reclaim, slot) for slot in slots), wait_for_streams])
