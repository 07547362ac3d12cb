"""``ovrtx-device check``: how it runs a program, what it prints and writes, and its exit status."""

import json
import os
import sys
import textwrap

import pytest

from ovrtx_device.testing._checker import api
from tests.processes import python, story

RACE = """
import warp as wp; wp.config.log_level = wp.LOG_WARNING
a, b, side = wp.zeros(8), wp.zeros(8), wp.Stream()
wp.synchronize()
for _ in range(3):
    wp.copy(a, b, stream=side)
    wp.copy(b, a)
    wp.synchronize()
print("ran on")
"""


# Runs the checker for real GPUs on top of the simulated driver.
PRETEND = """
from ovrtx_device.testing._checker import api
from tests.testing.checker.machines import simulated_machine
import warp
warp.config.log_level = warp.LOG_WARNING
block = simulated_machine()
machine = block.__enter__()
api.Cuda = lambda: machine.cuda
__import__("atexit").register(block.__exit__, None, None, None)
"""


@pytest.fixture(params=["--simulate", "watched", pytest.param("real", marks=pytest.mark.gpu)])
def mode(request, monkeypatch, tmp_path):
    """The command's options for each mode: simulation, the real-GPU checker on a simulated driver, or a real GPU."""
    if request.param == "watched":
        (tmp_path / "pretend").mkdir()
        (tmp_path / "pretend" / "sitecustomize.py").write_text(PRETEND)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "pretend"), prepend=os.pathsep)
        monkeypatch.setattr(api, "why_there_is_no_gpu", lambda: None)
    return ["--simulate", "2"] * (request.param == "--simulate")


def read(name):
    with open(name) as file:
        return json.load(file)


def test_a_finding_is_printed_once_and_counted_and_the_program_continues(check, mode, tmp_path):
    status, output, errors = check(RACE, *mode, "--json", "out/report.json", "app.py", "--steps", "3")
    app = tmp_path / "app.py"
    assert (status, output) == (1, "ran on\n")
    assert errors.count("ovrtx-device check: Race on the buffer") == 1
    assert f"1 finding.\n  race, 3 times: {app}:6 and {app}:7\nWatched: " in errors
    assert "child processes" in errors
    report = read("out/report.json")
    assert (report["version"], report["program"], report["program_status"]) == (1, ["app.py", "--steps", "3"], 0)
    (finding,) = report["findings"]
    assert [step["source"] for step in finding["steps"]] == ["wp.copy(a, b, stream=side)", "wp.copy(b, a)"]
    assert (finding["count"], report["simulated_gpus"]) == (3, 2 if mode else None)


def test_the_corrected_program_is_clean(check, mode):
    status, _, errors = check(RACE.replace(", stream=side", ""), *mode, "app.py")
    assert status == 0
    assert "ovrtx-device check: 0 findings.\nWatched: " in errors


def test_accepted_findings_and_stale_acceptances_are_counted(check, mode):
    status, _, errors = check(RACE, *mode, "--accept", "app.py:7", "--accept", "gone.py:1", "app.py")
    assert status == 0
    assert "0 findings, and 1 accepted.\nNo finding matched the accepted text 'gone.py:1'." in errors
    assert "Race" not in errors


@pytest.mark.parametrize("content", [b"app.py:7", b"\xef\xbb\xbfapp.py:7  \r\n\r\n \t\r\n"])
def test_an_accept_file_may_have_a_bom_crlf_and_blank_lines(check, tmp_path, content):
    (tmp_path / "known.txt").write_bytes(content)
    status, _, errors = check(RACE, "--simulate", "1", "--accept-file", "known.txt", "app.py")
    assert status == 0
    assert "0 findings, and 1 accepted.\nWatched" in errors


