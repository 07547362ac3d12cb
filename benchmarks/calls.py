"""Host overhead: the ``with`` line on a raw binding, and ten small kernels as a graph."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import map_attribute_for_warp_writes
from ovrtx_device.demo.builtin import Device
from ovrtx_device.demo.builtin._types import DLDataType
from ovrtx_device.graphs import CapturedFill, CapturedRead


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

    def fill(out: wp.array, source: wp.array) -> None:
        for read, written in itertools.pairwise([source, *[scratch] * 9, out]):
            wp.launch(stage_of_ten, len(out), [read, written], device=device)

    def read(source: wp.array, out: wp.array) -> None:
        fill(out, source)

    for kind, function, captured in (("fill", fill, CapturedFill), ("read", read, CapturedRead)):
        functions = {
            "launched singly": function,
            "stable buffers": captured(function, device, stable=True),
            "moving buffer, copy retargeted": captured(function, device),
            "moving buffer, copy beside the graph": captured(function, device, retarget=False),
        }
        arrays = {name: [wp.clone(start) for _ in range(4)] for name in functions}  # three take turns, and one stays
        ways = {name: _in_turn(functions[name], moving, fixed) for name, (*moving, fixed) in arrays.items()}
        us = race(device, effort, ways)
        for index in range(3) if kind == "fill" else [3]:
            require_same("graphs", start.numpy() + 10, **{name: arrays[name][index].numpy() for name in functions})
        for name, target in zip(list(functions)[1:], (5, 3, 3), strict=True):
            if device.is_cuda or "retargeted" not in name:
                target_or_none = target if kind == "fill" else None
                yield Row(
                    f"Ten-kernel {kind}, {name}", "launched singly", us["launched singly"], us[name], target_or_none
                )


def _in_turn(function: Any, moving: list[wp.array], fixed: wp.array) -> Callable[[], object]:
    turns = itertools.cycle(moving)
    return lambda: function(next(turns), fixed)
