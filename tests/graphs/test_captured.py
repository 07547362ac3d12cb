import dataclasses
import functools
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, map_render_var_for_warp_reads, split_tiles
from ovrtx_device.graphs import CapturedFill, CapturedRead, GraphCounts
from ovrtx_device.stage import StageWriter
from tests.support import PATHS, bind_xforms, color_of, held, make_renderer, xforms_in

wp.set_module_options({"enable_backward": False})


@wp.kernel
def scale(source: wp.array[float], factor: float, out: wp.array[float]):
    out[wp.tid()] = source[wp.tid()] * factor


@wp.kernel
def spread(value: wp.array[float], out: wp.array[wp.mat44d]):
    out[wp.tid()] = wp.mat44d(wp.float64(value[0]))


@wp.struct
class State:
    values: wp.array[float]


@wp.kernel
def unpack(state: State, out: wp.array[float]):
    out[wp.tid()] = state.values[wp.tid()]


def full(value, size=4):
    return wp.full(size, value, dtype=float)


def scaled(out, source, factor=1.0):
    wp.launch(scale, len(out), [source, factor], [out])


def result(fill, *arguments):
    fill(out := full(-1), *arguments)
    (value,) = set(out.numpy())
    return value


@pytest.fixture(params=[False, True], ids=["copy-beside", "retarget"])
def retarget(request):
    return request.param


def test_a_moving_buffer_is_filled_and_the_old_one_is_not(device, retarget):
    source, outs = full(0), [full(-1) for _ in range(3)]
    with CapturedFill(scaled, device, retarget=retarget) as fill:
        for frame, out in enumerate(outs):
            source.fill_(frame + 1)
            fill(out, source, 10.0)
        assert fill.counts == GraphCounts(captures=1, replays=3, retargets=2 * (retarget and device.is_cuda))
    assert [set(out.numpy()) for out in outs] == [{10}, {20}, {30}]


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_moving_fill_reads_and_keeps_what_the_array_held(step, device, retarget):
    with CapturedFill(lambda out: scaled(out[:2], out[:2], 10.0), device, retarget=retarget) as fill:
        for value in (1, 2, 3):
            fill(out := full(value, 4 * step)[::step])
            assert out.numpy().tolist() == [10 * value, 10 * value, value, value]
        assert (fill.counts.captures, fill.counts.direct) == (1, 0)


def test_a_moving_source_is_read(device, retarget):
    out, sources = full(-1), [full(value) for value in (1, 2, 3)]
    with CapturedRead(lambda source: scaled(out, source, 10.0), device, retarget=retarget) as read:
        assert [(read(source), set(out.numpy()))[1] for source in sources] == [{10}, {20}, {30}]
        assert read.counts.captures == 1


@pytest.mark.parametrize("buffered", [False, True], ids=["raw", "buffered"])
def test_a_fill_of_a_mapped_attribute_is_replayed_and_a_buffered_one_needs_no_copy(device, buffered, retarget, mocker):
    renderer, value = make_renderer(device), full(0, 1)
    binding = BufferedBinding(bind_xforms(renderer), device, count=3) if buffered else bind_xforms(renderer)
    fill = CapturedFill(lambda out: wp.launch(spread, len(out), [value], [out]), device, retarget=retarget)
    for frame in range(1, 7):
        value.fill_(frame)
        with map_attribute_for_warp_writes(binding, device, wp.mat44d) as out:
            copy = mocker.patch("warp.copy", wraps=wp.copy)
            fill(out)
            assert not (buffered and copy.called)
            mocker.stopall()
        assert (xforms_in(renderer) == frame).all()
    assert (fill.counts.captures, fill.counts.replays) == (2 if buffered else 1, 6)


@pytest.mark.ovstage
def test_a_capture_succeeds_while_a_pipelined_frame_is_in_flight(device, stage):
    value = full(0, 1)
    with StageWriter(stage, device) as writer:
        binding = writer.bind([*PATHS, *(f"/p{i}" for i in range(20_000))], "omni:xform", wp.mat44d, slots=6)
        fill = CapturedFill(lambda out: wp.launch(spread, len(out), [value], [out]), device)
        for frame in range(1, 13):
            value.fill_(frame)
            with map_attribute_for_warp_writes(binding, device) as out:
                fill(out)
            writer.commit(wait=False)
    assert (np.array(held(stage, PATHS, "omni:xform")) == 12).all()
    assert fill.counts.captures == 6


def test_a_capture_first_waits_for_our_writes(cpu, mocker):
    raw = mocker.Mock(spec=["write_async"])
    with BufferedBinding(raw, cpu, count=4, dtype=float) as binding:
        waits, fill = [], CapturedFill(lambda out: out.zero_(), cpu)
        for _ in range(2):
            with map_attribute_for_warp_writes(binding, cpu) as out:
                fill(out)
                waits.append(raw.write_async().wait.call_count)
    assert waits == [0, 1]


def test_a_mapped_render_output_is_split_with_one_capture(device, retarget):
    shades = iter([3, 4, 5])
    renderer = make_renderer(device, lambda _, images: images["LdrColor"].fill_(next(shades)))
    out = wp.zeros((4, 4, 4, 3), wp.uint8)
    with CapturedRead(split_tiles, device, retarget=retarget) as read:
        for shade in (3, 4, 5):
            with map_render_var_for_warp_reads(color_of(renderer.step({"/Product"}, 0.1)), device) as tiled:
                read(tiled, out)
            assert (out.numpy() == shade).all()
        assert read.counts.captures == 1
    renderer.destroy()


