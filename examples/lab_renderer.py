"""A tiled-camera renderer with Isaac Lab's methods, on ovrtx's bindings and on ovstage. Torch tensors go in and out.

    renderer = StageRenderer(scene)  # or BindingsRenderer
    camera = renderer.create_render_data(CameraSpec("cuda:0", num_instances=16, width=64, height=64))
    renderer.set_outputs(camera, {"rgb": rgb, "depth": depth})
    while simulation.step():
        renderer.update_transforms()
        renderer.update_geometries()
        renderer.update_camera(camera, positions, orientations, intrinsics)
        renderer.render(camera)
        renderer.read_output(camera)
    renderer.close()

``LabRenderer`` has everything that happens in a frame. Its two subclasses differ only in how they load USD, bind an
attribute and step. The tests run it on the doubles for ovrtx; it has not been run against ovrtx. It needs
the render var keys of ovrtx 0.5 or later.
"""

# mypy: disable-error-code="untyped-decorator"

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    on_torch_stream,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.stage import StageWriter, stage_config

APERTURE = 20.955  # USD's default, in the unit of the focal length
FRAME_TIME = 1 / 60
SOURCES = {"rgb": "LdrColor", "rgba": "LdrColor", "depth": "DistanceToImagePlaneSD"}
OVRTX_TYPES: dict[Any, dict[str, Any]] = {
    wp.mat44d: {"dtype": "float64", "shape": (4, 4)},
    wp.vec3f: {"dtype": "float32", "shape": (3,)},
    wp.float32: {"dtype": "float32"},
    wp.bool: {"dtype": "bool"},
}


@dataclass(frozen=True)
class Scene:
    """What to draw. The simulation updates the two tensors in place."""

    usda: str
    bodies: Sequence[str]  # prim paths
    body_poses: torch.Tensor  # (bodies, 7) float32: world position, then quaternion as x, y, z, w
    cloths: Mapping[str, int]  # each mesh's path, and its number of points
    cloth_points: torch.Tensor  # (points, 3) float32: one mesh after another, each in its own frame


@dataclass(frozen=True)
class CameraSpec:
    """One camera in each environment. All of them are drawn as the tiles of one image."""

    device: str
    num_instances: int
    width: int
    height: int


@dataclass
class RenderData:
    spec: CameraSpec
    root: str
    xforms: Any
    focal_lengths: Any
    resources: ExitStack
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    result: Any = None  # of the last step; its images live as long as it does


@wp.func
def usd_matrix(pose: wp.transform) -> wp.mat44d:
    return wp.mat44d(wp.transpose(wp.transform_to_matrix(pose)))


