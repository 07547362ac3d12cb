"""A sample tiled renderer that passes Warp arrays to and from ovrtx with this library.

``StageRenderer`` is the one to copy. ``BindingsRenderer`` does the same through ovrtx's deprecated bindings.
"""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import warp as wp

from ovrtx_device import (
    BufferedBinding,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    poses_to_matrices,
    renderer_config,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.demo.scene import COLOR, DEPTH, PRODUCT, Scene
from ovrtx_device.demo.simulation import STEP, Simulation
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.typing import DeviceLike


@dataclass(frozen=True)
class RenderSpec:
    device: DeviceLike
    scene: Scene


@dataclass(frozen=True)
class RenderData:
    color: wp.array  # (cameras, height, width, 3), uint8
    depth: wp.array  # (cameras, height, width, 1), float32 metres


def start_ovrtx(device: wp.Device) -> Any:
    import ovrtx

    return ovrtx.Renderer(renderer_config(device))


class DemoRenderer(WarpDeviceMixin, abc.ABC):
    """Draws a ``Simulation``. ``make_renderer`` returns an ``ovrtx.Renderer``, or something that acts like one."""

    def __init__(self, make_renderer: Callable[[wp.Device], Any] = start_ovrtx) -> None:
        self._make_renderer = make_renderer
        self._resources = contextlib.ExitStack()  # closed in reverse order

    def create_render_data(self, spec: RenderSpec) -> RenderData:
        super().create_render_data(spec)  # from here on, use self.warp_device for everything
        scene, device = spec.scene, self.warp_device
        self.ovrtx = self._make_renderer(device)
        self._resources.callback(self.ovrtx.destroy)
        self._load(scene)
        images = (scene.environments, scene.height, scene.width)
        return RenderData(wp.zeros((*images, 3), wp.uint8, device), wp.zeros((*images, 1), wp.float32, device))

    @abc.abstractmethod
    def update(self, simulation: Simulation) -> None:
        """Write the simulation's state to the scene. The simulation may take its next step as soon as this returns."""

    def render(self, data: RenderData) -> bool:
        """Draw the last update into ``data``, which is then ready on the current stream.

        An ovrtx step may produce no frame. This then returns ``False``, and ``data`` keeps its previous images.
        """
        products = self._step()
        if PRODUCT not in products or not products[PRODUCT].frames:
            return False
        render_vars = products[PRODUCT].frames[-1].render_vars
        by_name = {key.rpartition("/")[2]: var for key, var in render_vars.items()}  # 0.4 has names, 0.5 has paths
        for name, images in ((COLOR, data.color), (DEPTH, data.depth)):
            with map_render_var_for_warp_reads(by_name[name], self.warp_device) as tiled:
                split_tiles(tiled, images)
        return True

    def close(self) -> None:
        if self._warp_device is not None:
            wp.synchronize_stream(self._warp_device)  # Warp's frees do not wait for a non-blocking stream
        self._resources.close()

    @abc.abstractmethod
    def _load(self, scene: Scene) -> None:
        """Load the scene, and bind the attributes that change in each frame."""

    @abc.abstractmethod
    def _step(self) -> Any:
        """Render the last update, and return ovrtx's products."""


class StageRenderer(DemoRenderer):
    """Keeps the scene in an ovstage stage that ovrtx is attached to."""

    def _load(self, scene: Scene) -> None:
        import ovstage

        self.stage = self._resources.enter_context(ovstage.Stage("demo", stage_config(self.warp_device)))
        self.ovrtx.attach_ovstage(self.stage)
        self._resources.callback(self.ovrtx.detach_ovstage)
        self._writer = writer = self._resources.enter_context(StageWriter(self.stage, self.warp_device))
        ovstage.population.open_usd_from_string(self.stage, scene.usda(self.warp_device), ordinal=writer.ordinal)
        self._ordinal = writer.commit()
        self._bodies = writer.bind_poses(scene.body_paths, scales=scene.body_sizes)
        self._cameras = writer.bind_poses(scene.camera_paths)
        self._points = writer.bind(scene.fountain_paths, "points", wp.vec3f, sizes=scene.fountain_sizes)

    def update(self, simulation: Simulation) -> None:
        write_attribute_from_warp(self._points, simulation.points, self.warp_device)
        self._bodies.write(simulation.body_poses)
        self._cameras.write(simulation.camera_poses)
        self._ordinal = self._writer.commit(wait=False)  # ovstage works while the simulation steps

    def _step(self) -> Any:
        self._writer.flush()
        return self.ovrtx.step({PRODUCT}, STEP, ordinal=self._ordinal)


class BindingsRenderer(DemoRenderer):
    """Keeps the scene in the renderer. Every parent prim is at the origin, so world poses are local ones too."""

    def _load(self, scene: Scene) -> None:
        self.ovrtx.open_usd_from_string(scene.usda(self.warp_device))
        self._bodies, self._cameras = self._bind_xforms(scene.body_paths), self._bind_xforms(scene.camera_paths)
        self._scales = wp.array(scene.body_sizes, dtype=wp.float64, device=self.warp_device)
        points = self.ovrtx.bind_array_attribute(scene.fountain_paths, "points", dtype="float32", shape=(3,))
        self._points = self._buffered(points, sizes=scene.fountain_sizes)
        self._needs_first_step = tuple(self.ovrtx.version[:2]) == (0, 6)

    def update(self, simulation: Simulation) -> None:
        write_attribute_from_warp(self._points, simulation.points, self.warp_device)
        with map_attribute_for_warp_writes(self._bodies, self.warp_device, wp.mat44d) as xforms:
            poses_to_matrices(simulation.body_poses, xforms, scales=self._scales)
        with map_attribute_for_warp_writes(self._cameras, self.warp_device, wp.mat44d) as xforms:
            poses_to_matrices(simulation.camera_poses, xforms)

    def _step(self) -> Any:
        if self._needs_first_step:  # ovrtx 0.6 draws the authored poses in its first step, whatever was written
            self.ovrtx.step({PRODUCT}, 0.0)
            self._needs_first_step = False
        return self.ovrtx.step({PRODUCT}, STEP)

    def _bind_xforms(self, paths: list[str]) -> BufferedBinding:
        binding = self.ovrtx.bind_attribute(paths, "omni:xform", dtype="float64", shape=(4, 4))
        return self._buffered(binding, count=len(paths))

    def _buffered(self, binding: Any, **layout: Any) -> BufferedBinding:
        self._resources.callback(binding.unbind)
        return self._resources.enter_context(BufferedBinding(binding, self.warp_device, **layout))
