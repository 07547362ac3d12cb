import signal
import subprocess
import sys

import pytest

from tests.processes import child_environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")

# Runs the real command line with Python's default SIGINT handler, whatever pytest's is, and a simulated GPU for `run`.
COMMAND = """
import runpy, signal, sys
import warp as wp
from ovrtx_device.testing import simulated_gpus

signal.signal(signal.SIGINT, signal.default_int_handler)
wp.config.log_level = wp.LOG_WARNING
sys.path.insert(0, ".")
with simulated_gpus(1):
    runpy.run_module("ovrtx_device", run_name="__main__")
"""
# A stand-in for a driver that hangs: it sends SIGINT to the command, and then sleeps until it is killed.
HANGS = "import os, signal, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(600)"


def start(tmp_path, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], cwd=tmp_path, env=child_environment(), **pipes)


def assert_ends_quietly(child, name):
    try:
        _, errors = child.communicate(timeout=50)
    finally:
        child.kill()
    assert (child.returncode, errors.splitlines()[-1]) == (130, f"ovrtx-device {name}: interrupted"), errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("arguments", [["doctor", "--timeout", "600"], ["run", "--device", "0", "--", "true"]])
def test_ctrl_c_does_not_wait_for_a_driver_that_hangs(tmp_path, arguments):
    (tmp_path / "pynvml.py").write_text(HANGS)
    with start(tmp_path, *arguments) as child:
        assert_ends_quietly(child, arguments[0])


def test_ctrl_c_ends_the_demo_with_no_traceback_and_no_picture(tmp_path):
    with start(tmp_path, "demo", "--device", "cpu", "--backend", "builtin", "--frames", "100000") as child:
        assert any(line.startswith("back end") for line in child.stdout)
        child.send_signal(signal.SIGINT)
        assert_ends_quietly(child, "demo")
    assert list(tmp_path.glob("*.png")) == []
