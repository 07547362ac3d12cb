"""Allocates the simulated GPUs' memory from host memory, and runs and checks the work that accesses it."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.library_calls import in_library_call
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.tracker import Tracker

GPU_BYTES = 4 << 30
_QUARANTINE_BYTES = 256 << 20
_TREE_BYTES = 1 << 20  # the assumed size of a mesh, BVH or hash grid in the quarantine
_ALIGNMENT = 256
_UNINITIALISED = 0xCD


class Memory:
    def __init__(self, tracker: Tracker) -> None:
        self.used: collections.Counter[int | None] = collections.Counter()
        self.pooled: collections.Counter[int | None] = collections.Counter()
        self.most_pooled: collections.Counter[int | None] = collections.Counter()
        self.graph_owned: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._tracker = tracker
        self._bytes: dict[Buffer, NDArray[np.uint8]] = {}
        self._quarantine: collections.deque[tuple[Buffer, int]] = collections.deque()
        self._quarantined = 0
        self._pinned_copies: dict[Buffer, NDArray[np.uint8]] = {}  # to notice writes made through NumPy
        self._extra_owners: collections.Counter[int] = collections.Counter()
        self._adopted: set[Buffer] = set()
        self._locks: dict[Buffer, tuple[Callable[[], bool], Site]] = {}

    def allocate(self, size: int, gpu: int | None, pool_stream: Stream | None = None) -> int | None:
        if self.used[gpu] + size > GPU_BYTES:
            return None
        self._drop_oldest_freed()
        block = np.full(size + _ALIGNMENT, _UNINITIALISED, np.uint8)
        padding = -block.ctypes.data % _ALIGNMENT
        buffer = self._tracker.allocated(block.ctypes.data + padding, size, gpu, pool_stream)
        self._bytes[buffer] = block[padding : padding + size]
        self._count(buffer, size)
        return buffer.address

    def adopt(self, view: View, stream: Stream, release: Callable[[], object]) -> None:
        """Treat host memory that Warp's native library allocated as GPU memory.

        ``release`` is called to free it once it has left the quarantine.
        """
        size = view.shape[0]
        self._drop_oldest_freed()
        buffer = self._tracker.allocated(view.address, size, stream.gpu, stream)
        memory = self._bytes[buffer] = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(view.address))
        weakref.finalize(memory, release).atexit = False
        self._adopted.add(buffer)
        self._count(buffer, size)

    def add_owner(self, address: int) -> None:
        """Increase the allocation's reference count. Each ``free`` decreases it."""
        self._extra_owners[address] += 1

    def free(self, address: int) -> None:
        """Mark the memory as freed and quarantine it, so that a dangling pointer is reported and does not crash."""
        if owners := self._extra_owners.pop(address, 0):
            self._extra_owners.update({address: owners - 1} if owners > 1 else {})
            return
        buffer = self._tracker.buffers[address]
        with contextlib.suppress(SimulationError):  # this runs in __del__, and the fault is recorded
            self._check_host_writes(buffer)
        self._tracker.freed(buffer)
        self._locks.pop(buffer, None)
        self._count(buffer, -buffer.size)
        weight = max(buffer.size, _TREE_BYTES * (buffer in self._adopted))
        self._adopted.discard(buffer)
        self._quarantine.append((buffer, weight))
        self._quarantined += weight

    def read(self, view: View) -> NDArray[np.uint8] | None:
        """The bytes of ``view``, one row per element, or ``None`` if it is not in simulated memory.

        The read is not tracked, and does not synchronize.
        """
        buffer = None if view.is_empty else self._tracker.buffers.find(view.address)
        if buffer is None or view.span[0] < buffer.address or view.span[1] > buffer.address + buffer.size:
            return None
        return view.over(self._bytes[buffer], buffer.address).reshape(-1, view.item_size)

    def allow_writes_only_while(self, address: int, is_allowed: Callable[[], bool]) -> None:
        """Report any write to a binding's buffer while ``is_allowed()`` is false.

        Call it when the buffer's mapping block ends.
        """
        if (buffer := self._tracker.buffers.find(address)) and not buffer.ended:
            self._locks[buffer] = (is_allowed, user_site())

    def run(self, stream: Stream | None, uses: Sequence[Use], work: Callable[[], object] | None = None) -> None:
        """Do ``work`` now, as the next operation of ``stream`` (of the host, if that is ``None``)."""
        if stream is not None and in_library_call(self._tracker):
            if work is not None:
                work()
            return
        located = self._tracker.locate(stream, uses)
        pinned = [buffer for _, buffer in located if buffer.gpu is None]
        for buffer in pinned:
            self._check_host_writes(buffer)
        watched = {use: use.view.over(self._bytes[b], b.address) for use, b in located if not use.exact}
        before = {use: elements.copy() for use, elements in watched.items()}
        if work is not None:
            work()
        for buffer in pinned:
            self._pinned_copies[buffer] = self._bytes[buffer].copy()
        changed = {use: which for use, now in watched.items() if (which := _changed(before[use], now)) is not None}
        for use, buffer in located:
            if buffer in self._locks and (use.writes or use in changed):
                self._check_lock(use, buffer)
        self._tracker.record(stream, located, changed)

    def check_pinned(self) -> None:
        """Detect host writes to pinned memory by comparing it with a snapshot.

        NumPy's writes cannot be intercepted, so this is called whenever their order is about to matter.
        """
        for buffer in sorted(self._pinned_copies, key=lambda buffer: (buffer.site.file, buffer.site.line)):
            self._check_host_writes(buffer)

    def is_from_a_pool(self, buffer: Buffer) -> bool:
        return buffer.pooled or buffer in self.graph_owned

    def _count(self, buffer: Buffer, change: int) -> None:
        self.used[buffer.gpu] += change
        self.pooled[buffer.gpu] += change * buffer.pooled
        self.most_pooled |= self.pooled

    def _check_lock(self, use: Use, buffer: Buffer) -> None:
        is_allowed, site = self._locks[buffer]
        if not is_allowed():
            self._tracker.findings.found(
                f"Used after its block: {buffer} belongs to a binding, which will never publish this write.",
                ("its block ended", site),
                (f"written by {use.by}", user_site()),
                fix="Write to the array only inside the `with` block that yielded it. Map the binding again each time.",
                kind="used-after-end",
            )

    def _check_host_writes(self, buffer: Buffer) -> None:
        seen = self._pinned_copies.get(buffer)
        if seen is None or self._tracker.is_idle(buffer):
            self._pinned_copies.pop(buffer, None)
        elif (changed := _changed(seen[:, None], self._bytes[buffer][:, None])) is not None:
            self._pinned_copies[buffer] = self._bytes[buffer].copy()
            self._tracker.record_host_write(buffer, "NumPy or other host code, some time before this line,", changed)

    def _drop_oldest_freed(self) -> None:
        # Not done in free(): the garbage collector can call that in the middle of a look-up.
        while self._quarantined > _QUARANTINE_BYTES:
            buffer, weight = self._quarantine.popleft()
            self._quarantined -= weight
            self._tracker.buffers.remove(buffer)
            del self._bytes[buffer]


def _changed(old: NDArray[np.uint8], new: NDArray[np.uint8]) -> NDArray[np.bool_] | None:
    """Which elements differ, or ``None`` if none does."""
    if np.array_equal(old, new):
        return None
    word = f"u{min(old.shape[-1] & -old.shape[-1], 8)}"
    changed: Any = (old.view(word) != new.view(word)).any(axis=-1)
    return np.asarray(changed, bool)
