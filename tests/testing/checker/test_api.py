"""Tests what ``checked_gpus`` raises, reports and refuses, and that its own errors do not stop the program."""

import contextlib
import gc
import os
import sys
from unittest import mock

import pytest
import warp as wp
from warp._src import context, types

from ovrtx_device.testing import SimulationError, checked_gpus, simulated_gpus
from ovrtx_device.testing._checker import api, warp_work
from ovrtx_device.testing._intercept.imports import when_imported
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.tracker import Tracker
from ovrtx_device.testing._ordering.watcher import running_watcher
from tests.gpu_support import non_blocking_stream
from tests.processes import python, story
from tests.testing import kernels


@pytest.fixture
def gpu(machine, monkeypatch):
    """A machine that ``checked_gpus`` takes for a real one."""
    if not machine.is_real:
        monkeypatch.setattr(api, "running_tracker", lambda: None)
    if machine.cuda:
        monkeypatch.setattr(api, "Cuda", lambda: machine.cuda)
    return machine.device


def race(device):
    a, b, side = wp.zeros(8), wp.zeros(8), non_blocking_stream(device)
    wp.synchronize()
    wp.launch(kernels.fill, 8, [a, 1.0], stream=side)  # the known one
    wp.copy(b, a)
    wp.synchronize()
    return a.numpy().tolist()


KNOWN = race.__code__.co_firstlineno + 3


def test_a_race_is_raised_only_after_the_block_has_finished(gpu):
    with pytest.raises(SimulationError, match="Race on") as caught, checked_gpus() as report:
        values = race(gpu)
    assert values == [1] * 8
    assert "Watched: Warp copies and fills" in caught.value.__notes__[-1]
    (finding,) = report["findings"]
    assert (report["version"], finding["kind"], finding["count"]) == (1, "race", 1)
    assert [(step["file"], step["line"]) for step in finding["steps"]] == [(__file__, KNOWN), (__file__, KNOWN + 1)]


def test_the_blocks_own_exception_propagates_with_the_finding_as_a_note(gpu):
    with pytest.raises(KeyError) as caught, checked_gpus():
        race(gpu)
        raise KeyError
    assert caught.value.__notes__[0].startswith("Race on")


@pytest.mark.parametrize(
    ("text", "accepted"),
    [
        (f"test_api.py:{KNOWN}", True),
        (f" checker/test_api.py:{KNOWN + 1} ", True),
        ("# the known one", True),
        ("wp.copy(b, a)", True),
        (f"test_api.py:{KNOWN // 10}", False),
        (f"api.py:{KNOWN}", False),
        (".*", False),
    ],
)
def test_accepting_a_known_finding(gpu, text, accepted):
    with contextlib.nullcontext() if accepted else pytest.raises(SimulationError), checked_gpus(accept=text) as report:
        race(gpu)
    assert [finding["accepted_by"] for finding in report["accepted"]] == [text] * accepted
    assert len(report["findings"]) == (not accepted)


@pytest.mark.parametrize("text", ["", " ", 12])
def test_an_empty_text_would_accept_everything_and_is_refused(text):
    with pytest.raises(ValueError, match="name one of its lines"), checked_gpus(accept=[text]):
        pass


def test_checked_gpus_raises_without_a_gpu(monkeypatch):
    monkeypatch.setattr(wp, "is_cuda_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs a GPU.*simulated_gpus"), checked_gpus():
        pass


def test_checked_gpus_raises_inside_a_simulation():
    with simulated_gpus(), pytest.raises(RuntimeError, match="checked already"), checked_gpus():
        pass


def test_checks_do_not_nest(gpu):
    with checked_gpus(), pytest.raises(RuntimeError, match="do not nest"), checked_gpus():
        pass


@pytest.mark.gpu
def test_a_check_ignores_the_work_of_a_nested_simulation():
    with checked_gpus() as report, pytest.raises(SimulationError), simulated_gpus() as gpus:
        race(gpus.devices[0])
    assert not report["watched"]


