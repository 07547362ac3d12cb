"""From a tiled image to one image for each camera, or to a policy's tensor, with a plain copy as the limit.

Today's glue is a thread a pixel with a loop over channels, and then a second pass that normalises. Careful glue is
one torch operator, or two, on views that it keeps.
"""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import on_torch_stream, split_tiles

SIDE = 128
SCALE, OFFSET = 1 / 256, -0.5  # exact in float16 too, so that every way must give the same bits
TODAY, CAREFUL, COPY = "today's glue", "careful glue", "a copy of as many bytes"


@wp.kernel(enable_backward=False)
def pixel_by_pixel(tiled: wp.array3d[Any], columns: int, out: wp.array4d[Any]) -> None:
    camera, y, x = wp.tid()
    row, column = camera // columns * out.shape[1] + y, camera % columns * out.shape[2] + x
    for channel in range(out.shape[3]):
        out[camera, y, x, channel] = tiled[row, column, channel]


@wp.kernel(enable_backward=False)
def normalise(images: wp.array4d[wp.uint8], out: wp.array4d[Any]) -> None:
    i, j, k, m = wp.tid()
    out[i, j, k, m] = out.dtype(float(images[i, j, k, m]) * SCALE + OFFSET)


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
    if importlib.util.find_spec("torch") is None:
        print("The tile benchmarks are left out: their baselines need torch.")
        return
    with on_torch_stream(device):
        for columns in (math.isqrt(effort.size(cameras)) for cameras in (1024, 4096)):
            yield from _copies(device, effort, columns)
            yield from _colour_for_a_policy(device, effort, columns)
            yield from _depth_for_a_policy(device, effort, columns)
        yield from _host_time(device, effort)


def _copies(device: wp.Device, effort: Effort, columns: int) -> Iterator[Row]:
    for kind, layout, targets in (
        ("RGBA8", (wp.uint8, 4, 4), {TODAY: 3.5, COPY: 1 / 1.2}),
        ("RGB out of RGBA8", (wp.uint8, 4, 3), {TODAY: 2.0}),
        ("float32 depth", (wp.float32, 1, 1), {COPY: 1 / 1.2}),
    ):
        case = Tiles(device, columns**2, *layout)
        source, viewed = _grid(wp.to_torch(case.tiled), columns), wp.to_torch(case.ours).clone()
        source, target = source[..., : layout[2]], viewed.unflatten(0, (columns, columns))
        ways = {TODAY: case.by_hand, CAREFUL: lambda a=target, b=source: a.copy_(b), "ours": case.split}
        results = {TODAY: wp.to_torch(case.theirs), CAREFUL: viewed, "ours": wp.to_torch(case.ours)}
        yield from _rows(device, effort, f"{columns**2:,} cameras, {kind}", case.tiled, ways, results, targets)


def _colour_for_a_policy(device: wp.Device, effort: Effort, columns: int) -> Iterator[Row]:
    import torch

    case = Tiles(device, columns**2, wp.uint8, 4, 4)
    for kind, dtype, channels_first, frames, targets in (
        ("float32 (N, 3, H, W)", torch.float32, True, 1, {"torch views alone": 3.0, COPY: 1 / 1.15}),
        ("float16 (N, 3, H, W)", torch.float16, True, 1, {}),
        ("float32 (N, H, W, 3)", torch.float32, False, 1, {}),
        ("a float32 frame stack", torch.float32, True, 2, {}),
    ):
        ways, results = _colour_ways(case, dtype, channels_first, frames)
        work = f"{columns**2:,} cameras, RGBA8 to {kind}"
        yield from _rows(device, effort, work, case.tiled, ways, results, targets)


