"""Matches ovrtx releases with ovstage releases. ovrtx declares no dependency, and before 0.6 it does not check."""

from __future__ import annotations

import re
import sys

_OVSTAGE_FOR_OVRTX = {(0, 4): (0, 1), (0, 5): (0, 2), (0, 6): (0, 3), (0, 7): (0, 4)}
_LEAST_PATCH = {(0, 4): 1, (0, 5): 1}  # 0.4.0 is unsupported, and 0.5.0 can render grey


def release_of(version: object) -> tuple[int, ...]:
    """The first three numbers of a version such as ``"0.3.0.1791"``; ``()`` if it is no version."""
    found = re.match(r"([0-9]+)\.([0-9]+)(?:\.([0-9]+))?", version) if isinstance(version, str) else None
    return () if found is None else tuple(int(number or 0) for number in found.groups())


def ovstage_requirement(ovrtx_version: str | None) -> str:
    """What to give pip for the ovstage that goes with this ovrtx."""
    partner = _OVSTAGE_FOR_OVRTX.get(release_of(ovrtx_version)[:2])  # type: ignore[arg-type]
    return "ovstage" if partner is None else f"ovstage=={partner[0]}.{partner[1]}.*"


def ovrtx_release_for(ovstage_version: str | None) -> str:
    """The ovrtx release that goes with this ovstage. With none, it is the one that Isaac Lab 3.0 pins."""
    series = release_of(ovstage_version)[:2] or (0, 2)
    partners = [ovrtx for ovrtx, ovstage in _OVSTAGE_FOR_OVRTX.items() if ovstage >= series]
    major, minor = min(partners, default=max(_OVSTAGE_FOR_OVRTX))
    return f"{major}.{minor}.{_LEAST_PATCH.get((major, minor), 0)}"


def describe_mismatch(ovrtx_version: str | None, ovstage_version: str | None) -> str | None:
    """Why these two releases cannot work together, or ``None`` if nothing is known against them."""
    partner = _OVSTAGE_FOR_OVRTX.get(release_of(ovrtx_version)[:2])  # type: ignore[arg-type]
    ovstage = release_of(ovstage_version)[:2]
    if partner is None or not ovstage or partner == ovstage:
        return None
    return f"ovrtx {ovrtx_version} goes with ovstage {partner[0]}.{partner[1]}, and {ovstage_version} is installed."


def imported_versions_problem(*, on_gpu: bool) -> str | None:
    """Why the ovrtx and the ovstage that this process has imported would draw wrong frames, and how to fix it."""
    modules = [getattr(sys.modules.get(name), "__dict__", {}) for name in ("ovrtx", "ovstage")]
    if not all(module.get("__file__") for module in modules):  # a test double has no native library
        return None
    ovrtx, ovstage = (module.get("__version__") for module in modules)
    if mismatch := describe_mismatch(ovrtx, ovstage):
        return f"{mismatch} Install '{ovstage_requirement(ovrtx)}', or the ovrtx that goes with this ovstage."
    if on_gpu and release_of(ovrtx) == (0, 5, 0):
        return "ovrtx 0.5.0 can render plain grey once a stage is written from a GPU. Install 0.5.1 or later."
    return None
