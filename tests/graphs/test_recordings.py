"""How many graphs are kept, what a replay costs, and what the warnings blame."""

import gc
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes
from ovrtx_device.graphs import CapturedFill, CapturedRead, _guards, _recordings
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


def test_the_graph_that_was_unused_for_longest_goes(device):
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


@pytest.mark.parametrize(
    "make",
    [
        lambda count: [f"/World/p{index}" for index in range(count)],
        lambda count: {index: float(index) for index in range(count)},
        lambda count: tuple(SimpleNamespace(paths=[index]) for index in range(count)),
    ],
    ids=["list", "dict", "tuple"],
)
def test_a_replay_costs_the_same_however_long_a_list_that_is_mentioned(make, cpu, mocker):
    def looks_in_a_replay(count):
        scene, out = SimpleNamespace(paths=make(count)), wp.zeros(1, device=cpu)
        fill = CapturedFill(lambda out: out.fill_(len(scene.paths)), cpu)
        fill(out)
        compare = mocker.spy(_guards, "_first_change")
        fill(out)
        mocker.stop(compare)
        assert (out.numpy()[0], fill.counts.captures) == (count, 1)
        return sum(len(call.args[0]) for call in compare.call_args_list)

    assert looks_in_a_replay(200) == looks_in_a_replay(20_000) < 150


def test_a_list_of_a_hundred_is_compared_whole_and_a_longer_one_by_its_length(device):
    sources = [full(1)] * 100
    fill = CapturedFill(lambda out: scaled(out, sources[-1]), device)
    assert result(fill) == 1
    sources[-1] = full(2)
    assert result(fill) == 2
    for value in (3, 4):
        sources += [full(value)] * 1000
        assert result(fill) == value


def test_a_change_deep_in_a_long_list_is_found_and_warned_of_and_never_missed_again(device):
    sources = [full(1)] * 500
    fill = CapturedFill(lambda out: scaled(out, sources[-1]), device)
    assert result(fill) == 1
    sources[-1] = full(2)
    with pytest.warns(RuntimeWarning, match="499 has changed in a long list"):
        assert [result(fill) for _ in range(4)][-1] == 2
    assert [result(fill) for sources[-1] in (full(3), full(4))] == [3, 4]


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
