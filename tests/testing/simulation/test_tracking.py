"""Tests each rule of the tracker with one program that breaks it and one that follows it."""

import contextlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.testing import kernels
from tests.testing.simulation import streams
from tests.testing.simulation.streams import raises, two_streams


def poll(thing):
    while not thing.is_complete:
        pass


FENCES = {
    "wait_stream": lambda first, second: second.wait_stream(first),
    "wait_event": lambda first, second: second.wait_event(first.record_event()),
    "synchronize_stream": lambda first, second: wp.synchronize_stream(first),
    "synchronize_event": lambda first, second: wp.synchronize_event(first.record_event()),
    "synchronize_device": lambda first, second: wp.synchronize_device("cuda:0"),
    "synchronize": lambda first, second: wp.synchronize(),
    "poll a stream": lambda first, second: poll(first),
    "poll an event": lambda first, second: poll(first.record_event()),
}
NON_FENCES = {
    "nothing": lambda first, second: None,
    "the wrong way round": lambda first, second: first.wait_stream(second),
    "an unrecorded event": lambda first, second: second.wait_event(wp.Event()),
    "the other stream": lambda first, second: wp.synchronize_stream(second),
    "the other GPU": lambda first, second: wp.synchronize_device("cuda:1"),
    "the default stream": lambda first, second: wp.zeros(1).numpy(),
    "a single poll": lambda first, second: first.is_complete,
}


@pytest.mark.parametrize("name", [*FENCES, *NON_FENCES])
def test_two_streams_race_unless_a_fence_orders_them(name):
    with two_streams(None if name in FENCES else "Race") as (first, second, a, b):
        wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
        (FENCES | NON_FENCES)[name](first, second)
        wp.launch(kernels.add_one, 8, [a, b], stream=second)
        wp.synchronize()
        assert b.numpy().tolist() == [2] * 8


def test_an_event_covers_only_what_came_before_it():
    with two_streams("Race") as (first, second, a, b):
        event = first.record_event()
        wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
        second.wait_event(event)
        wp.copy(b, a, stream=second)


def test_the_report_names_the_buffer_the_streams_the_lines_and_the_fix():
    with pytest.raises(SimulationError) as caught, two_streams() as (first, second, a, b):
        wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
        wp.copy(b, a, stream=second)
    headline, write, write_line, read, read_line, fix = str(caught.value).splitlines()
    assert headline.startswith(f"Race on the buffer allocated at {streams.__file__}:")
    assert write == "  written by kernel fill (argument 'out') on non-blocking stream #2 of cuda:0"
    assert write_line.endswith("wp.launch(kernels.fill, 8, [a, 1.0], stream=first)")
    assert read == "  read by a copy on non-blocking stream #3 of cuda:0"
    assert read_line.endswith("wp.copy(b, a, stream=second)")
    assert "wait_stream" in fix


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ("blocking", "default", None),
        ("default", "blocking", None),
        ("blocking", "blocking", "Race"),
        ("non_blocking", "default", "Race"),
        ("default", "non_blocking", "Race"),
    ],
)
def test_the_default_stream_orders_blocking_streams_only(first, second, fault):
    with two_streams(fault) as (other, _, a, b):
        make = {"blocking": wp.Stream, "default": lambda: wp.Stream(cuda_stream=0), "non_blocking": lambda: other}
        wp.launch(kernels.fill, 8, [a, 1.0], stream=make[first]())
        wp.copy(b, a, stream=make[second]())


@pytest.mark.parametrize(("sync_exit", "fault"), [(True, None), (False, "Race")])
def test_scoped_stream_waits_on_entry_and_only_if_asked_on_exit(sync_exit, fault):
    with two_streams(fault) as (first, _, a, b):
        a.fill_(1.0)
        with wp.ScopedStream(first, sync_exit=sync_exit):
            wp.copy(b, a)
        assert b.numpy().tolist() == [1] * 8


def in_struct(source, out, stream):
    pair = kernels.Pair()
    pair.source, pair.out = source, out
    wp.launch(kernels.scale_pair, 8, [wp.uint8(0), pair, wp.vec3()], stream=stream)


