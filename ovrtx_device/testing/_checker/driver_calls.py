"""Translates CUDA driver calls into accesses and waits. This is how the checker sees libraries that have no hooks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from ovrtx_device.testing._checker.captures import Graph
from ovrtx_device.testing._checker.cuda import StreamFacts, facts_from
from ovrtx_device.testing._checker.cupti import CannotListen, caller_in
from ovrtx_device.testing._checker.driver_queue import (
    FIELDS,
    HOST_FUNCTION_REACHED,
    INSIDE_A_STRUCT,
    Call,
    Kind,
    Layout,
    driver_queue,
)
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Event, Stream, joined
from ovrtx_device.testing._ordering.sites import Site, user_site

_DESCRIBED_BY_HOOKS = ("ovstage", "ovrtx")
"""Hooks model what these libraries promise. Their driver calls are ignored, since an incidental wait is no fence."""
_ORDER_THEIR_OWN_WORK = ("JAX", "NCCL")
"""These libraries order their own accesses by means that the driver does not show and a program cannot control."""
_EXTERNAL = 1  # CU_EVENT_RECORD_EXTERNAL
_LAUNCH = "kernel _ _ _ _ stream parameters"
_KERNEL_NODE = "(kernel _ _ _ _ parameters extra source)"  # a node may give its kernel in `kernel` or in `source`
_ANY_NODE = "(flags _ kernel _ _ _ _ parameters extra source)"  # its type, and then a union
_KERNEL, _CHILD_GRAPH, _EMPTY = 0, 4, 5  # of CUgraphNodeType


class _Meaning(NamedTuple):
    names: str
    """A pattern for the function names, without ``cu``, the version and the suffix for per-thread streams."""
    words: str
    """The field that each 8-byte word of its parameters holds. Brackets stand for a pointer to more words."""
    method: str
    kind: Kind = Kind.ORDER


_MEANINGS = (
    _Meaning("StreamCreate(WithPriority)?", "(stream)", "_stream_created"),
    _Meaning("StreamDestroy", "other", "_stream_destroyed"),
    _Meaning("EventDestroy", "event", "_event_destroyed"),
    _Meaning("EventRecord", "event stream", "_record"),
    _Meaning("EventRecordWithFlags", "event stream flags", "_record"),
    _Meaning("StreamWaitEvent", "stream event", "_wait"),
    _Meaning("StreamWaitValue(32|64)|StreamBatchMemOp", "stream", "_wait_for_a_value"),
    _Meaning("StreamSynchronize", "stream", "_finish"),
    _Meaning("EventSynchronize", "event", "_finish"),
    _Meaning("CtxSynchronize", "", "_finish_gpu"),
    _Meaning("StreamQuery", "stream", "_found_finished"),
    _Meaning("EventQuery", "event", "_found_finished"),
    _Meaning("MemFree(Async)?|MemUnmap", "", "_memory_freed"),
    _Meaning("LaunchHostFunc|StreamAddCallback", "stream", "_host_function_queued", Kind.HOST_FUNCTION),
    _Meaning("LaunchKernel", f"{_LAUNCH} extra", "_launch", Kind.WORK),
    _Meaning("LaunchCooperativeKernel", _LAUNCH, "_launch", Kind.WORK),
    _Meaning("LaunchKernelEx", "(_ _ _ _ stream) kernel parameters extra", "_launch", Kind.WORK),
    _Meaning("Memcpy(HtoD|DtoH|DtoD)?Async", "target source size stream", "_copy", Kind.WORK),
    _Meaning("MemcpyPeerAsync", "target _ source _ size stream", "_copy", Kind.WORK),
    _Meaning("Memcpy(HtoD|DtoH|DtoD)?", "target source size", "_blocking_copy", Kind.WORK),
    _Meaning("MemcpyPeer", "target _ source _ size", "_copy", Kind.WORK),
    _Meaning("MemsetD(8|16|32)Async", "target _ size stream", "_fill", Kind.WORK),
    _Meaning("MemsetD(8|16|32)", "target _ size", "_fill", Kind.WORK),
    _Meaning("StreamBeginCapture(ToGraph)?", "stream", "_begin_capture", Kind.WORK),
    _Meaning("StreamEndCapture", "stream (graph)", "_end_capture", Kind.CAPTURE),
    _Meaning("GraphCreate", "(graph)", "_graph_created"),
    _Meaning("GraphAddKernelNode", f"(node) graph _ _ {_KERNEL_NODE}", "_set_node", Kind.WORK),
    _Meaning("GraphAddChildGraphNode", "(node) graph _ _ other", "_set_node", Kind.WORK),
    _Meaning("GraphAddNode_v2", f"(node) graph _ _ _ {_ANY_NODE}", "_set_node", Kind.WORK),
    _Meaning("GraphAddNode", f"(node) graph _ _ {_ANY_NODE}", "_set_node", Kind.WORK),
    _Meaning("GraphExecNodeSetParams", f"graph node {_ANY_NODE}", "_change_node", Kind.WORK),
    _Meaning("GraphExecKernelNodeSetParams", f"graph node {_KERNEL_NODE}", "_change_node", Kind.WORK),
    _Meaning("GraphExecChildGraphNodeSetParams", "graph node other", "_change_node", Kind.WORK),
    _Meaning(r"GraphInstantiate\w*|GraphClone", "(other) graph", "_graph_copied"),
    _Meaning("GraphExecUpdate", "other graph", "_graph_copied"),
    _Meaning("Graph(Exec)?Destroy", "graph", "_graph_destroyed"),
    _Meaning("GraphLaunch", "graph stream", "_replay", Kind.WORK),
    _Meaning(
        r"Memcpy(2D|3D|Batch|.toA|Ato.)\w*|MemsetD2D\w+|GraphAdd(Mem(cpy|set)|Event(Record|Wait)|Host)Node"
        r"|Graph(Kernel)?NodeSetParams|Ctx(Record|Wait)Event|WaitExternalSemaphoresAsync"
        r"|IpcOpen\w+Handle",
        "",
        "_not_understood",
        Kind.WORK,
    ),
)


@contextlib.contextmanager
def listening(watcher: GpuWatcher) -> Iterator[None]:
    """Pass the driver's calls to ``watcher`` during the block. Raises ``CannotListen``."""
    cupti = watcher.cuda.cupti()
    try:
        queue = driver_queue()
    except Exception as error:  # Warp raises a plain Exception when a build fails
        raise CannotListen(f"this Warp could not build the callback ({error})") from None
    calls = _DriverCalls(watcher, cupti.names())
    queue.open(cupti.driver, calls.layouts, watcher.catch_up)
    try:
        with cupti.subscribed(queue.callback, list(calls.layouts)):
            watcher.driver.connect(queue, calls.note)
            try:
                yield
            finally:
                with watcher.guarded():  # entering it processes the last queued calls
                    watcher.driver.disconnect()
    finally:
        queue.close()