def _colour_ways(case: Tiles, dtype: Any, channels_first: bool, frames: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each way fills the slices of its own frame stack in turn."""
    import torch

    tiled, columns = wp.to_torch(case.tiled), case.columns
    source, rgb = _grid(tiled, columns)[..., :3], wp.to_torch(case.theirs)[..., :3]
    if channels_first:
        source, rgb = source.permute(0, 1, 4, 2, 3), rgb.permute(0, 3, 1, 2)
    offset = torch.tensor(OFFSET, dtype=dtype, device=tiled.device)

    def today(out: Any, _: Any) -> None:
        case.by_hand()
        wp.launch(normalise, out.shape, [wp.from_torch(rgb), wp.from_torch(out)], device=case.device)

    fills = {
        TODAY: today,
        "torch views alone": lambda _, grid: torch.mul(source, SCALE, out=grid).add_(OFFSET),
        CAREFUL: lambda _, grid: torch.add(offset, source, alpha=SCALE, out=grid),
        "ours": lambda out, _: split_tiles(case.tiled, out, channels_first=channels_first, scale=SCALE, offset=OFFSET),
    }
    ways, results = {}, {}
    for name, fill in fills.items():
        stack = torch.zeros((len(rgb), frames, *rgb.shape[1:]), dtype=dtype, device=tiled.device)
        slices = itertools.cycle([(out, out.unflatten(0, (columns, columns))) for out in stack.unbind(1)])
        ways[name] = lambda fill=fill, slices=slices: fill(*next(slices))
        results[name] = stack[:, -1]
    return ways, results


def _depth_for_a_policy(device: wp.Device, effort: Effort, columns: int) -> Iterator[Row]:
    import torch

    case = Tiles(device, columns**2, wp.float32, 1, 1)
    tiled, images = wp.to_torch(case.tiled), wp.to_torch(case.theirs)
    tiled[tiled < 64] = math.inf
    results = {name: torch.zeros_like(images) for name in (TODAY, CAREFUL, "ours")}
    source, target = _grid(tiled, columns), results[CAREFUL].unflatten(0, (columns, columns))
    ways = {
        TODAY: lambda: (case.by_hand(), torch.nan_to_num(images, 0, 0, 0, out=results[TODAY])),
        CAREFUL: lambda: torch.nan_to_num(source, 0, 0, 0, out=target),
        "ours": lambda: split_tiles(case.tiled, results["ours"], background=0),
    }
    work = f"{columns**2:,} cameras, depth with a background"
    yield from _rows(device, effort, work, case.tiled, ways, results, {COPY: 1 / 1.15})


def _host_time(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """So few cameras that the host is the limit, with the tiled image at another address in each frame."""
    case = Tiles(device, 4, wp.uint8, 4, 4)
    images = itertools.cycle([wp.clone(case.tiled) for _ in range(512)])
    tensor = wp.to_torch(case.ours)
    grid = tensor.unflatten(0, (2, 2))
    for kind, out in (("a Warp array", case.ours), ("a torch tensor", tensor)):

        def today(out: Any = out) -> None:
            target = wp.from_torch(out) if out is tensor else out
            wp.launch(pixel_by_pixel, target.shape[:3], [next(images), 2, target], device=device)

        def careful() -> None:
            grid.copy_(_grid(wp.to_torch(next(images)), 2))

        ways = {TODAY: today, CAREFUL: careful, "ours": lambda out=out: split_tiles(next(images), out)}
        us = race(device, effort, ways)
        for against in (TODAY, CAREFUL):
            yield Row(f"Tiles, 4 cameras at a new address, into {kind}", against, us[against], us["ours"], 0.95)


def _grid(tiled: Any, columns: int) -> Any:
    """A torch view of shape ``(rows, columns, H, W, C)``."""
    return tiled.view(columns, SIDE, columns, SIDE, -1).transpose(1, 2)


def _rows(
    device: wp.Device,
    effort: Effort,
    work: str,
    tiled: wp.array,
    ways: dict[str, Callable[[], object]],
    results: dict[str, Any],
    targets: dict[str, float],
) -> Iterator[Row]:
    import torch

    moved = wp.to_torch(tiled).nbytes + results["ours"].nbytes
    one, other = (torch.zeros(moved // 2, dtype=torch.uint8, device=str(device)) for _ in range(2))
    us = race(device, effort, {**ways, COPY: lambda: one.copy_(other)})
    for name, result in results.items():
        require_same(work, np.array(True), **{name: np.array(torch.equal(result, results[TODAY]))})
    for against in (name for name in us if name != "ours"):
        yield Row(f"Tiles, {work}", against, us[against], us["ours"], {CAREFUL: 0.95, **targets}.get(against))
