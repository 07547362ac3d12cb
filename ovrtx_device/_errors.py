"""The library's one exception, a check of foreign objects, and the rule that a clean-up never hides an error."""

from collections.abc import Callable, Iterable


class DeviceMismatchError(ValueError):
    """Two things that must be on one device are not. The message names both devices and the fix."""


def require_method(thing: object, method: str, wanted: str) -> None:
    if not hasattr(thing, method):
        raise TypeError(
            f"Expected {wanted} as the first argument, found {type(thing).__name__}, which has no {method}()."
        )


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
