"""Feeds queued CUDA driver calls to the watcher in order with the hooks' reports, or falls back to hooks alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from ovrtx_device.testing._checker.driver_queue import WHOLLY, Call, DriverQueue
from ovrtx_device.testing._checker.report import Report


class DriverFeed:
    """A check's link to the driver queue, which is read under the watcher's lock.

    Muting needs no lock, and does nothing without CUPTI.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self.queue: DriverQueue | None = None
        """The queue of driver calls, or ``None`` while the driver is not being watched."""
        self.mute: Callable[[int], int] = lambda bits: 0
        self.unmute: Callable[[int], object] = lambda before: None
        """A hook mutes its thread during a call that it records itself, then passes ``mute``'s result to ``unmute``."""
        self.reading_thread: int | None = None
        """The thread that is processing the queued calls right now, if any."""
        self._note_call: Callable[[Call], None] = lambda call: None
        self._fallbacks: list[Callable[[], object]] = []

    def connect(self, queue: DriverQueue, note_call: Callable[[Call], None]) -> None:
        self._note_call, self.queue, self.mute, self.unmute = note_call, queue, queue.mute, queue.unmute

    def disconnect(self) -> None:
        self.queue = None

    def add_fallback(self, install: Callable[[], object]) -> None:
        """Call ``install`` now if the driver is not being watched, and otherwise in ``fall_back``."""
        if self.queue is None:
            install()
        else:
            self._fallbacks.append(install)

    def fall_back(self, why: str) -> None:
        """Continue with the hooks alone, and put the reason in the summary."""
        self._report.note_without_driver(why)
        while self._fallbacks:
            self._fallbacks.pop()()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        before = self.mute(WHOLLY)
        try:
            yield
        finally:
            self.unmute(before)

    def note_queued_calls(self) -> None:
        if self.queue is None or not self.queue.shared.latest:
            return
        self.reading_thread = threading.get_ident()
        try:
            for call in self.queue.take():
                if self._report.is_watching:
                    self._note_call(call)
            if self.queue.shared.lost:
                raise OverflowError("the driver's calls came faster than they could be read")
        finally:
            self.reading_thread = None
