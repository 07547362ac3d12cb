"""Isaac Lab 3.0's ovrtx renderer, with its hand-offs done by ovrtx_device.

To use it, give a camera ``renderer_cfg=OVRTXRendererCfg(class_type=LabRenderer)``. It covers Isaac Lab's three paths:
bindings, bindings with ``async_rendering``, and ovstage (``ISAAC_LAB_OVRTX_USE_OVSTAGE=1``). Each path creates its
bindings differently, but all three share the per-frame code.

Isaac Lab still loads and clones the scene. It also creates the ``ovrtx.Renderer``, in a shared back end that a
subclass cannot replace, so this example does not use ``renderer_config``. That back end already renders on the
simulation's GPU, and this class pins itself to the same GPU.
"""

# mypy: disable-error-code="misc, has-type"

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import warp as wp
from isaaclab.scene_data import SceneDataFormat
from isaaclab.sim import SimulationContext
from isaaclab.utils.warp.warp_math import convert_camera_frame_orientation_convention_wp
from isaaclab_ov.renderers import ovrtx_renderer as lab

from ovrtx_device import (
    BufferedBinding,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    poses_to_matrices,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.stage import StageWriter

GPU_CAMERA_READS = "omni:rtx:scene:hydra:readGPUCameraTransformsFromFabricInRenderDelegate"


@dataclasses.dataclass
class CameraBindings:
    xforms: Any
    intrinsics: list[Any]
    orientations: wp.array  # in OpenGL's convention, which is USD's


class LabRenderer(WarpDeviceMixin, lab.OVRTXRenderer):
    """A drop-in replacement for ``OVRTXRenderer``. It rejects a camera that is not on the simulation's GPU."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self.pin_device(SimulationContext.instance().device)
        self._is_pipelined = cfg.async_rendering and not self._use_ovstage
        self._writer: Any = StageWriter(self.backend.stage, self.warp_device) if self._use_ovstage else None
        self._cameras: dict[Any, CameraBindings] = {}
        self._bodies: Any = None
        self._points: Any = None
        self._point_counts: list[int] = []

    # Set-up

    def prepare_stage(self, stage: Any, num_envs: int) -> None:
        if stage is not None and lab.OVRTX_VERSION is not None and lab.OVRTX_VERSION.release >= (0, 7):
            read_camera_poses_on_the_host(stage)
        super().prepare_stage(stage, num_envs)

    def create_render_data(self, spec: Any) -> Any:
        # Pass a name with an index: the base class resolves it again, when a bare "cuda" could mean another GPU.
        data = super().create_render_data(dataclasses.replace(spec, device=str(self.pin_device(spec.device))))
        device, count = self.warp_device, spec.num_instances
        try:
            if self._use_ovstage:
                paths = lab._get_cloned_camera_paths(spec.camera_prim_paths[0], count)
                attributes = [("omni:xform", wp.mat44d), *((name, float) for name in lab._CAMERA_INTRINSIC_ATTRIBUTES)]
                made = (self._writer.bind(paths, name, dtype) for name, dtype in attributes)
            else:
                raw = [data.camera_xform_binding, *data.intrinsic_bindings]
                made = (BufferedBinding(binding, device, count=count) for binding in raw)
            # Callbacks run in reverse, so this one runs after closing the bindings has waited for the GPU.
            data.resources.callback(self._cameras.pop, data, None)
            xforms, *intrinsics = map(data.resources.enter_context, made)
            self._cameras[data] = CameraBindings(xforms, intrinsics, wp.empty(count, wp.quatf, device))
        except BaseException:
            self.cleanup(data)
            raise
        return data

    def _setup_xform_bindings_legacy(self) -> None:
        super()._setup_xform_bindings_legacy()
        if paths := self._sdp.backend.transform_paths:
            self._bodies = BufferedBinding(self._object_xform_binding, self.warp_device, count=len(paths))

    def _setup_geometry_bindings_legacy(self) -> None:
        super()._setup_geometry_bindings_legacy()
        self._geometry_writes.close()  # the base class's double buffer, which this class does not use
        self._point_counts = [len(points) for points in self._sdp.get_geometry_points().values()]
        if self._point_counts:
            raw, slots = self._geometry_points_binding, 2 if self._is_pipelined else 0
            self._points = BufferedBinding(raw, self.warp_device, sizes=self._point_counts, slots=slots)

    def _setup_xform_bindings_ovstage(self) -> None:
        if paths := self._sdp.backend.transform_paths:
            self._writer.set(paths, "omni:resetXformStack", True)
            self._bodies = self._writer.bind(paths, "omni:xform", wp.mat44d)
            self._object_scales = self._create_object_scale_array(paths)

    def _setup_geometry_bindings_ovstage(self) -> None:
        points = self._sdp.get_geometry_points()
        self._geometry_paths, self._point_counts = list(points), [len(each) for each in points.values()]
        if points:  # the points are in world space
            self._writer.set(self._geometry_paths, "omni:resetXformStack", True)
            self._writer.set(self._geometry_paths, "omni:xform", np.eye(4))
            self._points = self._writer.bind(self._geometry_paths, "points", wp.vec3f, self._point_counts, slots=0)

    def _update_scene_partitions_after_clone(self, camera_paths: Sequence[str]) -> None:
        if not self._use_ovstage:
            super()._update_scene_partitions_after_clone(camera_paths)
            return
        worlds = range(len(camera_paths))
        roots, names = map(self._clone_plan.env_template.format, worlds), [f"env_{world}" for world in worlds]
        self._writer.set(roots, "primvars:omni:scenePartition", each=names)
        self._writer.set(camera_paths, "omni:scenePartition", each=names)

    @property
    def _current_ordinal(self) -> int:
        """The base class loads and edits the scene at this ordinal."""
        return self._writer.ordinal  # type: ignore[no-any-return]

    @_current_ordinal.setter
    def _current_ordinal(self, ordinal: int) -> None:
        """Ignore the base class's own count of ordinals. The writer follows the stage's write floor by itself."""

    def _create_visual_material_writer(self, batches: Iterable[Any]) -> MaterialWriter:
        if not self._initialized_scene:
            raise RuntimeError("Materials can be bound only after the first camera has loaded the scene.")
        writer = MaterialWriter(self, batches)
        self._visual_material_writer_ref = weakref.ref(writer)
        return writer

    def bind_floats(self, paths: list[str], attribute: str, shape: tuple[int, ...], owner: contextlib.ExitStack) -> Any:
        """Bind a float or float-vector attribute on each prim. The binding is closed when ``owner`` closes."""
        if self._use_ovstage:
            dtype = wp.types.vector(shape[0], wp.float32) if shape else float
            return owner.enter_context(self._writer.bind(paths, attribute, dtype))
        raw = self.backend.renderer.bind_attribute(
            paths, attribute, dtype="float32", shape=shape or None, flags=lab.BindingFlag.OPTIMIZE
        )
        owner.callback(raw.unbind)
        return owner.enter_context(BufferedBinding(raw, self.warp_device, count=len(paths)))

    # Each frame

    def update_transforms(self) -> None:
        timestamp = self._sdp.backend.transforms_timestamp
        if self._bodies is None or timestamp == self._transforms_timestamp:
            return
        output = SceneDataFormat.TransposedMatrix44d()
        with map_attribute_for_warp_writes(self._bodies, self.warp_device, wp.mat44d) as output.matrices:
            if not self._sdp.get_transforms(output, allow_passthrough=False, scales=self._object_scales):
                self._bodies.discard()
                return
        self._transforms_timestamp = timestamp

    def update_geometries(self) -> None:
        if self._points is None:
            return
        # The simulation updates geometry_timestamp only in get_geometry_points(), so call that first.
        # The simulation moves the points while this frame renders, so copy them into our own buffer.
        if self._is_pipelined:
            with map_attribute_for_warp_writes(self._points, self.warp_device, wp.vec3f) as buffer:
                self._sdp.get_geometry_points(output=buffer, offsets=self._geometry_offsets)
                if self._sdp.backend.geometry_timestamp == self._geometry_timestamp:
                    self._points.discard()
        else:
            by_path = self._sdp.get_geometry_points()
            if self._sdp.backend.geometry_timestamp != self._geometry_timestamp:
                points = [by_path[path] for path in self._geometry_paths]
                if (counts := [len(each) for each in points]) != self._point_counts:
                    self._points.resize(counts)
                    self._point_counts = counts
                write_attribute_from_warp(self._points, points, self.warp_device)
        self._geometry_timestamp = self._sdp.backend.geometry_timestamp

    def update_camera(self, render_data: Any, positions: Any, orientations: Any, intrinsics: Any) -> None:
        if (camera := self._cameras.get(render_data)) is None:
            return
        with map_attribute_for_warp_writes(camera.xforms, self.warp_device, wp.mat44d) as xforms:
            convert_camera_frame_orientation_convention_wp(
                orientations.warp, camera.orientations, "world", "opengl", device=self._device
            )
            poses_to_matrices((positions.warp, camera.orientations), xforms)

    def update_camera_intrinsics(self, render_data: Any, intrinsics: wp.array, parameters: wp.array) -> None:
        if errors := self.drain_pending_renders([render_data]):
            raise ExceptionGroup("A render failed before the camera's intrinsics could be changed", errors)
        for row, binding in enumerate(self._cameras[render_data].intrinsics):
            write_attribute_from_warp(binding, parameters[row], self.warp_device, wait=False)

    def _render_ovstage(self, render_data: Sequence[Any]) -> None:
        if not self._initialized_scene:
            raise RuntimeError("There is no scene to render. Call create_render_data first.")
        if materials := self._visual_material_writer_ref and self._visual_material_writer_ref():
            materials.publish()
        ordinal = self._writer.commit()
        products = self.backend.renderer.step(set(self._render_product_paths), lab._RENDER_DELTA_TIME, ordinal=ordinal)
        # If any render product has no frame, this raises before it changes any image.
        self._process_render_products(render_data, products)

    def _map_render_var_to_dlpack(self, render_var: Any) -> contextlib.AbstractContextManager[wp.array]:
        host_wait = not lab._gpu_side_render_var_sync_enabled()
        return map_render_var_for_warp_reads(render_var, self.warp_device, host_wait=host_wait)

    def _launch_extract_all_tiles(self, render_data: Any, tiled_buffer: wp.array, output_buffer: wp.array) -> None:
        split_tiles(tiled_buffer, output_buffer)

    # Closing. The base class calls these last, when every camera has been cleaned up.

    def _close_legacy(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(super()._close_legacy)
            for binding in filter(None, (self._bodies, self._points)):
                closing.enter_context(binding)
            self._bodies = self._points = None

    def _close_ovstage(self) -> None:
        self._bodies = self._points = None
        with self._writer:
            super()._close_ovstage()


class MaterialWriter:
    """Publishes the shader inputs that Isaac Lab keeps in torch tensors, after Isaac Lab marks them as changed."""

    def __init__(self, renderer: LabRenderer, batches: Iterable[Any]) -> None:
        self._renderer, self._device = renderer, renderer.warp_device
        self._inputs: dict[str, list[tuple[Any, Any]]] = {}  # channel -> pairs of a binding and its tensor rows
        self._changed: set[str] = set()
        self._filled = wp.Event(self._device)
        with contextlib.ExitStack() as bindings:
            for batch in batches:
                self._inputs[batch.channel], start = [], 0
                for name, run in itertools.groupby(batch.input_names):
                    rows = slice(start, start := start + len(list(run)))
                    paths, values = list(batch.shader_paths[rows]), wp.from_torch(batch.values.detach())[rows]
                    binding = renderer.bind_floats(paths, f"inputs:{name}", tuple(values.shape[1:]), bindings)
                    self._inputs[batch.channel].append((binding, values))
            self._bindings = bindings.pop_all()

    def __call__(self, material_offsets: dict[str, Any] | None = None, env_ids: Any = None) -> None:
        """Mark channels as changed. Isaac Lab calls this after filling them, while the fill's stream is current."""
        self._changed.update(self._inputs if material_offsets is None else material_offsets)
        self._device.stream.record_event(self._filled)

    def publish(self) -> None:
        if self._changed:
            self._device.stream.wait_event(self._filled)
        for channel in self._changed & self._inputs.keys():
            for binding, values in self._inputs[channel]:
                write_attribute_from_warp(binding, values, self._device, wait=False)
        self._changed.clear()

    def drain(self) -> None:
        """There is nothing to wait for, because ``publish`` copied the values."""

    def close(self) -> None:
        self._inputs.clear()
        with self._bindings:
            for error in self._renderer.drain_pending_renders():
                lab.logger.warning("A render failed while the materials were being released: %s", error)


def read_camera_poses_on_the_host(stage: Any) -> None:
    """ovrtx 0.7 mixes up tiled views, and misses moves, when it reads the cameras' poses from the GPU."""
    from pxr import Sdf, UsdRender

    path = stage.GetMetadata("renderSettingsPrimPath") or "/Render/Settings"
    stage.SetMetadata("renderSettingsPrimPath", path)
    settings = UsdRender.Settings.Define(stage, path).GetPrim()
    settings.CreateAttribute(GPU_CAMERA_READS, Sdf.ValueTypeNames.Bool).Set(False)
