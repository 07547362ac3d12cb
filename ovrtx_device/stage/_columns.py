"""Reading an attribute from ovstage, which returns the prims in groups and in an order of its own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device._core.dlpack_types import CPU, scalar_of
from ovrtx_device.stage._operations import wait_until_idle
from ovrtx_device.stage._ovstage import LATEST, import_ovstage
from ovrtx_device.stage._tensors import ValueType


class Column:
    """One attribute of some of the prims that were read. It borrows the stage's memory until the read ends."""

    def __init__(self, group: Any, column: Any) -> None:
        self.prim_list = group.prim_list
        self._group, self._column = group, column
        self._present: NDArray[np.bool_] | slice = slice(None)
        if mask := column.raw.data.mask:  # 0.4 may mask out prims that lack the attribute
            words = np.ctypeslib.as_array(mask, (math.ceil(group.prim_count / 64),))
            self._present = np.unpackbits(words.view(np.uint8), count=group.prim_count, bitorder="little") == 1

    def __len__(self) -> int:
        return int(self._group.prim_count if isinstance(self._present, slice) else self._present.sum())

    def prims(self) -> NDArray[Any]:
        """The position of each prim in ``prim_list``."""
        return self._indices(self._group.raw.prims.index_map, self._group.prim_offset)

    def rows(self) -> NDArray[Any]:
        """The index of each prim's value: a row of the single tensor, or for an array attribute a tensor's index."""
        return self._indices(self._column.raw.data.index_map, 0)

    def value_type(self) -> ValueType:
        column = self._column
        tensor = column.tensor(0)
        # ovstage 0.2 reports a value's components as lanes, and later releases as extra axes.
        lanes = tensor.dtype.lanes * math.prod(tensor.shape_tuple[1:])
        semantic = column.semantic if hasattr(column, "semantic") else column.raw.semantic
        names = {int(member): member.name for member in import_ovstage().AttributeSemantic}
        return ValueType(scalar_of(tensor.dtype), lanes, bool(column.is_array), names.get(int(semantic), "NONE"))

    def is_on_gpu(self) -> bool:
        return bool(self.tensor().__dlpack_device__()[0] != CPU)

    def tensor(self) -> Any:
        """The DLPack tensor of a fixed-size attribute, on whichever device the read asked for."""
        return self._column.dlpack(0)

    def host_values(self) -> Sequence[NDArray[Any]] | NDArray[Any]:
        """A flat copy of each prim's value; for a fixed-size attribute, these are the rows of one array."""
        column = self._column
        if column.is_array:
            return [_with_halves(np.array(column.array(row))).ravel() for row in self.rows().tolist()]
        table = _with_halves(column.array(0))
        table = table.reshape(column.tensor(0).shape_tuple[0], -1)  # ovstage 0.2 returns a flat array
        return np.take(table, self.rows(), axis=0)

    def _indices(self, index_map: Any, first: int) -> NDArray[Any]:
        count = self._group.prim_count
        indices = np.ctypeslib.as_array(index_map, (count,)) if index_map else np.arange(first, first + count)
        return indices.astype(np.int64)[self._present]


@contextlib.contextmanager
def read_columns(
    stage: Any, query: Any, token: Any, ordinal: int = LATEST, *, since: int | None = None, **options: Any
) -> Iterator[list[Column]]:
    """Read one attribute, and release every group on exit. An unreleased group makes later writes to its prims fail.

    With ``since``, read only what has changed from that ordinal on. Blocks until the stage has run what is queued.
    """
    ranges = import_ovstage().OrdinalRange
    ordinals = ranges.latest(ordinal) if since is None else ranges.between(since, ordinal)
    with stage.read_attributes(query, [token], ordinals, **options) as read, contextlib.ExitStack() as groups:
        read.wait()
        columns: list[Column] = []
        for group in read.groups():
            groups.callback(stage.release_group, group)
            parts = getattr(group, "columns", [group])  # before ovstage 0.4, the group itself is the only column
            columns += [Column(group, part) for part in parts if not getattr(part, "is_delete", False)]
        yield [column for column in columns if len(column)]


def read_by_path(stage: Any, prims: Any, attribute: str, ordinal: int = LATEST) -> dict[str, NDArray[Any]]:
    """A flat host copy of the value of each prim that has one. ``prims`` is a list of paths or a ``Filter``."""
    with contextlib.ExitStack() as stack:
        dictionary = stack.enter_context(import_ovstage().PathDictionary(stage))
        if isinstance(prims, list):
            path_list = stack.enter_context(dictionary.create_path_list_from_strings(prims))
            query = stack.enter_context(stage.query_from_path_list(path_list))
        else:
            query = stack.enter_context(stage.query(prims))
            query.wait()
        values: dict[str, NDArray[Any]] = {}
        for column in stack.enter_context(read_columns(stage, query, dictionary.intern_token(attribute), ordinal)):
            paths = dictionary.get_path_strings(column.prim_list)
            values.update(zip((paths[index] for index in column.prims()), column.host_values(), strict=True))
        return values


def paths_where(
    stage: Any, *, kind: str | None = None, has: str | None = None, below: Sequence[str] = (), among: Sequence[str] = ()
) -> list[str]:
    """Return the paths of the prims, sealed or not, that pass every filter that is given.

    ``kind`` is a prim type, ``has`` an attribute name, ``below`` a list of ancestors, and ``among`` a list of paths.
    """
    ovstage = import_ovstage()
    test, predicates = ovstage.FilterOp, []
    if kind:
        predicates.append(ovstage.Predicate("usd-prim-type", test.IN, [kind]))
    if has:
        predicates.append(ovstage.Predicate(has, test.HAS))
    if among:
        predicates.append(ovstage.Predicate("usd-path", test.IN, list(among)))
    if below:
        predicates.append(ovstage.Predicate("usd-path", test.PREFIX, [f"{path}/" for path in below]))
    wait_until_idle(stage)
    return list(read_by_path(stage, ovstage.Filter(predicates), "usd-path"))


def _with_halves(values: NDArray[Any]) -> NDArray[Any]:
    """View uint16 as float16. ovstage returns float16 data to NumPy as uint16, and stores no real uint16."""
    return values.view(np.float16) if values.dtype == np.uint16 else values
