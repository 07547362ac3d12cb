"""Runs the tests that Newton ships for its RTX viewer, from its installed package, on simulated GPUs.

Their skip conditions are evaluated on import, so they are loaded inside a simulation. Each test then runs in a new
simulation, so that a finding belongs to one test. The last line printed is JSON that lists the problems of each test.
Arguments select tests.
"""

import gc
import json
import sys
import traceback
import unittest

import warp as wp

from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.integration.newton_viewer import OVRTX

MODULES = [f"newton.tests.test_viewer_rtx{suffix}" for suffix in ("", "_markers", "_rendering_pause")]


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


def problems_of(case):
    result, problems = unittest.TestResult(), []
    try:
        with simulated_gpus(2), ovrtx_doubles(OVRTX):
            unittest.TestSuite([case]).run(result)
            gc.collect()
    except Exception:
        problems.append({"kind": "finding", "text": traceback.format_exc()})
    for kind, entries in {"error": result.errors, "assertion": result.failures, "skip": result.skipped}.items():
        problems += [{"kind": kind, "text": text} for _, text in entries]
    return problems


if __name__ == "__main__":
    wp.config.log_level = wp.LOG_WARNING
    with simulated_gpus(2), ovrtx_doubles(OVRTX):
        cases = list(cases_in(unittest.defaultTestLoader.loadTestsFromNames(MODULES)))
    gc.freeze()  # so that each collection looks only at what one test made
    chosen = [case for case in cases if not sys.argv[1:] or any(word in case.id() for word in sys.argv[1:])]
    print(json.dumps({case.id().rpartition(".")[2]: problems_of(case) for case in chosen}))
