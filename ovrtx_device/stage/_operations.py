"""Waiting for a stage, and asking it where its write floor is."""

from __future__ import annotations

import threading
from typing import Any

from ovrtx_device._core.operations import PendingOperation
from ovrtx_device.stage._errors import has_code, unless_destroyed
from ovrtx_device.stage._ovstage import import_ovstage, raw_id
from ovrtx_device.stage._shared import shared_state


class StageOperation(PendingOperation):
    """An operation of ovstage. A stage numbers them in order, so a gap between two of ours shows that others ran."""

    __slots__ = ("_stage", "number")

    def __init__(self, operation: Any, stage: Any, lock: threading.RLock) -> None:
        super().__init__(operation, lock)
        self._stage, self.number = stage, raw_id(operation.op_id)

    def _resume_wait(self) -> None:
        """Ctrl-C arrives as the native wait returns, so the Python operation is used up, with its outcome unread."""
        used_up = self._operation
        try:
            type(used_up)(self._stage, used_up.status, used_up.op_id).wait()
        except RuntimeError as error:
            if not has_code(error, "INVALID_ARGUMENT", "INVALID_HANDLE"):  # these mean that the first wait got there
                raise


class Marker:
    """An operation that changes nothing. A stage numbers its operations, so this one's number shows if others ran.

    It seals ordinal 0, where the floor starts. A query for the floor would have a number too, but releasing a query
    blocks while a write runs.
    """

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self._operation = stage.advance_write_floor(ordinal=0)
        self.number = raw_id(self._operation.op_id)

    def wait(self) -> None:
        unless_destroyed(self._release)

    def _release(self) -> None:
        if self._stage.release_op(self._operation.op_id):  # far cheaper than a wait, but refused until it has run
            self._operation.wait()


def write_floor(stage: Any, attribute: str | None = None) -> int:
    """The highest sealed ordinal, of the stage or of one attribute. Blocks until the stage has run what is queued."""
    with stage.get_attribute_write_floor(attribute) as query:
        query.wait()
        return int(query.fetch())


def wait_until_idle(stage: Any) -> None:
    """Block until the stage has run what is queued. Do this before a read.

    ovstage refuses a read of what a queued write or seal bears on. Worse, a read claims its prims as soon as it is
    queued, which makes an earlier write fail if that is the first to one of their attributes.
    """
    wait_for_usd(stage)
    with stage.get_oldest_preserved_ordinal() as query:  # any question will do
        query.wait()


def wait_for_usd(stage: Any) -> None:
    """Block until any USD operation that the application has started is done. It runs apart from the stage's own."""
    shared = shared_state(stage)
    if shared.usd_operation is not None:
        number, shared.usd_operation = shared.usd_operation, None
        import_ovstage().population.Operation(stage, 0, number).wait()  # which raises only what no other wait has
