"""The lock that protects the checker's bookkeeping."""

from __future__ import annotations

import copy
import gc
import threading
from collections.abc import Callable
from types import TracebackType

from ovrtx_device.testing._checker.report import Report


class Guard:
    """Lets one thread at a time do bookkeeping. An exception inside it stops the check, and does not reach the program.

    The garbage collector is disabled meanwhile, because a finalizer that frees an array would re-enter the bookkeeping.
    """

    def __init__(self, report: Report, begin: Callable[[], object]) -> None:
        """``begin`` is called on entry, unless the thread already holds the lock."""
        self._report, self._begin, self._lock = report, begin, threading.RLock()
        self._collecting: list[bool] = []

    def beginning_with(self, begin: Callable[[], object]) -> Guard:
        """Return a guard that shares this lock, but calls a different ``begin``."""
        other = copy.copy(self)
        other._begin = begin
        return other

    def __enter__(self) -> None:
        self._lock.acquire()
        self._collecting.append(gc.isenabled())
        gc.disable()
        if len(self._collecting) == 1:
            try:
                self._begin()
            except Exception as error:
                self._report.give_up(error)
            except BaseException:
                self.__exit__(None, None, None)
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        try:
            if isinstance(error, Exception):
                self._report.give_up(error)
        finally:
            if self._collecting.pop():
                gc.enable()
            self._lock.release()
        return isinstance(error, Exception)
