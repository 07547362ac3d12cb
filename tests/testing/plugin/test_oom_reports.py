import json

import pytest

from ovrtx_device.oom import _recorder
from tests.oom.machine import Machine, Status
from tests.processes import python

PRELUDE = """
import contextlib, io, unittest, pytest
from ovrtx_device.oom import report_first_oom

def oom():
    raise RuntimeError("Failed to allocate 4096 bytes on device 'cuda:0'")
"""
MANY = PRELUDE + "@pytest.mark.parametrize('n', range(190))\ndef test_it(n): oom()"
OPENING = "Out of memory. "


@pytest.fixture
def machine(monkeypatch):
    yield Machine(monkeypatch)
    _recorder.PROCESS.reset()


def test_190_failures_on_a_free_card_give_one_report_and_one_round_of_probes(pytester, run, machine):
    machine.trouble["cuDeviceGetDefaultMemPool"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    pytester.makepyfile(test_many=MANY)
    result = run("-q", "--tb=no")
    result.assert_outcomes(failed=190)
    data, text = sorted((pytester.path / "oom-reports").iterdir())
    assert json.loads(data.read_text())["verdict"]["code"] == "pool_or_address_space"
    assert machine.calls["cuMemGetInfo"] == machine.calls["nvmlInit"] == 1
    output = result.stdout.str()
    assert output.count(OPENING) == 1
    assert output.index(text.read_text()) < output.index("[100%]")
    assert f"  Report: {text}" in output.partition("= out of memory =")[2]


@pytest.mark.parametrize(
    ("code", "when"),
    [
        ("@pytest.fixture\ndef f(): oom()\ndef test_it(f): assert 1", "setup"),
        ("@pytest.fixture\ndef f(): yield; oom()\ndef test_it(f): assert 1", "teardown"),
        ("def test_it(capfd):\n with contextlib.redirect_stdout(io.StringIO()): oom()", "call"),
        ("class TestIt(unittest.TestCase):\n def test_it(self): oom()", "call"),
        ("def test_it():\n try: oom()\n except RuntimeError: pytest.skip('small card')", "call"),
        ("oom()", "collection"),
    ],
)
def test_a_failure_anywhere_is_reported(pytester, run, machine, code, when):
    pytester.makepyfile(PRELUDE + code)
    result = run("--oom-report-dir=kept", "--show-capture=no")
    (data,) = (pytester.path / "kept").glob("*.json")
    assert json.loads(data.read_text())["process"]["label"].endswith(f"({when})")
    assert result.stdout.str().count(OPENING) == 1


def test_an_expected_failure_and_an_illegal_access_do_not_use_up_the_report(pytester, run, machine):
    pytester.makepyfile(
        PRELUDE
        + "def test_expected():\n with pytest.raises(RuntimeError), report_first_oom('own'): oom()\n"
        + "def test_fault(): raise RuntimeError('Warp CUDA error 700: an illegal memory access was encountered')\n"
        + "def test_real(): oom()"
    )
    run().stdout.fnmatch_lines(["First in *::test_real", "*", "  Report: *oom-reports*"], consecutive=True)


def test_a_report_made_by_the_code_under_test_is_shown_and_not_made_again(pytester, run, machine):
    pytester.makepyfile(PRELUDE + "def test_it():\n with report_first_oom('own'): oom()")
    result = run()
    assert f"  Report: {next((pytester.path / 'own').glob('*.txt'))}" in result.outlines
    assert machine.calls["cuMemGetInfo"] == 1


def test_the_error_and_the_report_are_shown_despite_a_failing_probe_and_an_unwritable_folder(pytester, run, machine):
    machine.trouble["cuMemGetInfo"] = OSError("the probe broke")
    path = pytester.makepyfile(PRELUDE + "def test_it(): oom()")
    result = run(f"--oom-report-dir={path}/below")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*OSError: the probe broke", "E *Failed to allocate 4096*", "  Report: not written*"])


def test_a_run_without_a_terminal_still_writes_the_files(pytester, run, machine):
    pytester.makepyfile(PRELUDE + "def test_it(): oom()")
    assert run("-p", "no:terminal").ret == pytest.ExitCode.TESTS_FAILED
    assert len(list((pytester.path / "oom-reports").iterdir())) == 2


@pytest.mark.slow
def test_each_xdist_worker_reports_once_through_the_controller(pytester):
    pytester.makepyfile(MANY + "\ndef test_skipped(): pytest.skip('no scene files')")
    done = python("-m", "pytest", "-p", "ovrtx_device.testing.plugin", "-n2", "--tb=no", cwd=pytester.path)
    reports = [json.loads(path.read_text()) for path in (pytester.path / "oom-reports").glob("*.json")]
    workers = sorted(report["process"]["environment"]["PYTEST_XDIST_WORKER"] for report in reports)
    assert workers == ["gw0", "gw1"], done.stdout + done.stderr
    assert done.stdout.count(OPENING) == done.stdout.count("  Report: ") == 2
    assert "    1 test    no scene files" in done.stdout
    assert "190 failed" in done.stdout