@pytest.mark.parametrize("collecting", [True, False])
def test_the_patches_and_the_gc_state_are_restored_after_a_check(gpu, collecting):
    def state():
        return context.runtime.core, dict(vars(types.array)), sys.meta_path[:], gc.isenabled()

    (gc.enable if collecting else gc.disable)()
    try:
        before = state()
        with pytest.raises(KeyError), checked_gpus():
            assert state()[0] is not before[0]
            race(gpu)
            raise KeyError
        assert state() == before
    finally:
        gc.enable()


def test_a_fault_in_the_checker_stops_the_checking_and_not_the_program(gpu, monkeypatch):
    freed = Tracker.freed

    def fail(tracker, buffer):
        return freed(tracker, buffer) if tracker.findings.subject == "simulation" else 1 / 0

    monkeypatch.setattr(Tracker, "freed", fail)
    with pytest.raises(RuntimeError, match=r"checker failed.*ZeroDivisionError.*warp 1\."), checked_gpus() as report:
        wp.zeros(1)
        values = race(gpu)
    assert values == [1] * 8
    assert report["checker_fault"]
    assert not report["findings"]


def test_no_finalizer_runs_in_the_middle_of_the_bookkeeping(gpu):
    with checked_gpus():
        assert running_watcher().tell(gc.isenabled) is False
        assert gc.isenabled()


def test_a_kernel_that_cannot_be_read_is_named_and_the_check_goes_on(gpu, monkeypatch):
    monkeypatch.setattr(warp_work, "plan_of", lambda kernel: 1 / 0)
    with checked_gpus() as report:
        race(gpu)
    assert report["not_seen"][0].startswith("kernel fill, whose source could not be read")


def test_a_warp_without_the_known_hooks_gets_a_message(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(context.runtime, "core", object())
        with pytest.raises(RuntimeError, match=r"wp_cuda_launch_kernel.*does not know"), checked_gpus():
            pass


def test_the_report_names_an_untested_warp_and_libraries_unseen_without_cupti(machine, gpu, monkeypatch):
    monkeypatch.setattr(wp, "__version__", "1.99.0.dev1")
    monkeypatch.setitem(sys.modules, "cupy", object())
    with checked_gpus() as report:
        pass
    assert "With 1.99.0.dev1 it may miss some work" in report["warnings"][-1]
    without_driver = machine.cuda is not None
    assert ("CuPy" in report["not_seen"]) == ("calls CUDA itself" in report["not_seen"][-1]) == without_driver
    assert report["warnings"][:-1] == ["The CUDA driver was not watched, because the test says so."] * without_driver


def test_mocks_of_the_libraries_do_not_stop_the_check(gpu, monkeypatch):
    for name in ("ovrtx", "ovstage"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    with pytest.raises(SimulationError, match="Race"), checked_gpus():
        race(gpu)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_is_not_watched(two_gpus):
    with two_gpus.checked() as report:
        if not (child := os.fork()):
            os._exit(report.is_watching)
        assert (os.waitpid(child, 0)[1], report.is_watching) == (0, True)


def test_watching_starts_neither_warp_nor_any_other_library():
    program = """
import sys, warp
from ovrtx_device.testing._checker.api import Report, watching
with watching(report := Report()):
    assert warp._src.context.runtime is None and not {"torch", "ovstage", "ovrtx"} & set(sys.modules)
    warp.init()
    inside = warp._src.context.runtime.core
assert report.fault is None and warp._src.context.runtime.core is not inside
"""
    result = python("-c", program)
    assert result.returncode == 0, story(result)


def test_a_library_is_hooked_when_the_program_imports_it_and_not_before(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    hooked = []
    with Patches() as patches:
        patches.callback(when_imported("late_library", lambda module: hooked.append(module.ready)))
        assert "late_library" not in sys.modules
        import late_library
    del sys.modules["late_library"]
    assert hooked == [True]
    assert type(late_library.__loader__) is type(late_library.__spec__.loader) is type(pytest.__loader__)
