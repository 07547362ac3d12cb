"""Small renderers that are wrong on purpose, each followed by its corrected twin.

Each runs one frame, and returns the frame number that reached the renderer or was read back from its image.
"""

import warp as wp

from ovrtx_device import resolve_device, stream_handle
from tests.gpu_support import delay, non_blocking_stream
from tests.testing import kernels

PRODUCT = "/Render/Camera"
SCENE = """#usda 1.0
def Sphere "Ball" {}
def Scope "Render" {
    def RenderProduct "Camera" {
        int2 resolution = (4, 2)
        PIN
        rel orderedVars = [<Color>]
        def RenderVar "Color" {
            string sourceName = "LdrColor"
        }
    }
}
"""


class Rig:
    """A renderer with one ball and one camera, whose work is delayed on a real GPU to expose races."""

    def __init__(self, doubles, device, *, pinned=True):
        self.doubles, self.device = doubles, device
        self.CUDA, self.ASYNC = doubles.ovrtx.Device.CUDA, doubles.ovrtx.DataAccess.ASYNC
        gpus = str(device.ordinal) if pinned else None
        config = doubles.ovrtx.RendererConfig(active_cuda_gpus=gpus, suppress_deprecation_warnings=True)
        self.renderer = doubles.ovrtx.Renderer(config)
        self.renderer.open_usd_from_string(SCENE.replace("PIN", f"uint[] deviceIds = [{device.ordinal}]" * pinned))
        self.binding = self.renderer.bind_attribute(["/Ball"], "omni:xform", dtype="float64", shape=(4, 4))
        doubles._state.on_exit.append(self.binding.unbind)
        self.buffer = wp.zeros(1, dtype=wp.mat44d, device=device)
        self.image = wp.zeros((2, 4, 4), dtype=wp.uint8, device=device)
        self.side_stream, self.default_stream = non_blocking_stream(device), wp.Stream(device, cuda_stream=0)
        self.handle_at_start_up = stream_handle(device)
        self.frame = 0
        wp.synchronize_device(device)

    def map(self):
        return self.binding.map(device=self.CUDA, device_id=self.device.ordinal)

    def fill(self, mapping):
        self.view = wp.from_dlpack(mapping.tensor, dtype=wp.mat44d)  # kept: a late kernel must not hit reused memory
        delay(self.device)
        self.move(self.view, self.frame)

    def move(self, xforms, x):
        wp.launch(kernels.move, 1, [xforms, float(x)], device=self.device)

    def hold_up_the_renderer(self):
        with wp.ScopedStream(self.renderer._engine.home.stream, sync_enter=False):
            delay(self.device)

    def render(self):
        self.hold_up_the_renderer()
        self.products = self.renderer.step({PRODUCT}, 1 / 60)
        (color,) = self.products[PRODUCT].frames[0].render_vars.values()
        return color

    def read(self, mapped):
        wp.launch(kernels.copy_image, self.image.shape, [wp.from_dlpack(mapped), self.image], device=self.device)

    def committed(self):
        return self.doubles.committed("/Ball", "omni:xform")[3, 0]

    def extracted(self):
        with wp.ScopedDevice(self.device):
            return self.image.numpy()[0, 0, 0]


def parses_bare_cuda(rig):
    mapping = rig.binding.map(device=rig.CUDA, device_id=int("cuda".partition(":")[2] or 0))
    rig.fill(mapping)
    mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def resolves_bare_cuda(rig):
    mapping = rig.binding.map(device=rig.CUDA, device_id=resolve_device("cuda").ordinal)
    rig.fill(mapping)
    mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def leaves_the_with_block(rig):
    with rig.map() as mapping:
        rig.fill(mapping)
    return rig.committed()


