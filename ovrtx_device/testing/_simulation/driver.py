"""Simulates the CUDA driver: context, stream and event handles, and the ordering that each call establishes."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

from ovrtx_device.testing._ordering.clocks import Clock, Event, Stream
from ovrtx_device.testing._ordering.history import History
from ovrtx_device.testing._ordering.library_calls import in_library_call
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.tracker import Tracker
from ovrtx_device.testing._ordering.warp_calls import contiguous_copy_uses
from ovrtx_device.testing._ordering.warp_kernels import WarpMemory
from ovrtx_device.testing._simulation.captures import Captures
from ovrtx_device.testing._simulation.graphs import Graph, Node, Work
from ovrtx_device.testing._simulation.host_memory import HostMemory
from ovrtx_device.testing._simulation.memory import Memory

# Handles are odd, so they never equal a real one (an aligned pointer). They are never reused, so a stale one is
# recognised.
new_handle = itertools.count(1001, 2).__next__


_KEEP_HOST_MEMORY = (
    "A graph keeps only the address. Keep the host array for as long as the graph, or upload it before the capture."
)


def is_simulated(handle: object) -> bool:
    return isinstance(handle, int) and handle % 2 == 1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int | None] = [None]
        self.refusal = ""


class SimulatedDriver:
    """The state of one simulation. It also implements ``Watcher``, to which ovrtx and ovstage calls are reported."""

    def __init__(self, gpus: int) -> None:
        self.tracker = Tracker(gpus)
        self.memory = Memory(self.tracker)
        self.contexts = [new_handle() for _ in range(gpus)]
        self.current_handles: list[int | None] = [None] * gpus  # each GPU's current stream in the native library
        self.warp_memory = WarpMemory(self.tracker.buffers, self.memory.read)
        self.captures = Captures(self.tracker)
        self.graphs: dict[int, Graph] = {}
        self.retargeted: weakref.WeakSet[Node] = weakref.WeakSet()
        self.thread = _ThreadState()
        self.lock = threading.RLock()
        """Held by Warp's native calls and by the wrappers of ovrtx and ovstage, since the tracker is not
        thread-safe. CPU launches, torch operators, host reads and frees do not take it."""
        self.kept_until_verdict: list[object] = []
        self.serves_a_run = False
        self.registered: set[int] = set()
        """The streams registered with Warp's native library.

        Collecting any ``wp.Stream`` of a handle unregisters it.
        """
        self.has_torch_tensors = False
        """Whether torch has used a simulated GPU. If so, hand-offs also wait for torch's stream, the default stream."""
        self._ordering = self.tracker.ordering
        self._findings = self.tracker.findings
        self._streams: dict[int, Stream] = {}
        self._events: dict[int, Event] = {}
        self._destroyed: dict[int, Site] = {}
        self._asked: weakref.WeakKeyDictionary[Stream | Event, Clock] = weakref.WeakKeyDictionary()
        self._times: weakref.WeakKeyDictionary[Event, float | None] = weakref.WeakKeyDictionary()
        self._reusable: list[tuple[Site, int, int]] = []

    def guarded(self) -> contextlib.AbstractContextManager[object]:
        return self.lock

    def last_checks(self) -> None:
        with contextlib.suppress(SimulationError):  # the finding is recorded, and raised when the simulation ends
            self.memory.check_pinned()
        self.tracker.report_left_open()

    def adopt(self, address: int, size: int, gpu: int | None) -> None:
        """Clear the history of a buffer that ovrtx or ovstage lends to the program, as it may have been lent before."""
        if buffer := self.tracker.buffers.find(address):
            buffer.history, buffer.ended, buffer.site = History(), None, user_site()

    def host_wait(self, clock: Clock) -> None:
        self.memory.check_pinned()
        self._ordering.host_wait(clock)

    def gpu_of(self, context: int | None) -> int:
        if context not in self.contexts:
            self._findings.not_modelled("a real GPU, or a device kept from an earlier simulation")
        return self.contexts.index(context)

    def bind(self, context: int | None) -> int:
        """Make ``context`` current and leave it so, as most of Warp's native calls do. Returns its GPU."""
        gpu = self.gpu_of(context)
        self.thread.contexts[-1] = context
        return gpu

    def current_gpu(self) -> int:
        return self.gpu_of(self.thread.contexts[-1] or self.contexts[0])

    def current_stream(self, gpu: int) -> Stream:
        return self.stream(self.current_handles[gpu], gpu)

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        """Handles 0 and 1 name no GPU: they mean the default stream of ``gpu``, or else of the current context."""
        if handle is None or handle in (0, 1):
            return self._ordering.default_streams[self.current_gpu() if gpu is None else gpu]
        if handle not in self._streams:
            self._reject_handle("stream", handle)
        return self._streams[handle]

    def event(self, handle: int) -> Event:
        if handle not in self._events:
            self._reject_handle("event", handle)
        return self._events[handle]

    def is_event(self, handle: int) -> bool:
        return handle in self._events

    def create_stream(self, gpu: int, *, blocking: bool, priority: int = 0) -> int:
        handle = new_handle()
        self._streams[handle] = self._ordering.new_stream(gpu, blocking=blocking, priority=priority)
        return handle

    def create_event(self, gpu: int, timed: bool = False) -> int:
        handle = new_handle()
        self._events[handle] = Event(gpu)
        if timed:
            self._times[self._events[handle]] = None
        return handle

    def create_graph(self, gpu: int) -> Graph:
        graph = Graph(gpu, new_handle(), self._ordering, self.memory)
        self.graphs[graph.handle] = graph
        return graph

    def destroy_graph(self, handle: int) -> None:
        if graph := self.graphs.pop(handle, None):
            for _, _, address in graph.allocations:
                self.memory.free(address)

    def refuse(self, reason: str) -> bool:
        """Fail a native call whose failure Warp turns into an exception, as it does on a real GPU."""
        self.thread.refusal = reason
        return False

    def take_refusal(self) -> str:
        reason, self.thread.refusal = self.thread.refusal, ""
        return reason

    def allocate(self, size: int, gpu: int | None) -> int | None:
        self.captures.require_relaxed("pinned or non-pooled memory is allocated", warp_raises=True)
        return self._allocate_or_refuse(size, gpu)

    def _allocate_or_refuse(self, size: int, gpu: int | None, pool_stream: Stream | None = None) -> int | None:
        address = self.memory.allocate(size, gpu, pool_stream)
        if address is None:
            # Otherwise Warp's previous error would be reported as the cause.
            self.refuse("Warp CUDA error 2: out of memory")
        return address

    def allocate_from_pool(self, size: int, stream: Stream) -> int | None:
        self.captures.require_usable(stream)
        if (capture := self.captures.of(stream)) is None:
            return self._allocate_or_refuse(size, stream.gpu, None if in_library_call(self.tracker) else stream)
        wanted = (user_site(), size)
        if reusable := next((entry for entry in self._reusable if entry[:2] == wanted), None):
            self._reusable.remove(reusable)
            self.memory.add_owner(reusable[2])
        address = reusable[2] if reusable else self._allocate_or_refuse(size, stream.gpu)
        if address is not None:
            self.memory.add_owner(address)
            self.memory.graph_owned.add(self.tracker.buffers[address])
            capture.graph.allocations.append((*wanted, address))
            capture.graph.allows_conditions = False
        return address

    @contextlib.contextmanager
    def reusing_memory_of(self, graph: Graph) -> Iterator[None]:
        """A capture inside the block gets the addresses that ``graph`` got for the same allocations."""
        self._reusable = list(graph.allocations)
        try:
            yield
        finally:
            self._reusable = []

    def submit(self, stream: Stream, work: Work) -> None:
        """Do ``work`` now as the next operation of ``stream``, or record it if that is capturing."""
        self.captures.require_usable(stream)
        if capture := self.captures.of(stream):
            capture.graph.add_work(capture.branches[stream], work)
        else:
            if not in_library_call(self.tracker):
                self.captures.note_uncaptured(stream)
            self.memory.run(stream, work.uses(), work.run)

    def destroy(self, handle: int) -> None:
        self._streams.pop(handle, None)
        self._events.pop(handle, None)
        self._destroyed[handle] = user_site()

    def record(self, event_handle: int, stream_handle: int | None, external: bool = False) -> None:
        self.record_event(self.event(event_handle), self.stream(stream_handle), external)

    def wait(self, stream_handle: int | None, event_handle: int, external: bool = False) -> None:
        self.wait_event(self.stream(stream_handle), self.event(event_handle), external)

    def record_event(self, event: Event, stream: Stream, external: bool = False) -> None:
        def stamp(_: Stream) -> None:
            if event in self._times:
                self._times[event] = time.perf_counter()

        self.require_on(event.gpu, stream, "an event")
        if not self.captures.record(event, stream, external):
            if not in_library_call(self.tracker):
                self._ordering.record(event, stream)
            stamp(stream)
        elif external and (capture := self.captures.of(stream)):
            capture.graph.add_step(capture.branches[stream], stamp)

    def wait_event(self, stream: Stream, event: Event, external: bool = False) -> None:
        if not self.captures.wait(stream, event, external) and not in_library_call(self.tracker):
            self._ordering.wait(stream, event)

    def order(self, first: Stream, second: Stream) -> None:
        self.record_event(event := Event(first.gpu), first)
        self.wait_event(second, event)

    def finish(self, what: Stream | Event | int) -> bool:
        """Block the host on a stream, an event or a whole GPU."""
        self.captures.require_waitable(what)
        self._program_waits(self._ordering.work_behind(what))
        return True

    def is_finished(self, what: Stream | Event) -> bool:
        """Query a stream or an event.

        The first query of unfinished work returns "not ready", and the next one completes it. That exercises both
        branches of the caller, and lets polling loops end.
        """
        self.captures.require_waitable(what)
        clock = self._ordering.work_behind(what)
        asked, self._asked[what] = self._asked.get(what), dict(clock)
        if asked == clock:
            self._program_waits(clock)
        return self._ordering.host_has_seen(clock)

    def milliseconds_between(self, start: Event, end: Event) -> float:
        """The CPU time between two events. Where CUDA would print an error and return 0, this reports a fault."""
        began, ended = self._times.get(start), self._times.get(end)
        if began is None or ended is None or not all(self._ordering.host_has_seen(e.clock) for e in (start, end)):
            self._findings.found(
                "No elapsed time: both events need enable_timing=True, and must have been recorded and have completed.",
                ("asked for", user_site()),
                fix="Make both with wp.Event(enable_timing=True), record them, and leave synchronize=True.",
            )
        return 0.0 if began is None or ended is None else 1000 * (ended - began)

    def copy(
        self, stream: Stream | None, target: int, source: int, size: int, on_host: Sequence[HostMemory] = ()
    ) -> bool:
        if stream is None:
            uses = contiguous_copy_uses(target, source, size, anywhere=False)
            self.memory.run(None, uses, lambda: ctypes.memmove(target, source, size))
            return True
        self.submit(stream, self.copy_work(target, source, size, on_host))
        if self.tracker.buffers.find(target) is None and not self.captures.of(stream):
            self._program_waits(self._ordering.work_behind(stream))  # a copy to pageable memory blocks
        return True

    def copy_work(self, target: int, source: int, size: int, on_host: Sequence[HostMemory] = ()) -> Work:
        """Describe a copy on a stream. For a captured copy, ``on_host`` tracks its pageable source or destination."""
        uses, site = contiguous_copy_uses(target, source, size, anywhere=True), user_site()

        def run() -> None:
            if (freed_at := next((end.freed_at for end in on_host if end.freed_at), None)) is None:
                ctypes.memmove(target, source, size)
                return
            steps = ("captured", site), ("its host memory freed", freed_at), ("replayed", user_site())
            headline = "Used after it was freed: the host memory of a graph's copy."
            self._findings.found(headline, *steps, fix=_KEEP_HOST_MEMORY, kind="used-after-end")

        def frozen() -> dict[str, object]:
            return {"the source": source, "the destination": (target, size)}

        return Work("a copy", lambda: uses, run, frozen)

    def require_on(self, gpu: int, stream: Stream, what: str) -> None:
        if stream.gpu != gpu:
            self._findings.fail(
                f"Wrong device: {what} of cuda:{gpu} was queued on {stream}.",
                ("queued", user_site()),
                fix="Use a stream of the same GPU. Handles 0 and 1 mean the default stream of whichever GPU is "
                "current, so use them inside wp.ScopedDevice(device).",
            )

    def _program_waits(self, clock: Clock) -> None:
        if not in_library_call(self.tracker):
            self.host_wait(clock)

    def _reject_handle(self, kind: str, handle: int) -> None:
        if handle in self._destroyed:
            self._findings.fail(
                f"Used after it was destroyed: a CUDA {kind}.",
                ("destroyed", self._destroyed[handle]),
                ("its handle used", user_site()),
                fix=f"Keep the wp.{kind.title()} itself, not only its handle, for as long as the handle is in use.",
            )
        self._findings.not_modelled(f"the {kind} with handle {handle}, which was not made in this simulation")
