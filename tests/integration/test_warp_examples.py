"""Warp's and Newton's own programs run on simulated GPUs, unchanged, from their installed packages.

Each runs in a process of its own, with this file as the script.
"""

import functools
import importlib
import importlib.util
import json
import runpy
import sys
import unittest

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import simulated_gpus
from ovrtx_device.testing._ordering.tracker import running_tracker
from tests.processes import python, story
from tests.support import needs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(wp.config, "enable_cpu_blocks"), reason="this sample is of Warp 1.20's programs"),
]
needs_usd = needs("pxr", "usd-core")
needs_newton = needs("newton")

NO_FILE = "--stage-path None"
NO_VIEWER = "--viewer null --quiet"
EXAMPLES = [
    # The module and its arguments; what to compare with a run on the CPU; native calls that it must have made.
    (f"core.example_mesh {NO_FILE} --num-frames 3", "example.positions", "mesh_refit_device", needs_usd),
    (f"core.example_sample_mesh {NO_FILE} --num-frames 1", "example.points", "mesh_create_device", needs_usd),
    (f"core.example_nvdb {NO_FILE} --num-frames 2", "example.positions", "volume_create_device", needs_usd),
    (f"core.example_dem {NO_FILE} --num-frames 1", "example.x", "hash_grid_update_device cuda_graph_launch", needs_usd),
    ("core.example_graph_capture --headless --num-frames 3", "example.pixel_values", "cuda_graph_launch", ()),
    (
        "optim.example_diffray --headless --train-iters 2 --height 16",
        "example.render_mesh.rot",
        "cuda_graph_launch",
        needs_usd,
    ),
    ("tile.example_tile_matmul", "", "cuda_launch_kernel", ()),  # the tile examples check their own results
    ("tile.example_tile_stream_compaction", "", "cuda_launch_kernel", ()),
    (
        "fem.example_diffusion --headless --quiet --resolution 6",
        "example._scalar_field.dof_values",
        "radix_sort_pairs_int_device array_scan_int_device bsr_matrix_from_triplets_device cuda_graph_insert_while",
        (),
    ),
    (
        f"newton.basic.example_basic_shapes {NO_VIEWER} --num-frames 5",
        "model.body_inv_mass state_0.body_q",
        "mesh_create_device bvh_create_device cuda_graph_launch",
        [needs_newton, needs_usd],
    ),
    (
        f"newton.basic.example_basic_pendulum {NO_VIEWER} --num-frames 100 --test",
        "",
        "cuda_graph_launch",
        needs_newton,
    ),
]


def in_child(*arguments):
    result = python("-m", __name__, *arguments)
    assert result.returncode == 0, story(result)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("command", "compared", "calls"),
    [pytest.param(*example[:3], marks=example[3], id=example[0].split()[0]) for example in EXAMPLES],
)
def test_an_example_runs_with_no_findings_and_matches_its_results_on_the_cpu(command, compared, calls):
    seen = in_child("example", command, compared)
    assert {f"wp_{call}" for call in calls.split()} <= set(seen["calls"])
    assert seen["compared"] == len(compared.split())


def test_warps_tests_of_event_timing_pass():
    names = ["test_event_elapsed_time_cuda_0", "test_event_elapsed_time_graph_cuda_0"]
    assert in_child("tests", "cuda.test_streams", *names) == {"passed": len(names), "findings": []}


def test_warps_tests_of_sorts_and_sums_pass():
    names = [f"test_{name}_cuda_1" for name in ("radix_sort_pairs", "segmented_sort_pairs", "array_sum", "array_scan")]
    assert in_child("tests", "test_utils", *names) == {"passed": len(names), "findings": []}


def test_a_true_race_in_one_of_warps_tests_is_reported_at_its_lines():
    """Warp's test zeroes arrays on the device's stream, then launches graphs on two new streams that do not wait."""
    seen = in_child("tests", "cuda.test_streams", "test_event_external_cuda_0")
    assert seen["passed"] == 1
    first = seen["findings"][0]
    assert first.startswith("Race on the buffer allocated at ")
    assert "a = wp.zeros(n, dtype=float)" in first and "wp.capture_launch(capture1.graph, stream=stream1)" in first


def run_example(command, device):
    """Run an example and return its globals. For Newton, whose ``Example`` is not a global, add its attributes."""
    module, *arguments = command.split()
    package, _, rest = module.partition(".") if module.startswith("newton.") else ("warp", "", module)
    sys.argv = [module, *arguments, "--device", device]
    found = {}

    def note_example(frame, *_):
        if frame.f_code.co_qualname == "Example.__init__":
            found["newton"] = frame.f_locals["self"]
            sys.setprofile(None)

    sys.setprofile(note_example if package == "newton" else None)
    names = runpy.run_module(f"{package}.examples.{rest}", run_name="__main__")
    return names | (vars(found["newton"]) if found else {})


def values_of(names, compared):
    paths = [path.split(".") for path in compared.split()]
    return [functools.reduce(getattr, rest, names[first]).numpy() for first, *rest in paths]


def check_example(command, compared):
    wp.config.enable_backward = command.startswith("optim.")
    if command.startswith(("newton.", "fem.")):  # nearly all of their time goes on compiling their kernels
        wp.config.optimization_level = 0
    with simulated_gpus(2):
        found = values_of(run_example(command, "cuda:1"), compared)
        # The simulated core has an attribute for each function that was looked up.
        calls = list(vars(wp._src.context.runtime.core))
    expected = values_of(run_example(command, "cpu"), compared) if compared else []
    for one, other in zip(found, expected, strict=True):
        assert other.any()
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-3)
    return {"calls": calls, "compared": len(expected)}


def check_tests(module, *names):
    findings = {}
    with simulated_gpus(2):
        running_tracker().findings.listener = lambda finding: findings.setdefault(str(finding))
        suites = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"warp.tests.{module}"))
        tests = unittest.TestSuite(test for suite in suites for test in suite if test.id().endswith(names))
        result = unittest.TextTestRunner().run(tests)
    assert result.wasSuccessful()
    return {"passed": result.testsRun - len(result.skipped), "findings": list(findings)}


if __name__ == "__main__":
    wp.config.log_level = wp.LOG_WARNING
    outcome = {"example": check_example, "tests": check_tests}[sys.argv[1]](*sys.argv[2:])
    print(f"\n{json.dumps(outcome)}")
