"""Waits for asynchronous ovrtx and ovstage operations, and raises each failure once."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from ovrtx_device._core.errors import run_all


class PendingOperation:
    """An ovrtx or ovstage operation that is waited for once, and whose failure is raised once.

    ovrtx lets a wait be repeated and raises again each time; ovstage refuses a second wait.
    """

    __slots__ = ("_error", "_interrupted", "_lock", "_operation", "_waited")

    def __init__(self, operation: Any, lock: threading.RLock | None = None) -> None:
        """``lock`` is held during the wait."""
        self._operation = operation  # kept after the wait too: an ovrtx operation owns its inputs
        self._waited = self._interrupted = False
        self._error: Exception | None = None
        self._lock = lock or threading.RLock()

    @property
    def has_run(self) -> bool:
        """Whether a wait for the operation has returned."""
        return self._waited

    def wait_without_raising(self) -> None:
        """Block until the operation has run, and keep any failure for ``wait``."""
        with self._lock:
            if self._waited:
                return
            again, self._interrupted = self._interrupted, True
            try:
                if again:
                    self._resume_wait()
                else:
                    self._operation.wait()
            except Exception as error:
                self._error = error.with_traceback(None)  # the traceback's frames would keep a dropped binding alive
            self._waited = True

    def wait(self) -> None:
        """Block until the operation has run, and raise its failure unless that has been raised already."""
        if not self._waited:
            self.wait_without_raising()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _resume_wait(self) -> None:
        """Resume a wait that Ctrl-C interrupted."""
        self._operation.wait()


def wait_for_all(operations: Iterable[PendingOperation]) -> None:
    """Wait for every operation even if some fail, then raise the first failure with the others as notes."""
    run_all([operation.wait for operation in operations])
