"""The types of well-known attributes, and checks against writes that ovstage would reject or ignore."""

from __future__ import annotations

from typing import Any

import numpy as np

from ovrtx_device._core.rows import whole_number
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._tensors import ValueType

XFORM, RESET_XFORM_STACK, WORLD_MATRIX = "omni:xform", "omni:resetXformStack", "omni:fabric:worldMatrix"

_FLOAT, _INT, _ID = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint64)
TOKEN = ValueType(_ID, 1, False, "TOKEN_ID")
ASSET_PATH = ValueType(_ID, 2, False, "ASSET_PATH_ID")
RELATIONSHIP = ValueType(_ID, 1, True, "RELATIONSHIP_PATH_ID")
BOOL = ValueType(np.dtype(bool), 1, False)
STRING = ValueType(np.dtype(np.uint8), 1, True, "STRING")

# The types that ovstage gives these attributes when it loads USD. A column's semantic (its USD role) cannot change, and
# a write with the semantic NONE matches any.
USUAL_TYPES = {
    XFORM: ValueType(np.dtype(np.float64), 16, False, "MATRIX"),
    RESET_XFORM_STACK: BOOL,
    "extent": ValueType(np.dtype(np.float64), 6, False),
    "visibility": TOKEN,
    "material:binding": RELATIONSHIP,
    "points": ValueType(_FLOAT, 3, True, "POINT"),
    "normals": ValueType(_FLOAT, 3, True),
    "primvars:normals": ValueType(_FLOAT, 3, True),
    **dict.fromkeys(
        ["faceVertexCounts", "faceVertexIndices", "curveVertexCounts", "protoIndices"], ValueType(_INT, 1, True)
    ),
    "widths": ValueType(_FLOAT, 1, True),
    "positions": ValueType(_FLOAT, 3, True, "POINT"),
    "orientations": ValueType(np.dtype(np.float16), 4, True, "QUATERNION"),
    "primvars:displayColor": ValueType(_FLOAT, 3, True, "COLOR"),
    "primvars:displayOpacity": ValueType(_FLOAT, 1, True),
    "primvars:st": ValueType(_FLOAT, 2, True, "TEXTURE_COORDINATE"),
}
# A shader has only the inputs that its USD authors. These types let a write create any other UsdPreviewSurface input.
SURFACE_INPUTS = {
    f"inputs:{name}": stored
    for stored, names in {
        ValueType(_FLOAT, 3, False, "COLOR"): "diffuseColor emissiveColor specularColor",
        ValueType(_FLOAT, 3, False): "normal",
        ValueType(_FLOAT, 1, False): "metallic roughness clearcoat clearcoatRoughness opacity opacityThreshold ior "
        "displacement occlusion",
        ValueType(_INT, 1, False): "useSpecularWorkflow",
    }.items()
    for name in names.split()
}


def require_name(attribute: Any) -> None:
    if not isinstance(attribute, str) or not attribute or "\0" in attribute:
        raise ValueError(f"Expected an attribute name such as 'omni:xform', found {attribute!r}.")


def require_writable_name(attribute: Any) -> None:
    require_name(attribute)
    if attribute.startswith("xformOp:") or attribute == "xformOpOrder":
        raise ValueError(
            f"Writing {attribute!r} would move nothing: ovstage turns xformOps into one matrix when it loads USD, and "
            "ignores them after that. Write 'omni:xform', or use bind_poses."
        )


def type_of_new_attribute(prims: Prims, attribute: str, custom: bool) -> ValueType | None:
    """Return USD's type, if known, for an attribute that none of the prims has. Raises if the name looks misspelled."""
    if attribute in SURFACE_INPUTS and prims.of_kind("Shader"):
        return SURFACE_INPUTS[attribute]
    if not custom and attribute not in USUAL_TYPES and (name := prims.near_name(attribute, USUAL_TYPES)):
        raise ValueError(
            f"These prims have no {attribute!r}. Did you mean {name!r}? To make a new attribute, pass custom=True."
        )
    return USUAL_TYPES.get(attribute)


def check_binding(prims: Prims, attribute: str, written: ValueType, found: str, custom: bool) -> str:
    """Raise if ovstage would reject this binding's writes, or accept and ignore them. Returns the semantic to write.

    ``found`` describes ``written`` for the error message, by the name of the caller's dtype.
    """
    usual = USUAL_TYPES.get(attribute)
    stored = prims.stored_types(attribute) if attribute not in (XFORM, RESET_XFORM_STACK) and len(prims) else None
    if stored == set():
        usual = type_of_new_attribute(prims, attribute, custom)
    semantic = "NONE" if usual is None or usual.is_text else usual.semantic
    for other in stored or filter(None, [usual]):
        if other.storage != written.storage:
            sizes = "with sizes=, the length of each prim's array" if other.is_array else "with no sizes="
            fix = "Use writer.set for text." if other.is_text else f"Bind it with that dtype, and {sizes}."
            whose = "the stage holds" if stored else "renderers read"
            raise TypeError(f"Expected {attribute!r} as {other}, which {whose}; found {found}. {fix}")
        if other.semantic != semantic:
            semantic = "NONE"  # ovstage 0.4 and later reject a semantic on a column that has none
    return semantic


def semantic_value(semantic: int | str) -> Any:
    """Convert an ``AttributeSemantic``, or its name, to the value to pass to ovstage."""
    known = import_ovstage().AttributeSemantic
    if not isinstance(semantic, str):
        whole_number(semantic, "semantic")
        return semantic
    if not hasattr(known, name := semantic.strip().upper()):
        raise ValueError(f"Expected a semantic out of {', '.join(known.__members__)}; found {semantic!r}.")
    return getattr(known, name)
