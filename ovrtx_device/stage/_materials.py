"""Loading unbound materials on demand.

ovstage loads the prims of a material that nothing binds with no attributes, so binding it later would draw nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

from ovrtx_device._core.prim_paths import lineage
from ovrtx_device.stage._columns import paths_where
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._templates import clone, delete_subtrees, template

_ROOT = "/_OvrtxDeviceMaterial"
_LOADED = "_hash"  # ovstage adds this attribute to every material that it has loaded
_BOUND_COPY = """#usda 1.0
(defaultPrim = "Root")
def Scope "Root" {
    def "Copy" (inherits = <%s>) {
    }
    def Cube "User" (prepend apiSchemas = ["MaterialBindingAPI"]) {
        rel material:binding = </Root/Copy>
    }
}
"""


def load_owning_materials(frames: Frames, prims: Prims, attribute: str) -> None:
    """Before an input of a shader is written, load the material that it is part of."""
    if attribute.startswith("inputs:") and prims.lacking(attribute):
        ancestors = {ancestor for path in prims.paths for ancestor in lineage(path)}
        with Prims.open(frames.stage, sorted(ancestors)) as owners:
            _load_empty(frames, owners)


def load_targets(frames: Frames, targets: Iterable[str]) -> None:
    """Check that the targets of a material binding exist and are materials, and load any that are empty."""
    with Prims.open(frames.stage, sorted(set(targets))) as materials:
        if materials.lacking(_LOADED):
            materials.require_existing("It is the target of a material binding. Check the path, or spawn it first.")
            if others := set(materials.paths) - set(materials.of_kind("Material")):
                raise ValueError(
                    f"Expected a Material as the target of a material binding; {min(others)!r} is not one."
                )
            _load_empty(frames, materials)


def load_into_clones(frames: Frames, source: str, targets: list[str]) -> None:
    """Load the materials of a template into its clones, while the template is still in USD."""
    with Prims.open(frames.stage, sorted(paths_where(frames.stage, kind="Material", below=[source]))) as materials:
        empty = materials.lacking(_LOADED)
    for path in empty:
        _load(frames, path, [target + path.removeprefix(source) for target in targets])


def _load_empty(frames: Frames, prims: Prims) -> None:
    by_source: dict[str, list[str]] = {}
    for path in sorted(set(prims.lacking(_LOADED)).intersection(prims.of_kind("Material"))):
        by_source.setdefault(_path_in_usd(frames.shared.clone_sources, path), []).append(path)
    for source, targets in by_source.items():
        frames.require_open_ordinal()
        _load(frames, source, targets)


def _path_in_usd(clone_sources: dict[str, str], path: str) -> str:
    """Follow a clone, or a clone of a clone, back to its source."""
    used: set[str] = set()
    while root := next((one for one in lineage(path) if one in clone_sources and one not in used), None):
        used.add(root)
        path = clone_sources[root] + path.removeprefix(root)
    return path


def _load(frames: Frames, source: str, targets: list[str]) -> None:
    """Replace the empty materials at ``targets`` with clones of a bound copy of ``source``, which ovstage does load."""
    with template(frames, _ROOT, _BOUND_COPY % source), Prims.open(frames.stage, [f"{_ROOT}/Copy"]) as copy:
        if copy.lacking(_LOADED):
            raise ValueError(
                f"ovstage has loaded nothing of the material {targets[0]!r}, since nothing bound it, and it is not in "
                "the stage's USD. Make the StageWriter before you clone, or bind the material to a hidden prim in USD."
            )
        delete_subtrees(frames, targets)
        clone(frames, copy.paths[0], targets)
