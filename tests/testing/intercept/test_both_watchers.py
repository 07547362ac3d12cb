"""The simulation and the checker apply the same rules to ovrtx's calls, inside or outside ``ovrtx_doubles``."""

import contextlib
import gc

import pytest
import warp as wp

from ovrtx_device import stream_handle
from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.support import bind_xforms, fill, make_renderer
from tests.testing.checker.machines import simulated_machine
from tests.testing.gallery import PRODUCT, Rig


@pytest.fixture(params=["simulation", "checker"])
def watched(request):
    """A block on a non-blocking stream, which must give findings of exactly these kinds."""

    @contextlib.contextmanager
    def watched(*kinds):
        with simulated_machine() as machine, ovrtx_doubles() as doubles:
            driver, device, found = machine.cuda.driver, machine.device, set()
            driver.tracker.findings.listener = lambda finding: found.add(finding.kind)
            device.set_stream(wp.Stream(device, cuda_stream=driver.create_stream(0, blocking=False)), sync=False)
            with machine.checked(*kinds) if request.param == "checker" else contextlib.nullcontext():
                yield Rig(doubles, device)
            assert found == set(kinds)

    return watched


def write(rig, array, how="write"):
    return getattr(rig.binding, how)(array, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))


@pytest.mark.parametrize("keeps_a_view", [True, False])
def test_using_an_image_after_its_last_view_is_released_is_reported(watched, keeps_a_view):
    with watched(*["used-after-end"] * (not keeps_a_view)) as rig:
        mapped = rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device))
        view = wp.from_dlpack(mapped)
        bare = wp.array(ptr=view.ptr, shape=view.shape, dtype=wp.uint8)
        mapped.unmap(stream=stream_handle(rig.device))
        del mapped
        view = view if keeps_a_view else None
        wp.copy(rig.image, bare)


@pytest.mark.parametrize("stepped", ["the same renderer", "another renderer"])
def test_a_wait_covers_only_its_own_renderers_operations(watched, stepped):
    with watched(*["race"] * (stepped == "another renderer")) as rig:
        other = Rig(rig.doubles, rig.device)
        operation = write(rig, rig.buffer, "write_async")
        (other if stepped == "another renderer" else rig).renderer.step({PRODUCT}, 0.1)
        rig.move(rig.buffer, 2)
        operation.wait()


@pytest.mark.parametrize("call", ["reset_stage", "update_from_usd_time"])
def test_every_blocking_call_covers_the_operations_before_it(watched, call):
    with watched() as rig:
        operation = write(rig, rig.buffer, "write_async")
        getattr(rig.renderer, call)(*[0.0] * (call != "reset_stage"))
        rig.move(rig.buffer, 2)
        operation.wait()


ENDINGS = {
    "a read to the host": lambda rig: rig.renderer.read_attribute("omni:xform", ["/Ball"]),
    "an image on the host": lambda rig: rig.render().map(),
    "destroy": lambda rig: (rig.binding.unbind(), rig.renderer.destroy()),
    "nothing": lambda rig: None,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_source_may_be_freed_once_the_host_has_seen_the_result_of_its_write(watched, ending):
    with watched(*["freed-in-use"] * (ending == "nothing")) as rig:
        rig.doubles._state.on_exit.remove(rig.binding.unbind)
        source = wp.zeros(1, wp.mat44d)
        write(rig, source)
        ENDINGS[ending](rig)
        del source
        rig.binding.unbind()


@pytest.mark.parametrize("is_fenced", [True, False])
def test_the_demos_back_end_is_watched_outside_ovrtx_doubles(is_fenced):
    expected = contextlib.nullcontext() if is_fenced else pytest.raises(SimulationError, match="ovrtx's commit")
    with expected, simulated_gpus() as gpus:
        device = gpus.devices[0]
        mapping = bind_xforms(make_renderer(device)).map(device=2)
        fill(wp.from_dlpack(mapping.tensor, dtype=wp.mat44d), 1)
        mapping.unmap(stream=stream_handle(device) if is_fenced else None)


def test_a_faulty_write_to_an_async_binding_names_the_attribute_and_adds_no_warning():
    with pytest.raises(SimulationError, match="write of 'omni:xform'"), simulated_gpus(), ovrtx_doubles() as doubles:
        rig = Rig(doubles, wp.get_device("cuda:0"))
        binding = rig.renderer.bind_attribute_async(["/Ball"], "omni:xform", "float64", (4, 4)).wait()
        doubles._state.on_exit.append(binding.unbind)
        rig.move(rig.buffer, 1)
        binding.write_async(rig.buffer, data_access=rig.ASYNC)
    gc.collect()


def test_no_finalizer_of_the_program_runs_inside_one_of_the_doubles_calls():
    """A finalizer's waits would be ignored there, so the findings would depend on when the garbage collector runs."""
    collecting = []
    with simulated_gpus(), ovrtx_doubles(pixels=lambda *_: collecting.append(gc.isenabled()) or 1) as doubles:
        Rig(doubles, wp.get_device("cuda:0")).render()
        assert collecting == [False] and gc.isenabled()
