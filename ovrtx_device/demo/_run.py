"""The demo's frame loop, and its check of the scene store against the simulation."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.demo import builtin
from ovrtx_device.demo._ray_caster import RayCaster
from ovrtx_device.demo.renderer import DemoRenderer, RenderSpec
from ovrtx_device.demo.scene import Scene
from ovrtx_device.demo.simulation import Simulation


@dataclass(frozen=True)
class Result:
    color: NDArray[np.uint8]
    depth: NDArray[np.float32]
    seconds: list[float]
    differences: list[str]


def run(device: wp.Device, backend: str, frames: int, scene: Scene | None = None) -> Result:
    scene = scene or Scene()

    def make_renderer(gpus: str | None) -> Any:
        if backend == "ovrtx":
            import ovrtx

            return ovrtx.Renderer(ovrtx.RendererConfig(active_cuda_gpus=gpus))
        renderer = builtin.Renderer(builtin.RendererConfig(active_cuda_gpus=gpus), painter=RayCaster(scene))
        if backend == "ovstage":  # ovrtx would find its render products in the stage
            renderer.open_usd_from_string(scene.usda([device.ordinal] if device.is_cuda else []))
        return renderer

    simulation = Simulation(scene, device)
    seconds, differences = [], []
    with contextlib.closing(DemoRenderer(make_renderer, use_ovstage=backend != "builtin")) as renderer:
        data = renderer.create_render_data(RenderSpec(device, scene))
        for frame in range(frames):
            # Copies on the device: reading the state now would synchronise, and so hide a missing fence.
            state = [wp.clone(array) for array in (simulation.body_poses, simulation.camera_poses, simulation.points)]
            start = time.perf_counter()
            renderer.update(simulation)
            simulation.step()
            renderer.render(data)
            wp.synchronize_stream(device)
            seconds.append(time.perf_counter() - start)
            found = _differences(renderer, scene, simulation.body_sizes.numpy(), *(array.numpy() for array in state))
            differences += [f"in frame {frame}, {difference}" for difference in found]
        return Result(data.color.numpy(), data.depth.numpy(), seconds, differences)


def _differences(
    renderer: DemoRenderer, scene: Scene, sizes: Any, bodies: Any, cameras: Any, points: Any
) -> Iterator[str]:
    for paths, attribute, expected in (
        (scene.body_paths, "omni:xform", _matrices(bodies, sizes)),
        (scene.camera_paths, "omni:xform", _matrices(cameras, np.ones(len(cameras)))),
        (scene.fountain_paths, "points", np.split(points, np.cumsum(scene.fountain_sizes)[:-1])),
    ):
        for path, held, wanted in zip(paths, _stored(renderer, paths, attribute), expected, strict=True):
            if held.size != wanted.size or not np.allclose(held.ravel(), wanted.ravel(), rtol=0, atol=1e-5):
                yield f"the store's {attribute} of {path} is not the simulation's"


def _stored(renderer: DemoRenderer, paths: list[str], attribute: str) -> list[NDArray[Any]]:
    if renderer.ordinal is not None:
        return builtin.read_stage(renderer.stage, paths, attribute, renderer.ordinal)
    if attribute == "points":
        return [np.from_dlpack(tensor) for tensor in renderer.ovrtx.read_array_attribute(attribute, paths).values()]
    return list(np.from_dlpack(renderer.ovrtx.read_attribute(attribute, paths)))


def _matrices(poses: NDArray[np.float32], scales: NDArray[Any]) -> NDArray[np.float64]:
    """The USD matrices of the poses, worked out apart from the renderer's kernel: each row is where an axis goes."""
    axis, w = poses[:, None, 3:6].astype(np.float64), poses[:, None, 6:]
    turn = 2 * np.cross(axis, np.eye(3))
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3, :3] = (np.eye(3) + w * turn + np.cross(axis, turn)) * scales[:, None, None]
    matrices[:, 3, :3] = poses[:, :3]
    return matrices
