"""Adds to a scene the render settings that ovrtx needs to draw right frames. An authored value is never changed."""

from __future__ import annotations

import sys

from ovrtx_device._core.ovrtx_api import ECO_MODE, GPU_CAMERA_READS
from ovrtx_device._core.versions import ovrtx_release_for, release_of
from ovrtx_device.stage._attributes import BOOL, STRING
from ovrtx_device.stage._columns import paths_where, read_by_path
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_and_wait
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import STAGE_INFO, import_ovstage
from ovrtx_device.stage._spawning import spawn

_ACTIVE_SETTINGS = "renderSettingsPrimPath"
_OWN_SETTINGS = "/OvrtxDeviceSettings"
_SETTINGS_USDA = '#usda 1.0\n(defaultPrim = "Settings")\ndef RenderSettings "Settings" {\n}\n'


def settle_render_settings(frames: Frames) -> None:
    imported = getattr(sys.modules.get("ovrtx"), "__dict__", {}).get("__version__")
    release = (release_of(imported) or release_of(ovrtx_release_for(import_ovstage().__version__)))[:2]
    if release < (0, 7):
        products = set(paths_where(frames.stage, kind="RenderProduct"))
        if products and (lacking := products - set(paths_where(frames.stage, kind="RenderProduct", has=ECO_MODE))):
            write_and_wait(frames, lacking, ECO_MODE, False, BOOL)
    elif release == (0, 7):
        _turn_off_gpu_camera_reads(frames)
    frames.shared.needs_render_settings = False


def _turn_off_gpu_camera_reads(frames: Frames) -> None:
    """Add the setting in the frame that loads the scene, because ovrtx reads it only when it first draws the scene."""
    stage = frames.stage
    if (name := read_by_path(stage, [STAGE_INFO], _ACTIVE_SETTINGS).get(STAGE_INFO)) is None:
        return  # no scene has been loaded
    existing, authored = (
        sorted(paths_where(stage, kind="RenderSettings", has=has)) for has in (None, GPU_CAMERA_READS)
    )
    active = name.tobytes().decode()
    path = active if active in existing else next(iter(authored + existing), _OWN_SETTINGS)
    if write_floor(stage) in (0, frames.shared.usd_opened_above):
        if path not in existing:
            spawn(frames, [path], _SETTINGS_USDA)
        if path not in authored:
            write_and_wait(frames, {path}, GPU_CAMERA_READS, False, BOOL)
        if path != active:
            write_and_wait(frames, {STAGE_INFO}, _ACTIVE_SETTINGS, path, STRING)
    elif path not in authored and (product := _tiled_product(frames)):
        raise RuntimeError(
            f"ovrtx 0.7 would mix up the cameras of {product!r}, and the scene was sealed too early for this writer to "
            f"prevent it. Add `bool {GPU_CAMERA_READS} = false` to the RenderSettings prim that the scene's "
            f"{_ACTIVE_SETTINGS} names, or let writer.commit() seal the frame that loads the scene."
        )


def _tiled_product(frames: Frames) -> str | None:
    for path in paths_where(frames.stage, kind="RenderProduct"):
        try:
            if len(read_by_path(frames.stage, [path], "camera").get(path, ())) > 1:
                return path
        except RuntimeError as error:
            if not has_code(error, "WRITE_FLOOR_VIOLATION"):
                raise
            return path  # its cameras have just been set, and cannot be counted
    return None
