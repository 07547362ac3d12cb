"""Where a replay cannot be trusted, or would be slower, the function itself is called."""

import collections
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest
import warp as wp

from ovrtx_device.graphs import CapturedFill, CapturedRead, _captured
from tests.graphs.test_captured import full, result, scaled
from tests.graphs.test_reach import Holder, by_attribute, by_item


def from_the_environment(monkeypatch, tmp_path):
    return lambda: float(os.environ["GAIN"]), lambda value: monkeypatch.setenv("GAIN", str(value))


def from_a_file(monkeypatch, tmp_path):
    path = tmp_path / "gain"
    return lambda: float(path.read_text()), lambda value: path.write_text(str(value))


def from_a_file_through_numpy(monkeypatch, tmp_path):
    name = str(tmp_path / "gain")
    return lambda: np.loadtxt(name), lambda value: np.savetxt(name, [value])


def from_an_iterator(*_):
    counter = itertools.count(1)
    return lambda: next(counter), lambda value: None


def from_a_thread_local(*_):
    return by_attribute(threading.local())


def from_a_warp_array(*_):
    array = full(0)
    return lambda: array.numpy()[0], array.fill_


def from_a_long_dict(*_):
    return by_item(dict.fromkeys(range(1000), 0), 900)


def from_a_large_array(*_):
    return by_item(np.zeros(10**7), 900)


def from_its_own_state(*_):
    holder = Holder(gain=0)

    def read():
        holder.gain += 1
        return holder.gain

    return read, lambda value: None


def from_a_queue_that_it_empties(*_):
    queue = collections.deque()
    return lambda: queue.popleft(), queue.append


DIRECT = {
    from_the_environment: "it uses os",
    from_a_file: "it may read the file at 'path'",
    from_a_file_through_numpy: "it uses numpy.loadtxt",
    from_an_iterator: "'counter' is a count, whose state is hidden",
    from_a_thread_local: "'owner' is a _local",
    from_a_warp_array: "it reads an array's values back",
    from_a_long_dict: "comparing what it reaches, such as 'container', takes longer than its launches",
    from_a_large_array: "too many values to compare at each call, such as those in 'container'",
    from_its_own_state: "it changes 'gain' itself",
    from_a_queue_that_it_empties: "it changes 'queue' itself",
}


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("make", DIRECT)
def test_what_cannot_be_watched_is_called_directly_with_one_warning(make, stable, device, monkeypatch, tmp_path):
    (read, change), out = make(monkeypatch, tmp_path), full(0)
    fill = CapturedFill(lambda out: out.fill_(float(read())), device, stable=stable)
    with pytest.warns(RuntimeWarning, match=f"calls its function directly.* because .*({DIRECT[make]})") as said:
        for value in range(1, 6):
            change(value)
            fill(out)
            assert set(out.numpy()) == {value}
    assert [warning.filename for warning in said] == [__file__]
    assert (fill.counts.captures, fill.counts.replays, fill.counts.direct) == (0, 0, 5)


@pytest.mark.parametrize("read", [lambda: time.perf_counter_ns() % 2**20, random.random, lambda: np.random.random()])
def test_clocks_and_random_numbers_are_not_frozen(read, device):
    fill = CapturedFill(lambda out: out.fill_(float(read())), device)
    with pytest.warns(RuntimeWarning, match="directly"):
        assert len({result(fill) for _ in range(5)}) > 1


def test_a_long_dict_is_compared_if_the_launches_take_longer(device):
    gains, source = dict.fromkeys(range(1000), 1.0), full(1)
    fill = CapturedFill(lambda out: [scaled(out, source, gains[900]) for _ in range(10)], device)
    assert [result(fill) for gains[900] in (1.0, 1.0, 2.0, 2.0)] == [1, 1, 2, 2]
    assert (fill.counts.captures, fill.counts.direct) == (2, 0)


def test_a_function_that_makes_its_buffer_at_the_first_call_replays_after_that(device):
    state, ones = Holder(total=None), full(1)

    def accumulate(out):
        if state.total is None:
            state.total = full(0)
        wp.map(wp.add, state.total, ones, out=state.total)
        wp.copy(out, state.total)

    fill = CapturedFill(accumulate, device)
    assert [result(fill) for _ in range(4)] == [1, 2, 3, 4]
    assert (fill.counts.captures, fill.counts.replays, fill.counts.direct) == (1, 3, 1)


def test_captures_begin_again_once_a_number_has_stopped_changing(device, monkeypatch):
    monkeypatch.setattr(_captured, "_FIRST_PAUSE", 3)
    fill = CapturedFill(lambda out, value: out.fill_(value), device, max_graphs=1)
    values = [1.0, 2.0, 3.0, 4.0, *[5.0] * 6]
    with pytest.warns(RuntimeWarning, match="argument 1 keeps changing"):
        assert [result(fill, value) for value in values] == values
    assert (fill.counts.captures, fill.counts.replays, fill.counts.direct) == (4, 6, 4)


