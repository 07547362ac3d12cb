"""The manual's commands for CI fail a suite that races, and pass it once its finding is accepted."""

import re
import shlex

import pytest

from tests.cli.test_check import RACE
from tests.processes import ROOT, python, story

pytestmark = pytest.mark.slow

SECTION = (ROOT / "docs" / "check.md").read_text("utf-8").partition("## In CI")[2].partition("##")[0]
SIMULATED, DOCTOR, REAL = (shlex.split(line) for line in re.findall(r"^\$ (.*)", SECTION, re.MULTILINE))


@pytest.mark.parametrize("command", [SIMULATED, pytest.param(REAL, marks=pytest.mark.gpu)], ids=["simulated", "real"])
def test_the_suite_fails_until_its_finding_is_accepted(command, tmp_path):
    (tmp_path / "test_app.py").write_text("def test_it():" + RACE.replace("\n", "\n    "))
    for known, status in (("", 1), ("wp.copy(b, a)", 0)):
        (tmp_path / "known-findings.txt").write_text(known)
        result = python("-m", *command, cwd=tmp_path)
        assert (result.returncode, "Race on" in result.stdout) == (status, bool(status)), story(result)


def test_the_lines_for_a_gpu_fail_without_one(tmp_path):
    (tmp_path / "known-findings.txt").touch()
    for command, said in ((["ovrtx_device", *DOCTOR[1:]], "--require gpu"), (REAL, "no GPU to watch")):
        result = python("-m", *command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
        assert result.returncode and said in result.stdout + result.stderr, story(result)
