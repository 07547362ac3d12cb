"""The demo's frame loop, which checks the scene store and the picture against the simulation."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device import resolve_device
from ovrtx_device.demo import builtin
from ovrtx_device.demo._check_picture import View, picture_fault
from ovrtx_device.demo._ray_caster import RayCaster
from ovrtx_device.demo.renderer import BindingsRenderer, DemoRenderer, RenderSpec, StageRenderer
from ovrtx_device.demo.scene import BODIES, Scene
from ovrtx_device.demo.simulation import Simulation
from ovrtx_device.stage import read_attribute


@dataclass(frozen=True)
class Result:
    color: NDArray[np.uint8]
    depth: NDArray[np.float32]
    seconds: list[float]
    differences: list[str]  # between the scene store and the simulation
    picture_faults: list[str]
    frames_drawn: int


def run(
    device: wp.Device,
    backend: str,
    frames: int,
    scene: Scene | None = None,
    on_frame: Callable[[int], None] = lambda frame: None,
) -> Result:
    """Run the demo. ``on_frame`` is called before each frame, with its number from 1."""
    scene = scene or Scene()
    simulation = Simulation(scene, device)
    seconds, differences, faults, drawn = [], [], [], 0
    with contextlib.closing(_renderer_for(backend, scene)) as renderer:
        data = renderer.create_render_data(RenderSpec(device, scene))
        for frame in range(1, frames + 1):
            on_frame(frame)
            # Copy the state on the device. Reading it on the host now would synchronise, and hide a missing fence.
            state = [wp.clone(array) for array in (simulation.body_poses, simulation.camera_poses, simulation.points)]
            start = time.perf_counter()
            renderer.update(simulation)
            simulation.step()
            has_frame = renderer.render(data)
            wp.synchronize_stream(device)
            seconds.append(time.perf_counter() - start)

            views = _views(scene, *(array.numpy() for array in state))
            differences += [f"in frame {frame}, {found}" for found in _store_differences(renderer, scene, views)]
            if has_frame:
                drawn, last_drawn = drawn + 1, (frame, views)
                faults += _picture_faults(frame, views, data.depth.numpy(), [None] * len(views))
        color, depth = data.color.numpy(), data.depth.numpy()
    if not drawn:
        faults = ["no step gave a frame"]
    # The colours are checked in the last frame only, since a path tracer's first frames may not have converged.
    return Result(color, depth, seconds, differences, faults or _picture_faults(*last_drawn, depth, color), drawn)


def _renderer_for(backend: str, scene: Scene) -> DemoRenderer:
    def start_ray_caster(device: wp.Device) -> builtin.Renderer:
        config = builtin.RendererConfig(active_cuda_gpus=str(device.ordinal) if device.is_cuda else None)
        return builtin.Renderer(config, painter=RayCaster(scene))

    if backend == "ovrtx":
        return StageRenderer()
    return StageRenderer(start_ray_caster) if backend == "ovstage" else BindingsRenderer(start_ray_caster)


def _views(scene: Scene, body_poses: Any, camera_poses: Any, points: Any) -> list[View]:
    bodies = _matrices(body_poses).reshape(scene.environments, len(BODIES), 4, 4)
    fountains = np.split(points, np.cumsum(scene.fountain_sizes)[:-1])
    return [View(*parts) for parts in zip(_matrices(camera_poses), bodies, fountains, strict=True)]


def _picture_faults(frame: int, views: list[View], depths: Any, colors: Any) -> list[str]:
    found = map(picture_fault, views, depths[..., 0], colors)
    return [f"in frame {frame}, tile {tile}, {fault}" for tile, fault in enumerate(found) if fault]


def _store_differences(renderer: DemoRenderer, scene: Scene, views: list[View]) -> Iterator[str]:
    bodies = np.concatenate([view.bodies for view in views])
    bodies[:, :3] *= np.reshape(scene.body_sizes, (-1, 1, 1))
    for paths, attribute, expected in (
        (scene.body_paths, "omni:xform", list(bodies)),
        (scene.camera_paths, "omni:xform", [view.camera for view in views]),
        (scene.fountain_paths, "points", [view.points for view in views]),
    ):
        for path, held, wanted in zip(paths, _stored(renderer, paths, attribute), expected, strict=True):
            if held.size != wanted.size or not np.allclose(held.ravel(), wanted.ravel(), rtol=0, atol=1e-5):
                yield f"the store's {attribute} of {path} is not the simulation's"


def _stored(renderer: DemoRenderer, paths: list[str], attribute: str) -> list[NDArray[Any]]:
    if isinstance(renderer, StageRenderer):
        held = read_attribute(renderer.stage, paths, attribute, resolve_device("cpu"))
        return [array.numpy() for array in held] if attribute == "points" else list(held.numpy())
    if attribute == "points":
        return [np.from_dlpack(tensor) for tensor in renderer.ovrtx.read_array_attribute(attribute, paths).values()]
    return list(np.from_dlpack(renderer.ovrtx.read_attribute(attribute, paths)))


def _matrices(poses: NDArray[np.float32]) -> NDArray[np.float64]:
    """The poses as USD matrices, computed independently of the library's kernel. Rows 0 to 2 are the rotated axes."""
    axis, w = poses[:, None, 3:6].astype(np.float64), poses[:, None, 6:]
    turn = 2 * np.cross(axis, np.eye(3))
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3, :3] = np.eye(3) + w * turn + np.cross(axis, turn)
    matrices[:, 3, :3] = poses[:, :3]
    return matrices
