"""Timing several ways of doing one job, in turn, and comparing them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import warp as wp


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
        run(way, 1)  # untimed: the first call may pay for what the last way left behind
        start = time.perf_counter()
        run(way, calls)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, way in ways.items():
        run(way, 2)
        seconds = burst(way, 1)
        least = max(1, min(8, int(0.2 / seconds)))  # enough to take in costs that come only every few frames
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
