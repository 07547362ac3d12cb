"""What the simulation raises, and how it finds the line of user code to blame."""

from __future__ import annotations

import functools
import linecache
import sys
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

_NOT_USER_CODE = ("warp.", "numpy.", "contextlib.", "weakref.", "ovrtx_device.")


class SimulationError(AssertionError):
    """The simulated GPUs found a fault in the program, or met something that they do not model."""


@dataclass(frozen=True)
class Site:
    """A line of user code."""

    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


@functools.cache
def _is_user_code(module: str) -> bool:
    name = f"{module}."
    if name.startswith("ovrtx_device.demo."):
        return not name.startswith("ovrtx_device.demo.builtin.")
    return not name.startswith(_NOT_USER_CODE)


def user_site() -> Site:
    """The innermost line on the stack that belongs to neither Warp nor this library."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and not _is_user_code(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


class Findings:
    """Every fault of one simulation. They are kept, so that one lost in a ``__del__`` or an ``except`` still fails."""

    def __init__(self) -> None:
        self._errors: dict[str, SimulationError] = {}

    def record(self, headline: str, *steps: tuple[str, Site], fix: str) -> SimulationError:
        lines = [headline, *(f"  {what}\n    at {site}" for what, site in steps), f"Fix: {fix}"]
        error = SimulationError("\n".join(lines))
        return self._errors.setdefault(str(error), error)

    def fail(self, headline: str, *steps: tuple[str, Site], fix: str) -> NoReturn:
        raise self.record(headline, *steps, fix=fix)

    def not_modelled(self, what: str) -> NoReturn:
        self.fail(
            f"The simulated GPUs do not model {what}.",
            ("asked for", user_site()),
            fix="Leave that part out of this test, or run it on a real GPU.",
        )

    def conclude(self, in_flight: BaseException | None) -> None:
        """Raise the first fault, unless an exception is already on its way out. The others become notes."""
        errors = list(self._errors.values())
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
