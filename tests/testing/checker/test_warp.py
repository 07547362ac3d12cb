"""Tests the checking of Warp: each fault is reported, and the same program with a fence gives no finding."""

import contextlib
import gc
import threading
import time

import numpy as np
import pytest
import warp as wp
from warp._src import context

from ovrtx_device.testing._checker.cuda import Allocation
from ovrtx_device.testing._ordering.accesses import Buffer
from ovrtx_device.testing._ordering.history import Access
from ovrtx_device.testing._ordering.library_calls import library_call
from ovrtx_device.testing._ordering.watcher import running_watcher
from tests.gpu_support import delay, non_blocking_stream
from tests.testing import kernels
from tests.testing.checker.machines import Machine, simulated_machine

NOT_READY = 600  # cudaErrorNotReady
both_ways = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "unfenced"])


@contextlib.contextmanager
def two_streams(machine, *kinds):
    """Two unrelated streams and two arrays with no pending work, inside a check that must find ``kinds``."""
    with machine.checked(*filter(None, kinds)) as machine.report:
        a, b = wp.zeros(8), wp.zeros(8)
        streams = non_blocking_stream(machine.device), non_blocking_stream(machine.device)
        wp.synchronize()
        yield *streams, a, b
        wp.synchronize()


def poll(thing):
    while not thing.is_complete:
        pass


def look_once_when_it_is_over(thing):
    time.sleep(0.02)
    return thing.is_complete


def scoped(first, second, sync_enter):
    with wp.ScopedStream(first, sync_enter=False), wp.ScopedStream(second, sync_enter=sync_enter):
        pass


FENCES = {
    "wait_stream": lambda first, second: second.wait_stream(first),
    "wait_event": lambda first, second: second.wait_event(first.record_event()),
    "ScopedStream": lambda first, second: scoped(first, second, True),
    "synchronize_stream": lambda first, second: wp.synchronize_stream(first),
    "synchronize_event": lambda first, second: wp.synchronize_event(first.record_event()),
    "synchronize_device": lambda first, second: wp.synchronize_device(),
    "poll a stream": lambda first, second: poll(first),
    "poll an event": lambda first, second: poll(first.record_event()),
    "a blocking copy": lambda first, second: wp.copy(wp.empty(1, device="cpu"), ANOTHER[0], stream=first),
    "DLPack": lambda first, second: export(first, second.cuda_stream),
}
NON_FENCES = {
    "nothing": lambda first, second: None,
    "the wrong way round": lambda first, second: first.wait_stream(second),
    "an unrecorded event": lambda first, second: second.wait_event(wp.Event()),
    "ScopedStream with no sync": lambda first, second: scoped(first, second, False),
    "the default stream": lambda first, second: ANOTHER[0].numpy(),
    "one look at a stream": lambda first, second: look_once_when_it_is_over(first),
    "one look at an event": lambda first, second: look_once_when_it_is_over(first.record_event()),
    "a wait that the ovrtx double makes for itself": lambda first, second: wait_inside_a_library(first, second),
    "DLPack with no stream": lambda first, second: export(first, -1),
}
ANOTHER = []


def wait_inside_a_library(first, second):
    with library_call(running_watcher().tracker):
        second.wait_stream(first)
        wp.synchronize_stream(first)


def export(first, handle):
    with wp.ScopedStream(first, sync_enter=False):
        ANOTHER[0].__dlpack__(stream=handle)


@pytest.mark.parametrize("name", [*FENCES, *NON_FENCES])
def test_only_a_real_fence_orders_two_streams(machine, name):
    with two_streams(machine, name in NON_FENCES and "race") as (first, second, a, b):
        ANOTHER.append(b[:1])
        wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
        (FENCES | NON_FENCES)[name](first, second)
        ANOTHER.clear()
        wp.launch(kernels.add_one, 8, [a, b], stream=second)


@pytest.mark.parametrize("looks", [1, 2, 3])
@pytest.mark.parametrize("is_quick", [True, False], ids=["quick", "slow"])
@pytest.mark.parametrize("kind", ["stream", "event"])
def test_going_on_after_a_poll_that_answered_false_is_a_race(kind, is_quick, looks):
    with simulated_machine() as machine:
        setattr(context.runtime.core, f"wp_cuda_{kind}_query", lambda handle: 0 if is_quick else NOT_READY)
        with two_streams(machine, (looks == 1 or not is_quick) and "race") as (first, second, a, b):
            wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
            polled = first if kind == "stream" else first.record_event()
            answers = [polled.is_complete for _ in range(looks)]
            wp.launch(kernels.add_one, 8, [a, b], stream=second)
    assert answers == [False] + [is_quick] * (looks - 1)


