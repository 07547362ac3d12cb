"""Where the releases of ovstage differ, and what its errors mean. ``_columns`` does the same for its reads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovrtx_device._core.operations import PendingOperation

LATEST = 2**63 - 1  # the highest ordinal that every release takes: they are signed from 0.4


class StageOperation(PendingOperation):
    """Ctrl-C lands when ovstage's native wait returns: its Python operation is used up, and its outcome is unread."""

    __slots__ = ("_stage",)

    def __init__(self, operation: Any, stage: Any) -> None:
        super().__init__(operation)
        self._stage = stage

    def _resume_wait(self) -> None:
        operation = self._operation
        if number_of(operation) is not None and hasattr(operation, "status"):
            operation = type(operation)(self._stage, operation.status, operation.op_id)  # asks the native side again
        try:
            operation.wait()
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
        self._operation = stage.__class__.advance_write_floor(stage, ordinal=0)  # hidden from a spy on the instance
        self.number = number_of(self._operation)

    def wait(self) -> None:
        unless_destroyed(self._release)

    def _release(self) -> None:
        if self._stage.release_op(self._operation.op_id):  # far cheaper than a wait, but refused until it has run
            self._operation.wait()


def import_ovstage() -> Any:
    """The ``ovstage`` module, looked up at each use because tests replace it."""
    try:
        import ovstage
    except ModuleNotFoundError as error:
        if error.name == "ovstage":
            error.add_note("ovrtx_device.stage needs it: pip install ovstage")
        raise
    return ovstage


def has_code(error: BaseException, *names: str) -> bool:
    """Whether ``error`` is an ``OvstageError`` with one of these ``ErrorCode`` names."""
    kind = getattr(import_ovstage(), "OvstageError", None)
    if not isinstance(kind, type) or not isinstance(error, kind):  # the path dictionary's codes overlap with these
        return False
    codes = import_ovstage().ErrorCode
    return any(vars(error).get("code") == getattr(codes, name, name) for name in names)


def unless_destroyed(call: Callable[[], object]) -> None:
    """Make a call that a destroyed stage has no need of. It has taken its handles with it, for one."""
    try:
        call()
    except RuntimeError as error:
        # The path dictionary has one code for all its errors, so only its text tells.
        if not has_code(error, "INVALID_HANDLE") and "destroyed" not in str(error):
            raise


def answers_questions(stage: Any) -> bool:
    """Whether the stage can say what it holds. A user's mock only takes writes, and may count every other call."""
    return hasattr(stage.__class__, "get_attribute_write_floor") and not hasattr(stage, "mock_calls")


def has_placement() -> bool:
    """Whether a read can ask for GPU memory, which it can from 0.3."""
    return hasattr(import_ovstage(), "Placement")


def number_of(operation: Any) -> int | None:
    """A stage numbers its operations in order, so a gap between two of ours shows that someone else has used it."""
    number = raw_id(getattr(operation, "op_id", None))
    return number if isinstance(number, int) else None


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
    if hasattr(stage.__class__, "get_oldest_preserved_ordinal") and answers_questions(stage):
        with stage.get_oldest_preserved_ordinal() as query:  # any question will do
            query.wait()


def make_path_list(dictionary: Any, paths: Sequence[str]) -> Any:
    """``create_path_list_from_strings`` for checked paths, several times faster.

    ovstage spends most of that call packing the strings for C, one at a time. Where its packer gives what it gives in
    0.2 and 0.3, our own dictionary object gets one that packs all at once.
    """
    packer = getattr(type(dictionary), "_string_array", None)
    kind = packer([])[0]._type_ if packer and len(paths) > 16 else None
    if kind is None or kind._fields_ != [("ptr", ctypes.c_char_p), ("length", ctypes.c_size_t)]:
        return dictionary.create_path_list_from_strings(list(paths))
    text = np.frombuffer("\0".join((*paths, "")).encode(), np.uint8)
    ends = np.flatnonzero(text == 0)
    starts = np.r_[0, ends[:-1] + 1]
    table = (kind * len(paths)).from_buffer(np.stack([text.ctypes.data + starts, ends - starts], axis=1))
    dictionary._string_array = lambda _: (table, text)
    try:
        return dictionary.create_path_list_from_strings(paths)
    finally:
        del dictionary._string_array


def raw_id(handle: Any) -> Any:
    """The integer behind a token, a path or an operation's id. Each has a type of its own from 0.4."""
    return getattr(handle, "raw_id", handle)


def path_text(dictionary: Any, path_id: Any) -> str:
    """The path that a value of a relationship stands for."""
    return str(dictionary.path_to_string(getattr(import_ovstage(), "PrimPath", int)(int(path_id))))


def token_text(dictionary: Any, token_id: Any) -> str:
    """The text that a token's value stands for. The dictionary does not hold the empty one, which is 0."""
    return str(dictionary.token_to_string(getattr(import_ovstage(), "Token", int)(int(token_id)))) if token_id else ""
