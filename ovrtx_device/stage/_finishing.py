"""The checks and extra writes that complete a frame before it is sealed."""

from __future__ import annotations

import numpy as np

from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device.stage._attributes import USUAL_TYPES, XFORM
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._geometry import prepare_moved_geometry, require_fitting_lengths, require_movable_instances
from ovrtx_device.stage._host_writes import write_host_values
from ovrtx_device.stage._prims import Prims, has_opened_usd
from ovrtx_device.stage._render_settings import settle_render_settings


def finish_frame(frames: Frames, *, is_commit: bool) -> None:
    """Check and complete the open frame. Returns at once if the frame has only moved existing prims or points."""
    shared = frames.shared
    must_check = is_commit and shared.shapes.unchecked
    if not (must_check or shared.shapes.moved or shared.needs_render_settings or _is_hierarchy_stale(frames)):
        return
    with HeldInterrupts():
        if not is_commit and not frames.has_unsealed_changes():
            return  # a write now would begin a frame, and ovrtx does not step while one is unsealed
        frames.require_open_ordinal()
        require_movable_instances(frames)
        if must_check:
            require_fitting_lengths(frames)
        prepare_moved_geometry(frames)
        if shared.needs_render_settings:
            settle_render_settings(frames)
        if _is_hierarchy_stale(frames):
            _refresh_hierarchy(frames)


def _is_hierarchy_stale(frames: Frames) -> bool:
    return frames.shared.needs_hierarchy or frames.shared.has_unapplied_flags


def _refresh_hierarchy(frames: Frames) -> None:
    """Write the identity to the root's transform, which makes ovstage update world matrices and visibility.

    A write of any transform triggers that update. ``compute_hierarchy`` would not update visibility.
    """
    if has_opened_usd(frames.stage):
        with Prims(frames.stage, ("/",)) as root:
            write_host_values(frames, root, XFORM, [np.eye(4)], USUAL_TYPES[XFORM]).wait()
    frames.shared.needs_hierarchy = frames.shared.has_unapplied_flags = False
