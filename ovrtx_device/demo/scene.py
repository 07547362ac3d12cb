"""Defines the demo's scene, and generates its USD text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import warp as wp

from ovrtx_device import render_product_usda

PRODUCT = "/Tiles"
COLOR, DEPTH = "LdrColor", "DistanceToImagePlaneSD"
FOCAL_LENGTH, APERTURE = 24.0, 20.0
PARTICLE_RADIUS = 0.045
SPACING = 500.0  # between environments, so that none sees another
FAR_CLIP = SPACING / 2


class Body(NamedTuple):
    kind: str  # a USD prim type. Unscaled, a Sphere has radius 1 and a Cube has half-width 1.
    size: float
    color: tuple[float, float, float]


BODIES = (
    Body("Sphere", 0.46, (0.85, 0.16, 0.12)),
    Body("Cube", 0.30, (0.95, 0.62, 0.10)),
    Body("Sphere", 0.36, (0.20, 0.60, 0.22)),
    Body("Cube", 0.36, (0.12, 0.36, 0.85)),
    Body("Sphere", 0.42, (0.90, 0.88, 0.84)),
    Body("Cube", 0.26, (0.55, 0.22, 0.75)),
)
PARTICLE_COLOR = (0.10, 0.65, 0.90)


@dataclass(frozen=True)
class Scene:
    """Environments side by side along x, each with the bodies, a fountain and a camera. z is up."""

    environments: int = 4
    width: int = 240
    height: int = 160

    @property
    def columns(self) -> int:
        return math.ceil(math.sqrt(self.environments))

    @property
    def body_paths(self) -> list[str]:
        return self._each(*(f"body_{i}" for i in range(len(BODIES))))

    @property
    def body_sizes(self) -> list[float]:
        return [body.size for body in BODIES] * self.environments

    @property
    def camera_paths(self) -> list[str]:
        return self._each("camera")

    @property
    def fountain_paths(self) -> list[str]:
        return self._each("fountain")

    @property
    def fountain_sizes(self) -> list[int]:
        return [64 + 16 * (environment % 4) for environment in range(self.environments)]

    def usda(self, device: wp.Device) -> str:
        """The scene, with one tiled render product that is pinned to ``device``."""
        environments = "".join(self._environment(i, size) for i, size in enumerate(self.fountain_sizes))
        size = self.width, self.height
        product = render_product_usda(PRODUCT[1:], self.camera_paths, device, size=size, outputs=(COLOR, DEPTH))
        reach = SPACING * self.environments
        corners = [(x * reach, y * reach, 0) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
        return f"""#usda 1.0
(
    upAxis = "Z"
    metersPerUnit = 1
    renderSettingsPrimPath = "{PRODUCT}/Settings"
)
def Xform "World" {{
    def DomeLight "sky" {{
        float inputs:intensity = 600
    }}
    def DistantLight "sun" {{
        float inputs:intensity = 2500
    }}
    def Mesh "ground" {{
        point3f[] points = {corners}
        int[] faceVertexCounts = [4]
        int[] faceVertexIndices = [0, 1, 2, 3]
    }}{environments}
}}
{product}"""

    def _each(self, *names: str) -> list[str]:
        return [f"/World/env_{i}/{name}" for i in range(self.environments) for name in names]

    def _environment(self, index: int, particles: int) -> str:
        bodies = "".join(
            f"""
        def {body.kind} "body_{i}" {{
            color3f[] primvars:displayColor = [{body.color}]
        }}"""
            for i, body in enumerate(BODIES)
        )
        # ovrtx's bindings do not update the extent of a Points prim, and ovrtx may clip the points outside it.
        # The extent below is therefore generous.
        x = SPACING * index
        return f"""
    def Xform "env_{index}" {{{bodies}
        def Points "fountain" {{
            point3f[] points = {[(x, 0, 0)] * particles}
            float3[] extent = {[(x - 3, -3, -1), (x + 3, 3, 5)]}
            float[] widths = {[2 * PARTICLE_RADIUS] * particles}
            color3f[] primvars:displayColor = [{PARTICLE_COLOR}]
        }}
        def Camera "camera" {{
            float focalLength = {FOCAL_LENGTH}
            float horizontalAperture = {APERTURE}
            float verticalAperture = {APERTURE * self.height / self.width}
            float2 clippingRange = (0.1, {FAR_CLIP})
        }}
    }}"""
