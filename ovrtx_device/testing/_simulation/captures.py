"""Tracks which streams are capturing a graph, and reports the calls that CUDA forbids during a capture."""

from __future__ import annotations

import enum
import threading
import weakref
from dataclasses import dataclass, field
from typing import NoReturn

from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.tracker import Tracker
from ovrtx_device.testing._simulation.graphs import Graph

_MOVE_IT = "Do that before the capture begins or after it ends. A capture records work, and runs none of it."


class Mode(enum.IntEnum):
    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


@dataclass(eq=False)
class Capture:
    graph: Graph
    mode: Mode
    site: Site
    thread: int = field(default_factory=threading.get_ident)
    branches: dict[Stream, int] = field(default_factory=dict)
    is_invalidated: bool = False


class _ThreadMode(threading.local):
    mode = Mode.GLOBAL


class Captures:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._by_stream: dict[Stream, Capture] = {}
        self._recorded: weakref.WeakKeyDictionary[Event, tuple[weakref.ref[Capture], Event]]
        # For each event last recorded in a capture: that capture, and an event that marks the record in its graph.
        self._recorded = weakref.WeakKeyDictionary()
        self._recorded_outside: weakref.WeakSet[Event] = weakref.WeakSet()
        self._thread = _ThreadMode()

    def of(self, stream: Stream | None) -> Capture | None:
        return None if stream is None else self._by_stream.get(stream)

    def begin(self, stream: Stream, graph: Graph, mode: Mode) -> None:
        """Begin capturing ``stream``, and append the captured work to ``graph``."""
        capture = Capture(graph, mode, user_site(), branches={stream: 0})
        if self._is_default(stream):
            fix = "Capture on another stream, for example inside `with wp.ScopedStream(wp.Stream(device)):`."
            self.forbid(capture, "the default stream cannot be captured", fix)
        self._by_stream[stream] = capture

    def end(self, stream: Stream) -> Capture:
        """End the capture of ``stream``. As Warp does, join any forked streams that the program did not join."""
        capture = self._by_stream[stream]
        for member, branch in capture.branches.items():
            del self._by_stream[member]
            if branch:
                capture.graph.add_record(branch, joined := Event(member.gpu))
                capture.graph.add_wait(0, joined)
        capture.branches = {}
        return capture

    def exchange_mode(self, mode: int) -> int:
        previous, self._thread.mode = self._thread.mode, Mode(mode)
        return previous

    def record(self, event: Event, stream: Stream, external: bool) -> bool:
        """Capture an event record if ``stream`` is capturing. Returns ``False`` if the caller must record it now."""
        self.require_usable(stream)
        self._recorded.pop(event, None)
        if (capture := self.of(stream)) is None:
            self._recorded_outside.add(event)
            return False
        if external:
            capture.graph.allows_conditions = False
            capture.graph.add_record(capture.branches[stream], event)
        else:
            capture.graph.add_record(capture.branches[stream], place := Event(event.gpu))
            self._recorded[event] = (weakref.ref(capture), place)
        return True

    def wait(self, stream: Stream, event: Event, external: bool) -> bool:
        """Capture a wait for ``event``.

        Returns ``False`` if no capture is involved, and the caller must wait now. A stream that waits for a captured
        event joins that capture.
        """
        self.require_usable(stream)
        capture = self.of(stream)
        if capture is not None and external:
            capture.graph.allows_conditions = False
            capture.graph.add_wait(capture.branches[stream], event)
            return True
        if event not in self._recorded:
            if capture is not None and event in self._recorded_outside:
                fix = "Wait before the capture begins, or pass external=True to wait at each replay."
                self.forbid(capture, f"{stream} waits for an event or a stream from outside the capture", fix)
            return capture is not None
        source, place = self._source_of(event), self._recorded[event][1]
        if capture is None:
            if self._is_default(stream):
                self.forbid(source, f"{stream} waits for captured work, as it does for array.numpy()")
            capture = self._by_stream[stream] = source
            capture.branches[stream] = capture.graph.add_branch(stream.gpu)
        elif capture is not source:
            source.is_invalidated = True
            self.forbid(capture, f"{stream} waits for the work of another capture", "Capture the two as one graph.")
        capture.graph.add_wait(capture.branches[stream], place)
        return True

    def require_usable(self, stream: Stream) -> None:
        """Forbid the default stream while a blocking stream of its GPU is capturing, since it would wait for that."""
        if self._by_stream and self._is_default(stream):
            for other, capture in self._by_stream.items():
                if other.blocking and other.gpu == stream.gpu:
                    self.forbid(capture, f"{stream} is used, as it is by array.numpy() and by torch")

    def require_waitable(self, what: Stream | Event | int) -> None:
        """Check a call that synchronizes the host with a stream, an event or a GPU, or that queries one."""
        if isinstance(what, Event) and what in self._recorded:
            self.forbid(self._source_of(what), "the host waits for a captured event, or queries it")
        for stream, capture in self._by_stream.items():
            if what in (stream, stream.gpu):
                self.forbid(capture, f"the host waits for {stream}, or queries it")
        if isinstance(what, Stream):
            self.require_usable(what)
        self.require_relaxed("the host waits for other work, or queries it")

    def require_relaxed(self, action: str, *, warp_raises: bool = False) -> None:
        """Check a call that CUDA treats as unsafe during any non-relaxed capture, whichever stream it uses."""
        if self._thread.mode is not Mode.RELAXED:
            for capture in self._by_stream.values():
                is_own = capture.thread == threading.get_ident()
                if (is_own and capture.mode is not Mode.RELAXED) or capture.mode is self._thread.mode is Mode.GLOBAL:
                    self.forbid(capture, action, warp_raises=warp_raises)

    def note_uncaptured(self, stream: Stream | None) -> None:
        """Note work that runs now, on a stream or the CPU, but may have been meant for this thread's capture."""
        own = {other: capture for other, capture in self._by_stream.items() if capture.thread == threading.get_ident()}
        for other, capture in own.items():
            if stream is not None and all(each.gpu != stream.gpu for each in own):
                self._tracker.report_uncaptured(stream, other, capture.site)
                return
            steps = ("the capture began", capture.site), (f"run at once on {stream or 'the cpu'}", user_site())
            capture.graph.missed = capture.graph.missed or steps

    def forbid(self, capture: Capture, action: str, fix: str = _MOVE_IT, *, warp_raises: bool = False) -> NoReturn:
        """Invalidate ``capture``, and report the forbidden call.

        Pass ``warp_raises=True`` if Warp itself raises immediately for this call, so that the program can handle the
        error.
        """
        capture.is_invalidated = True
        steps = ("the capture began", capture.site), ("the call", user_site())
        findings = self._tracker.findings
        report = findings.refuse if warp_raises else findings.fail
        report(f"Forbidden during a graph capture: {action}.", *steps, fix=fix)

    def _source_of(self, event: Event) -> Capture:
        capture = self._recorded[event][0]()
        if capture is None or not capture.branches:
            self._tracker.findings.fail(
                "Used after its capture: an event that was last recorded during a graph capture.",
                ("used", user_site()),
                fix="Record it with external=True, so that each replay records it, or again after the replay.",
            )
        return capture

    def _is_default(self, stream: Stream) -> bool:
        return stream is self._tracker.ordering.default_streams[stream.gpu]
