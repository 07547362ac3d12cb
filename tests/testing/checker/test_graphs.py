"""Tests the checking of Warp graphs: a capture accesses no memory, and each replay makes the captured accesses."""

import pytest
import warp as wp

from ovrtx_device.graphs import CapturedFill
from tests.testing import kernels
from tests.testing.checker.test_warp import both_ways, two_streams


def captured(stream, work):
    with wp.ScopedStream(stream, sync_enter=False), wp.ScopedCapture(stream=stream) as capture:
        work()
    return capture.graph


@both_ways
def test_a_replay_is_checked_like_its_launches_and_a_capture_is_not(machine, fenced):
    with two_streams(machine, not fenced and "race") as (first, second, a, b):
        graph = captured(first, lambda: wp.launch(kernels.add_one, 8, [wp.zeros(8), a]))
        wp.copy(b, a, stream=second)
        wp.synchronize()
        for _ in range(2):
            wp.capture_launch(graph, stream=first)
        if fenced:
            second.wait_stream(first)
        wp.copy(b, a, stream=second)
        wp.synchronize()
    for finding in machine.report.findings:
        assert f"kernel add_one (argument 'out'), captured at {__file__}:" in str(finding)
        assert "wp.capture_launch(graph, stream=first)" in str(finding)
        assert finding.count == 1


@both_ways
def test_two_branches_of_one_graph_race_unless_fenced(machine, fenced):
    def branches():
        second.wait_stream(first)
        wp.launch(kernels.fill, 8, [a, 1.0], stream=second)
        if fenced:
            first.wait_stream(second)
        wp.copy(b, a, stream=first)
        first.wait_stream(second)

    with two_streams(machine, not fenced and "race") as (first, second, a, b):
        wp.capture_launch(captured(first, branches), stream=first)
        first.wait_stream(second)
        wp.launch(kernels.fill, 8, [a, 2.0], stream=first)


@both_ways
def test_a_captured_fill_counts_as_a_write_to_its_current_buffer(machine, fenced):
    with (
        two_streams(machine, not fenced and "race") as (first, second, a, b),
        wp.ScopedStream(first),
        CapturedFill(lambda out: out.fill_(1.0), machine.device) as fill,
    ):
        fill(b)
        wp.synchronize()
        fill(a)
        if fenced:
            second.wait_stream(first)
        wp.copy(wp.empty(8, device="cpu"), a, stream=second)
    assert machine.report.watched["graph replays"] == 2


@both_ways
def test_a_kernel_in_a_captured_fill_is_seen(machine, fenced):
    with (
        two_streams(machine, not fenced and "race") as (first, second, a, b),
        wp.ScopedStream(first),
        CapturedFill(lambda out: wp.launch(kernels.fill, 8, [out, 1.0]), machine.device, stable=True) as fill,
    ):
        fill(a)
        if fenced:
            second.wait_stream(first)
        wp.copy(b, a, stream=second)
        wp.synchronize()


@both_ways
def test_an_external_event_orders_two_graphs(machine, fenced):
    with two_streams(machine, not fenced and "race") as (first, second, a, b):
        event = wp.Event()
        writer = captured(first, lambda: (a.zero_(), wp.record_event(event, external=True)))
        reader = captured(second, lambda: (fenced and wp.wait_event(event, external=True), wp.copy(b, a)))
        wp.capture_launch(writer, stream=first)
        wp.capture_launch(reader, stream=second)


@both_ways
@pytest.mark.parametrize("touched", ["the condition", "the child graph's array"])
def test_a_conditional_node_accesses_its_condition_and_its_bodys_arrays(machine, fenced, touched):
    with two_streams(machine, not fenced and "race") as (first, second, a, _):
        condition = wp.ones(1, dtype=int)
        wp.synchronize()
        child = captured(first, a.zero_)
        graph = captured(first, lambda: wp.capture_if(condition, child))
        wp.capture_launch(graph, stream=first)
        if fenced:
            second.wait_stream(first)
        with wp.ScopedStream(second):
            (condition if touched == "the condition" else a).zero_()
        wp.synchronize()


@both_ways
def test_a_stream_first_seen_in_a_capture_is_later_recognised_as_blocking(machine, fenced):
    older = wp.Stream()
    with two_streams(machine, not fenced and "race") as (first, _, a, b):
        captured(first, lambda: (older.wait_stream(first), wp.copy(b, a, stream=older), first.wait_stream(older)))
        wp.copy(b, a, stream=older if fenced else first)  # the default stream waits for it, since it is blocking
        b.numpy()


def test_one_graph_never_races_with_itself(machine):
    with two_streams(machine) as (first, second, a, _):
        graph = captured(first, a.zero_)
        wp.capture_launch(graph, stream=first)
        wp.capture_launch(graph, stream=second)


@pytest.mark.parametrize("kept", [True, False])
def test_replaying_a_graph_whose_array_was_freed_is_reported(two_gpus, kept):
    with two_streams(two_gpus, not kept and "used-after-end") as (first, _, _, _):
        arrays = [wp.zeros(8)]
        wp.synchronize()
        graph = captured(first, arrays[0].zero_)
        if not kept:
            arrays.clear()
        wp.capture_launch(graph, stream=first)
        wp.synchronize()


def test_a_graph_from_before_the_check_is_named_as_unseen(machine):
    a = wp.zeros(8)
    graph = captured(machine.device.stream, a.zero_)
    with machine.checked(unseen=1) as report:
        wp.capture_launch(graph)
    assert "captured before the check began (1 time)" in " ".join(report.as_json()["not_seen"])
