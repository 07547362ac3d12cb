"""The prims and render products that the renderer holds while no stage is attached."""

from __future__ import annotations

import collections
import re

from ovrtx_device._core.prim_paths import lineage
from ovrtx_device.testing._doubles.types import PrimMode
from ovrtx_device.testing._doubles.usda import Layers, Prim, Product, find_products

# The attributes that a prim can have without authoring them: those of USD's geometry, light and render schemas, and the
# renderer's own. The list is the same for every prim type.
_BUILT_IN = re.compile(
    r"""accelerations|angularVelocities|aspectRatioConformPolicy|axis|basis|camera|clipping(Planes|Range)|dataType
    |(corner|crease)(Indices|Lengths|Sharpnesses)|(curve|face)VertexCounts|dataWindowNDC|disable(DepthOfField|MotionBlur)
    |doubleSided|exposure(:\w+)?|extent|fStop|faceVaryingLinearInterpolation|(face|tet|surfaceFace)VertexIndices
    |filePath|focalLength|focusDistance|height|holeIndices|(horizontal|vertical)Aperture(Offset)?|ids|indices
    |instantaneousShutter|interpolateBoundary|invisibleIds|knots|length|normals|opacitiesh?|order|orderedVars
    |orientation|orientations[fh]?|pixelAspectRatio|pointWeights|points|positionsh?|product(Name|Type)|products
    |projection|protoIndices|prototypes|proxyPrim|purpose|radius(Bottom|Top)?|ranges|resolution|rotations|scalesh?
    |shutter:(close|open)|size|source(Name|Type)|stereoRole|subdivisionScheme|tangents|translations|treatAs(Line|Point)
    |triangleSubdivisionRule|type|velocities|visibility|widths?|wrap|xformOpOrder|primvars:display(Color|Opacity)
    |inputs:(angle|color|colorTemperature|diffuse|enableColorTemperature|exposure|height|intensity|length|normalize)
    |inputs:(radius|specular|width)|(inputs:(shadow|shaping|texture)|collection|light|material|radiance|xformOp):.+
    |omni:(xform|resetXformStack|scenePartition|\w+:.+)|primvars:omni:.+|_world\w+""",
    re.VERBOSE,
)


class Scene:
    def __init__(self) -> None:
        self.prims: dict[str, Prim] = {}
        self.products: dict[str, Product] = {}
        self._layers = Layers()
        self._created: set[tuple[str, str]] = set()  # attributes that a write made, by path and name

    def open(self, usda: str) -> None:
        self._layers.open(usda)
        self._created.clear()
        self._replace(self._layers.prims())

    def add_reference(self, usda: str, target: str) -> int:
        handle = self._layers.add(usda, target)
        self._replace(self.prims | self._layers.prims())
        return handle

    def remove_reference(self, handle: int) -> None:
        before = self._layers.prims()
        self._layers.remove(handle)
        self._replace({path: prim for path, prim in self.prims.items() if path not in before} | self._layers.prims())

    def clone(self, source: str, targets: list[str]) -> dict[str, str]:
        """Copy a prim and its descendants. Returns the path of each new prim's original, keyed by the new path."""
        if source not in self.prims:
            raise RuntimeError(f"There is no prim {source} to clone.")
        if taken := [target for target in targets if target in self.prims]:
            raise RuntimeError(f"There is a prim {taken[0]} already, and ovrtx does not clone onto one.")
        below = [path for path in self.prims if f"{path}/".startswith(f"{source}/")]
        originals = {target + path.removeprefix(source): path for target in targets for path in below}
        created = collections.defaultdict(list)
        for path, name in self._created:
            created[path].append(name)
        self._created |= {(new, name) for new, old in originals.items() for name in created[old]}
        self._replace(self.prims | {new: self.prims[old] for new, old in originals.items()})
        return originals

    def writable(self, paths: list[str], attribute: str, mode: PrimMode, *, any_attribute: bool) -> list[str | None]:
        """``paths``, with ``None`` for each prim that a write skips because it or its attribute does not exist."""
        if mode == PrimMode.CREATE_NEW:
            self.prims |= {path: Prim(None) for path in paths if path not in self.prims}
            self._created |= {(path, attribute) for path in paths}
        found = [
            path if path in self.prims and (any_attribute or self._has(path, attribute)) else None for path in paths
        ]
        if mode == PrimMode.MUST_EXIST and None in found:
            path = paths[found.index(None)]
            if path not in self.prims:
                raise RuntimeError(f"There is no prim {path}.")
            raise RuntimeError(f"{path} has no attribute {attribute!r}. Author it, or use PrimMode.CREATE_NEW.")
        return found

    def may_have(self, path: str, *, beside: str) -> bool:
        """Whether the prim exists, or could come from a layer that the double does not read.

        It could if one of its ancestors, or the prim at the path ``beside``, is composed from other layers.
        """
        near = (self.prims[other] for other in (*lineage(path), beside) if other in self.prims)
        return path in self.prims or any(prim.is_composed for prim in near)

    def _has(self, path: str, attribute: str) -> bool:
        """Whether the prim may have the attribute. True when in doubt: the double reads no other layer or shader."""
        prim = self.prims[path]
        return bool(
            _BUILT_IN.fullmatch(attribute)
            or (path, attribute) in self._created
            or prim.is_composed
            or (prim.kind in ("Shader", "Material") and attribute.startswith("inputs:"))
            or ("apiSchemas" in prim.text and not attribute.startswith("omni:"))
            or re.search(rf"\s{re.escape(attribute)}(?![\w:])", prim.text)
        )

    def _replace(self, prims: dict[str, Prim]) -> None:
        self.prims, self.products = prims, find_products(prims)
        self._created = {(path, name) for path, name in self._created if path in prims}
