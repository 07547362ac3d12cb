"""Tests that ordering cost grows linearly with frames, streams and slices, and that a loop's memory is bounded."""

import gc
import sys

import numpy as np
import pytest

from ovrtx_device.testing._ordering.accesses import Use, View
from ovrtx_device.testing._ordering.clocks import Timeline
from ovrtx_device.testing._ordering.history import Access
from ovrtx_device.testing._ordering.tracker import Tracker

BASE, SIZE = 1 << 20, 1 << 16


class Program:
    def __init__(self):
        self.tracker = Tracker(1)
        self.ordering = self.tracker.ordering
        self.main, self.side = self.stream(), self.stream()
        self.tracker.allocated(BASE, SIZE, 0)

    def stream(self):
        return self.ordering.new_stream(0, blocking=True)

    def touch(self, stream, start=0, size=SIZE, *, writes=True, elements=None):
        use = Use(View.of_bytes(BASE + start, size), "work", reads=not writes, writes=writes)
        self.tracker.record(stream, self.tracker.locate(stream, [use]), {use: elements})

    def forked_read(self):
        stream = self.stream()
        self.ordering.order(self.main, stream)
        self.touch(stream, 0, 8, writes=False)
        return stream


def same_work_each_frame(program, i):
    program.touch(program.main)


def a_hand_off_each_frame(program, i):
    program.touch(program.main)
    program.ordering.order(program.main, program.side)
    program.touch(program.side, writes=False)
    program.ordering.order(program.side, program.main)


def a_new_stream_that_is_joined(program, i):
    program.touch(program.main)
    program.ordering.order(program.forked_read(), program.main)


def a_new_stream_that_the_host_waits_for(program, i):
    program.touch(program.main)
    program.ordering.host_wait(program.ordering.queued_on(program.forked_read()))


def a_slice_that_the_host_waits_for(program, i):
    program.touch(program.main, i, 1)
    program.ordering.host_wait(program.ordering.queued_on_gpu(0))


def one_element_of_the_same_view(program, i):
    program.touch(program.main, 0, 64, elements=np.arange(64) == i % 64)


def a_new_stream_that_is_left_running(program, i):
    program.touch(program.main, 8, 8)
    program.forked_read()


def one_slice_each(program, i):
    program.touch(program.main, i, 1)


def a_slice_and_then_the_whole(program, i):
    program.touch(program.main, i, 1)
    program.touch(program.main, writes=False)


def slices_on_two_unordered_streams(program, i):
    program.touch(program.side if i % 2 else program.main, i, 1)


def a_stream_for_each_slice(program, i):
    program.touch(program.stream(), i, 1)


LOOPS = [
    same_work_each_frame,
    a_hand_off_each_frame,
    a_new_stream_that_is_joined,
    a_new_stream_that_the_host_waits_for,
    a_slice_that_the_host_waits_for,
    one_element_of_the_same_view,
]
SPREADING = [
    a_new_stream_that_is_left_running,
    one_slice_each,
    a_slice_and_then_the_whole,
    slices_on_two_unordered_streams,
    a_stream_for_each_slice,
]


def lines_run(step, count):
    program, lines, outer = Program(), 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        for i in range(count):
            step(program, i)
    finally:
        sys.settrace(outer)
    return lines


@pytest.mark.parametrize("step", LOOPS + SPREADING)
def test_four_times_the_program_takes_about_four_times_the_work(step):
    assert lines_run(step, 600) < 5 * lines_run(step, 150)


@pytest.mark.parametrize("step", LOOPS)
def test_a_loop_does_not_accumulate_accesses_or_timelines(step):
    def kept():
        gc.collect()
        return sum(type(thing) in (Access, Timeline) for thing in gc.get_objects())

    program, before = Program(), kept()
    for i in range(2000):
        step(program, i)
    assert kept() - before < 60
