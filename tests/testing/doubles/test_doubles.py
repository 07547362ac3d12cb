"""Features of the doubles beyond the contract: call records, injected failures, ovrtx releases and hand-offs."""

import contextlib
import gc
import sys

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    stream_handle,
    write_attribute_from_warp,
)
from ovrtx_device.demo import _run
from ovrtx_device.demo.scene import Scene
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.testing.gallery import PRODUCT, Rig

STREAMS = {
    "warp": lambda gpus, device: device.stream,
    "non-blocking": lambda gpus, device: gpus.non_blocking_stream(device),
    "default": lambda gpus, device: gpus.default_stream(device),
}


@contextlib.contextmanager
def rig_on_second_gpu(fault=None, stream="non-blocking", version="0.5", **options):
    """Work happens on cuda:1 while cuda:0 is current. The block must raise ``fault``, or nothing if that is None."""
    expected = pytest.raises(SimulationError, match=f"(?s){fault}") if fault else contextlib.nullcontext()
    with expected, simulated_gpus(2) as gpus, ovrtx_doubles(version, **options) as doubles:
        device = gpus.devices[1]
        with wp.ScopedStream(STREAMS[stream](gpus, device)), wp.ScopedDevice("cuda:0"):
            yield Rig(doubles, device)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("kind", ["raw", "buffered", "stage"])
def test_the_hand_offs_deliver_their_values_with_no_finding(kind, version, stream):
    with rig_on_second_gpu(None, stream, version) as rig, contextlib.ExitStack() as stack:
        device, binding, writer = rig.device, rig.binding, None
        if kind == "buffered":
            binding = stack.enter_context(BufferedBinding(binding, device, count=1))
        elif kind == "stage":
            writer = stack.enter_context(StageWriter(rig.doubles.ovstage.Stage("s", stage_config(device)), device))
            binding = writer.bind(["/Ball"], "omni:xform", wp.mat44d)
        for frame in range(1, 6):
            with map_attribute_for_warp_writes(binding, device, wp.mat44d) as xforms:
                rig.move(xforms, frame)
            assert rig.committed() == frame
            rig.move(rig.buffer, -frame)
            write_attribute_from_warp(binding, rig.buffer, device)
            assert rig.committed() == -frame
            if writer:
                writer.commit(wait=frame % 2)
            with map_render_var_for_warp_reads(rig.render(), device, host_wait=frame % 2 == 0) as pixels:
                wp.copy(rig.image, pixels)
        assert rig.extracted() == 5


@pytest.mark.parametrize("backend", ["ovstage", "ovrtx"])
def test_the_demo_runs_on_the_doubles(backend):
    with simulated_gpus(2) as gpus, ovrtx_doubles() as doubles:
        assert _run.run(gpus.devices[1], backend, 3, Scene(environments=2, width=8, height=8)).differences == []
    written = [call.arguments["attribute"] for call in doubles.calls("Stage.write_attribute")]
    assert [written.count(name) for name in ("points", "omni:resetXformStack", "extent")] == [3, 2, 1]


@pytest.mark.parametrize("sizes", [(2, 0, 1), (0, 0, 0), (2, 2, 2)])
@pytest.mark.parametrize("kind", ["buffered", "stage"])
def test_array_attributes_are_committed_prim_by_prim(kind, sizes):
    paths, values = ["/A", "/B", "/C"], np.arange(3 * sum(sizes), dtype=np.float32).reshape(-1, 3)
    with rig_on_second_gpu() as rig, StageWriter(rig.doubles.ovstage.Stage(), rig.device) as writer:
        if kind == "stage":
            binding = writer.bind(paths, "points", wp.vec3f, sizes)
        else:
            mode = rig.doubles.ovrtx.PrimMode.CREATE_NEW
            raw = rig.renderer.bind_array_attribute(paths, "points", "float32", (3,), mode)
            binding = BufferedBinding(raw, rig.device, sizes=sizes)
        with binding, map_attribute_for_warp_writes(binding, rig.device) as points:
            points.assign(values)
        if kind == "buffered":
            raw.unbind()
    rows = np.split(values, np.cumsum(sizes)[:-1])
    assert [rig.doubles.committed(path, "points").tolist() for path in paths] == [row.tolist() for row in rows]


