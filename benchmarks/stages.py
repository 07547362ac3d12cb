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

_Frames = dict[str, Callable[[], object]]
MATRIX_LANES, POINT_LANES = ovstage.DLDataType(2, 64, 16), ovstage.DLDataType(2, 32, 3)


@wp.kernel(enable_backward=False)
def fill_transforms(value: wp.float64, out: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    matrix = wp.identity(4, wp.float64)
    matrix[3, 0] = value
    matrix[3, 1] = wp.float64(i)
    out[i] = matrix


class World:
    """One stage that every way of writing shares, because two stages of the same size differ by 10% or more."""

    def __init__(self, device: wp.Device, prims: int, sizes: list[int]) -> None:
        self.device, self.sizes = device, sizes
        self.bodies = [f"/World/env_{i // 64}/body_{i % 64}" for i in range(prims)]
        self.meshes = [f"/World/cloth_{i}" for i in range(len(sizes))]
        self.resources = contextlib.ExitStack()
        self.stage = self.resources.enter_context(ovstage.Stage("bench", stage_config(device)))
        values = np.random.default_rng(0).random((sum(sizes), 3), np.float32)
        self.points = wp.array(values, dtype=wp.vec3f, device=device)
        self.writers: list[StageWriter] = []
        self.ordinal = 0  # the last that was sealed

    def fill(self, out: wp.array) -> None:
        wp.launch(fill_transforms, len(out), [wp.float64(self.ordinal + 1), out], device=self.device)

    def drain(self) -> None:
        for writer in self.writers:
            writer.flush()

    def check(self, name: str, frame: Callable[[], object]) -> None:
        """Run one more frame with new values, and compare what the stage then holds."""
        if self.meshes:
            self.points.assign(self.points.numpy() + 1)
        frame()
        self.drain()
        if self.bodies:
            expected = np.tile(np.eye(4), (len(self.bodies), 1, 1))
            expected[:, 3, 0], expected[:, 3, 1] = self.ordinal, np.arange(len(self.bodies))
            held = read_stage(self.stage, self.bodies, "omni:xform", self.ordinal)
            require_same("transforms", expected, **{name: np.concatenate(held)})
        if self.meshes:
            held = read_stage(self.stage, self.meshes, "points", self.ordinal)
            require_same("points", self.points.numpy(), **{name: np.concatenate(held)})
            require_same("sizes", 3 * np.array(self.sizes), **{name: np.array([len(row) for row in held])})

    def race(self, effort: Effort, frames: _Frames, beside: _Frames | None = None) -> dict[str, float]:
        """Time the frames, and those of another stage ``beside`` them. Then check the former, and end the stage."""
        with self.resources:
            times = race(self.device, effort, frames | (beside or {}), self.drain)
            for name, frame in frames.items():
                self.check(name, frame)
            return times


def by_hand(world: World, mapped: bool = False) -> Callable[[], None]:
    """What Isaac Lab and Newton do: kept buffers and slices, descriptors made each frame, every operation waited."""
    stage, device, keep = world.stage, world.device, world.resources.enter_context
    dictionary = keep(ovstage.PathDictionary(stage))
    bodies, meshes = (
        keep(stage.query_from_path_list(keep(dictionary.create_path_list_from_strings(paths))))
        for paths in (world.bodies, world.meshes)
    )
    buffer = wp.zeros(len(world.bodies), wp.mat44d, device)
    slices = [world.points[a:b] for a, b in itertools.pairwise(itertools.accumulate(world.sizes, initial=0))]
    matrix, point = ovstage.AttributeSemantic.MATRIX, ovstage.AttributeSemantic.POINT

    def frame() -> None:
        stream = (device.stream.cuda_stream or 1) if device.is_cuda else None
        ordinal = world.ordinal + 1
        if world.bodies and mapped:
            where = {"placement": ovstage.Placement(2, device.ordinal)} if device.is_cuda else {}
            mapping = stage.map_attribute(bodies, "omni:xform", ordinal, dtype=MATRIX_LANES, semantic=matrix, **where)
            mapping.wait()
            (group,) = mapping.groups()
            world.fill(wp.from_dlpack(group.dlpack(0), dtype=wp.mat44d))
            mapping.unmap(cuda_stream=stream).wait()
        elif world.bodies:
            world.fill(buffer)
            tensor = ovstage.make_dltensor(buffer, dtype=MATRIX_LANES)
            stage.write_attribute(
                bodies, "omni:xform", ordinal, tensor, is_array=False, semantic=matrix, cuda_stream=stream
            ).wait()
        if world.meshes:
            tensors = [ovstage.make_dltensor(points, dtype=POINT_LANES) for points in slices]
            stage.write_attribute(
                meshes, "points", ordinal, tensors, is_array=True, semantic=point, cuda_stream=stream
            ).wait()
        stage.advance_write_floor(ordinal).wait()
        world.ordinal = ordinal

    return frame


def ours(world: World, wait: bool = True) -> Callable[[], None]:
    device = world.device
    writer = world.resources.enter_context(StageWriter(world.stage, device))
    world.writers += [] if wait else [writer]
    xforms = writer.bind(world.bodies, "omni:xform", wp.mat44d) if world.bodies else None
    cloth = writer.bind(world.meshes, "points", wp.vec3f, world.sizes) if world.meshes else None

    def frame() -> None:
        writer.ordinal = world.ordinal + 1
        if xforms:
            with map_attribute_for_warp_writes(xforms, device) as out:
                world.fill(out)
        if cloth:
            write_attribute_from_warp(cloth, world.points, device)
        world.ordinal = writer.commit(wait=wait)

    return frame


def uneven(meshes: int) -> list[int]:
    return [500 + 1000 * i // max(meshes - 1, 1) for i in range(meshes)]


def points(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for meshes in map(effort.size, (1024, 4096)):
        for sizes, kind, target in (([1000] * meshes, "1,000", 8), (uneven(meshes), "500 to 1,500", None)):
            world = World(device, 0, sizes)
            us = world.race(effort, {"hand": by_hand(world), "ours": ours(world)})
            yield Row(
                f"Points, {meshes:,} meshes of {kind}", "DLTensors made each frame", us["hand"], us["ours"], target
            )


def instancer(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """The same number of poses as the arrays of one PointInstancer, which avoids ovstage's cost for each prim."""
    count = effort.size(65536)
    world, one = World(device, count, []), World(device, 0, [count])
    with one.resources:
        writer = one.resources.enter_context(StageWriter(one.stage, device))
        positions = writer.bind(one.meshes, "positions", wp.vec3f, [count])
        orientations = writer.bind(one.meshes, "orientations", wp.quath, [count])
        rotations = wp.full(count, wp.quath(0, 0, 0, 1), device=device)

        def frame() -> None:
            for binding, values in ((positions, one.points), (orientations, rotations)):
                with map_attribute_for_warp_writes(binding, device) as out:
                    wp.copy(out, values)
            one.ordinal = writer.commit()

        us = world.race(effort, {"prims": ours(world)}, beside={"instancer": frame})
        require_same(
            "instancer", one.points.numpy(), ours=read_stage(one.stage, one.meshes, "positions", one.ordinal)[0]
        )
    yield Row(f"Poses, {count:,} in one PointInstancer", "ours, with a prim each", us["prims"], us["instancer"])


def transforms(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for prims, pipelined_target in ((effort.size(1024), 1.7), (effort.size(65536), None)):
        world, apart = World(device, prims, []), World(device, prims, [])  # a map slows the writes that follow it
        with apart.resources:
            mapped = by_hand(apart, mapped=True)
            frames = {"write": by_hand(world), "ours": ours(world), "pipelined": ours(world, wait=False)}
            frames["flushed"] = lambda frame=frames["pipelined"], drain=world.drain: (frame(), drain())
            us = world.race(effort, frames, beside={"map": mapped})
            apart.check("map", mapped)
        work, kept = f"Transforms, {prims:,} prims", "kept buffer, write, wait"
        yield Row(work, "ovstage's map and unmap", us["map"], us["ours"], 2.5)
        yield Row(f"{work}, pipelined and flushed at once", "ovstage's map and unmap", us["map"], us["flushed"])
        yield Row(work, kept, us["write"], us["ours"], 1.0)
        yield Row(f"{work}, pipelined", kept, us["write"], us["pipelined"], pipelined_target)
