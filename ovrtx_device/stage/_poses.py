"""Publishing a simulator's world poses."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.errors import clean_up_after
from ovrtx_device._core.lifetimes import keep_alive_until_done
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.pose_arguments import SCALE_ROWS, STRETCHES, PoseOptions, options_for
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.rows import Rows
from ovrtx_device._core.torch_order import begin_ordered_call
from ovrtx_device._poses import launch_poses, pose_arrays
from ovrtx_device.stage._attributes import BOOL, RESET_XFORM_STACK, USUAL_TYPES, XFORM, semantic_value
from ovrtx_device.stage._binding import StageBinding, StageConsumer
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_host_values
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._pose_constants import host_constants
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._scales import Earlier, world_stretches
from ovrtx_device.stage._tensors import TensorTable
from ovrtx_device.typing import SupportsDLPack, _Poses


class PoseBinding(StageBinding):
    """The world poses of a list of prims. Made by ``StageWriter.bind_poses``, which has an example."""

    def __init__(self, ring: Ring, consumer: _PoseConsumer) -> None:
        super().__init__(ring)
        self._consumer = consumer

    def write(self, poses: _Poses, *, scales: SupportsDLPack | None = None) -> None:
        """Publish world poses in the open frame, with one kernel on the writer's device and its current stream.

        Blocks until ovstage has finished the previous frame's writes. The first call also waits for ovstage to reset
        the transform stacks, and a call after an edit of the scene reads the prims' scales again. Once it returns, you
        may free the arrays, or change them on that stream or on torch's current one.

        Args:
            poses: On the writer's device, in any form that ``poses_to_matrices`` takes: ``wp.transform`` values, rows
                of 7 floats, or a pair of positions and orientations, with any leading shape.
            scales: On that device too, one float or three for each prim that was given to ``bind_poses``. They
                replace the binding's own scales in this write alone.

        Raises:
            DeviceMismatchError: An array is on another device.
            TypeError: ``poses`` does not hold poses, or ``scales`` does not hold scales.
            ValueError: There is not one pose or scale for each prim, or there are too few poses for ``indices``, or a
                prim has been removed or is now mirrored. Nothing is written.
            RuntimeError: A prim has been spawned again in the open frame, so its scale cannot be read. Commit first.
            ClosedError: The binding is closed.
        """
        _, torch_stream = begin_ordered_call(self._ring.adapter)
        arrays = pose_arrays(poses)
        fill = functools.partial(self._consumer.fill, arrays, scales)
        self._ring.write_from([*arrays.values(), scales], fill, torch_stream)


class _PoseConsumer(StageConsumer):
    """Computes a pose binding's matrices, and resets the prims' transform stacks with the first write.

    An earlier reset would detach the prims from their parents' transforms before they have world poses.
    """

    def __init__(
        self, frames: Frames, prims: Prims, constants: dict[str, NDArray[Any]], options: PoseOptions, is_physics: bool
    ) -> None:
        """``constants`` are the kernel's arguments that are the same in every frame."""
        stretches = None if "scales" in constants else _present_stretches(frames, prims, is_physics)
        super().__init__(frames, prims, XFORM, USUAL_TYPES[XFORM], semantic_value("MATRIX"), missing=[])
        self._stretches, self._is_physics = stretches, is_physics  # no stretches if the caller has given scales
        self._own_options, self._options_with_scales = options._replace(scale_count=0), options
        self._flag_writes_seen = frames.shared.flag_writes
        self._uploads: dict[str, wp.array] = {}  # these must outlive any of the ring's kernels that are in flight
        self._upload({**constants, **_as_arguments(stretches)})
        self._scale_rows = {SCALE_ROWS: self._uploads.pop(SCALE_ROWS)} if SCALE_ROWS in constants else {}
        self.is_in_world = True

    def fill(self, poses: dict[str, Any], scales: Any, out: wp.array) -> None:
        self.follow_scene()
        arrays = poses | self._uploads
        if scales is None:
            launch_poses(arrays, out, self._own_options)
        else:
            arrays.pop(STRETCHES, None)
            launch_poses(arrays | {"scales": scales} | self._scale_rows, out, self._options_with_scales)

    def submit(self, description: TensorTable, stream: int | None, event: int | None) -> PendingOperation:
        self.follow_scene()
        if self.is_in_world or self._flag_writes_seen != self._frames.shared.flag_writes:
            write_host_values(self._frames, self._prims, RESET_XFORM_STACK, [True], BOOL).wait()
            self.is_in_world, self._flag_writes_seen = False, self._frames.shared.flag_writes
        return super().submit(description, stream, event)

    def _scene_changed(self) -> None:
        super()._scene_changed()
        self.is_in_world = True  # a reloaded prim has its authored omni:resetXformStack again
        if self._stretches is not None:
            last = self._download()
            written = None if last is None else last.rows.view(np.float64).reshape(-1, 4, 4)
            stretches = _present_stretches(
                self._frames, self._prims, self._is_physics, Earlier(self._stretches, written)
            )
            if not np.allclose(stretches, self._stretches, rtol=1e-12, atol=0):
                adapter = self._frames.adapter
                keep_alive_until_done(adapter, adapter.current_stream(), dict(self._uploads))
                self._upload(_as_arguments(stretches))
                self._stretches = stretches

    def _upload(self, arguments: dict[str, NDArray[Any] | None]) -> None:
        """Upload kernel arguments on the current stream, which the ring makes each later fill wait for."""
        for name, host in arguments.items():
            if host is None:
                self._uploads.pop(name, None)
            else:
                self._uploads[name] = wp.array(host, device=self._frames.adapter.memory)


