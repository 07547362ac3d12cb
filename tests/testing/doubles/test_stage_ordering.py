"""When ovstage's work starts and ends on simulated GPUs. Faulty programs are tested beside correct ones."""

import ctypes
import gc

import numpy as np
import pytest
import warp as wp

from ovrtx_device import stream_handle
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.tracker import Tracker
from tests.testing.doubles.stages import simulated_stage

pytestmark = pytest.mark.ovstage

UNFENCED = "Race.*ovstage's write of 'v'.*stages.py.*Fix: Pass cuda_stream="
REFILLED = "Race.*read by ovstage's write.*Fix: Call wait"


@pytest.mark.parametrize(
    ("fence", "fault"),
    [
        ("stream", None),
        ("event", None),
        ("none", UNFENCED),
        ("zero", UNFENCED),
        ("default stream", "Race.*Fix: .*sync_exit=True.*rather than keeping"),
        ("early event", "Race.*Fix: .*sync_exit=True.*record it after the work"),
    ],
)
def test_a_write_needs_a_fence_that_follows_the_fill(fence, fault):
    with simulated_stage(fault) as rig:
        tensor, early = rig.ovstage.make_dltensor(rig.buffer), rig.device.stream.record_event()
        rig.buffer.fill_(3)
        late = rig.device.stream.record_event()
        options = {
            "stream": {"cuda_stream": stream_handle(rig.device)},
            "event": {"cuda_event": late.cuda_event},
            "zero": {"cuda_stream": 0},
            "default stream": {"cuda_stream": 1},
            "early event": {"cuda_event": early.cuda_event},
        }
        rig.write(tensor, **options.get(fence, {})).wait()
        assert rig.committed() == [3, 3]


@pytest.mark.parametrize(("handle", "fault"), [(1, None), (0, UNFENCED)])
def test_the_default_stream_is_handle_one(handle, fault):
    with simulated_stage(fault) as rig:
        rig.device.set_stream(rig.gpus.default_stream(rig.device), sync=False)
        rig.buffer.fill_(3)
        rig.write(rig.buffer, cuda_stream=handle).wait()


@pytest.mark.parametrize(
    ("wait", "fault"),
    [
        ("nothing", REFILLED),
        ("the write", None),
        ("its id", None),
        ("its seal", None),
        ("an earlier seal", REFILLED),
        ("a seal that was queued first", REFILLED),
        ("a later write of its ordinal", None),
        ("a write of another ordinal", REFILLED),
        ("the whole GPU", REFILLED),
        ("the end of the stage", None),
    ],
)
def test_a_source_is_in_use_until_a_wait_covers_its_write(wait, fault):
    with simulated_stage(fault) as rig:
        queued_first = rig.stage.advance_write_floor(1)
        operation = rig.fenced_write(rig.buffer, ordinal=2)
        {
            "nothing": lambda: None,
            "the write": operation.wait,
            "its id": lambda: rig.stage.wait_op_raw(operation.op_id),
            "its seal": lambda: rig.seal(2),
            "an earlier seal": lambda: rig.seal(1),
            "a seal that was queued first": lambda: rig.stage.wait_op_raw(queued_first.op_id),
            "a later write of its ordinal": lambda: rig.write(np.zeros(2), "w", 2).wait(),
            "a write of another ordinal": lambda: rig.fenced_write(rig.other, "w", 3).wait(),
            "the whole GPU": lambda: wp.synchronize_device(rig.device),
            "the end of the stage": lambda: (rig.stage.release_op(operation.op_id), queued_first.wait(), rig.close()),
        }[wait]()
        rig.buffer.fill_(1)
        if wait != "the end of the stage":
            queued_first.wait()
            rig.stage.release_op(operation.op_id)


