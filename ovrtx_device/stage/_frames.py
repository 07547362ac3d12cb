"""What a writer shares with its bindings: the stage, the ordinal, and the operations in flight."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
import weakref
from typing import Any

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.errors import clean_up_after, warn_caller
from ovrtx_device._core.lifetimes import clean_up_when_dropped, register_operation_owner
from ovrtx_device._core.operations import PendingOperation, wait_for_all
from ovrtx_device._core.ring import Ring
from ovrtx_device.stage._adapter import (
    Marker,
    StageOperation,
    answers_questions,
    has_code,
    number_of,
    unless_destroyed,
    wait_until_idle,
    write_floor,
)

_MOST_HOST_WRITES = 256


@dataclasses.dataclass
class _KnownFloor:
    """Shared by the writers of one stage, since ovstage itself knows of a seal only once it has run."""

    ordinal: int = -1
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


_known_floors: weakref.WeakValueDictionary[int, _KnownFloor] = weakref.WeakValueDictionary()


class Frames:
    """Gives each write its ordinal, and seals frames.

    Asking for the write floor waits for everything that is queued, so an ordinary frame never does. ovstage refuses at
    once a write at or below the floor, and numbers its operations: if a marker's number follows that of our last write
    or seal, nobody has sealed since. The next seal's own number would tell too late, because sealing an ordinal a
    second time succeeds and leaves no trace.
    """

    def __init__(self, stage: Any, adapter: DeviceAdapter) -> None:
        self.stage, self.adapter = stage, adapter
        self.lock = threading.RLock()
        self.ordinal = 1
        self.follows_floor = True
        """Whether to move above an ordinal that someone else has sealed. The application owns the ordinals if not."""
        self.rings: list[Ring] = []
        self.can_ask = answers_questions(stage)
        self._floor = _known_floors.setdefault(id(stage), _KnownFloor()) if self.can_ask else _KnownFloor()
        self._host_writes: list[PendingOperation] = []
        self._sealing: list[PendingOperation] = []  # the writes and the seal of a commit that was not waited for
        self._markers: list[PendingOperation] = []
        self._written_at = -1
        self._last_number: int | None = None  # of our last write, marker or seal
        register_operation_owner(adapter, self)
        wait = functools.partial(_wait_for_each, self._sealing, self._host_writes, self._markers)
        clean_up_when_dropped(self, adapter, wait)

    def pending_operations(self) -> list[PendingOperation]:
        """Those that no ring owns."""
        return self._sealing + self._host_writes + self._markers

    def open_ordinal(self) -> int:
        """The ordinal for the application to edit the stage at."""
        if self.follows_floor and self.can_ask:
            unless_destroyed(self._ask_floor)
            self._rise()
        return self.ordinal

    def write(self, query: Any, attribute: str, tensors: Any, options: dict[str, Any]) -> PendingOperation:
        """Start a write in the open frame. Raises if ovstage refuses it at once."""
        with self._floor.lock:
            self._rise()
            if self._written_at != self.ordinal:  # ovstage may run writes of different ordinals in any order
                for earlier in self._pending_writes() + self._sealing[:-1]:
                    earlier.wait_without_raising()
            operation = self.stage.write_attribute(query, attribute, ordinal=self.ordinal, tensors=tensors, **options)
        if getattr(operation, "ok", True) is False:  # only a wait says why
            try:
                operation.wait()
            except RuntimeError as error:
                if not (self.follows_floor and self.can_ask and has_code(error, "WRITE_FLOOR_VIOLATION")):
                    raise
                if self._ask_floor(attribute) < self.ordinal:
                    raise
            return self.write(query, attribute, tensors, options)
        self._written_at, self._last_number = self.ordinal, number_of(operation)
        return StageOperation(operation, self.stage)

    def write_from_host(self, query: Any, attribute: str, tensors: Any, options: dict[str, Any]) -> PendingOperation:
        """Start a write of memory that ``tensors`` keep alive. The next commit or flush reports a late failure."""
        if len(self._host_writes) >= _MOST_HOST_WRITES:
            self._wait(self._host_writes)
            self._host_writes.clear()
        try:
            self._host_writes.append(self.write(query, attribute, tensors, options))
        except (KeyboardInterrupt, SystemExit) as error:
            # The write may be queued with its operation lost, and its memory is about to go.
            clean_up_after(error, lambda: wait_until_idle(self.stage))
            raise
        return self._host_writes[-1]

    def commit(self, wait: bool) -> int:
        writes = self._pending_writes()
        must_ask = self.can_ask and self._others_may_have_sealed()
        self._wait(self._sealing + writes if wait else self._sealing)
        if must_ask:
            self._ask_floor()
        sealed = self._seal(writes)
        if wait:
            self._wait(self._sealing[-1:])
            self._sealing.clear()
        self._release_markers(keep=0 if wait else 1)  # each has run by the time that its frame is sealed
        return sealed

    def flush(self) -> None:
        self._wait(self._sealing + self._pending_writes())
        self._host_writes.clear()
        self._release_markers()

    def _wait(self, operations: list[PendingOperation]) -> None:
        try:
            wait_for_all(operations)
        except RuntimeError as error:
            if has_code(error, "OP_FAILED"):  # perhaps behind a seal that had not run yet when the write was accepted
                self._last_number = None
            clean_up_after(error, self._release_markers)
            raise

    def _release_markers(self, keep: int = 0) -> None:
        while len(self._markers) > keep:
            self._markers.pop(0).wait()

    def _others_may_have_sealed(self) -> bool:
        marker = Marker(self.stage)
        self._markers.append(PendingOperation(marker))
        if not self._last_number or marker.number != self._last_number + 1 or self._written_at > self.ordinal:
            return True
        self._last_number = marker.number
        return False

    def _seal(self, writes: list[PendingOperation]) -> int:
        with self._floor.lock:
            self._rise()
            sealed = self.ordinal
            if self.can_ask and sealed <= self._floor.ordinal:
                warn_caller(
                    f"Ordinal {sealed} was sealed before this commit: the write floor is {self._floor.ordinal}. "
                    "Set writer.ordinal above it, or make the StageWriter with no ordinal= to have it follow the floor."
                )
            self.ordinal += 1  # first, so that no interruption leaves it at or below the floor
            seal = self.stage.advance_write_floor(ordinal=sealed)
            self._sealing[:] = [*writes, StageOperation(seal, self.stage)]
            self._host_writes.clear()
            self._last_number = number_of(seal)
            self._floor.ordinal = max(self._floor.ordinal, sealed)
        return sealed

    def _pending_writes(self) -> list[PendingOperation]:
        writes = self._host_writes.copy()
        for ring in self.rings:
            writes += ring.pending_operations()
        return writes

    def _ask_floor(self, attribute: str | None = None) -> int:
        floor = write_floor(self.stage, attribute)
        with self._floor.lock:
            self._floor.ordinal = max(self._floor.ordinal, floor)
        return floor

    def _rise(self) -> None:
        if self.follows_floor and self.ordinal <= self._floor.ordinal:
            self.ordinal = self._floor.ordinal + 1


def _wait_for_each(*lists: list[PendingOperation]) -> None:
    wait_for_all(itertools.chain(*lists))
