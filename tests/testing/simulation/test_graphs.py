"""Graph capture and replay on the simulated GPUs."""

import gc
import threading

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.testing import kernels
from tests.testing.simulation.streams import on, raises, two_streams


def captured(function, stream=None):
    with wp.ScopedStream(stream, sync_enter=False), wp.ScopedCapture() as capture:
        function()
    return capture.graph


def test_a_capture_runs_nothing_and_each_replay_runs_all():
    with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
        total = wp.zeros(1)
        graph = captured(lambda: wp.launch(kernels.count, 3, [total]))
        assert total.numpy()[0] == 0
        for replays in (1, 2):
            wp.capture_launch(graph)
            assert total.numpy()[0] == 3 * replays


def test_a_graph_keeps_the_arguments_that_it_was_captured_with():
    with simulated_gpus():
        out = wp.zeros(4)
        launch = wp.launch(kernels.fill, 2, [out, 1.0], record_cmd=True)
        graph = captured(launch.launch)
        launch.set_param_at_index(1, 5.0)
        launch.set_dim(4)
        wp.capture_launch(graph)
        assert out.numpy().tolist() == [1, 1, 0, 0]


def test_a_captured_copy_reads_the_host_at_each_replay():
    with simulated_gpus():
        host, kept = np.zeros(8, np.float32), wp.zeros(4)
        graph = captured(lambda: kept.assign(host[4:]))
        host[:] = 7
        wp.capture_launch(graph)
        assert kept.numpy().tolist() == [7] * 4


@pytest.mark.parametrize(
    "copy",
    [
        lambda values: values.assign(np.ones(4, np.float32)),
        lambda values: values.assign([1, 2, 3, 4]),
        lambda values: wp.array(np.ones(4), dtype=float),
        lambda values, host=[]: wp.copy(values, host.pop()),
        lambda values, host=[]: wp.copy(host.pop()[:2], values[:2]),
    ],
)
def test_a_replay_after_its_host_memory_was_freed_is_found(copy):
    with raises("Used after it was freed: the host memory"), simulated_gpus():
        values = wp.zeros(4)
        for host in copy.__defaults__ or ():
            host.append(wp.zeros(4, device="cpu"))
        wp.capture_launch(captured(lambda: copy(values)))


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_work_on_another_gpu_than_the_captures_is_found(device):
    with raises(None if device == "cuda:1" else "on cuda:1 runs at once, and is in no graph"), simulated_gpus(2):
        values = wp.zeros(4, device="cuda:1")
        with wp.ScopedCapture(device):
            wp.launch(kernels.fill, 4, [values, 1.0], device="cuda:1")


@pytest.mark.parametrize("where", ["stream", "cpu"])
def test_replaying_an_empty_graph_whose_work_ran_outside_the_capture_is_reported(where):
    with two_streams("Empty graph") as (first, second, a, _):
        values, options = (a, {"stream": second}) if where == "stream" else (a.to("cpu"), {"device": "cpu"})
        wp.capture_launch(captured(lambda: wp.launch(kernels.fill, 8, [values, 1.0], **options), first))


@pytest.mark.torch
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_replay_from_a_torch_tensor_needs_its_storage(is_kept):
    import torch

    with raises(None if is_kept else "the host memory"), simulated_gpus():
        values, tensors = wp.zeros(4), [torch.ones(8)]
        graph = captured(lambda: wp.copy(values, wp.from_torch(tensors[0][4:])))
        del tensors[is_kept:]
        wp.capture_launch(graph)
        assert values.numpy().sum() == 4


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_copy_between_the_pools_of_two_gpus_cannot_be_captured(is_pooled):
    with simulated_gpus(2), wp.ScopedMempool("cuda:0", is_pooled):
        source, target = wp.zeros(4, device="cuda:0"), wp.zeros(4, device="cuda:1")
        refused = pytest.raises(RuntimeError, match="Warp copy error") if is_pooled else raises(None)
        with refused, wp.ScopedCapture("cuda:1"):
            wp.copy(target, source)


@pytest.mark.parametrize("fenced", [True, False])
def test_a_replay_is_checked_like_its_launches(fenced):
    fault = (
        rf"written by kernel fill \(argument 'out'\), captured at {__file__}:\d+ and replayed on .*\n.*capture_launch"
    )
    with two_streams(None if fenced else fault) as (first, second, a, b):
        graph = captured(lambda: wp.launch(kernels.fill, 8, [a, 1.0]))
        wp.capture_launch(graph, stream=first)
        if fenced:
            second.wait_stream(first)
        wp.copy(b, a, stream=second)
        wp.synchronize()


def test_launches_of_one_graph_on_two_streams_are_serialized():
    with two_streams() as (first, second, a, _):
        graph = captured(lambda: wp.launch(kernels.double, 8, [a]))
        wp.capture_launch(graph, stream=first)
        wp.capture_launch(graph, stream=second)
        wp.synchronize()


