"""Compares the simulation's findings on random programs with a second model that uses predecessor sets, not clocks."""

import contextlib

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.testing import kernels

KINDS = ["default", "blocking", "blocking", "non-blocking", "non-blocking"]
PARTS = [np.s_[:4], np.s_[4:], np.s_[2:6], np.s_[::2], np.s_[1::2]]
streams = st.integers(0, len(KINDS) - 1)
places = st.tuples(st.integers(0, 1), st.sampled_from(PARTS))
steps = st.one_of(
    st.tuples(st.sampled_from(["kernel", "copy", "fill"]), streams, places, places),
    st.tuples(st.just("wait"), streams, streams),
    st.tuples(st.just("synchronize"), streams),
)
programs = st.lists(steps, min_size=4, max_size=25)


class Oracle:
    def __init__(self):
        self.before = [set() for _ in KINDS]
        self.host = set()
        self.work = []

    def reach(self, stream):
        implicit = {"default": "blocking", "blocking": "default"}.get(KINDS[stream])
        return self.host.union(*(self.before[s] for s, kind in enumerate(KINDS) if s == stream or kind == implicit))

    def unordered(self, stream, reads, writes):
        """The streams whose work conflicts with this and is not ordered before it."""
        known = self.reach(stream)
        return {s for n, (s, r, w) in enumerate(self.work) if n not in known and (w & (reads | writes) or r & writes)}

    def add(self, stream, reads, writes):
        self.before[stream] = self.reach(stream) | {len(self.work)}
        self.work.append((stream, reads, writes))

    def wait(self, stream, other):
        self.before[other] = self.reach(other)
        self.before[stream] = self.reach(stream) | self.before[other]

    def synchronize(self, stream):
        self.host |= self.reach(stream) if KINDS[stream] == "default" else self.before[stream]


def run(program, *, repair):
    """Run a program. With ``repair``, add just the waits that it lacks; without, expect a fault at the first race."""
    oracle, expected = Oracle(), np.zeros((2, 8))
    with contextlib.ExitStack() as outer, simulated_gpus(2) as gpus, wp.ScopedDevice("cuda:1") as device:
        make = {"default": gpus.default_stream, "blocking": wp.Stream, "non-blocking": gpus.non_blocking_stream}
        queues, arrays = [make[kind](device) for kind in KINDS], [wp.zeros(8), wp.zeros(8)]
        wp.synchronize()
        for number, (action, stream, *rest) in enumerate(program):
            if action == "wait":
                queues[stream].wait_stream(queues[rest[0]])
                oracle.wait(stream, rest[0])
                continue
            if action == "synchronize":
                wp.synchronize_stream(queues[stream])
                oracle.synchronize(stream)
                continue
            (target, target_part), (_, source_part) = rest
            source = 1 - target
            writes = {(target, i) for i in range(8)[target_part]}
            reads = set() if action == "fill" else {(source, i) for i in range(8)[source_part]}
            rivals = oracle.unordered(stream, reads, writes)
            if rivals and not repair:
                outer.enter_context(pytest.raises(SimulationError, match="Race"))
            for rival in sorted(rivals) if repair else ():
                queues[stream].wait_stream(queues[rival])
                oracle.wait(stream, rival)
            into, origin = arrays[target][target_part], arrays[source][source_part]
            with wp.ScopedStream(queues[stream], sync_enter=False):
                if action == "fill":
                    into.fill_(100.0 * number)
                elif action == "copy":
                    wp.copy(into, origin)
                else:
                    wp.launch(kernels.add_one, 4, [origin, into])
            assert repair or not rivals, "the simulation let a race through"
            oracle.add(stream, reads, writes)
            values = expected[source, source_part] + (action == "kernel")
            expected[target, target_part] = 100.0 * number if action == "fill" else values
        wp.synchronize()
        assert [array.numpy().tolist() for array in arrays] == expected.tolist()


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(programs)
def test_a_correct_program_has_no_finding_and_computes_the_right_values(program):
    run(program, repair=True)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(programs.map(lambda program: [("copy", *s[1:]) if s[0] == "kernel" else s for s in program]))
def test_the_error_is_raised_at_the_first_race_and_not_before(program):
    run(program, repair=False)
