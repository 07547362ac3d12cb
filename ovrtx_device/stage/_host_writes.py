"""Writing host values to a stage, converted to the type that the stage has for the attribute."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from ovrtx_device._core.errors import clean_up_after, run_all
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.prim_paths import as_texts
from ovrtx_device._core.published import HostValues
from ovrtx_device.stage._attributes import (
    RESET_XFORM_STACK,
    STRING,
    USUAL_TYPES,
    XFORM,
    require_writable_name,
    semantic_value,
    type_of_new_attribute,
)
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._ledger import UnsealedWrite
from ovrtx_device.stage._materials import load_owning_materials, load_targets
from ovrtx_device.stage._operations import wait_until_idle
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._shapes import SHAPE_ATTRIBUTES
from ovrtx_device.stage._tensors import ValueType, describe_host
from ovrtx_device.stage._values import encode, is_list, is_untyped_integer, on_host, possible_types, targets_in

_MOST_SELECTIONS = 32


@dataclasses.dataclass
class _Selection:
    """A list of prims that ``set`` wrote recently, and the cached types of its attributes."""

    prims: Prims
    types: dict[str, ValueType] = dataclasses.field(default_factory=dict)
    edits_seen: int = 0


class HostWriter:
    """Implements ``StageWriter.set``. Every read of the stage blocks, so queries and attribute types are cached."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._selections: dict[tuple[str, ...], _Selection] = {}  # the most recently used comes last

    def set(self, paths: Iterable[str], attribute: str, values: Any, *, is_each: bool, custom: bool) -> None:
        require_writable_name(attribute)
        selection, shared = self._select(as_texts(paths)), self._frames.shared
        prims = selection.prims
        values = _one_each(on_host(values), len(prims)) if is_each else [on_host(values)]
        if not len(prims):
            return
        prims.require_existing()
        if attribute.startswith("material:binding") and ":collection" not in attribute:
            load_targets(self._frames, targets_in(values))
        if selection.edits_seen != prims.edits:
            selection.types, selection.edits_seen = {}, prims.edits

        stored = selection.types.get(attribute)
        if stored is None or not self._try_write(prims, attribute, values, stored):
            load_owning_materials(self._frames, prims, attribute)
            *guesses, last = self._types_to_try(prims, attribute, values, stored, custom)
            stored = next((guess for guess in guesses if self._try_write(prims, attribute, values, guess)), None)
            if stored is None:
                self._write(prims, attribute, values, stored := last)
            selection.types[attribute] = stored
        shared.note_attribute(attribute)
        if attribute in SHAPE_ATTRIBUTES:
            written = shared.ledgers[attribute].unsealed[prims.path_list].values()
            shared.shapes.note_write(prims.paths, attribute, written and written.sizes)

    def close(self) -> None:
        selections, self._selections = self._selections, {}
        run_all(selection.prims.close for selection in selections.values())

    def _select(self, paths: tuple[str, ...]) -> _Selection:
        selection = self._selections.pop(paths, None) or _Selection(Prims.open(self._frames.stage, paths))
        self._selections[paths] = selection
        if len(self._selections) > _MOST_SELECTIONS:
            # One of them may use the query that is about to be released.
            for operation in self._frames.pending_operations():
                operation.wait_without_raising()
            self._selections.pop(next(iter(self._selections))).prims.close()
        return selection

    def _types_to_try(
        self, prims: Prims, attribute: str, values: Any, remembered: ValueType | None, custom: bool
    ) -> list[ValueType]:
        """Return the types to try, in order. If none fits, the caller raises the error of the last one."""
        usual = USUAL_TYPES.get(attribute)
        if attribute in (XFORM, RESET_XFORM_STACK):
            return [USUAL_TYPES[attribute]]
        stored = prims.stored_types(attribute)
        # The attribute is unsealed, as in a new clone, so only a rejected write shows that a type is wrong.
        if stored is None:
            known = remembered or usual
            guesses = [known] if known else possible_types(values)
            return [*guesses, guesses[0]]
        if not stored:
            known = type_of_new_attribute(prims, attribute, custom)
            if known is None and attribute.startswith("inputs:") and is_untyped_integer(values):
                raise TypeError(
                    f"The USD does not author {attribute!r}, so its type is not known, and a shader ignores a wrong "
                    "one. Write 1.0 for a float, or np.int32(1) for an integer."
                )
            return [known or possible_types(values)[0]]
        if len(stored) > 1:  # numeric types may differ only in their semantic, which a write can omit
            stored = {one if one.is_text else one._replace(semantic="NONE") for one in stored}
        if len(stored) > 1:
            kinds = " and as ".join(sorted(map(str, stored)))
            raise TypeError(
                f"These prims hold {attribute!r} as {kinds}. Set the prims of each type in a call of their own."
            )
        return list(stored)

    def _write(self, prims: Prims, attribute: str, values: Any, guess: ValueType) -> None:
        # ovstage would also accept these bytes for a string attribute.
        is_bytes = guess.storage == STRING.storage and not guess.is_text
        if is_bytes and prims.stored_types(attribute) is None and not self._takes_bytes(prims, attribute):
            raise TypeError(f"The stage does not take {attribute!r} as {guess} for these prims.")
        write_host_values(self._frames, prims, attribute, values, guess)

    def _takes_bytes(self, prims: Prims, attribute: str) -> bool:
        """Whether an unsealed attribute is an array of bytes and not a string, which only a trial write can show.

        The trial write has a semantic, which ovstage rejects for a string. It uses ``PrimMode.INSERT`` on prims that
        exist, so it changes nothing.
        """
        frames, tensor = self._frames, describe_host(np.zeros(len(prims), np.uint8), STRING)
        options = {"is_array": True, "semantic": semantic_value("COLOR"), "prim_mode": import_ovstage().PrimMode.INSERT}
        try:
            with frames.shared.our_calls():
                frames.stage.write_attribute(prims.query, attribute, frames.open_ordinal(), tensor, **options).wait()
        except RuntimeError as error:
            if has_code(error, "INVALID_ARGUMENT"):
                return False
            # ovstage's code for inserting an existing prim when the type matches.
            if not has_code(error, "PRIM_NOT_FOUND"):
                raise
        return True

    def _try_write(self, prims: Prims, attribute: str, values: Any, guess: ValueType) -> bool:
        """Write the values. Returns false if they do not fit this type, or if the stage has another type."""
        try:
            self._write(prims, attribute, values, guess)
        except (TypeError, ValueError):
            return False
        return True


