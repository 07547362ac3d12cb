"""Checks that a camera's images show the simulated scene, whichever renderer drew them.

No ray is cast here. Each depth pixel is turned back into a point in the world, which must lie on a surface that the
simulation put there. The tolerances leave room for a renderer that samples anywhere in a pixel and tessellates spheres.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.demo.scene import APERTURE, BODIES, FAR_CLIP, FOCAL_LENGTH, PARTICLE_RADIUS

_TOLERANCE = 0.015  # metres, on top of one pixel's width at that depth
_STRAY_PIXELS = 0.005  # the fraction of pixels that may lie on no surface, such as edges that a renderer filtered
_LEAST_COLOR_MATCH = 0.6
_LEAST_BODY_PIXELS = 20
_SIZES = np.array([body.size for body in BODIES])
_IS_CUBE = np.array([body.kind == "Cube" for body in BODIES])
_COLORS = np.array([body.color for body in BODIES])

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class View:
    """What one camera should see. The matrices are USD's, without scale: three rows of axes, then the position."""

    camera: Floats  # (4, 4)
    bodies: Floats  # (len(BODIES), 4, 4)
    points: Floats  # (particles, 3)


def picture_fault(view: View, depth: Floats, color: NDArray[np.uint8] | None = None) -> str | None:
    """Describe the first fault in a camera's ``(H, W)`` depth and optional ``(H, W, 3)`` colour, or return ``None``."""
    height, width = depth.shape
    pixel = APERTURE / FOCAL_LENGTH / width  # a pixel's width at a depth of 1 m
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, height / 2 - 0.5 - np.arange(height))
    # A USD camera looks down its -z.
    directions = np.stack([x * pixel, y * pixel, -np.ones_like(x)], -1) @ view.camera[:3, :3]
    eye, is_sky = view.camera[3, :3], depth > FAR_CLIP
    near_depth = np.minimum(depth, FAR_CLIP)
    places, tolerance = eye + near_depth[..., None] * directions, _TOLERANCE + pixel * near_depth

    # A sky pixel is right only if its ray is still above the ground at the far clipping plane.
    fits = np.where(is_sky, places[..., 2] > -tolerance, np.abs(places[..., 2]) < tolerance)
    raised = ~fits & ~is_sky
    gaps = _distances_to_bodies(view, places[raised])
    on_body = raised.copy()
    on_body[raised] = gaps.min(1) < tolerance[raised]
    rest = raised & ~on_body
    fits[rest] = _distances_to_particles(view, places[rest]) < tolerance[rest]
    if (stray := np.mean(~(fits | on_body))) > _STRAY_PIXELS:
        return f"{stray:.1%} of the depth pixels lie on no surface of the scene"
    if unseen := _count_unseen(view, depth, pixel):
        return f"the depth does not show {unseen} of the bodies and particles that are in view"
    if color is not None and on_body.sum() >= _LEAST_BODY_PIXELS:
        authored = _COLORS[gaps.argmin(1)[on_body[raised]]]
        if _hue_match(color[on_body].astype(float), authored) < _LEAST_COLOR_MATCH:
            return "the bodies do not have their colours"
    return None


def _distances_to_bodies(view: View, places: Floats) -> Floats:
    """The distance from each of ``places`` to the surface of each body."""
    local = np.abs((places - view.bodies[:, None, 3, :3]) @ view.bodies[:, :3, :3].transpose(0, 2, 1))
    reach = np.where(_IS_CUBE[:, None], local.max(-1), np.linalg.norm(local, axis=-1))
    return np.abs(reach.T - _SIZES)  # type: ignore[no-any-return]


def _distances_to_particles(view: View, places: Floats) -> Floats:
    """The distance from each of ``places`` to the nearest particle's surface."""
    gaps = np.full(len(places), np.inf)
    for point in view.points:
        gaps = np.minimum(gaps, np.abs(np.linalg.norm(places - point, axis=1) - PARTICLE_RADIUS))
    return gaps


def _count_unseen(view: View, depth: Floats, pixel: float) -> int:
    """Count the bodies and particles in view where the pixel over the centre has a greater depth than the centre.

    Without this, an image of bare ground would pass, since all of its pixels lie on a surface of the scene.
    """
    height, width = depth.shape
    radii = np.concatenate([_SIZES, np.full(len(view.points), PARTICLE_RADIUS)])
    x, y, z = view.camera[:3, :3] @ (np.concatenate([view.bodies[:, 3, :3], view.points]) - view.camera[3, :3]).T
    pixel_there = -z * pixel
    columns, rows = np.floor(width / 2 + x / pixel_there), np.floor(height / 2 - y / pixel_there)
    in_view = (z < 0) & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    sure = in_view & (radii > 1.5 * pixel_there)  # the body or particle covers that whole pixel
    return int(np.sum(depth[rows[sure].astype(int), columns[sure].astype(int)] > _TOLERANCE - z[sure]))


def _hue_match(found: Floats, authored: Floats) -> float:
    """1 if the colours differ from grey in the same way, whatever the exposure; 0 if ``found`` is grey."""
    found, authored = (colors - colors.mean(1, keepdims=True) for colors in (found, authored))
    return float(np.sum(found * authored) / (np.linalg.norm(found) * np.linalg.norm(authored) or np.inf))
