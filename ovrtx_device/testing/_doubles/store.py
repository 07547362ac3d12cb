"""The attribute values that the renderer holds while no stage is attached."""

from __future__ import annotations

import itertools
from collections.abc import Container

import warp as wp

from ovrtx_device.testing._doubles.streams import gather


class Store:
    """The latest value of each attribute of each prim, as flat scalars. Use it with the renderer's stream current."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self._values: dict[tuple[str, str], tuple[wp.array, int, int]] = {}  # an array, and a range of it
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {}  # each value's shape, by attribute and then by prim

    def write(
        self,
        paths: list[str | None],
        attribute: str,
        rows: list[wp.array],
        shape: tuple[int, ...],
        in_use: list[object],
    ) -> None:
        """Copy ``rows`` in: a flat array for each prim, or one array to split equally. A ``None`` path is skipped."""
        total = sum(row.size for row in rows)
        sizes = [row.size for row in rows] if len(rows) == len(paths) else [total // len(paths)] * len(paths)
        column = gather(rows, self.device, in_use)
        for path, end, size in zip(paths, itertools.accumulate(sizes), sizes, strict=True):
            if path is not None:
                self._values[attribute, path] = (column, end - size, end)
                self._shapes.setdefault(attribute, {})[path] = shape

    def clear(self) -> None:
        self._values.clear()

    def keep_only(self, paths: Container[str]) -> None:
        self._values = {(name, path): place for (name, path), place in self._values.items() if path in paths}

    def shape_of(self, path: str, attribute: str) -> tuple[int, ...]:
        return self._shapes[attribute][path]

    def clone(self, originals: dict[str, str]) -> None:
        """Give each new prim the values of its original. No write changes a value in place, so they can share it."""
        for attribute, shapes in self._shapes.items():
            for new, old in originals.items():
                if place := self._values.get((attribute, old)):
                    self._values[attribute, new], shapes[new] = place, shapes[old]

    def rows(self, paths: list[str], attribute: str) -> list[tuple[wp.array, int, int]]:
        if missing := [path for path in paths if (attribute, path) not in self._values]:
            raise RuntimeError(f"Nothing has written {attribute} of {missing[0]}.")
        return [self._values[attribute, path] for path in paths]

    def read(self, paths: list[str], attribute: str, in_use: list[object]) -> wp.array:
        """The prims' values, concatenated into one flat array."""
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