def test_an_attached_renderer_draws_only_sealed_ordinals_and_takes_no_writes():
    with rig_on_second_gpu() as rig:
        stage = rig.doubles.ovstage.Stage("test")
        rig.renderer.attach_ovstage(stage)
        with pytest.raises(RuntimeError, match="seal it first"):
            rig.renderer.step({PRODUCT}, 0.1, ordinal=1)
        with pytest.raises(RuntimeError, match="attached"):
            rig.map()


def test_a_renderer_on_every_gpu_takes_data_from_the_second():
    with rig_on_second_gpu() as rig:
        loose = Rig(rig.doubles, rig.device, pinned=False)
        with map_attribute_for_warp_writes(loose.binding, rig.device, wp.mat44d) as xforms:
            loose.move(xforms, 7)
        assert loose.renderer.read_attribute("omni:xform", ["/Ball"])[0, 3, 0] == 7


def test_an_output_can_be_unmapped_with_a_stream_of_another_gpu():
    with rig_on_second_gpu() as rig:
        loose = Rig(rig.doubles, rig.device, pinned=False)
        mapped = loose.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device))
        wp.copy(rig.image, wp.from_dlpack(mapped))
        mapped.unmap(stream=stream_handle(rig.device))
        del mapped
        assert rig.extracted() == 1


def test_calls_are_recorded_once_with_their_arguments():
    with rig_on_second_gpu(stream="default") as rig:
        before = len(rig.doubles.calls())
        with map_attribute_for_warp_writes(rig.binding, rig.device, wp.mat44d) as xforms:
            rig.move(xforms, 1)
        write_attribute_from_warp(rig.binding, rig.buffer, rig.device)
    assert [(call.name, call.arguments) for call in rig.doubles.calls()[before:]] == [
        ("AttributeBinding.map", {"device": rig.CUDA, "device_id": 1}),
        ("AttributeMapping.unmap", {"event": None, "stream": 1}),
        ("AttributeBinding.write", {"dirty_bits": None, "data_access": 0, "cuda_stream": 1, "cuda_event": None}),
    ]
    assert rig.committed() == 0


@pytest.mark.parametrize("on_wait", [False, True])
def test_a_failed_write_commits_nothing_and_the_next_one_works(on_wait):
    with rig_on_second_gpu() as rig:
        write = rig.binding.write_async
        write(np.full((1, 4, 4), 1.0)).wait()
        rig.doubles.fail_next("AttributeBinding.write_async", OSError("lost"), on_wait=on_wait)
        operation = write(np.full((1, 4, 4), 9.0)) if on_wait else None
        with pytest.raises(OSError, match="lost"):
            operation.wait() if on_wait else write(np.full((1, 4, 4), 9.0))
        assert rig.committed() == 1
        write(np.full((1, 4, 4), 5.0)).wait()
        assert rig.committed() == 5


def test_a_failed_unmap_ends_its_mapping():
    with rig_on_second_gpu() as rig:
        rig.doubles.fail_next("AttributeMapping.unmap")
        rig.doubles.fail_next("MappedRenderVar.unmap")
        with pytest.raises(RuntimeError, match="injected"), map_attribute_for_warp_writes(rig.binding, rig.device) as a:
            a.zero_()
        with (
            pytest.raises(RuntimeError, match="injected"),
            map_render_var_for_warp_reads(rig.render(), rig.device) as a,
        ):
            wp.copy(rig.image, a)


def test_a_cpu_mapping_is_filled_through_numpy():
    with rig_on_second_gpu() as rig:
        with rig.binding.map() as mapping:
            np.from_dlpack(mapping)[:] = 4.0
        assert rig.committed() == 4


def test_an_asynchronous_step_returns_the_image_from_the_pixels_callback():
    with rig_on_second_gpu(pixels=lambda source, shape: np.arange(4) + len(source)) as rig:
        products = rig.renderer.step_async({PRODUCT}, 0.1).wait().fetch()
        color = products[PRODUCT].frames[0].render_vars[f"{PRODUCT}/Color"]
        assert np.from_dlpack(color.map()).tolist() == [[[8, 9, 10, 11]] * 4] * 2


