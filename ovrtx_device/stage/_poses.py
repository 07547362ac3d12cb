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
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.rows import MOST_VALUES, Rows
from ovrtx_device._core.torch_order import begin_ordered_call, to_numpy
from ovrtx_device._poses import launch_poses
from ovrtx_device.stage._attributes import BOOL, RESET_XFORM_STACK, USUAL_TYPES, XFORM, semantic_value
from ovrtx_device.stage._binding import StageBinding, StageConsumer
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_host_values
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._scales import world_stretches
from ovrtx_device.stage._tensors import TensorTable


class PoseBinding(StageBinding):
    """The world poses of some prims. ``StageWriter.bind_poses`` makes it, and has an example."""

    def __init__(self, ring: Ring, consumer: _PoseConsumer, least_poses: int) -> None:
        super().__init__(ring)
        self._consumer, self._least_poses = consumer, least_poses

    def write(self, poses: Any) -> None:
        """Publish world poses in the open frame, with one kernel on the writer's device and its current stream.

        Blocks until ovstage has taken the last frame's writes, and the first time until it has reset the transform
        stacks. After an edit of the scene it also reads the prims' scales again. You may then drop ``poses``, or change
        them on that stream or on torch's current one.

        Args:
            poses: ``wp.transform`` values, ``(N, 7)`` floats, or a pair of ``(N, 3)`` positions and ``(N, 4)``
                orientations, on the writer's device. Quaternions are x, y, z, w.

        Raises:
            DeviceMismatchError: The poses are on another device.
            TypeError: They are not poses.
            ValueError: There is not one for each prim, or there are too few for ``indices``, or a prim has been
                removed or is now mirrored. Nothing is written.
            RuntimeError: A prim has been spawned again in the open frame, so its scale cannot be read. Commit first.
            ClosedError: The binding is closed.
        """
        begin_ordered_call(self._ring.adapter)
        sources = list(poses) if isinstance(poses, list | tuple) and len(poses) == 2 else [poses]
        shape = getattr(sources[0], "shape", None)
        if shape and shape[0] < self._least_poses:
            raise ValueError(
                f"Expected at least {self._least_poses} poses, since the binding's highest index is "
                f"{self._least_poses - 1}; found {shape[0]}."
            )
        self._ring.write_from(sources, functools.partial(self._consumer.fill, poses))


class _PoseConsumer(StageConsumer):
    """Resets the transform stack along with the first poses: any sooner, and the prims would leave their parents."""

    def __init__(self, frames: Frames, prims: Prims, indices: NDArray[Any] | None, scales: NDArray[Any] | None) -> None:
        stretches = None if scales is not None else _present_stretches(frames, prims, None)
        super().__init__(frames, prims, XFORM, USUAL_TYPES[XFORM], semantic_value("MATRIX"), missing=[])
        self._stretches = stretches  # unless the caller has given scales
        self._flag_writes_seen = frames.shared.flag_writes
        self._uploads: dict[str, wp.array] = {}  # which must live as long as the ring may have a kernel in flight
        self._upload({"indices": indices, "scales": scales} | _as_arguments(stretches))
        self.is_in_world = True

    def fill(self, poses: Any, out: wp.array) -> None:
        self.follow_scene()
        launch_poses(poses, out, self._uploads)

    def submit(self, description: TensorTable, stream: int | None, event: int | None) -> PendingOperation:
        self.follow_scene()
        if self.is_in_world or self._flag_writes_seen != self._frames.shared.flag_writes:
            write_host_values(self._frames, self._prims, RESET_XFORM_STACK, [True], BOOL).wait()
            self.is_in_world, self._flag_writes_seen = False, self._frames.shared.flag_writes
        return super().submit(description, stream, event)

    def _scene_changed(self) -> None:
        super()._scene_changed()
        self.is_in_world = True  # a prim that was loaded anew has its authored flag again
        if self._stretches is not None:
            stretches = _present_stretches(self._frames, self._prims, self._stretches)
            if not np.allclose(stretches, self._stretches, rtol=1e-12, atol=0):
                adapter = self._frames.adapter
                keep_alive_until_done(adapter, adapter.current_stream(), dict(self._uploads))
                self._upload(_as_arguments(stretches))
                self._stretches = stretches

    def _upload(self, arguments: dict[str, NDArray[Any] | None]) -> None:
        """The ring orders each later fill behind the current stream."""
        for name, host in arguments.items():
            if host is None:
                self._uploads.pop(name, None)
            else:
                self._uploads[name] = wp.array(host, device=self._frames.adapter.memory)


