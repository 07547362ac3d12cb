"""Raises ``NotModelledError`` for the parts of ovrtx that the double does not model."""

from __future__ import annotations

from typing import Any, NoReturn

from ovrtx_device.testing._ordering.reports import NotModelledError
from ovrtx_device.testing._ordering.tracker import running_tracker


def not_modelled(what: str) -> NoReturn:
    if tracker := running_tracker():
        tracker.findings.not_modelled(what)
    raise NotModelledError(f"The doubles do not model {what}. Leave that part out of this test.")


def unmodelled_call(what: str) -> Any:
    """Make a placeholder function or method that raises ``NotModelledError`` when it is called."""

    def call(*args: Any, **options: Any) -> NoReturn:
        not_modelled(what)

    return call
