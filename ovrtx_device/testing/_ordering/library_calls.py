"""Whether a thread is inside a call of ovrtx or its double.

The Warp and torch work in there is the library's own, so neither its accesses nor its waits count. The call counts only
for what ``ovrtx_calls`` says that it promises.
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
    """The collector is paused meanwhile, because what the program's own finalizers wait for must count."""
    outer = _thread.ignored_by
    with collector_paused(), tracker.muted():
        try:
            _thread.ignored_by = (*outer, tracker)
            yield
        finally:
            _thread.ignored_by = outer
