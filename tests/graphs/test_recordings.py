"""How many graphs are kept, and which cause the warnings name."""

import gc
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes
from ovrtx_device.graphs import CapturedFill, CapturedRead, _recordings
from tests.graphs.test_captured import full, result, scaled

pytestmark = pytest.mark.filterwarnings("error")


def bind(device, mocker):
    return BufferedBinding(mocker.Mock(spec=["write_async"]), device, count=4, dtype=float)


def frame(fill, binding, device, *arguments):
    with map_attribute_for_warp_writes(binding, device) as out:
        fill(out, *arguments)
        return set(out.numpy())


@pytest.mark.parametrize("count", [5, 20])
def test_one_function_over_many_bindings_captures_once_for_each_slot_and_state(count, device, mocker):
    bindings, states, fill = (
        [bind(device, mocker) for _ in range(count)],
        [full(1), full(2)],
        CapturedFill(scaled, device),
    )
    for step in range(8):
        for binding in bindings:
            assert frame(fill, binding, device, states[step // 4]) == {1 + step // 4}
        if step == 3:
            assert fill.counts.captures == 2 * count
    assert fill.counts.captures == 4 * count


def test_the_graphs_of_closed_bindings_do_not_pile_up(device, mocker):
    def graphs_alive():
        gc.collect()
        return sum(type(thing) is _recordings.Recording for thing in gc.get_objects())

    source, fill, before, kept = full(1), CapturedFill(scaled, device, max_graphs=2), graphs_alive(), []
    with pytest.warns(RuntimeWarning, match="the first array keeps changing"):
        for _ in range(12):
            with bind(device, mocker) as binding, map_attribute_for_warp_writes(binding, device) as out:
                fill(out, source)
                kept.append(out)
    assert graphs_alive() - before <= 4  # two, the binding that was open, and one that a stream may still be using


def test_the_least_recently_used_graph_is_dropped(device):
    sources, fill = [full(value) for value in range(3)], CapturedFill(scaled, device, max_graphs=2)
    assert [result(fill, sources[index]) for index in (0, 1, 0, 2, 0)] == [0, 1, 0, 2, 0]
    assert fill.counts.captures == 3


def test_the_warning_names_max_graphs_or_the_argument(device):
    sources, fill = [full(value) for value in range(3)], CapturedFill(scaled, device, max_graphs=2)
    with pytest.warns(RuntimeWarning, match="Raise max_graphs"):
        assert [result(fill, source) for source in sources * 2] == [0, 1, 2] * 2
    fill = CapturedFill(scaled, device, max_graphs=2)
    with pytest.warns(RuntimeWarning, match="argument 2 keeps changing"):
        assert [result(fill, sources[1], float(factor)) for factor in range(6)] == list(range(6))


def test_nan_and_the_two_zeros_are_told_apart_in_a_closure_too(device):
    clock = SimpleNamespace()
    fill = CapturedFill(lambda out: out.fill_(len(repr(clock.time))), device)
    assert [result(fill) for clock.time in map(float, ("0", "-0", "nan", "nan"))] == [3, 4, 3, 3]
    assert fill.counts.captures == 3


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_during_a_capture(fails, device):
    class Garbage:
        def __del__(self):
            collected_while_capturing.append(bool(device.is_capturing))

    def function(out):
        garbage = Garbage()
        garbage.cycle, garbage.graph, garbage = garbage, spent.pop(), None
        out.fill_(len([[] for _ in range(10_000)]))  # enough new objects to start the collector
        assert not fails

    with wp.ScopedCapture(device) as capture:
        full(0)
    collected_while_capturing, spent, capture = [], [capture], None
    if fails:
        with pytest.raises(AssertionError):
            result(CapturedFill(function, device))
    else:
        assert result(CapturedFill(function, device)) == 10_000
    assert gc.isenabled()
    gc.collect()
    assert collected_while_capturing == [False]


def test_a_collector_that_was_off_stays_off(device):
    gc.disable()
    try:
        result(CapturedFill(scaled, device), full(1))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_moving_array_whose_stride_would_wrap_is_refused(cpu):
    memory = wp.zeros(1, device=cpu)
    with pytest.raises(ValueError, match="2 GiB"):
        CapturedRead(lambda source: None, cpu)(
            wp.array(ptr=memory.ptr, dtype=float, shape=2, strides=(2**32,), device=cpu)
        )
