"""The ring of reusable buffers behind ovrtx and ovstage bindings. A ``Consumer`` submits them to either library."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

from ovrtx_device._core.arrays import view_as, view_of
from ovrtx_device._core.device import DeviceAdapter, handle_of
from ovrtx_device._core.errors import BusyError, ClosedError, clean_up_after, run_all
from ovrtx_device._core.lifetimes import (
    clean_up_when_dropped,
    keep_alive_until_done,
    register_operation_owner,
    run_postponed_clean_ups,
)
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.published import Values
from ovrtx_device._core.rows import MOST_VALUES, Location, Rows, whole_number
from ovrtx_device._core.slots import Consumer, Slot, drain
from ovrtx_device._core.torch_order import join_torch, make_torch_wait, rejoin_torch, wait_for_torch
from ovrtx_device.typing import _Sizes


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
        self._slots = [Slot(stream) for _ in range(count)]
        self._turn = 0
        self._in_place_slot = Slot(None)  # the last write of a caller's own arrays
        self._is_discarded = self._is_closed = self.is_freed = False
        clean_up = functools.partial(drain, adapter, [*self._slots, self._in_place_slot], consumer.published)
        self._cancel_clean_up = clean_up_when_dropped(self, adapter, clean_up, self._lock)
        run_postponed_clean_ups(adapter)
        # Allocate after registering the clean-up, so that an out-of-memory error frees no buffer that is still being
        # zeroed.
        for slot in self._slots:
            slot.memory = wp.zeros(rows.total, rows.dtype, adapter.memory)
        register_operation_owner(adapter, self)
        consumer.published.is_needed |= count > 0

    def __str__(self) -> str:
        return f"{self.consumer} on {self.rows.count} prims, on {self.adapter.device}"

    def fill(self, adapter: DeviceAdapter, dtype: Any, torch_stream: wp.Stream | None) -> Iterator[wp.array]:
        """The generator of a mapping block. It yields the current values, and submits them unless the block raises."""
        mapped_here = False
        try:
            with self._lock:
                slot, array = self._next_buffer(adapter, dtype, torch_stream)
                self.is_mapped = mapped_here = True
                self._is_discarded = False
                require_filled = self._copy_current_values(slot)
                join_torch(self.adapter, torch_stream)
            try:
                yield array
            except BaseException as error:
                clean_up_after(error, lambda: self._end_fill(slot, torch_stream))
                raise
            with self._lock:
                self.is_mapped = mapped_here = False
                self._end_fill(slot, torch_stream)
                self._require_free(adapter)
                if not self._is_discarded:
                    if require_filled is not None:
                        self.adapter.wait_for_stream(slot.stream)
                        require_filled(slot.arrays[None].numpy())
                    self._publish(slot)
        finally:
            if mapped_here:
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

    def resize(self, sizes: _Sizes) -> None:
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
        """Submit a caller's own arrays directly, and wait, because the caller may overwrite them afterwards."""
        with self._lock:
            self._require_free(adapter)
            arrays, location = self.rows.locate(data, adapter)
            slot, published = self._in_place_slot, self.consumer.published
            runs = self.rows.runs(location) if published.is_needed else []
            slot.reclaim()
            torch_stream = wait_for_torch(self.adapter, for_fence=not self._slots)
            slot.memory, slot.stream = arrays, stream
            try:
                copy = functools.partial(self.adapter.gather, runs)
                kept = self._fill_next(copy, torch_stream) if self._slots else None
                if operation := self._hand_over(slot, location, kept):
                    self.consumer.wait_for_writes()  # the earlier ones are collected while this one runs
                    operation.wait()
                    if kept is None and published.is_needed:  # for the next block of another binding
                        published.follow(self.adapter)
                        published.keep_copy(self.adapter, runs, self.rows.sizes)
            finally:
                if slot.operation is not None:
                    slot.operation.wait_without_raising()  # even after Ctrl-C, the caller may reuse the arrays
                # This must follow the wait, in which ovrtx makes the stream wait for its own read of the arrays.
                keep_alive_until_done(self.adapter, stream, (arrays, slot.operation))
                slot.memory = None
                make_torch_wait(self.adapter, torch_stream)

    def write_copy(self, data: Any, adapter: DeviceAdapter, torch_stream: wp.Stream | None) -> None:
        """Copy a caller's arrays into the next buffer on the current stream, and submit that."""

        def copy(buffer: wp.array) -> None:
            if torch_stream is not None:
                wait_for_torch(self.adapter)
            self.adapter.gather(self.rows.runs(location), buffer)
            make_torch_wait(self.adapter, torch_stream)

        with self._lock:
            self._require_free(adapter)
            arrays, location = self.rows.locate(data, adapter)
            self._publish(self._fill_next(copy, torch_stream, arrays))

    def write_from(
        self, sources: list[Any], fill: Callable[[wp.array], object], torch_stream: wp.Stream | None
    ) -> None:
        """Have ``fill`` queue work that reads ``sources`` and fills all of the next buffer, then submit that buffer."""
        with self._lock:
            self._publish(self._fill_next(fill, torch_stream, sources))

    def pending_operations(self) -> list[PendingOperation]:
        return [slot.operation for slot in (*self._slots, self._in_place_slot) if slot.operation is not None]

    def close(self) -> None:
        with self._lock:
            if not self.is_freed:
                self.adapter.begin_hand_off()
                self._is_closed = True
                drain(self.adapter, [*self._slots, self._in_place_slot], self.consumer.published, then=self._free)

    def free_if_idle(self) -> None:
        """Close a ring that nobody can write to any more, unless that would mean waiting for the GPU or a write."""
        with self._lock:
            if not self.is_freed and all(operation.has_run for operation in self.pending_operations()):
                self._is_closed = True
                for slot in self._slots:
                    keep_alive_until_done(self.adapter, slot.stream, (slot.memory, slot.sources, self.consumer))
                for slot in (*self._slots, self._in_place_slot):
                    slot.operation = None  # the consumer reports any failure of the operation
                self._free()

    def _free(self) -> None:
        if not self.pending_operations():  # otherwise Ctrl-C interrupted a wait, which the next close resumes
            self._cancel_clean_up()
            for slot in self._slots:
                self._forget_arrays(slot)
            self._slots, self._in_place_slot, self.is_freed = [], Slot(None), True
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

    def _next_buffer(self, adapter: DeviceAdapter, dtype: Any, torch_stream: wp.Stream | None) -> tuple[Slot, wp.array]:
        """Wait until the consumer is done with the next buffer, and order the current stream behind its last use."""
        self._require_free(adapter)
        if not self._slots:
            raise ValueError(
                f"The binding of {self} was made with slots=0, so it has no buffer to fill. Give it slots, or "
                "pass your own array to write_attribute_from_warp with wait=True."
            )
        slot = self._slots[self._turn]
        slot.reclaim()
        slot.stream = self.adapter.current_stream_after(slot.stream)
        published = self.consumer.published
        if published.stream is not slot.stream:
            published.follow(self.adapter)
        # The buffer still holds the published values, as with slots=1.
        if (values := published.values) is not None and values.memory is slot.memory:
            published.keep_copy(self.adapter, [(slot.memory.ptr or 0, values.byte_count)], values.sizes)
        if torch_stream is not None and not torch_stream.cuda_stream:
            # The consumer copies on the default stream. That is also torch's stream here, so it is about to wait for
            # all the work on Warp's stream.
            self.consumer.catch_up()
        return slot, slot.arrays[dtype] if dtype in slot.arrays else self._new_array(slot, dtype)

    def _copy_current_values(self, slot: Slot) -> Callable[[Any], None] | None:
        """Copy the published values into ``slot``. If some are unknown, return a check to run when the block ends."""
        published = self.consumer.published
        host = self.consumer.read(self.rows) if published.is_stale else None
        if host is not None:
            published.upload(self.adapter, host)
        published.copy_to(self.adapter, slot.arrays[None], self.rows)
        return None if host is None else host.require_filled

    def _fill_next(
        self, fill: Callable[[wp.array], object], torch_stream: wp.Stream | None, sources: list[Any] | None = None
    ) -> Slot:
        """Call ``fill`` on the next buffer, and return its slot. ``fill`` must not change stream or begin a capture."""
        slot, array = self._next_buffer(self.adapter, None, torch_stream)
        if sources and (len(sources) != len(slot.sources) or not all(map(operator.is_, sources, slot.sources))):
            keep_alive_until_done(self.adapter, slot.stream, slot.sources)
            slot.sources = sources
        try:
            self.is_mapped = True
            fill(array)
        finally:
            self.is_mapped = False
        return slot

    def _publish(self, slot: Slot) -> None:
        if self.consumer.waits_for_events:
            slot.event = self.adapter.record_event(slot.stream, slot.event)
        self._hand_over(slot, slot.memory.ptr or 0, slot)

    def _new_array(self, slot: Slot, dtype: Any) -> wp.array:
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

    def _forget_arrays(self, slot: Slot) -> None:
        for array in slot.arrays.values():
            self.adapter.ring_arrays.pop(id(array), None)
        slot.arrays = {}

    def _end_fill(self, slot: Slot, torch_stream: wp.Stream | None) -> None:
        with self._lock:
            self.adapter.begin_hand_off()
            slot.stream = self.consumer.published.stream = self.adapter.current_stream_after(slot.stream)
            rejoin_torch(self.adapter, torch_stream, for_fence=not self.consumer.waits_for_events)
            if self._is_closed:  # closed inside the block, so the buffer is freed as soon as the caller drops it
                self.adapter.wait_for_stream(slot.stream)

    def _hand_over(self, slot: Slot, location: Location, kept: Slot | None) -> PendingOperation | None:
        """Submit the values at ``location``. ``kept`` is the ring's slot that also holds them, if there is one."""
        if not self.rows.count:
            return None
        values = None if kept is None else Values(kept.memory, self.rows.byte_count, self.rows.sizes)
        turn = (self._turn + 1) % (len(self._slots) or 1)
        slot.describe(self.consumer, self.rows, location)
        try:
            return self._submit(slot)
        except (KeyboardInterrupt, SystemExit) as error:
            # The write may have been queued although its operation was never stored. Submit it again: the second write
            # runs after the first, and can be waited for.
            if slot.operation is None:
                clean_up_after(error, lambda: self._submit(slot).wait())
            raise
        finally:
            if slot.operation is not None:
                self.consumer.published.values, self.consumer.published.is_stale, self._turn = values, False, turn

    def _submit(self, slot: Slot) -> PendingOperation:
        fence = (handle_of(slot.stream), None) if slot.event is None else (None, slot.event.cuda_event)
        with self.adapter.made_current():
            slot.operation = self.consumer.submit(slot.description, *fence)
        return slot.operation
