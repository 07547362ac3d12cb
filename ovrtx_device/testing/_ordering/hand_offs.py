"""The shared base of the ovstage and ovrtx models. Both libraries take raw fences and use their own streams."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ovrtx_device.testing._ordering.accesses import Advice, Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.watcher import Watcher


class GpuMemory(NamedTuple):
    """The bytes of one tensor, and the GPU that its descriptor names."""

    gpu: int
    view: View


class Fence(NamedTuple):
    """The stream and event that a library must wait for. 0 and ``None`` mean no fence; stream 1 is the default one."""

    stream: int | None = None
    event: int | None = None


class LibraryWork:
    """The building blocks for modelling each call of ovstage or ovrtx.

    Neither library promises to work on the default stream, so the model puts their work on non-blocking streams. Those
    are ordered against the caller's streams only where the library's documentation promises it.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._tracker, self._ordering = watcher.tracker, watcher.tracker.ordering
        self._loans: dict[int, int] = {}  # use counts by address; two reads of a column may share memory

    def _check_memory(self, memory: Iterable[GpuMemory], advice: Advice) -> None:
        """Report memory that is no longer valid, or is too small, before the library dereferences its address."""
        with self._tracker.advised(advice):
            views = self._joined([view for _, view in memory])
            self._tracker.locate(None, [Use(view, advice.call, reads=True, anywhere=True) for view in views])

    def _mark(self, stream: Stream) -> Event:
        event = Event(stream.gpu)
        self._ordering.record(event, stream)
        return event

    def _wait_for_fence(self, stream: Stream, fence: Fence) -> None:
        if fence.stream:
            self._ordering.order(self.watcher.stream(fence.stream, stream.gpu), stream)
        if fence.event:
            self._ordering.wait(stream, self.watcher.event(fence.event))

    def _access(self, stream: Stream, memory: Iterable[GpuMemory], advice: Advice, *, writes: bool = False) -> Event:
        """Add one operation on ``memory`` to ``stream``, and return an event recorded after it."""
        with self._tracker.advised(advice):
            views = self._joined([view for gpu, view in memory if gpu == stream.gpu])
            uses = [Use(view, advice.call, reads=not writes, writes=writes) for view in views]
            self._tracker.record(stream, self._tracker.locate(stream, uses))
        return self._mark(stream)

    def _lend(self, memory: Iterable[GpuMemory], label: str, wrong_device_fix: str) -> None:
        """Register memory that the library owns and lends to the caller, such as a mapping."""
        for gpu, view in memory:
            start, end = view.span
            if start not in self._loans:
                self.watcher.adopt(start, end - start, gpu)
                self._tracker.describe(start, label, wrong_device_fix)
            self._loans[start] = self._loans.get(start, 0) + 1

    def _end_loans(self, memory: Iterable[GpuMemory]) -> list[GpuMemory]:
        """End one loan of each part of ``memory``, and return the parts that have no loans left."""
        ended = []
        for part in memory:
            start = part.view.span[0]
            self._loans[start] -= 1
            if not self._loans[start]:
                del self._loans[start]
                ended.append(part)
        return ended

    def _revoke(self, memory: Iterable[GpuMemory], how: str, fix: str) -> None:
        for _, view in memory:
            self._tracker.revoke(view.span[0], how, fix)

    def _joined(self, views: Sequence[View]) -> list[View]:
        """Merge adjacent views of one allocation, so that thousands of meshes are usually checked as one access."""
        joined: list[View] = []
        start = end = 0
        buffer: Buffer | None = None
        for view in views:
            if view.strides != (1,):
                joined.append(view)
            elif view.address == end and buffer and end + view.shape[0] <= buffer.address + buffer.size:
                end += view.shape[0]
            else:
                joined.append(View.of_bytes(start, end - start))
                start, end = view.address, view.address + view.shape[0]
                buffer = self._tracker.buffers.find(start)
        return [view for view in [*joined, View.of_bytes(start, end - start)] if not view.is_empty]


def gpus_of(memory: Iterable[GpuMemory]) -> list[int]:
    return sorted({gpu for gpu, _ in memory})
