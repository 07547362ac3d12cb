"""Receives the driver's calls and every hook's reports from real GPUs, and passes them to the tracker."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ovrtx_device.testing._checker.captures import Graph
from ovrtx_device.testing._checker.cuda import Cuda, StreamFacts
from ovrtx_device.testing._checker.driver_feed import DriverFeed
from ovrtx_device.testing._checker.guard import Guard
from ovrtx_device.testing._checker.memory import RealBuffers
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._ordering.accesses import Buffer, Use
from ovrtx_device.testing._ordering.clocks import Clock, Event, Stream
from ovrtx_device.testing._ordering.library_calls import in_library_call
from ovrtx_device.testing._ordering.reports import Findings
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.tracker import RepeatedUses, Tracker

_MOST_GPUS = 64
_PER_THREAD_STREAM = 2
_NOWHERE = Site("", 0)


class Backlog(Protocol):
    """Operators that have not been passed to the tracker yet; ``flush`` passes them. ``torch_work`` explains why."""

    stream: Stream | None

    def add(self, located: Sequence[tuple[Use, Buffer]], site: Site, /) -> None: ...

    def flush(self, *, with_freed: bool = True) -> None: ...

    def drop(self) -> None: ...


class GpuWatcher:
    """The state of a check on real GPUs. Call its methods through ``tell``, or inside ``guarded()``."""

    def __init__(self, report: Report, cuda: Cuda) -> None:
        self.report, self.cuda = report, cuda
        self.buffers = RealBuffers(cuda)
        self.tracker = Tracker(_MOST_GPUS, Findings("check"), self.buffers)
        self.tracker.findings.listener = report.add_finding
        self.graph_owned: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.graphs: dict[int, Graph] = {}
        """The graphs, by graph handle and by the handle of each executable graph made from one."""
        self.driver = DriverFeed(report)
        self.in_operator: dict[int, list[Callable[[], None]]] = {}
        """For each thread that is in a torch operator, the waits that it has made there."""
        self.tracker.muted = self.driver.muted
        self._backlog: Backlog | None = None
        self._ordering = self.tracker.ordering
        self._make_guards()
        self.serves_a_run = False
        self._streams: dict[object, Stream] = {}
        self._guessed: set[int] = set()  # handles that were first seen during a capture, when their flags are unknown
        self._events: dict[int, Event] = {}
        self._captures: dict[Stream, Graph] = {}
        self._began: dict[int, tuple[Stream, Site]] = {}  # the last capture of each thread
        self._captured_events: dict[Event, Graph] = {}
        self._polled: weakref.WeakSet[Stream | Event] = weakref.WeakSet()

    def forked(self) -> None:
        """Replace the lock in a forked child, since another thread of the parent may have held it.

        Only a whole checked run keeps watching, and only if the parent has done no GPU work: otherwise the child cannot
        use CUDA.
        """
        self._make_guards()
        self.report.is_watching &= self.serves_a_run and not self.tracker.operations

    def guarded(self) -> Guard:
        return self._guard

    def tell(self, note: Callable[..., Any], *args: Any) -> Any:
        """Call ``note(*args)`` under the lock, and return its result. Do nothing once the check has stopped."""
        if self.report.is_watching:
            with self._guard:
                return note(*args)
        return None

    def tell_keeping_backlog(self, note: Callable[..., Any], *args: Any) -> None:
        """Like ``tell``, but do not flush the backlog first. ``note`` must flush it if that is needed."""
        if self.report.is_watching:
            with self._guard_keeping_backlog:
                note(*args)

    def begin_backlog(self, backlog: Backlog, stream: Stream) -> bool:
        """Start a backlog for ``stream`` if that is safe, and return whether it was started.

        A backlog needs CUPTI, since only the driver reports when torch frees memory that others may then allocate.
        """
        if self.driver.queue is None or self._captures or not self._ordering.follows_all_work(stream):
            return False
        self.tracker.record(stream, [], site=_NOWHERE)  # so that a wait for the stream covers its dependencies
        self._backlog = backlog
        return True

    def flush_backlog(self, *, unless_on: Stream | None = None, with_freed: bool = True) -> None:
        if (backlog := self._backlog) is not None and (unless_on is None or backlog.stream is not unless_on):
            self._backlog = None
            backlog.flush(with_freed=with_freed)

    def catch_up(self) -> None:
        """Process the queued driver calls. All bookkeeping starts with this step, which preserves program order."""
        self.tell_keeping_backlog(lambda: None)

    def after_operator(self, thread: int, note: Callable[[], None]) -> None:
        """Run ``note`` now, or if ``thread`` is in a torch operator, once that operator has been recorded."""
        if (waiting := self.in_operator.get(thread)) is None:
            note()
        else:
            waiting.append(note)

    @property
    def in_library(self) -> bool:
        return in_library_call(self.tracker) and self.driver.reading_thread != threading.get_ident()

    def stream(
        self,
        handle: int | None,
        gpu: int | None = None,
        facts_of: Callable[[int], StreamFacts | None] | None = None,
        thread: int | None = None,
    ) -> Stream:
        """Return a handle's stream. A queued call passes ``facts_of`` and ``thread``, as its stream may be gone."""
        if handle is None or handle <= _PER_THREAD_STREAM:
            gpu = self.cuda.current_gpu() if gpu is None else gpu
            if handle != _PER_THREAD_STREAM:
                return self._ordering.default_streams[gpu]
            key = (gpu, thread or threading.get_ident())
            return self._streams.get(key) or self._new_stream(key, StreamFacts(gpu, blocking=True))
        stream = self._streams.get(handle)
        if stream is None or (handle in self._guessed and not self._captures):
            self._guessed.discard(handle)
            if self._captures or (facts := (facts_of or self.cuda.stream_facts)(handle)) is None:
                self._guessed.add(handle)
                facts = StreamFacts(self.cuda.current_gpu() if gpu is None else gpu, blocking=False)
            if stream is None or facts != (stream.gpu, stream.blocking):
                stream = self._new_stream(handle, facts)
        return stream

    def stream_created(self, handle: int, facts: StreamFacts) -> None:
        self.stream_destroyed(handle)
        self._new_stream(handle, facts)

    def stream_destroyed(self, handle: int) -> None:
        self._streams.pop(handle, None)
        self._guessed.discard(handle)

    def event(self, handle: int) -> Event:
        return self._events.get(handle) or self._events.setdefault(handle, Event(0))

    def event_destroyed(self, handle: int) -> None:
        self._events.pop(handle, None)

    def record(self, event: Event, stream: Stream, external: bool = False) -> None:
        """An ``external`` record in a capture is made at each replay. Any other links two branches of the graph."""
        if self.in_library:
            return
        self._polled.discard(event)
        self._captured_events.pop(event, None)
        if (graph := self._captures.get(stream)) is None:
            self._ordering.record(event, stream)
            return
        graph.record(event, stream, external)
        if not external:
            self._captured_events[event] = graph

    def wait(self, stream: Stream, event: Event) -> None:
        if self.in_library:
            return
        self.report.watched["stream waits"] += 1
        if event in self._captured_events:
            self._captures.setdefault(stream, self._captured_events[event])  # the stream joins the capture
        if (graph := self._captures.get(stream)) is None:
            self._ordering.wait(stream, event)
        else:
            graph.wait(stream, event)

    def finish(self, what: Stream | Event | int) -> None:
        """Record that the host has waited for a stream, an event or a whole GPU."""
        if not self.in_library:
            self.report.watched["host waits"] += 1
            if (backlog := self._backlog) and backlog.stream and what in (backlog.stream, backlog.stream.gpu):
                backlog.drop()
            self.flush_backlog()
            self.host_wait(self._ordering.work_behind(what))

    def host_wait(self, clock: Clock) -> None:
        self._ordering.host_wait(clock)

    def poll(self, what: Stream | Event, is_finished: bool) -> bool:
        """Return the answer to give a program that queries whether work has finished.

        As on a simulated GPU, the first answer is "not yet" unless the host has waited for that work. Otherwise a fast
        GPU would hide a race that a slow one shows. Later queries get the GPU's answer, and a "yes" counts as a wait.
        """
        if self.in_library or self._ordering.host_has_seen(self._ordering.work_behind(what)):
            return is_finished
        if what not in self._polled or not is_finished:
            self._polled.add(what)
            return False
        self._polled.discard(what)
        self.finish(what)
        return True

    def allocated(self, address: int, size: int, gpu: int | None, pool_stream: Stream | None = None) -> Buffer:
        captured = pool_stream in self._captures
        buffer = self.tracker.allocated(address, size, gpu, None if captured or self.in_library else pool_stream)
        if captured:
            self.graph_owned.add(buffer)
        return buffer

    def freed(self, address: int, pooled: bool) -> None:
        if (buffer := self.buffers.find(address)) is None or buffer.address != address:
            return
        if not buffer.is_indexed:  # it was allocated before the check began
            buffer.pooled = pooled
        self.tracker.freed(buffer)
        self.buffers.note_freed(buffer)

    def adopt(self, address: int, size: int, gpu: int | None) -> None:
        self.buffers.add_lent(address, size, gpu)

    def locate(self, stream: Stream | None, uses: Sequence[Use], site: Site) -> list[tuple[Use, Buffer]]:
        touched = [use for use in uses if use.reads or use.writes]
        if stream in self._captures:  # the driver does not know the memory that a graph allocates until it runs
            touched = [use for use in touched if not use.view.is_empty and self.buffers.find(use.view.address)]
        return self.tracker.locate(stream, touched, site)

    def repeat(self, stream: Stream, parts: Sequence[RepeatedUses], site: Site) -> None:
        if graph := self._captures.get(stream):
            graph.add_work(stream, [pair for part in parts for pair in part.located], site)
            return
        if self._captures and (mine := self._began.get(threading.get_ident())) and self._captures.get(mine[0]):
            self._require_a_capture_on(stream, *mine)
        self.tracker.repeat(stream, parts, site)

    def work(self, what: str, stream: Stream | None, uses: Sequence[Use]) -> None:
        """Record one operation of ``stream``, or of the host, and count it under ``what`` in ``report.watched``."""
        if not self.in_library:
            self.report.watched[what] += 1
            site = user_site()
            self.located_work(stream, self.locate(stream, uses, site), site)

    def located_work(self, stream: Stream | None, located: Sequence[tuple[Use, Buffer]], site: Site) -> None:
        self.flush_backlog(unless_on=stream)
        if self._backlog is not None:
            self._backlog.add(located, site)
        elif stream is not None and (graph := self._captures.get(stream)):
            graph.add_work(stream, located, site)
        else:
            self.tracker.record(stream, located, site=site)

    def capture_on(self, stream: Stream) -> Graph | None:
        return self._captures.get(stream)

    def new_graph(self) -> Graph:
        return Graph(_MOST_GPUS, self.tracker.findings)

    def begin_capture(self, stream: Stream, thread: int, site: Site) -> Graph:
        self.report.watched["graph captures"] += 1
        self.buffers.index_tensors(0)  # index all now: tensors indexed during a capture count as the graph's own
        self._began[thread] = (stream, site)
        graph = self._captures[stream] = self.new_graph()
        return graph

    def end_capture(self, graph: Graph) -> None:
        graph.end_capture()
        self._captures = {stream: other for stream, other in self._captures.items() if other is not graph}
        self._captured_events = {event: other for event, other in self._captured_events.items() if other is not graph}

    def replay(self, graph: Graph | None, stream: Stream, site: Site) -> None:
        if graph is None:
            self.report.not_seen["graphs that were loaded, edited, or captured before the check began"] += 1
        elif not self.in_library:
            self.report.watched["graph replays"] += 1
            graph.replay(self.tracker, stream, site, self.graph_owned)

    def _make_guards(self) -> None:
        self._guard_keeping_backlog = Guard(self.report, self.driver.note_queued_calls)
        self._guard = self._guard_keeping_backlog.beginning_with(self._flush_everything)

    def _flush_everything(self) -> None:
        self.driver.note_queued_calls()
        self.flush_backlog()

    def _require_a_capture_on(self, stream: Stream, captured: Stream, began: Site) -> None:
        if all(other.gpu != stream.gpu for other in self._captures):
            self.tracker.report_uncaptured(stream, captured, began)

    def _new_stream(self, key: object, facts: StreamFacts) -> Stream:
        self._streams[key] = self._ordering.new_stream(facts.gpu, blocking=facts.blocking)
        return self._streams[key]
