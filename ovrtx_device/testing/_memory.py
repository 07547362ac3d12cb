"""Simulated GPU and pinned memory: allocations, the bytes that an access covers, and each allocation's history."""

from __future__ import annotations

import bisect
import collections
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.testing._ordering import Clock, Stream
from ovrtx_device.testing._reports import Site

GPU_BYTES = 4 << 30
_QUARANTINE_BYTES = 256 << 20
_ALIGNMENT = 256
_UNINITIALISED = 0xCD


@dataclass(frozen=True)
class View:
    """The bytes of a strided array. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @classmethod
    def of_bytes(cls, address: int, size: int) -> View:
        return cls(address, (size,), (1,), 1)

    @property
    def is_empty(self) -> bool:
        return not self.address or not math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.address + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + self.item_size

    def over(self, memory: NDArray[np.uint8], base: int) -> NDArray[np.uint8]:
        """This view of ``memory``, which starts at address ``base``; the last axis is an element's bytes."""
        return np.ndarray((*self.shape, self.item_size), np.uint8, memory, self.address - base, (*self.strides, 1))


@dataclass(frozen=True)
class Advice:
    """What a double knows about the accesses that it makes on a user's behalf."""

    call: str
    if_early: str | None = None
    """The fix if such an access can start before the user's work is over."""
    if_overtaken: str | None = None
    """The fix if the user's work can start before such an access is over."""
    site: Site | None = None
    """The line to blame, if it is not the one running."""


@dataclass(eq=False)
class Access:
    view: View
    verb: str  # "read", "written", "updated atomically" or "allocated"
    by: str
    site: Site
    stream: Stream | None  # None is the host
    count: int
    advice: Advice | None = None
    elements: NDArray[np.bool_] | None = None  # None is all of them

    def is_over_by(self, clock: Clock) -> bool:
        return self.stream is None or clock.get(self.stream, 0) >= self.count

    def conflicts_with(self, other: Access) -> bool:
        if self.verb == other.verb != "written":
            return False
        (start, end), (other_start, other_end) = self.view.span, other.view.span
        if end <= other_start or other_end <= start:
            return False
        base = min(start, other_start)
        marks = np.zeros(max(end, other_end) - base, np.uint8)
        self.view.over(marks, base)[... if self.elements is None else self.elements] = 1
        return bool(other.view.over(marks, base)[... if other.elements is None else other.elements].any())

    def absorb(self, earlier: Access) -> bool:
        """Take from an access ordered before this one what this one covers too. True if nothing of it is left."""
        if self.view != earlier.view or self.verb not in ("written", earlier.verb):
            return False
        if self.elements is None:
            return True
        earlier.elements = ~self.elements if earlier.elements is None else earlier.elements & ~self.elements
        return not earlier.elements.any()

    def step(self) -> tuple[str, Site]:
        where = "the host" if self.stream is None else self.stream
        return f"{self.verb} by {self.advice.call if self.advice else self.by} on {where}", self.site


@dataclass(eq=False)
class Buffer:
    memory: NDArray[np.uint8]
    address: int
    gpu: int | None  # None is pinned host memory
    pooled: bool
    site: Site
    label: str | None = None
    history: list[Access] = field(default_factory=list)
    ended: tuple[str, Site, str] | None = None  # how, where, and the fix for using it later
    last_seen: NDArray[np.uint8] | None = None  # pinned memory only: a copy, to notice writes made through NumPy

    @property
    def whole(self) -> View:
        return View.of_bytes(self.address, self.memory.size)

    @property
    def place(self) -> str:
        return "pinned host memory" if self.gpu is None else f"cuda:{self.gpu}"

    def __str__(self) -> str:
        name = self.label or f"the buffer allocated at {self.site.file}:{self.site.line}"
        return f"{name} ({self.memory.size} bytes, {self.place})"


class Heap:
    """Hands out host memory under the name of a GPU, and finds the allocation behind an address."""

    def __init__(self) -> None:
        self.used: collections.Counter[int | None] = collections.Counter()
        self._buffers: dict[int, Buffer] = {}
        self._starts: list[int] = []
        self._quarantine: collections.deque[Buffer] = collections.deque()
        self._quarantined = 0

    def allocate(self, size: int, gpu: int | None, pooled: bool, site: Site) -> Buffer | None:
        if self.used[gpu] + size > GPU_BYTES:
            return None
        self._drop_oldest_freed()
        block = np.full(size + _ALIGNMENT, _UNINITIALISED, np.uint8)
        padding = -block.ctypes.data % _ALIGNMENT
        buffer = Buffer(block[padding : padding + size], block.ctypes.data + padding, gpu, pooled, site)
        self._buffers[buffer.address] = buffer
        bisect.insort(self._starts, buffer.address)
        self.used[gpu] += size
        return buffer

    def free(self, buffer: Buffer) -> None:
        """The memory is held back for a while, so that a dangling pointer is recognised and crashes nothing."""
        self.used[buffer.gpu] -= buffer.memory.size
        self._quarantine.append(buffer)
        self._quarantined += buffer.memory.size

    def __getitem__(self, start: int) -> Buffer:
        return self._buffers[start]

    def find(self, address: int) -> Buffer | None:
        index = bisect.bisect_right(self._starts, address) - 1
        buffer = self._buffers[self._starts[index]] if index >= 0 else None
        return buffer if buffer is not None and address < buffer.address + buffer.memory.size else None

    def _drop_oldest_freed(self) -> None:
        # Not done in free(): the garbage collector can call that in the middle of find().
        while self._quarantined > _QUARANTINE_BYTES:
            buffer = self._quarantine.popleft()
            self._quarantined -= buffer.memory.size
            self._starts.remove(buffer.address)
            del self._buffers[buffer.address]
