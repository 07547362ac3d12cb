"""The ovrtx double's queue of operations, its attached stage, and its tear-down."""

import contextlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, stream_handle, write_attribute_from_warp
from ovrtx_device.stage import StageWriter
from ovrtx_device.testing import SimulationError, ovrtx_doubles
from tests.testing.doubles.ovrtx_support import (
    BALLS,
    PRODUCT,
    make_renderer,
    matrices,
    render_vars,
    scene,
    simulated_renderer,
)


def bind(renderer):
    return renderer.bind_attribute(BALLS, "omni:xform", "float64", (4, 4))


def test_a_failed_write_is_raised_once_by_the_first_wait_that_covers_it():
    with ovrtx_doubles() as doubles:
        renderer = make_renderer(doubles)
        earlier = renderer.write_attribute_async(BALLS, "omni:xform", matrices(1))
        for message in ("first", "second"):
            doubles.fail_next("Renderer.write_attribute_async", OSError(message), on_wait=True)
        failed = [renderer.write_attribute_async(BALLS, "omni:xform", matrices(2)) for _ in range(2)]
        step = renderer.step_async({PRODUCT}, 0.1)
        assert earlier.wait() is True
        for _ in range(2):
            with pytest.raises(OSError, match=r"(?s)first.*failed too.*second"):
                step.wait()
        assert step.query_status().state == doubles.ovrtx.EventStatus.FAILURE
        assert [operation.wait() for operation in failed] == [True, True]
        assert doubles.committed(BALLS[0], "omni:xform")[0, 0] == 1


def test_in_a_frame_loop_a_buffered_bindings_failure_comes_from_the_step():
    with simulated_renderer() as (doubles, renderer):
        device, raw = wp.get_device(), bind(renderer)
        with BufferedBinding(raw, device, count=2) as binding:
            doubles.fail_next("AttributeBinding.write_async", OSError("lost"), on_wait=True)
            with map_attribute_for_warp_writes(binding, device) as xforms:
                xforms.zero_()
            with pytest.raises(OSError, match="lost"):
                renderer.step({PRODUCT}, 0.1)
        raw.unbind()


def test_reading_an_earlier_frame_does_not_wait_for_a_later_write():
    with (
        pytest.raises(SimulationError, match=r"(?s)^Race.*read by ovrtx's write"),
        simulated_renderer() as (_, renderer),
    ):
        source, result = wp.zeros(2, dtype=wp.mat44d), renderer.step({PRODUCT}, 0.1)
        options = {"data_access": renderer.DataAccess.ASYNC, "cuda_stream": stream_handle(source.device)}
        write = renderer.write_attribute_async(BALLS, "omni:xform", source, **options)
        try:
            render_vars(result)[f"{PRODUCT}/Var0"].map().unmap()
            source.fill_(1.0)
        finally:
            write.wait()


def test_a_later_wait_orders_an_earlier_writes_stream_too():
    def refill_after(between):
        with simulated_renderer() as (_, renderer):
            source, options = wp.zeros(2, dtype=wp.mat44d), {"data_access": renderer.DataAccess.ASYNC}
            options["cuda_stream"] = stream_handle(source.device)
            write = renderer.write_attribute_async(BALLS, "omni:xform", source, **options)
            try:
                between(renderer)
                source.fill_(1.0)
            finally:
                write.wait()
                wp.synchronize_device()
        return True

    assert refill_after(lambda renderer: renderer.step({PRODUCT}, 0.1))
    with pytest.raises(SimulationError, match=r"^Race"):
        refill_after(lambda renderer: None)


@pytest.mark.parametrize("sync_mode", [None, True])
def test_a_step_is_pending_at_its_first_poll(sync_mode):
    with ovrtx_doubles() as doubles:
        operation = make_renderer(doubles, sync_mode=sync_mode).step_async({PRODUCT}, 0.1)
        assert operation.query_status().state == doubles.ovrtx.EventStatus.PENDING
        assert (operation.wait(timeout_ns=0) is None) == (not sync_mode)
        pending = operation.wait(timeout_ns=0)
        assert pending is operation.wait()
        assert PRODUCT in pending.fetch()
        with pytest.raises(RuntimeError, match="waited for"):
            operation.query_status()


