"""Models which GPU memory each ovstage call accesses, and when.

ovstage runs a write on its own thread, after the call has returned. Writes with the same ordinal run in order, and
those with different ordinals need not. A write has finished once the host has waited for it, for a later write with the
same ordinal, or for a seal (``advance_write_floor``) that covers it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ovrtx_device.testing._ordering import advice
from ovrtx_device.testing._ordering.accesses import Advice
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory, LibraryWork, gpus_of
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._ordering.watcher import Watcher


class Write(NamedTuple):
    """One attribute of a write or of a batch. ``sources`` omits tensors in host memory."""

    attribute: str
    sources: Sequence[GpuMemory]
    fence: Fence
    is_array: bool

    @property
    def advice(self) -> Advice:
        call = f"ovstage's write of {self.attribute!r} (cuda_stream={self.fence.stream}, cuda_event={self.fence.event})"
        return Advice(call, advice.stage_fence_advice(*self.fence), advice.WAIT_FOR_THE_STAGE_WRITE)


class Placement(NamedTuple):
    """An ``ovstage.Placement``. Here, unlike in a fence, stream 0 is the default stream."""

    gpu: int | None
    on_host: bool
    stream: int
    availability_event: int


@dataclass
class _Frame:
    """The writes of one ordinal that the host has not yet waited for."""

    streams: dict[int, Stream] = field(default_factory=dict)  # by GPU
    ends: dict[str, list[Event]] = field(default_factory=dict)  # events after each attribute's last write


@dataclass
class _Pending:
    """An operation that has not been waited for: the events that the wait covers, and its other effects."""

    ends: list[Event] = field(default_factory=list)
    steps: list[Callable[[], object]] = field(default_factory=list)


class StageWork(LibraryWork):
    """The GPU work of one stage. Operations are identified by their ``op_id``."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._frames: dict[int, _Frame] = {}
        self._pending: dict[int, _Pending] = {}
        self._fences: list[tuple[Event, Fence]] = []  # each fence, with the event after its write
        self._transfers: dict[int, Event] = {}  # by address, the event after the read that fills a group
        self._placed_streams: dict[Stream, Stream] = {}  # by caller's stream: copies not yet launched on it

    def check_sources(self, writes: Sequence[Write]) -> None:
        for write in writes:
            self._check_memory(write.sources, write.advice)

    def write(self, operation: int, ordinal: int, writes: Sequence[Write], placement: Placement | None) -> None:
        pending = _Pending()
        for write in writes:
            self._queue_write(pending, ordinal, write, write.advice, placement)
        sources = [part for write in writes for part in write.sources]
        self._enqueued(operation, pending, sources, placement)

    def lend_map_group(self, attribute: str, memory: Sequence[GpuMemory]) -> None:
        self._lend(memory, f"ovstage's mapping of {attribute!r}", advice.PLACE_ON_YOUR_GPU)

    def unmap(self, operation: int, ordinal: int, write: Write, placement: Placement | None) -> None:
        """Commit the groups of a map, whose memory is ``write.sources``."""
        stream, event = write.fence
        call = f"ovstage's commit of {write.attribute!r} at unmap(cuda_stream={stream}, cuda_event={event})"
        pending = _Pending()
        try:
            self._queue_write(
                pending, ordinal, write, Advice(call, advice.stage_fence_advice(stream, event)), placement
            )
        finally:
            self._revoke(self._end_loans(write.sources), "unmapped", advice.MAP_AGAIN)
        self._enqueued(operation, pending, write.sources, placement)

    def seal(self, operation: int, ordinal: int, attributes: Collection[str] = (), *, only_these: bool = False) -> None:
        """Advance the write floor of ``attributes`` if ``only_these`` is set, and otherwise of all other attributes."""
        frames = [frame for written_at, frame in self._frames.items() if written_at <= ordinal]
        covered = [ends for frame in frames for name, ends in frame.ends.items() if (name in attributes) == only_these]
        self._pending[operation] = _Pending([end for ends in covered for end in ends])

    def finish(self, operation: int) -> None:
        """Record that a wait for the operation has returned, whether the operation succeeded or failed."""
        if (pending := self._pending.pop(operation, None)) is None:
            return
        running = [entry for entry in self._fences if not self._ordering.host_has_seen(entry[0].clock)]
        for end in pending.ends:
            self.watcher.host_wait(end.clock)
        self._fences = [entry for entry in running if not self._ordering.host_has_seen(entry[0].clock)]
        for end, fence in running:  # ovstage uses the handles when the write runs, so they had to live until now
            if self._ordering.host_has_seen(end.clock):
                self._require_alive(fence, end.gpu)
        for step in pending.steps:
            step()
        self._forget_finished()

    def finish_all(self) -> None:
        """Record that the stage was destroyed, which waits for all of its writes."""
        for stream in [stream for frame in self._frames.values() for stream in frame.streams.values()]:
            self.watcher.host_wait(self._mark(stream).clock)
        self._forget_finished()

    def lend_read_group(self, attribute: str, memory: Sequence[GpuMemory], placement: Placement) -> None:
        """Record a fetched read group. Without an availability event, its values are ready when it is fetched."""
        self._lend(memory, f"ovstage's read group of {attribute!r}", advice.PLACE_ON_YOUR_GPU)
        if placement.availability_event and placement.gpu is not None:
            stream = self.watcher.stream(placement.stream or 1, placement.gpu)
            reading = Advice(f"ovstage's read of {attribute!r}", None, advice.WAIT_FOR_THE_STAGE_READ)
            fresh = [part for part in memory if self._loans[part.view.span[0]] == 1]
            end = self._access(stream, fresh, reading, writes=True)
            self._transfers.update({view.address: end for _, view in fresh})
            self._signal(placement, placement.gpu)

    def release_read_group(self, memory: Sequence[GpuMemory]) -> None:
        """Record ``release_group``. The stage may reuse the memory at once, and waits only for its own transfer."""
        ended = self._end_loans(memory)
        reuse = Advice("ovstage's reuse of it after release_group", advice.FINISH_BEFORE_THE_RELEASE)
        try:
            for part in ended:
                stream = _own_stream(part.gpu)
                if transfer := self._transfers.pop(part.view.address, None):
                    self._ordering.wait(stream, transfer)
                self._access(stream, [part], reuse, writes=True)
        finally:
            self._revoke(ended, "released", advice.FINISH_BEFORE_THE_RELEASE)

    def expect_wait(self, operation: int) -> None:
        what = "an ovstage operation that nobody waited for"
        self._tracker.left_open[self, operation] = (what, user_site(), advice.WAIT_FOR_THE_STAGE_OPERATION)

    def release(self, operation: int) -> None:
        """Forget an operation that was waited for, or was released with ``release_op``."""
        self._tracker.left_open.pop((self, operation), None)
        self._pending.pop(operation, None)

    def _queue_write(
        self, pending: _Pending, ordinal: int, write: Write, call_advice: Advice, placement: Placement | None
    ) -> None:
        frame = self._frames.setdefault(ordinal, _Frame())
        for gpu in gpus_of(write.sources):
            stream = frame.streams.setdefault(gpu, _own_stream(gpu))
            if placement and not write.is_array and not placement.on_host and placement.gpu in (None, gpu):
                # The copy is launched on the placement's stream. With an availability event, nothing waits for it.
                named = self.watcher.stream(placement.stream or 1, gpu)
                if placement.availability_event:
                    earlier, stream = stream, self._placed_streams.setdefault(named, _own_stream(gpu))
                    self._ordering.order(earlier, stream)
                self._ordering.order(named, stream)
                self._wait_for_fence(stream, write.fence)
                end = self._access(stream, write.sources, call_advice)
                pending.steps.append(functools.partial(self._ordering.wait, named, end))
            else:
                self._wait_for_fence(stream, write.fence)
                self._fences.append((self._access(stream, write.sources, call_advice), write.fence))
        pending.ends = frame.ends[write.attribute] = [self._mark(stream) for stream in frame.streams.values()]

    def _enqueued(
        self, operation: int, pending: _Pending, sources: Sequence[GpuMemory], placement: Placement | None
    ) -> None:
        self._pending[operation] = pending
        if placement and placement.availability_event:
            # The event is recorded when the write runs, so waiting for it before the operation orders nothing.
            gpu = placement.gpu if placement.gpu is not None else next(iter(gpus_of(sources)), 0)
            pending.steps.append(functools.partial(self._signal, placement, gpu))

    def _require_alive(self, fence: Fence, gpu: int) -> None:
        if fence.stream:
            self.watcher.stream(fence.stream, gpu)
        if fence.event:
            self.watcher.event(fence.event)

    def _signal(self, placement: Placement, gpu: int) -> None:
        stream = self.watcher.stream(placement.stream or 1, gpu)
        self._ordering.record(self.watcher.event(placement.availability_event), stream)

    def _forget_finished(self) -> None:
        for ordinal, frame in list(self._frames.items()):
            if all(self._ordering.host_has_seen(stream.clock) for stream in frame.streams.values()):
                del self._frames[ordinal]


def _own_stream(gpu: int) -> Stream:
    """ovstage's thread may not have queued the work yet, so synchronising the GPU does not wait for it."""
    return Stream(gpu, "ovstage's own stream", blocking=False, is_queued_later=True)
