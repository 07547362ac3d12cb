"""World matrices and visibility, which ovstage derives only when some transform is written."""

from __future__ import annotations

import numpy as np

from ovrtx_device.stage._attributes import USUAL_TYPES, XFORM
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_host_values
from ovrtx_device.stage._prims import Prims, has_opened_usd


def refresh_hierarchy(frames: Frames) -> None:
    """Write the identity to the root, which has that already. ``compute_hierarchy`` would leave visibility as it is."""
    if has_opened_usd(frames.stage):
        with Prims(frames.stage, ("/",)) as root:
            write_host_values(frames, root, XFORM, [np.eye(4)], USUAL_TYPES[XFORM]).wait()
    frames.shared.needs_hierarchy = False
