"""What is found in a program, and the lines of user code to blame."""

from __future__ import annotations

import functools
import linecache
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple, NoReturn

_LIBRARIES = ("warp.", "torch.", "numpy.", "ovrtx.", "ovstage.", "ovrtx_device.", "contextlib.", "weakref.")
_PROGRAMS = ("warp.examples.", "warp.tests.", "ovrtx_device.demo.")
"""The parts of those libraries that use them as a user would."""


class SimulationError(AssertionError):
    """Simulated or checked GPUs found a fault in the program, or a simulation met something it does not model."""


class NotModelledError(SimulationError):
    """The program did something that cannot be simulated. That says nothing about whether the program is right.

    Unlike a fault, it is not raised again at the end of the simulation once it was caught.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device.testing import NotModelledError, simulated_gpus
        >>> with simulated_gpus():
        ...     try:
        ...         wp.timing_begin()
        ...     except NotModelledError as error:
        ...         print(str(error).splitlines()[0])
        The simulated GPUs do not model wp.timing_begin.
    """


class Site(NamedTuple):
    """A line of user code."""

    file: str
    line: int

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return self.location + (f": {self.source}" if self.source else "")


@dataclass(frozen=True)
class Advice:
    """What is known about the accesses that a library makes on a user's behalf."""

    call: str
    if_early: str | None = None
    """The fix if such an access can start before the user's work is over."""
    if_overtaken: str | None = None
    """The fix if the user's work can start before such an access is over."""
    site: Site | None = None
    """The line to blame, if it is not the one running."""


_SITES_KEPT = 10_000
_sites: dict[tuple[int, int], tuple[Site, object]] = {}
"""By code object and instruction, since finding a line is slow in a long function. The code is kept with its id."""


@functools.cache
def _is_user_code(module: str) -> bool:
    name = f"{module}."
    return name.startswith(_PROGRAMS) or not name.startswith(_LIBRARIES)


def user_site(start: FrameType | None = None) -> Site:
    """The innermost line on the stack that belongs neither to this library nor to those that it works with."""
    start = start or sys._getframe(1)
    # A library's own thread, such as the one that runs torch's backward pass, works for the main thread.
    frame = _user_frame(start) or _user_frame(sys._current_frames().get(threading.main_thread().ident or 0)) or start
    code = frame.f_code
    if (known := _sites.get((id(code), frame.f_lasti))) is None:
        if len(_sites) >= _SITES_KEPT:
            _sites.clear()
        known = _sites[id(code), frame.f_lasti] = (Site(code.co_filename, frame.f_lineno), code)
    return known[0]


def _user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not _is_user_code(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


@dataclass(eq=False)
class Finding:
    """One fault, however often the same lines commit it."""

    kind: str
    headline: str
    steps: tuple[tuple[str, Site], ...]
    fix: str
    count: int = 0

    def __str__(self) -> str:
        return "\n".join(
            [self.headline, *(f"  {what}\n    at {site}" for what, site in self.steps), f"Fix: {self.fix}"]
        )

    @functools.cached_property
    def error(self) -> SimulationError:
        return SimulationError(str(self))


class Findings:
    """Every fault of one run. They are kept, so that one lost in a ``__del__`` or an ``except`` still fails."""

    def __init__(self, subject: str = "simulation") -> None:
        self.subject = subject
        self.listener: Callable[[Finding], None] | None = None
        """If there is one, it hears of each fault in place of an exception, and the program runs on."""
        self._found: dict[object, Finding] = {}

    def record(self, headline: str, *steps: tuple[str, Site], fix: str, kind: str = "misuse") -> SimulationError:
        key = (headline if kind == "misuse" else kind, frozenset(site for _, site in steps))
        finding = self._found.get(key) or self._found.setdefault(key, Finding(kind, headline, steps, fix))
        finding.count += 1
        if self.listener is not None:
            self.listener(finding)
        return finding.error

    def found(self, headline: str, *steps: tuple[str, Site], fix: str, kind: str = "misuse") -> None:
        """Report a fault that the program can run on from. It is raised, unless there is a listener."""
        error = self.record(headline, *steps, fix=fix, kind=kind)
        if self.listener is None:
            raise error

    def fail(self, headline: str, *steps: tuple[str, Site], fix: str, kind: str = "misuse") -> NoReturn:
        """Report a fault that the program cannot run on from."""
        raise self.record(headline, *steps, fix=fix, kind=kind)

    def not_modelled(self, what: str) -> NoReturn:
        fix = "Leave that part out of this test, or run it on a real GPU."
        finding = Finding(
            "not-modelled", f"The simulated GPUs do not model {what}.", (("asked for", user_site()),), fix
        )
        raise NotModelledError(str(finding))

    def conclude(self, in_flight: BaseException | None) -> None:
        """Raise the first fault, unless an exception is already on its way out. The others become notes."""
        errors = [] if self.listener else [finding.error for finding in self._found.values()]
        first = in_flight or next(iter(errors), None)
        if first is None:
            return
        others = [error for error in errors if error is not first]
        for error in others[:3]:
            first.add_note(f"The simulation also found: {error}")
        if len(others) > 3:
            first.add_note(f"And {len(others) - 3} more.")
        if in_flight is None:
            raise first
