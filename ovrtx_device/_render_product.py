"""Writes the USDA text of a tiled RenderProduct that is pinned to one GPU."""

from __future__ import annotations

from collections.abc import Iterable

import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device._core.ovrtx_api import ECO_MODE, GPU_CAMERA_READS, tile_grid
from ovrtx_device._core.prim_paths import as_texts, check_paths
from ovrtx_device._core.rows import whole_number

_SETTINGS = "Settings"


def render_product_usda(
    name: str,
    cameras: Iterable[str],
    device: wp.Device,
    *,
    size: tuple[int, int],
    outputs: Iterable[str] = ("LdrColor",),
) -> str:
    """Return USDA text to append to a scene: the RenderProduct ``/name`` on ``device``, with a tile for each camera.

    The tiles lie on the grid that ``split_tiles`` expects, and each output is the RenderVar ``/name/output``. The text
    also has the settings that keep ovrtx before 0.7 from freezing the picture, and 0.7 from mixing up the tiles. The
    second is in ``/name/Settings``, which a ``StageWriter`` makes the scene's render settings. With no stage, name it
    in the scene's header: ``renderSettingsPrimPath = "/name/Settings"``.

    Args:
        name: The name of the root prim, such as ``"View"``.
        cameras: Absolute paths of the cameras, in the order of the tiles.
        device: The resolved Warp device. On the CPU, ovrtx chooses the GPU.
        size: The width and height of one tile, in pixels.
        outputs: The ``sourceName`` of each output, such as ``"DistanceToImagePlaneSD"``.

    Raises:
        TypeError: ``device`` is not resolved, or ``size`` is not two integers.
        ValueError: A name or a path is not valid in USD or is repeated, or there is no camera or no output.

    Example:
        >>> from ovrtx_device import render_product_usda, resolve_device
        >>> usda = render_product_usda("View", ["/Left", "/Right"], resolve_device("cpu"), size=(64, 48))
        >>> "uniform int2 resolution = (128, 48)" in usda
        True
    """
    pin = f"\n    uint[] deviceIds = [{device.ordinal}]" if adapt(device).is_cuda else ""
    check_paths(paths := as_texts(cameras))
    sources = [outputs] if isinstance(outputs, str) else list(outputs)
    for text in (name, *sources):
        if not isinstance(text, str) or not text.isidentifier():
            raise ValueError(
                f"Expected a name such as 'View' or 'LdrColor', found {text!r}. A name is made of letters, digits and "
                "underscores, has no slash, and does not start with a digit."
            )
    if not paths or not sources:
        raise ValueError("A render product needs at least one camera and one output.")
    if len({*sources, _SETTINGS}) <= len(sources):
        raise ValueError(f"Expected each output once, and none named {_SETTINGS!r}; found {sources}.")
    if not hasattr(size, "__len__") or len(size) != 2:
        raise TypeError(f"Expected size to be the (width, height) of one tile, found {size!r}.")
    columns, rows = tile_grid(len(paths))
    width = whole_number(columns * whole_number(size[0], "the width", least=1), "the width of all the tiles")
    height = whole_number(rows * whole_number(size[1], "the height", least=1), "their height")
    render_vars = "".join(
        f'    def RenderVar "{source}" {{\n        uniform string sourceName = "{source}"\n    }}\n'
        for source in sources
    )
    return f"""
def RenderProduct "{name}" (prepend apiSchemas = ["OmniRtxSettingsCommonAdvancedAPI_1"]) {{
    rel camera = [{", ".join(f"<{path}>" for path in paths)}]
    uniform int2 resolution = ({width}, {height}){pin}
    bool {ECO_MODE} = false
    rel orderedVars = [{", ".join(f"</{name}/{source}>" for source in sources)}]
{render_vars}    def RenderSettings "{_SETTINGS}" {{
        bool {GPU_CAMERA_READS} = false
    }}
}}
"""
