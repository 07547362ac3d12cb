"""Whole frames: against all the baselines together, at ten times the size, and over many frames."""

import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import warp as wp

from benchmarks.harness import Effort, Row, race
from benchmarks.stages import World, by_hand, ours, uneven
from benchmarks.tiles import Tiles


def frames(device: wp.Device, effort: Effort) -> Iterator[Row]:
    cameras = effort.size(1024)
    images = [Tiles(device, cameras, wp.uint8, 4, 4), Tiles(device, cameras, wp.float32, 1, 1)]

    def frame(write: Callable[[], None], split: Callable[[Tiles], None]) -> Callable[[], object]:
        return lambda: (write(), [split(image) for image in images], wp.synchronize_stream(device))

    for sizes, kind in (([], "no points"), ([1000] * cameras, f"{cameras:,} meshes of 1,000")):
        world = World(device, 4 * cameras, sizes)
        us = world.race(effort, {"hand": frame(by_hand(world), Tiles.by_hand), "ours": frame(ours(world), Tiles.split)})
        for image in images:
            image.check()
        work = f"Frame: {4 * cameras:,} prims, {cameras:,} cameras of colour and depth, {kind}"
        yield Row(work, "all the baselines", us["hand"], us["ours"])


def growth(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """Ours at ten times the size, against ten times ours at the size: 1 is linear, and above 1 is better."""
    prims, meshes, cameras = effort.size(10_000), effort.size(400), effort.size(400)
    against = "ten times a tenth of them"
    for work, make in (
        (f"{10 * prims:,} transforms", lambda scale: World(device, scale * prims, [])),
        (f"{10 * meshes:,} meshes", lambda scale: World(device, 0, uneven(scale * meshes))),
    ):
        small, large = make(1), make(10)
        with small.resources, large.resources:
            us = race(device, effort, ways := {"small": ours(small), "large": ours(large)})
            large.check("large", ways["large"])
        yield Row(f"Growth: {work}", against, 10 * us["small"], us["large"])
    few, many = (Tiles(device, scale * cameras, wp.uint8, 4, 4) for scale in (1, 10))
    us = race(device, effort, {"small": few.split, "large": many.split})
    yield Row(f"Growth: {10 * cameras:,} tiles", against, 10 * us["small"], us["large"])


def memory(device: wp.Device, effort: Effort) -> dict[str, float | None]:
    """How far host and GPU memory move over many pipelined frames of transforms, points and tiles, after warming up."""
    count = effort.size(10_000)
    world, images = World(device, 256, uneven(8)), Tiles(device, 4, wp.uint8, 4, 4)
    frame = ours(world, wait=False)

    def used_after(frames: int) -> tuple[float | None, float | None]:
        for _ in range(frames):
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