@pytest.mark.parametrize(
    ("scope", "listed", "fault"),
    [("INCLUDE", "v", None), ("INCLUDE", "w", REFILLED), ("EXCLUDE", "w", None), ("EXCLUDE", "v", REFILLED)],
)
def test_a_seal_of_some_attributes_ends_only_their_writes(scope, listed, fault):
    with simulated_stage(fault) as rig:
        operation = rig.fenced_write(rig.buffer, rig.names.intern_token("v"))
        rig.stage.advance_write_floor(1, rig.ovstage.Scope[scope], [rig.names.intern_token(listed)]).wait()
        rig.buffer.fill_(1)
        operation.wait()


@pytest.mark.parametrize(("timed_out", "fault"), [(False, None), (True, REFILLED)])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_wait_that_times_out_leaves_the_source_in_use(timed_out, fault, by_id, mocker):
    with simulated_stage(fault) as rig:
        operation, codes = rig.fenced_write(rig.buffer), rig.ovstage.ErrorCode
        if timed_out:
            mocker.patch.object(rig.stage._api, "ovstage_wait_op", return_value=codes.TIMEOUT)
        if by_id:
            assert rig.stage.wait_op(operation.op_id, 0)[0] == (codes.TIMEOUT if timed_out else codes.OK)
            rig.stage.release_op(operation.op_id)
        elif timed_out:
            with pytest.raises(RuntimeError, match="TIMEOUT"):
                operation.wait(0)
        else:
            operation.wait(0)
        mocker.stopall()
        rig.buffer.fill_(1)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_a_wait_that_a_signal_interrupts_has_ended_its_write(interruption, mocker):
    with simulated_stage() as rig:
        operation, native_wait = rig.fenced_write(wp.ones(2, float, rig.device)), rig.stage._api.ovstage_wait_op

        def interrupted(*arguments):  # Python runs a signal's handler when the native call returns
            native_wait(*arguments)
            raise interruption

        mocker.patch.object(rig.stage._api, "ovstage_wait_op", interrupted)
        with pytest.raises(interruption):
            operation.wait()
        mocker.stopall()
        assert operation._keepalive is None  # ovstage has dropped the source, and that free must not be reported


def test_a_wait_with_a_bad_timeout_leaves_the_source_in_use():
    with simulated_stage(REFILLED) as rig:
        operation = rig.fenced_write(rig.buffer)
        with pytest.raises(TypeError):
            operation.wait(None)
        rig.buffer.fill_(1)


@pytest.mark.parametrize(
    ("waits", "fault"),
    [
        ("operation", "Fix: .*availability_event"),
        ("seal operation", "Fix: .*availability_event"),
        ("event operation", "Fix: .*availability_event"),
        ("operation event", None),
        ("operation stream", None),
    ],
)
def test_a_write_with_a_placement_reads_its_source_until_the_availability_event(waits, fault):
    with simulated_stage(fault) as rig:
        event, side = wp.Event(rig.device), rig.gpus.non_blocking_stream(rig.device)
        operation = rig.fenced_write(rig.buffer, placement=rig.placement(side, event))
        for name in waits.split():
            {
                "operation": operation.wait,
                "seal": rig.seal,
                "event": lambda: rig.device.stream.wait_event(event),
                "stream": lambda: rig.device.stream.wait_stream(side),
            }[name]()
        rig.buffer.fill_(1)


@pytest.mark.parametrize(("is_array", "fault"), [(False, None), (True, UNFENCED)])
def test_a_placements_stream_orders_only_a_fixed_size_write(is_array, fault):
    with simulated_stage(fault) as rig:
        rig.buffer.fill_(2)
        rig.write(rig.buffer, is_array=is_array, placement=rig.placement(rig.device.stream)).wait()
        rig.buffer.fill_(3)
        assert rig.committed() == [2, 2]


