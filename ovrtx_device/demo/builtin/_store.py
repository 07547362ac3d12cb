"""Where the renderer finds the scene: in columns of its own, or in an attached ovstage stage."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray


class Store:
    """The latest value of each attribute of each prim, as flat scalars. Call it with the renderer's lane current."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self._values: dict[tuple[str, str], tuple[wp.array, int, int]] = {}  # an array, and a range of it
        self.shapes: dict[str, tuple[int, ...]] = {}  # of one value of each attribute

    def write(self, paths: list[str | None], attribute: str, rows: list[wp.array], in_use: list[object]) -> None:
        """Copy in one flat array for each prim, or one for all of them in equal parts. ``None`` skips a prim."""
        total = sum(row.size for row in rows)
        sizes = [row.size for row in rows] if len(rows) == len(paths) else [total // len(paths)] * len(paths)
        column = gather(rows, self.device, in_use)
        for path, end, size in zip(paths, itertools.accumulate(sizes), sizes, strict=True):
            if path is not None:
                self._values[attribute, path] = (column, end - size, end)

    def rows(self, paths: list[str], attribute: str) -> list[tuple[wp.array, int, int]]:
        if missing := [path for path in paths if (attribute, path) not in self._values]:
            raise RuntimeError(f"Nothing has written {attribute} of {missing[0]}.")
        return [self._values[attribute, path] for path in paths]

    def read(self, paths: list[str], attribute: str, in_use: list[object]) -> wp.array:
        """The prims' scalars, one prim after the other."""
        runs: list[tuple[wp.array, int, int]] = []
        for column, start, end in self.rows(paths, attribute):
            if runs and runs[-1][0] is column and runs[-1][2] == start:
                start = runs.pop()[1]
            runs.append((column, start, end))
        out, filled = wp.empty(sum(end - start for _, start, end in runs), runs[0][0].dtype, self.device), 0
        in_use += [out, runs]
        for column, start, end in runs:
            if end > start:
                wp.copy(out, column, dest_offset=filled, src_offset=start, count=end - start)
            filled += end - start
        return out


def gather(rows: list[wp.array], device: wp.Device, in_use: list[object]) -> wp.array:
    """A copy of flat arrays, one after the other. It does not keep ``rows`` alive: that is their owner's job."""
    column, end = wp.empty(sum(row.size for row in rows), rows[0].dtype, device), 0
    in_use.append(column)
    for row in rows:
        if row.size:
            wp.copy(column, row, dest_offset=end)
        end += row.size
    return column


def values_of(group: Any) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each prim of an ovstage read group: its index in the group's path list, and a flat copy of its value."""
    column = getattr(group, "columns", [group])[0]  # ovstage 0.4 keeps the data in columns
    table = None if column.is_array else np.from_dlpack(column.dlpack(0))
    for prim in range(group.prim_count):
        row = column.data_row_index(prim)
        yield group.prim_index(prim), np.array(column.array(row) if table is None else table[row]).ravel()


def read_stage(stage: Any, paths: list[str], attribute: str, ordinal: int) -> list[NDArray[Any]]:
    """What an ovstage stage holds for each prim at ``ordinal``, as flat copies on the host."""
    import ovstage

    found: dict[str, NDArray[Any]] = {}
    with contextlib.ExitStack() as stack:
        dictionary = stack.enter_context(ovstage.PathDictionary(stage))
        path_list = stack.enter_context(dictionary.create_path_list_from_strings(paths))
        query = stack.enter_context(stage.query_from_path_list(path_list))
        tokens = [dictionary.intern_token(attribute)]
        read = stack.enter_context(stage.read_attributes(query, tokens, ovstage.OrdinalRange.latest(ordinal)))
        read.wait()
        for group in read.groups():
            stack.callback(stage.release_group, group)
            names = dictionary.get_path_strings(group.prim_list)
            found |= {names[index]: values for index, values in values_of(group)}
    if missing := [path for path in paths if path not in found]:
        raise RuntimeError(f"The stage has no {attribute} for {missing[0]}.")
    return [found[path] for path in paths]
