"""Stores an allocation's accesses that may still be running, and finds those that a new access races with.

The cost of an access does not grow with the number of earlier ones. A loop adds one entry for each source line, not for
each iteration.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.testing._ordering.clocks import Clock, Stream, Timeline
from ovrtx_device.testing._ordering.reports import Advice
from ovrtx_device.testing._ordering.sites import Site
from ovrtx_device.testing._ordering.views import View

READ_OR_WRITTEN = "read or written"

_FEW = 16
"""Up to this many accesses, a linear search is faster than indexing or pruning them."""


@dataclass(eq=False, slots=True)
class Operation:
    """One launch, copy or call, which all of its accesses share."""

    stream: Stream | None  # None is the host
    timeline: Timeline | None
    count: int  # its position in the timeline
    serial: int  # its position among all of the program's operations
    site: Site
    advice: Advice | None


@dataclass(eq=False, slots=True)
class Access:
    operation: Operation
    view: View
    verb: str  # "read", "written", READ_OR_WRITTEN, "updated atomically" or "allocated"
    by: str
    owner: object
    """The allocation that was accessed. A caching allocator reuses the same memory for successive allocations."""
    atomic: str | None = None
    counts: NDArray[np.uint32] | None = None
    """For a partial write: per element, the ``count`` of the last operation that wrote it, or 0 if none did."""
    ordered_by: str | None = None
    is_kept: bool = False
    """Whether it is in its allocation's history."""

    @property
    def surely_writes(self) -> bool:
        return self.verb not in ("read", READ_OR_WRITTEN)

    def is_over_by(self, clock: Clock) -> bool:
        operation = self.operation
        return operation.timeline is None or operation.timeline.over_by(clock) >= operation.count

    def races_with(self, later: Access, clock: Clock) -> bool:
        """Whether ``later``, whose clock is ``clock``, races with this access."""
        commute = self.verb == later.verb not in ("written", READ_OR_WRITTEN) and self.atomic == later.atomic
        if commute or (self.ordered_by and self.ordered_by == later.ordered_by):
            return False
        if self.is_over_by(clock) or not self.view.overlaps(later.view):
            return False
        if self.counts is None and later.counts is None:
            return True
        (start, end), (later_start, later_end) = self.view.span, later.view.span
        base, timeline = min(start, later_start), self.operation.timeline
        marks = np.zeros(max(end, later_end) - base, np.uint8)
        running = ... if self.counts is None or timeline is None else self.counts > timeline.over_by(clock)
        self.view.over(marks, base)[running] = 1
        return bool(later.view.over(marks, base)[... if later.counts is None else later.counts > 0].any())

    def step(self) -> tuple[str, Site]:
        operation = self.operation
        by = operation.advice.call if operation.advice else self.by
        return f"{self.verb} by {by} on {operation.stream or 'the host'}", operation.site


_Key = tuple[Timeline, View, str, str | None, Site]


class History:
    __slots__ = ("_accesses", "_grid", "_prune_at", "frontier", "sole_timeline")

    def __init__(self) -> None:
        self._accesses: dict[_Key, Access] = {}
        self.frontier: Clock = {}  # once these operations are over, so is every access
        self.sole_timeline: Timeline | None = None  # set if this is the only timeline in the frontier
        self._grid: _Grid | None = None
        self._prune_at = _FEW

    def __iter__(self) -> Iterator[Access]:
        return iter(self._accesses.values())

    def is_over_by(self, clock: Clock) -> bool:
        for timeline, count in self.frontier.items():  # all() takes twice as long, on every access
            if count > clock.get(timeline, 0) and count > timeline.finished:
                return False
        return True

    def add(self, access: Access, clock: Clock) -> list[Access]:
        """Store ``access``, unless the host made it, and return the earlier accesses that it races with."""
        operation = access.operation
        in_order = self.is_over_by(clock)
        races = [] if in_order else [old for old in self._near(access) if old.races_with(access, clock)]
        if (timeline := operation.timeline) is None:
            return races
        if in_order:
            self.frontier.clear()
        self.frontier[timeline], self.sole_timeline = operation.count, timeline if in_order else None
        # The access replaces an earlier one with the same key, since it is ordered after that one.
        key = (timeline, access.view, access.verb, access.atomic, operation.site)
        replaced = self._accesses.get(key)
        if replaced is not None:
            replaced.is_kept = False
        self._accesses[key], access.is_kept = access, True
        if replaced is None:
            if self._grid is not None:
                self._grid.add(key)
            if len(self._accesses) > self._prune_at:
                self.forget(lambda old: old.is_over_by({}))
        elif access.counts is not None:
            earlier = replaced.operation.count if replaced.counts is None else replaced.counts
            access.counts = np.maximum(access.counts, earlier)
        return races

    def forget(self, is_done: Callable[[Access], bool]) -> None:
        for access in self._accesses.values():
            access.is_kept = not is_done(access)
        self._accesses = {key: access for key, access in self._accesses.items() if access.is_kept}
        self.frontier = {timeline: count for timeline, count in self.frontier.items() if count > timeline.finished}
        self._grid, self._prune_at = None, 2 * len(self._accesses) + _FEW

    def _near(self, access: Access) -> Iterable[Access]:
        if len(self._accesses) <= _FEW:
            return self._accesses.values()
        if self._grid is None:
            self._grid = _Grid(self._accesses)
        return [self._accesses[key] for key in self._grid.near(access.view, access.verb)]


class _Grid:
    """Indexes accesses by start address. An access of up to ``2 ** n`` bytes goes in a grid with cells of that size."""

    def __init__(self, keys: Iterable[_Key]) -> None:
        self._levels: dict[int, dict[int, dict[tuple[View, str], list[_Key]]]] = collections.defaultdict(dict)
        for key in keys:
            self.add(key)

    def add(self, key: _Key) -> None:
        start, end = key[1].span
        level = (end - start - 1).bit_length()
        self._levels[level].setdefault(start >> level, {}).setdefault(key[1:3], []).append(key)

    def near(self, view: View, verb: str) -> Iterator[_Key]:
        start, end = view.span
        for level, cells in self._levels.items():
            reached = range((start >> level) - 1, ((end - 1) >> level) + 1)
            for cell in reached if len(reached) < len(cells) else cells:
                for (other, other_verb), keys in cells.get(cell, {}).items():
                    if not verb == other_verb == "read" and view.overlaps(other):
                        yield from keys