@pytest.mark.parametrize("joined", [True, False])
def test_the_branches_of_a_graph_are_ordered_only_by_what_was_captured(joined):
    with two_streams(None if joined else "Race.*\n.*on graph branch #1") as (first, second, a, b):

        def fork():
            second.wait_stream(first)
            wp.launch(kernels.fill, 8, [a, 1.0], stream=second)
            if joined:
                first.wait_stream(second)
            wp.launch(kernels.add_one, 8, [a, b])

        graph = captured(fork, first)
        assert not second.is_capturing
        wp.capture_launch(graph)
        assert b.numpy()[0] == 2


def test_a_replay_starts_after_earlier_work_and_ends_with_all_its_branches():
    with two_streams() as (first, second, a, b):
        graph = captured(lambda: (second.wait_stream(first), wp.copy(b, a, stream=second)), first)
        a.fill_(3.0)
        wp.capture_launch(graph)
        assert b.numpy()[0] == 3


def test_a_branch_stays_on_the_gpu_of_its_stream():
    with simulated_gpus(2) as gpus:
        out, other = wp.zeros(1, device="cuda:1"), gpus.devices[1].stream
        wp.synchronize()
        graph = captured(lambda: (other.wait_stream(wp.get_stream("cuda:0")), out.fill_(1.0)))
        wp.capture_launch(graph)
        wp.synchronize_device("cuda:0")
        assert out.numpy()[0] == 1


@pytest.mark.parametrize("left_out", [None, "record", "wait"])
def test_external_events_order_one_graph_after_another(left_out):
    with two_streams(left_out and "Race") as (first, second, a, b):
        event = wp.Event()
        writes = captured(lambda: (a.fill_(1.0), left_out == "record" or wp.record_event(event, external=True)))
        reads = captured(lambda: (left_out == "wait" or wp.wait_event(event, external=True), wp.copy(b, a)))
        wp.capture_launch(writes, stream=first)
        wp.capture_launch(reads, stream=second)
        wp.synchronize()
        assert b.numpy()[0] == 1


def test_a_replay_after_its_array_was_freed_is_reported():
    with raises("Used after it was freed"), simulated_gpus():
        graph = captured(wp.zeros(4).zero_)
        wp.capture_launch(graph)


def test_a_graph_owns_what_was_allocated_in_it():
    with simulated_gpus() as gpus:
        out = wp.zeros(100)
        free = gpus.devices[0].free_memory
        graph = captured(lambda: wp.copy(out, wp.ones(100)))
        wp.capture_launch(graph)
        assert out.numpy().sum() == 100
        del graph
        gc.collect()
        assert gpus.devices[0].free_memory == free


@pytest.mark.parametrize("as_graph", [False, True])
def test_conditional_nodes_decide_at_each_replay(as_graph):
    with simulated_gpus():
        condition, out = wp.zeros(1, dtype=int), wp.zeros(1)
        bodies = [lambda: out.fill_(1.0), lambda: out.fill_(2.0)]
        if as_graph:
            bodies = [captured(body) for body in bodies]
        graph = captured(lambda: (wp.capture_if(condition, *bodies), wp.launch(kernels.double, 1, [out])))
        for value, expected in ((1, 2), (0, 4), (1, 2)):
            condition.fill_(value)
            wp.capture_launch(graph)
            assert out.numpy()[0] == expected


def test_a_while_node_loops_until_its_condition_is_zero():
    with simulated_gpus():
        left, total = wp.zeros(1, dtype=int), wp.zeros(1)

        def body():
            wp.launch(kernels.count, 1, [total])
            wp.launch(kernels.count_down, 1, [left])

        graph = captured(lambda: wp.capture_while(left, body))
        for turns, expected in ((3, 3), (0, 3), (2, 5)):
            left.fill_(turns)
            wp.capture_launch(graph)
            assert total.numpy()[0] == expected


def test_a_condition_is_checked_like_any_read():
    with two_streams("read by wp.capture_if") as (first, second, a, _):
        condition = wp.zeros(1, dtype=int)
        graph = captured(lambda: wp.capture_if(condition, a.zero_))
        wp.synchronize()
        with on(first):
            condition.fill_(1)
        wp.capture_launch(graph, stream=second)


def test_a_condition_outside_a_capture_works_in_one_simulation_after_another():
    for _ in range(2):
        with simulated_gpus():
            out = wp.zeros(1)
            wp.capture_if(wp.ones(1, dtype=int), lambda out=out: out.fill_(1.0))
            assert out.numpy()[0] == 1


def test_a_forbidden_call_invalidates_the_capture_and_is_raised_again_on_exit():
    with raises("Forbidden during a graph capture"), simulated_gpus():
        values = wp.zeros(4)
        wp.capture_begin()
        with pytest.raises(SimulationError, match=r"array\.numpy\(\).*\n.*began\n.*capture_begin"):
            values.numpy()
        with pytest.raises(RuntimeError, match="capture failed"):
            wp.capture_end()


@pytest.mark.parametrize(("mode", "fault"), [("THREAD_LOCAL", None), ("GLOBAL", "Forbidden")])
def test_only_a_global_capture_restricts_other_threads(mode, fault):
    def allocate():
        with raises(fault):
            outcomes.append(wp.empty(4, device="cpu", pinned=True))

    outcomes = []
    with raises(fault), simulated_gpus():
        wp.capture_begin(capture_mode=wp.CaptureMode[mode])
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
    assert len(outcomes) == (fault is None)