def test_a_step_that_is_dropped_or_not_fetched_warns():
    with ovrtx_doubles() as doubles:
        renderer = make_renderer(doubles)
        with pytest.warns(ResourceWarning, match="without a wait"):
            renderer.step_async({PRODUCT}, 0.1)
        with pytest.warns(ResourceWarning, match="without a fetch"):
            renderer.step_async({PRODUCT}, 0.1).wait()
        renderer.destroy()


def test_bindings_can_be_written_during_a_step_because_ovrtx_queues_both():
    with simulated_renderer() as (doubles, renderer):
        binding, operation = bind(renderer), renderer.step_async({PRODUCT}, 0.1)
        binding.write(matrices(3))
        binding.unbind()
        operation.wait().fetch()
    assert doubles.committed(BALLS[0], "omni:xform")[0, 0] == 3


class Attached:
    """A renderer on a stage whose scene is loaded and sealed."""

    def __init__(self, doubles, stack):
        self.doubles, self.device = doubles, wp.get_device()
        self.stage = stack.enter_context(doubles.ovstage.Stage("test"))
        self.renderer = make_renderer(doubles)
        self.renderer.attach_ovstage(self.stage)
        stack.callback(self.renderer.destroy)
        self.writer = stack.enter_context(StageWriter(self.stage, self.device))
        doubles.ovstage.population.open_usd_from_string(self.stage, scene("LdrColor"), ordinal=self.writer.ordinal)
        self.loaded = self.writer.commit()
        self._binding = self.writer.bind(BALLS, "omni:xform", wp.mat44d)
        self._values = wp.array(np.stack([np.eye(4)] * 2), dtype=wp.mat44d)

    def write(self):
        write_attribute_from_warp(self._binding, self._values, self.device)
        self.writer.flush()

    def step(self, ordinal):
        return self.renderer.step({PRODUCT}, 0.1, ordinal=ordinal)


@contextlib.contextmanager
def attached(version="0.6", simulated=True):
    with contextlib.ExitStack() as stack:
        if simulated:
            doubles, _ = stack.enter_context(simulated_renderer(version))
        else:
            doubles = stack.enter_context(ovrtx_doubles(version))
            stack.enter_context(wp.ScopedDevice("cpu"))
        yield Attached(doubles, stack)


@pytest.mark.ovstage
def test_a_step_is_refused_with_unsealed_writes_and_at_an_overwritten_frame():
    with attached() as it:
        it.write()
        with pytest.raises(RuntimeError, match="changes at ordinal 2, above its write floor, 1"):
            it.step(it.loaded)
        latest = it.writer.commit()
        for stale in (it.step, it.renderer.update_from_stage):
            with pytest.raises(RuntimeError, match="Ordinal 1 cannot be drawn any more"):
                stale(it.loaded)
        assert list(render_vars(it.step(latest))) == [f"{PRODUCT}/Var0"]


def test_a_step_below_the_floor_of_an_unchanged_stage_is_refused_from_0_7():
    for version, expected in (
        ("0.6", contextlib.nullcontext()),
        ("0.7", pytest.raises(RuntimeError, match="any more")),
    ):
        with attached(version) as it:
            it.stage.advance_write_floor(5).wait()
            with expected:
                assert PRODUCT in it.step(it.loaded)


MISTAKES = {
    "Stage.write_attribute": Attached.write,
    "open_usd": lambda it: it.doubles.ovstage.population.open_usd_from_string(it.stage, scene(), ordinal=9),
    "Stage.destroy": lambda it: it.stage.destroy(),
    "Renderer.detach_ovstage": lambda it: it.renderer.detach_ovstage(),
    "Renderer.destroy": lambda it: it.renderer.destroy(),
}