def _present_stretches(frames: Frames, prims: Prims, earlier: NDArray[np.float64] | None) -> NDArray[np.float64]:
    if frames.shared.needs_hierarchy:  # as after a clone that the application has sealed by itself
        floor = write_floor(frames.stage)
        frames.stage.compute_hierarchy(floor, floor, import_ovstage().HierarchyComputationModel.RUNTIME_DEFAULT)
    return world_stretches(prims, earlier)


def _as_arguments(stretches: NDArray[np.float64] | None) -> dict[str, NDArray[Any] | None]:
    """The kernel's arguments for these stretches: three scales each, unless a prim is sheared."""
    if stretches is None:
        return {}
    if (stretches * (1 - np.eye(3))).any():
        return {"scales": None, "stretches": stretches.reshape(-1, 9)}
    return {"scales": np.einsum("nii->ni", stretches).copy(), "stretches": None}


def make_pose_binding(frames: Frames, prims: Prims, indices: Any, scales: Any) -> PoseBinding:
    host_indices = None if indices is None else _checked_indices(_to_host(indices), prims)
    host_scales = None if scales is None else _checked_scales(_to_host(scales), prims)
    prims.require_existing()
    if host_indices is not None and (host_indices < 0).any():
        return _bind_those_with_a_body(frames, prims, host_indices, host_scales)
    consumer = _PoseConsumer(frames, prims, host_indices, host_scales)
    ring = Ring(frames.adapter, Rows(wp.mat44d, len(prims), None), 2, consumer, frames.lock)
    return PoseBinding(ring, consumer, 0 if host_indices is None else int(host_indices.max(initial=-1)) + 1)


def _bind_those_with_a_body(frames: Frames, prims: Prims, indices: NDArray[Any], scales: Any) -> PoseBinding:
    """The others are never written, so they stay as they are, and go on following their parents."""
    kept = np.flatnonzero(indices >= 0)
    posed = Prims.open(frames.stage, [prims.paths[index] for index in kept])
    try:
        binding = make_pose_binding(frames, posed, indices[kept], None if scales is None else scales[kept])
    except BaseException as error:
        clean_up_after(error, posed.close)
        raise
    prims.close()
    return binding


def _to_host(values: Any) -> NDArray[Any]:
    if isinstance(values, wp.array):
        return to_numpy(values)  # type: ignore[no-any-return]
    return np.asarray(
        values.tolist() if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray) else values
    )


def _checked_indices(indices: NDArray[Any], prims: Prims) -> NDArray[np.int32]:
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"Expected indices to be a list of integers, found {indices.dtype} in shape {indices.shape}.")
    if len(indices) != len(prims):
        raise ValueError(f"Expected one index for each of the {len(prims)} prims, found {len(indices)}.")
    if (wrong := np.flatnonzero((indices < -1) | (indices >= MOST_VALUES))).size:
        raise ValueError(
            f"The index of {prims.paths[wrong[0]]!r} is {indices[wrong[0]]}, which no pose has. "
            "Use -1 for a prim that has no body."
        )
    return indices.astype(np.int32)


def _checked_scales(scales: NDArray[Any], prims: Prims) -> NDArray[np.float64]:
    if scales.dtype.kind not in "iuf":
        raise TypeError(f"Expected scales to be numbers, found {scales.dtype}.")
    if scales.shape not in ((), (len(prims),), (len(prims), 1), (len(prims), 3)):
        raise ValueError(
            f"Expected scales to be one number, or to have shape ({len(prims)},) or ({len(prims)}, 3); "
            f"found shape {scales.shape}."
        )
    if not np.isfinite(scales).all():
        raise ValueError("scales holds a value that is not finite.")
    return np.full(len(prims), scales, np.float64) if scales.ndim == 0 else scales.astype(np.float64)
