"""Newton's RTX viewer and its own tests, unchanged, with real ovstage and the ovrtx double."""

import json

import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.integration.newton_viewer import OVRTX, drive_viewer
from tests.processes import python, story
from tests.support import needs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ovstage,
    *(needs(name) for name in ("newton", "pxr")),
]

THREE_FRAMES = [(1, 1), (2, 2), (3, 3)]
# Each looks for the scene's shapes or colours in the picture, which only ovrtx itself can draw.
NEED_REAL_PIXELS = {
    "test_headless_frame_capture",
    "test_moving_scene_capture_stays_frozen_until_resume",
    "test_runtime_mesh_textures",
    "test_runtime_shape_colors",
    "test_runtime_shape_opacities",
}


@needs("imageio_ffmpeg", "imageio-ffmpeg")
def test_newtons_viewer_tests_pass_on_simulated_gpus_unless_they_need_real_pixels():
    result = python("-m", "tests.integration.newton_viewer_suite")
    assert result.returncode == 0, story(result)
    problems = json.loads(result.stdout.splitlines()[-1])
    assert len(problems) >= 56
    assert {name for name, found in problems.items() if found} == NEED_REAL_PIXELS, problems
    assert {problem["kind"] for name in NEED_REAL_PIXELS for problem in problems[name]} == {"assertion"}, problems


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("async_rendering", [False, True])
def test_on_warps_own_stream_the_viewer_shows_each_frame_with_no_findings(gpu, async_rendering):
    with simulated_gpus(2) as gpus, ovrtx_doubles(OVRTX) as doubles:
        assert drive_viewer(doubles, gpus.devices[gpu], async_rendering=async_rendering) == THREE_FRAMES


@pytest.mark.gpu
def test_the_viewer_shows_each_frame_on_a_real_gpu():
    with ovrtx_doubles(OVRTX) as doubles:
        assert drive_viewer(doubles, wp.get_device("cuda:0")) == THREE_FRAMES


@pytest.mark.parametrize(
    ("stream", "finding"),
    [
        # The viewer passes Warp's raw stream handle. For the default stream that is 0, which ovstage treats as no
        # fence.
        ("default", r"ovstage's write of 'omni:xform' \(cuda_stream=0,.*viewer_rtx\.py:\d+: self\._ovstage\.write_"),
        # The viewer maps the image with no sync_stream, so only the default stream waits for the render.
        ("non-blocking", r"ovrtx's render, for map\(sync_stream=None\).*viewer_rtx\.py:\d+: wp\.copy"),
    ],
)
@pytest.mark.filterwarnings("ignore:The renderer was destroyed with a live mapping")  # held by the traceback
def test_on_a_default_or_non_blocking_stream_the_viewer_has_a_race(stream, finding):
    with (
        pytest.raises(SimulationError, match=f"(?s)^Race.*{finding}"),
        simulated_gpus() as gpus,
        ovrtx_doubles(OVRTX) as doubles,
    ):
        drive_viewer(doubles, gpus.devices[0], stream)


def test_the_viewer_does_not_set_ovrtxs_active_cuda_gpus():
    with simulated_gpus(2) as gpus, ovrtx_doubles(OVRTX) as doubles:
        drive_viewer(doubles, gpus.devices[1], frames=1)
    assert [call.arguments["config"].active_cuda_gpus for call in doubles.calls("Renderer")] == [None]
