"""A tiled renderer on the hand-offs. Only ``_bind_to_renderer`` and ``_bind_to_stage`` know the scene store."""

# mypy: disable-error-code="untyped-decorator"

import contextlib
from dataclasses import dataclass
from typing import Any

import warp as wp

from ovrtx_device import (
    BufferedBinding,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.demo.scene import COLOR, DEPTH, PRODUCT, Scene
from ovrtx_device.demo.simulation import STEP, Simulation
from ovrtx_device.stage import StageWriter, stage_config

wp.set_module_options({"enable_backward": False})


@wp.kernel
def pose_to_matrix(poses: wp.array[wp.transform], scales: wp.array[float], xforms: wp.array[wp.mat44d]) -> None:
    """USD multiplies row vectors, so its matrix is the transpose of Warp's."""
    i = wp.tid()
    position, rotation = wp.transform_get_translation(poses[i]), wp.transform_get_rotation(poses[i])
    xforms[i] = wp.mat44d(wp.transpose(wp.transform_compose(position, rotation, wp.vec3(scales[i]))))


@dataclass(frozen=True)
class RenderSpec:
    device: object
    scene: Scene


@dataclass(frozen=True)
class RenderData:
    color: wp.array  # (cameras, height, width, 3), uint8
    depth: wp.array  # (cameras, height, width, 1), float32 metres


class DemoRenderer(WarpDeviceMixin):
    """Draws a ``Simulation``.

    Args:
        make_renderer: Takes ``active_cuda_gpus`` and returns an ``ovrtx.Renderer``, or something that acts like one.
        use_ovstage: Keep the scene in an ovstage stage, rather than in the renderer behind its deprecated bindings.
    """

    def __init__(self, make_renderer: Any, *, use_ovstage: bool) -> None:
        self._make_renderer, self._use_ovstage = make_renderer, use_ovstage
        self._resources = contextlib.ExitStack()
        self._writer: StageWriter | None = None
        self.stage: Any = None
        self.ordinal: int | None = None

    def create_render_data(self, spec: RenderSpec) -> RenderData:
        super().create_render_data(spec)  # from here on, self.warp_device is the only device there is
        scene, device = spec.scene, self.warp_device
        self.ovrtx = self._make_renderer(self.active_cuda_gpus)
        self._resources.callback(self.ovrtx.destroy)
        bind = self._bind_to_stage if self._use_ovstage else self._bind_to_renderer
        self._bodies, self._cameras, self._points = bind(scene, scene.usda(self.device_ids))
        self._unit_scales = wp.ones(scene.environments, dtype=float, device=device)
        images = (scene.environments, scene.height, scene.width)
        return RenderData(wp.zeros((*images, 3), wp.uint8, device), wp.zeros((*images, 1), wp.float32, device))

    def update(self, simulation: Simulation) -> None:
        """Hand the state over. The simulation may take its next step as soon as this returns."""
        device = self.warp_device
        write_attribute_from_warp(self._points, simulation.points, device)
        with map_attribute_for_warp_writes(self._bodies, device, wp.mat44d) as xforms:
            wp.launch(
                pose_to_matrix, len(xforms), [simulation.body_poses, simulation.body_sizes, xforms], device=device
            )
        with map_attribute_for_warp_writes(self._cameras, device, wp.mat44d) as xforms:
            wp.launch(pose_to_matrix, len(xforms), [simulation.camera_poses, self._unit_scales, xforms], device=device)
        if self._writer is not None:
            self.ordinal = self._writer.commit(wait=False)

    def render(self, data: RenderData) -> None:
        """Draw the last update into ``data``, which is then ready on the current stream."""
        if self._writer is not None:
            self._writer.flush()
        products = self.ovrtx.step({PRODUCT}, STEP, ordinal=self.ordinal)
        render_vars = products[PRODUCT].frames[-1].render_vars
        by_name = {key.rpartition("/")[2]: var for key, var in render_vars.items()}  # 0.4 has names, 0.5 has paths
        for name, images in ((COLOR, data.color), (DEPTH, data.depth)):
            with map_render_var_for_warp_reads(by_name[name], self.warp_device) as tiled:
                split_tiles(tiled, images)

    def close(self) -> None:
        if self._warp_device is not None:
            wp.synchronize_stream(self._warp_device)  # Warp's frees do not wait for a non-blocking stream
        self._resources.close()

    def _bind_to_renderer(self, scene: Scene, usda: str) -> tuple[Any, Any, Any]:
        self.ovrtx.open_usd_from_string(usda)

        def buffered(binding: Any, **layout: Any) -> BufferedBinding:
            self._resources.callback(binding.unbind)
            return self._resources.enter_context(BufferedBinding(binding, self.warp_device, **layout))

        def xforms(paths: list[str]) -> BufferedBinding:
            binding = self.ovrtx.bind_attribute(paths, "omni:xform", dtype="float64", shape=(4, 4))
            return buffered(binding, count=len(paths))

        points = self.ovrtx.bind_array_attribute(scene.fountain_paths, "points", dtype="float32", shape=(3,))
        return xforms(scene.body_paths), xforms(scene.camera_paths), buffered(points, sizes=scene.fountain_sizes)

    def _bind_to_stage(self, scene: Scene, usda: str) -> tuple[Any, Any, Any]:
        import ovstage

        self.stage = self._resources.enter_context(ovstage.Stage("demo", stage_config(self.warp_device)))
        self.ovrtx.attach_ovstage(self.stage)
        self._resources.callback(self.ovrtx.detach_ovstage)
        self._writer = writer = self._resources.enter_context(StageWriter(self.stage, self.warp_device))
        ovstage.population.open_usd_from_string(self.stage, usda, ordinal=writer.ordinal)
        writer.commit()
        return (
            writer.bind(scene.body_paths, "omni:xform", wp.mat44d),
            writer.bind(scene.camera_paths, "omni:xform", wp.mat44d),
            writer.bind(scene.fountain_paths, "points", wp.vec3f, sizes=scene.fountain_sizes),
        )
