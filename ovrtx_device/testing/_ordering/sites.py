"""The lines of a program that a report names."""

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

_LIBRARIES = ("warp.", "torch.", "numpy.", "ovrtx.", "ovstage.", "ovrtx_device.", "contextlib.", "weakref.")
_PROGRAMS = ("warp.examples.", "warp.tests.", "ovrtx_device.demo.")
"""The parts of those libraries that use them as a user would."""
_RUNNERS = ("_pytest.", "unittest.", "runpy.", "multiprocessing.", "threading.", "concurrent.futures.")
"""These start a test, a module, a process or a thread. A report's call stack ends below them."""
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen ")
_PYTHONS_OWN = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))


class Site(NamedTuple):
    """A line that calls Warp, torch, ovstage or ovrtx."""

    file: str
    line: int
    caller: Site | None = None
    """If the line is in an installed package, the line of the program's own that led there."""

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
"""By code object and instruction, since finding a line is slow in a long function. The code is kept with its id."""


@functools.cache
def _is_user_code(module: str) -> bool:
    name = f"{module}."
    return name.startswith(_PROGRAMS) or not name.startswith(_LIBRARIES)


@functools.cache
def _is_runner(module: str) -> bool:
    return f"{module}.".startswith(_RUNNERS) and module != "unittest.mock"


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, and so is not the program's own."""
    return file.startswith(_PYTHONS_OWN) or _INSTALLED.search(file) is not None


def user_site(start: FrameType | None = None) -> Site:
    """The innermost line on the stack that belongs neither to this library nor to those that it works with."""
    frame = outer = _innermost(start or sys._getframe(1))
    while is_installed(outer.f_code.co_filename):
        if (following := _caller_of(outer)) is None:
            return _site_of(frame, None)
        outer = following
    return _site_of(frame, None if outer is frame else _site_of(outer, None))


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
    """A library's own thread, such as the one that runs torch's backward pass, works for the main thread."""
    return _user_frame(start) or _user_frame(sys._current_frames().get(threading.main_thread().ident or 0)) or start


def _user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not _is_user_code(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def _caller_of(frame: FrameType) -> FrameType | None:
    caller = _user_frame(frame.f_back)
    return None if caller is None or _is_runner(caller.f_globals.get("__name__", "")) else caller


def _site_of(frame: FrameType, caller: Site | None) -> Site:
    code = frame.f_code
    if (known := _sites.get(key := (id(code), frame.f_lasti, caller))) is None:
        if len(_sites) >= _SITES_KEPT:
            _sites.clear()
        known = _sites[key] = (Site(code.co_filename, frame.f_lineno, caller), code)
    return known[0]
