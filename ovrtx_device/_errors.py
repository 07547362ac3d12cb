"""The library's one exception, and the rule that a failed clean-up never hides the first error."""

from collections.abc import Callable, Iterable


class DeviceMismatchError(ValueError):
    """Two things that must be on one device are not. The message names both devices and the fix."""


def clean_up_after(error: BaseException, *steps: Callable[[], object]) -> None:
    """Run every step while ``error`` is on its way out; a step that fails becomes a note on it."""
    for step in steps:
        try:
            step()
        except Exception as later:
            error.add_note(f"The clean-up that followed failed too: {type(later).__name__}: {later}")


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Run every step even if some fail, then raise the first failure with the others as notes."""
    remaining = iter(steps)
    try:
        for step in remaining:
            step()
    except BaseException as error:
        clean_up_after(error, *remaining)
        raise