def _layout_of(meaning: _Meaning, is_per_thread: bool) -> Layout:
    parameters, members = [-1] * len(FIELDS), [-1] * len(FIELDS)
    for parameter, (behind, plain) in enumerate(re.findall(r"\((.*?)\)|(\w+)", meaning.words)):
        for member, name in enumerate(behind.split()) if behind else [(-1, plain)]:
            if name != "_":
                parameters[FIELDS.index(name)], members[FIELDS.index(name)] = parameter, member
    return Layout(tuple(parameters), tuple(members), meaning.kind, is_per_thread)


class _DriverCalls:
    def __init__(self, watcher: GpuWatcher, names: dict[int, str]) -> None:
        self._watcher, self._ordering, self._names = watcher, watcher.tracker.ordering, names
        self.layouts: dict[int, Layout] = {}
        self._methods: dict[int, Callable[[Call], None]] = {HOST_FUNCTION_REACHED: self._host_function_reached}
        self._new_streams: dict[int, StreamFacts | None] = {}
        self._host_functions: dict[int, Event] = {}
        self._being_queued: dict[int, int] = {}  # by thread
        patterns = [(re.compile(rf"cu({each.names})(_v\d)?(_ptsz|_ptds)?"), each) for each in _MEANINGS]
        for number, name in names.items():
            if meaning := next((each for pattern, each in patterns if pattern.fullmatch(name)), None):
                self.layouts[number] = _layout_of(meaning, name.endswith(("_ptsz", "_ptds")))
                self._methods[number] = getattr(self, meaning.method)
        self._for_any_caller = (
            self._stream_created,
            self._stream_destroyed,
            self._event_destroyed,
            self._host_function_queued,
        )
        self._may_join_the_backlog = (self._launch, self._copy, self._blocking_copy, self._fill)
        self._handle_the_backlog_themselves = (self._finish, self._finish_gpu, self._memory_freed)

    def note(self, call: Call) -> None:
        if call.muted and self._methods[call.number] != self._memory_freed:
            self._watcher.after_operator(call.thread, functools.partial(self._note, call))
        elif _caller_of(call) not in _DESCRIBED_BY_HOOKS or self._methods[call.number] in self._for_any_caller:
            self._note(call)

    def _note(self, call: Call) -> None:
        if (method := self._methods[call.number]) in self._may_join_the_backlog:
            self._watcher.flush_backlog(unless_on=self._stream(call))
        elif method not in self._handle_the_backlog_themselves:
            self._watcher.flush_backlog()
        method(call)

    # Streams and events

    def _stream(self, call: Call) -> Stream:
        def facts(handle: int) -> StreamFacts | None:
            return self._new_streams.get(handle) or facts_from(call.gpu, call.stream_flags)

        return self._watcher.stream(call.stream, call.gpu, facts, call.thread)

    def _stream_created(self, call: Call) -> None:
        self._watcher.stream_destroyed(call.stream)
        self._new_streams[call.stream] = facts_from(call.gpu, call.stream_flags)

    def _stream_destroyed(self, call: Call) -> None:
        self._watcher.stream_destroyed(call.other)
        self._new_streams.pop(call.other, None)

    def _event_destroyed(self, call: Call) -> None:
        self._watcher.event_destroyed(call.event)

    def _record(self, call: Call) -> None:
        self._watcher.record(self._watcher.event(call.event), self._stream(call), bool(call.flags & _EXTERNAL))

    def _wait(self, call: Call) -> None:
        self._watcher.wait(self._stream(call), self._watcher.event(call.event))

    def _wait_for_a_value(self, call: Call) -> None:
        """Any queued work may write the value, so treat this as a wait for all work on the GPU."""
        self._not_understood(call)
        self._watcher.wait(self._stream(call), Event(call.gpu, self._ordering.queued_on_gpu(call.gpu)))

    def _stream_or_event(self, call: Call) -> Stream | Event:
        return self._watcher.event(call.event) if call.event else self._stream(call)

    def _finish(self, call: Call) -> None:
        self._watcher.finish(self._stream_or_event(call))

    def _finish_gpu(self, call: Call) -> None:
        self._watcher.finish(call.gpu)

    def _found_finished(self, call: Call) -> None:
        """Count a successful query as a host wait, unless torch made it for its allocator or for NCCL's watchdog."""
        caller, tracker = _caller_of(call), self._watcher.tracker
        if call.muted or caller == "torch's allocator" or (caller == "torch" and _frame_of(call) is None):
            finished = self._ordering.work_behind(self._stream_or_event(call))
            tracker.seen_by_allocator = joined(tracker.seen_by_allocator, finished)
        else:
            self._finish(call)

    def _host_function_queued(self, call: Call) -> None:
        """Each call is queued twice: first with an id for the host function, and then with the calling library."""
        if call.other:
            self._host_functions[call.other] = Event(call.gpu, self._ordering.ahead_of(self._stream(call)))
            self._being_queued[call.thread] = call.other
        elif (function := self._being_queued.pop(call.thread, 0)) and _caller_of(call) in _DESCRIBED_BY_HOOKS:
            self._host_functions.pop(function, None)

    def _host_function_reached(self, call: Call) -> None:
        if event := self._host_functions.pop(call.other, None):
            self._watcher.finish(event)

    # Work

    def _memory_freed(self, call: Call) -> None:
        """Flush the backlog without freed tensors: once torch frees memory, its address may be another allocation's."""
        if _caller_of(call) in ("torch", "torch's allocator"):
            self._watcher.flush_backlog(with_freed=False)

    def _launch(self, call: Call) -> None:
        self._watcher.report.watched[f"{_caller_of(call)} kernels"] += 1
        self._watcher.located_work(self._stream(call), self._arguments_of(call), _site_of(call))

    def _arguments_of(self, call: Call) -> list[tuple[Use, Buffer]]:
        """The driver does not report how many bytes a kernel accesses at an address, nor whether it writes them."""
        caller, uses = _caller_of(call), []
        if not 0 <= call.address_count < len(call.addresses):  # unknown, or more than the callback had room for
            self._watcher.report.not_seen[f"the arguments of some of {caller}'s kernels"] += 1
        kernel = f"kernel {call.kernel_name.decode(errors='replace')}".rstrip()
        for word in dict.fromkeys(call.addresses[: max(call.address_count, 0)]):
            address, may_be_unused = word & ~INSIDE_A_STRUCT, word >= INSIDE_A_STRUCT
            uses.append(_use(caller, kernel, address, 1, reads=True, may_write=True, may_be_unused=may_be_unused))
        return self._locate(call, uses)

    def _locate(self, call: Call, uses: list[Use]) -> list[tuple[Use, Buffer]]:
        """Like ``Tracker.locate``, but check no devices or bounds, and skip freed memory that may be unused."""
        located = []
        for use in uses:
            if use.view.is_empty or (buffer := self._watcher.buffers.find(use.view.address)) is None:
                continue
            if not buffer.ended:
                located.append((use, buffer))
            elif not use.may_be_unused:
                step = (f"used by {use.by} on {self._stream(call)}", _site_of(call))
                self._watcher.tracker.report_use_after_end(buffer, step)
        return located

    def _copy(self, call: Call) -> None:
        watcher, stream = self._watcher, self._stream(call)
        self._transfer(call, "copy", call.source, call.size)
        if not watcher.capture_on(stream) and not watcher.buffers.find(call.target):
            watcher.finish(stream)  # a copy to pageable memory blocks

    def _blocking_copy(self, call: Call) -> None:
        self._transfer(call, "copy", call.source, call.size)
        ends = [self._watcher.buffers.find(address) for address in (call.source, call.target)]
        if any(end is None or end.gpu is None for end in ends):  # between GPUs it does not block
            self._watcher.finish(self._stream(call))

    def _fill(self, call: Call) -> None:
        bits = re.findall(r"\d+", self._names[call.number])[0]
        self._transfer(call, "fill", 0, call.size * int(bits) // 8)

    def _transfer(self, call: Call, what: str, source: int, size: int) -> None:
        caller = _caller_of(call)
        uses = [_use(caller, what, source, size, reads=True), _use(caller, what, call.target, size, writes=True)]
        self._watcher.report.watched[f"{caller} copies and fills"] += 1
        self._watcher.located_work(self._stream(call), self._locate(call, uses), _site_of(call))

    def _not_understood(self, call: Call) -> None:
        name = self._names[call.number].partition("_")[0]
        self._watcher.report.not_seen[f"{_caller_of(call)}'s calls of {name}"] += 1

    # Graphs

    def _begin_capture(self, call: Call) -> None:
        graph, frame = self._watcher.begin_capture(self._stream(call), call.thread, _site_of(call)), _frame_of(call)
        graph.note_who_captures(frame)

    def _end_capture(self, call: Call) -> None:
        if graph := self._watcher.capture_on(self._stream(call)):
            self._watcher.end_capture(graph)
            if not call.result:
                self._watcher.graphs[call.graph] = graph

    def _graph_created(self, call: Call) -> None:
        self._watcher.graphs[call.graph] = self._watcher.new_graph()

    def _set_node(self, call: Call) -> None:
        if (graph := self._watcher.graphs.get(call.graph)) is not None:
            graph.built_nodes[call.node] = self._node_of(call)

    def _change_node(self, call: Call) -> None:
        graph = self._watcher.graphs.get(call.graph)
        if holder := graph and graph.holder_of(call.node):
            holder.built_nodes[call.node] = self._node_of(call)
        else:  # the node came from a capture, so its accesses are unknown; stop tracking the graph
            self._graph_destroyed(call)

    def _node_of(self, call: Call) -> Graph | list[tuple[Use, Buffer]]:
        kind = _CHILD_GRAPH if call.other else ctypes.c_int(call.flags).value
        if kind == _KERNEL:
            return self._arguments_of(call)
        if kind == _CHILD_GRAPH and (child := self._watcher.graphs.get(call.other or call.kernel)):
            return child.copy()
        if kind != _EMPTY:
            self._not_understood(call)
        return []

    def _graph_copied(self, call: Call) -> None:
        if (graph := self._watcher.graphs.get(call.graph)) is None:
            self._watcher.graphs.pop(call.other, None)  # CUDA reuses handles
        else:
            self._watcher.graphs[call.other] = graph.copy()

    def _graph_destroyed(self, call: Call) -> None:
        self._watcher.graphs.pop(call.graph, None)

    def _replay(self, call: Call) -> None:
        self._watcher.replay(self._watcher.graphs.get(call.graph), self._stream(call), _site_of(call))


def _caller_of(call: Call) -> str:
    return "torch" if call.muted else caller_in(bytes(call.stack))


def _use(caller: str, what: str, address: int, size: int, **how: bool) -> Use:
    ordered_by = caller if caller in _ORDER_THEIR_OWN_WORK else None
    return Use(
        View.of_bytes(address, size), f"{caller}'s {what}", anywhere=True, ordered_by=ordered_by, atomic=None, **how
    )


def _frame_of(call: Call) -> FrameType | None:
    """Return the calling thread's current frame. The main thread is still on the call's line; others are near it."""
    return sys._getframe() if call.thread == threading.get_ident() else sys._current_frames().get(call.thread)


def _site_of(call: Call) -> Site:
    return user_site(_frame_of(call) or sys._current_frames().get(threading.main_thread().ident or 0))
