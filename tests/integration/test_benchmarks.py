"""Test that the benchmarks run and compare their results. Timings are not checked here."""

import json

import numpy as np
import pytest

from benchmarks.harness import Row, require_same
from benchmarks.medians import line
from tests.processes import ROOT, python


@pytest.mark.slow
@pytest.mark.ovstage
@pytest.mark.torch
def test_every_benchmark_runs_at_a_small_size(tmp_path):
    command = ["-m", "benchmarks", "--device", "cpu", "--shrink", "256", "--rounds", "1", "--json", tmp_path / "b.json"]
    done = python(*command, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "b.json").read_text())
    assert report["version"] == 1
    kinds = {row["work"].split()[0].rstrip(",:") for row in report["rows"]}
    assert kinds >= {"Loop", "Binding", "Raw", "Points", "Poses", "Tiles", "The", "Ten-kernel", "Frame", "Growth"}
    assert report["memory"]["frames"] > 0


def test_the_harness_detects_wrong_values_and_missed_targets():
    with pytest.raises(AssertionError, match="'wrong' gives other values"):
        require_same("work", np.ones(2), right=np.ones(2), wrong=np.zeros(2))
    assert [Row("", "", 10, ours, at_least=2).met for ours in (5, 6)] == [True, False]
    assert [Row("", "", 10, ours, at_most_extra_us=5).met for ours in (15, 16)] == [True, False]


@pytest.mark.parametrize(("ours", "speed_up"), [((10, 10.5, 10.2), "0.98"), ((5, 20, 10), "1.00 (0.50 to 2.00)")])
def test_several_runs_give_a_median_and_any_wide_range(ours, speed_up):
    runs = [{"work": "w", "against": "a", "theirs_us": 10, "ours_us": us, "speed_up": 10 / us} for us in ours]
    assert line(runs) == f"| w | a | 10.0 | {sorted(ours)[1]:.1f} | {speed_up} |"
