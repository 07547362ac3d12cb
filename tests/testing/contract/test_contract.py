"""The double and the installed libraries pass the contract checks, and deliberately broken doubles fail them."""

import importlib
import itertools
import re
import traceback

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from ovrtx_device.testing._doubles import streams
from ovrtx_device.testing._doubles.outputs import MappedRenderVar
from ovrtx_device.testing._ordering.hand_offs import Fence
from ovrtx_device.testing.contract import _attached, _ovrtx, check_ovrtx, check_ovstage
from ovrtx_device.testing.contract.__main__ import _subjects, main
from tests.gpu_support import racing_on_purpose
from tests.processes import python, story

CHECKS = {"ovrtx": check_ovrtx, "ovstage": check_ovstage}
SUBJECTS = pytest.mark.parametrize(
    ("name", "version"),
    [*(("ovrtx", f"0.{minor}") for minor in range(4, 8)), pytest.param("ovstage", None, marks=pytest.mark.ovstage)],
)
FENCED = {
    "ovrtx": {"unmap waits for its stream", "unmap waits for its event", "stream one is the default stream"},
    "ovstage": {"a write waits for cuda stream", "a write waits for cuda event", "stream one is the default stream"},
}


def failures(outcomes):
    return {outcome.claim: outcome.error for outcome in outcomes if outcome.error}


def require_contract_passed(outcomes, device):
    assert failures(outcomes) == {}
    assert sum(not outcome.skipped for outcome in outcomes) >= 13
    assert any(outcome.skipped for outcome in outcomes) == device.is_cpu


def ignore_fences(monkeypatch):
    monkeypatch.setattr(streams.ConsumerStream, "wait_for", lambda *_: None)
    monkeypatch.setattr(Fence, "stream", None)
    monkeypatch.setattr(Fence, "event", None)


@SUBJECTS
def test_the_double_and_wrapped_ovstage_pass_on_a_simulated_gpu(name, version):
    with simulated_gpus(2) as gpus, ovrtx_doubles(version) as doubles:
        require_contract_passed(CHECKS[name](getattr(doubles, name), gpus.devices[1]), gpus.devices[1])


@SUBJECTS
def test_the_double_and_wrapped_ovstage_pass_on_a_real_device(name, version, device):
    with ovrtx_doubles(version) as doubles:
        require_contract_passed(CHECKS[name](getattr(doubles, name), device), device)


@pytest.mark.ovstage
def test_real_ovstage_passes_the_contract(device):
    require_contract_passed(check_ovstage(importlib.import_module("ovstage"), device), device)


@pytest.mark.gpu
@pytest.mark.ovrtx
def test_real_ovrtx_passes_the_contract():
    device = wp.get_device("cuda:0")
    require_contract_passed(check_ovrtx(importlib.import_module("ovrtx"), device), device)


@pytest.mark.parametrize("name", CHECKS)
def test_a_library_that_ignores_fences_fails_the_contract_on_a_simulated_gpu(name, monkeypatch):
    ignore_fences(monkeypatch)
    with pytest.raises(SimulationError), simulated_gpus() as gpus, ovrtx_doubles() as doubles:
        outcomes = CHECKS[name](getattr(doubles, name), gpus.devices[0])
    assert set(failures(outcomes)) >= FENCED[name]


@pytest.mark.gpu
def test_a_double_that_ignores_fences_fails_the_contract_on_a_real_gpu(monkeypatch):
    ignore_fences(monkeypatch)
    with racing_on_purpose(), ovrtx_doubles() as doubles:
        outcomes = check_ovrtx(doubles.ovrtx, wp.get_device("cuda:0"))
    assert set(failures(outcomes)) & FENCED["ovrtx"]


def give_other_pixels_each_time(monkeypatch):
    shades = itertools.count()
    monkeypatch.setattr(_ovrtx.BindingScene, "pixels", lambda *_: np.full((64, 96, 4), next(shades), np.uint8))


def refuse_with_another_error(monkeypatch):
    def refuse(mapping):
        if mapping._release_fence is not None:
            raise KeyError("unmapped")

    monkeypatch.setattr(MappedRenderVar, "_require_mapped", refuse)


def wrap_an_inner_error(monkeypatch):
    def items(mapping):
        try:
            mapping["a tensor that is not there"]
        except KeyError as error:
            raise OSError("The tensors cannot be listed.") from error

    monkeypatch.setattr(MappedRenderVar, "items", items)


def lack_a_method(monkeypatch):
    monkeypatch.delattr(MappedRenderVar, "items")


