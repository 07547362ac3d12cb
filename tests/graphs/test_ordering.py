"""Stream ordering of captures and replays, and the lifetimes of the arrays that they use."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device._core.lifetimes import run_postponed_clean_ups
from ovrtx_device.graphs import CapturedFill, CapturedRead, _copy_node
from ovrtx_device.stage import StageWriter
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.support import nothing, remove_the_fence_between_streams


def test_a_capture_first_waits_for_a_pipelined_seal(gpu, doubles, graphs):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        writer.commit(wait=False)
        # So far the writer has waited for the write floor, but not for the seal.
        waits = len(doubles.calls("Operation.wait"))
        with CapturedFill(nothing, gpu, stable=True) as replay:
            replay(wp.zeros(1, device=gpu))
        assert len(doubles.calls("Operation.wait")) == waits + 1


def test_a_function_is_captured_with_its_device_and_a_stream_of_its_own_current(gpu, cpu, graphs):
    seen = {}
    for device in (gpu, cpu):
        with CapturedFill(lambda out: seen.update({str(wp.get_device()): id(gpu.stream)}), device, stable=True) as fill:
            fill(wp.zeros(1, device=device))
    assert list(seen) == ["cuda:1", "cpu"] and seen["cuda:1"] != id(gpu.stream)


def test_a_copy_node_is_redefined_with_its_gpu_current(simulated, gpu, mocker):
    node = object.__new__(_copy_node.CopyNodes)
    node._driver, node._nodes = mocker.Mock(), [(None, SimpleNamespace(), "dstDevice")]
    node.graph, seen = SimpleNamespace(graph_exec=None, device=gpu), []
    node._driver.cuGraphMemcpyNodeSetParams = lambda *_: seen.append(wp.get_device("cuda").alias) or (0,)
    simulated.devices[0].make_current()
    node.point_at(SimpleNamespace(ptr=64))
    assert seen == ["cuda:1"]


def test_replays_on_two_streams_are_ordered_because_they_share_the_staging_buffer(graphs, monkeypatch):
    def replay_on_two_streams():
        with simulated_gpus(1) as gpus, CapturedRead(nothing, gpus.devices[0], retarget=False) as read:
            for _ in range(2):
                gpus.devices[0].set_stream(gpus.non_blocking_stream("cuda:0"), sync=False)
                read(source := wp.zeros(4))
                kept.append(source)

    kept = []
    replay_on_two_streams()
    remove_the_fence_between_streams(monkeypatch)
    with pytest.raises(SimulationError, match=r"^Race"):
        replay_on_two_streams()


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_graphs_arrays_outlive_its_last_replay(ending, gpu, graphs):
    out, replay = wp.zeros(3, wp.mat44d, gpu), CapturedFill(nothing, gpu, stable=True)
    replay(out)
    alive = weakref.ref(out)
    del out
    assert alive() is not None
    if ending == "close":
        replay.close()
    else:
        del replay
    gc.collect()
    assert alive() is None  # the simulation reports this free unless the stream was waited for first


def test_a_graph_that_is_collected_during_a_capture_is_waited_for_after_it(gpu, graphs, mocker):
    replay = CapturedFill(nothing, gpu, stable=True)
    replay(wp.zeros(1, device=gpu))
    wait = mocker.spy(wp, "synchronize_stream")
    capturing = mocker.patch.object(wp.Device, "is_capturing", mocker.PropertyMock(return_value=True))
    del replay
    gc.collect()
    wait.assert_not_called()
    capturing.return_value = False
    run_postponed_clean_ups(adapt(gpu))
    wait.assert_called_once_with(gpu.stream)
    mocker.stopall()


def test_a_dropped_graphs_arrays_outlive_its_last_replay(gpu):
    out = wp.zeros(4, device=gpu)
    with CapturedFill(wp.copy, gpu, stable=True, max_graphs=1) as fill:
        for value in (1.0, 2.0, 3.0):
            fill(out, wp.full(4, value, device=gpu))
            gc.collect()  # the simulation reports an array that is freed under a replay
    assert set(out.numpy()) == {3}


def test_a_replay_on_the_default_stream_makes_its_gpu_current(simulated, gpu):
    gpu.set_stream(simulated.default_stream(gpu))
    out, source = wp.zeros(4, device=gpu), wp.ones(4, device=gpu)
    with CapturedFill(wp.copy, gpu, stable=True) as fill:
        for _ in range(2):
            simulated.devices[0].make_current()
            fill(out, source)
            assert wp.get_device("cuda") is simulated.devices[0]
    assert set(out.numpy()) == {1}
