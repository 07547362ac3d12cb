"""The set-up that most of the simulation's tests share."""

import contextlib

import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, simulated_gpus


def raises(fault):
    return pytest.raises(SimulationError, match=fault) if fault else contextlib.nullcontext()


@contextlib.contextmanager
def two_streams(fault=None):
    """Two unrelated streams and two idle arrays; the block must raise ``fault``, or nothing if that is None."""
    with raises(fault), simulated_gpus(2) as gpus:
        a, b = wp.zeros(8), wp.zeros(8)
        wp.synchronize()
        yield gpus.non_blocking_stream(0), gpus.non_blocking_stream(0), a, b


def on(stream):
    """Make ``stream`` current without ordering it against anything."""
    return wp.ScopedStream(stream, sync_enter=False)
