"""Finalizers never synchronize a real stream during a simulation, or a simulated stream after one."""

import gc
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device.testing import simulated_gpus
from ovrtx_device.testing._simulation import warp_caches
from tests.support import buffered, frame


@pytest.mark.parametrize("gpu_is", ["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_binding_dropped_before_a_simulation_is_finalized_only_after_it(gpu_is, raw, mocker):
    device = wp.get_device("cuda:0" if gpu_is == "real" else "cpu")
    cycle = [buffered(raw, device)]
    cycle.append(cycle)
    frame(cycle[0], device)
    if gpu_is == "pretended":
        mocker.patch.object(wp, "get_cuda_devices", return_value=[SimpleNamespace(has_context=True)])
    gc.collect()  # moves the cycle to the oldest generation, which gc.collect(1) does not examine
    del cycle
    with simulated_gpus(1):
        gc.collect()
        raw.write_async.return_value.wait.assert_not_called()
    gc.collect()
    raw.write_async.return_value.wait.assert_called_once()


def test_a_binding_that_is_collected_as_the_simulation_ends_has_nothing_to_wait_for(raw, mocker, lost_errors):
    with simulated_gpus(1) as gpus:
        held = [buffered(raw, gpus.devices[0])]
        frame(held[0], gpus.devices[0])
        wp.synchronize()
        # The caches are looked up after the devices have ended.
        tidying = mocker.patch.object(warp_caches, "_caches", side_effect=lambda: held.clear() or [])
    tidying.assert_called()
    assert lost_errors == []
