"""Contract checks of ovrtx's bindings and outputs, on one small scene."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._device import stream_handle
from ovrtx_device.testing.contract._checks import Checks, expect, late_stream, raises, transforms

_BALLS, _CLOUDS, _PRODUCT = ["/World/A", "/World/B"], ["/World/P", "/World/Q"], "/Render/Camera"
_WIDTH, _HEIGHT = 96, 64
_USDA = """#usda 1.0
def Xform "World" {
    def DomeLight "Sky" { float inputs:intensity = 1000 }
    def Camera "Camera" {
        double3 xformOp:translate = (0, 0, 30)
        uniform token[] xformOpOrder = ["xformOp:translate"]
    }
    def Sphere "A" {}
    def Sphere "B" {}
    def Points "P" { point3f[] points = [(0, 0, 0)] }
    def Points "Q" { point3f[] points = [(0, 0, 0), (1, 0, 0)] }
}
def Scope "Render" {
    def RenderProduct "Camera" {
        rel camera = </World/Camera>
        int2 resolution = RESOLUTION
        DEVICES
        rel orderedVars = [</Render/Camera/Color>]
        def RenderVar "Color" { string sourceName = "LdrColor" }
    }
}
""".replace("{ ", "{\n").replace(" }", "\n}")


class BindingScene:
    def __init__(self, ovrtx: Any, device: wp.Device, renderer: Any) -> None:
        self.ovrtx, self.device, self.renderer = ovrtx, device, renderer
        self.is_old = tuple(renderer.version) < (0, 5)
        self.binding = self.bind()
        self.asynchronous = ovrtx.DataAccess.ASYNC
        self._products: Any = None

    def bind(self) -> Any:
        return self.renderer.bind_attribute(_BALLS, "omni:xform", dtype="float64", shape=(4, 4))

    def held(self) -> Any:
        return np.from_dlpack(self.renderer.read_attribute("omni:xform", _BALLS)).reshape(2, 4, 4).copy()

    def array(self, x: float) -> wp.array:
        return wp.array(transforms(x), dtype=wp.mat44d, device=self.device)

    def map_on_gpu(self) -> Any:
        return self.binding.map(device=self.ovrtx.Device.CUDA, device_id=self.device.ordinal)

    def render_vars(self) -> Any:
        self._products = self.renderer.step({_PRODUCT}, 1 / 60)  # the outputs are valid only while this is kept
        return self._products[_PRODUCT].frames[-1].render_vars

    def color(self) -> Any:
        return self.render_vars()["LdrColor" if self.is_old else f"{_PRODUCT}/Color"]

    def pixels(self, color: Any) -> Any:
        with color.map(device=self.ovrtx.Device.CPU) as mapped:
            return np.from_dlpack(mapped).copy()

    def close(self) -> None:
        self._products = None
        self.binding.unbind()
        gc.collect()  # expected errors hold references to mappings, which must be freed before the renderer is


@contextlib.contextmanager
def _scene(ovrtx: Any, device: wp.Device) -> Iterator[BindingScene]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # bindings are deprecated, and still in wide use
        renderer = ovrtx.Renderer(
            ovrtx.RendererConfig(active_cuda_gpus=str(device.ordinal) if device.is_cuda else None)
        )
        try:
            pin = f"uint[] deviceIds = [{device.ordinal}]" if device.is_cuda else ""
            renderer.open_usd_from_string(_USDA.replace("DEVICES", pin).replace("RESOLUTION", str((_WIDTH, _HEIGHT))))
            with contextlib.closing(BindingScene(ovrtx, device, renderer)) as scene:
                yield scene
        finally:
            renderer.destroy()


checks = Checks(_scene)


@checks.anywhere
def the_enums_have_the_values_that_this_library_sends(scene: BindingScene) -> None:
    device, access = scene.ovrtx.Device, scene.ovrtx.DataAccess
    expect((device.CPU, device.CUDA, access.ASYNC, access.SYNC), (1, 2, 0, 1))


@checks.anywhere
def a_binding_exposes_its_dtype_and_shape(scene: BindingScene) -> None:
    binding, code = scene.binding, scene.binding.dtype.code
    expect((getattr(code, "value", code), binding.dtype.bits, binding.dtype.lanes), (2, 64, 16))
    expect((tuple(binding.shape), binding.is_array), ((4, 4), False))


@checks.anywhere
def a_sync_write_copies_during_the_call(scene: BindingScene) -> None:
    matrices = transforms(1)
    operation = scene.binding.write_async(matrices)
    matrices[:] = 0
    operation.wait()
    expect(scene.held(), transforms(1))


@checks.anywhere
def an_operation_can_be_waited_for_again(scene: BindingScene) -> None:
    array = scene.array(2)
    operation = scene.binding.write_async(
        array, data_access=scene.asynchronous, cuda_stream=stream_handle(scene.device)
    )
    expect((operation.wait(), operation.wait()), (True, True))
    expect(scene.held(), transforms(2))


@checks.anywhere
def a_write_of_another_scalar_type_is_refused(scene: BindingScene) -> None:
    with raises(ValueError):
        scene.binding.write(transforms(3).astype(np.float32))


@checks.anywhere
def an_array_attribute_takes_a_list_and_cannot_be_mapped(scene: BindingScene) -> None:
    binding = scene.renderer.bind_array_attribute(_CLOUDS, "points", dtype="float32", shape=(3,))
    try:
        rows = [wp.full(n, wp.vec3f(float(n)), dtype=wp.vec3f, device=scene.device) for n in (1, 2)]
        binding.write(rows, data_access=scene.asynchronous, cuda_stream=stream_handle(scene.device))
        held = scene.renderer.read_array_attribute("points", _CLOUDS)
        expect([np.from_dlpack(held[path]).ravel().tolist() for path in _CLOUDS], [[1] * 3, [2] * 6])
        expect(binding.is_array, True)
        with raises(ValueError):
            binding.write([])
        with raises(RuntimeError):
            binding.map()
    finally:
        binding.unbind()


@checks.anywhere
def leaving_a_mapping_commits_even_after_an_error(scene: BindingScene) -> None:
    with raises(KeyError), scene.binding.map(device=scene.ovrtx.Device.CPU) as mapping:
        wp.from_dlpack(mapping.tensor, dtype=wp.mat44d).assign(transforms(4))
        raise KeyError
    expect(scene.held(), transforms(4))


@checks.anywhere
def unmap_can_be_repeated_and_an_unmapped_mapping_cannot_be_used(scene: BindingScene) -> None:
    mapping = scene.binding.map(device=scene.ovrtx.Device.CPU)
    wp.from_dlpack(mapping.tensor, dtype=wp.mat44d).assign(transforms(5))
    with raises(ValueError):
        mapping.unmap(stream=1)
    mapping.unmap()
    mapping.unmap()
    with raises(RuntimeError):
        mapping.unmap_async()
    with raises(RuntimeError):
        _ = mapping.tensor
    expect(scene.held(), transforms(5))


@checks.anywhere
def a_mapping_is_its_own_tensor_from_release_0_5(scene: BindingScene) -> None:
    with scene.binding.map(device=scene.ovrtx.Device.CPU) as mapping:
        wp.from_dlpack(mapping.tensor, dtype=wp.mat44d).assign(transforms(6))
        expect((mapping.tensor is mapping, hasattr(mapping, "__dlpack__")), (not scene.is_old,) * 2)


@checks.anywhere
def an_unbound_binding_takes_no_writes(scene: BindingScene) -> None:
    binding = scene.bind()
    binding.unbind()
    binding.unbind()
    with raises(RuntimeError):
        binding.write(transforms(7))


@checks.anywhere
def a_matrix_semantic_refuses_flat_rows(scene: BindingScene) -> None:
    with raises(ValueError):
        matrix = scene.ovrtx.Semantic.XFORM_MAT4x4
        scene.renderer.write_attribute(_BALLS, "omni:xform", transforms(1).reshape(2, 16), semantic=matrix)


@checks.anywhere
def a_missing_attribute_is_skipped_unless_it_must_exist(scene: BindingScene) -> None:
    scene.renderer.write_attribute(_BALLS, "omni:xfrom", transforms(1))
    with raises(RuntimeError):
        scene.renderer.read_attribute("omni:xfrom", _BALLS)
    with raises(RuntimeError):
        scene.renderer.write_attribute(_BALLS, "omni:xfrom", transforms(1), prim_mode=scene.ovrtx.PrimMode.MUST_EXIST)


@checks.anywhere
def outputs_are_keyed_by_source_name_before_0_5_and_by_path_after(scene: BindingScene) -> None:
    expect(list(scene.render_vars().keys()), ["LdrColor" if scene.is_old else f"{_PRODUCT}/Color"])


@checks.anywhere
def color_is_height_by_width_by_four_bytes(scene: BindingScene) -> None:
    pixels = scene.pixels(scene.color())
    expect((pixels.shape, pixels.dtype), ((_HEIGHT, _WIDTH, 4), np.uint8))


@checks.anywhere
def an_image_is_one_tensor_named_after_its_source(scene: BindingScene) -> None:
    with scene.color().map(device=scene.ovrtx.Device.CPU) as mapped:
        expect({name: tuple(tensor.shape) for name, tensor in mapped.items()}, {"LdrColor": (_HEIGHT, _WIDTH, 4)})


@checks.anywhere
def an_output_has_one_mapping_at_a_time_and_views_outlive_it(scene: BindingScene) -> None:
    color = scene.color()
    mapped = color.map(device=scene.ovrtx.Device.CPU)
    view = np.from_dlpack(mapped)
    with raises(RuntimeError):
        color.map(device=scene.ovrtx.Device.CPU)
    mapped.unmap()
    with raises(RuntimeError):
        np.from_dlpack(mapped)
    expect(view.copy(), scene.pixels(color))


@checks.on_a_gpu
def a_mapping_is_on_the_gpu_asked_for_and_takes_one_fence(scene: BindingScene) -> None:
    mapping, event = scene.map_on_gpu(), wp.Event(scene.device)
    try:
        expect(tuple(mapping.tensor.__dlpack_device__()), (2, scene.device.ordinal))
        wp.copy(wp.from_dlpack(mapping.tensor, dtype=wp.mat44d), scene.array(8))
        with raises(ValueError):
            mapping.unmap(stream=1, event=event.cuda_event)
    finally:
        mapping.unmap(stream=stream_handle(scene.device))
    expect(scene.held(), transforms(8))


def _late_fill(scene: BindingScene, x: float, fence: Any, *, default: bool = False) -> None:
    fresh = scene.array(x)
    with late_stream(scene.device, default=default) as hold_up:
        mapping = scene.map_on_gpu()
        view = wp.from_dlpack(mapping.tensor, dtype=wp.mat44d)
        stream = hold_up()
        wp.copy(view, fresh)
        event = stream.record_event()
        mapping.unmap(**fence(stream, event))
    expect(scene.held(), transforms(x))


@checks.on_a_gpu
def unmap_waits_for_its_stream(scene: BindingScene) -> None:
    _late_fill(scene, 9, lambda stream, event: {"stream": stream.cuda_stream})


@checks.on_a_gpu
def unmap_waits_for_its_event(scene: BindingScene) -> None:
    _late_fill(scene, 10, lambda stream, event: {"event": event.cuda_event})


@checks.on_a_gpu
def stream_one_is_the_default_stream(scene: BindingScene) -> None:
    _late_fill(scene, 11, lambda stream, event: {"stream": 1}, default=True)


@checks.on_a_gpu
def an_async_write_waits_for_its_stream_and_that_stream_for_the_write(scene: BindingScene) -> None:
    source, fresh = scene.array(0), scene.array(12)
    with late_stream(scene.device) as hold_up:
        stream = hold_up()
        wp.copy(source, fresh)
        scene.binding.write(source, data_access=scene.asynchronous, cuda_stream=stream.cuda_stream)
        source.zero_()
    expect(scene.held(), transforms(12))


def _read_on_gpu(scene: BindingScene, *, host_wait: bool) -> None:
    copy = wp.zeros((_HEIGHT, _WIDTH, 4), dtype=wp.uint8, device=scene.device)
    with late_stream(scene.device) as hold_up:
        color, stream = scene.color(), scene.device.stream
        mapped = color.map(device=scene.ovrtx.Device.CUDA, sync_stream=0 if host_wait else stream.cuda_stream)
        try:
            if host_wait:
                mapped.wait()
            expect(tuple(mapped.__dlpack_device__()), (2, scene.device.ordinal))
            wp.copy(copy, wp.from_dlpack(mapped))
            hold_up()
        finally:
            mapped.unmap(stream=stream.cuda_stream)
            del mapped
    expect(copy.numpy(), scene.pixels(color))


@checks.on_a_gpu
def an_output_is_on_the_pinned_gpu_and_ready_for_sync_stream(scene: BindingScene) -> None:
    _read_on_gpu(scene, host_wait=False)


@checks.on_a_gpu
def an_output_is_ready_after_a_host_wait(scene: BindingScene) -> None:
    _read_on_gpu(scene, host_wait=True)
