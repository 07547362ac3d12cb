"""The one ring of kept buffers. ovrtx and ovstage bindings differ only in how they describe and submit a buffer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import warp as wp

from ovrtx_device._arrays import view_as
from ovrtx_device._device import (
    begin_hand_off,
    context_for,
    finish_stream,
    handle_of,
    memory_of,
    require_on,
    stream_after,
)
from ovrtx_device._errors import clean_up_after, run_all
from ovrtx_device._in_flight import Ticket, enrol, hold, tidy, when_dropped
from ovrtx_device._rows import Row, Rows, whole_number

_REMEMBERED = 4  # descriptions of callers' own arrays: enough for a simulation that rotates its states


@dataclasses.dataclass
class _Slot:
    buffer: wp.array
    stream: wp.Stream | None  # all use of the buffer so far is ordered before the end of this stream
    described: Any = None
    ticket: Ticket | None = None


class Ring:
    """A binding that fills buffers of its own in turn. The hand-offs call ``_fill`` and ``_publish``."""

    def __init__(self, device: wp.Device, rows: Rows, slots: int, lock: threading.RLock | None = None) -> None:
        stream = begin_hand_off(device)
        count = whole_number(slots, "slots", least=1, most=64)
        self._device, self._rows = device, rows
        self._lock = lock or threading.RLock()
        self._slots = [_Slot(None, stream) for _ in range(count)]
        self._turn = 0
        self._own = _Slot(None, None)  # the last write of a caller's own arrays
        self._descriptions: dict[object, Any] = {}
        self._filling = self._closed = False
        self._disarm = when_dropped(self, device, functools.partial(_drain, device, [*self._slots, self._own]))
        tidy(device)
        for slot in self._slots:  # last, so that running out of memory half way frees nothing that is being zeroed
            slot.buffer = wp.zeros(rows.total, rows.dtype, memory_of(device))
            slot.buffer._in_ring = True  # tells ovrtx_device.graphs that this address will come back
        enrol(device, self)

    def close(self) -> None:
        """Block until the consumer is done with every buffer, then free them. Can be repeated.

        Raises:
            RuntimeError: A write failed and nothing has reported it yet. Everything is released all the same.
        """
        with self._lock:
            if self._slots:
                begin_hand_off(self._device)
                self._closed = True
                _drain(self._device, [*self._slots, self._own], then=self._free)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def _describe(self, rows: list[Row], whole: Row | None) -> Any:
        """What ``_submit`` takes for this memory: ``whole`` if the rows lie back to back, else ``rows``."""
        raise NotImplementedError

    def _submit(self, described: Any, stream: int | None) -> Ticket:
        raise NotImplementedError

    def _release(self) -> None:
        """Give back whatever else the binding owns."""

    def _free(self) -> None:
        if not self._tickets():  # otherwise Ctrl-C cut a wait short, and the next close takes it up
            self._disarm()
            self._slots, self._own, self._descriptions = [], _Slot(None, None), {}
            run_all([self._release, functools.partial(tidy, self._device)])

    def _tickets(self) -> list[Ticket]:
        return [slot.ticket for slot in (*self._slots, self._own) if slot.ticket is not None]

    def _require_free(self, device: wp.Device) -> None:
        if self._closed:
            raise RuntimeError(f"Expected an open binding, found {self!r} closed. Make a new one.")
        if self._filling:
            raise RuntimeError(
                f"Expected one write at a time, found {self!r} mapped already, here or in another thread. "
                "Leave that `with` block first."
            )
        require_on(device, self._device, "the binding", "Make the binding with the device that you write from.")

    @contextlib.contextmanager
    def _fill(self, device: wp.Device, dtype: Any) -> Iterator[wp.array]:
        """Yield the next buffer once its consumer is done with it, and submit it unless the block raises."""
        mine = False
        try:
            with self._lock:
                self._require_free(device)
                slot = self._slots[self._turn]
                array = slot.buffer
                if dtype is not None and dtype is not array.dtype:
                    array = view_as(array, dtype, "the binding")
                    array._in_ring = True
                self._filling = mine = True
                _reclaim(slot)
                slot.stream = stream_after(device, slot.stream)
            try:
                yield array
            except BaseException as error:
                clean_up_after(error, lambda: self._end_fill(slot))
                raise
            with self._lock:
                self._filling = mine = False
                self._end_fill(slot)
                self._require_free(device)
                if self._rows.count:
                    if slot.described is None:
                        slot.described = self._describe([], (slot.buffer.ptr or 0, self._rows.total))
                    self._hand_over(slot, slot.described)
                self._turn = (self._turn + 1) % len(self._slots)
        finally:
            if mine:
                self._filling = False

    def _end_fill(self, slot: _Slot) -> None:
        with self._lock:
            begin_hand_off(self._device)
            slot.stream = stream_after(self._device, slot.stream)
            if self._closed:  # inside the block, so the buffer is freed as soon as the caller drops it
                finish_stream(self._device, slot.stream)

    def _publish(self, data: Any, device: wp.Device, stream: wp.Stream | None) -> None:
        """Submit a caller's own arrays where they lie, and wait, because the caller is free to refill them next."""
        with self._lock:
            self._require_free(device)
            arrays, rows, whole = self._rows.locate(data, device)
            if not self._rows.count:
                return
            own = self._own
            _reclaim(own)
            key = whole or tuple(rows)
            described = self._descriptions.pop(key) if key in self._descriptions else self._describe(rows, whole)
            self._descriptions[key] = described
            if len(self._descriptions) > _REMEMBERED:
                del self._descriptions[next(iter(self._descriptions))]
            own.buffer, own.stream = arrays, stream
            try:
                self._hand_over(own, described).wait()
            finally:
                if own.ticket is not None:
                    own.ticket.finish()  # after Ctrl-C too, the arrays are the caller's again
                hold(device, stream, (arrays, own.ticket))
                own.buffer = None

    def _hand_over(self, slot: _Slot, described: Any) -> Ticket:
        try:
            return self._queue(slot, described)
        except (KeyboardInterrupt, SystemExit) as error:
            # The write may be queued with its operation lost. A repeat runs after it, and can be waited for.
            if slot.ticket is None:
                clean_up_after(error, lambda: self._queue(slot, described).wait())
            raise

    def _queue(self, slot: _Slot, described: Any) -> Ticket:
        with context_for(self._device, slot.stream):
            slot.ticket = self._submit(described, handle_of(slot.stream))
        return slot.ticket


def close_after(error: BaseException | None, close: Callable[[], None]) -> None:
    """The end of a ``with`` block: a failure to close never replaces the block's own exception."""
    if error is None:
        close()
    else:
        clean_up_after(error, close)


def _reclaim(slot: _Slot) -> None:
    if (ticket := slot.ticket) is not None:
        ticket.finish()
        slot.ticket = None
        ticket.wait()


def _drain(device: wp.Device, slots: list[_Slot], then: Callable[[], None] = lambda: None) -> None:
    """Wait for each write, even if some failed, and for the streams. ``then`` runs only if the streams are done."""

    def finish_streams() -> None:
        for stream in {id(slot.stream): slot.stream for slot in slots}.values():
            finish_stream(device, stream)
        then()

    run_all([*(functools.partial(_reclaim, slot) for slot in slots), finish_streams])
