"""Waits, scopes and checks whose absence a consumer or the default stream can hide from the other tests."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    resolve_device,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device._in_flight import tidy
from ovrtx_device.graphs import CapturedFill, CapturedRead, _copy_node
from ovrtx_device.stage import StageWriter
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.support import PATHS, fill


@pytest.fixture
def gpu(simulated):
    """cuda:1, on a non-blocking stream. A race on it fails the test."""
    device = simulated.devices[1]
    device.set_stream(simulated.non_blocking_stream(device), sync=False)
    return device


@pytest.fixture
def raw(mocker):
    return mocker.Mock(spec=["map", "write", "write_async"])


@pytest.fixture
def graphs(mocker):
    """Captures that record nothing, and the spy that launches them."""
    mocker.patch.object(wp, "ScopedCapture", lambda device: contextlib.nullcontext(SimpleNamespace(graph=object())))
    return mocker.patch.object(wp, "capture_launch", autospec=True)


def buffered(raw, device, **options):
    return BufferedBinding(raw, device, count=3, dtype=wp.mat44d, **options)


def frame(binding, device):
    with map_attribute_for_warp_writes(binding, device) as out:
        fill(out, 1)


def nothing(*arrays):
    pass


def test_the_default_stream_is_passed_on_with_its_own_gpu_current(simulated, gpu, raw, graphs, mocker):
    gpu.set_stream(simulated.default_stream(gpu), sync=False)
    data, seen = wp.zeros(3, wp.mat44d, gpu), []
    ring, replay = buffered(raw, gpu), CapturedFill(nothing, gpu, stable=True)
    tensor = SimpleNamespace(__dlpack_device__=data.__dlpack_device__, __dlpack__=mocker.Mock())
    tensor.__dlpack__.return_value = wp.to_dlpack(data)
    raw.map.return_value = SimpleNamespace(tensor=data, unmap=mocker.Mock())
    var = mocker.Mock(**{"map.return_value": mocker.Mock(spec=["wait"])})
    mocker.patch("ovrtx_device._reads._select", return_value=[data])

    def enter(manager):
        with manager:
            simulated.devices[0].make_current()

    replay(data)
    for spy, call in [
        (raw.write, lambda: write_attribute_from_warp(raw, data, gpu)),
        (raw.write_async, lambda: enter(map_attribute_for_warp_writes(ring, gpu))),
        (raw.map.return_value.unmap, lambda: enter(map_attribute_for_warp_writes(raw, gpu))),
        (var.map, lambda: enter(map_render_var_for_warp_reads(var, gpu))),
        (tensor.__dlpack__, lambda: write_attribute_from_warp(ring, tensor, gpu)),
        (graphs, lambda: replay(data)),
        (mocker.patch.object(wp, "synchronize_stream"), ring.close),
    ]:
        spy.side_effect = lambda *arguments, **options: seen.append(wp.get_device("cuda").alias) or mocker.DEFAULT
        simulated.devices[0].make_current()
        call()
        spy.side_effect = None
        assert (set(seen), wp.get_device("cuda").alias) == ({"cuda:1"}, "cuda:0"), spy
        seen.clear()
    tensor.__dlpack__.assert_called_once_with(stream=1)


def test_leaving_the_default_stream_joins_that_of_the_right_gpu(simulated, gpu, raw):
    other = gpu.stream
    gpu.set_stream(simulated.default_stream(gpu), sync=False)
    with buffered(raw, gpu) as ring:
        gpu.set_stream(other, sync=False)
        simulated.devices[0].make_current()
        frame(ring, gpu)  # races with the zeroing of its buffer, unless it is ordered behind it
    assert raw.write_async.call_args.kwargs["cuda_stream"] == other.cuda_stream


def test_a_buffered_write_is_fenced_on_the_stream_that_ends_its_block(simulated, gpu, raw):
    with buffered(raw, gpu) as ring, map_attribute_for_warp_writes(ring, gpu):
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
    assert raw.write_async.call_args.kwargs["cuda_stream"] == gpu.stream.cuda_stream


def test_written_arrays_are_held_until_their_stream_has_passed_and_no_longer_than_close(gpu, raw):
    with buffered(raw, gpu) as ring:
        data = wp.zeros(3, wp.mat44d, gpu)
        write_attribute_from_warp(ring, data, gpu)
        alive, data = weakref.ref(data), wp.zeros(3, wp.mat44d, gpu)
        write_attribute_from_warp(ring, data, gpu)
        assert alive() is not None
        alive = weakref.ref(data)
        del data
    assert alive() is None


@pytest.mark.parametrize("interrupts", [1, 2])
def test_ctrl_c_does_not_end_the_wait_for_a_callers_array_and_a_second_does_not_free_it(interrupts, cpu, raw):
    wait = raw.write_async.return_value.wait
    wait.side_effect = [*[KeyboardInterrupt] * interrupts, None, None]
    with buffered(raw, cpu) as ring:
        data = wp.zeros(3, wp.mat44d, cpu)
        with pytest.raises(KeyboardInterrupt):
            write_attribute_from_warp(ring, data, cpu)
        alive, data = weakref.ref(data), wp.zeros(3, wp.mat44d, cpu)
        gc.collect()
        assert (wait.call_count, alive() is not None) == (2, interrupts == 2)
        write_attribute_from_warp(ring, data, cpu)
        assert (wait.call_count, alive()) == (interrupts + 2, None)


@pytest.mark.parametrize("waiting_for", ["write", "stream"])
def test_ctrl_c_in_close_frees_nothing(waiting_for, gpu, raw, mocker):
    ring = buffered(raw, gpu)
    with map_attribute_for_warp_writes(ring, gpu) as out:
        alive = weakref.ref(out)
    del out
    synchronize = mocker.patch.object(wp, "synchronize_stream", wraps=wp.synchronize_stream)
    wait = synchronize if waiting_for == "stream" else raw.write_async.return_value.wait
    wait.side_effect = [KeyboardInterrupt, mocker.DEFAULT, mocker.DEFAULT]
    with pytest.raises(KeyboardInterrupt):
        ring.close()
    gc.collect()
    assert alive() is not None
    ring.close()
    assert alive() is None


def test_running_out_of_memory_half_way_frees_nothing_in_use(gpu, raw, mocker):
    zeros = mocker.patch.object(wp, "zeros", side_effect=[mocker.DEFAULT, MemoryError], wraps=wp.zeros)
    with pytest.raises(MemoryError):
        buffered(raw, gpu)
    gc.collect()
    assert zeros.call_count == 2


def test_a_block_outlasts_its_closed_binding(gpu, raw):
    ring = buffered(raw, gpu)
    with pytest.raises(RuntimeError, match="closed"), map_attribute_for_warp_writes(ring, gpu) as out:
        ring.close()
        fill(out, 1)
    assert gpu.stream.is_complete and not raw.mock_calls
    fill(out, 2)
    assert not gpu.stream.is_complete  # the control: unwaited work shows
    wp.synchronize_stream(gpu.stream)


@pytest.mark.ovstage
def test_an_interrupted_ovstage_wait_still_reports_and_releases_its_operation(stage, device, mocker):
    with StageWriter(stage, device) as writer:
        frame(writer.bind(PATHS, "omni:xform", wp.mat44d), device)
        native = mocker.patch.object(stage, "_wait_and_release", wraps=stage._wait_and_release)
        native.side_effect = [KeyboardInterrupt, RuntimeError("it failed")]
        with pytest.raises(KeyboardInterrupt):
            writer.commit()
        with pytest.raises(RuntimeError, match="it failed"):
            writer.commit()

        def released_then_interrupted(*arguments):
            native.side_effect = None
            native(*arguments)
            raise KeyboardInterrupt

        native.side_effect = released_then_interrupted
        with pytest.raises(KeyboardInterrupt):
            writer.commit()
        assert writer.commit() == 2


def test_flush_and_the_next_commit_report_a_pipelined_write(gpu, doubles):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
        for before, call in ((nothing, writer.flush), (writer.commit, writer.commit)):
            doubles.fail_next("Stage.write_attribute", RuntimeError("lost"), on_wait=True)
            frame(binding, gpu)
            options = {} if before is nothing else {"wait": False}
            before(**options)
            with pytest.raises(RuntimeError, match="lost"):
                call(**options)


def test_a_capture_first_waits_for_a_pipelined_seal(gpu, doubles, graphs):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        writer.commit(wait=False)
        assert not doubles.calls("Operation.wait")
        with CapturedFill(nothing, gpu, stable=True) as replay:
            replay(wp.zeros(1, device=gpu))
        assert len(doubles.calls("Operation.wait")) == 1


def test_each_entry_refuses_a_capture(device, raw):
    data, ring = wp.zeros(3, wp.mat44d), buffered(raw, device)
    calls = [lambda: buffered(raw, device), lambda: CapturedFill(nothing, device)(data)]
    with wp.ScopedCapture(device):
        for call in (*calls, map_render_var_for_warp_reads(raw, device).__enter__):
            with pytest.raises(RuntimeError, match="outside a graph capture"):
                call()
    with (
        contextlib.ExitStack() as later,
        pytest.raises(RuntimeError, match="outside a graph capture"),
        map_attribute_for_warp_writes(ring, device),
    ):
        later.enter_context(wp.ScopedCapture(device))
    ring.close()
    assert raw.mock_calls == []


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


def test_a_captured_split_gives_the_graph_its_arrays(device, mocker):
    tiled, out = wp.ones((2, 2, 4), wp.uint8), wp.zeros((1, 2, 2, 4), wp.uint8)
    split_tiles(tiled, out)
    launch = mocker.spy(wp, "launch")
    with wp.ScopedCapture(device):
        split_tiles(tiled, out)
    _, _, (source, _), (target,) = launch.call_args.args
    assert source._ref is tiled and target._ref is out


def test_devices_are_checked_at_the_side_doors(simulated, gpu, raw, mocker):
    with pytest.raises(TypeError, match="resolve_device"):
        StageWriter(mocker.Mock(), "cuda:1")
    mocker.patch.object(wp, "from_dlpack", return_value=wp.zeros(3, wp.mat44d, "cuda:0"))
    with pytest.raises(DeviceMismatchError):
        write_attribute_from_warp(raw, np.zeros(3), gpu)
    mocker.patch.object(gpu, "is_primary", False)
    with pytest.raises(ValueError, match="primary"):
        resolve_device(gpu)


def test_a_function_is_captured_with_its_device_and_a_stream_of_its_own_current(gpu, cpu, graphs):
    seen = {}
    for device in (gpu, cpu):
        with CapturedFill(lambda out: seen.update({str(wp.get_device()): gpu.stream}), device, stable=True) as replay:
            replay(wp.zeros(1, device=device))
    assert list(seen) == ["cuda:1", "cpu"] and seen["cuda:1"] is not gpu.stream


def test_a_copy_node_is_redefined_with_its_gpu_current(simulated, gpu, mocker):
    node = object.__new__(_copy_node.CopyNode)
    node._driver, node._end, node._node, node._parameters = mocker.Mock(), "dst", None, SimpleNamespace()
    node.graph, seen = SimpleNamespace(graph_exec=None, device=gpu), []
    node._driver.cuGraphMemcpyNodeSetParams = lambda *_: seen.append(wp.get_device("cuda").alias) or (0,)
    simulated.devices[0].make_current()
    node.point_at(SimpleNamespace(ptr=64))
    assert seen == ["cuda:1"]


def test_replays_on_two_streams_take_turns_in_the_staging_buffer(graphs, monkeypatch):
    def replay_on_two_streams():
        with simulated_gpus(1) as gpus, CapturedRead(nothing, gpus.devices[0], retarget=False) as read:
            for _ in range(2):
                gpus.devices[0].set_stream(gpus.non_blocking_stream("cuda:0"), sync=False)
                read(source := wp.zeros(4))
                kept.append(source)

    kept = []
    replay_on_two_streams()
    monkeypatch.setattr("ovrtx_device.graphs._captured.stream_after", lambda device, earlier: device.stream)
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
    assert alive() is None  # which the simulation reports unless the stream has been waited for


def test_a_graph_that_is_collected_during_a_capture_is_waited_for_after_it(gpu, graphs, mocker):
    replay = CapturedFill(nothing, gpu, stable=True)
    replay(wp.zeros(1, device=gpu))
    wait = mocker.spy(wp, "synchronize_stream")
    capturing = mocker.patch.object(wp.Device, "is_capturing", mocker.PropertyMock(return_value=True))
    del replay
    gc.collect()
    wait.assert_not_called()
    capturing.return_value = False
    tidy(gpu)
    wait.assert_called_once_with(gpu.stream)
    mocker.stopall()
