"""What the description of ovrtx's and ovstage's calls needs from whoever watches the program."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from ovrtx_device.testing._ordering.clocks import Clock, Event, Stream
from ovrtx_device.testing._ordering.tracker import Tracker


class Watcher(Protocol):
    @property
    def tracker(self) -> Tracker: ...

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        """The stream behind a caller's handle. 0 and 1 mean the default stream of ``gpu``."""

    def event(self, handle: int) -> Event:
        """The event behind a handle. On a real GPU one that is new, such as ovrtx's own, has recorded nothing."""

    def host_wait(self, clock: Clock) -> None: ...

    def adopt(self, address: int, size: int, gpu: int | None) -> None:
        """Note memory that a library lends out. It has no history, whatever lay at that address before."""

    def guarded(self) -> AbstractContextManager[object]:
        """A block of bookkeeping. On a real GPU an exception in it stops the checking, and not the program."""


watchers: list[Watcher] = []
"""The watcher of the ``checked_gpus`` block that is running, if any. The block adds and removes it."""


def running_watcher() -> Watcher | None:
    return watchers[-1] if watchers else None