def _present_stretches(
    frames: Frames, prims: Prims, is_physics: bool, earlier: Earlier | None = None
) -> NDArray[np.float64]:
    # World matrices may be stale, as after a clone that the application sealed itself.
    if frames.shared.needs_hierarchy:
        floor = write_floor(frames.stage)
        frames.stage.compute_hierarchy(floor, floor, import_ovstage().HierarchyComputationModel.RUNTIME_DEFAULT)
    return world_stretches(prims, is_physics, earlier)


def _as_arguments(stretches: NDArray[np.float64] | None) -> dict[str, NDArray[Any] | None]:
    """The kernel's arguments for these stretches: three scales each, unless a prim is sheared."""
    if stretches is None:
        return {}
    if (stretches * (1 - np.eye(3))).any():
        return {"scales": None, STRETCHES: stretches.reshape(-1, 9)}
    return {"scales": np.einsum("nii->ni", stretches).copy(), STRETCHES: None}


def make_pose_binding(frames: Frames, prims: Prims, quaternion_order: str, given: dict[str, Any]) -> PoseBinding:
    """``given`` has the other keywords of ``bind_poses``."""
    is_physics = isinstance(given["scales"], str) and given["scales"] == "physics"
    constants = host_constants(given | {"scales": None} if is_physics else given, prims.paths)
    least_poses = int(constants["indices"].max(initial=-1)) + 1 if "indices" in constants else 0
    options = options_for(quaternion_order)._replace(least_poses=least_poses, scale_count=len(prims))
    prims.require_existing()

    def bind(posed: Prims, constants: dict[str, NDArray[Any]]) -> PoseBinding:
        consumer = _PoseConsumer(frames, posed, constants, options, is_physics)
        return PoseBinding(Ring(frames.adapter, Rows(wp.mat44d, len(posed), None), 2, consumer, frames.lock), consumer)

    if "indices" not in constants or (constants["indices"] >= 0).all():
        return bind(prims, constants)
    # The prims with no body are never written, so they stay as they are, and go on following their parents.
    kept = np.flatnonzero(constants["indices"] >= 0).astype(np.int32)
    posed = Prims.open(frames.stage, [prims.paths[index] for index in kept])
    try:
        binding = bind(posed, {name: rows[kept] for name, rows in constants.items()} | {SCALE_ROWS: kept})
    except BaseException as error:
        clean_up_after(error, posed.close)
        raise
    prims.close()
    return binding
