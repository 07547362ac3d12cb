"""Finds the source lines of the user's program that a report should name."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = (
    *("warp.", "torch.", "numpy.", "ovrtx.", "ovstage.", "ovrtx_device.", "contextlib.", "weakref."),
    *("cuda.", "cupy.", "cupyx.", "jax.", "jaxlib.", "numba.", "triton."),
)
_PROGRAMS = ("warp.examples.", "warp.tests.", "ovrtx_device.demo.")
"""The parts of those libraries that use them as a user would."""
_RUNNERS = ("_pytest.", "unittest.", "runpy.", "multiprocessing.", "threading.", "concurrent.futures.")
"""Modules that start a test, a module, a process or a thread. A report's call stack omits them and their callers."""
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen ")
_PYTHONS_OWN = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))


class Site(NamedTuple):
    """A line that calls Warp, or another library that works on the GPU."""

    file: str
    line: int
    caller: Site | None = None
    """If the line is in an installed package, the line of the program's own code that called into it."""

    @property
    def own(self) -> Site:
        return self.caller or self

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def as_json(self) -> dict[str, Any]:
        return {"file": self.file, "line": self.line, "source": self.source}

    def __str__(self) -> str:
        return text_of_line(self.as_json())


def text_of_line(line: dict[str, Any]) -> str:
    return f"{line['file']}:{line['line']}" + (f": {line['source']}" if line["source"] else "")


_SITES_KEPT = 10_000
_sites: dict[object, tuple[Site, object]] = {}
"""A cache by code object and instruction, since finding a line number is slow in a long function.

Each entry holds its code object, so that the id in its key cannot be reused.
"""


_passed_over: set[str] = set()  # installed files to skip; a training run has dozens on its stack
_LIBRARY, _RUNNER, _USER = range(3)


@functools.cache
def _role_of(module: str | None) -> int:
    """Classify a module. Code with no module is generated library code, such as ``torch.compile``'s launchers."""
    name = f"{module}."
    if module is None or (name.startswith(_LIBRARIES) and not name.startswith(_PROGRAMS)):
        return _LIBRARY
    return _RUNNER if name.startswith(_RUNNERS) and module != "unittest.mock" else _USER


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, and so is not the program's own."""
    return file.startswith(_PYTHONS_OWN) or _INSTALLED.search(file) is not None


def user_site(start: FrameType | None = None) -> Site:
    """The innermost line on the stack that belongs neither to this library nor to those that it works with."""
    frame = _innermost(start or sys._getframe(1))
    if is_installed(frame.f_code.co_filename):
        outer = frame.f_back
        while outer is not None:
            if (file := outer.f_code.co_filename) not in _passed_over:
                if (role := _role_of(outer.f_globals.get("__name__"))) == _RUNNER:
                    break
                if is_installed(file):
                    _passed_over.add(file)
                elif role == _USER:
                    return _site_of(frame, _site_of(outer, None))
            outer = outer.f_back
    return _site_of(frame, None)


def call_stack() -> tuple[Site, ...]:
    """The calls from the program's outermost line to ``user_site``, each once, without those of its runner."""
    frame: FrameType | None = _innermost(sys._getframe(1))
    sites = []
    while frame is not None:
        sites.append(_site_of(frame, None))
        frame = _caller_of(frame)
    own = [index for index, site in enumerate(sites) if not is_installed(site.file)]
    return tuple(dict.fromkeys(reversed(sites[: own[-1] + 1] if own else sites)))


def _innermost(start: FrameType) -> FrameType:
    """Return the innermost user frame. A thread with none, such as torch's backward pass, uses the main thread's."""
    return _user_frame(start) or _user_frame(sys._current_frames().get(threading.main_thread().ident or 0)) or start


def _user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and _role_of(frame.f_globals.get("__name__")) == _LIBRARY:
        frame = frame.f_back
    return frame


def _caller_of(frame: FrameType) -> FrameType | None:
    caller = _user_frame(frame.f_back)
    return None if caller is None or _role_of(caller.f_globals.get("__name__")) == _RUNNER else caller


def _site_of(frame: FrameType, caller: Site | None) -> Site:
    code = frame.f_code
    if (known := _sites.get(key := (id(code), frame.f_lasti, caller))) is None:
        if len(_sites) >= _SITES_KEPT:
            _sites.clear()
        known = _sites[key] = (Site(code.co_filename, frame.f_lineno, caller), code)
    return known[0]