def test_a_function_that_has_changed_its_state_before_it_reads_back_is_refused(device):
    state, source, out = Holder(gain=0), full(1), full(7)

    def function(out):
        state.gain += 1
        out.zero_()
        source.numpy()

    with pytest.raises(RuntimeError, match=r"reads an array's values back.* has changed 'gain' already"):
        CapturedFill(function, device)(out)
    assert set(out.numpy()) == {7} and state.gain == 1


def test_values_that_are_uploaded_inside_the_function_are_right_at_each_call(device, recwarn):
    gains = [0.0] * 4
    fill = CapturedFill(lambda out: out.assign(np.array(gains, np.float32)), device)
    for value in (1.0, 1.0, 1.0, 2.0, 2.0):
        gains[:] = [value] * 4
        garbage = [np.full(4, -1, np.float32) for _ in range(50)]  # reuses the freed memory that the upload came from
        assert result(fill) == value, garbage


@pytest.mark.parametrize("is_pinned", [True, False])
def test_an_upload_is_replayed_only_from_a_pinned_array_that_the_graph_keeps(is_pinned, gpu, recwarn):
    out, kept = wp.zeros(1, device=gpu), wp.ones(1, device="cpu", pinned=True)
    with CapturedFill(lambda out: out.assign(kept if is_pinned else np.ones(1, np.float32)), gpu) as fill:
        for _ in range(3):
            fill(out)
    assert (out.numpy()[0], fill.counts.direct) == (1, 0 if is_pinned else 3)
    assert sum("not a pinned array" in str(warning.message) for warning in recwarn) == (not is_pinned)


@pytest.mark.parametrize("wrapped", ["outside", "inside"])
def test_a_host_view_of_what_the_function_launches_on_is_read_in_order(wrapped, cpu):
    view = np.zeros(4, np.float32)
    source, scratch = wp.zeros(4, device=cpu), wp.array(view, copy=False, device=cpu) if wrapped == "outside" else None

    def function(out):
        wp.copy(wp.array(view, copy=False) if scratch is None else scratch, source)
        out.fill_(float(view[0]))

    fill = CapturedFill(function, cpu)
    with wp.ScopedDevice(cpu), pytest.warns(RuntimeWarning, match="memory of 'view'"):
        assert [(source.fill_(value), result(fill))[1] for value in (1, 2, 3)] == [1, 2, 3]


def test_a_moving_array_that_is_also_another_argument_causes_a_direct_call(device):
    fill, one, other = (
        CapturedFill(lambda out, given: (out.fill_(2.0), scaled(out, given, 3.0)), device),
        full(1),
        full(1),
    )
    fill(other, one)
    with pytest.warns(RuntimeWarning, match="its first array shares memory"):
        fill(one, one)
    assert (set(other.numpy()), set(one.numpy())) == ({3}, {6})


def test_a_tape_sees_the_launches(device):
    fill, source = CapturedFill(scaled, device, stable=True), full(1)
    fill(out := full(0), source)
    with pytest.warns(RuntimeWarning, match="wp.Tape"), wp.Tape() as tape:
        fill(out, source)
    assert len(tape.launches) == 1


def test_an_empty_array_still_runs_the_function(device):
    flag = full(0)
    CapturedRead(lambda source: flag.fill_(1.0), device)(wp.zeros(0))
    assert set(flag.numpy()) == {1}


@pytest.mark.parametrize("elsewhere", ["device", "stream"])
def test_work_that_would_escape_the_capture_is_called_directly(elsewhere, simulated):
    gpu, other = simulated.devices[:2]
    count = wp.zeros(1, device=other if elsewhere == "device" else gpu)
    stream = count.device.stream if elsewhere == "stream" else None
    source, fill = wp.ones(1, device=count.device), CapturedFill(lambda out: wp.copy(count, source, stream=stream), gpu)
    with pytest.warns(RuntimeWarning, match="is on cuda:1|a Stream that is not part"):
        for value in (1, 2):
            source.fill_(value)
            fill(wp.zeros(1, device=gpu))
            assert count.numpy()[0] == value


@pytest.mark.torch
def test_a_torch_operator_runs_at_each_call(device):
    import torch

    source, doubled = torch.zeros(4, device=str(device)), torch.zeros(4, device=str(device))
    fill = CapturedFill(lambda out: (torch.mul(source, 2, out=doubled), wp.copy(out, wp.from_torch(doubled))), device)
    with pytest.warns(RuntimeWarning, match="torch's operator mul"):
        assert [(source.fill_(value), result(fill))[1] for value in (1, 2, 3)] == [2, 4, 6]
    assert fill.counts.direct == 3
