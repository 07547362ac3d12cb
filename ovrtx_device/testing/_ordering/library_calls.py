"""Tracks whether a thread is inside a call of ovrtx or its double.

Warp and torch work inside such a call is the library's own, so its accesses and waits are ignored. The call has only
the effects that ``ovrtx_calls`` models.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from ovrtx_device._core.lifetimes import collector_paused
from ovrtx_device.testing._ordering.tracker import Tracker


class _Thread(threading.local):
    ignored_by: tuple[Tracker, ...] = ()


_thread = _Thread()


def in_library_call(tracker: Tracker) -> bool:
    return tracker in _thread.ignored_by


@contextlib.contextmanager
def library_call(tracker: Tracker) -> Iterator[None]:
    """Ignore this thread's work in the block. Pause the garbage collector, so that no finalizer's wait is ignored."""
    outer = _thread.ignored_by
    with collector_paused(), tracker.muted():
        try:
            _thread.ignored_by = (*outer, tracker)
            yield
        finally:
            _thread.ignored_by = outer
