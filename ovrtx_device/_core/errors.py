"""The library's exceptions and warnings, and helpers that keep a failed clean-up from hiding an earlier error."""

import sys
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any


class DeviceMismatchError(ValueError):
    """Two things that must be on one device are not. The message names both devices and the fix."""


class ClosedError(RuntimeError):
    """A binding, a writer or a captured function was used after its ``close``. Make a new one."""


class BusyError(RuntimeError):
    """A binding is mapped already, in this thread or another. Nothing was lost: try again after that block ends."""


def warn_caller(message: str, category: type[Warning] = RuntimeWarning, *, package: str = "ovrtx_device") -> None:
    """Issue a warning that names the innermost line outside ``package``."""
    frame: FrameType = sys._getframe(1)
    level = 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((f"{package}.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def require_method(thing: object, method: str, wanted: str) -> Any:
    """The bound method, or a ``TypeError`` that says what was ``wanted``."""
    if not hasattr(thing, method):
        raise TypeError(
            f"Expected {wanted} as the first argument, found {type(thing).__name__}, which has no {method}()."
        )
    return getattr(thing, method)


def clean_up_after(error: BaseException, *steps: Callable[[], object]) -> None:
    """Run every clean-up step while ``error`` propagates. A step's failure is added to ``error`` as a note."""
    for step in steps:
        try:
            step()
        except Exception as later:
            error.add_note(f"The clean-up that followed failed too: {type(later).__name__}: {later}")


def close_after(error: BaseException | None, close: Callable[[], None]) -> None:
    """End a ``with`` block. A failure to close never replaces the block's own exception."""
    if error is None:
        close()
    else:
        clean_up_after(error, close)


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Run every step even if some fail, then raise the first failure with the others as notes."""
    remaining = iter(steps)
    try:
        for step in remaining:
            step()
    except BaseException as error:
        clean_up_after(error, *remaining)
        raise
