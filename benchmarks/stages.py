"""Transforms and points into real ovstage: the glue that renderers write today, and ours."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import ovstage
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.demo.builtin import read_stage
from ovrtx_device.stage import StageWriter, stage_config

MATRIX_LANES, POINT_LANES = ovstage.DLDataType(2, 64, 16), ovstage.DLDataType(2, 32, 3)


@wp.kernel(enable_backward=False)
def fill_transforms(value: wp.float64, out: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    matrix = wp.identity(4, wp.float64)
    matrix[3, 0] = value
    matrix[3, 1] = wp.float64(i)
    out[i] = matrix


class World:
    """A stage of its own for one way of writing. Every stage has the same hierarchy model."""

    def __init__(self, device: wp.Device, prims: int, sizes: list[int]) -> None:
        self.device, self.sizes = device, sizes
        self.bodies = [f"/World/env_{i // 64}/body_{i % 64}" for i in range(prims)]
        self.meshes = [f"/World/cloth_{i}" for i in range(len(sizes))]
        self.resources = contextlib.ExitStack()
        self.stage = self.resources.enter_context(ovstage.Stage("bench", stage_config(device)))
        values = np.random.default_rng(0).random((sum(sizes), 3), np.float32)
        self.points = wp.array(values, dtype=wp.vec3f, device=device)
        self.ordinal = 0  # the last that was sealed

    def fill(self, out: wp.array) -> None:
        wp.launch(fill_transforms, len(out), [wp.float64(self.ordinal + 1), out], device=self.device)

    def check(self, name: str) -> None:
        if self.bodies:
            expected = np.tile(np.eye(4), (len(self.bodies), 1, 1))
            expected[:, 3, 0], expected[:, 3, 1] = self.ordinal, np.arange(len(self.bodies))
            held = read_stage(self.stage, self.bodies, "omni:xform", self.ordinal)
            require_same("transforms", expected, **{name: np.concatenate(held)})
        if self.meshes:
            held = read_stage(self.stage, self.meshes, "points", self.ordinal)
            require_same("points", self.points.numpy(), **{name: np.concatenate(held)})
            require_same("sizes", 3 * np.array(self.sizes), **{name: np.array([len(row) for row in held])})

    def close(self) -> None:
        self.resources.close()


class ByHand(World):
    """What Isaac Lab and Newton do: kept buffers and slices, descriptors made each frame, every operation waited."""

    def __init__(self, device: wp.Device, prims: int, sizes: list[int], mapped: bool = False) -> None:
        super().__init__(device, prims, sizes)
        self.mapped = mapped
        dictionary = self.resources.enter_context(ovstage.PathDictionary(self.stage))
        lists = [dictionary.create_path_list_from_strings(paths) for paths in (self.bodies, self.meshes)]
        lists = [self.resources.enter_context(paths) for paths in lists]
        self.queries = [self.resources.enter_context(self.stage.query_from_path_list(paths)) for paths in lists]
        self.buffer = wp.zeros(prims, wp.mat44d, device)
        ends = list(itertools.accumulate(sizes, initial=0))
        self.slices = [self.points[start:end] for start, end in itertools.pairwise(ends)]

    def frame(self) -> None:
        stream = (self.device.stream.cuda_stream or 1) if self.device.is_cuda else None
        ordinal, semantics = self.ordinal + 1, ovstage.AttributeSemantic
        if self.bodies and self.mapped:
            where = {"placement": ovstage.Placement(2, self.device.ordinal)} if self.device.is_cuda else {}
            mapping = self.stage.map_attribute(
                self.queries[0], "omni:xform", ordinal, dtype=MATRIX_LANES, semantic=semantics.MATRIX, **where
            )
            mapping.wait()
            (group,) = mapping.groups()
            self.fill(wp.from_dlpack(group.dlpack(0)).reshape((-1, 4, 4)).view(wp.mat44d))
            mapping.unmap(cuda_stream=stream).wait()
        elif self.bodies:
            self.fill(self.buffer)
            tensor = ovstage.make_dltensor(self.buffer, dtype=MATRIX_LANES)
            self.stage.write_attribute(
                self.queries[0],
                "omni:xform",
                ordinal,
                tensor,
                is_array=False,
                semantic=semantics.MATRIX,
                cuda_stream=stream,
            ).wait()
        if self.meshes:
            tensors = [ovstage.make_dltensor(points, dtype=POINT_LANES) for points in self.slices]
            self.stage.write_attribute(
                self.queries[1], "points", ordinal, tensors, is_array=True, semantic=semantics.POINT, cuda_stream=stream
            ).wait()
        self.stage.advance_write_floor(ordinal).wait()
        self.ordinal = ordinal


class Ours(World):
    def __init__(self, device: wp.Device, prims: int, sizes: list[int], wait: bool = True) -> None:
        super().__init__(device, prims, sizes)
        self.wait = wait
        self.writer = self.resources.enter_context(StageWriter(self.stage, device))
        self.xforms = self.writer.bind(self.bodies, "omni:xform", wp.mat44d) if prims else None
        self.cloth = self.writer.bind(self.meshes, "points", wp.vec3f, sizes) if sizes else None

    def frame(self) -> None:
        if self.xforms:
            with map_attribute_for_warp_writes(self.xforms, self.device) as out:
                self.fill(out)
        if self.cloth:
            write_attribute_from_warp(self.cloth, self.points, self.device)
        self.ordinal = self.writer.commit(wait=self.wait)


def race_worlds(
    device: wp.Device,
    effort: Effort,
    worlds: dict[str, ByHand | Ours],
    after: dict[str, Callable[[], object]] | None = None,
) -> dict[str, float]:
    """Time each world's frame, followed by its entry in ``after``; then check what each stage holds."""

    def frame_of(name: str) -> Callable[[], object]:
        frame, then = worlds[name].frame, (after or {}).get(name)
        return frame if then is None else lambda: (frame(), then())

    with contextlib.ExitStack() as stack:
        for world in worlds.values():
            stack.callback(world.close)
        writers = [world.writer for world in worlds.values() if isinstance(world, Ours) and not world.wait]
        times = race(device, effort, {name: frame_of(name) for name in worlds}, lambda: [w.flush() for w in writers])
        for name, world in worlds.items():
            world.check(name)
        return times


