"""Splitting a tiled image: a thread a pixel with a loop over channels, ours, and a plain copy as the limit."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import split_tiles

SIDE = 128


@wp.kernel(enable_backward=False)
def pixel_by_pixel(tiled: wp.array3d[Any], columns: int, out: wp.array4d[Any]) -> None:
    camera, y, x = wp.tid()
    row, column = camera // columns * out.shape[1] + y, camera % columns * out.shape[2] + x
    for channel in range(out.shape[3]):
        out[camera, y, x, channel] = tiled[row, column, channel]


class Tiles:
    def __init__(self, device: wp.Device, cameras: int, dtype: Any, channels: int, kept: int) -> None:
        self.device, self.columns = device, math.ceil(math.sqrt(cameras))
        shape = (math.ceil(cameras / self.columns) * SIDE, self.columns * SIDE, channels)
        values = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
        self.tiled = wp.array(values.astype(wp.dtype_to_numpy(dtype)), dtype=dtype, device=device)
        self.theirs, self.ours = (wp.zeros((cameras, SIDE, SIDE, kept), dtype, device) for _ in range(2))

    def by_hand(self) -> None:
        wp.launch(pixel_by_pixel, self.theirs.shape[:3], [self.tiled, self.columns, self.theirs], device=self.device)

    def split(self) -> None:
        split_tiles(self.tiled, self.ours)

    def check(self) -> None:
        require_same("tiles", self.theirs.numpy(), ours=self.ours.numpy())


def tiles(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for kind, layout, target, limit in (
        ("RGBA8", (wp.uint8, 4, 4), 3.5, 1 / 1.2),
        ("RGB out of RGBA8", (wp.uint8, 4, 3), 2.0, None),
        ("float32 depth", (wp.float32, 1, 1), None, 1 / 1.2),
    ):
        for cameras in map(effort.size, (1024, 4096)):
            case = Tiles(device, cameras, *layout)
            spare = wp.empty_like(case.tiled)
            ways = {"hand": case.by_hand, "ours": case.split, "copy": lambda a=spare, b=case.tiled: wp.copy(a, b)}
            us, work = race(device, effort, ways), f"Tiles, {cameras:,} cameras, {kind}"
            case.check()
            yield Row(work, "a thread a pixel", us["hand"], us["ours"], target)
            if limit:
                yield Row(work, "a plain copy", us["copy"], us["ours"], limit)
