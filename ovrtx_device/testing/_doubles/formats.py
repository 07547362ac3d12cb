"""The data format of each render var source, taken from ovrtx's tables of camera and sensor outputs."""

from __future__ import annotations

import difflib
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

Tensors = dict[str, Any]  # arrays by name, and under "params" a dictionary of more

_IMAGES = {
    name: (dtype, channels)
    for dtype, channels, names in (
        (wp.uint8, 4, "LdrColor DiffuseAlbedoSD DiffuseAlbedo SpecularAlbedo Roughness"),
        (wp.uint16, 4, "SelectionState"),
        (wp.uint32, 1, "SemanticSegmentation NonStableInstanceSegmentation"),
        (wp.uint32, 4, "SemanticInstanceSegmentation StableIdSegmentation"),
        (wp.float16, 1, "DisocclusionMask"),
        (wp.float16, 4, "HdrColor BumpNormalResearch EmissionAndForegroundMask"),
        (wp.float32, 1, "DistanceToImagePlaneSD DistanceToCameraSD DepthSD Depth XRDepth DepthLinearized"),
        (wp.float32, 2, "Motion2dDilated"),
        (wp.float32, 4, "NormalSD TargetMotionSD Camera3dPositionSD"),
        (wp.float32, 4, "PtWorldNormal PtWorldPos PtLuminance PtIlluminance PtMotion"),
        (wp.float32, 4, "BumpNormal Motion2dXYZ Motion2dXYZDilated MotionWorld ViewspacePosition"),
    )
    for name in names.split()
}


def _empty(dtype: Any, *shape: int) -> NDArray[Any]:
    return np.zeros((0, *shape), dtype)


def _zeros(dtype: Any, names: str) -> Tensors:
    return dict.fromkeys(names.split(), np.zeros(1, dtype))


_LABELS = {"id": _empty("u4", 4), "label_offsets": np.zeros(1, "u8"), "label_data": _empty("u1")}
_INSTANCES = {"instance_id": _empty("u4"), "render_tile_id": _empty("u4")}
_CLASSES = {"id": _empty("u4", 4), "semantic_id": _empty("u4", 4), "valid_count": np.zeros(1, "u4")}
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
    "InstanceIdTokenMapSD": {
        **dict.fromkeys(("instance_id", "prototype_index", "instance_index"), _empty("u4")),
        "prim_token": _empty("u8"),
        "params": _zeros("u4", "min_instance_id max_instance_id render_tile_count"),
    },
}
# The output of a sensor that detects nothing. It is the same in every release.
_SENSORS: dict[str, Tensors] = {
    "PointCloud": {
        "Coordinates": np.zeros((3, 0), "f4"),
        "Counts": np.zeros(1, "i4"),
        "Flags": _empty("u1"),
        **dict.fromkeys(("Intensity", "RadialVelocityMs"), _empty("f4")),  # a lidar's and a radar's
        "TimeOffsetNs": _empty("i4"),
    },
    "SignalWays": {
        **dict.fromkeys(("Amplitudes", "TransmitterIds", "ReceiverIds", "ChannelIds"), _empty("f4")),
        "params": _zeros("u4", "numSignalWays numSamplesPerSignalWay cycleIndex")
        | _zeros("f4", "centerFrequencyHz sampleDurationUs"),
    },
    "Contributions": {
        "HitPosWorld": _empty("f4", 3),
        "RoundTripDistanceM": _empty("f4"),
        "Valid": _empty("u4"),
        "params": _zeros("u4", "numTiles numTx raysPerTx maxBounces groupSize"),
    },
}
_KNOWN = {name.lower(): name for name in (*_IMAGES, *_TABLES, *_SENSORS, "CameraParams")}


def image_format(source: str) -> tuple[Any, int]:
    """The dtype and channel count of a source's image. Unlisted sources, except light passes, get one ``uint32``."""
    is_light_pass = source.startswith("Pt") or is_light_path_expression(source)
    return _IMAGES.get(source, (wp.float16, 4) if is_light_pass else (wp.uint32, 1))


def is_known(source: str) -> bool:
    return source in _KNOWN.values() or source.startswith("Pt")


def is_light_path_expression(source: str) -> bool:
    return any(sign in source for sign in "<*+")


def empty_table(source: str, version: tuple[int, ...], resolution: tuple[int, int]) -> Tensors | None:
    """The default tensors of a source that is not an image, such as a table with no rows. ``None`` for an image."""
    if source in _SENSORS:
        return _SENSORS[source]
    if source == "CameraParams":
        return _camera_params(version, resolution)
    if source not in _TABLES or version >= (0, 7):
        return _TABLES.get(source)
    if source == "InstanceIdTokenMapSD":
        return {source: np.zeros(24, "u1")}  # its first record is a header
    ends_in_count = _TABLES[source] is _LABELS or "valid_count" in _TABLES[source]  # a uint32
    return {source: np.zeros(4 if ends_in_count else 0, "u1")}


def _camera_params(version: tuple[int, ...], resolution: tuple[int, int]) -> Tensors:
    """Placeholder camera parameters with the real resolution. Before 0.7 they are packed into one record, in order."""
    model = b"pinhole" if version >= (0, 7) else b"pinhole".ljust(28, b"\0")
    params = {
        **dict.fromkeys(("view_matrix", "projection_matrix"), np.eye(4, dtype="f4")),
        "meters_per_scene_unit": np.ones(1, "f4"),
        "render_product_resolution": np.array(resolution, "u4"),
        "near_far": np.zeros(2, "f4"),
        "camera_model": np.frombuffer(model, "u1"),
        **_zeros("f4", "focal_length focal_distance f_stop fov_x_radians"),
        **_zeros("f4", "ftheta_width ftheta_height ftheta_cx ftheta_cy ftheta_max_fov"),
        **{f"ftheta_poly_{term}": np.zeros(1, "f4") for term in "abcdef"},
        "lens_p": np.zeros(2, "f4"),
        "lens_s": np.zeros(4, "f4"),
    }
    if version >= (0, 7):
        return {"params": params}
    return {"CameraParams": np.frombuffer(b"".join(value.tobytes() for value in params.values()), "u1")}


def misspelt(source: str) -> str | None:
    """The known source of which ``source`` looks like a misspelling, if there is one.

    Other unknown names are allowed, since the scene or a newer release may define them.
    """
    if is_known(source):
        return None
    for near in difflib.get_close_matches(source.lower(), _KNOWN, cutoff=0.87):
        if not source.startswith(_KNOWN[near]):  # "LdrColor2" is more likely made from LdrColor than mistyped
            return _KNOWN[near]
    return None
