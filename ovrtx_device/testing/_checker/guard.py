"""The lock round the checker's bookkeeping."""

from __future__ import annotations

import copy
import gc
import threading
from collections.abc import Callable
from types import TracebackType

from ovrtx_device.testing._checker.report import Report


class Guard:
    """Lets one thread at a time do bookkeeping, and keeps an exception in it away from the program.

    The garbage collector is held off meanwhile, because a finalizer that frees an array would report in the middle.
    """

    def __init__(self, report: Report, begin: Callable[[], object]) -> None:
        """``begin`` runs first, unless the thread is in the middle of bookkeeping already."""
        self._report, self._begin, self._lock = report, begin, threading.RLock()
        self._collecting: list[bool] = []

    def beginning_with(self, begin: Callable[[], object]) -> Guard:
        """Another way into the same lock."""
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
