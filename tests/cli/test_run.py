import json
import signal
import subprocess
import sys

import pytest

from ovrtx_device.cli import run
from tests.processes import child_environment, python, story

# The real command line, on two simulated GPUs that EGL lists backwards after a software device.
ON_TWO_GPUS = """
import runpy
import warp as wp
from ovrtx_device.gpus import _environment, _survey
from ovrtx_device.testing import simulated_gpus
from tests.gpus import hosts

wp.config.log_level = wp.LOG_WARNING
_environment.installed_version = {}.get
_survey.survey = hosts.survey_of(hosts.answers(cuda=[0, 1], egl=[hosts.SOFTWARE, hosts.SOFTWARE, 1, 0]))
with simulated_gpus(2) as simulation:
    for number, device in enumerate(simulation.devices):
        device.uuid = hosts.Card(number).uuid
    runpy.run_module("ovrtx_device", run_name="__main__")
"""
ECHO = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv[1:]])); sys.exit(7)"
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")


def command(*arguments, **variables):
    return python("-c", ON_TWO_GPUS, "run", *arguments, **variables)


@pytest.mark.parametrize(("device", "egl"), [("cuda:0", "3"), ("rank", "2")])
def test_variables_arguments_and_status_pass_through(device, egl):
    words = ["$HOME; echo *", "--device", "--", "", "-h"]
    variables = {"LOCAL_RANK": "1", "EGL_DEVICE_ID": "9"}
    result = command("--device", device, "--", sys.executable, "-c", ECHO, *words, **variables)
    assert result.returncode == 7, story(result)
    environment, arguments = json.loads(result.stdout)
    assert arguments == words
    untouched, _ = json.loads(python("-c", ECHO, **variables).stdout)
    assert dict(environment.items() - untouched.items()) == {
        "PYGLET_HEADLESS": "1",
        "PYGLET_HEADLESS_DEVICE": egl,
        "MUJOCO_GL": "egl",
        "MUJOCO_EGL_DEVICE_ID": egl,
        "PYOPENGL_PLATFORM": "egl",
        "EGL_DEVICE_ID": egl,
    }


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGPIPE"])
def test_a_signal_reaches_the_program_and_shows_in_the_status(name):
    arguments = [sys.executable, "-c", ON_TWO_GPUS, "run", "--device", "1", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, env=child_environment(), bufsize=0, **pipes) as child:
        child.stdin.write(b"running\n")
        assert child.stdout.readline() == b"running\n"
        child.send_signal(getattr(signal, name))
        assert child.wait(timeout=60) == -getattr(signal, name)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--device", "0", "--", "python app.py"], 127, "There is no shell"),
        (["--device", "0", "--"], 2, "No command was given"),
        (["--device", "cuda:2", "--", "x"], 2, "There is no device 'cuda:2'"),
        (["--device", "cpu", "--", "x"], 2, "Expected a CUDA device"),
        pytest.param(["--device", "0", "--", __file__], 126, "Permission denied", marks=posix),
    ],
)
def test_a_bad_device_or_command_gives_a_message_and_an_exit_status(arguments, status, said):
    result = command(*arguments)
    assert (result.returncode, result.stdout) == (status, ""), story(result)
    assert said in result.stderr
    assert "Traceback" not in result.stderr


def test_warps_start_up_banner_is_not_printed():
    result = python("-m", "ovrtx_device", "run", "--device", "cuda:99", "--", "x")
    assert (result.returncode, result.stdout) == (2, ""), story(result)


def test_the_windows_fallback_waits_for_the_program_and_returns_its_status():
    handler = signal.getsignal(signal.SIGINT)
    program = [sys.executable, "-c", "import os; raise SystemExit(int(os.environ['STATUS']))"]
    assert run._wait_for(program, child_environment(STATUS="9")) == 9
    assert signal.getsignal(signal.SIGINT) is handler
