"""Describes allocations, and which of their bytes an operation uses. No memory is read here."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field, replace

from ovrtx_device.testing._ordering.history import History
from ovrtx_device.testing._ordering.reports import Advice
from ovrtx_device.testing._ordering.sites import Site
from ovrtx_device.testing._ordering.views import View

__all__ = ["Advice", "Buffer", "BufferIndex", "Use", "View"]


@dataclass(slots=True, unsafe_hash=True)  # not frozen, for speed: a launch creates one for each of its arrays
class Use:
    """How one operation, such as a launch or a copy, uses one array."""

    view: View
    by: str
    reads: bool = False
    writes: bool = False
    atomic: str | None = None
    """The atomic operation, such as "add" or "max". Writes with the same operation commute."""
    exact: bool = True
    """False for a kernel: it may write only some of the elements."""
    anywhere: bool = False
    """True for the source and destination of a copy, which may be on any device."""
    may_write: bool = False
    """True for an argument of a kernel that is seen only through the CUDA driver: it may be read or written."""
    may_be_unused: bool = False
    """True for an address that was found inside a struct, where it may be a stale value in an unused field."""
    ordered_by: str | None = None
    """The library that makes the access, if it is trusted to order its own accesses."""

    def in_replay(self, captured_at: Site) -> Use:
        """Return this use, relabelled as part of a graph replay."""
        return replace(self, by=f"{self.by.rstrip(',')}, captured at {captured_at.location} and replayed")


@dataclass(eq=False)
class Buffer:
    address: int
    size: int
    gpu: int | None  # None is pinned host memory
    pooled: bool
    site: Site
    label: str | None = None
    history: History = field(default_factory=History)
    ended: tuple[str, Site, str] | None = None  # how and where it ended, and the fix for a use after that
    wrong_device_fix: str | None = None
    is_indexed: bool = False
    is_in_a_graph: bool = False

    @property
    def whole(self) -> View:
        return View.of_bytes(self.address, self.size)

    @property
    def place(self) -> str:
        return "pinned host memory" if self.gpu is None else f"cuda:{self.gpu}"

    def __str__(self) -> str:
        name = self.label or f"the buffer allocated at {self.site.own.location}"
        return f"{name} ({self.size} bytes, {self.place})"


class BufferIndex:
    """Finds the allocation that contains an address."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._starts: list[int] = []

    def add(self, buffer: Buffer) -> None:
        self._buffers[buffer.address], buffer.is_indexed = buffer, True
        bisect.insort(self._starts, buffer.address)

    def remove(self, buffer: Buffer) -> None:
        del self._starts[bisect.bisect_left(self._starts, buffer.address)]
        del self._buffers[buffer.address]
        buffer.is_indexed = False

    def __getitem__(self, start: int) -> Buffer:
        return self._buffers[start]

    def find(self, address: int) -> Buffer | None:
        index = bisect.bisect_right(self._starts, address) - 1
        buffer = self._buffers[self._starts[index]] if index >= 0 else None
        return buffer if buffer is not None and address < buffer.address + buffer.size else None

    def overlapping(self, address: int, size: int) -> list[Buffer]:
        first = max(bisect.bisect_right(self._starts, address) - 1, 0)
        near = (
            self._buffers[start] for start in self._starts[first : bisect.bisect_left(self._starts, address + size)]
        )
        return [buffer for buffer in near if buffer.address + buffer.size > address]
