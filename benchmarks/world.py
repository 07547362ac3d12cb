"""A simulation's state and the stage that it is published to, shared by every way of publishing it."""

import contextlib
from collections.abc import Callable

import numpy as np
import ovstage
import warp as wp

from benchmarks.harness import Effort, race, require_same
from ovrtx_device.stage import StageWriter, read_attribute, stage_config

INTRINSICS = (
    "focalLength",
    "horizontalAperture",
    "verticalAperture",
    "horizontalApertureOffset",
    "verticalApertureOffset",
)
Frames = dict[str, Callable[[], object]]


class World:
    """One stage serves all the ways, because two stages of the same size differ by 10% or more.

    Args:
        bodies: How many rigid bodies there are, ``per_environment`` under each parent.
        sizes: The number of points of each mesh.
        cameras: How many cameras there are, each with a pose and five intrinsics.
    """

    def __init__(
        self,
        device: wp.Device,
        bodies: int = 0,
        sizes: list[int] | None = None,
        cameras: int = 0,
        per_environment: int = 64,
    ) -> None:
        self.device, self.sizes = device, np.array(sizes or [], np.int64)
        self.bodies = [f"/World/env_{i // per_environment}/body_{i % per_environment}" for i in range(bodies)]
        self.meshes = [f"/World/cloth_{i}" for i in range(len(self.sizes))]
        self.cameras = [f"/World/camera_{i}" for i in range(cameras)]
        self.resources = contextlib.ExitStack()
        self.stage = self.resources.enter_context(ovstage.Stage("bench", stage_config(device)))
        ovstage.population.open_usd_from_string(self.stage, self._usda(per_environment), ordinal=1)
        self.stage.advance_write_floor(1).wait()
        self.ordinal = 1  # the last that was sealed
        self.drains: list[Callable[[], object]] = []

        self._rng = np.random.default_rng(0)
        self.body_poses, self.camera_poses = (wp.empty(n, wp.transform, device) for n in (bodies, cameras))
        self.points = wp.empty(int(self.sizes.sum()), wp.vec3f, device)
        self.intrinsics = wp.empty((len(INTRINSICS), cameras), float, device)
        self._move()

    def writer(self) -> StageWriter:
        return self.resources.enter_context(StageWriter(self.stage, self.device, self.ordinal + 1))

    def shuffle_sizes(self) -> None:
        """Give each mesh another's number of points."""
        self.sizes = np.roll(self.sizes, 1)

    def drain(self) -> None:
        for drain in self.drains:
            drain()

    def check(self, name: str, frame: Callable[[], object]) -> None:
        """Run one more frame with new values, and compare what the stage then holds."""
        self.drain()
        self._move()
        frame()
        self.drain()
        cpu = wp.get_device("cpu")
        for paths, poses in ((self.bodies, self.body_poses), (self.cameras, self.camera_poses)):
            if paths:
                expected = np.tile(np.diag([-1.0, -1, 1, 1]), (len(paths), 1, 1))
                expected[:, 3, :3] = poses.numpy()[:, :3]
                require_same("poses", expected, **{name: read_attribute(self.stage, paths, "omni:xform", cpu).numpy()})
        if self.cameras:
            held = [read_attribute(self.stage, self.cameras, attribute, cpu).numpy() for attribute in INTRINSICS]
            require_same("intrinsics", self.intrinsics.numpy(), **{name: np.array(held)})
        if self.meshes:
            rows = [row.numpy() for row in read_attribute(self.stage, self.meshes, "points", cpu)]
            require_same("points", self.points.numpy(), **{name: np.concatenate(rows)})
            require_same("sizes", self.sizes, **{name: np.array([len(row) for row in rows])})

    def race(self, effort: Effort, frames: Frames, beside: Frames | None = None) -> dict[str, float]:
        """Time the frames, and other work ``beside`` them. Then check the frames, and end the stage."""
        with self.resources:
            times = race(self.device, effort, frames | (beside or {}), self.drain)
            for name, frame in frames.items():
                self.check(name, frame)
            return times

    def _move(self) -> None:
        """New values. Each pose is a half turn about z, whose matrix is exact in any precision."""
        for poses in (self.body_poses, self.camera_poses):
            if len(poses):
                poses.assign(np.hstack([self._rng.random((len(poses), 3)), np.tile([0, 0, 1, 0], (len(poses), 1))]))
        if self.meshes:
            self.points.assign(self._rng.random((len(self.points), 3), np.float32))
        if self.cameras:
            self.intrinsics.assign(self._rng.random(self.intrinsics.shape, np.float32))
        wp.synchronize_device(self.device)

    def _usda(self, per_environment: int) -> str:
        prims = [f'def Mesh "cloth_{i}" {{}}' for i in range(len(self.meshes))]
        prims += [f'def Camera "camera_{i}" {{}}' for i in range(len(self.cameras))]
        for environment, first in enumerate(range(0, len(self.bodies), per_environment)):
            count = min(per_environment, len(self.bodies) - first)
            prims += [f'def Xform "env_{environment}" {{', *(f'def Cube "body_{i}" {{}}' for i in range(count)), "}"]
        return "\n".join(["#usda 1.0", 'def Xform "World" {', *prims, "}"])


def uneven(meshes: int) -> list[int]:
    return [500 + 1000 * i // max(meshes - 1, 1) for i in range(meshes)]
