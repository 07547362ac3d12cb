"""What this library believes about ovrtx and ovstage, as checks that run on the doubles and on the real thing.

``python -m ovrtx_device.testing.contract`` runs them on everything that is installed.
"""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device.testing.contract import _ovrtx, _ovstage
from ovrtx_device.testing.contract._checks import Outcome

__all__ = ["Outcome", "check_ovrtx", "check_ovstage"]


def check_ovrtx(ovrtx: Any, device: wp.Device) -> list[Outcome]:
    """Run the checks on the module ``ovrtx``, real or double, with one renderer on the resolved ``device``. Blocks."""
    return _ovrtx.checks.run(ovrtx, device)


def check_ovstage(ovstage: Any, device: wp.Device) -> list[Outcome]:
    """Run the checks on the module ``ovstage``, real or double, with data on the resolved ``device``. Blocks."""
    return _ovstage.checks.run(ovstage, device)
