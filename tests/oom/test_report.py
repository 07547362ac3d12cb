import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import warp as wp

from ovrtx_device import oom
from ovrtx_device.oom import _recorder, report_first_oom
from tests.oom.machine import GIB, warp_error
from tests.processes import python


def through(directory, error):
    with pytest.raises(type(error)) as raised, report_first_oom(directory):
        raise error
    assert raised.value is error
    return "\n".join(getattr(error, "__notes__", ()))


def test_the_public_surface_is_one_name():
    assert [name for name in vars(oom) if not name.startswith("_")] == oom.__all__ == ["report_first_oom"]


def test_a_real_host_failure_writes_both_files_and_adds_a_note(tmp_path):
    with pytest.raises(RuntimeError) as raised, report_first_oom(tmp_path / "new" / "folder", label="frame 12"):
        wp.empty((GIB, GIB), dtype=wp.uint8, device="cpu")
    data, text = sorted((tmp_path / "new" / "folder").iterdir())
    report = json.loads(data.read_text())
    assert str(raised.value) == f"Failed to allocate {GIB**2} bytes on device 'cpu'"
    assert raised.value.__notes__ == [f"{report['verdict']['summary']}\nOut-of-memory report: {text}"]
    assert text.read_text().startswith("Out of memory. Host memory ran out: 1.0 EiB asked")
    assert (report["version"], report["verdict"]["code"]) == (1, "host_memory")
    assert (report["process"]["label"], report["process"]["pid"]) == ("frame 12", os.getpid())
    assert 0 < report["host"]["available_bytes"] <= report["host"]["total_bytes"]
    assert "wp.empty((GIB, GIB)" in report["traceback"]


@pytest.mark.skipif(sys.platform != "linux", reason="no address-space limit or fork on this system")
def test_a_real_address_space_limit_is_reported_by_both_parent_and_forked_child(tmp_path):
    script = f"""
import os, resource, numpy
from ovrtx_device.oom import _failure, report_first_oom

def fail():
    try:
        with report_first_oom("."):
            numpy.empty({128 * GIB}, numpy.uint8)
    except MemoryError:
        pass

resource.setrlimit(resource.RLIMIT_AS, ({64 * GIB}, {64 * GIB}))
fail()
if child := os.fork():
    os.waitpid(child, 0)
    print("Warp started:", _failure.warp_runtime() is not None)
else:
    fail()
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "Warp started: False\n", done.stderr
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len({report["process"]["pid"] for report in reports}) == 2
    assert all("address space limited to 64.0 GiB" in report["verdict"]["summary"] for report in reports)


def test_other_errors_and_clean_blocks_leave_no_trace(machine, tmp_path):
    with report_first_oom(tmp_path / "reports"):
        pass
    assert through(tmp_path / "reports", RuntimeError("Warp CUDA error 700: an illegal memory access")) == ""
    assert not machine.calls
    assert not (tmp_path / "reports").exists()


def test_only_the_first_failure_is_probed_and_later_ones_point_to_it(machine, tmp_path):
    through(tmp_path, warp_error(4096))
    calls = machine.calls.copy()
    later = through(tmp_path / "elsewhere", warp_error(99 * GIB))
    _, text = sorted(tmp_path.iterdir())
    assert machine.calls == calls
    assert later == f"This process ran out of memory earlier. Report on that first error: {text}"


def test_nested_blocks_add_one_note(machine, tmp_path):
    for error in (warp_error(1), warp_error(2)):
        with pytest.raises(RuntimeError), report_first_oom(tmp_path), report_first_oom(tmp_path):
            raise error
        assert len(error.__notes__) == 1


def test_threads_that_fail_together_share_one_report(machine, tmp_path):
    together = threading.Barrier(8)

    def fail(size):
        together.wait()
        return through(tmp_path, warp_error(size))

    with ThreadPoolExecutor(8) as pool:
        notes = list(pool.map(fail, range(1, 9)))
    _, text = sorted(tmp_path.iterdir())
    assert all(note.endswith(str(text)) for note in notes)
    assert machine.calls["cuMemGetInfo"] == 1


def test_ranks_with_one_process_id_do_not_overwrite_each_other(machine, tmp_path):
    for _ in range(2):
        _recorder.PROCESS.reset()
        through(tmp_path, warp_error(4096))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("name", ["file/reports", "nul\0"])
def test_a_folder_that_cannot_be_written_puts_the_report_in_the_note(machine, tmp_path, name):
    (tmp_path / "file").touch()
    note = through(tmp_path / name, warp_error(4096))
    assert "not written to" in note
    assert "The GPU, from inside this process" in note


def test_writing_to_a_folder_that_hangs_times_out(machine, tmp_path, monkeypatch):
    hang = threading.Event()
    monkeypatch.setattr(_recorder, "_WRITE_SECONDS", 0.05)
    monkeypatch.setattr(Path, "mkdir", lambda *arguments, **options: hang.wait())
    try:
        assert "no answer in 0.05 s" in through(tmp_path / "slow", warp_error(4096))
    finally:
        hang.set()


def test_a_fault_in_the_reporter_becomes_a_note(machine, tmp_path, mocker):
    mocker.patch.object(_recorder, "verdict_for", side_effect=MemoryError("again"))
    assert through(tmp_path, warp_error(4096)) == "No out-of-memory report could be made: MemoryError: again"


def test_an_exception_that_refuses_notes_still_gets_its_report(machine, report_on):
    @dataclass(frozen=True)
    class Frozen(MemoryError):
        pass

    assert report_on(Frozen())["verdict"]["code"] == "host_memory"


def test_an_exit_caused_by_a_failure_is_reported(machine, report_on):
    stop = SystemExit(1)
    stop.__context__ = warp_error(4096)
    assert report_on(stop)["failure"]["requested_bytes"] == 4096


def test_control_characters_are_escaped_and_unlisted_variables_are_left_out(machine, report_on, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("SOME_TOKEN", "hidden-value")
    label = "{frame} %s é\n\x1b[2J\udcff"
    report = report_on(warp_error(4096), label=label)
    assert (report["process"]["label"], report["process"]["environment"]["RANK"]) == (label, "3")
    assert "hidden-value" not in json.dumps(report)
    assert r"{frame} %s é\n\x1b[2J\udcff" in next(tmp_path.glob("*.txt")).read_text(encoding="utf-8")


def test_the_label_defaults_to_the_current_test(machine, report_on, request):
    assert request.node.nodeid in report_on(warp_error(4096))["process"]["label"]


@pytest.mark.parametrize("typed", ["reports", "~/reports"])
def test_the_folder_is_resolved_before_the_block_changes_directory(machine, tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    with pytest.raises(RuntimeError), report_first_oom(typed):
        monkeypatch.chdir(tmp_path.parent)
        raise warp_error(4096)
    assert len(list((tmp_path / "reports").iterdir())) == 2


@pytest.mark.parametrize(("directory", "error"), [(None, TypeError), (b"x", TypeError), ("", ValueError)])
def test_a_bad_folder_is_refused_at_once(directory, error):
    with pytest.raises(error, match="Expected a folder for the report, found"):
        report_first_oom(directory)
