"""Whole frames: against both kinds of glue, at ten times the size, and over many frames."""

import functools
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import warp as wp

from benchmarks.harness import CAREFUL, TODAY, Effort, Row, against_glue, race
from benchmarks.publishers import Ours
from benchmarks.stages import three_ways
from benchmarks.tiles import SIDE, Tiles, pixel_by_pixel
from benchmarks.world import World, uneven
from ovrtx_device import split_tiles


class Observations:
    """Tiled colour and depth, and three ways to make of them a policy's float ``(N, C, H, W)`` tensors.

    Colour goes to the range from -0.5 to 0.5, and an infinite depth becomes 0. Torch works on its default stream, which
    CUDA orders against Warp's.
    """

    def __init__(self, device: wp.Device, cameras: int) -> None:
        import torch

        self.torch, self.device = torch, device
        self.images = [Tiles(device, cameras, wp.uint8, 4, 4), Tiles(device, cameras, wp.float32, 1, 1)]
        self.tiled = [wp.to_torch(image.tiled) for image in self.images]
        self.tiled[1][::3] = np.inf
        self.split = [wp.to_torch(image.theirs) for image in self.images]
        self.kept = [torch.empty(cameras, channels, SIDE, SIDE, device=str(device)) for channels in (3, 1)]
        self.kept_in_warp = [wp.from_torch(tensor) for tensor in self.kept]
        columns = self.images[0].columns
        self.views = [
            tiled.view(-1, SIDE, columns, SIDE, tiled.shape[2])[..., :3].permute(0, 2, 4, 1, 3) for tiled in self.tiled
        ]
        self.grids = [kept.view(view.shape) for kept, view in zip(self.kept, self.views, strict=True)]

    def todays(self) -> list[object]:
        for image in self.images:
            wp.launch(
                pixel_by_pixel, image.theirs.shape[:3], [image.tiled, image.columns, image.theirs], device=self.device
            )
        color, depth = (tensor[..., :3].permute(0, 3, 1, 2) for tensor in self.split)
        return [color.contiguous().float() / 255 - 0.5, self.torch.nan_to_num(depth, posinf=0.0)]

    def careful(self) -> list[object]:
        self.torch.mul(self.views[0], 1 / 255, out=self.grids[0]).sub_(0.5)
        self.torch.nan_to_num(self.views[1], posinf=0.0, out=self.grids[1])
        return self.kept

    def ours(self) -> list[object]:
        split_tiles(self.images[0].tiled, self.kept_in_warp[0], channels_first=True, scale=1 / 255, offset=-0.5)
        split_tiles(self.images[1].tiled, self.kept_in_warp[1], channels_first=True, background=0.0)
        return self.kept

    def check(self) -> None:
        expected = self.todays()
        for way in (self.careful, self.ours):
            for tensor in self.kept:
                tensor.fill_(np.nan)
            self.torch.testing.assert_close(way(), expected)


def frames(device: wp.Device, effort: Effort) -> Iterator[Row]:
    cameras = effort.size(1024)
    observations = Observations(device, cameras)
    observe = {TODAY: observations.todays, CAREFUL: observations.careful, "ours": observations.ours}

    def frame(*steps: Callable[[], object]) -> None:
        for step in steps:
            step()
        wp.synchronize_device(device)

    for sizes, kind, target in (([], "no points", 2), ([1000] * cameras, f"{cameras:,} meshes", None)):
        world = World(device, 4 * cameras, sizes, cameras)
        ways = {name: functools.partial(frame, publish, observe[name]) for name, publish in three_ways(world).items()}
        yield from against_glue(
            f"Frame, {4 * cameras:,} poses, {cameras:,} cameras, {kind}", world.race(effort, ways), target
        )
    observations.check()


def growth(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """Ours at ten times the size, against ten times ours at the size: 1 is linear, and above 1 is better."""
    prims, meshes, cameras = effort.size(10_000), effort.size(400), effort.size(400)
    against = "ten times a tenth of them"
    for work, make in (
        (f"{10 * prims:,} poses", lambda scale: World(device, scale * prims)),
        (f"{10 * meshes:,} meshes", lambda scale: World(device, sizes=uneven(scale * meshes))),
    ):
        small, large = make(1), make(10)
        with small.resources:
            us = large.race(effort, {"large": Ours(large)}, beside={"small": Ours(small)})
        yield Row(f"Growth, {work}", against, 10 * us["small"], us["large"])
    few, many = (Tiles(device, scale * cameras, wp.uint8, 4, 4) for scale in (1, 10))
    us = race(device, effort, {"small": few.split, "large": many.split})
    yield Row(f"Growth, {10 * cameras:,} tiles", against, 10 * us["small"], us["large"])


def memory(device: wp.Device, effort: Effort) -> dict[str, float | None]:
    """How far host and GPU memory move over many pipelined frames of poses, resized meshes and tiles, once warm."""
    count = effort.size(10_000)
    world, images = World(device, 256, uneven(8)), Tiles(device, 4, wp.uint8, 4, 4)
    frame = Ours(world, pipelined=True)

    def used_after(frames: int) -> tuple[float | None, float | None]:
        for _ in range(frames):
            world.shuffle_sizes()
            frame()
            images.split()
        world.drain()
        wp.synchronize_device(device)
        gc.collect()
        status = Path("/proc/self/statm")
        host = int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20 if status.exists() else None
        return host, (device.total_memory - device.free_memory) / 2**20 if device.is_cuda else None

    with world.resources:
        before, after = used_after(count // 10 + 1), used_after(count)
        world.check("ours", frame)
    host, gpu = (None if a is None or b is None else b - a for a, b in zip(before, after, strict=True))
    return {"frames": count, "host_growth_mib": host, "gpu_growth_mib": gpu}