def test_the_report_names_the_buffer_the_streams_the_lines_the_fix_and_a_count(machine):
    with two_streams(machine, "race") as (first, second, a, b):
        for _ in range(3):
            wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
            wp.copy(b, a, stream=second)
            wp.synchronize()
    (finding,) = machine.report.findings
    headline, write, write_line, read, read_line, fix = str(finding).splitlines()
    assert headline.startswith(f"Race on the buffer allocated at {__file__}:")
    assert write.startswith("  written by kernel fill (argument 'out') on non-blocking stream #")
    assert write_line.endswith("wp.launch(kernels.fill, 8, [a, 1.0], stream=first)")
    assert read.startswith("  read by a copy on non-blocking stream #")
    assert read_line.endswith("wp.copy(b, a, stream=second)")
    assert "wait_stream" in fix
    assert finding.count == machine.report.watched["Warp launches"] == 3


def backward(a, b):
    wp.launch(scale, 8, [b, b], adj_inputs=[a, b], adjoint=True)


@wp.kernel
def scale(source: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = 2.0 * source[wp.tid()]


WRITERS = {
    "zero_": lambda a, b: a.zero_(),
    "fill_": lambda a, b: a.fill_(3.0),
    "a strided fill": lambda a, b: a[::2].fill_(3.0),
    "a strided copy": lambda a, b: wp.copy(a[::2], b[1::2]),
    "an upload": lambda a, b: a.assign(np.ones(8, np.float32)),
    "a scan": lambda a, b: wp.utils.array_scan(b, a),
    "a recorded launch": lambda a, b: wp.launch(kernels.fill, 8, [a, 1.0], record_cmd=True).launch(),
    "an adjoint": backward,
}


@both_ways
@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_work_is_seen(machine, name, fenced):
    with two_streams(machine, not fenced and "race") as (first, second, a, b):
        with wp.ScopedStream(first):
            WRITERS[name](a, b)
        if fenced:
            second.wait_stream(first)
        wp.copy(wp.empty(8, device="cpu"), a, stream=second)


@both_ways
def test_writing_a_meshs_points_races_with_a_query_unless_fenced(machine, fenced):
    with two_streams(machine, not fenced and "race") as (first, second, a, _):
        points = wp.array(np.eye(3), dtype=wp.vec3)
        mesh = wp.Mesh(points, wp.array([0, 1, 2], dtype=int))
        wp.synchronize()
        wp.launch(first_corner, 1, [mesh.id, a], stream=first)
        if fenced:
            second.wait_stream(first)
        with wp.ScopedStream(second):
            points.zero_()
        wp.synchronize()


@wp.kernel(enable_backward=False)
def first_corner(mesh: wp.uint64, out: wp.array[float]):
    out[0] = wp.mesh_get_point(mesh, 0)[0]


@pytest.mark.parametrize(("start", "kind"), [(4, None), (3, "race")])
def test_slices_race_only_where_they_overlap(machine, start, kind):
    with two_streams(machine, kind) as (first, second, a, _):
        wp.launch(kernels.fill, 4, [a[:4], 1.0], stream=first)
        wp.launch(kernels.fill, 4, [a[start:], 2.0], stream=second)


@both_ways
def test_streams_and_arrays_created_before_the_check_are_checked(machine, fenced):
    a, b, side = wp.zeros(8), wp.zeros(8), non_blocking_stream(machine.device)
    wp.synchronize()
    with machine.checked(*["race"] * (not fenced)):
        wp.launch(kernels.fill, 8, [a, 1.0], stream=machine.device.stream if fenced else side)
        wp.copy(b, a, stream=machine.device.null_stream)


@both_ways
@pytest.mark.parametrize("older", [True, False])
def test_freeing_an_array_that_a_stream_uses_is_reported(machine, fenced, older):
    arrays = [wp.zeros(8)]
    with two_streams(machine, not fenced and "freed-in-use") as (first, _, a, _):
        with wp.ScopedStream(first, sync_exit=fenced):
            if not older:
                arrays.append(wp.empty(8))
            wp.copy(arrays[-1], a)
        arrays.pop()


@both_ways
def test_using_a_new_array_on_another_stream_races_with_its_allocation(machine, fenced):
    with two_streams(machine, not fenced and "race") as (first, _, _, _):
        fresh = wp.empty(8)
        if fenced:
            first.wait_stream(machine.device.stream)
        wp.launch(kernels.fill, 8, [fresh, 1.0], stream=first)
        wp.synchronize()


@pytest.mark.parametrize("then", ["kept", "freed", "taken by another library"])
@pytest.mark.parametrize("use", [lambda view: wp.launch(kernels.fill, 8, [view, 1.0]), lambda view: view.zero_()])
def test_a_dangling_pointer_is_reported_unless_its_address_was_reallocated(two_gpus, then, use):
    with two_streams(two_gpus, then == "freed" and "used-after-end"):
        owners = [wp.zeros(8)]
        view = wp.array(ptr=owners[0].ptr, shape=8, dtype=float)
        use(view)
        if then != "kept":
            owners.clear()
        if then == "taken by another library":
            two_gpus.cuda.others.append(Allocation(view.ptr, 32, 0, 1))
        use(view)


@both_ways
@pytest.mark.parametrize(
    "read", [wp.array.numpy, lambda host: host.__dlpack__(), lambda host: wp.clone(host, pinned=False)]
)
def test_a_host_read_of_pinned_memory_races_with_an_unfinished_copy(machine, fenced, read):
    with two_streams(machine, not fenced and "race") as (first, _, a, _):
        host = wp.empty(8, device="cpu", pinned=True)
        wp.copy(host, a, stream=first)
        if fenced:
            wp.synchronize_stream(first)
        read(host)


@pytest.mark.parametrize(("memory", "kind"), [("cuda:1", None), ("cuda:0", "wrong-device"), ("cpu", "wrong-device")])
def test_a_launch_with_memory_on_another_device_is_reported(two_gpus, memory, kind, monkeypatch):
    monkeypatch.setattr(wp.config, "launch_array_access_mode", wp.config.LaunchArrayAccessMode.RELAXED)
    with two_streams(two_gpus, kind):
        array = wp.zeros(8, device=memory)
        wp.synchronize()
        for _ in range(2):
            wp.launch(kernels.fill, 8, [array, 1.0], device="cuda:1")
        wp.synchronize()
    assert [finding.count for finding in two_gpus.report.findings] == [2] * bool(kind)


@both_ways
def test_a_copy_between_gpus_races_with_a_write_unless_fenced(two_gpus, fenced):
    with two_streams(two_gpus, not fenced and "race") as (first, second, a, _):
        other = wp.zeros(8, device="cuda:1")
        wp.synchronize()
        wp.copy(a, other, stream=first)
        if fenced:
            second.wait_stream(first)
        wp.launch(kernels.fill, 8, [a, 1.0], stream=second)
        wp.synchronize()


@both_ways
def test_work_from_another_thread_is_checked(machine, fenced):
    with two_streams(machine, not fenced and "race") as (first, second, a, b):
        thread = threading.Thread(target=lambda: wp.launch(kernels.fill, 8, [a, 1.0], stream=first))
        thread.start()
        thread.join()
        if fenced:
            second.wait_stream(first)
        wp.copy(b, a, stream=second)


def test_the_checkers_memory_does_not_grow_with_the_number_of_frames(two_gpus):
    def kept_after(frames):
        for frame in range(frames):
            with wp.ScopedStream(wp.Stream(), sync_exit=True):
                wp.launch(kernels.fill, 8, [a, float(frame)])
                wp.clone(a)
        gc.collect()
        simulations = {id(buffer) for buffer in two_gpus.cuda.driver.tracker.buffers._buffers.values()}
        return sum(type(thing) in (Access, Buffer) and id(thing) not in simulations for thing in gc.get_objects())

    with two_streams(two_gpus) as (_, _, a, _):
        assert kept_after(1100) + 700 > kept_after(1500)  # the caches vary in size by fewer than 700 objects


@pytest.mark.gpu
@both_ways
def test_the_check_adds_no_wait_so_a_reported_race_still_gives_stale_frames(fenced):
    machine, arrived = Machine(), []
    with wp.ScopedDevice(machine.device), two_streams(machine, not fenced and "race") as (first, second, a, b):
        for frame in range(6):
            with wp.ScopedStream(first):
                delay(machine.device)
                wp.launch(kernels.fill, 8, [a, float(frame)])
            if fenced:
                second.wait_stream(first)
            wp.copy(b, a, stream=second)
            wp.synchronize()
            arrived.append(b.numpy()[0])
    assert (arrived[1:] == [1, 2, 3, 4, 5]) == fenced


def test_scoped_stream_does_not_wait_for_a_stream_that_a_dropped_wrapper_has_unregistered(machine):
    with two_streams(machine, "race") as (first, second, a, b):
        wp.Stream(machine.device, cuda_stream=first.cuda_stream)
        wp.copy(a, b, stream=first)
        scoped(first, second, True)
        wp.copy(b, a, stream=second)


def test_a_host_fill_of_pinned_memory_races_with_an_unfinished_upload(machine):
    with two_streams(machine, "race") as (first, _, a, _):
        host = wp.zeros(8, device="cpu", pinned=True)
        wp.copy(a, host, stream=first)
        host.fill_(2.0)


def test_a_launch_on_another_gpu_during_a_capture_is_reported():
    with simulated_machine() as machine, machine.checked("wrong-device"):
        values = wp.zeros(4, device="cuda:1")
        with wp.ScopedCapture("cuda:0"):
            wp.launch(kernels.fill, 4, [values, 1.0], device="cuda:1")
