"""Simulates Warp's native calls that capture and launch graphs. Each method is named after the call it replaces."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ovrtx_device.testing._ordering.accesses import Use, View
from ovrtx_device.testing._ordering.clocks import Event
from ovrtx_device.testing._ordering.warp_geometry import address_of
from ovrtx_device.testing._simulation.captures import Mode
from ovrtx_device.testing._simulation.driver import SimulatedDriver, new_handle
from ovrtx_device.testing._simulation.graphs import Graph, Work


class GraphCalls:
    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver, self._captures, self._graphs = driver, driver.captures, driver.graphs
        self._paused_modes: dict[int, Mode] = {}
        self._last_launches: dict[int, Event] = {}
        self._conditions: dict[int, list[bool]] = {}

    def cuda_stream_is_capturing(self, stream: int | None) -> bool:
        return bool(self.cuda_stream_get_capture_id(stream))

    def cuda_stream_get_capture_id(self, stream: int | None) -> int:
        capture = self._captures.of(self._driver.stream(stream))
        return capture.graph.handle if capture else 0

    def cuda_thread_exchange_capture_mode(self, mode: int) -> int:
        return self._captures.exchange_mode(mode)

    def cuda_graph_begin_capture(self, context: int, stream: int | None, external: int, mode: int) -> bool:
        if external:
            self._driver.tracker.findings.not_modelled("a capture that another library began")
        gpu = self._driver.bind(context)
        self._captures.begin(self._driver.stream(stream, gpu), self._driver.create_graph(gpu), Mode(mode))
        return True

    def cuda_graph_end_capture(self, context: int, stream: int, graph_out: Any) -> bool:
        capture = self._captures.end(self._driver.stream(stream, self._driver.bind(context)))
        if capture.is_invalidated:
            self._driver.destroy_graph(capture.graph.handle)
            return self._driver.refuse("The capture failed because of an earlier call that CUDA forbids during one.")
        graph_out._obj.value = capture.graph.handle
        return True

    def cuda_graph_pause_capture(self, context: int, stream: int, graph_out: Any) -> bool:
        if capture := self._captures.of(self._driver.stream(stream)):
            self._paused_modes[stream] = capture.mode
        return self.cuda_graph_end_capture(context, stream, graph_out)

    def cuda_graph_resume_capture(self, context: int, stream: int, graph: Any) -> bool:
        mode = self._paused_modes.pop(stream, Mode.THREAD_LOCAL)
        self._captures.begin(self._driver.stream(stream, self._driver.bind(context)), self._graphs[graph.value], mode)
        return True

    def cuda_graph_create_exec(self, context: int, stream: int | None, graph: Any, executable_out: Any) -> bool:
        """A graph has one executable at a time, so the executable uses the graph's handle."""
        self._last_launches[graph.value] = Event(self._driver.bind(context))
        executable_out._obj.value = graph.value
        return True

    def cuda_graph_launch(self, executable: Any, stream_handle: int | None) -> bool:
        graph, ordering = self._graphs[executable.value], self._driver.tracker.ordering
        stream = self._driver.stream(stream_handle, graph.gpu)
        self._captures.require_usable(stream)
        if capture := self._captures.of(stream):
            self._captures.forbid(capture, "a graph is launched", "Call the function that the graph was captured from.")
        if graph.missed and not graph.nodes:
            headline = "Empty graph: a replay does nothing, because the work did not go to the captured stream."
            fix = "Capture the stream that the work goes to, or make that one wait for the captured stream first."
            self._driver.tracker.findings.found(headline, *graph.missed, fix=fix)
        last_launch = self._last_launches[graph.handle]  # CUDA never overlaps two launches of one graph
        ordering.wait(stream, last_launch)
        graph.replay(stream)
        ordering.record(last_launch, stream)
        return True

    def cuda_graph_destroy(self, context: int, graph: Any) -> bool:
        self._last_launches.pop(graph.value, None)
        self._driver.destroy_graph(graph.value)
        return True

    def cuda_graph_exec_destroy(self, context: int, executable: Any) -> bool:
        return True

    def cuda_graph_insert_if_else(self, context: int, stream: int, *args: Any) -> bool:
        condition, true_out, false_out = args[2:]
        if_true, if_false = (out and self._new_body(context, out) for out in (true_out, false_out))
        pending: list[Graph | None] = []
        test = _test("wp.capture_if", condition, lambda value: pending.append(if_true if value else if_false))
        bodies = [body for body in (if_true, if_false) if body]
        self._add_bodies(stream, test, bodies, lambda: pending.pop() if pending else None)
        return True

    def cuda_graph_insert_while(self, context: int, stream: int, *args: Any) -> bool:
        condition, body_out, handle_out = args[2:]
        body, handle_out._obj.value = self._new_body(context, body_out), new_handle()
        results = self._conditions[handle_out._obj.value] = []
        test = _test("wp.capture_while", condition, results.append)
        self._add_bodies(stream, test, [body], lambda: body if results.pop() else None)
        return True

    def cuda_graph_set_condition(self, context: int, stream: int, *args: Any) -> bool:
        condition, handle = args[2:]
        test = _test("wp.capture_while", condition, self._conditions.pop(handle.value).append)
        self._driver.submit(self._driver.stream(stream), test)
        return True

    def cuda_graph_insert_child_graph(self, context: int, stream: int, graph: Any) -> bool:
        child = self._graphs[graph.value]
        if not child.allows_conditions or any(node.bodies for node in child.nodes):
            return self._driver.refuse(f"Child graph contains an unsupported operation ({_unsupported(child)})")
        pending: list[Graph] = []
        work = Work("a child graph", list, lambda: pending.append(child))
        self._add_bodies(stream, work, [child], lambda: pending.pop() if pending else None)
        return True

    def cuda_graph_check_conditional_body(self, graph: Any) -> bool:
        body = self._graphs[graph.value]
        self._driver.destroy_graph(body.handle)  # this drops only the handle, since the parent graph now owns the body
        reason = f"Conditional body graph contains an unsupported operation ({_unsupported(body)})"
        return body.allows_conditions or self._driver.refuse(reason)

    def _new_body(self, context: int, graph_out: Any) -> Graph:
        body = self._driver.create_graph(self._driver.bind(context))
        graph_out._obj.value = body.handle
        return body

    def _add_bodies(self, handle: int, test: Work, bodies: list[Graph], chosen: Callable[[], Graph | None]) -> None:
        stream = self._driver.stream(handle)
        if capture := self._captures.of(stream):
            capture.graph.add_bodies(capture.branches[stream], test, bodies, chosen)


def _unsupported(graph: Graph) -> str:
    return "memory allocation" if graph.allocations else "conditional node" if graph.allows_conditions else "event"


def _test(name: str, condition: Any, then: Callable[[bool], object]) -> Work:
    """The work that reads a conditional node's condition."""
    address = address_of(condition)
    uses = [Use(View.of_bytes(address, 4), name, reads=True)]
    value = ctypes.c_int32.from_address(address)
    return Work(name, lambda: uses, lambda: then(bool(value)), lambda: {"the condition": address})
