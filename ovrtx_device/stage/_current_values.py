"""Finding an attribute's current values in the open frame, which a mapped buffer is initialized with.

ovstage can read only sealed values. Unsealed values that this library wrote come from the ledger. Other unsealed
values, such as a new clone's, cannot be read. The buffer gets a sentinel in their place, and the ``with`` block raises
unless it overwrites every sentinel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.published import HostValues
from ovrtx_device._core.rows import Rows
from ovrtx_device.stage._attributes import USUAL_TYPES, WORLD_MATRIX, XFORM
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._shared import shared_state
from ovrtx_device.stage._tensors import ValueType

_NAN_BYTE, _MARKER_BYTE = 0xFF, 0xA5


class _Table:
    """Collects each prim's value as rows of bytes. A prim that has no value gets ``default``."""

    def __init__(self, rows: Rows, stored: ValueType, default: NDArray[Any]) -> None:
        self.is_unknown = np.zeros(rows.count, bool)
        self._rows, self._stored, self._size = rows, stored, stored.scalar.itemsize * stored.lanes
        self._fixed = np.tile(default.view(np.uint8), (rows.count, 1))
        self._arrays: list[NDArray[np.uint8]] = [self._fixed[:0]] * rows.count

    def put(self, positions: NDArray[Any], values: Any) -> None:
        """``values`` has an array, or a row, for each of ``positions``."""
        self.is_unknown[positions] = False
        if not self._stored.is_array:
            self._fixed[positions] = np.ascontiguousarray(values).view(np.uint8).reshape(-1, self._size)
            return
        for position, array in zip(positions.tolist(), values, strict=True):
            self._arrays[position] = array.view(np.uint8).reshape(-1, self._size)

    def read(self, prims: Prims, attribute: str, positions: NDArray[Any]) -> None:
        """Read the values of ``prims`` from the stage, and store them at ``positions`` in this table."""
        try:
            with prims.read(attribute) as columns:
                for column in columns:
                    # Skip another type: ovstage rejects the write anyway.
                    if column.value_type().storage == self._stored.storage:
                        self.put(positions[prims.positions(column)], column.host_values())
        except RuntimeError as error:
            if not has_code(error, "WRITE_FLOOR_VIOLATION"):
                raise
            self.is_unknown[positions] = True

    def finish(self, paths: Sequence[str], attribute: str) -> HostValues:
        marker = _NAN_BYTE if self._stored.scalar.kind == "f" else _MARKER_BYTE
        check = functools.partial(self._require_filled, paths, attribute) if self.is_unknown.any() else None
        if self._rows.sizes is None:
            self._fixed[self.is_unknown] = marker
            return HostValues(self._fixed, None, check)
        for position in np.flatnonzero(self.is_unknown):
            self._arrays[position] = np.full((self._rows.sizes[position], self._size), marker, np.uint8)
        sizes = np.array([len(array) for array in self._arrays], np.int64)
        return HostValues(np.concatenate([self._fixed[:0], *self._arrays]), sizes, check)

    def _require_filled(self, paths: Sequence[str], attribute: str, filled: NDArray[Any]) -> None:
        values = filled.reshape(-1, self._stored.lanes)
        if self._stored.scalar.kind == "f":
            is_marked = np.isnan(values).any(axis=1)
        else:
            is_marked = (values.view(np.uint8) == _MARKER_BYTE).all(axis=1)
        owners = np.repeat(np.arange(len(paths)), 1 if self._rows.sizes is None else self._rows.sizes)
        if (left := owners[is_marked & self.is_unknown[owners]]).size:
            raise RuntimeError(
                f"This block left {attribute!r} of {paths[left[0]]!r} unwritten, and nothing was published. Its "
                "current value cannot be read, because the open frame has changed it, as a clone does, and ovstage "
                "reads only sealed values. Call commit() before the block, or write every element."
            )


def current_values(prims: Prims, attribute: str, stored: ValueType, rows: Rows, *, in_world: bool) -> HostValues:
    """Blocks to read the stage. With ``in_world``, a transform is the prim's world matrix, where it has one."""
    table = _Table(rows, stored, np.eye(4).ravel() if attribute == XFORM else np.zeros(stored.lanes, stored.scalar))
    is_sealed = np.ones(len(prims), bool)
    for written, write in shared_state(prims.stage).ledgers[attribute].unsealed.items():
        if written.overlaps(prims.path_list):
            positions = np.array([prims.path_list.positions.get(path, -1) for path in written.paths])
            shared = np.flatnonzero(positions >= 0)
            is_sealed[positions[shared]] = False
            if (host := write.values()) is None or (host.sizes is not None) != stored.is_array:
                table.is_unknown[positions[shared]] = True
            elif host.sizes is None:
                table.put(positions[shared], host.rows[shared])
            else:
                arrays = np.split(host.rows, np.cumsum(host.sizes)[:-1])
                table.put(positions[shared], [arrays[index] for index in shared])
    if is_sealed.all():
        table.read(prims, attribute, np.arange(len(prims)))
    elif (sealed := np.flatnonzero(is_sealed)).size:
        with Prims.open(prims.stage, [prims.paths[index] for index in sealed]) as others:
            table.read(others, attribute, sealed)
    if in_world:
        table.read(prims, WORLD_MATRIX, np.arange(len(prims)))
    return table.finish(prims.paths, attribute)


def arrays_in_open_frame(prims: Prims, attribute: str) -> list[NDArray[np.uint8]] | None:
    """Each prim's array in the open frame, with a row of bytes for each value. ``None`` if any cannot be read."""
    stored = USUAL_TYPES.get(attribute) or next(iter(prims.stored_types(attribute) or ()), None)
    if stored is None:
        return [np.empty((0, 4), np.uint8)] * len(prims) if len(prims.lacking(attribute)) == len(prims) else None
    host = current_values(prims, attribute, stored, Rows(wp.uint8, len(prims), [0] * len(prims)), in_world=False)
    return None if host.require_filled or host.sizes is None else np.split(host.rows, np.cumsum(host.sizes)[:-1])
