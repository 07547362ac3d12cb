"""Tests ``--check-gpus`` and ``--simulate-gpus`` by running pytest in a subprocess."""

import os
import re

import pytest

from tests.cli.test_check import PRETEND as PRETEND_GPUS
from tests.processes import child_environment, python, story

PYTEST = ["-m", "pytest", "-p", "ovrtx_device.testing.plugin", "-p", "no:benchmark", "-W", "error"]
PRETEND = PRETEND_GPUS + "api.why_there_is_no_gpu = lambda: None"
TESTS = """
import pytest, warp as wp
from ovrtx_device.testing._ordering.watcher import running_watcher
from ovrtx_device.testing._simulation.running import running_driver
from ovrtx_device.testing._ordering.sites import user_site
from tests.gpu_support import non_blocking_stream

@pytest.mark.parametrize("case", ["wrong", "right", "wrong_again"])
def test_copy(case):
    a, b, side = wp.zeros(8), wp.zeros(8), non_blocking_stream(wp.get_device())
    wp.synchronize()
    wp.copy(a, b, stream=side)  # known
    if case == "right":
        wp.synchronize_stream(side)
    wp.copy(b, a)
    wp.synchronize()

def test_leak():
    wp.init()
    (running_watcher() or running_driver()).tracker.left_open["it"] = ("a mapping", user_site(), "Unmap it.")
"""
NESTED = """
import ovrtx, pytest, warp as wp
from ovrtx_device.testing import NotModelledError, SimulationError, ovrtx_doubles, simulated_gpus
from tests.testing.kernels import fill

KEPT, VERSION = wp.ones(4, device="cuda:1"), ovrtx.__version__

def test_fixtures(simulated, doubles):
    assert simulated.devices[1] is wp.get_device("cuda:1") is not KEPT.device
    assert doubles.calls() == []
    pytest.raises(NotModelledError, wp.timing_begin)

def test_a_fault_on_purpose():
    with pytest.raises(SimulationError, match="Wrong device"), simulated_gpus(3), ovrtx_doubles("0.4"):
        assert ovrtx.__version__.startswith("0.4")
        wp.launch(fill, 4, [wp.zeros(4, device="cuda:2"), 1.0])

@pytest.mark.parametrize("again", range(2))
def test_the_run_goes_on(again):
    assert (KEPT.numpy().sum(), ovrtx.__version__) == (4, VERSION)
    ovrtx.Renderer().destroy()
"""


@pytest.fixture(params=["--simulate-gpus", "check --simulate", "watched", pytest.param("real", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "pretend").mkdir()
    (tmp_path / "pretend" / "sitecustomize.py").write_text(PRETEND * (request.param == "watched"))
    path = os.pathsep.join([str(tmp_path / "pretend"), child_environment()["PYTHONPATH"]])
    command = {
        "--simulate-gpus": [*PYTEST, "--simulate-gpus", "2"],
        "check --simulate": ["-m", "ovrtx_device", "check", "--simulate", "2", *PYTEST],
    }.get(request.param, [*PYTEST, "--check-gpus"])

    def run_pytest(*options):
        result = python(*command, *options, cwd=tmp_path, PYTHONPATH=path)
        result.stdout += result.stderr
        return result

    return run_pytest


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_finding_fails_each_test_that_causes_it(run, workers):
    result = run("-k", "copy", "-n", workers)
    assert result.returncode == 1, story(result)
    for text in ("2 failed, 1 passed", "test_copy[wrong_again]", "Race on the buffer", "race, 2 times", "Watched:"):
        assert text in result.stdout, story(result)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--check-gpus-accept", "# known"], ["--check-gpus-accept-file=known.txt", "-n1"]])
def test_an_accepted_finding_fails_nothing(run, options, tmp_path):
    (tmp_path / "known.txt").write_bytes(b"\xef\xbb\xbf# known \r\n\r\n")
    result = run("-k", "copy", *options)
    assert result.returncode == 0, story(result)
    assert "0 findings, and 1 accepted" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_finding_outside_any_test_fails_the_run(run, workers):
    result = run("-k", "leak", "-n", workers)
    assert result.returncode == 1, story(result)
    assert re.search("Left open at the end of the (check|simulation): a mapping", result.stdout)


def test_with_no_gpu_the_option_is_an_error(tmp_path):
    arguments = ("-m", "pytest", "-p", "ovrtx_device.testing.plugin", "--check-gpus")
    result = python(*arguments, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no GPU to watch" in result.stderr


def test_a_missing_accept_file_is_one_message_and_status_2(tmp_path):
    result = python(*PYTEST, "--simulate-gpus", "2", "--check-gpus-accept-file", "gone.txt", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), story(result)
    assert "'gone.txt'" in result.stderr


@pytest.mark.slow
@pytest.mark.ovstage
@pytest.mark.parametrize("run", ["--simulate-gpus", "check --simulate"], indirect=True)
def test_a_tests_own_simulation_and_doubles_work_inside_a_simulated_run(run, tmp_path):
    (tmp_path / "conftest.py").write_text("import warp as wp\nassert wp.get_cuda_device_count() == 2")
    (tmp_path / "test_it.py").write_text(NESTED)
    result = run()
    assert result.returncode == 0, story(result)
    assert "4 passed" in result.stdout
    assert "wp.timing_begin, refused as not modelled" in result.stdout
