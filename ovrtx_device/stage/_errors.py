"""Recognizing ovstage's errors by their codes."""

from __future__ import annotations

from collections.abc import Callable

from ovrtx_device.stage._ovstage import import_ovstage


def has_code(error: BaseException, *names: str) -> bool:
    """Whether ``error`` is an ``OvstageError`` with one of these ``ErrorCode`` names."""
    ovstage = import_ovstage()
    if not isinstance(error, ovstage.OvstageError):  # the path dictionary's errors reuse the same code numbers
        return False
    return any(error.code == getattr(ovstage.ErrorCode, name, name) for name in names)


def unless_destroyed(call: Callable[[], object]) -> None:
    """Run ``call``, and ignore the error of a destroyed stage, which has released all its handles already."""
    try:
        call()
    except RuntimeError as error:
        # The path dictionary has one code for all its errors, so only the message identifies a destroyed stage.
        if not has_code(error, "INVALID_HANDLE") and "destroyed" not in str(error):
            raise
