"""Runs unchanged programs under the checker, which must give no false alarm and must find planted faults."""

import importlib
import importlib.util
import json
import re

import pytest
import warp as wp

from ovrtx_device.testing import ovrtx_doubles
from tests.gpu_support import STREAMS, delay
from tests.processes import ROOT, python, story
from tests.support import needs
from tests.testing import kernels
from tests.testing.checker.machines import Machine

pytestmark = pytest.mark.slow


def checked(tmp_path, *program):
    """The report of a program that must itself succeed."""
    result = python("-m", "ovrtx_device", "check", "--json", "report.json", *program, cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["program_status"], report["checker_fault"]) == (0, None), story(result)
    assert report["watched"]["Warp launches"] > 0
    return report


@pytest.mark.gpu
@pytest.mark.ovstage
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(["-m", "ovrtx_device", "demo", "--backend", "builtin"], id="demo-builtin"),
        pytest.param(["-m", "ovrtx_device", "demo", "--backend", "ovstage"], id="demo-ovstage"),
        pytest.param([ROOT / "examples" / "newton_stage.py", "--frames", "20"], id="newton", marks=needs("newton")),
    ],
)
def test_our_programs_raise_no_alarm(tmp_path, program):
    report = checked(tmp_path, *program)
    assert report["findings"] == []
    assert report["watched"]["ovstage and ovrtx accesses"] > 0


@pytest.mark.gpu
def test_our_gpu_tests_raise_no_alarm_outside_their_deliberate_races():
    """The checker's own tests start checks, which do not nest, and the out-of-memory tests need the whole card."""
    left_out = [
        f"--ignore=tests/{path}" for path in ("cli/test_check.py", "testing/checker", "testing/intercept", "oom")
    ]
    result = python("-m", "pytest", "--check-gpus", "-m", "gpu and not slow", "-n", 4, *left_out, cwd=ROOT)
    assert result.returncode == 0, story(result)
    assert "Warp launches" in result.stdout


@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.parametrize(
    ("module", "racing"),
    [
        ("interop.test_torch", set()),
        ("test_graph", set()),
        # Both fill arrays on the device's stream, and replay a graph on a new stream that does not wait for it.
        ("cuda.test_streams", {"test_event_external", "test_sort_cache_release_during_other_capture"}),
    ],
)
def test_warps_own_tests_raise_no_false_alarm(tmp_path, module, racing):
    report = checked(tmp_path, "-m", f"warp.tests.{module}")
    assert bool(report["findings"]) == bool(racing)
    for step in [step for finding in report["findings"] for step in finding["steps"]]:
        with open(step["file"], encoding="utf-8") as file:
            assert re.findall(r"^def (\w+)", "".join(file.readlines()[: step["line"]]), re.MULTILINE)[-1] in racing


@pytest.mark.gpu
@pytest.mark.parametrize("fenced", [True, False])
def test_the_race_in_warps_stream_tests_is_real(fenced):
    machine, stream = Machine(), wp.Stream("cuda:0")
    with wp.ScopedDevice(machine.device), machine.checked(*["race"] * (not fenced)):
        counts = wp.empty(1)
        delay(machine.device, 0)
        with wp.ScopedCapture() as capture:
            wp.launch(kernels.count, 1, [counts])
        wp.capture_launch(capture.graph)
        wp.synchronize()
        delay(machine.device, 50)
        counts.zero_()
        if fenced:
            stream.wait_stream(machine.device.stream)
        wp.capture_launch(capture.graph, stream=stream)
    assert counts.numpy()[0] == fenced


def isaac_lab(machine, path, stream, *kinds, renderer=None):
    with ovrtx_doubles("0.5.1"):  # it keeps the modules that it first imported
        faults = importlib.import_module("tests.integration.isaac_lab_faults")
    from tests.integration.isaac_lab import Pixels, running

    with (
        ovrtx_doubles("0.5.1", pixels=Pixels()) as doubles,
        machine.checked(*kinds) as report,
        wp.ScopedStream(STREAMS[stream](machine.device), sync_exit=True),
        running(doubles, machine.device, path, renderer and getattr(faults, renderer), materials=not renderer) as lab,
    ):
        frames = lab.run(4, look=False)
    if renderer is None:
        lab.check(frames)
    return report


@needs("isaaclab")
@pytest.mark.ovstage
@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "ignore::ResourceWarning")
class TestIsaacLab:
    @pytest.mark.parametrize("stream", STREAMS)
    @pytest.mark.parametrize("path", ["bindings", "asynchronous", "ovstage"])
    def test_its_renderer_raises_no_alarm(self, machine, path, stream):
        assert isaac_lab(machine, path, stream).watched["ovstage and ovrtx accesses"] > 40

    @pytest.mark.parametrize(
        ("renderer", "path", "stream", "kinds"),
        [
            ("WritesPosesWithNoFence", "bindings", "warp", ["default-stream-order"]),
            ("PassesHandleZeroOn", "bindings", "default", ["default-stream-order"]),
            ("WritesTheStageWithNoFence", "ovstage", "non-blocking", ["default-stream-order"]),
            ("DropsACopyOfThePoses", "bindings", "non-blocking", ["freed-in-use"]),
            ("RefillsThePosesBeforeTheWait", "asynchronous", "warp", ["race"]),
            ("ReadsBeforeTheRenderIsDone", "bindings", "warp", ["race"]),
            ("ReleasesAnImageOnAStreamThatItKept", "bindings", "non-blocking", ["race"]),
        ],
    )
    def test_a_planted_fault_is_found(self, machine, renderer, path, stream, kinds):
        assert isaac_lab(machine, path, stream, *kinds, renderer=renderer).findings


@needs("newton")
@pytest.mark.ovstage
@pytest.mark.parametrize(
    ("stream", "kinds", "calls"),
    [
        ("warp", [], []),
        ("default", ["default-stream-order"], ["cuda_stream=0", "unmap(event=None, stream=0)"]),
        ("non-blocking", ["race"], ["sync_stream=None"]),
    ],
)
def test_newtons_viewer_is_clean_on_warps_stream_and_unfenced_on_others(machine, stream, kinds, calls):
    from tests.integration.newton_viewer import OVRTX, drive_viewer

    with ovrtx_doubles(OVRTX) as doubles, machine.checked(*kinds) as report:
        drive_viewer(doubles, machine.device, stream)
    assert all(any(call in str(finding) for finding in report.findings) for call in calls)
    assert all(any(site.file.endswith("viewer_rtx.py") for _, site in finding.steps) for finding in report.findings)
