"""One mistake is one finding, two mistakes are two, and each names the program's own line."""

import contextlib
import importlib.util

import pytest
import warp as wp

from ovrtx_device.testing import simulated_gpus
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._checker.summary import summary_of
from ovrtx_device.testing._ordering.tracker import running_tracker
from tests.testing.kernels import add_one, fill

ENGINE = """
import warp as wp
from tests.testing.kernels import add_one, fill

def step(a, b):
    solve(a, b)
    scratch = wp.zeros(4)
    wp.launch(add_one, 4, [b, scratch])
    a.zero_()

def solve(a, b):
    wp.launch(fill, 4, [a, 1.0])
    wp.launch(add_one, 4, [a, b])
"""


@contextlib.contextmanager
def reported(*accept):
    report = Report(accept, simulated=2)
    with simulated_gpus(2) as gpus:
        running_tracker().findings.listener = report.add_finding
        report.side = gpus.non_blocking_stream(0)
        yield report


@pytest.fixture(params=["site-packages", "project"])
def engine(request, tmp_path):
    (path := tmp_path / request.param / "engine.py").parent.mkdir()
    path.write_text(ENGINE)
    spec = importlib.util.spec_from_file_location("engine", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def on_second_gpu():
    return [wp.zeros(4, device="cuda:1") for _ in range(2)]


def test_a_call_without_scoped_device_is_one_finding_that_names_the_call_first(engine):
    with reported() as report:
        for _ in range(2):
            engine.step(*on_second_gpu())  # no ScopedDevice
    (finding,) = report.findings
    lines = str(finding).splitlines()
    assert lines[1].startswith(f"  in {__file__}") and lines[1].endswith("# no ScopedDevice")
    assert [line.rpartition(": ")[2] for line in lines[2:4]] == ["solve(a, b)", "wp.launch(fill, 4, [a, 1.0])"]
    assert {kind for kind, _ in finding.echoes} >= {"wrong-device", "race"}
    assert "It also causes faults at" in summary_of(report.as_json())


def test_accepting_one_call_does_not_hide_the_same_fault_in_another(engine):
    with reported("# known") as report:
        engine.solve(*on_second_gpu())  # known
        assert report.findings == []
        engine.solve(*on_second_gpu())  # new
    (finding,) = report.findings
    assert "# new" in str(finding)


def test_two_launches_with_no_device_are_two_findings():
    with reported() as report:
        wp.launch(add_one, 4, on_second_gpu())
        wp.launch(add_one, 4, on_second_gpu())
    assert [finding.kind for finding in report.findings] == ["wrong-device"] * 2


@pytest.mark.parametrize("waits_missing", [1, 2])
def test_each_missing_wait_is_one_finding(waits_missing):
    with reported() as report:
        a, b, c, out = (wp.zeros(4) for _ in range(4))
        for _ in range(2):
            wp.synchronize()
            wp.launch(fill, 4, [a, 1.0], stream=report.side)
            wp.launch(fill, 4, [b, 1.0], stream=report.side)
            wp.launch(add_one, 4, [a, out])
            wp.launch(add_one, 4, [b, out])
            if waits_missing == 2:
                wp.launch(fill, 4, [c, 1.0], stream=report.side)
                wp.launch(add_one, 4, [c, out])
        del a, b
        wp.synchronize()
    assert [(finding.kind, finding.count) for finding in report.findings] == [("race", 2)] * waits_missing
