"""How long written arrays and bindings stay alive, and when a collected binding waits for its writes."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import (
    write_attribute_from_warp,
)
from ovrtx_device.graphs import CapturedFill
from ovrtx_device.testing import simulated_gpus
from tests.support import buffered, fill, frame


def test_written_arrays_stay_alive_until_their_work_is_done_or_the_binding_closes(gpu, raw):
    with buffered(raw, gpu) as ring:
        data = wp.zeros(3, wp.mat44d, gpu)
        write_attribute_from_warp(ring, data, gpu)
        alive, data = weakref.ref(data), wp.zeros(3, wp.mat44d, gpu)
        write_attribute_from_warp(ring, data, gpu)
        assert alive() is not None
        alive = weakref.ref(data)
        del data
    assert alive() is None


@pytest.mark.parametrize("then", ["bind", "capture"])
def test_a_binding_that_is_collected_during_a_capture_is_waited_for_afterwards(then, device, raw):
    data, ring, wait = wp.zeros(3, wp.mat44d), buffered(raw, device), raw.write_async.return_value.wait
    frame(ring, device)
    with wp.ScopedCapture(device) as capture:
        del ring
        gc.collect()
        fill(data, 2)
    wp.capture_launch(capture.graph)
    assert (wait.call_count, data.numpy().min()) == (0, 2)
    with buffered(raw, device) if then == "bind" else CapturedFill(fill, device) as user:
        if then == "capture":
            user(data, 3)
        assert wait.call_count == 1


def test_a_failure_that_is_not_yet_reported_does_not_keep_its_binding_alive(cpu, mocker):
    failing = SimpleNamespace(write_async=lambda *_, **__: SimpleNamespace(wait=lambda: 1 / 0))
    ring, report = buffered(failing, cpu), mocker.patch("sys.unraisablehook")
    frame(ring, cpu)
    CapturedFill(fill, cpu)(wp.zeros(3, wp.mat44d, cpu), 1)  # waits for the write, and leaves its failure pending
    del ring
    gc.collect()
    assert report.call_args.args[0].exc_type is ZeroDivisionError


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_binding_that_outlives_its_simulation_waits_for_nothing(raw):
    with simulated_gpus(1) as gpus:
        frame(ring := buffered(raw, gpus.devices[0]), gpus.devices[0])
    del ring
    raw.write_async.return_value.wait.assert_not_called()