def uneven(meshes: int) -> list[int]:
    return [500 + 1000 * i // max(meshes - 1, 1) for i in range(meshes)]


def points(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for meshes in map(effort.size, (1024, 4096)):
        for sizes, kind in (([1000] * meshes, "1,000"), (uneven(meshes), "500 to 1,500")):
            us = race_worlds(device, effort, {"hand": ByHand(device, 0, sizes), "ours": Ours(device, 0, sizes)})
            target = 8 if kind == "1,000" else None
            yield Row(
                f"Points, {meshes:,} meshes of {kind}", "DLTensors made each frame", us["hand"], us["ours"], target
            )


def transforms(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for full in (1024, 65536):
        prims = effort.size(full)
        worlds: dict[str, ByHand | Ours] = {
            "map": ByHand(device, prims, [], mapped=True),
            "write": ByHand(device, prims, []),
            "ours": Ours(device, prims, []),
            "pipelined": Ours(device, prims, [], wait=False),
        }
        us, work = race_worlds(device, effort, worlds), f"Transforms, {prims:,} prims"
        yield Row(work, "ovstage's map and unmap", us["map"], us["ours"], 2.5)
        yield Row(work, "kept buffer, write, wait", us["write"], us["ours"], 1.0)
        yield Row(
            f"{work}, pipelined",
            "kept buffer, write, wait",
            us["write"],
            us["pipelined"],
            1.7 if full == 1024 else None,
        )
