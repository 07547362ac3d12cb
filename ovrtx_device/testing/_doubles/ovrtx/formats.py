"""What each source of a render var delivers, from ovrtx's tables of camera and sensor outputs."""

from __future__ import annotations

import difflib
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

_IMAGES = {
    name: (dtype, channels)
    for dtype, channels, names in (
        (wp.uint8, 4, "LdrColor DiffuseAlbedoSD"),
        (wp.uint16, 4, "SelectionState"),
        (wp.uint32, 1, "SemanticSegmentation NonStableInstanceSegmentation"),
        (wp.uint32, 4, "SemanticInstanceSegmentation StableIdSegmentation"),
        (wp.float16, 4, "HdrColor"),
        (wp.float32, 1, "DistanceToImagePlaneSD DistanceToCameraSD DepthSD"),
        (wp.float32, 4, "NormalSD TargetMotionSD Camera3dPositionSD"),
        (wp.float32, 4, "PtWorldNormal PtWorldPos PtLuminance PtIlluminance PtMotion"),
    )
    for name in names.split()
}


def _empty(dtype: Any, *shape: int) -> NDArray[Any]:
    return np.zeros((0, *shape), dtype)


_LABELS = {"id": _empty("u4", 4), "label_offsets": np.zeros(1, "u8"), "label_data": _empty("u1")}
_INSTANCES = {"instance_id": _empty("u4"), "render_tile_id": _empty("u4")}
_CLASSES = {"id": _empty("u4"), "semantic_id": _empty("u4"), "valid_count": np.zeros(1, "u4")}
_BOX_2D = {"extent": _empty("i4", 2, 2)}
_BOX_3D = {"extent": _empty("f4", 2, 3), "object_to_world": _empty("f4", 4, 4)}
# Tables with no rows. They have these named tensors from 0.7, and are one buffer of bytes before.
_TABLES: dict[str, Tensors] = {
    **dict.fromkeys(("SemanticIdMap", "StableIdMap", "SemanticIdMapDeltas", "StableIdMapDeltas"), _LABELS),
    **dict.fromkeys(("BoundingBox2DTightSD", "BoundingBox2DLooseSD"), _INSTANCES | _BOX_2D),
    **dict.fromkeys(("SemanticBoundingBox2DTight", "SemanticBoundingBox2DLoose"), _CLASSES | _BOX_2D),
    "BoundingBox3DSD": _INSTANCES | _BOX_3D,
    "SemanticBoundingBox3D": _CLASSES | _BOX_3D,
    "OcclusionSD": _INSTANCES | {"occlusion_ratio": _empty("f4")},
    "InstanceMap": {"semantic_instance_index": _empty("u4")},
    "StableIdSemanticIdMap": {"stable_id": _empty("u4", 4), "semantic_id": _empty("u4", 4)},
}
_NO_POINTS = {
    "Coordinates": np.zeros((3, 0), "f4"),
    "Counts": np.zeros(1, "i4"),
    **dict.fromkeys(("Intensity", "RadialVelocityMs"), _empty("f4")),  # a lidar's and a radar's
    "TimeOffsetNs": _empty("i4"),
}
_KNOWN = {name.lower(): name for name in (*_IMAGES, *_TABLES, "PointCloud")}


def image_format(source: str) -> tuple[Any, int]:
    """The type and the number of channels of a source's image. One that is not listed gets a number a pixel."""
    is_light_pass = source.startswith("Pt") or is_light_path_expression(source)
    return _IMAGES.get(source, (wp.float16, 4) if is_light_pass else (wp.uint32, 1))


def is_light_path_expression(source: str) -> bool:
    return any(sign in source for sign in "<*+")


def empty_table(source: str, version: tuple[int, ...]) -> Tensors | None:
    """The tensors of a source that is no image, when there is nothing to list. ``None`` for an image."""
    if source == "PointCloud":
        return _NO_POINTS
    if source not in _TABLES or version >= (0, 7):
        return _TABLES.get(source)
    return {source: np.zeros(4 if _TABLES[source] is _LABELS else 0, "u1")}  # labels end in their count, a uint32


def misspelt(source: str) -> str | None:
    """The known source that ``source`` nearly is. Any other name may be the scene's own, or a newer release's."""
    if source in _IMAGES or source in _TABLES or source == "PointCloud" or source.startswith("Pt"):
        return None
    for near in difflib.get_close_matches(source.lower(), _KNOWN, cutoff=0.87):
        if not source.startswith(_KNOWN[near]):  # "LdrColor2" is more likely made from LdrColor than mistyped
            return _KNOWN[near]
    return None
