"""Importing ovstage, and handling the differences between its releases. ``_columns`` handles those in reads."""

from __future__ import annotations

from typing import Any

LATEST = 2**63 - 1  # the highest ordinal that every release accepts: ordinals are signed from ovstage 0.4
STAGE_INFO = "/__Fabric_StageInfo"  # where ovstage keeps the metadata of the USD that it has opened


def import_ovstage() -> Any:
    """The ``ovstage`` module. It is optional, so it is imported at its first use."""
    try:
        import ovstage
    except ModuleNotFoundError as error:
        if error.name != "ovstage":
            raise
        raise ModuleNotFoundError(
            "This needs ovstage, which is not installed. Run `pip install ovstage`, or install this library with its "
            "ovstage extra. It needs no GPU, and has wheels for Linux with glibc 2.35 or later and for Windows.",
            name="ovstage",
        ) from error
    return ovstage


def require_stage(stage: object) -> None:
    """Raise unless ``stage`` is a real stage. ``isinstance`` would accept ``MagicMock(spec=ovstage.Stage)``."""
    if not any(kind.__name__ == "Stage" and kind.__module__.startswith("ovstage.") for kind in type(stage).__mro__):
        raise TypeError(
            f"Expected an ovstage.Stage, found {type(stage).__name__}. In a test, use a real stage too: it needs no "
            "GPU, and ovrtx_device.testing.ovrtx_doubles records its calls and can make them fail."
        )


def has_placement() -> bool:
    """Whether a read can return GPU memory, which ovstage supports from 0.3."""
    return hasattr(import_ovstage(), "Placement")


def raw_id(handle: Any) -> Any:
    """The integer value of a token, a path or an operation's id. From ovstage 0.4, each has a wrapper type."""
    return getattr(handle, "raw_id", handle)


def path_text(dictionary: Any, path_id: Any) -> str:
    """Convert a path id, as a relationship stores it, to the path's text."""
    return str(dictionary.path_to_string(getattr(import_ovstage(), "PrimPath", int)(int(path_id))))


def token_text(dictionary: Any, token_id: Any) -> str:
    """Convert a token id to its text. Id 0 is the empty token, which the dictionary does not hold."""
    return str(dictionary.token_to_string(getattr(import_ovstage(), "Token", int)(int(token_id)))) if token_id else ""
