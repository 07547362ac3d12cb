"""Checks this library's assumptions about ovrtx and ovstage, on the real libraries and on the ovrtx double.

``python -m ovrtx_device.testing.contract`` runs the checks on everything that is installed.
"""

from __future__ import annotations

from types import ModuleType

import warp as wp

from ovrtx_device.testing.contract import _attached, _ovrtx, _ovstage
from ovrtx_device.testing.contract._checks import Outcome

__all__ = ["Outcome", "check_ovrtx", "check_ovstage"]


def check_ovrtx(ovrtx: ModuleType, device: wp.Device) -> list[Outcome]:
    """Run the checks on the module ``ovrtx``, real or double, on the resolved ``device``. Blocks.

    The first checks use a renderer's own scene. If ovstage is installed, a second renderer then draws tiled cameras
    from an attached stage.

    Raises:
        TypeError: ``device`` is not resolved. A check that fails raises nothing: its outcome has the error.

    Example:
        >>> from ovrtx_device import resolve_device
        >>> from ovrtx_device.testing import ovrtx_doubles
        >>> from ovrtx_device.testing.contract import check_ovrtx
        >>> with ovrtx_doubles() as doubles:
        ...     outcomes = check_ovrtx(doubles.ovrtx, resolve_device("cpu"))
        >>> [outcome.claim for outcome in outcomes if outcome.error]
        []
    """
    outcomes = _ovrtx.checks.run(ovrtx, device)
    try:
        return outcomes + _attached.checks.run(ovrtx, device, _attached.reason_to_skip(ovrtx))
    except Exception as error:  # keep the first renderer's outcomes
        return [*outcomes, Outcome("a renderer on a stage starts and ends cleanly", error)]


def check_ovstage(ovstage: ModuleType, device: wp.Device) -> list[Outcome]:
    """Run the checks on the module ``ovstage``, with data on the resolved ``device``. Blocks.

    Raises:
        TypeError: ``device`` is not resolved. A check that fails raises nothing: its outcome has the error.

    Example:
        >>> import ovstage
        >>> from ovrtx_device import resolve_device
        >>> from ovrtx_device.testing.contract import check_ovstage
        >>> outcomes = check_ovstage(ovstage, resolve_device("cpu"))
        >>> {outcome.skipped for outcome in outcomes if outcome.skipped}
        {'it needs a GPU'}
    """
    return _ovstage.checks.run(ovstage, device)