@wp.kernel(enable_backward=False)
def place_bodies(poses: wp.array[wp.transform], xforms: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    xforms[i] = usd_matrix(poses[i])


@wp.kernel(enable_backward=False)
def place_cameras(positions: wp.array[wp.vec3], orientations: wp.array[wp.quat], xforms: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    xforms[i] = usd_matrix(wp.transform(positions[i], orientations[i]))


def camera_layer(spec: CameraSpec, device_ids: list[int]) -> str:
    """The cameras and their render product. A reference drops relationships that leave it, so all are in one layer."""
    count = spec.num_instances
    columns = math.ceil(math.sqrt(count))
    cameras = "".join(
        f"""
    def Camera "Camera{i}" {{
        float horizontalAperture = {APERTURE}
        float verticalAperture = {APERTURE * spec.height / spec.width}
    }}"""
        for i in range(count)
    )
    return f"""#usda 1.0
(
    defaultPrim = "Rig"
)
def Scope "Rig" {{{cameras}
    def RenderProduct "Product" {{
        rel camera = [{", ".join(f"</Rig/Camera{i}>" for i in range(count))}]
        rel orderedVars = [</Rig/LdrColor>, </Rig/DistanceToImagePlaneSD>]
        uniform int2 resolution = ({columns * spec.width:d}, {math.ceil(count / columns) * spec.height:d})
        uint[] deviceIds = {device_ids}
    }}
    def RenderVar "LdrColor" {{
        uniform string sourceName = "LdrColor"
    }}
    def RenderVar "DistanceToImagePlaneSD" {{
        uniform string sourceName = "DistanceToImagePlaneSD"
    }}
}}
"""


class LabRenderer(WarpDeviceMixin, ABC):
    """Works on torch's current stream, so inputs may still be queued there, and outputs can be used there at once."""

    def __init__(self, scene: Scene) -> None:
        import ovrtx

        device = self.pin_device(scene.body_poses.device)
        self.scene, self._camera_numbers = scene, itertools.count()
        with ExitStack() as resources:  # undoes the steps so far if one fails
            self.renderer = ovrtx.Renderer(ovrtx.RendererConfig(active_cuda_gpus=self.active_cuda_gpus))
            resources.callback(self.renderer.destroy)
            with on_torch_stream(device):
                self._open(scene.usda, resources)
                self._xforms = self._bind_world_xforms(scene.bodies, resources)
                if scene.cloths:
                    self._points = self._bind(list(scene.cloths), "points", wp.vec3f, resources, scene.cloths.values())
            self._resources = resources.pop_all()

    def create_render_data(self, spec: CameraSpec) -> RenderData:
        super().create_render_data(spec)  # refuses a camera on another device
        root = f"/Rig{next(self._camera_numbers)}"
        cameras = [f"{root}/Camera{i}" for i in range(spec.num_instances)]
        with on_torch_stream(self.warp_device), ExitStack() as resources:
            self._add_layer(camera_layer(spec, self.device_ids), root, resources)
            xforms = self._bind_world_xforms(cameras, resources)
            focal_lengths = self._bind(cameras, "focalLength", wp.float32, resources)
            data = RenderData(spec, root, xforms, focal_lengths, resources.pop_all())
        self._resources.callback(self.cleanup, data)
        return data

    def set_outputs(self, data: RenderData, outputs: Mapping[str, torch.Tensor]) -> None:
        """Each is (instances, height, width, channels): uint8 for "rgb" and "rgba", float32 for "depth"."""
        if unknown := outputs.keys() - SOURCES.keys():
            raise ValueError(f"Expected outputs among {list(SOURCES)}, found {sorted(unknown)}.")
        data.outputs = dict(outputs)

    def update_transforms(self) -> None:
        device, poses = self.warp_device, wp.from_torch(self.scene.body_poses, wp.transform)
        with on_torch_stream(device), map_attribute_for_warp_writes(self._xforms, device) as xforms:
            wp.launch(place_bodies, len(xforms), [poses, xforms], device=device)

    def update_geometries(self) -> None:
        if self.scene.cloths:
            with on_torch_stream(self.warp_device):
                write_attribute_from_warp(self._points, self.scene.cloth_points, self.warp_device)

    def update_camera(
        self, data: RenderData, positions: torch.Tensor, orientations: torch.Tensor, intrinsics: torch.Tensor
    ) -> None:
        """World positions; quaternions as x, y, z, w, for a camera that looks down -Z; and 3 by 3 pinhole matrices."""
        device, count = self.warp_device, data.spec.num_instances
        poses = [
            wp.from_torch(positions.expand(count, 3), wp.vec3),
            wp.from_torch(orientations.expand(count, 4), wp.quat),
        ]
        with on_torch_stream(device):
            with map_attribute_for_warp_writes(data.xforms, device) as xforms:
                wp.launch(place_cameras, count, [*poses, xforms], device=device)
            write_attribute_from_warp(data.focal_lengths, intrinsics[:, 0, 0] * (APERTURE / data.spec.width), device)

    def render(self, *cameras: RenderData) -> None:
        """Give it all of a frame's cameras: ovrtx forgets the history of a product that a step leaves out."""
        result = self._step({f"{data.root}/Product" for data in cameras})
        for data in cameras:
            data.result = result

    def read_output(self, data: RenderData) -> None:
        """Fill the tensors from ``set_outputs`` with the last render."""
        if data.result is None:
            raise RuntimeError("Expected a rendered frame for this camera, found none. Call render first.")
        device, render_vars = self.warp_device, data.result[f"{data.root}/Product"].frames[-1].render_vars
        with on_torch_stream(device):
            for name, out in data.outputs.items():
                with map_render_var_for_warp_reads(render_vars[f"{data.root}/{SOURCES[name]}"], device) as tiled:
                    split_tiles(tiled, out)

    def cleanup(self, data: RenderData) -> None:
        data.result, data.outputs = None, {}
        data.resources.close()

    def close(self) -> None:
        """Releases the cameras, then the rest, in the reverse order of making. It carries on past errors."""
        self._resources.close()

    def _bind_world_xforms(self, paths: Sequence[str], resources: ExitStack) -> Any:
        with ExitStack() as once:  # without this flag, omni:xform is relative to the prim's parent
            flags = self._bind(paths, "omni:resetXformStack", wp.bool, once)
            with map_attribute_for_warp_writes(flags, self.warp_device) as reset:
                reset.fill_(True)
        return self._bind(paths, "omni:xform", wp.mat44d, resources)

    @abstractmethod
    def _open(self, usda: str, resources: ExitStack) -> None: ...

    @abstractmethod
    def _add_layer(self, usda: str, path: str, resources: ExitStack) -> None: ...

    @abstractmethod
    def _bind(
        self, paths: Sequence[str], attribute: str, dtype: Any, resources: ExitStack, sizes: Iterable[int] | None = None
    ) -> Any: ...

    @abstractmethod
    def _step(self, products: set[str]) -> Any: ...


class BindingsRenderer(LabRenderer):
    """ovrtx owns the scene. These calls have been deprecated since ovrtx 0.4."""

    def _open(self, usda: str, resources: ExitStack) -> None:
        self.renderer.open_usd_from_string(usda)

    def _add_layer(self, usda: str, path: str, resources: ExitStack) -> None:
        resources.callback(self.renderer.remove_usd, self.renderer.add_usd_reference_from_string(usda, path))

    def _bind(
        self, paths: Sequence[str], attribute: str, dtype: Any, resources: ExitStack, sizes: Iterable[int] | None = None
    ) -> Any:
        import ovrtx

        bind = self.renderer.bind_attribute if sizes is None else self.renderer.bind_array_attribute
        raw = bind(list(paths), attribute, prim_mode=ovrtx.PrimMode.MUST_EXIST, **OVRTX_TYPES[dtype])
        resources.callback(raw.unbind)
        count = len(paths) if sizes is None else None
        return resources.enter_context(BufferedBinding(raw, self.warp_device, count=count, sizes=sizes, dtype=dtype))

    def _step(self, products: set[str]) -> Any:
        return self.renderer.step(products, FRAME_TIME)


class StageRenderer(LabRenderer):
    """ovstage owns the scene, and ovrtx draws the frames that are committed to it."""

    def _open(self, usda: str, resources: ExitStack) -> None:
        import ovstage

        self.stage = resources.enter_context(ovstage.Stage("scene", stage_config(self.warp_device)))
        self.renderer.attach_ovstage(self.stage)
        resources.callback(self.renderer.detach_ovstage)
        self.writer = resources.enter_context(StageWriter(self.stage, self.warp_device))
        ovstage.population.open_usd_from_string(self.stage, usda, ordinal=self.writer.ordinal)
        self.writer.commit()

    def _add_layer(self, usda: str, path: str, resources: ExitStack) -> None:
        import ovstage

        def apply() -> None:
            self.writer.commit()  # an edit must not share an ordinal with writes to the same prims
            ovstage.population.apply_usd_changes(self.stage, ordinal=self.writer.ordinal)
            self.writer.commit()

        reference = ovstage.population.add_usd_reference_from_string(self.stage, usda, path)
        resources.callback(apply)
        resources.callback(ovstage.population.remove_usd, self.stage, reference)
        apply()

    def _bind(
        self, paths: Sequence[str], attribute: str, dtype: Any, resources: ExitStack, sizes: Iterable[int] | None = None
    ) -> Any:
        return resources.enter_context(self.writer.bind(paths, attribute, dtype, sizes))

    def _step(self, products: set[str]) -> Any:
        return self.renderer.step(products, FRAME_TIME, ordinal=self.writer.commit())
