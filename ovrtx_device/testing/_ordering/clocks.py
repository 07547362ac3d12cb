"""Models CUDA's ordering rules for streams, events and the host with vector clocks.

A timeline is a chain of operations, each ordered after the previous one. A clock says how many operations of each
timeline have finished. Clocks stay small however many streams a program creates, for two reasons. They omit work that
the host has waited for, since that precedes all later work. And a stream that is ordered after the last operation of a
timeline may extend that timeline instead of starting a new one.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, weakref_slot=True)
class Timeline:
    stream: Stream
    """The stream that added the last operation."""
    length: int = 0
    finished: int = 0
    """How many of the operations the host has waited for."""

    def over_by(self, clock: Clock) -> int:
        """Return how many of the operations have finished by ``clock``, or have been waited for by the host."""
        count = clock.get(self, 0)
        return count if count > self.finished else self.finished


Clock = dict[Timeline, int]
"""The clocks of streams and events are replaced, never changed, so they can be shared."""


@dataclass(eq=False)
class Stream:
    gpu: int
    name: str
    blocking: bool
    priority: int = 0
    is_queued_later: bool = False
    """True if a library's thread queues the work after the call returns, so synchronizing the GPU may miss it."""
    clock: Clock = field(default_factory=dict, repr=False)
    timeline: Timeline | None = field(default=None, repr=False)
    keeps_timeline: bool = field(default=False, repr=False)
    """True if the stream got more work after another extended its timeline. No other stream may do that again."""

    def __str__(self) -> str:
        return f"{self.name} of cuda:{self.gpu}"


@dataclass(eq=False)
class Event:
    gpu: int
    clock: Clock = field(default_factory=dict, repr=False)


def joined(*clocks: Clock) -> Clock:
    """Return a new clock that includes all the unfinished work of ``clocks``."""
    result: Clock = {}
    for clock in clocks:
        for timeline, count in clock.items():
            if count > timeline.finished and count > result.get(timeline, 0):
                result[timeline] = count
    return result


class Ordering:
    def __init__(self, gpus: int) -> None:
        self.default_streams = [Stream(gpu, "the default stream", blocking=True) for gpu in range(gpus)]
        self._stream_counts: collections.Counter[int] = collections.Counter()
        self._last_enqueued: Stream | None = None  # if nothing else has been queued since, its clock is up to date
        # For each GPU, all of its queued work, and the part of that work which its default stream waits for.
        self._queued: dict[int, Clock] = collections.defaultdict(dict)
        self._queued_blocking: dict[int, Clock] = collections.defaultdict(dict)
        self._queued_later: weakref.WeakSet[Timeline] = weakref.WeakSet()

    def new_stream(self, gpu: int, *, blocking: bool, priority: int = 0) -> Stream:
        self._stream_counts[gpu] += 1
        kind = "blocking" if blocking else "non-blocking"
        return Stream(gpu, f"{kind} stream #{self._stream_counts[gpu]}", blocking, priority)

    def ahead_of(self, stream: Stream) -> Clock:
        """Return the work that would finish before the next operation on ``stream`` starts."""
        default = self.default_streams[stream.gpu]
        if stream is default:
            return joined(self._queued_blocking[stream.gpu])
        return joined(stream.clock, default.clock) if stream.blocking and default.clock else joined(stream.clock)

    def follows_all_work(self, stream: Stream) -> bool:
        """Whether the next operation on ``stream`` would come after every other."""
        clock = self.ahead_of(stream)
        timelines = itertools.chain(self._queued_later or (), *self._queued.values())
        return all(timeline.over_by(clock) >= timeline.length for timeline in timelines)

    def default_stream_waits_for(self, gpu: int, timeline: Timeline, count: int) -> bool:
        return timeline.over_by(self._queued_blocking[gpu]) >= count

    def enqueue(self, stream: Stream) -> Timeline:
        """Add one operation to ``stream``, and return the timeline that now ends with it.

        The operation's clock is ``stream.clock``.
        """
        clock = stream.clock.copy() if stream is self._last_enqueued else self.ahead_of(stream)
        self._last_enqueued, timeline = stream, stream.timeline
        if timeline is None or timeline.stream is not stream:
            stream.keeps_timeline = timeline is not None
            free = (line for line, count in clock.items() if count == line.length and not line.stream.keeps_timeline)
            timeline = stream.timeline = next(free, None) or Timeline(stream)
            timeline.stream = stream
        timeline.length += 1
        clock[timeline] = timeline.length
        for queued in self._totals_of(stream):
            queued[timeline] = timeline.length
        if stream.is_queued_later:
            self._queued_later.add(timeline)
        stream.clock = clock
        return timeline

    def record(self, event: Event, stream: Stream) -> None:
        self._last_enqueued = None
        event.clock = stream.clock = self.ahead_of(stream)

    def wait(self, stream: Stream, event: Event) -> None:
        self._last_enqueued = None
        stream.clock = joined(self.ahead_of(stream), event.clock)
        for queued in self._totals_of(stream):
            for timeline, count in event.clock.items():
                if count > timeline.over_by(queued):
                    queued[timeline] = count

    def order(self, first: Stream, second: Stream) -> None:
        """Make ``second`` wait for what ``first`` has queued."""
        event = Event(first.gpu)
        self.record(event, first)
        self.wait(second, event)

    def queued_on(self, stream: Stream) -> Clock:
        """Return the work that the host waits for when it synchronizes ``stream``."""
        return self.ahead_of(stream) if stream is self.default_streams[stream.gpu] else stream.clock

    def queued_on_gpu(self, gpu: int) -> Clock:
        return joined(self._queued[gpu])

    def work_behind(self, what: Stream | Event | int) -> Clock:
        """Return the work that the host waits for when it synchronizes a stream, an event or a whole GPU."""
        if isinstance(what, int):
            return self.queued_on_gpu(what)
        return what.clock if isinstance(what, Event) else self.queued_on(what)

    def host_wait(self, clock: Clock) -> None:
        self._last_enqueued = None  # so that the next enqueue removes finished work from the stream's clock
        for timeline, count in clock.items():
            if count > timeline.finished:
                timeline.finished = count
                for queued in (*self._queued.values(), *self._queued_blocking.values()):
                    if queued.get(timeline, count + 1) <= count:
                        del queued[timeline]

    def host_has_seen(self, clock: Clock) -> bool:
        return all(timeline.finished >= count for timeline, count in clock.items())

    def _totals_of(self, stream: Stream) -> tuple[Clock, ...]:
        if stream.blocking:
            return self._queued[stream.gpu], self._queued_blocking[stream.gpu]
        return () if stream.is_queued_later else (self._queued[stream.gpu],)
