"""Records the memory that a CUDA graph's work accesses during capture, and checks it again at each replay."""

from __future__ import annotations

import copy
import dataclasses
import traceback
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ovrtx_device.testing._ordering.accesses import Buffer, Use
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.history import History
from ovrtx_device.testing._ordering.reports import Findings
from ovrtx_device.testing._ordering.sites import Site
from ovrtx_device.testing._ordering.tracker import RepeatedUses, Tracker

_Work = dict[object, tuple[Use, Buffer]]


class _EventNode(NamedTuple):
    """An event record or wait that orders the graph against work outside it."""

    event: Event
    records: bool


class Graph:
    """A CUDA graph. Races between its branches are found during capture, and a replay counts as work on one stream."""

    def __init__(self, gpus: int, findings: Findings) -> None:
        self.moving_copy: list[Use] = []
        """The source or destination of a copy node that is pointed at another buffer before each replay."""
        self.built_nodes: dict[int, Graph | list[tuple[Use, Buffer]]] = {}
        """The child graphs and kernels that were added one by one, by handle. They count as running in that order."""
        self._checks_lifetimes = True
        self._inside = Tracker(gpus, findings)
        self._branches: dict[Stream, Stream] = {}
        self._buffers_inside: dict[Buffer, Buffer] = {}
        self._events_inside: dict[Event, Event] = {}
        self._nodes: list[_Work | _EventNode] = []
        self._replayed: list[RepeatedUses | _EventNode] = []
        self._last_replay = Event(0)

    def note_who_captures(self, frame: FrameType | None) -> None:
        """Skip lifetime checks if ``torch.compile`` is capturing: it frees a graph's tensors but keeps their memory."""
        modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)) if frame else ()
        self._checks_lifetimes = "torch._inductor.cudagraph_trees" not in modules

    def copy(self) -> Graph:
        other = copy.copy(self)
        other.built_nodes, other._last_replay = dict(self.built_nodes), Event(0)
        return other

    def holder_of(self, node: int) -> Graph | None:
        """Return the graph that contains ``node``, which is this graph or one of its descendants."""
        children = (child.holder_of(node) for child in self.built_nodes.values() if isinstance(child, Graph))
        return self if node in self.built_nodes else next(filter(None, children), None)

    def add_work(self, stream: Stream, located: Sequence[tuple[Use, Buffer]], site: Site) -> None:
        if not self._nodes or isinstance(self._nodes[-1], _EventNode):
            self._nodes.append({})
        work, inside = self._nodes[-1], []
        assert isinstance(work, dict)
        for use, buffer in located:
            work[buffer, use.view, use.reads, use.writes, use.may_write, use.atomic] = use.in_replay(site), buffer
            if buffer not in self._buffers_inside:
                buffer.is_in_a_graph = True
                self._buffers_inside[buffer] = dataclasses.replace(buffer, history=History())
            inside.append((use, self._buffers_inside[buffer]))
        self._inside.record(self._branch(stream), inside, site=site)

    def add_child(self, child: Graph) -> None:
        self._nodes += [node if isinstance(node, _EventNode) else dict(node) for node in child._nodes]

    def record(self, event: Event, stream: Stream, external: bool) -> None:
        self._inside.ordering.record(self._events_inside.setdefault(event, Event(stream.gpu)), self._branch(stream))
        if external:
            self._nodes.append(_EventNode(event, records=True))

    def wait(self, stream: Stream, event: Event) -> None:
        if event in self._events_inside:
            self._inside.ordering.wait(self._branch(stream), self._events_inside[event])
        else:
            self._nodes.append(_EventNode(event, records=False))

    def end_capture(self) -> None:
        self._buffers_inside.clear()
        self._events_inside.clear()
        self._replayed = [RepeatedUses([*node.values()]) if isinstance(node, dict) else node for node in self._nodes]

    def replay(self, tracker: Tracker, stream: Stream, site: Site, graph_owned: weakref.WeakSet[Buffer]) -> None:
        """``graph_owned`` holds the buffers allocated during a capture, which outlive the arrays that refer to them."""
        ordering = tracker.ordering
        ordering.wait(stream, self._last_replay)  # CUDA never runs one graph twice at once
        for node in self._replayed:
            if isinstance(node, RepeatedUses):
                for use, buffer in node.located:
                    if buffer.ended and self._checks_lifetimes and not (use.may_be_unused or buffer in graph_owned):
                        tracker.report_use_after_end(buffer, (f"used by {use.by} on {stream}", site))
                tracker.repeat(stream, [node], site)
            elif node.records:
                ordering.record(node.event, stream)
            else:
                ordering.wait(stream, node.event)
        for built in self.built_nodes.values():
            if isinstance(built, Graph):
                built.replay(tracker, stream, site, graph_owned)
            else:
                tracker.record(stream, [(use, buffer) for use, buffer in built if not buffer.ended], site=site)
        if self.moving_copy:
            tracker.record(stream, tracker.locate(stream, self.moving_copy, site), site=site)
        ordering.record(self._last_replay, stream)

    def _branch(self, stream: Stream) -> Stream:
        if stream not in self._branches:
            self._branches[stream] = Stream(stream.gpu, f"a graph's branch on {stream.name}", blocking=False)
        return self._branches[stream]