def test_a_changed_argument_shape_or_number_is_captured_again(device, retarget):
    one, two = full(1), full(2)
    fill = CapturedFill(scaled, device, retarget=retarget)
    assert [result(fill, source) for source in (one, two, one, two)] == [1, 2, 1, 2]
    assert fill.counts.captures == 2
    assert [result(fill, one, factor) for factor in (5.0, wp.float32(6), wp.float32(7), np.float32(8))] == [5, 6, 7, 8]
    fill(short := full(-1, 2), two)
    assert short.numpy().tolist() == [2, 2]
    fill((wide := full(-1, 8))[::2], two)
    assert wide.numpy().tolist() == [2, -1] * 4
    with pytest.raises(RuntimeError, match="dtype"):
        fill(wp.zeros(4, int), one)


GLOBAL = None


def reached_by_closure(first):
    source = first

    def replace(new):
        nonlocal source
        source = new

    return lambda out: scaled(out, source), replace


def reached_by_global(first):
    globals()["GLOBAL"] = first
    return lambda out: scaled(out, GLOBAL), functools.partial(globals().__setitem__, "GLOBAL")


def reached_through_self(first):
    @dataclasses.dataclass(slots=True)
    class Step:
        body_q: wp.array

    class Renderer:
        state = Step(first)

        @property
        def poses(self):
            return self.state.body_q

        def helper(self, out):
            scaled(out, self.poses)

        def __call__(self, out):
            self.helper(out)

    renderer = Renderer()
    return renderer, lambda new: setattr(renderer, "state", Step(new))


def reached_through_containers(first):
    data = SimpleNamespace(cameras={"left": [(first,)]})
    function = functools.partial(lambda data, out: scaled(out, data.cameras["left"][-1][0]), data)
    return function, lambda new: data.cameras["left"].append((new,))


def reached_through_a_struct(first):
    state = State()
    state.values = first
    return lambda out: wp.launch(unpack, len(out), [state], [out]), functools.partial(setattr, state, "values")


@pytest.mark.parametrize(
    "reach",
    [reached_by_closure, reached_by_global, reached_through_self, reached_through_containers, reached_through_a_struct],
)
def test_a_replaced_input_is_noticed(reach, device):
    function, replace = reach(full(1))
    fill = CapturedFill(function, device)
    assert [result(fill), result(fill)] == [1, 1]
    replace(full(2))
    assert [result(fill), result(fill)] == [2, 2]
    assert fill.counts.captures == 2


def test_states_that_are_swapped_each_step_cost_two_graphs(device):
    states = SimpleNamespace(now=full(1), next=full(2), frame=0)
    fill = CapturedFill(lambda out: scaled(out, states.now), device)
    for expected in (1, 2) * 4:
        assert result(fill) == expected
        states.now, states.next, states.frame = states.next, states.now, states.frame + 1
    assert (fill.counts.captures, fill.counts.direct) == (2, 0)


def test_a_number_that_changes_each_frame_gives_correct_results_and_a_warning(device):
    clock, source = SimpleNamespace(time=0.0), full(1)
    fill = CapturedFill(lambda out: scaled(out, source, clock.time), device, max_graphs=2)
    with pytest.warns(RuntimeWarning, match="'time' keeps changing"):
        for clock.time in map(float, range(8)):
            assert result(fill) == clock.time
    assert (fill.counts.captures, fill.counts.direct) == (5, 3)


def test_at_most_max_graphs_keep_their_arrays_alive_until_close(cpu):
    with wp.ScopedDevice(cpu):
        fill, alive = CapturedFill(scaled, cpu, max_graphs=2), []
        for value in range(4):
            alive.append(weakref.ref(source := full(value)))
            assert result(fill, source) == value
        del source
        gc.collect()
        assert [source() is not None for source in alive] == [False, False, True, True]
        fill.close()
        fill.close()
        gc.collect()
        assert [source() for source in alive] == [None] * 4
        with pytest.raises(RuntimeError, match="closed"):
            result(fill, full(1))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_during_capture_leaves_the_device_usable(error, device, retarget):
    source, errors, stream = full(3), [error], device.stream if device.is_cuda else None

    def function(out):
        scaled(out, source)
        if errors:
            raise errors.pop()

    fill = CapturedFill(function, device, retarget=retarget)
    with pytest.raises(error):
        result(fill)
    assert not device.is_capturing
    assert (device.stream if device.is_cuda else None) is stream
    assert result(fill) == 3


def test_bad_arguments_and_a_call_during_a_capture_raise(device):
    with pytest.raises(TypeError, match="resolve_device"):
        CapturedFill(scaled, "cpu")
    with pytest.raises(TypeError, match="a Python function"):
        CapturedFill(scale, device)
    fill, source = CapturedFill(scaled, device), full(1)
    with pytest.raises(TypeError, match="found ndarray"):
        fill(np.zeros(4), source)
    with wp.ScopedCapture(device), pytest.raises(RuntimeError, match="capture"):
        fill(source, source)
