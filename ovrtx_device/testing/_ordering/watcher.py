"""The interface that the ovrtx and ovstage models need, which the simulation and the checker both implement."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from ovrtx_device.testing._ordering.clocks import Clock, Event, Stream
from ovrtx_device.testing._ordering.tracker import Tracker


class Watcher(Protocol):
    @property
    def tracker(self) -> Tracker: ...

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        """Return the stream for a caller's handle. 0 and 1 mean the default stream of ``gpu``."""

    def event(self, handle: int) -> Event:
        """Return the event for a handle. On a real GPU an unknown event, such as ovrtx's own, counts as unrecorded."""

    def host_wait(self, clock: Clock) -> None: ...

    def adopt(self, address: int, size: int, gpu: int | None) -> None:
        """Register memory that a library lends to the caller. Earlier accesses at that address are forgotten."""

    def guarded(self) -> AbstractContextManager[object]:
        """Return a context for bookkeeping. On a real GPU an exception in it stops the check, but not the program."""


watchers: list[Watcher] = []
"""The watcher of the ``checked_gpus`` block that is running, if any. The block adds and removes it."""


def running_watcher() -> Watcher | None:
    return watchers[-1] if watchers else None