def unmaps_with_a_fence(rig):
    with rig.map() as mapping:
        rig.fill(mapping)
        mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def passes_handle_zero_on(rig):
    with wp.ScopedStream(rig.default_stream):
        mapping = rig.map()
        rig.fill(mapping)
        mapping.unmap(stream=rig.device.stream.cuda_stream)
    return rig.committed()


def turns_handle_zero_into_one(rig):
    with wp.ScopedStream(rig.default_stream):
        mapping = rig.map()
        rig.fill(mapping)
        mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def uses_a_cached_stream(rig):
    with wp.ScopedStream(rig.side_stream):
        mapping = rig.map()
        rig.fill(mapping)
        mapping.unmap(stream=rig.handle_at_start_up)
    return rig.committed()


def reads_the_stream_each_time(rig):
    with wp.ScopedStream(rig.side_stream):
        mapping = rig.map()
        rig.fill(mapping)
        mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def fills_under_an_inner_stream(rig):
    mapping = rig.map()
    with wp.ScopedStream(rig.side_stream):
        rig.fill(mapping)
    mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def joins_the_inner_stream(rig):
    mapping = rig.map()
    with wp.ScopedStream(rig.side_stream, sync_exit=True):
        rig.fill(mapping)
    mapping.unmap(stream=stream_handle(rig.device))
    return rig.committed()


def refills_before_the_wait(rig):
    rig.hold_up_the_renderer()
    rig.move(rig.buffer, rig.frame)
    operation = rig.binding.write_async(rig.buffer, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))
    try:
        rig.move(rig.buffer, -1)
    finally:
        operation.wait()
    return rig.committed()


def refills_after_the_wait(rig):
    rig.hold_up_the_renderer()
    rig.move(rig.buffer, rig.frame)
    rig.binding.write_async(rig.buffer, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device)).wait()
    rig.move(rig.buffer, -1)
    return rig.committed()


def drops_the_buffer(rig):
    with wp.ScopedStream(rig.side_stream):
        xforms = wp.empty(1, dtype=wp.mat44d)
        rig.move(xforms, rig.frame)
        rig.binding.write(xforms, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))
        del xforms
    return rig.committed()


def keeps_the_buffer_until_the_stream_is_done(rig):
    with wp.ScopedStream(rig.side_stream):
        xforms = wp.empty(1, dtype=wp.mat44d)
        rig.move(xforms, rig.frame)
        rig.binding.write(xforms, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))
        wp.synchronize_stream(rig.device)
        del xforms
    return rig.committed()


def reads_before_the_render_is_done(rig):
    mapped = rig.render().map(device=rig.CUDA, sync_stream=0)
    rig.read(mapped)
    mapped.unmap(stream=stream_handle(rig.device))
    return rig.extracted()


def waits_for_the_render(rig):
    mapped = rig.render().map(device=rig.CUDA, sync_stream=0)
    mapped.wait()
    rig.read(mapped)
    mapped.unmap(stream=stream_handle(rig.device))
    return rig.extracted()


def releases_before_the_read_is_done(rig):
    with rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device)) as mapped:
        delay(rig.device)
        rig.read(mapped)
    del mapped
    return rig.extracted()


def releases_behind_the_read(rig):
    with rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device)) as mapped:
        delay(rig.device)
        rig.read(mapped)
        mapped.unmap(stream=stream_handle(rig.device))
    del mapped
    return rig.extracted()


def leaves_the_product_unpinned(rig):
    return waits_for_the_render(Rig(rig.doubles, rig.device, pinned=False))


def keeps_the_mapped_array(rig):
    if rig.frame == 1:
        return unmaps_with_a_fence(rig)
    rig.move(rig.view, rig.frame)
    return rig.committed()


def leaves_a_mapping_open(rig):
    rig.open = rig.map()
    rig.fill(rig.open)
    wp.synchronize_stream(rig.device)


def leaves_an_operation_open(rig):
    rig.open = rig.binding.write_async(rig.buffer, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))


def leaves_a_render_var_open(rig):
    rig.open = rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device))
