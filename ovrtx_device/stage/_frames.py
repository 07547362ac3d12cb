"""The frame state that a writer shares with its bindings: the stage, the ordinal, and the operations in flight."""

from __future__ import annotations

import dataclasses
from typing import Any

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.errors import clean_up_after
from ovrtx_device._core.lifetimes import clean_up_when_dropped, register_operation_owner
from ovrtx_device._core.operations import PendingOperation, wait_for_all
from ovrtx_device.stage._errors import has_code, unless_destroyed
from ovrtx_device.stage._operations import Marker, StageOperation, wait_until_idle, write_floor
from ovrtx_device.stage._shared import shared_state

_MOST_OPEN_WRITES = 256


@dataclasses.dataclass
class _InFlight:
    """The operations that may not have run yet, or whose failure has not been raised yet."""

    writes: list[PendingOperation] = dataclasses.field(default_factory=list)
    """The writes of the open frame."""
    sealed_writes: list[PendingOperation] = dataclasses.field(default_factory=list)
    """The writes of the frame that was committed last."""
    seal: PendingOperation | None = None
    markers: list[PendingOperation] = dataclasses.field(default_factory=list)

    def last_commit(self) -> list[PendingOperation]:
        return [] if self.seal is None else [*self.sealed_writes, self.seal]

    def all(self) -> list[PendingOperation]:
        return self.last_commit() + self.writes + self.markers

    def wait(self) -> None:
        wait_for_all(self.all())


