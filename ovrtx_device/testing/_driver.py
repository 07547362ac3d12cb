"""A CUDA driver in miniature: the integer handles of contexts, streams and events, and what each call orders."""

from __future__ import annotations

import ctypes
import itertools
import threading

from ovrtx_device.testing._memory import View
from ovrtx_device.testing._ordering import Clock, Event, Stream
from ovrtx_device.testing._reports import Site, user_site
from ovrtx_device.testing._tracker import Tracker, Use

# Odd, so never a real handle (those are aligned pointers), and never repeated, so a stale one is recognised.
_handles = itertools.count(1001, 2)


def is_simulated(handle: object) -> bool:
    return isinstance(handle, int) and handle % 2 == 1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int | None] = [None]


class Driver:
    def __init__(self, gpus: int) -> None:
        self.tracker = Tracker(gpus)
        self.contexts = [next(_handles) for _ in range(gpus)]
        self.thread = _ThreadState()
        self._ordering = self.tracker.ordering
        self._findings = self.tracker.findings
        self._streams: dict[int, Stream] = {}
        self._events: dict[int, Event] = {}
        self._destroyed: dict[int, Site] = {}
        self._asked: dict[object, Clock] = {}

    def gpu_of(self, context: int | None) -> int:
        if context not in self.contexts:
            self._findings.not_modelled("a real GPU, or a device kept from an earlier simulation")
        return self.contexts.index(context)

    def bind(self, context: int | None) -> int:
        """Make ``context`` current and leave it so, as most of Warp's native calls do. Returns its GPU."""
        gpu = self.gpu_of(context)
        self.thread.contexts[-1] = context
        return gpu

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        """Handles 0 and 1 name no GPU: they mean the default stream of ``gpu``, or else of the current context."""
        if handle is None or handle in (0, 1):
            if gpu is None:
                gpu = self.gpu_of(self.thread.contexts[-1] or self.contexts[0])
            return self._ordering.default_streams[gpu]
        if handle not in self._streams:
            self._refuse("stream", handle)
        return self._streams[handle]

    def event(self, handle: int) -> Event:
        if handle not in self._events:
            self._refuse("event", handle)
        return self._events[handle]

    def create_stream(self, gpu: int, *, blocking: bool, priority: int = 0) -> int:
        handle = next(_handles)
        self._streams[handle] = self._ordering.new_stream(gpu, blocking=blocking, priority=priority)
        return handle

    def create_event(self, gpu: int) -> int:
        handle = next(_handles)
        self._events[handle] = Event(gpu)
        return handle

    def destroy(self, handle: int) -> None:
        self._streams.pop(handle, None)
        self._events.pop(handle, None)
        self._destroyed[handle] = user_site()

    def record(self, event_handle: int, stream_handle: int | None) -> None:
        event, stream = self.event(event_handle), self.stream(stream_handle)
        self.require_on(event.gpu, stream, "an event")
        self._ordering.record(event, stream)

    def wait(self, stream_handle: int | None, event_handle: int) -> None:
        self._ordering.wait(self.stream(stream_handle), self.event(event_handle))

    def order(self, first: Stream, second: Stream) -> None:
        event = Event(first.gpu)
        self._ordering.record(event, first)
        self._ordering.wait(second, event)

    def finish(self, what: Stream | Event | int) -> bool:
        """Block the host on a stream, an event or a whole GPU."""
        self.tracker.host_wait(self._queued(what))
        return True

    def is_finished(self, what: Stream | Event) -> bool:
        """Unfinished work is "not ready" the first time, so that both branches run and polling loops end."""
        clock = self._queued(what)
        asked, self._asked[what] = self._asked.get(what), dict(clock)
        if asked == clock:
            self.tracker.host_wait(clock)
        return self._ordering.host_has_seen(clock)

    def copy(self, stream: Stream | None, target: int, source: int, size: int) -> bool:
        anywhere = stream is not None
        uses = [
            Use(View.of_bytes(source, size), "a copy", reads=True, anywhere=anywhere),
            Use(View.of_bytes(target, size), "a copy", writes=True, anywhere=anywhere),
        ]
        self.tracker.run(stream, uses, lambda: ctypes.memmove(target, source, size))
        if stream is not None and self.tracker.heap.find(target) is None:  # a copy to pageable memory blocks
            self.finish(stream)
        return True

    def require_on(self, gpu: int, stream: Stream, what: str) -> None:
        if stream.gpu != gpu:
            self._findings.fail(
                f"Wrong device: {what} of cuda:{gpu} was put on {stream}.",
                ("queued", user_site()),
                fix="Use a stream of the same GPU. Handles 0 and 1 mean the default stream of whichever GPU is "
                "current, so use them inside wp.ScopedDevice(device).",
            )

    def _queued(self, what: Stream | Event | int) -> Clock:
        if isinstance(what, int):
            return self._ordering.queued_on_gpu(what)
        return what.clock if isinstance(what, Event) else self._ordering.queued_on(what)

    def _refuse(self, kind: str, handle: int) -> None:
        if handle in self._destroyed:
            self._findings.fail(
                f"Used after it was destroyed: a CUDA {kind}.",
                ("destroyed", self._destroyed[handle]),
                ("its handle used", user_site()),
                fix=f"Keep the wp.{kind.title()} itself, not only its handle, for as long as the handle is in use.",
            )
        self._findings.not_modelled(f"the {kind} with handle {handle}, which was not made in this simulation")