@pytest.mark.parametrize(
    ("ending", "expected", "said"),
    [
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit(0)", 1, ""),
        ("import os; os._exit(0)", 1, ""),
        ("import os; os.kill(os.getpid(), 9)", 137, "a process that was killed"),
        ("raise SystemExit('bad input')", 1, "bad input\n"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("raise OSError('lost')", 1, 'Traceback (most recent call last):\n  File "{app}", line 10'),
    ],
)
def test_the_programs_nonzero_exit_status_takes_precedence(check, tmp_path, ending, expected, said):
    status, _, errors = check(RACE + ending, "--simulate", "1", "app.py")
    assert status == expected
    assert said.format(app=tmp_path / "app.py") in errors
    assert "1 finding." in errors


@pytest.mark.parametrize("mode", ["watched"], indirect=True)
def test_a_fault_in_the_checker_is_status_2(check, mode):
    fault = "from ovrtx_device.testing._checker import api; api.GpuWatcher.repeat = lambda *_: 1 / 0"
    status, output, errors = check(fault + RACE, "app.py")
    assert (status, output) == (2, "ran on\n")
    assert "The checker failed" in errors


@pytest.mark.parametrize("mode", ["watched", pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_findings_inside_a_checked_gpus_block_are_reported_only_by_that_block(check, mode):
    source = f"""
import warp; warp.config.log_level = warp.LOG_WARNING
from ovrtx_device.testing import SimulationError, checked_gpus
from ovrtx_device.testing._checker import api
api.running_tracker = lambda: None  # the pretended GPUs
try:
    with checked_gpus() as report:
        exec({RACE!r}, {{}})
except SimulationError:
    print(len(report["findings"]), report["watched"]["Warp copies and fills"])
"""
    assert check(source, "app.py")[:2] == (0, "ran on\n1 8\n")
    assert check(source + RACE, "app.py")[0] == 1


def test_an_array_that_is_still_in_use_at_exit_is_not_a_finding(check, mode):
    source = """
        import warp as wp
        from tests.gpu_support import non_blocking_stream
        a, side = wp.zeros(8), non_blocking_stream(wp.get_device())
        with wp.ScopedStream(side):
            a.zero_()
    """
    assert check(source, *mode, "app.py")[0] == 0
    assert check(source + "    del a", *mode, "app.py")[0] == 1


@pytest.mark.parametrize("program", [["app.py"], ["--", "app.py"], ["-m", "app"]])
@pytest.mark.parametrize("arguments", [["--json", "x", "-h", "-m", "two words"], ["a", "--", "b"], ["--", "-b"]])
def test_the_program_gets_its_arguments_and_its_folder_on_sys_path(check, tmp_path, program, arguments):
    source = "import sys; print([__name__, sys.path[0], *sys.argv[1:]])"
    status, output, _ = check(source, "--simulate", "1", *program, *arguments)
    assert (status, output) == (0, f"{['__main__', str(tmp_path), *arguments]}\n")


def test_each_rank_writes_its_own_json_file_even_if_the_program_changes_directory(check, monkeypatch):
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    _, _, errors = check("import os; os.mkdir('a'); os.chdir('a')", "--simulate", "2", "--json", "r.json", "app.py")
    assert read("r.rank5.json")["rank"] == 5
    assert errors.startswith("ovrtx-device check (rank 5): ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the program"),
        (["-m"], "Name the program"),
        (["missing.py"], "There is no script 'missing.py'"),
        (["python", "app.py"], "no interpreter before it"),
        (["--simulate", "0", "app.py"], "from 1 to 64"),
        (["--simulate", "1", "--json", ".", "app.py"], "directory"),
        (["--accept", "", "app.py"], "name one of its lines"),
        (["--accept-file", "gone.txt", "app.py"], "accept file 'gone.txt': No such file"),
        (["--accept-file", ".", "app.py"], "accept file '.'"),
        (["--accept-file", sys.executable, "app.py"], "not UTF-8"),
    ],
)
def test_bad_input_is_status_2_and_the_program_does_not_run(check, arguments, message):
    status, output, errors = check(RACE, *arguments)
    assert (status, output) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) == 1


def test_with_no_gpu_the_error_suggests_simulate(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, output, errors = check(RACE, "app.py")
    assert (status, output) == (2, "")
    assert "no GPU to watch" in errors
    assert "--simulate 2" in errors


@pytest.mark.ovstage
@pytest.mark.parametrize("first", ["pass", "import importlib.metadata as m; assert m.version('ovrtx')"])
def test_a_simulation_has_the_ovrtx_double_and_real_ovstage(check, first):
    source = f"{first}; import ovrtx, ovstage; print(ovrtx.Renderer.__module__, ovstage.Stage.__module__)"
    renderer, stage = check(source, "--simulate", "1", "app.py")[1].split()
    assert renderer.startswith("ovrtx_device.testing.")
    assert stage.startswith("ovstage.")


@pytest.mark.slow
def test_a_program_that_dies_leaves_its_findings_and_its_threads_are_waited_for(tmp_path):
    source = f"""
import os, threading, warp
def work():
    threading.main_thread().join()  # returns once the script has ended and its threads are being waited for
    exec({RACE!r}, {{"__name__": "work"}})
    os._exit(9)
threading.Thread(target=work).start()
"""
    (tmp_path / "app.py").write_text(source)
    result = python("-m", "ovrtx_device", "check", "--simulate", "1", "--json", "r.json", "app.py", cwd=tmp_path)
    assert result.returncode == 9, story(result)
    report = read(tmp_path / "r.json")
    assert (len(report["findings"]), report["program_status"]) == (1, 9)


@pytest.mark.gpu
@pytest.mark.torch
def test_on_a_real_gpu_the_program_starts_warp_and_imports_torch_itself(tmp_path):
    source = """
        import sys
        import warp as wp
        assert "torch" not in sys.modules and wp._src.context.runtime is None
        import torch
        wp.init()
        tensor = torch.zeros(8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.add_(1)
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(source))
    result = python("-m", "ovrtx_device", "check", "app.py", cwd=tmp_path)
    assert result.returncode == 1, story(result)
    assert "written by torch's add_" in result.stderr, story(result)