class Frames:
    """Assigns each write its ordinal, tracks its operation, and seals frames. Call its methods with ``lock`` held.

    To seal an ordinal is to advance the stage's write floor to it. Other code may do that too, but querying the floor
    waits for everything that is queued, so an ordinary frame detects it in two other ways. First, ovstage immediately
    rejects a write at or below the floor. Second, ovstage numbers its operations, so ``commit`` queues a no-op
    ``Marker``: if its number directly follows that of our last write or seal, nobody else has sealed since. Checking
    the number of our own next seal would be too late, because sealing an ordinal a second time succeeds and leaves no
    trace.
    """

    def __init__(self, stage: Any, adapter: DeviceAdapter) -> None:
        self.stage, self.adapter = stage, adapter
        self.shared = shared_state(stage)
        self.lock = self.shared.lock
        self.ordinal = 1
        self.follows_floor = True
        """Whether to skip past ordinals that other code has sealed. If false, the application chooses the ordinals."""
        self._in_flight = _InFlight()
        self.edited_at = -1
        """The ordinal of the last spawn."""
        self._written_at = -1
        self._last_number: int | None = None  # the operation number of our last write, marker or seal
        register_operation_owner(adapter, self)
        clean_up_when_dropped(self, adapter, self._in_flight.wait, self.lock)

    def pending_operations(self) -> list[PendingOperation]:
        return self._in_flight.all()

    def open_ordinal(self) -> int:
        """Return the ordinal at which the application should edit the stage."""
        if self.follows_floor:
            unless_destroyed(self._query_floor)
            self._move_above_floor()
        return self.ordinal

    def require_open_ordinal(self) -> None:
        """Wait for what is queued, and raise if the ordinal is sealed. Call this before any edit other than a write."""
        wait_until_idle(self.stage)
        self._query_floor()
        self._require_above_floor()

    def has_unsealed_changes(self) -> bool:
        """Whether this writer has changed the open frame and it is still unsealed. Blocks if the frame was changed."""
        changed_at = self.ordinal
        return changed_at in (self._written_at, self.edited_at) and self._query_floor() < changed_at

    def write(self, query: Any, attribute: str, tensors: Any, options: dict[str, Any]) -> PendingOperation:
        """Start a write in the open frame. A rejection raises here, and a later failure at the next commit."""
        in_flight = self._in_flight
        if len(in_flight.writes) >= _MOST_OPEN_WRITES:
            self._wait(in_flight.writes)
            in_flight.writes = []
        self.wait_for_earlier_frames()
        shared, was_ours = self.shared, self.shared.is_our_call
        try:  # shared.our_calls(), inlined because every write of every frame comes through here
            shared.is_our_call = True
            operation = self.stage.write_attribute(query, attribute, ordinal=self.ordinal, tensors=tensors, **options)
        finally:
            shared.is_our_call = was_ours
        if not operation.ok:
            self._raise_unless_floor_has_moved(operation, attribute)
            return self.write(query, attribute, tensors, options)
        in_flight.writes.append(write := StageOperation(operation, self.stage, self.lock))
        self._written_at, self._last_number = self.ordinal, write.number
        return write

    def wait_for_earlier_frames(self) -> None:
        """Wait for earlier frames' writes before a new write, since ovstage may run different ordinals in any order."""
        self._move_above_floor()
        if self._written_at != self.ordinal:
            for earlier in self._in_flight.writes + self._in_flight.sealed_writes:
                earlier.wait_without_raising()

    def wait_for_open_writes(self) -> None:
        """Wait for the open frame's writes, the oldest first. A failure is kept for the next commit."""
        for write in self._in_flight.writes:
            if not write.has_run:
                write.wait_without_raising()

    def commit(self, wait: bool) -> int:
        in_flight = self._in_flight
        must_query_floor = self._others_may_have_sealed()
        self._wait(in_flight.last_commit() + in_flight.writes if wait else in_flight.last_commit())
        self.adapter.raise_bad_index()
        if must_query_floor:
            self._query_floor()
        sealed = self._seal()
        if wait:
            in_flight.sealed_writes = []
            self._wait(in_flight.last_commit())
            in_flight.seal = None
        self._release_markers(keep=0 if wait else 1)  # a marker has run by the time that its frame is sealed
        return sealed

    def flush(self) -> None:
        self._wait(self._in_flight.last_commit() + self._in_flight.writes)
        self._in_flight.writes = []
        self._release_markers()

    def _raise_unless_floor_has_moved(self, refused: Any, attribute: str) -> None:
        """Raise a rejected write's error, unless other code has sealed its ordinal and the write can be retried.

        ovstage reports the reason for a rejection only when the operation is waited for.
        """
        try:
            refused.wait()
        except RuntimeError as error:
            may_repeat = self.follows_floor and has_code(error, "WRITE_FLOOR_VIOLATION")
            if not may_repeat or self._query_floor(attribute) < self.ordinal:
                raise

    def _wait(self, operations: list[PendingOperation]) -> None:
        try:
            wait_for_all(operations)
        except RuntimeError as error:
            # The write may have been queued behind a seal by other code, so make the next commit query the floor.
            if has_code(error, "OP_FAILED"):
                self._last_number = None
            clean_up_after(error, self._release_markers)
            raise

    def _release_markers(self, keep: int = 0) -> None:
        markers = self._in_flight.markers
        while len(markers) > keep:
            markers.pop(0).wait()

    def _others_may_have_sealed(self) -> bool:
        marker = Marker(self.stage)
        self._in_flight.markers.append(PendingOperation(marker, self.lock))
        if not self._last_number or marker.number != self._last_number + 1 or self._written_at > self.ordinal:
            return True
        self._last_number = marker.number
        return False

    def _require_above_floor(self) -> None:
        self._move_above_floor()
        if self.ordinal <= self.shared.floor:
            raise RuntimeError(
                f"Ordinal {self.ordinal} is sealed already: the write floor is {self.shared.floor}. "
                "Set writer.ordinal above it, or make the StageWriter with no ordinal= to have it follow the floor."
            )

    def _seal(self) -> int:
        self._require_above_floor()
        sealed, in_flight = self.ordinal, self._in_flight
        self.ordinal += 1  # before the seal, so that an interrupt cannot leave the ordinal at or below the floor
        seal = StageOperation(self.stage.advance_write_floor(ordinal=sealed), self.stage, self.lock)
        in_flight.seal, in_flight.sealed_writes, in_flight.writes = seal, in_flight.writes, []
        self._last_number = seal.number
        self.shared.raise_floor(sealed)
        return sealed

    def _query_floor(self, attribute: str | None = None) -> int:
        floor = write_floor(self.stage, attribute)
        self.shared.raise_floor(floor)
        return floor

    def _move_above_floor(self) -> None:
        if self.follows_floor and self.ordinal <= self.shared.floor:
            self.ordinal = self.shared.floor + 1
