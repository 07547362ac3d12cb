"""Subclasses of Isaac Lab's renderer, each with one deliberate fault. Importing this module imports Isaac Lab."""

import contextlib
from unittest import mock

import warp as wp
from isaaclab.sim import SimulationContext
from isaaclab_ov.renderers.ovrtx_renderer import OVRTXRenderer

from ovrtx_device import stream_handle
from ovrtx_device.demo.builtin import Device


class Altered:
    """A proxy for ``target``. A call to a method named in ``changes`` becomes ``changes[name](method, ...)``."""

    def __init__(self, target, **changes):
        self._target, self._changes = target, changes

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return (lambda *a, **k: self._changes[name](found, *a, **k)) if name in self._changes else found


@contextlib.contextmanager
def altered(owner, name, **changes):
    with mock.patch.object(owner, name, Altered(getattr(owner, name), **changes)):
        yield


def fenced_with(handle):
    return lambda write, *data, **options: write(*data, **options | {"cuda_stream": handle})


class WritesPosesWithNoFence(OVRTXRenderer):
    def update_transforms(self):
        with altered(self, "_object_xform_binding", write=fenced_with(None), write_async=fenced_with(None)):
            super().update_transforms()


class PassesHandleZeroOn(OVRTXRenderer):
    def update_transforms(self):
        with altered(self, "_object_xform_binding", write=fenced_with(self._warp_device.stream.cuda_stream)):
            super().update_transforms()


class WritesTheStageWithNoFence(OVRTXRenderer):
    def update_camera(self, *arguments):
        with altered(self.backend, "stage", write_attribute=fenced_with(None)):
            super().update_camera(*arguments)


class DropsACopyOfThePoses(OVRTXRenderer):
    def update_transforms(self):
        with altered(self, "_object_xform_binding", write=lambda write, data, **k: write(wp.clone(data), **k)):
            super().update_transforms()


class RefillsThePosesBeforeTheWait(OVRTXRenderer):
    def update_transforms(self):
        if not hasattr(self, "only_buffer"):
            self.only_buffer = self._transform_writes.acquire(self._warp_device.stream)
        with altered(self, "_transform_writes", acquire=lambda acquire, stream: (acquire(stream), self.only_buffer)[1]):
            super().update_transforms()


class Reads(OVRTXRenderer):
    """Maps and reads its images correctly. Each subclass below overrides one step to introduce a fault."""

    @contextlib.contextmanager
    def _map_render_var_to_dlpack(self, render_var):
        mapped = render_var.map(device=Device.CUDA, sync_stream=0)
        self.wait_for(mapped)
        yield wp.from_dlpack(mapped)
        self.release(mapped)

    def wait_for(self, mapped):
        mapped.wait()

    def release(self, mapped):
        mapped.unmap(stream=stream_handle(self._warp_device))


class ReadsBeforeTheRenderIsDone(Reads):
    def wait_for(self, mapped):
        pass


class ReleasesAnImageWithNoFence(Reads):
    def release(self, mapped):
        mapped.unmap()


class ReleasesAnImageOnAStreamThatItKept(Reads):
    def create_render_data(self, spec):
        self.kept = getattr(self, "kept", None) or wp.Stream(spec.device)
        return super().create_render_data(spec)

    def release(self, mapped):
        mapped.unmap(stream=self.kept.cuda_stream)


class LeavesAnImageMapped(Reads):
    left = ()

    def release(self, mapped):
        type(self).left += (mapped,)


class RendersOnGpuZero(OVRTXRenderer):
    def __init__(self, cfg):
        with mock.patch.object(SimulationContext.instance(), "device", "cuda:0"):
            super().__init__(cfg)


class NeverWaitsForItsLastStep(OVRTXRenderer):
    def drain_pending_renders(self, cameras=None):
        return []


class ForgetsToSeal(OVRTXRenderer):
    def render_batch(self, render_data):
        with altered(self.backend, "stage", advance_write_floor=lambda seal, ordinal: seal(ordinal=ordinal - 1)):
            super().render_batch(render_data)


class StartsAStep(OVRTXRenderer):
    """Starts an extra asynchronous step, and waits for it before using the stage. Its two subclasses omit a wait."""

    started = None

    def render_batch(self, render_data):
        super().render_batch(render_data)
        products, ordinal = {data.render_product_path for data in render_data}, self._current_ordinal - 1
        self.started = self.backend.renderer.step_async(products, 0.1, ordinal=ordinal)

    def update_transforms(self):
        self.finish()
        super().update_transforms()

    def close(self):
        self.finish()
        super().close()

    def finish(self):
        if self.started:
            self.started.wait().fetch()


class WritesTheStageUnderAStep(StartsAStep):
    def update_transforms(self):
        OVRTXRenderer.update_transforms(self)


class TearsDownUnderAStep(StartsAStep):
    def close(self):
        try:
            self.backend.renderer.destroy()
        finally:
            super().close()


class LeaksABinding(OVRTXRenderer):
    def close(self):
        self._geometry_points_binding = None
        super().close()


class LeaksAQuery(OVRTXRenderer):
    def close(self):
        self._geometry_points_query = None
        super().close()
