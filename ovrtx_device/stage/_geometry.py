"""Checking the array lengths of deformed geometry, and fixing its bounds and normals, so that it still renders.

This does no work until an array's length or the scene changes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ovrtx_device.stage._attributes import USUAL_TYPES
from ovrtx_device.stage._current_values import arrays_in_open_frame
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_and_wait
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._shapes import INSTANCE_ARRAYS, TOPOLOGIES

_INSTANCER, _UNTYPED = "PointInstancer", ""
_MEASURES: dict[str, Callable[[Any], int]] = {
    "faceVertexIndices": lambda indices: int(indices.view(np.int32).max(initial=-1)) + 1,
    "curveVertexCounts": lambda counts: int(counts.view(np.int32).sum()),
}
_WIDE_BOUNDS = (-1e9,) * 3 + (1e9,) * 3  # beyond these, float32 points are more than 64 units apart


def require_fitting_lengths(frames: Frames) -> None:
    """Raise if a prim that was written has inconsistent array lengths, such as too few points for its faces."""
    shapes = frames.shared.shapes
    _find_kinds(frames, shapes.unchecked)
    for kind, topology in TOPOLOGIES.items():
        _require_enough_points(frames, shapes.unchecked & shapes.kinds[kind], topology)
    _require_equal_lengths(frames, shapes.unchecked & shapes.kinds[_INSTANCER])
    shapes.unchecked = set()


def require_movable_instances(frames: Frames) -> None:
    """Raise if a PointInstancer was written, and the renderer was configured so that it may not draw the change."""
    if frames.adapter.may_stall_instances and sys.modules.get("ovrtx"):
        shapes = frames.shared.shapes
        _find_kinds(frames, shapes.unchecked)
        if instancers := shapes.unchecked & shapes.kinds[_INSTANCER]:
            raise RuntimeError(
                f"Before 0.7, ovrtx can stop moving the instances of {min(instancers)!r} while it reads transforms on "
                "the GPU. Make the renderer with renderer_config(device, read_gpu_transforms=False), or use ovrtx 0.7. "
                "If these instances never move, pass read_gpu_transforms=True."
            )


def prepare_moved_geometry(frames: Frames) -> None:
    """Widen the bounds and delete the stale normals of the prims whose points were written for the first time."""
    shapes = frames.shared.shapes
    moved = shapes.moved - shapes.prepared
    _find_kinds(frames, moved)
    drawn, meshes = moved - shapes.kinds[_UNTYPED], moved & shapes.kinds["Mesh"]
    write_and_wait(frames, drawn - shapes.published["extent"], "extent", _WIDE_BOUNDS, USUAL_TYPES["extent"])
    # ovstage derives the world's bounds from the extent only when the prim's transform is written.
    write_and_wait(frames, drawn, "_worldExtent", _WIDE_BOUNDS, USUAL_TYPES["extent"])
    _delete_normals(
        frames, meshes - shapes.published["primvars:normals"], ["primvars:normals", "primvars:normals:indices"]
    )
    _delete_normals(frames, meshes - shapes.published["normals"], ["normals"])
    shapes.prepared |= moved
    shapes.moved = set()


def _find_kinds(frames: Frames, paths: set[str]) -> None:
    shapes = frames.shared.shapes
    if unknown := paths - shapes.classified:
        with Prims.open(frames.stage, sorted(unknown)) as prims:
            shapes.kinds[_UNTYPED].update(prims.lacking("usd-prim-type"))
            for kind in (*TOPOLOGIES, _INSTANCER):
                shapes.kinds[kind].update(prims.of_kind(kind))
        shapes.classified |= unknown


def _require_enough_points(frames: Frames, paths: set[str], topology: str) -> None:
    points, needed = _lengths(frames, paths, "points"), _lengths(frames, paths, topology)
    if short := [path for path in paths if points[path] < needed[path]]:
        path = min(short)
        raise ValueError(
            f"{path!r} has {points[path]} points, and its {topology} need {needed[path]}. The frame is still open: "
            f"write more points, or set {topology} to match, and commit again."
        )


def _require_equal_lengths(frames: Frames, paths: set[str]) -> None:
    positions = _lengths(frames, paths, "positions")
    instances = _lengths(frames, paths, "protoIndices")
    paths = {path for path in paths if positions[path] or instances[path]}  # the others draw nothing
    for attribute in INSTANCE_ARRAYS:
        lengths, is_optional = _lengths(frames, paths, attribute), attribute != "protoIndices"
        for path in sorted(paths):
            if lengths[path] != positions[path] and (lengths[path] or not is_optional):
                raise ValueError(
                    f"The PointInstancer {path!r} has {positions[path]} positions and {lengths[path]} {attribute}. "
                    "The frame is still open: give each array one value for each instance, and commit again."
                )


def _lengths(frames: Frames, paths: set[str], attribute: str) -> dict[str, int]:
    known = frames.shared.shapes.lengths[attribute]
    if unknown := sorted(paths.difference(known)):
        with Prims.open(frames.stage, unknown) as prims:
            arrays = arrays_in_open_frame(prims, attribute)
            # The attribute is unsealed, as in a new clone. The frame is about to be sealed anyway, so seal this
            # attribute to read it.
            if arrays is None:
                only = import_ovstage().Scope.INCLUDE, [prims.dictionary.intern_token(attribute)]
                frames.stage.advance_write_floor(frames.ordinal, *only).wait()
                frames.shared.ledgers[attribute].forget_sealed(frames.ordinal)
                arrays = arrays_in_open_frame(prims, attribute)
        assert arrays is not None
        known.update(zip(unknown, map(_MEASURES.get(attribute, len), arrays), strict=True))
    return known


def _delete_normals(frames: Frames, paths: set[str], attributes: list[Any]) -> None:
    """Delete these normals attributes from the prims. A renderer computes the normals of a mesh that has none."""
    if paths:
        with Prims.open(frames.stage, sorted(paths)) as prims, frames.shared.our_calls():
            frames.stage.delete_attributes(prims.query, attributes, frames.ordinal).wait()
        for attribute in attributes:
            frames.shared.ledgers[attribute].outdate(paths)
