"""What ovstage and ovrtx have in common: they take raw handles as fences, and work on streams of their own."""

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
    """What a library is told to wait for. To both libraries, 0 and ``None`` mean nothing, and stream 1 the default."""

    stream: int | None = None
    event: int | None = None


class LibraryWork:
    """The steps from which the description of each call is made.

    Neither library promises to work on the default stream, so here they work on non-blocking streams. Only what their
    documentation promises orders those against the caller's.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._tracker, self._ordering = watcher.tracker, watcher.tracker.ordering
        self._loans: dict[int, int] = {}  # by address; two reads of one column may be given the same memory

    def _check_memory(self, memory: Iterable[GpuMemory], advice: Advice) -> None:
        """Find memory that is gone, or too short, before the library follows its address."""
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
        """Add one operation on ``memory`` to ``stream``, and return the event of its end."""
        with self._tracker.advised(advice):
            views = self._joined([view for gpu, view in memory if gpu == stream.gpu])
            uses = [Use(view, advice.call, reads=not writes, writes=writes) for view in views]
            self._tracker.record(stream, self._tracker.locate(stream, uses))
        return self._mark(stream)

    def _lend(self, memory: Iterable[GpuMemory], label: str, wrong_device_fix: str) -> None:
        """The library hands the caller memory of its own."""
        for gpu, view in memory:
            start, end = view.span
            if start not in self._loans:
                self.watcher.adopt(start, end - start, gpu)
                self._tracker.describe(start, label, wrong_device_fix)
            self._loans[start] = self._loans.get(start, 0) + 1

    def _end_loans(self, memory: Iterable[GpuMemory]) -> list[GpuMemory]:
        """Returns the part of ``memory`` that is now lent to nobody."""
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
        """Thousands of meshes usually lie end to end in one allocation, and are then checked as one access."""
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
