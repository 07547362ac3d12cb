"""``--check-gpus``, in a pytest of its own."""

import pytest

from tests.processes import python, story

# Without a GPU the run's conftest puts the simulated driver underneath, before the plugin starts its check.
PRETEND = """
import pytest
from ovrtx_device.testing._checker import api
from ovrtx_device.testing.plugin import _checked
from tests.testing.checker.machines import simulated_machine

@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    block = simulated_machine()
    machine = block.__enter__()
    config.add_cleanup(lambda: block.__exit__(None, None, None))
    api.Cuda, _checked.why_there_is_no_gpu = lambda: machine.cuda, lambda: None
"""
TESTS = """
import pytest, warp as wp
from ovrtx_device.testing._ordering.watcher import running_watcher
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
    running_watcher().tracker.left_open["it"] = ("a mapping", user_site(), "Unmap it.")
"""


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    (tmp_path / "conftest.py").write_text(PRETEND * (request.param == "simulated"))
    (tmp_path / "test_it.py").write_text(TESTS)
    plugin = ("-m", "pytest", "-p", "ovrtx_device.testing.plugin", "--check-gpus")
    return lambda *options: python(*plugin, *options, cwd=tmp_path)


@pytest.mark.slow
def test_a_finding_fails_each_test_that_causes_it(run):
    result = run("-k", "copy")
    assert result.returncode == 1, story(result)
    for text in ("2 failed, 1 passed", "test_copy[wrong_again]", "Race on the buffer", "race, 2 times", "Watched:"):
        assert text in result.stdout, story(result)


@pytest.mark.slow
def test_an_accepted_finding_fails_nothing(run):
    result = run("-k", "copy", "--check-gpus-accept", "# known")
    assert result.returncode == 0, story(result)
    assert "0 findings, and 1 accepted" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_finding_outside_any_test_fails_the_run(run, workers):
    result = run("-k", "leak", "-n", workers)
    assert result.returncode == 1, story(result)
    assert "Left open at the end of the check: a mapping" in result.stdout


def test_with_no_gpu_the_option_is_an_error(tmp_path):
    arguments = ("-m", "pytest", "-p", "ovrtx_device.testing.plugin", "--check-gpus")
    result = python(*arguments, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no GPU to watch" in result.stderr
