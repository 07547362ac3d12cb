"""Run Isaac Lab's installed OVRTX renderer, unchanged, with the doubles, on simulated GPUs and on a real GPU."""

import contextlib
import importlib
import importlib.util
import re
import warnings

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.gpu_support import STREAMS
from tests.integration.isaac_lab import PATHS, Pixels, running
from tests.processes import python, story
from tests.support import held, needs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ovstage,
    pytest.mark.torch,
    needs("isaaclab"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),  # Isaac Lab's use of it, on import
]

VERSION = "0.5.1"  # the release that Isaac Lab 3.0 pins
COLORED = {"colorize_semantic_segmentation": True, "colorize_instance_segmentation": True}
SEGMENTATION = [("semantic_segmentation", "instance_segmentation")]


@pytest.fixture(autouse=True)
def faults():
    """Imports Isaac Lab outside any simulation, because it wraps whichever ``wp.to_torch`` exists at import."""
    with ovrtx_doubles(VERSION):
        return importlib.import_module("tests.integration.isaac_lab_faults")


@contextlib.contextmanager
def simulated(path, stream, renderer_type=None, current="cuda:0", **options):
    """A lab on cuda:1, while another GPU is Warp's current one."""
    with simulated_gpus(2) as gpus, ovrtx_doubles(VERSION, pixels=Pixels()) as doubles:
        device = gpus.devices[1]
        with (
            wp.ScopedStream(STREAMS[stream](device)),
            wp.ScopedDevice(current),
            running(doubles, device, path, renderer_type, **options) as lab,
        ):
            yield lab


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("path", PATHS)
def test_whole_frames_have_the_right_values_and_no_findings(path, stream):
    with simulated(path, stream) as lab:
        frames = lab.run(4)
    lab.check(frames)
    assert (len(frames[-1].scene), len(frames[-1].images)) == (48, 12)


@pytest.mark.parametrize("path", PATHS)
def test_reading_images_after_a_stream_wait_gives_no_findings(path, monkeypatch):
    monkeypatch.setenv("ISAAC_LAB_OVRTX_DISABLE_LINUX_CUDA_CPU_SYNC", "1")
    with simulated(path, "non-blocking") as lab:
        frames = lab.run(4)
    lab.check(frames)
    assert lab.doubles.calls("MappedRenderVar.wait") == []


def test_the_real_stage_holds_what_was_recorded():
    with simulated("ovstage", "non-blocking") as lab:
        lab.run(3)
        for (path, attribute), expected in lab.expected_scene(3).items():
            (found,) = held(lab.renderer.backend.stage, [path], attribute)
            np.testing.assert_allclose(found, np.ravel(expected), atol=1e-5)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("path", PATHS)
def test_colored_segmentation_has_the_color_of_each_id(path, stream):
    from isaaclab.renderers.segmentation_colors import random_color_from_id

    with simulated(path, stream, outputs=SEGMENTATION, **COLORED) as lab:
        frame = lab.run(3)[-1]
    for key, ids in lab.expected_images(frame.number).items():
        assert frame.images[key].reshape(-1, 4).tolist() == [list(random_color_from_id(int(id))) for id in ids.flat]


@pytest.mark.parametrize("path", PATHS)
def test_materials_are_written_while_their_gpu_is_current(path):
    with simulated(path, "non-blocking", current="cuda:1", materials=True) as lab:
        frames = lab.run(4)
    lab.check(frames)
    assert sum(attribute == "inputs:diffuseColor" for _, attribute in frames[-1].scene) == 3


def test_materials_fail_while_another_gpu_is_current():
    """Isaac Lab 3.0.0 has a bug: it creates an event on the materials' GPU, and records it on the current GPU."""
    said = "Event from device cuda:1 cannot be recorded on stream from device cuda:0"
    with pytest.raises(RuntimeError, match=said), simulated("bindings", "warp", materials=True) as lab:
        lab.run(1)


@pytest.mark.parametrize("path", PATHS)
def test_cameras_can_be_added_and_removed_between_frames(path):
    with simulated(path, "non-blocking", outputs=[("rgb",)]) as lab:
        lab.run(3)
        lab.add_camera("Wrist", ("depth",))
        lab.run(1, look=False)
        wp.synchronize_stream(lab.device)
        lab.renderer.cleanup(lab.cameras.pop(0).render_data)
        (*_, frame), (wrist,) = lab.run(3, look=False), lab.cameras
    steps = 3 if path == "asynchronous" else 4
    assert np.array_equal(frame.images["Wrist", "depth"], wrist.expected_image("depth", steps))