@pytest.mark.ovstage
@pytest.mark.parametrize("simulated", [True, False], ids=["simulated", "cpu"])
@pytest.mark.parametrize("call", MISTAKES)
def test_a_write_or_a_tear_down_is_reported_during_a_step_and_not_after_its_wait(call, simulated):
    def run(*, waits):
        with attached(simulated=simulated) as it:
            operation = it.renderer.step_async({PRODUCT}, 0.1, ordinal=it.loaded)
            try:
                assert not waits or operation.wait()
                MISTAKES[call](it)
            finally:
                operation.wait().fetch()

    run(waits=True)
    with pytest.raises(SimulationError, match=rf"(?s)^Step in flight: .*{call}.*step_async\({{PRODUCT.*Fix: Call wait"):
        run(waits=False)


def test_a_tear_down_during_a_step_does_not_replace_the_error_that_caused_it():
    with pytest.raises(KeyError), attached(simulated=False) as it:
        operation = it.renderer.step_async({PRODUCT}, 0.1, ordinal=it.loaded)
        raise KeyError
    assert PRODUCT in operation.wait().fetch()


@pytest.mark.parametrize(("version", "is_shared"), [("0.4", True), ("0.5", False)])
def test_a_stage_has_one_renderer_from_0_5(version, is_shared):
    with attached(version) as it:
        second = make_renderer(it.doubles)
        with contextlib.nullcontext() if is_shared else pytest.raises(RuntimeError, match="another renderer"):
            second.attach_ovstage(it.stage)
        it.renderer.detach_ovstage()
        if not is_shared:
            second.attach_ovstage(it.stage)
        assert PRODUCT in second.step({PRODUCT}, 0.1, ordinal=it.loaded)


def test_detaching_needs_a_stage_and_leaves_an_empty_scene():
    with attached() as it:
        with pytest.raises(RuntimeError, match="attached to a stage already"):
            it.renderer.attach_ovstage(it.stage)
        it.renderer.detach_ovstage()
        with pytest.raises(RuntimeError, match="no stage attached"):
            it.renderer.detach_ovstage()
        with pytest.raises(RuntimeError, match="no render product"):
            it.renderer.step({PRODUCT}, 0.1)


@pytest.mark.parametrize("is_kept", [True, False], ids=["kept", "collected"])
@pytest.mark.parametrize("is_destroyed", [True, False], ids=["destroyed", "left"])
def test_a_leaked_binding_warns_once_with_the_line_that_made_it(is_destroyed, is_kept):
    with pytest.warns(ResourceWarning) as warned, ovrtx_doubles() as doubles:
        renderer = make_renderer(doubles)
        bind(renderer).unbind()
        kept = [bind(renderer)][:is_kept]
        if is_destroyed:
            renderer.destroy()
    (warning,) = warned
    assert str(warning.message).startswith("1 ovrtx binding(s) leaked")
    assert f"'omni:xform', bound at {__file__}" in str(warning.message)
    assert issubclass(warning.category, RuntimeWarning) == (is_destroyed and bool(kept))  # as in ovrtx


def test_a_binding_left_by_an_exception_gives_no_leak_warning(recwarn):
    with pytest.raises(KeyError), ovrtx_doubles() as doubles:
        bind(make_renderer(doubles))
        raise KeyError
    assert not recwarn.list


def test_destroy_warns_of_live_bindings_and_outputs_and_invalidates_them():
    with ovrtx_doubles() as doubles:
        renderer = make_renderer(doubles)
        binding, result = bind(renderer), renderer.step({PRODUCT}, 0.1)
        (color,) = render_vars(result).values()
        with color.map() as mapped:
            view = np.from_dlpack(mapped)
        with pytest.warns(RuntimeWarning) as warned:
            renderer.destroy()
        assert ["binding(s) leaked" in str(warning.message) for warning in warned] == [True, False]
        assert f"live mapping of {PRODUCT}/Var0" in str(warned[1].message)
        for call in (binding.unbind, color.map):
            with pytest.raises(RuntimeError, match="destroyed"):
                call()
        del view


def test_an_unreachable_mapping_gives_no_leak_warning(recwarn):
    with ovrtx_doubles() as doubles:
        renderer = make_renderer(doubles)
        result = renderer.step({PRODUCT}, 0.1)
        cycle = [render_vars(result)[f"{PRODUCT}/Var0"].map()]
        cycle.append(cycle)
        del cycle
        renderer.destroy()
    assert not recwarn.list
