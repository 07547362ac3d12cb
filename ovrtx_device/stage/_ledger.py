"""Tracking this library's writes to one attribute of a stage.

A write marks the cached values of other bindings of the same prims as stale. Its values are kept until it is sealed,
because ovstage cannot read them before that.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Set
from typing import NamedTuple

from ovrtx_device._core.published import HostValues, Published


class PathList:
    """A list of prim paths that hashes by identity. Hashing a tuple would take time in proportion to its length."""

    def __init__(self, paths: tuple[str, ...]) -> None:
        self.paths = paths

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self.paths)}

    def overlaps(self, other: PathList) -> bool:
        return other is self or not self.positions.keys().isdisjoint(other.positions.keys())


class UnsealedWrite(NamedTuple):
    ordinal: int
    author: Published | None
    """The cached values of the binding that made the write, or ``None`` if no binding did."""
    values: Callable[[], HostValues | None]
    """Returns the written values, or ``None`` if no copy was kept."""


class Ledger:
    def __init__(self) -> None:
        self.unsealed: dict[PathList, UnsealedWrite] = {}
        """The last write to each list of prims, the oldest first."""
        self._bindings: weakref.WeakKeyDictionary[Published, PathList] = weakref.WeakKeyDictionary()
        self._outdated_by: weakref.WeakKeyDictionary[PathList, list[weakref.ref[Published]]]
        self._outdated_by = weakref.WeakKeyDictionary()

    def add_binding(self, published: Published, prims: PathList) -> None:
        """From now on, mark ``published`` as stale when anything else writes to one of ``prims``."""
        self._bindings[published] = prims
        self._outdated_by.clear()

    def note_write(self, prims: PathList, write: UnsealedWrite) -> None:
        self.unsealed.pop(prims, None)
        self.unsealed[prims] = write
        if (outdated := self._outdated_by.get(prims)) is None:
            outdated = [weakref.ref(published) for published, bound in self._bindings.items() if prims.overlaps(bound)]
            self._outdated_by[prims] = outdated
        for reference in outdated:
            if (published := reference()) is not None and published is not write.author:
                published.is_stale = True

    def outdate(self, paths: Set[str] | None) -> None:
        """Discard the known values of these prims, or with ``None`` of all, since other code may have changed them."""
        for published, prims in self._bindings.items():
            published.is_stale |= paths is None or not paths.isdisjoint(prims.paths)
        for prims, write in self.unsealed.items():
            if paths is None or not paths.isdisjoint(prims.paths):
                self.unsealed[prims] = UnsealedWrite(write.ordinal, None, lambda: None)

    def remove_binding(self, published: Published, prims: PathList) -> None:
        """Unregister a binding whose buffers are about to be freed, and copy its unsealed values to the host."""
        self._bindings.pop(published, None)
        if (write := self.unsealed.get(prims)) is not None and write.author is published:
            values = write.values()
            self.unsealed[prims] = UnsealedWrite(write.ordinal, None, lambda: values)

    def forget_sealed(self, floor: int) -> None:
        if self.unsealed:
            self.unsealed = {prims: write for prims, write in self.unsealed.items() if write.ordinal > floor}