# The renderer with a fault, its path and stream, and the report.
PLANTED = [
    ("WritesPosesWithNoFence", "bindings", "warp", r"^Race.*ovrtx's write of 'omni:xform' \(cuda_stream=None"),
    ("WritesPosesWithNoFence", "asynchronous", "warp", r"^Race.*ovrtx's write of 'omni:xform' \(cuda_stream=None"),
    ("PassesHandleZeroOn", "bindings", "default", r"^Race.*ovrtx's write of 'omni:xform'.*Fix: Handle 0"),
    ("WritesTheStageWithNoFence", "ovstage", "non-blocking", r"^Race.*ovstage's write of 'omni:xform'"),
    ("DropsACopyOfThePoses", "bindings", "non-blocking", r"^Freed while in use"),
    ("RefillsThePosesBeforeTheWait", "asynchronous", "warp", r"^Race.*read by ovrtx's write.*Fix: Wait for the"),
    ("ReadsBeforeTheRenderIsDone", "bindings", "warp", r"^Race.*written by ovrtx's render.*extract_all_tiles"),
    ("ReleasesAnImageWithNoFence", "ovstage", "warp", r"^Race.*extract_all_tiles.*ovrtx's reuse.*Fix: Pass stream="),
    ("ReleasesAnImageOnAStreamThatItKept", "bindings", "non-blocking", r"^Race.*reuse.*Fix: .*rather than keeping"),
    ("LeavesAnImageMapped", "bindings", "warp", r"^Left open.*the mapping of /RenderCamera_0/Vars/"),
    ("RendersOnGpuZero", "bindings", "warp", r"^Wrong device: the mapping of .*cuda:0\) is used on cuda:1"),
    ("NeverWaitsForItsLastStep", "asynchronous", "warp", r"^Left open.*the operation of Renderer.step_async"),
    ("WritesTheStageUnderAStep", "ovstage", "warp", r"^Step in flight: Stage.write_attribute"),
    ("TearsDownUnderAStep", "ovstage", "warp", r"^Step in flight: Renderer.destroy"),
]


@pytest.mark.parametrize(("name", "path", "stream", "report"), PLANTED, ids=[f"{c[0]}-{c[1]}" for c in PLANTED])
def test_a_planted_fault_is_reported(name, path, stream, report, faults):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # a renderer that fails half-way leaks
        with (
            pytest.raises(SimulationError, match=f"(?s){report}"),
            simulated(path, stream, getattr(faults, name)) as lab,
        ):
            lab.run(4)


@pytest.mark.parametrize(("name", "path"), [("Reads", "bindings"), ("StartsAStep", "ovstage")])
def test_the_base_classes_of_the_planted_faults_give_no_findings(name, path, faults):
    with simulated(path, "non-blocking", getattr(faults, name)) as lab:
        assert len(lab.run(4)) == 4


def test_a_planted_missing_seal_is_refused(faults):
    with pytest.raises(RuntimeError, match="seal it first"), simulated("ovstage", "warp", faults.ForgetsToSeal) as lab:
        lab.run(1)


@pytest.mark.parametrize(
    ("name", "path", "said"), [("LeaksABinding", "bindings", "'points', bound at"), ("LeaksAQuery", "ovstage", "quer")]
)
def test_a_planted_leak_warns(name, path, said, faults):
    with pytest.warns(ResourceWarning, match=said), simulated(path, "warp", getattr(faults, name)) as lab:
        lab.run(1)


@pytest.mark.parametrize("version", ["0.4", "0.6"])
def test_isaac_labs_renderer_runs_on_other_releases_of_ovrtx(version):
    program = f"""
import warp as wp
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.integration.isaac_lab import PATHS, Pixels, running

for path in PATHS:
    with simulated_gpus(2) as gpus, ovrtx_doubles({version!r}, pixels=Pixels()) as doubles:
        with wp.ScopedStream(gpus.non_blocking_stream("cuda:1")), running(doubles, gpus.devices[1], path) as lab:
            lab.check(lab.run(3))
    print(path, "is right")
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout.count("is right")) == (0, 3), story(done)


def test_isaac_labs_own_ovrtx_tests_pass(tmp_path):
    done = python("-m", "tests.integration.isaac_lab_suite", "-q", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    passed = re.search(r"(\d+) passed", done.stdout)
    assert done.returncode == 0 and passed and int(passed[1]) >= 140, story(done)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("path", PATHS)
def test_frames_have_the_right_values_on_a_delayed_real_gpu(path, stream):
    device = wp.get_device("cuda:0")
    with (
        ovrtx_doubles(VERSION, pixels=Pixels()) as doubles,
        wp.ScopedStream(STREAMS[stream](device), sync_exit=True),
        running(doubles, device, path, materials=True) as lab,
    ):
        lab.check(lab.run(4, late=True))
