"""Which work comes before which: CUDA's rules for streams, events and the host, kept as vector clocks.

A clock maps each stream to how many of its operations are known to be over. Work runs at once, in program order;
the clocks say which of that order a real GPU would have been bound to keep.
"""

from __future__ import annotations

from dataclasses import dataclass, field

Clock = dict["Stream", int]


@dataclass(eq=False)
class Stream:
    gpu: int
    name: str
    blocking: bool
    priority: int = 0
    clock: Clock = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"{self.name} of cuda:{self.gpu}"


@dataclass(eq=False)
class Event:
    gpu: int
    clock: Clock = field(default_factory=dict, repr=False)


def _join(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        if clock.get(stream, 0) < count:
            clock[stream] = count


class Ordering:
    def __init__(self, gpus: int) -> None:
        self.host: Clock = {}
        self.default_streams = [Stream(gpu, "the default stream", blocking=True) for gpu in range(gpus)]
        self._streams: list[list[Stream]] = [[] for _ in range(gpus)]

    def new_stream(self, gpu: int, *, blocking: bool, priority: int = 0) -> Stream:
        kind = "blocking" if blocking else "non-blocking"
        stream = Stream(gpu, f"{kind} stream #{len(self._streams[gpu]) + 1}", blocking, priority)
        self._streams[gpu].append(stream)
        return stream

    def ahead_of(self, stream: Stream) -> Clock:
        """All that would be over before the next operation on ``stream`` starts."""
        clock = dict(stream.clock)
        _join(clock, self.host)
        default = self.default_streams[stream.gpu]
        if stream is default:
            for other in self._streams[stream.gpu]:
                if other.blocking:
                    _join(clock, other.clock)
        elif stream.blocking:
            _join(clock, default.clock)
        return clock

    def enqueue(self, stream: Stream) -> Clock:
        """Add one operation to ``stream`` and return its clock."""
        stream.clock = self.ahead_of(stream)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        return stream.clock

    def record(self, event: Event, stream: Stream) -> None:
        stream.clock = self.ahead_of(stream)
        event.clock = dict(stream.clock)

    def wait(self, stream: Stream, event: Event) -> None:
        stream.clock = self.ahead_of(stream)
        _join(stream.clock, event.clock)

    def queued_on(self, stream: Stream) -> Clock:
        """What the host waits for when it waits for ``stream``."""
        return self.ahead_of(stream) if stream is self.default_streams[stream.gpu] else stream.clock

    def queued_on_gpu(self, gpu: int) -> Clock:
        clock = dict(self.default_streams[gpu].clock)
        for stream in self._streams[gpu]:
            _join(clock, stream.clock)
        return clock

    def host_wait(self, clock: Clock) -> None:
        _join(self.host, clock)

    def host_has_seen(self, clock: Clock) -> bool:
        return all(self.host.get(stream, 0) >= count for stream, count in clock.items())
