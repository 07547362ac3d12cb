"""Host overhead: the ``with`` line, torch's stream, a long list of arrays, and ten small kernels as a graph."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import warp as wp

from benchmarks.harness import CAREFUL, TODAY, Effort, Row, against_glue, race, require_same
from ovrtx_device import map_attribute_for_warp_writes, split_tiles, write_attribute_from_warp
from ovrtx_device.graphs import CapturedFill, CapturedRead

NO_VALUES = "glue that keeps no values"


class FreeBinding:
    """A raw binding, and its mapping, whose own calls cost nothing: what is left is the caller's."""

    dtype, shape, is_array = SimpleNamespace(code=2, bits=64, lanes=16), (4, 4), False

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
    """Careful glue makes the same two copies, so that its block also starts with the last one's values."""
    binding, cuda, kept = FreeBinding(device), device.is_cuda, wp.zeros(1024, wp.mat44d, device)

    def inline(keeps_values: bool = True) -> wp.array:
        mapping = binding.map(device=2 if cuda else 1, device_id=max(device.ordinal, 0))
        try:
            out = wp.from_dlpack(mapping.tensor, dtype=wp.mat44d)
            if keeps_values:
                wp.copy(out, kept)
                wp.copy(kept, out)
            return out
        finally:
            mapping.unmap(stream=(device.stream.cuda_stream or 1) if cuda else None)

    def ours() -> wp.array:
        with map_attribute_for_warp_writes(binding, device, wp.mat44d) as out:
            return out

    us = race(device, effort, {"inline": inline, "bare": functools.partial(inline, False), "ours": ours})
    seen = [
        np.array([(array := way()).ptr, *array.shape, *array.strides, binding.stream or 0]) for way in (inline, ours)
    ]
    require_same("with line", seen[0], ours=seen[1])
    yield Row("The `with` line on a raw binding", CAREFUL, us["inline"], us["ours"], 0.95)
    yield Row("The `with` line on a raw binding", NO_VALUES, us["bare"], us["ours"])


def torch_on_a_side_stream(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """What it costs to join torch's stream, against the same call with torch on the default stream."""
    if not device.is_cuda:
        return
    import torch

    binding, side = FreeBinding(device), torch.cuda.Stream(device.ordinal)
    tiled, out = wp.zeros((16, 16), float, device), torch.zeros((4, 8, 8), device=str(device))

    def block() -> None:
        with map_attribute_for_warp_writes(binding, device, wp.mat44d):
            pass

    def hundred(call: Callable[[], None], stream: Any) -> None:
        with torch.cuda.stream(stream):
            for _ in range(100):
                call()

    streams = {"default": torch.cuda.default_stream(device.ordinal), "side": side}
    for work, call in {"The `with` line": block, "Splitting 4 tiles": lambda: split_tiles(tiled, out)}.items():
        us = race(device, effort, {name: functools.partial(hundred, call, stream) for name, stream in streams.items()})
        times = us["default"] / 100, us["side"] / 100
        yield Row(f"{work}, with torch on a side stream", "torch's default stream", *times, at_most_extra_us=10)


class ListBinding:
    """A raw array binding that does the least that ovrtx must, which is to export each array, or else nothing."""

    dtype, shape, is_array = SimpleNamespace(code=2, bits=32, lanes=3), (3,), True

    def __init__(self, exports: bool) -> None:
        self.exports = exports

    def write(self, data: list[wp.array], data_access: int, cuda_stream: int | None = None) -> None:
        self.written = data
        for array in data if self.exports else ():
            array.__dlpack__(stream=cuda_stream)


def raw_list(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """Ours keeps a copy of the values. That is one copy for slices of one array, or else a batch of copies."""
    count = effort.size(4096)
    points = wp.zeros(10 * count, wp.vec3f, device)
    slices = [points[10 * i : 10 * i + 10] for i in range(count)]
    stream = device.stream.cuda_stream if device.is_cuda else None

    def times(arrays: list[wp.array], exports: bool, effort: Effort) -> tuple[float, float]:
        binding = ListBinding(exports)
        ways = {
            "direct": functools.partial(binding.write, arrays, 0, stream),
            "ours": functools.partial(write_attribute_from_warp, binding, arrays, device),
        }
        us = race(device, effort, ways)
        ways["ours"]()
        require_same("list", np.array([a.ptr for a in arrays]), ours=np.array([a.ptr for a in binding.written]))
        return us["direct"], us["ours"]

    work, longer = f"Raw write of {count:,} slices", effort.with_more_rounds()
    yield Row(f"{work}, our checks and copy alone", "no checks", *times(slices, False, longer), at_most_extra_us=1000)
    yield Row(f"{work}, each exported", CAREFUL, *times(slices, True, longer), 0.95)
    separate = times([wp.clone(part) for part in slices], True, effort)
    yield Row(f"Raw write of {count:,} separate arrays, each exported", NO_VALUES, *separate)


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
            TODAY: function,
            "careful, stable": captured_by_hand(function, device, None),
            "careful, moving": captured_by_hand(function, device, kind),
            "stable": captured(function, device, stable=True),
            "moving": captured(function, device),
        }
        arrays = {name: [wp.clone(start) for _ in range(4)] for name in functions}  # three rotate, and one is fixed
        ways = {name: _in_turn(functions[name], moving, fixed) for name, (*moving, fixed) in arrays.items()}
        us = race(device, effort, ways)
        for index in range(3) if kind == "fill" else [3]:
            require_same("graphs", start.numpy() + 10, **{name: arrays[name][index].numpy() for name in functions})
        for name in ("stable", "moving"):
            times = {TODAY: us[TODAY], CAREFUL: us[f"careful, {name}"], "ours": us[name]}
            yield from against_glue(f"Ten-kernel {kind}, {name} buffers", times)


def captured_by_hand(function: Any, device: wp.Device, moving: str | None) -> Callable[[wp.array, wp.array], None]:
    """A graph for each buffer; or, for the ``"fill"`` or ``"read"`` of one that moves, one graph and its copies."""
    graphs: dict[int, wp.Graph] = {}
    staging = wp.zeros(1024, float, device)

    def replay(array: wp.array, fixed: wp.array) -> None:
        target = staging if moving else array
        if target.ptr not in graphs:
            with wp.ScopedCapture(device) as capture:
                function(target, fixed)
            graphs[target.ptr] = capture.graph
        if moving:
            wp.copy(staging, array)
        wp.capture_launch(graphs[target.ptr])
        if moving == "fill":
            wp.copy(array, staging)

    return replay


def _in_turn(function: Any, moving: list[wp.array], fixed: wp.array) -> Callable[[], object]:
    turns = itertools.cycle(moving)
    return lambda: function(next(turns), fixed)
