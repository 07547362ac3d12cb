"""Test out-of-memory verdicts on a real GPU. Some tests fill the card for a few seconds, so run no other GPU work.

Set ``OVRTX_DEVICE_KEEP_REPORTS`` to a folder to keep the reports.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import warp as wp

from tests.oom.machine import GIB
from tests.processes import child_environment, python

pytestmark = [pytest.mark.gpu, pytest.mark.slow]  # slow also keeps it out of make test's parallel run

SCENARIOS = Path(__file__).with_name("gpu_scenarios.py")


def needs(*prefixes):
    installed = [(package.name or "").lower().replace("_", "-") for package in importlib.metadata.distributions()]
    missing = [prefix for prefix in prefixes if not any(name.startswith(prefix) for name in installed)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} is not installed")


needs_the_cuda_extra = needs("cuda-bindings", "nvidia-ml-py")
needs_a_memory_map = pytest.mark.skipif(sys.platform != "linux", reason="this system has no /proc/self/maps")


def report_of(scenario, folder):
    """Run a scenario and return its JSON report. All output is printed, so that pytest shows it on a failure."""
    done = python(SCENARIOS, scenario, cwd=folder)
    print(done.stdout, done.stderr, *(path.read_text(encoding="utf-8") for path in folder.glob("*.txt")), sep="\n")
    if keep := os.environ.get("OVRTX_DEVICE_KEEP_REPORTS"):
        os.makedirs(keep, exist_ok=True)
        for path in folder.glob("oom-*"):
            shutil.copy(path, Path(keep, scenario + path.suffix))
    assert "still usable: [1, 1]" in done.stdout
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text())


@needs_the_cuda_extra
def test_a_request_larger_than_the_card_is_reported_as_too_large(tmp_path):
    report = report_of("too_large", tmp_path)
    gpu = report["gpu"]
    assert report["verdict"]["code"] == "request_too_large"
    assert "out of memory" in report["failure"]["native_error"]
    assert report["unanswered"] == gpu["errors"] == {}
    assert (gpu["source"], gpu["uuid"]) == ("cuda-bindings", wp.get_device("cuda:0").uuid)
    assert gpu["current_context"] > 0
    assert 0 < gpu["free_bytes"] < gpu["total_bytes"]
    assert gpu["pools"]["current"]["handle"] == gpu["pools"]["default"]["handle"] > 0
    assert [card["source"] for card in report["cards"] if card["uuid"] == gpu["uuid"]] == ["nvml"]


def test_without_the_cuda_extra_the_report_uses_warp_and_nvidia_smi(tmp_path):
    report = report_of("too_large_without_the_cuda_extra", tmp_path)
    assert (report["verdict"]["code"], report["gpu"]["source"]) == ("request_too_large", "warp")
    if shutil.which("nvidia-smi"):
        assert sorted(report["unanswered"]) == ["cuda-bindings", "nvml"]
        assert [card["source"] for card in report["cards"] if card["uuid"] == report["gpu"]["uuid"]] == ["nvidia-smi"]


@pytest.mark.parametrize(
    "library", [pytest.param("torch", marks=pytest.mark.torch), pytest.param("cupy", marks=needs("cupy"))]
)
def test_an_oversized_torch_or_cupy_request_is_reported_as_too_large(tmp_path, library):
    report = report_of(f"too_large_for_{library}", tmp_path)
    assert report["verdict"]["code"] == "request_too_large"
    assert report["failure"]["requested_bytes"] == pytest.approx(2 * report["gpu"]["total_bytes"], rel=0.01)


@needs("cuda-core")
def test_an_oversized_cuda_core_request_is_reported_as_unused_memory_in_the_pool(tmp_path):
    report = report_of("too_large_for_cuda_core", tmp_path)
    assert report["failure"]["type"].startswith("cuda.core")
    assert (report["failure"]["memory"], report["verdict"]["code"]) == ("gpu", "this_process")
    assert "unused in its pool" in report["verdict"]["summary"]


@needs_the_cuda_extra
@needs_a_memory_map
def test_a_card_filled_by_another_process_is_attributed_to_it(tmp_path, tmp_path_factory):
    with subprocess.Popen(
        [sys.executable, SCENARIOS, "hold"],
        cwd=tmp_path_factory.mktemp("holder"),
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as holder:
        try:
            assert any(line.startswith("holding") for line in holder.stdout), "the second process did not fill the card"
            report = report_of("half_the_card", tmp_path)
        finally:
            holder.kill()
    assert report["verdict"]["code"] == "other_process"
    assert report["gpu"]["mapped_bytes"] < 2 * GIB


@needs_the_cuda_extra
@needs_a_memory_map
@pytest.mark.parametrize("scenario", ["own_pool", "own_plain_allocations"])
def test_a_card_filled_by_the_failing_process_is_attributed_to_it(tmp_path, scenario):
    report = report_of(scenario, tmp_path)
    assert report["verdict"]["code"] == "this_process"
    assert report["gpu"]["mapped_bytes"] >= 0.95 * report["failure"]["requested_bytes"]


@needs_the_cuda_extra
def test_a_capped_pool_on_a_card_with_free_memory_is_reported_as_a_pool_failure(tmp_path):
    report = report_of("capped_pool", tmp_path)
    assert report["verdict"]["code"] == "pool_or_address_space"
    assert report["gpu"]["pools"]["current"]["handle"] != report["gpu"]["pools"]["default"]["handle"]


def test_an_allocation_forbidden_during_graph_capture_is_not_reported(tmp_path):
    done = python(SCENARIOS, "during_capture", cwd=tmp_path)
    print(done.stdout, done.stderr)
    assert "Failed to allocate" in done.stderr
    assert list(tmp_path.glob("oom-*")) == []
