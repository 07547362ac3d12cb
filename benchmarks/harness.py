"""Timing several ways of doing one job, in turn, and comparing them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import warp as wp

TODAY, CAREFUL = "today's glue", "careful glue"


@dataclass(frozen=True)
class Row:
    work: str
    against: str
    theirs_us: float
    ours_us: float
    at_least: float | None = None  # the target for theirs / ours
    at_most_extra_us: float | None = None

    @property
    def speed_up(self) -> float:
        return self.theirs_us / self.ours_us

    @property
    def met(self) -> bool | None:
        if self.at_most_extra_us is not None:
            return self.ours_us - self.theirs_us <= self.at_most_extra_us
        return None if self.at_least is None else self.speed_up >= self.at_least


@dataclass(frozen=True)
class Effort:
    """How large the work is and how long it is timed for. The targets are stated for the full sizes on a GPU."""

    shrink: int = 1
    rounds: int = 15
    seconds_a_burst: float = 0.02

    def size(self, full: int) -> int:
        return max(full // self.shrink, 4)

    def with_fewer_rounds(self) -> Effort:
        """For work that takes a large part of a second."""
        return replace(self, rounds=-(-self.rounds // 3))

    def with_more_rounds(self) -> Effort:
        """For work whose time on the host varies from burst to burst by more than the ways differ."""
        return replace(self, rounds=4 * self.rounds)

    def with_long_bursts(self) -> Effort:
        """For a loop: the last frame of a burst has no next step to overlap with, so it must count for little."""
        return replace(self, rounds=-(-self.rounds // 2), seconds_a_burst=0.4 / self.shrink)


def against_glue(work: str, us: dict[str, float], target: float | None = None) -> Iterator[Row]:
    """The rows of ``us["ours"]`` against both baselines. ``target`` is for today's glue."""
    yield Row(work, TODAY, us[TODAY], us["ours"], target)
    yield Row(work, CAREFUL, us[CAREFUL], us["ours"], 0.95)


def race(
    device: wp.Device, effort: Effort, ways: dict[str, Callable[[], object]], drain: Callable[[], object] | None = None
) -> dict[str, float]:
    """Median microseconds a call for each way. They take turns, a burst each, and a burst ends with all work done."""

    def run(way: Callable[[], object], calls: int) -> None:
        for _ in range(calls):
            way()
        if drain is not None:
            drain()
        wp.synchronize_device(device)

    def burst(way: Callable[[], object], calls: int) -> float:
        if calls > 1:
            run(way, min(calls // 2, 6))  # untimed: ovstage is slow for several frames after another way's writes
        start = time.perf_counter()
        run(way, calls)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, way in ways.items():
        run(way, 2)
        seconds = burst(way, 1)
        least = max(1, min(16, int(0.1 / seconds)))  # enough to take in costs that come only every few frames
        calls[name] = max(least, min(500, round(effort.seconds_a_burst / seconds)))
    samples: dict[str, list[float]] = {name: [] for name in ways}
    order = random.Random(0)
    for _ in range(effort.rounds):
        for name in order.sample(list(ways), len(ways)):
            samples[name].append(burst(ways[name], calls[name]))
    return {name: statistics.median(seconds) * 1e6 for name, seconds in samples.items()}


def require_same(work: str, expected: np.ndarray, **found: np.ndarray) -> None:
    for name, values in found.items():
        if not np.array_equal(np.ravel(values), np.ravel(expected)):
            raise AssertionError(f"{work}: '{name}' gives other values than expected, so its time means nothing.")
