"""Write one report at the first allocation failure, and add a note with its location to every such exception."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import sys
import threading
import traceback
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import warp as wp

from ovrtx_device.oom._evidence import gather
from ovrtx_device.oom._failure import Failure, find_failure, linked_exceptions, message_of
from ovrtx_device.oom._text import as_text, printable
from ovrtx_device.oom._verdict import verdict_for

_VERSION = 1
_WRITE_SECONDS = 1.0
# Record only these variables, not the whole environment or the command line, because users share reports publicly.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUPY_GPU_MEMORY_LIMIT",
    "RANK",
    "LOCAL_RANK",
    "PYTEST_XDIST_WORKER",
)


@dataclass(frozen=True)
class Report:
    summary: str
    text: str
    location: str  # the text file's path, or why there is none
    written: bool

    @property
    def note(self) -> str:
        return f"{self.summary}\nOut-of-memory report: {self.location}" + ("" if self.written else f"\n{self.text}")

    def is_about(self, error: BaseException) -> bool:
        return any(self.note in getattr(link, "__notes__", ()) for link in linked_exceptions(error))


class Recorder:
    """Makes at most one report. There is one recorder for the process, and one for each pytest run."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._tried = False
        self.report: Report | None = None

    def adopt(self, report: Report) -> None:
        """Use another recorder's report as this one's, unless this recorder has already handled a failure."""
        with self._lock:
            if not self._tried:
                self._tried, self.report = True, report

    def record(self, error: BaseException, directory: Path, label: object) -> None:
        """If ``error`` is an allocation failure, report it or add a note about the earlier report. Never raises."""
        with contextlib.suppress(Exception):
            failure = find_failure(error)
            if failure is not None:
                with self._lock:
                    note = self._note_for(error, failure, directory, label)
                    if note and note not in getattr(error, "__notes__", ()):
                        error.add_note(note)

    def _note_for(self, error: BaseException, failure: Failure, directory: Path, label: object) -> str | None:
        if not self._tried:
            self._tried = True
            try:
                self.report = _make_report(error, failure, directory, label)
            except Exception as later:
                return f"No out-of-memory report could be made: {type(later).__name__}: {message_of(later)}"
            return self.report.note
        if self.report is None or self.report.is_about(error):
            return None
        return f"This process ran out of memory earlier. Report on that first error: {self.report.location}"


def _make_report(error: BaseException, failure: Failure, directory: Path, label: object) -> Report:
    now = datetime.now(UTC)
    evidence = gather(failure)
    verdict = verdict_for(evidence)
    found = asdict(evidence)
    data: dict[str, Any] = {
        "version": _VERSION,
        "verdict": asdict(verdict),
        "process": {
            "label": os.environ.get("PYTEST_CURRENT_TEST") if label is None else str(label),
            "time": now.isoformat(timespec="seconds"),
            "pid": found.pop("pid"),
            "thread": threading.current_thread().name,
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "python": sys.version.split()[0],
            "warp": wp.__version__,
            "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        },
        **found,
        "traceback": "".join(traceback.format_exception(error, limit=-8)),
    }
    text = as_text(data)
    # Ranks in containers can share a folder, a process id and a random seed, so the suffix comes from os.urandom.
    path = directory / f"oom-{now:%Y%m%dT%H%M%SZ}-{evidence.pid}-{os.urandom(4).hex()}.txt"
    problem = _write({path: text, path.with_suffix(".json"): json.dumps(data, indent=2) + "\n"})
    location = str(path) if problem is None else f"not written to {directory} ({problem})"
    return Report(verdict.summary, text, printable(location), written=problem is None)


def _write(files: dict[Path, str]) -> str | None:
    """Write the files, and return ``None`` on success or a description of the error.

    The writes run on a thread with a timeout, because a network folder may hang.
    """
    outcomes: list[str | None] = [f"no answer in {_WRITE_SECONDS:g} s"]

    def write() -> None:
        try:
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content, encoding="utf-8")
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {error}")
        else:
            outcomes.append(None)

    thread = threading.Thread(target=write, name="ovrtx_device.oom write", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # there is no memory for another thread's stack
        write()
    else:
        thread.join(_WRITE_SECONDS)
    return outcomes[-1]


PROCESS = Recorder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS.reset)