@pytest.mark.parametrize(
    ("break_the_double", "kind"),
    [
        (give_other_pixels_each_time, AssertionError),
        (refuse_with_another_error, KeyError),
        (wrap_an_inner_error, OSError),
        (lack_a_method, AttributeError),
    ],
)
def test_a_failed_check_frees_its_mappings_before_the_renderer_is_destroyed(break_the_double, kind, cpu, monkeypatch):
    """The double warns if a mapping is alive at ``destroy()``, and warnings are errors in these tests."""
    break_the_double(monkeypatch)
    with ovrtx_doubles() as doubles:
        [error] = failures(check_ovrtx(doubles.ovrtx, cpu)).values()
    assert type(error) is kind
    assert "_ovrtx.py" in "".join(traceback.format_exception(error))


def test_a_failed_check_leaves_alone_the_error_that_its_caller_is_handling(cpu, monkeypatch):
    lack_a_method(monkeypatch)
    with ovrtx_doubles() as doubles:
        try:
            _ = cpu.no_such_attribute
        except AttributeError as own:
            [error] = failures(check_ovrtx(doubles.ovrtx, cpu)).values()
            assert error.__context__ is own
            assert own.obj is cpu


def test_a_double_that_discards_a_mapping_fails_the_contract(cpu, monkeypatch):
    with ovrtx_doubles() as doubles:
        monkeypatch.setattr(doubles.ovrtx.AttributeMapping, "__exit__", lambda s, *_: setattr(s, "_buffer", None))
        assert "leaving a mapping commits even after an error" in failures(check_ovrtx(doubles.ovrtx, cpu))


def test_a_double_that_fills_tiles_column_by_column_fails_the_contract(cpu, monkeypatch):
    paint = _attached._paint_heights

    def by_columns(read, images):
        paint(lambda paths, attribute: read([paths[index] for index in (0, 2, 4, 1, 3)], attribute), images)

    monkeypatch.setattr(_attached, "_paint_heights", by_columns)
    with ovrtx_doubles() as doubles:
        assert "tiles are in the order of the cameras row by row" in failures(check_ovrtx(doubles.ovrtx, cpu))


def test_a_stage_write_without_its_fence_fails_the_contract(monkeypatch):
    with pytest.raises(SimulationError), simulated_gpus() as gpus, ovrtx_doubles() as doubles:
        write, unfenced = doubles.ovstage.Stage.write_attribute, {"cuda_stream": None, "cuda_event": None}
        with monkeypatch.context() as patch:
            patch.setattr(doubles.ovstage.Stage, "write_attribute", lambda *a, **k: write(*a, **k | unfenced))
            monkeypatch.setattr(_attached, "_WARM_UP_STEPS", 0)
            outcomes = check_ovrtx(doubles.ovrtx, gpus.devices[0])
    assert "cameras that are moved on a late stream are drawn in that frame" in failures(outcomes)


def test_the_checks_of_a_stage_are_skipped_without_ovstage(cpu, monkeypatch):
    with ovrtx_doubles() as doubles:
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        outcomes = check_ovrtx(doubles.ovrtx, cpu)
    assert sum(outcome.skipped == "it needs ovstage" for outcome in outcomes) == 7


def test_ctrl_c_ends_the_command_with_one_line(mocker, capsys):
    mocker.patch("ovrtx_device.testing.contract.__main__._with_doubles", side_effect=KeyboardInterrupt)
    assert main(["--device", "cpu"]) == 130
    assert capsys.readouterr().err == "Interrupted.\n"


def test_the_command_reports_a_failure(monkeypatch, capsys):
    lack_a_method(monkeypatch)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["--device", "cpu"]) == 1
    said = capsys.readouterr().out
    assert re.search("FAILED .*: AttributeError: .*items", said)
    assert "real ovrtx: not run, it is not installed" in said


@pytest.mark.ovstage
def test_the_command_starts_real_ovrtx_before_anything_starts_ovstage(cpu):
    assert [title for title, _ in _subjects(cpu)][:3] == [
        "real ovrtx",
        "real ovstage on cpu",
        "real ovstage on a simulated GPU",
    ]


def test_the_command_explains_a_bad_device(capsys):
    with pytest.raises(SystemExit):
        main(["--device", "cuda:99"])
    assert "There is no device 'cuda:99'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_needs_no_pytest():
    program = "import runpy, sys; sys.modules['pytest'] = None; runpy.run_module('ovrtx_device.testing.contract', run_name='__main__')"  # noqa: E501
    done = python("-c", program)
    assert done.returncode == 0, story(done)
    assert "the ovrtx 0.4 double on a simulated GPU: 30 passed, 0 failed, 0 skipped" in done.stdout


@pytest.mark.parametrize("required", ["gpu", "ovrtx"])
def test_the_command_exits_with_1_if_a_requirement_is_unavailable(required, capsys):
    assert main(["--device", "cpu", "--require", required]) == 1
    assert f"--require {required}" in capsys.readouterr().err
