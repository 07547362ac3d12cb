"""The graphs that one captured function keeps: finding the right one, and dropping those that are no longer used."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import warp as wp

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.lifetimes import keep_alive_until_done
from ovrtx_device.graphs._copy_node import CopyNodes
from ovrtx_device.graphs._guards import Guards
from ovrtx_device.graphs._memory import Spans

Key = tuple[Hashable, ...]
"""One item for the first array, and then one for each other argument."""


@dataclasses.dataclass(eq=False)
class Recording:
    key: Key
    graph: wp.Graph
    guards: Guards
    stable: wp.array | None  # the first array, if the graph works on it directly
    staging: wp.array | None  # otherwise, the staging buffer that the first array is copied to
    held: object  # a CUDA graph does not keep its arrays alive
    copies: CopyNodes | None
    memory: Spans  # the other arrays' memory, which a first array that is not stable must not overlap
    tensors_written: list[Any]
    last_used: int = 0


class Recordings:
    """A cache of graphs. It keeps ``max_graphs`` for each slot of an open binding, and as many for all other arrays."""

    def __init__(self, adapter: DeviceAdapter, max_graphs: int) -> None:
        self.stream: wp.Stream | None = None
        """The stream of the last replay, which the graphs must outlive."""
        self._adapter, self._max_graphs = adapter, max_graphs
        self._by_key: dict[Key, list[Recording]] = {}
        self._calls = 0
        self._misses: dict[int | None, int] = {}  # captures since the last replay that needed none, by slot
        self._dropped_keys: collections.deque[int] = collections.deque(maxlen=1024)  # their hashes

    def find(self, key: Key) -> Recording | None:
        """Return a graph with this key whose guards find no change, if there is one."""
        self._calls += 1
        for recording in self._by_key.get(key, ()):
            if recording.guards.find_change() is None:
                recording.last_used = self._calls
                self._misses.clear()
                return recording
        return None

    def add(self, recording: Recording) -> None:
        recording.last_used = self._calls
        self._by_key.setdefault(recording.key, []).insert(0, recording)
        kept: collections.Counter[int | None] = collections.Counter()
        for each in self._last_used_first():
            kept[slot := self._slot_of(each.stable)] += 1
            if kept[slot] > self._max_graphs:
                self._drop(each)

    def why_it_never_replays(self, key: Key, stable: wp.array | None) -> str | None:
        """Count a capture that is about to be made. If there have been too many in a row, return the likely cause."""
        recordings, slot = self._last_used_first(), self._slot_of(stable)
        rivals = [each for each in recordings if self._slot_of(each.stable) == slot]
        if not rivals and not all(self._slot_of(each.stable) for each in recordings):
            slot = None  # bindings may be created and closed repeatedly, so count their misses together
        misses = self._misses[slot] = self._misses.get(slot, 0) + 1
        if misses < 2 * self._max_graphs + 2:
            return None
        self._misses.clear()
        return self._why_not_found(key, rivals)

    def keep_until_done(self, things: object) -> None:
        """Keep a graph or its arrays alive until the last replay is done."""
        keep_alive_until_done(self._adapter, self.stream, things)

    def close(self) -> None:
        """Block until the last replay is done, and drop every graph."""
        self._adapter.wait_for_stream(self.stream)
        self._by_key.clear()

    def _why_not_found(self, key: Key, rivals: list[Recording]) -> str:
        advice = "keeps changing. Keep buffers from frame to frame, and pass numbers in a one-element Warp array"
        if key in self._by_key:
            return f"{self._by_key[key][0].guards.find_change()} {advice}"
        if hash(key) in self._dropped_keys:
            return f"its arguments repeat, but only after max_graphs={self._max_graphs} others. Raise max_graphs"
        latest = rivals[0].key if rivals else (None,)
        index = next((i for i, (now, then) in enumerate(zip(key, latest, strict=False)) if now != then), None)
        names = {None: "the number of arguments", 0: "the first array"}
        return f"{names.get(index, f'argument {index}')} {advice}"

    def _last_used_first(self) -> list[Recording]:
        recordings = (recording for same_key in self._by_key.values() for recording in same_key)
        return sorted(recordings, key=lambda recording: -recording.last_used)

    def _slot_of(self, array: wp.array | None) -> int | None:
        return id(array) if id(array) in self._adapter.ring_arrays else None

    def _drop(self, recording: Recording) -> None:
        self.keep_until_done(recording)
        self._dropped_keys.append(hash(recording.key))
        self._by_key[recording.key].remove(recording)
        if not self._by_key[recording.key]:
            del self._by_key[recording.key]
