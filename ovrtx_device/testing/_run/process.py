"""Runs the checker or the simulation in one process of a checked program, and writes that process's record."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from ovrtx_device.testing._checker.api import simulating, watching
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._run.startup import SETTINGS, write_record

watches: list[ProcessWatch] = []
"""This process's ``ProcessWatch``, if it has one."""


class ProcessWatch:
    """Checks this process.

    It writes its record at the start, after each new finding and at the end, so that a killed process also leaves one.
    """

    def __init__(self, folder: str) -> None:
        settings = json.loads(Path(folder, SETTINGS).read_text("utf-8"))
        self.report = report = Report(settings["accept"], simulated=settings["simulate"])
        self._folder, self._stack, self._exit = folder, contextlib.ExitStack(), os._exit
        self._begin_record()
        report.on_change = self.save
        self._stack.enter_context(
            watching(report, serves_a_run=True) if report.simulated is None else simulating(report, report.simulated)
        )
        self._stack.callback(setattr, os, "_exit", self._exit)
        os._exit = self._finish_and_exit

    def save(self, *, is_final: bool = False) -> None:
        with self._lock:
            write_record(self._folder, self._name, self.report.as_record() | {"pid": None if is_final else os.getpid()})

    def close(self) -> None:
        if self in watches:
            watches.remove(self)
            try:
                self._stack.close()
            except Exception as error:
                self.report.fault = self.report.fault or f"The end of a check failed: {type(error).__name__}: {error}."
            self.save(is_final=True)

    def forked(self) -> None:
        self.report.forget()
        self._begin_record()

    def _begin_record(self) -> None:
        self._name, self._lock = f"{time.time_ns()}-{os.getpid()}", threading.RLock()
        self.save()

    def _finish_and_exit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Replaces ``os._exit``, which skips ``atexit`` and is how processes forked by ``multiprocessing`` exit."""
        try:
            self.report.last_checks()
            self.save(is_final=True)
        finally:
            self._exit(*args, **kwargs)


def watch_process(folder: str) -> ProcessWatch:
    watches.append(ProcessWatch(folder))
    return watches[-1]


def _after_fork() -> None:
    for watch in watches:
        watch.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