def write_host_values(frames: Frames, prims: Prims, attribute: str, values: Any, stored: ValueType) -> PendingOperation:
    """Start a write of copies of ``values``, which hold one value for all the prims or one for each."""
    rows = encode(values, attribute, stored, prims.dictionary)
    if isinstance(rows, list) and len({len(row) for row in rows}) > 1:
        tensors = [describe_host(row, stored) for row in rows]
    else:  # ovstage cuts one tensor into equal rows by itself
        tensors = describe_host(np.repeat(rows, len(prims) // len(rows), axis=0), stored)
    options = {"is_array": stored.is_array, "semantic": semantic_value(stored.semantic)}
    try:
        operation = frames.write(prims.query, attribute, tensors, options)
    except (KeyboardInterrupt, SystemExit) as error:
        # The write may have been queued without returning its operation, and its memory is about to be freed.
        clean_up_after(error, lambda: wait_until_idle(frames.stage))
        raise
    except RuntimeError as error:
        if has_code(error, "INVALID_ARGUMENT"):
            raise TypeError(f"The stage does not take {attribute!r} as {stored} for these prims: {error}") from error
        raise
    write = UnsealedWrite(frames.ordinal, None, functools.partial(_as_bytes, rows, len(prims), stored))
    frames.shared.ledgers[attribute].note_write(prims.path_list, write)
    return operation


def write_and_wait(frames: Frames, paths: Set[str], attribute: str, value: Any, stored: ValueType) -> None:
    """Write one value to all these prims and wait for the write, with none of the checks of ``set``."""
    if paths:
        with Prims.open(frames.stage, sorted(paths)) as prims:
            write_host_values(frames, prims, attribute, [value], stored).wait()


def _as_bytes(encoded: Any, count: int, stored: ValueType) -> HostValues:
    arrays = list(encoded) * (count // len(encoded))
    sizes = np.array([len(array) for array in arrays], np.int64) if stored.is_array else None
    return HostValues(np.concatenate(arrays).view(np.uint8), sizes)


def _one_each(each: Any, count: int) -> Any:
    if not is_list(each):
        raise TypeError(f"Expected each= to list one value for each prim, found {reprlib.repr(each)}.")
    values = each if isinstance(each, np.ndarray | list) else list(map(on_host, each))
    if len(values) != count:
        raise ValueError(f"Expected each= to have one value for each of the {count} prims, found {len(values)}.")
    return values
