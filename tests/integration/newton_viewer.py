"""Drives Newton's own RTX viewer for a few frames, without a window, on a real GPU or a simulated one.

As a program it uses real ovstage and the ovrtx double, so it can be given to ``ovrtx-device check``:

    python -m tests.integration.newton_viewer [warp | non-blocking | default]
"""

import sys

import warp as wp

from ovrtx_device.testing import ovrtx_doubles
from tests.gpu_support import STREAMS

OVRTX = "0.6"  # the oldest that Newton 1.9 supports


def drive_viewer(doubles, device, stream="warp", *, frames=3, async_rendering=True):
    """Show a box at height 1, 2, 3... Returns, for each frame, its height in the stage and one value of the picture."""
    import newton

    with wp.ScopedDevice(device):
        builder = newton.ModelBuilder()
        builder.add_shape_box(builder.add_body())
        model = builder.finalize()
        state, seen = model.state(), []
        viewer = newton.viewer.ViewerRTX(width=16, height=8, headless=True, async_rendering=async_rendering)
        try:
            viewer.set_model(model)
            wp.synchronize_device()
            with wp.ScopedStream(STREAMS[stream](device)):
                for frame in range(1, frames + 1):
                    state.body_q.fill_(wp.transform((0, 0, frame), wp.quat_identity()))
                    viewer.begin_frame(frame / 60)
                    viewer.log_state(state)
                    viewer.end_frame()
                    [height] = [float(doubles.committed(path, "omni:xform")[3, 2]) for path in viewer._prim_paths]
                    seen.append((height, int(viewer.get_frame().numpy().max())))
        finally:
            wp.synchronize_device()
            viewer.close()
    return seen


if __name__ == "__main__":
    wp.config.log_level = wp.LOG_WARNING
    with ovrtx_doubles(OVRTX) as doubles:
        print(drive_viewer(doubles, wp.get_device("cuda:0"), *sys.argv[1:]))
