"""Host overhead: the ``with`` line on a raw binding, and ten small kernels as a graph."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import map_attribute_for_warp_writes
from ovrtx_device.demo.builtin import Device
from ovrtx_device.demo.builtin._types import DLDataType
from ovrtx_device.graphs import CapturedFill


class FreeBinding:
    """A raw binding, and its mapping, whose own calls cost nothing: what is left is the caller's."""

    dtype, shape, is_array = DLDataType(2, 64, 16), (4, 4), False

    def __init__(self, device: wp.Device) -> None:
        self.buffer = wp.zeros((1024, 4, 4), wp.float64, device)
        self.tensor = self

    def map(self, device: int, device_id: int = 0) -> "FreeBinding":
        return self

    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        self.stream = stream

    def __dlpack__(self, stream: int | None = None) -> Any:
        return wp.to_dlpack(self.buffer)

    def __dlpack_device__(self) -> Any:
        return self.buffer.__dlpack_device__()


def with_line(device: wp.Device, effort: Effort) -> Iterator[Row]:
    binding, cuda = FreeBinding(device), device.is_cuda

    def inline() -> wp.array:
        mapping = binding.map(device=Device.CUDA if cuda else Device.CPU, device_id=max(device.ordinal, 0))
        try:
            return wp.from_dlpack(mapping.tensor, dtype=wp.mat44d)
        finally:
            mapping.unmap(stream=(device.stream.cuda_stream or 1) if cuda else None)

    def ours() -> wp.array:
        with map_attribute_for_warp_writes(binding, device, wp.mat44d) as out:
            return out

    us = race(device, effort, {"inline": inline, "ours": ours})
    seen = [
        np.array([(array := way()).ptr, *array.shape, *array.strides, binding.stream or 0]) for way in (inline, ours)
    ]
    require_same("with line", seen[0], ours=seen[1])
    yield Row("The `with` line on a raw binding", "the same calls inline", us["inline"], us["ours"], at_most_extra_us=5)


@wp.kernel(enable_backward=False)
def stage_of_ten(source: wp.array[float], out: wp.array[float]) -> None:
    out[wp.tid()] = source[wp.tid()] + 1.0


def graphs(device: wp.Device, effort: Effort) -> Iterator[Row]:
    start = wp.array(np.arange(1024), dtype=float, device=device)
    scratch = wp.zeros_like(start)

    def fill(out: wp.array) -> None:
        for source, target in itertools.pairwise([start, *[scratch] * 9, out]):
            wp.launch(stage_of_ten, len(out), [source, target], device=device)

    fills = {
        "singly": fill,
        "stable": CapturedFill(fill, device, stable=True),
        "copy": CapturedFill(fill, device, retarget=False),
        "retarget": CapturedFill(fill, device, retarget=True),
    }
    outs = {name: [wp.zeros_like(start) for _ in range(3)] for name in fills}
    ways = {name: lambda f=f, turns=itertools.cycle(outs[name]): f(next(turns)) for name, f in fills.items()}  # noqa: B008
    us = race(device, effort, ways)
    for turn in range(3):
        require_same("graphs", start.numpy() + 10, **{name: arrays[turn].numpy() for name, arrays in outs.items()})
    against = "launched singly"
    yield Row("Ten kernels, stable buffers", against, us["singly"], us["stable"], 5)
    yield Row("Ten kernels, moving buffer, copy beside the graph", against, us["singly"], us["copy"], 3)
    if fills["retarget"].counts.retargets:  # type: ignore[attr-defined]
        yield Row("Ten kernels, moving buffer, copy retargeted", against, us["singly"], us["retarget"], 3)