def test_a_referenced_product_can_be_removed_and_added_again_at_another_size():
    layer = """#usda 1.0 (defaultPrim = "P")
        def RenderVar "Outside" { string sourceName = "HdrColor" }
        def RenderProduct "P" { int2 resolution = (%d, 1)  rel orderedVars = [</P/C>, </Outside>]
            def RenderVar "C" { string sourceName = "LdrColor" } }"""
    with rig_on_second_gpu() as rig:
        for width in (2, 3):
            handle = rig.renderer.add_usd_reference_from_string(layer % width, "/New")
            result = rig.renderer.step({"/New", PRODUCT}, 0.1)
            [(path, color)] = result["/New"].frames[0].render_vars.items()
            with map_render_var_for_warp_reads(color, rig.device) as pixels:
                assert (path, pixels.shape) == ("/New/C", (1, width, 4))
            del pixels
            rig.renderer.remove_usd(handle)
        with pytest.raises(RuntimeError, match="no render product /New"):
            rig.renderer.step({"/New"}, 0.1)
        with pytest.raises(RuntimeError, match="handle of a reference"):
            rig.renderer.remove_usd(handle)
        with pytest.raises(RuntimeError, match="absolute prim path"):
            rig.renderer.add_usd_reference_from_string(layer, "New")


def test_an_output_cannot_be_mapped_after_its_steps_result_is_freed():
    with rig_on_second_gpu() as rig:
        color = rig.render()
        del rig.products
        with pytest.raises(RuntimeError, match="Keep it until you have mapped"):
            color.map()


@pytest.mark.parametrize(("version", "is_old"), [("0.4", True), ("0.4.1", True), ("0.5", False), ("0.10", False)])
def test_render_vars_have_name_and_tensor_attributes_only_before_0_5(version, is_old):
    with rig_on_second_gpu(version=version) as rig:
        color = rig.render()
        assert (hasattr(color, "name"), hasattr(color.map(), "tensor")) == (is_old, is_old)
        assert rig.doubles.ovrtx.__version__.startswith(version)


@pytest.mark.parametrize(
    "call",
    [
        lambda rig: rig.renderer.query_prims(),
        lambda rig: rig.render().map(device=rig.doubles.ovrtx.Device.CUDA_ARRAY),
    ],
)
def test_what_the_doubles_do_not_model_raises(call):
    with rig_on_second_gpu("do not model") as rig:
        call(rig)


@pytest.mark.parametrize("before", [None, object()])
def test_sys_modules_is_restored_even_after_an_error(before, monkeypatch):
    monkeypatch.setitem(sys.modules, "ovrtx", before)
    if before is None:
        del sys.modules["ovrtx"]
    with pytest.raises(KeyError), ovrtx_doubles() as doubles:
        import ovrtx

        assert ovrtx is doubles.ovrtx
        raise KeyError
    assert sys.modules.get("ovrtx") is before
    with pytest.raises(RuntimeError, match="inside `with ovrtx_doubles"):
        ovrtx.Renderer()


def test_doubles_that_outlive_the_simulation_are_collected_quietly(lost_errors):
    with rig_on_second_gpu() as rig, map_render_var_for_warp_reads(rig.render(), rig.device) as pixels:
        assert pixels.shape == (2, 4, 4)
    del rig, pixels
    gc.collect()
    assert lost_errors == []


def test_bad_input_is_explained():
    for version in ("0.3", "five", 0.5):
        with pytest.raises(ValueError, match=f"found {version!r}"), ovrtx_doubles(version):
            pass
    with pytest.raises(TypeError, match="found int"), ovrtx_doubles(pixels=3):
        pass
    with ovrtx_doubles() as doubles:
        with pytest.raises(RuntimeError, match="one set of doubles"), ovrtx_doubles():
            pass
        for ask in (doubles.calls, doubles.fail_next):
            with pytest.raises(ValueError, match=r"found 'unmap'.*AttributeMapping\.unmap"):
                ask("unmap")
        with pytest.raises(TypeError, match="Expected an exception"):
            doubles.fail_next("Renderer.step", RuntimeError)
        with pytest.raises(AttributeError, match="double of ovrtx has no 'Camera'"):
            _ = doubles.ovrtx.Camera
        with pytest.raises(KeyError, match="found nothing"):
            doubles.committed("/Ball", "omni:xform")


def test_the_fixtures_fail_a_test_with_a_fault(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other plugins may warn about the outer run's workers
    pytester.makepyfile(
        """
        import ovrtx_device.testing, warp as wp

        def test_clean(simulated, doubles):
            import ovrtx
            assert ovrtx is doubles.ovrtx and wp.get_cuda_devices() == list(simulated.devices)

        def test_left_open(doubles):
            doubles.ovstage.Stage().advance_write_floor(1)
        """
    )
    result = pytester.runpytest_inprocess("-p", "ovrtx_device.testing.plugin")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*Left open at the end of the simulation*"])