@pytest.mark.parametrize(("fences_both", "fault"), [(True, None), (False, "ovstage's write of 'w'")])
def test_each_write_of_a_batch_has_its_own_fence(fences_both, fault):
    with simulated_stage(fault) as rig:
        side, describe = rig.gpus.non_blocking_stream(rig.device), rig.ovstage.WriteDesc
        rig.buffer.fill_(1)
        with wp.ScopedStream(side, sync_enter=False):
            rig.other.fill_(2)
        writes = [
            describe("v", rig.buffer, False, cuda_stream=stream_handle(rig.device)),
            describe("w", rig.other, False, cuda_stream=side.cuda_stream * fences_both),
        ]
        rig.stage.write_attributes(rig.query, writes, 1).wait()
        assert (rig.committed("v"), rig.committed("w")) == ([1, 1], [2, 2])


@pytest.mark.parametrize(("refilled", "fault"), [(slice(5, 8), None), (slice(4, 8), REFILLED)])
def test_a_table_of_descriptors_may_change_as_soon_as_the_call_returns(refilled, fault):
    with simulated_stage(fault) as rig:
        points = wp.array(np.arange(8), dtype=float, device=rig.device)
        first = rig.ovstage.make_dltensor(points)
        table, sizes = (type(first) * 2)(first, first), (ctypes.c_int64 * 2)(2, 3)
        rows = list(table)
        for index, row in enumerate(rows):
            row.shape = ctypes.cast(ctypes.byref(sizes, 8 * index), ctypes.POINTER(ctypes.c_int64))
        rows[1].data += 8
        operation = rig.fenced_write(rows, is_array=True)
        sizes[:] = 1, 1
        points[refilled].fill_(-1)
        operation.wait()
        assert rig.committed() == [[0, 1], [2, 3, 4]]


def test_adjacent_rows_are_recorded_as_one_access(mocker):
    with simulated_stage(False) as rig:
        points, query = wp.zeros(200, device=rig.device), rig.query_of([f"/m{index}" for index in range(100)])
        rows, record = [points[start : start + 2] for start in range(0, 200, 2)], mocker.spy(Tracker, "record")
        rig.stage.write_attribute(query, "v", 1, rows, is_array=True, cuda_stream=stream_handle(rig.device)).wait()
    assert [len(call.args[2]) for call in record.call_args_list] == [1]


@pytest.mark.parametrize(("wait", "fault"), [("write", None), ("seal", None), ("", "destroyed: a CUDA event")])
def test_the_event_of_a_fence_has_to_live_until_the_write_is_over(wait, fault):
    with simulated_stage(fault) as rig:
        event = rig.device.stream.record_event()
        operation = rig.write(rig.buffer, cuda_event=event.cuda_event)
        if wait:
            operation.wait() if wait == "write" else rig.seal()
        del event
        if wait != "write":
            operation.wait()


def test_the_operation_keeps_a_source_that_its_caller_drops():
    with simulated_stage() as rig:
        rig.fenced_write(wp.full(2, 4.0, device=rig.device)).wait()
        assert rig.committed() == [4, 4]


@pytest.mark.parametrize(("mistake", "fault"), [("long", "Out of bounds"), ("gpu", "Wrong device"), ("freed", "freed")])
def test_a_descriptor_of_the_wrong_memory_is_found(mistake, fault):
    with simulated_stage(fault) as rig:
        source = wp.zeros(2, device=rig.device)
        wp.synchronize_device(rig.device)
        view = wp.array(ptr=source.ptr, shape=2**28 if mistake == "long" else 2, dtype=float, device=rig.device)
        tensor = rig.ovstage.make_dltensor(view)
        tensor.device.device_id = int(mistake != "gpu")
        if mistake == "freed":
            del source
        rig.write(tensor, is_array=True).wait()


@pytest.mark.parametrize("call", ["write", "seal", "refused write"])
def test_an_operation_that_nobody_waits_for_is_reported(call):
    with simulated_stage("Left open.*ovstage operation.*tests.testing.doubles") as rig:
        rig.stage.advance_write_floor(1) if call == "seal" else rig.write(np.zeros(2), ordinal=int(call == "write"))


