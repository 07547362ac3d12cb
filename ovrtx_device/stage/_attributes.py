"""What is known of attributes by name, and the checks that keep a write from going nowhere."""

from __future__ import annotations

from typing import Any

import numpy as np

from ovrtx_device._core.errors import warn_caller
from ovrtx_device._core.rows import whole_number
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._tensors import ValueType

XFORM, RESET_XFORM_STACK, WORLD_MATRIX = "omni:xform", "omni:resetXformStack", "omni:fabric:worldMatrix"

_FLOAT, _ID = np.dtype(np.float32), np.dtype(np.uint64)
TOKEN = ValueType(_ID, 1, False, "TOKEN_ID")
ASSET_PATH = ValueType(_ID, 2, False, "ASSET_PATH_ID")
RELATIONSHIP = ValueType(_ID, 1, True, "RELATIONSHIP_PATH_ID")
STRING = ValueType(np.dtype(np.uint8), 1, True, "STRING")

# As ovstage loads them from USD. A column's role cannot change, and NONE matches any.
USUAL_TYPES = {
    XFORM: ValueType(np.dtype(np.float64), 16, False, "MATRIX"),
    RESET_XFORM_STACK: ValueType(np.dtype(bool), 1, False),
    "extent": ValueType(np.dtype(np.float64), 6, False),
    "visibility": TOKEN,
    "material:binding": RELATIONSHIP,
    "points": ValueType(_FLOAT, 3, True, "POINT"),
    "normals": ValueType(_FLOAT, 3, True),
    "widths": ValueType(_FLOAT, 1, True),
    "positions": ValueType(_FLOAT, 3, True, "POINT"),
    "orientations": ValueType(np.dtype(np.float16), 4, True, "QUATERNION"),
    "primvars:displayColor": ValueType(_FLOAT, 3, True, "COLOR"),
    "primvars:displayOpacity": ValueType(_FLOAT, 1, True),
    "primvars:st": ValueType(_FLOAT, 2, True, "TEXTURE_COORDINATE"),
}
XFORM_OP_ADVICE = (
    "ovstage turns xformOps into one matrix when it loads USD, and ignores them after that. "
    "Write 'omni:xform', or use bind_poses."
)


def require_name(attribute: Any) -> None:
    if not isinstance(attribute, str) or not attribute or "\0" in attribute:
        raise ValueError(f"Expected an attribute name such as 'omni:xform', found {attribute!r}.")


def is_xform_op(attribute: str) -> bool:
    return attribute.startswith("xformOp:") or attribute == "xformOpOrder"


def warn_if_misspelled(prims: Prims, attribute: str) -> None:
    """For an attribute that none of the prims has. It may be a new one of the user's own, so this cannot refuse."""
    if attribute not in USUAL_TYPES and (name := prims.near_name(attribute, USUAL_TYPES)):
        warn_caller(f"These prims have no {attribute!r}, so writing it makes a new attribute. Did you mean {name!r}?")


def check_binding(prims: Prims, attribute: str, written: ValueType) -> str:
    """Refuse what ovstage would refuse, and warn of what it would take and ignore. Returns the semantic to write."""
    usual = USUAL_TYPES.get(attribute)
    semantic = "NONE" if usual is None or usual.is_text else usual.semantic
    if attribute == RESET_XFORM_STACK and written.storage != USUAL_TYPES[attribute].storage:
        warn_caller(f"ovstage takes {attribute} as {written}, and then ignores it. Bind it as wp.bool, with no sizes=.")
    elif is_xform_op(attribute):
        warn_caller(f"Writing {attribute!r} moves nothing: {XFORM_OP_ADVICE}")
    elif attribute not in (XFORM, RESET_XFORM_STACK) and len(prims):
        stored = prims.stored_types(attribute)
        for other in stored or ():
            if other.storage != written.storage:
                sizes = "with sizes=" if other.is_array else "with no sizes="
                fix = "Use writer.set for text." if other.is_text else f"Bind it with that dtype, and {sizes}."
                raise TypeError(f"Expected {attribute!r} as {other}, which the stage holds; found {written}. {fix}")
            if other.semantic != semantic:
                semantic = "NONE"  # from 0.4, a role is refused on a column that has none
        if usual is not None and usual.is_array and not written.is_array:
            warn_caller(
                f"USD has {attribute!r} as {usual}, and renderers ignore {written}. Pass sizes=, such as [1] * n."
            )
        elif stored == set():
            warn_if_misspelled(prims, attribute)
    return semantic


def semantic_value(semantic: int | str) -> Any:
    """What ovstage takes for an ``AttributeSemantic`` or its name."""
    known = import_ovstage().AttributeSemantic
    if not isinstance(semantic, str):
        whole_number(semantic, "semantic")
        return semantic
    if not hasattr(known, name := semantic.strip().upper()):
        raise ValueError(f"Expected a semantic out of {', '.join(known.__members__)}; found {semantic!r}.")
    return getattr(known, name)
