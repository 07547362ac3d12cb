"""Tests the race tracker without Warp: random programs against a set-based model, and the wording of reports."""

import _thread
import random
import threading

import numpy as np
import pytest

from ovrtx_device.testing import SimulationError
from ovrtx_device.testing._ordering.accesses import Advice, Use, View
from ovrtx_device.testing._ordering.clocks import Event
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._ordering.tracker import RepeatedUses, Tracker

BASE, SIZE = 4096, 512


class Program:
    def __init__(self):
        self.tracker, self.reported = Tracker(1), []
        self.tracker.findings.listener = self.reported.append
        self.ordering = self.tracker.ordering
        self.tracker.allocated(BASE, SIZE, 0)
        self.repeated = {}

    def stream(self, blocking=False):
        return self.ordering.new_stream(0, blocking=blocking)

    def touch(self, stream, view=None, elements=None, **how):
        use = Use(view or View.of_bytes(BASE, SIZE), "work", **how)
        located = self.tracker.locate(stream, [use])
        if elements is None and view and view.address % 2:
            self.tracker.repeat(stream, [self.repeated.setdefault(use, RepeatedUses(located))], user_site())
        else:
            self.tracker.record(stream, located, {use: elements})


@pytest.mark.parametrize("seed", range(25))
def test_every_race_of_a_long_program_is_found_and_nothing_else(seed):
    choose, program = random.Random(seed), Program()
    streams = [program.ordering.default_streams[0], *(program.stream(n % 2 == 0) for n in range(choose.randint(1, 7)))]
    views = [
        View(BASE + choose.randrange(440), (4,), (choose.choice([2, 4, 16]),), 2) for _ in range(choose.choice([3, 60]))
    ]
    before, host, work, outcomes = {stream: set() for stream in streams}, set(), [], set()

    def reach(stream):
        implicit = [s for s in streams if s.blocking and stream.blocking and streams[0] in (s, stream)]
        return host.union(before[stream], *(before[s] for s in implicit))

    for _ in range(400):
        stream, other, dice = choose.choice(streams), choose.choice(streams), choose.random()
        if dice < 0.25:
            program.ordering.order(other, stream)
            before[other] = reach(other)
            before[stream] = reach(stream) | before[other]
        elif dice < 0.26:
            program.ordering.host_wait(program.ordering.queued_on(stream))
            host |= reach(stream) if stream is streams[0] else before[stream]
        else:
            view, writes = choose.choice(views), choose.random() < 0.6
            elements = np.array([True] + [choose.random() < 0.5 for _ in range(3)])[np.roll(range(4), len(work))]
            elements = elements if writes and choose.random() < 0.5 else None
            starts = [view.address + i * view.strides[0] for i in range(4) if elements is None or elements[i]]
            touched, known = {start + byte for start in starts for byte in (0, 1)}, reach(stream)
            races = any(n not in known and (w or writes) and touched & t for n, (t, w) in enumerate(work))
            program.reported.clear()
            program.touch(stream, view, elements, reads=not writes, writes=writes)
            assert bool(program.reported) == races
            outcomes.add(races)
            before[stream] = known | {len(work)}
            work.append((touched, writes))
    assert True in outcomes or len(streams) == 2


@pytest.mark.parametrize(("first", "second", "races"), [("add", "add", 0), ("add", "max", 1), ("add", None, 1)])
def test_only_atomics_of_one_kind_commute(first, second, races):
    program = Program()
    program.touch(program.stream(), writes=True, atomic=first)
    program.touch(program.stream(), writes=True, atomic=second)
    assert len(program.reported) == races


@pytest.mark.parametrize("later", [True, False])
def test_a_wait_for_the_gpu_misses_what_a_librarys_thread_has_yet_to_queue(later):
    program = Program()
    stream = program.stream()
    stream.is_queued_later = later
    program.touch(stream, reads=True)
    program.ordering.host_wait(program.ordering.queued_on_gpu(0))
    program.touch(program.stream(), writes=True)
    assert len(program.reported) == later


@pytest.mark.parametrize("recorded", [True, False])
def test_an_event_on_the_default_stream_orders_the_blocking_streams(recorded):
    program = Program()
    first, second = program.stream(blocking=True), program.stream(blocking=True)
    program.touch(first, writes=True)
    program.ordering.enqueue(second)
    if recorded:
        program.ordering.record(Event(0), program.ordering.default_streams[0])
    program.touch(second, reads=True)
    assert bool(program.reported) != recorded


def test_interleaved_columns_of_a_huge_array_are_told_apart_without_touching_memory():
    even, odd = (View((1 << 44) + start, (1 << 30, 2), (16, 8), 4) for start in (0, 4))
    assert not even.overlaps(odd)
    assert even.overlaps(odd._replace(item_size=5))


def test_a_pair_of_lines_is_one_finding_with_a_count():
    program = Program()
    first, second = program.stream(), program.stream()
    tracker, uses = program.tracker, [Use(View.of_bytes(BASE, 8), "work", writes=True)]
    for _ in range(3):
        tracker.record(first, tracker.locate(first, uses))
        tracker.record(second, tracker.locate(second, uses))
    (finding,) = set(program.reported)
    assert (finding.kind, finding.count) == ("race", 5)
    tracker.findings.conclude(None)  # there is a listener, so nothing is raised


def test_with_no_listener_a_race_is_raised():
    program = Program()
    program.tracker.findings.listener = None
    program.touch(program.stream(), writes=True)
    with pytest.raises(SimulationError, match="Race on"):
        program.touch(program.stream(), reads=True)


@pytest.mark.parametrize(("blocking", "kind"), [(True, "default-stream-order"), (False, "race")])
def test_a_hand_off_ordered_only_by_the_default_stream_gets_its_own_kind(blocking, kind):
    program = Program()
    program.touch(program.stream(blocking), writes=True)
    with program.tracker.advised(Advice("a write", if_early="Pass a stream.")):
        program.touch(program.stream(), reads=True)
    (finding,) = program.reported
    assert (finding.kind, "default stream happens to wait" in finding.headline) == (kind, blocking)


@pytest.mark.parametrize(
    ("module", "blamed"),
    [
        ("warp.examples.core.example_dem", True),
        ("warp.tests.cuda.test_streams", True),
        ("warp_tools", True),
        ("warp._src.context", False),
        ("torch.nn.modules.linear", False),
        ("ovstage._src.stage", False),
    ],
)
def test_the_line_blamed_is_the_first_outside_the_libraries(module, blamed):
    site = eval(compile("user_site()", "inner.py", "eval"), {"__name__": module, "user_site": user_site})
    assert site.file == ("inner.py" if blamed else __file__)


def test_a_thread_with_no_user_code_blames_the_main_threads_line():
    sites, done = [], threading.Lock()
    names = {"__name__": "torch.autograd", "user_site": user_site, "sites": sites, "done": done}
    done.acquire()
    _thread.start_new_thread(eval("lambda: (sites.append(user_site()), done.release())", names), ())
    done.acquire()
    assert sites[0].file == __file__
