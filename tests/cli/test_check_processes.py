"""Under ``check`` a program runs as it does under ``python``, and each of its Python processes is checked."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.cli.test_check import RACE
from tests.processes import child_environment, python, story

pytestmark = pytest.mark.slow

CHECK = ["-m", "ovrtx_device", "check", "--simulate", "2"]
AS_PYTHON = """
import atexit, os, sys, threading
print(sorted({"warp", "numpy", "ovrtx_device"} & sys.modules.keys()), sys.path, sys.flags, sys.stdin.read())
print(__spec__, __file__, sys.argv, getattr(sys.modules.get("sitecustomize"), "MINE", None))
os.environ["WARP_CACHE_PATH"] = os.path.abspath("cache")
import warp as wp
wp.config.log_level = wp.LOG_WARNING
log = open("log.txt", "a")

@wp.kernel
def fill(values: wp.array[float]):
    values[wp.tid()] = 1.0

def last(when):
    log.write(f"{when} {wp.ones(2).numpy()};")

print(wp.zeros(1).numpy(), wp.config.kernel_cache_dir)
atexit.register(last, "atexit")
threading.Timer(0.2, last, ["thread"]).start()
"""


def test_a_program_behaves_the_same_under_check_as_under_python(tmp_path):
    (tmp_path / "app.py").write_text(AS_PYTHON)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    environment = child_environment()
    environment["PYTHONPATH"] += f":{tmp_path / 'site'}"
    options = {"cwd": tmp_path, "env": environment, "input": "typed", "capture_output": True, "text": True}
    plain, checked = (subprocess.run([sys.executable, "-O", *before, "app.py"], **options) for before in ([], CHECK))
    assert (checked.returncode, checked.stdout) == (0, plain.stdout), story(checked)
    assert (tmp_path / "log.txt").read_text() == "thread [1. 1.];atexit [1. 1.];" * 2
    assert checked.stderr.startswith(f"{plain.stderr}ovrtx-device check: 0 findings.\nWatched: simulated operations")


def test_a_call_that_cuda_refuses_raises_what_warp_raises(check):
    source = """
        import warp as wp
        wp.config.log_level = wp.LOG_WARNING
        values = wp.zeros(4)
        for call in (values.numpy, lambda: wp.zeros(4, device="cpu", pinned=True), lambda: wp.Stream(cuda_stream=8)):
            try:
                with wp.ScopedCapture():
                    call()
            except Exception as error:
                print(type(error).__name__)
    """
    _, output, errors = check(source, "--simulate", "1", "app.py")
    assert output.split() == ["RuntimeError", "RuntimeError", "NotModelledError"]
    assert "check: 1 finding." in errors
    assert "app.py:5: Forbidden during a graph capture: pinned or non-pooled memory is allocated" in errors
    assert re.search("Not seen: .*the stream with handle 8.* refused as not modelled at .*app.py:5", errors)


WORK = "import sys; ONLY_A_PATH = {'PYTHONPATH': ':'.join(sys.path)}\ndef work(_=None):" + textwrap.indent(RACE, "    ")
STARTS = {
    **{
        method: f"child = multiprocessing.get_context('{method}').Process(target=work); child.start(); child.join()"
        for method in ("fork", "spawn", "forkserver")
    },
    "a pool that is terminated": "with multiprocessing.Pool(2) as pool: pool.map(work, range(4))",
    "its own environment": "subprocess.run([sys.executable, '-c', 'import app; app.work()'], env=ONLY_A_PATH)",
    "a changed environment": "os.environ.clear(); os.environ |= ONLY_A_PATH; "
    "os.system(f'{sys.executable} -c \"import app; app.work()\"')",
    "atexit": "import atexit, warp; atexit.register(work)",
}


@pytest.mark.parametrize("start", STARTS)
def test_the_findings_of_a_child_reach_the_summary_the_json_and_the_status(check, start, tmp_path):
    source = f"import multiprocessing, os, subprocess, sys\n{WORK}\nif __name__ == '__main__':\n    {STARTS[start]}"
    status, _, errors = check(source, "--simulate", "2", "--json", "r.json", "app.py")
    assert (status, errors.count("check: Race on"), errors.count("check: 1 finding.")) == (1, 1, 1), errors
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert finding["count"] >= 3 - 2 * ("pool" in start)


def test_a_fork_repeats_none_of_its_parents_findings(check):
    _, _, errors = check(RACE + "import os; os.wait() if os.fork() else os._exit(0)", "--simulate", "1", "app.py")
    assert "race, 3 times" in errors


@pytest.mark.torch
def test_torchruns_workers_are_checked(check):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    status, _, errors = check(RACE, "--simulate", "2", *launcher, "app.py")
    assert status == 1
    assert "race, 6 times" in errors


def test_a_child_that_cannot_be_watched_is_status_2_unless_it_is_accepted(check):
    source = "import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', 'probe = 1'])"
    status, _, errors = check(source, "--simulate", "1", "app.py")
    assert status == 2
    assert "-I -c probe = 1' was not checked" in errors
    status, _, errors = check(source, "--simulate", "1", "--accept", "probe", "app.py")
    assert (status, "No finding matched" in errors) == (0, False)


def test_a_child_that_outlives_the_program_is_status_2(check, monkeypatch, tmp_path):
    monkeypatch.setattr("ovrtx_device.testing._run.folder._GRACE_SECONDS", 0)
    child = (
        "import os, time, warp; print(flush=True); [time.sleep(0.1) for _ in range(300) if not os.path.exists('end')]"
    )
    source = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {child!r}], stdout=-1).stdout.readline()"
    status, _, errors = check(source, "--simulate", "1", "app.py")
    (tmp_path / "end").touch()
    assert (status, "outlived the program" in errors) == (2, True)


def test_records_that_are_lost_are_status_2(check):
    source = "import os, shutil, warp; shutil.rmtree(os.environ['OVRTX_DEVICE_CHECK'])" + RACE
    status, _, errors = check(source, "--simulate", "1", "app.py")
    assert (status, "The findings were lost" in errors) == (2, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_program_that_hangs_shows_its_findings_and_gets_our_signals(number, tmp_path):
    hangs = "import signal, time; signal.signal(2, signal.default_int_handler); time.sleep(600)"
    (tmp_path / "app.py").write_text(RACE.replace("print", f"{hangs}; print"))
    options = {"cwd": tmp_path, "env": child_environment(), "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, *CHECK, "app.py"], text=True, **options) as command:
        assert any("Race on" in line for line in command.stderr)
        command.send_signal(number)
        errors = command.communicate(timeout=60)[1]  # this returns only after the checked program has exited too
    assert command.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert ("check: 1 finding." in errors) == (number != signal.SIGKILL)


def test_under_pytest_without_our_plugin_only_the_test_with_the_race_fails(tmp_path):
    (tmp_path / "test_app.py").write_text(WORK.replace("work(_=None)", "test_races()") + "def test_fine(): pass")
    result = python(*CHECK, "-m", "pytest", "-n", "1", cwd=tmp_path)
    assert result.returncode == 1, story(result)
    assert "FAILED test_app.py::test_races - Race on" in result.stdout
    assert "1 failed, 1 passed" in result.stdout


@pytest.mark.torch
def test_torch_can_be_the_first_to_ask_for_a_simulated_gpu(check):
    source = "import torch; print(torch.ones(2, device='cuda:1').sum())"
    status, output, _ = check(source, "--simulate", "2", "app.py")
    assert (status, output.splitlines()[-1]) == (0, "tensor(2., device='cuda:1')")
