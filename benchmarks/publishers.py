"""Three ways to publish a world's frame: today's glue, careful glue, and this library. Each is called once a frame."""

import itertools
from typing import Any

import numpy as np
import ovstage
import warp as wp

from benchmarks.world import INTRINSICS, World
from ovrtx_device import write_attribute_from_warp

MATRIX_LANES, POINT_LANES = ovstage.DLDataType(2, 64, 16), ovstage.DLDataType(2, 32, 3)
AS_MATRICES = {"is_array": False, "semantic": ovstage.AttributeSemantic.MATRIX}
AS_POINTS = {"is_array": True, "semantic": ovstage.AttributeSemantic.POINT}


@wp.kernel(enable_backward=False)
def pose_to_matrix(poses: wp.array[wp.transform], scales: wp.array[wp.vec3], out: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    position, rotation = wp.transform_get_translation(poses[i]), wp.transform_get_rotation(poses[i])
    out[i] = wp.mat44d(wp.transpose(wp.transform_compose(position, rotation, scales[i])))


class Glue:
    """The set-up that both kinds of glue need: queries, transform stacks that are reset, and scales."""

    def __init__(self, world: World) -> None:
        self.world, self.stage, self.device = world, world.stage, world.device
        self.dictionary = world.resources.enter_context(ovstage.PathDictionary(world.stage))
        self.bodies, self.cameras, self.meshes = map(self._query, (world.bodies, world.cameras, world.meshes))
        self.posed = []  # (query, poses, scales)
        for query, poses in ((self.bodies, world.body_poses), (self.cameras, world.camera_poses)):
            if query is not None:
                flags = np.ones(len(poses), bool)
                self.stage.write_attribute(query, "omni:resetXformStack", self.ordinal, flags, is_array=False).wait()
                self.posed.append((query, poses, wp.array(np.ones((len(poses), 3)), wp.vec3, device=self.device)))

    @property
    def ordinal(self) -> int:
        return self.world.ordinal + 1

    @property
    def stream(self) -> int | None:
        return (self.device.stream.cuda_stream or 1) if self.device.is_cuda else None

    def seal(self) -> Any:
        self.world.ordinal += 1
        return self.stage.advance_write_floor(self.world.ordinal)

    def _query(self, paths: list[str]) -> Any:
        keep = self.world.resources.enter_context
        if paths:
            return keep(self.stage.query_from_path_list(keep(self.dictionary.create_path_list_from_strings(paths))))
        return None


class TodaysGlue(Glue):
    """What Isaac Lab 3.0 does: kept buffers, launches and descriptors made each frame, and each write waited for."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.matrices = [wp.empty(len(poses), wp.mat44d, self.device) for _, poses, _ in self.posed]
        self.sliced_for = None

    def __call__(self) -> None:
        world, write, fence = self.world, self.stage.write_attribute, {"cuda_stream": self.stream}
        for (query, poses, scales), matrices in zip(self.posed, self.matrices, strict=True):
            wp.launch(pose_to_matrix, len(poses), [poses, scales, matrices], device=self.device)
            tensor = ovstage.make_dltensor(matrices, dtype=MATRIX_LANES)
            write(query, "omni:xform", self.ordinal, tensor, **AS_MATRICES, **fence).wait()
        if world.cameras:
            rows = [
                ovstage.WriteDesc(name, world.intrinsics[row], is_array=False, **fence)
                for row, name in enumerate(INTRINSICS)
            ]
            self.stage.write_attributes(self.cameras, rows, self.ordinal).wait()
        if world.meshes:
            if self.sliced_for is not world.sizes:
                ends = itertools.accumulate(world.sizes.tolist(), initial=0)
                self.slices, self.sliced_for = [world.points[a:b] for a, b in itertools.pairwise(ends)], world.sizes
            tensors = [ovstage.make_dltensor(points, dtype=POINT_LANES) for points in self.slices]
            write(self.meshes, "points", self.ordinal, tensors, **AS_POINTS, **fence).wait()
        self.seal().wait()


class CarefulGlue(Glue):
    """What a good engineer writes in an afternoon: recorded launches, kept descriptors, and one wait a frame.

    Pipelined, it rotates two buffers, fences each with an event, and waits only for the frame before.
    """

    def __init__(self, world: World, pipelined: bool = False) -> None:
        super().__init__(world)
        self.pipelined, self.pending = pipelined, []
        self.turns = itertools.cycle([self._record_launches() for _ in range(1 + pipelined)])
        self.intrinsics = [
            ovstage.make_dltensor(world.intrinsics[row]) for row in range(len(INTRINSICS)) if world.cameras
        ]
        self.described_for = None
        if world.meshes:  # one table of descriptors, whose addresses and lengths NumPy fills in
            self.whole = ovstage.make_dltensor(world.points, dtype=POINT_LANES)
            table = (type(self.whole) * len(world.meshes))(*[self.whole] * len(world.meshes))
            self.rows, self.words = list(table), np.frombuffer(table, np.int64).reshape(len(table), -1)
            self.lengths = np.zeros(len(table), np.int64)
            self.words[:, type(self.whole).shape.offset // 8] = self.lengths.ctypes.data + 8 * np.arange(len(table))
        if pipelined:
            world.drains.append(self.drain)

    def __call__(self) -> None:
        world, write, fence = self.world, self.stage.write_attribute, {"cuda_stream": self.stream}
        posed, event = next(self.turns)
        for _, launch, _ in posed:
            launch.launch()
        if event is not None:
            fence = {"cuda_event": self.device.stream.record_event(event).cuda_event}
        self.drain()
        self.pending = [
            write(query, "omni:xform", self.ordinal, tensor, **AS_MATRICES, **fence) for query, _, tensor in posed
        ]
        if world.cameras:
            for name, tensor in zip(INTRINSICS, self.intrinsics, strict=True):  # faster than one batch of five
                self.pending.append(write(self.cameras, name, self.ordinal, tensor, is_array=False, **fence))
        if world.meshes:
            if self.described_for is not world.sizes:
                self.lengths[:] = self.described_for = world.sizes
                self.words[:, 0] = world.points.ptr + 12 * (np.cumsum(world.sizes) - world.sizes)
                self.tensors = self.whole if len(set(world.sizes.tolist())) == 1 else self.rows
            self.pending.append(write(self.meshes, "points", self.ordinal, self.tensors, **AS_POINTS, **fence))
        if not self.pipelined:
            self.drain()
        self.pending.append(self.seal())
        if not self.pipelined:
            self.drain()

    def drain(self) -> None:
        while self.pending:
            self.pending.pop(0).wait()

    def _record_launches(self) -> tuple[list[tuple[Any, wp.Launch, Any]], wp.Event | None]:
        posed = []
        for query, poses, scales in self.posed:
            matrices = wp.empty(len(poses), wp.mat44d, self.device)
            launch = wp.launch(
                pose_to_matrix, len(poses), [poses, scales, matrices], device=self.device, record_cmd=True
            )
            posed.append((query, launch, ovstage.make_dltensor(matrices, dtype=MATRIX_LANES)))
        return posed, wp.Event(self.device) if self.pipelined and self.device.is_cuda else None


class Ours:
    def __init__(self, world: World, pipelined: bool = False, **pose_options: Any) -> None:
        self.world, self.pipelined, self.writer = world, pipelined, world.writer()
        self.posed = [
            (self.writer.bind_poses(paths, **pose_options), poses)
            for paths, poses in ((world.bodies, world.body_poses), (world.cameras, world.camera_poses))
            if paths
        ]
        names = INTRINSICS if world.cameras else ()
        self.intrinsics = [
            (self.writer.bind(world.cameras, name, float), world.intrinsics[row]) for row, name in enumerate(names)
        ]
        self.bound_for = world.sizes
        self.cloth = self.writer.bind(world.meshes, "points", wp.vec3f, world.sizes, slots=0) if world.meshes else None
        self.writer.flush()
        if pipelined:
            world.drains.append(self.writer.flush)

    def __call__(self) -> None:
        world = self.world
        self.writer.ordinal = world.ordinal + 1
        for binding, poses in self.posed:
            binding.write(poses)
        for binding, values in self.intrinsics:
            write_attribute_from_warp(binding, values, world.device, wait=False)
        if self.cloth is not None:
            if self.bound_for is not world.sizes:
                self.cloth.resize(world.sizes)
                self.bound_for = world.sizes
            write_attribute_from_warp(self.cloth, world.points, world.device)
        world.ordinal = self.writer.commit(wait=not self.pipelined)
