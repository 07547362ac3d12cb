"""Poses and points into real ovstage, on a GPU that has nothing else to do."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import warp as wp

from benchmarks.harness import CAREFUL, TODAY, Effort, Row, against_glue, race, require_same
from benchmarks.publishers import CarefulGlue, Ours, TodaysGlue
from benchmarks.world import Frames, World, uneven
from ovrtx_device import write_attribute_from_warp
from ovrtx_device.stage import read_attribute

INSTANCER = """#usda 1.0
(defaultPrim = "All")
def PointInstancer "All" {
    rel prototypes = [</All/Body>]
    def Cube "Body" {
    }
}
"""


def three_ways(world: World) -> Frames:
    return {TODAY: TodaysGlue(world), CAREFUL: CarefulGlue(world), "ours": Ours(world)}


def poses(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for count, target, timing in (
        (effort.size(1024), 1.5, effort.with_more_rounds()),
        (effort.size(65536), None, effort),
    ):
        world = World(device, count)
        pipelined = {"careful, pipelined": CarefulGlue(world, pipelined=True), "pipelined": Ours(world, pipelined=True)}
        us = world.race(timing, three_ways(world) | pipelined)
        yield from against_glue(f"Poses, {count:,}", us, target)
        times = {TODAY: us[TODAY], CAREFUL: us["careful, pipelined"], "ours": us["pipelined"]}
        yield from against_glue(f"Poses, {count:,}, pipelined", times)


def points(device: wp.Device, effort: Effort) -> Iterator[Row]:
    def resizing(world: World, frame: Callable[[], object]) -> None:
        world.shuffle_sizes()
        frame()

    for meshes in map(effort.size, (1024, 4096)):
        world = World(device, sizes=[1000] * meshes)
        yield from against_glue(f"Points, {meshes:,} meshes of 1,000", world.race(effort, three_ways(world)))
        world = World(device, sizes=uneven(meshes))
        frames = {name: functools.partial(resizing, world, frame) for name, frame in three_ways(world).items()}
        yield from against_glue(f"Points, {meshes:,} meshes resized each frame", world.race(effort, frames), 4)


def binding(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """Binding world poses, publishing the first frame, and closing. The glue is given its scales, and so are we."""
    environments = effort.size(1024)
    world = World(device, 16 * environments, per_environment=16)

    def set_up(publisher: Callable[[World], Callable[[], object]]) -> None:
        with contextlib.ExitStack() as world.resources:
            publisher(world)()

    with world.resources:
        scales = wp.ones(len(world.bodies), wp.vec3, device)
        publishers = {TODAY: TodaysGlue, CAREFUL: CarefulGlue, "ours": functools.partial(Ours, scales=scales)}
        us = race(
            device,
            effort.with_fewer_rounds(),
            {name: functools.partial(set_up, way) for name, way in publishers.items()},
        )
    yield from against_glue(f"Binding {environments:,} environments of 16 bodies", us, 1)


def instancer(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """As many poses in the arrays of one PointInstancer, which avoids ovstage's cost for each prim."""
    count = effort.size(65536)
    world, one = World(device, count), World(device)
    with one.resources:
        writer = one.writer()
        writer.spawn(["/World/all"], INSTANCER)
        writer.set(["/World/all"], "protoIndices", np.zeros(count, np.int32))
        places, turns = wp.ones(count, wp.vec3f, device), wp.full(count, wp.quath(0, 0, 0, 1), device=device)
        positions = writer.bind(["/World/all"], "positions", wp.vec3f, [count])
        orientations = writer.bind(["/World/all"], "orientations", wp.quath, [count])

        def frame() -> None:
            write_attribute_from_warp(positions, places, device, wait=False)
            write_attribute_from_warp(orientations, turns, device, wait=False)
            writer.commit()

        us = world.race(effort, {"prims": Ours(world)}, beside={"instancer": frame})
        (held,) = read_attribute(one.stage, ["/World/all"], "positions", device)
        require_same("instancer", places.numpy(), ours=held.numpy())
    yield Row(f"Poses, {count:,} in one PointInstancer", "ours, with a prim each", us["prims"], us["instancer"])
