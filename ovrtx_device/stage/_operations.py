"""Waiting for a stage's operations, and querying its write floor."""

from __future__ import annotations

import threading
from typing import Any

from ovrtx_device._core.operations import PendingOperation
from ovrtx_device.stage._errors import has_code, unless_destroyed
from ovrtx_device.stage._ovstage import import_ovstage, raw_id
from ovrtx_device.stage._shared import shared_state


class StageOperation(PendingOperation):
    """An ovstage operation and its sequence number. A gap between two of our numbers shows that others ran."""

    __slots__ = ("_stage", "number")

    def __init__(self, operation: Any, stage: Any, lock: threading.RLock) -> None:
        super().__init__(operation, lock)
        self._stage, self.number = stage, raw_id(operation.op_id)

    def _resume_wait(self) -> None:
        """Repeat an interrupted wait on a new operation object with the same id.

        Ctrl-C is raised as the native wait returns, which leaves the original object consumed and its result unread.
        """
        used_up = self._operation
        try:
            type(used_up)(self._stage, used_up.status, used_up.op_id).wait()
        except RuntimeError as error:
            if not has_code(error, "INVALID_ARGUMENT", "INVALID_HANDLE"):  # these mean that the first wait completed
                raise


class Marker:
    """A no-op operation, whose sequence number shows whether other operations ran before it.

    It seals ordinal 0, which is the initial write floor. A query for the floor would have a number too, but releasing a
    query blocks while a write runs.
    """

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self._operation = stage.advance_write_floor(ordinal=0)
        self.number = raw_id(self._operation.op_id)

    def wait(self) -> None:
        unless_destroyed(self._release)

    def _release(self) -> None:
        # Much cheaper than a wait, but returns an error until the operation has run.
        if self._stage.release_op(self._operation.op_id):
            self._operation.wait()


def write_floor(stage: Any, attribute: str | None = None) -> int:
    """The highest sealed ordinal, of the stage or of one attribute. Blocks until the stage has run what is queued."""
    with stage.get_attribute_write_floor(attribute) as query:
        query.wait()
        return int(query.fetch())


def wait_until_idle(stage: Any) -> None:
    """Block until the stage has run what is queued. Do this before a read.

    ovstage rejects a read of data that a queued write or seal affects. Worse, a read locks its prims as soon as it is
    queued. An earlier queued write then fails if it is the first write to one of those prims' attributes.
    """
    wait_for_usd(stage)
    with stage.get_oldest_preserved_ordinal() as query:  # any query waits for the queue
        query.wait()


def wait_for_usd(stage: Any) -> None:
    """Block until the application's last USD operation is done. USD operations run outside the stage's queue."""
    shared = shared_state(stage)
    if shared.usd_operation is not None:
        number, shared.usd_operation = shared.usd_operation, None
        # Raises a failure only if no other wait has raised it.
        import_ovstage().population.Operation(stage, 0, number).wait()