KERNELS = {
    "an output among the inputs": lambda source, out, s: wp.launch(kernels.add_one, 8, [source, out], stream=s),
    "an input among the outputs": lambda source, out, s: wp.launch(kernels.add_one, 8, [], [source, out], stream=s),
    "an unchanged value, through a struct and a function": in_struct,
    "native code": lambda source, out, s: wp.launch(kernels.add_natively, 8, [source, out], stream=s),
    "an unchanged value, through a row": lambda _, out, s: wp.launch(
        kernels.zero_row, 4, [out.reshape((2, 4)), 1], stream=s
    ),
    "a changed local": lambda source, out, s: wp.launch(
        kernels.change_a_local, 2, [source[:6].reshape((2, 3)).view(wp.vec3), out], stream=s
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernels_reads_are_distinguished_from_its_writes(name):
    with two_streams() as (first, second, source, out):
        KERNELS[name](source, out, first)
        wp.copy(wp.empty(8, device="cpu"), source, stream=second)
    with two_streams("Race") as (first, second, source, out):
        KERNELS[name](source, out, first)
        wp.copy(wp.empty(8, device="cpu"), out, stream=second)


@pytest.mark.parametrize("name", [name for name in KERNELS if "row" not in name])
def test_overwriting_an_array_that_a_kernel_still_reads_is_a_race(name):
    with two_streams("Race") as (first, second, source, out):
        KERNELS[name](source, out, first)
        wp.launch(kernels.fill, 8, [source, 3.0], stream=second)


@pytest.mark.parametrize(
    ("left", "right", "fault"),
    [
        (np.s_[:4], np.s_[4:], None),
        (np.s_[:4], np.s_[3:7], "Race"),
        (np.s_[::2], np.s_[1::2], None),
        (np.s_[::2], np.s_[1:5], "Race"),
    ],
)
def test_views_race_only_where_they_overlap(left, right, fault):
    with two_streams(fault) as (first, second, a, _):
        wp.launch(kernels.fill, 4, [a[left], 1.0], stream=first)
        wp.launch(kernels.fill, 4, [a[right], 2.0], stream=second)


@pytest.mark.parametrize(("start", "fault"), [(4, None), (3, "Race")])
def test_a_view_with_a_negative_stride_races_only_where_it_overlaps(start, fault):
    with two_streams(fault) as (first, second, a, _):
        backwards = wp.array(ptr=a.ptr + 12, shape=4, strides=(-4,), capacity=16, dtype=float)
        wp.launch(kernels.fill, 4, [backwards, 1.0], stream=first)
        wp.launch(kernels.fill, 4, [a[start:], 2.0], stream=second)


@pytest.mark.parametrize(("start", "fault"), [(4, None), (3, "Race")])
def test_kernels_that_write_parts_of_one_array_race_only_where_they_overlap(start, fault):
    with two_streams(fault) as (first, second, a, _):
        wp.launch(kernels.fill_from, 4, [a, 0, 1.0], stream=first)
        wp.launch(kernels.fill_from, 4, [a, start, 2.0], stream=second)


@pytest.mark.parametrize(("kernel", "fault"), [(kernels.count, None), (kernels.double, "Race")])
def test_atomic_updates_need_no_order_among_themselves(kernel, fault):
    with two_streams(fault) as (first, second, a, _):
        wp.launch(kernels.count, 1, [a], stream=first)
        wp.launch(kernel, 1, [a], stream=second)


@pytest.mark.parametrize(("fenced", "fault"), [(True, None), (False, "allocated by the memory pool")])
def test_an_allocation_is_work_on_its_stream(fenced, fault):
    with two_streams(fault) as (first, _, _, _):
        fresh = wp.empty(8)
        if fenced:
            first.wait_stream(wp.get_stream())
        wp.launch(kernels.fill, 8, [fresh, 1.0], stream=first)


@pytest.mark.parametrize(
    ("blocking", "fenced", "fault"), [(True, False, None), (False, True, None), (False, False, "Freed while in use")]
)
def test_freeing_memory_in_use_on_a_non_blocking_stream_needs_a_fence(blocking, fenced, fault):
    with two_streams(fault) as (first, _, a, _):
        with wp.ScopedStream(wp.Stream() if blocking else first, sync_exit=fenced):
            temporary = wp.clone(a)
        del temporary


@pytest.mark.parametrize(("kept", "fault"), [(True, None), (False, "Used after it was freed")])
def test_a_write_through_a_dangling_pointer_is_reported(kept, fault):
    with two_streams(fault):
        owners = [wp.zeros(8)]
        view = wp.array(ptr=owners[0].ptr, shape=8, dtype=float)
        if not kept:
            owners.clear()
        view.fill_(1.0)


def test_a_view_beyond_its_allocation_is_reported():
    with two_streams("Out of bounds") as (_, _, a, _):
        wp.array(ptr=a.ptr, shape=9, dtype=float).zero_()


@pytest.mark.parametrize(("fenced", "fault"), [(True, None), (False, "Race.*pinned")])
class TestPinnedMemory:
    def test_a_host_read_must_wait_for_the_download(self, fenced, fault):
        with two_streams(fault) as (first, _, a, _):
            staging = wp.ones(8, device="cpu", pinned=True)
            wp.copy(staging, a, stream=first)
            if fenced:
                wp.synchronize_stream(first)
            assert not staging.numpy().any()

    @pytest.mark.parametrize("then", [wp.synchronize, lambda: None])
    def test_a_numpy_write_must_wait_for_the_upload(self, fenced, fault, then):
        with two_streams(fault) as (first, _, a, _):
            staging = wp.ones(8, device="cpu", pinned=True)
            host = staging.numpy()
            wp.copy(a, staging, stream=first)
            if fenced:
                wp.synchronize_stream(first)
            host[:] = 2.0
            then()


def test_pageable_memory_can_be_reused_as_soon_as_the_copy_returns():
    with two_streams() as (first, _, a, _):
        host = wp.ones(8, device="cpu")
        wp.copy(a, host, stream=first)
        host.zero_()
        wp.copy(host, a, stream=first)
        assert host.numpy().all()
        assert first.is_complete


@pytest.mark.parametrize(
    ("memory", "kernel", "fault"),
    [
        ("cuda:1", "cuda:1", None),
        ("cuda:0", "cuda:1", r"cuda:0\) is used on cuda:1"),
        ("cuda:0", "cpu", r"cuda:0\) is used on the cpu"),
        ("cpu", "cuda:1", "on no simulated GPU"),
    ],
)
def test_a_kernel_and_its_arrays_share_a_device(memory, kernel, fault, monkeypatch):
    monkeypatch.setattr(wp.config, "launch_array_access_mode", wp.config.LaunchArrayAccessMode.RELAXED)
    with two_streams(fault):
        wp.launch(kernels.fill, 8, [wp.zeros(8, device=memory), 1.0], device=kernel)


@pytest.mark.parametrize(("current", "fault"), [("cuda:1", None), ("cuda:0", "event of cuda:1.*stream of cuda:0")])
def test_handle_zero_belongs_to_the_current_gpu(current, fault):
    with two_streams(fault), wp.ScopedDevice(current):
        wp.Stream("cuda:1", cuda_stream=0).record_event()


def test_using_the_handle_of_a_destroyed_stream_is_reported():
    with two_streams("Used after it was destroyed"):
        handle = wp.Stream().cuda_stream
        wp.Stream(cuda_stream=handle)


def test_a_swallowed_fault_fails_on_exit():
    reached = []
    with two_streams("Race") as (first, second, a, b):
        wp.copy(a, b, stream=first)
        with contextlib.suppress(Exception):
            wp.copy(b, a, stream=second)
        reached.append(True)
    assert reached


def test_another_exception_propagates_with_the_fault_as_a_note():
    with pytest.raises(KeyError) as caught, two_streams() as (first, second, a, b):
        wp.copy(a, b, stream=first)
        try:
            wp.copy(b, a, stream=second)
        finally:
            raise KeyError
    assert "Race" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "write", [lambda host: host.fill_(2.0), lambda host: host.zero_(), lambda host: host[::2].zero_()]
)
def test_filling_pinned_memory_during_its_upload_is_a_race(write):
    with raises("Race"), simulated_gpus():
        host = wp.zeros(8, device="cpu", pinned=True)
        wp.copy(wp.zeros(8), host)
        write(host)


def test_a_write_through_numpy_is_found_although_the_pinned_array_is_then_freed():
    with raises("Race"), simulated_gpus():
        host = wp.zeros(8, device="cpu", pinned=True)
        view = host.numpy()
        wp.copy(wp.zeros(8), host)
        view[:] = 2
        del host, view
