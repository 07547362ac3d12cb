"""Whether a check hears the CUDA driver, and how the driver's calls take their turn among the hooks' own reports."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from ovrtx_device.testing._checker.driver_queue import WHOLLY, Call, DriverQueue
from ovrtx_device.testing._checker.report import Report


class DriverFeed:
    """Its queue is read under the watcher's lock. Muting needs no lock, and does nothing without CUPTI."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.queue: DriverQueue | None = None
        """The driver's calls, while they can be heard."""
        self.mute: Callable[[int], int] = lambda bits: 0
        self.unmute: Callable[[int], object] = lambda before: None
        """A hook mutes its thread for a call that it describes itself, and gives ``unmute`` what ``mute`` returned."""
        self.reading_thread: int | None = None
        """The thread that is noting the queued calls right now, if any."""
        self._note_call: Callable[[Call], None] = lambda call: None
        self._fallbacks: list[Callable[[], object]] = []

    def connect(self, queue: DriverQueue, note_call: Callable[[Call], None]) -> None:
        self._note_call, self.queue, self.mute, self.unmute = note_call, queue, queue.mute, queue.unmute

    def disconnect(self) -> None:
        self.queue = None

    def add_fallback(self, install: Callable[[], object]) -> None:
        """Call ``install`` now if the driver cannot be heard, and otherwise in ``fall_back``."""
        if self.queue is None:
            install()
        else:
            self._fallbacks.append(install)

    def fall_back(self, why: str) -> None:
        """Go on with the hooks alone, and have the summary say why."""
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