def first_on_the_gpu(rig, read):
    group = read.wait().fetch_next()
    rig.callback(lambda: group.released or rig.stage.release_group(group))
    return group, wp.from_dlpack(group.dlpack(0))


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ("copy sync release", None),
        ("copy release", "Race on ovstage's read group of 'v'.*Fix: A read group is valid only until"),
        ("release copy", "Used after it was released"),
    ],
)
def test_a_read_group_on_a_gpu_is_valid_until_its_release(steps, fault):
    with simulated_stage(fault) as rig:
        rig.write(np.array([5, 6], np.float32)).wait()
        rig.seal()
        with rig.read(placement=rig.placement()) as read:
            group, values = first_on_the_gpu(rig, read)
            assert values.device == rig.device
            for step in steps.split():
                {
                    "copy": lambda: wp.copy(rig.buffer, values),
                    "sync": lambda: wp.synchronize_stream(rig.device),
                    "release": lambda: rig.stage.release_group(group),
                }[step]()
        assert rig.buffer.numpy().tolist() == [5, 6]


@pytest.mark.parametrize(("use", "fault"), [("after the event", None), ("never", None), ("at once", "Fix: Once fetch")])
def test_a_read_group_must_not_be_used_before_its_availability_event(use, fault):
    with simulated_stage(fault) as rig:
        rig.write(np.array([5, 6], np.float32)).wait()
        rig.seal()
        event, side = wp.Event(rig.device), rig.gpus.non_blocking_stream(rig.device)
        with rig.read(placement=rig.placement(side, event)) as read:
            _, values = first_on_the_gpu(rig, read)
            if use == "after the event":
                rig.device.stream.wait_event(event)
            if use != "never":
                wp.copy(rig.buffer, values)
                wp.synchronize_stream(rig.device)


def test_a_read_placed_on_another_gpu_names_the_placement():
    with simulated_stage("Wrong device: ovstage's read group.*Fix: Pass placement=") as rig:
        rig.write(np.zeros(2, np.float32)).wait()
        rig.seal()
        with rig.read(placement=rig.placement(gpu=0)) as read:
            _, values = first_on_the_gpu(rig, read)
            wp.array(ptr=values.ptr, shape=2, dtype=float, device=rig.device).zero_()


@pytest.mark.parametrize(
    ("end", "fault"),
    [
        ("unmap", None),
        ("unmap_group", None),
        ("leave the block", "Race on ovstage's mapping of 'v'.*commit.*test_stage_ordering.py.*Fix: Pass cuda_stream="),
        ("unmap and write on", "Used after it was unmapped"),
    ],
)
def test_a_map_on_a_gpu_is_committed_after_the_fence_of_its_unmap(end, fault):
    with simulated_stage(fault) as rig:
        options = {"dtype": rig.ovstage.DLDataType(2, 32, 1), "placement": rig.placement()}
        with rig.stage.map_attribute(rig.query, "v", 1, **options) as mapping:
            [group] = mapping.wait().groups()
            values = wp.from_dlpack(group.dlpack(0))
            values.fill_(7)
            if end == "unmap_group":
                mapping.unmap_group(group, cuda_stream=stream_handle(rig.device)).wait()
            elif end != "leave the block":
                mapping.unmap(cuda_stream=stream_handle(rig.device)).wait()
            if end == "unmap and write on":
                values.fill_(8)
        rig.seal()
        assert rig.committed() == [7, 7]


def test_finished_frames_leak_no_tracked_streams_or_events():
    def objects_after(frames):
        for ordinal in frames:
            event = rig.device.stream.record_event()
            operation = rig.write(rig.buffer, ordinal=ordinal, cuda_event=event.cuda_event)
            rig.seal(ordinal)
            operation.wait()
        gc.collect()
        return len(streams_and_events()) - len(of_earlier_tests)

    def streams_and_events():
        return [each for each in gc.get_objects() if type(each) in (Stream, Event)]

    of_earlier_tests = streams_and_events()  # kept alive, so that none is freed between the two counts
    with simulated_stage(False) as rig:
        assert objects_after(range(1, 11)) == objects_after(range(11, 61))
