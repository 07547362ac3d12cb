"""Publishing a simulator's world poses."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.errors import clean_up_after
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.rows import MOST_VALUES, Rows
from ovrtx_device._core.torch_order import begin_ordered_call, to_numpy
from ovrtx_device._poses import poses_to_matrices
from ovrtx_device.stage._attributes import RESET_XFORM_STACK, USUAL_TYPES, XFORM, semantic_value
from ovrtx_device.stage._binding import StageBinding, StageConsumer
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import write_host_values
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._scales import world_scales
from ovrtx_device.stage._tensors import TensorTable


class PoseBinding(StageBinding):
    """The world poses of some prims. ``StageWriter.bind_poses`` makes it, and has an example."""

    def __init__(self, ring: Ring, uploads: dict[str, wp.array], least_poses: int) -> None:
        super().__init__(ring)
        self._uploads, self._least_poses = uploads, least_poses

    def write(self, poses: Any) -> None:
        """Publish world poses in the open frame, with one kernel on the writer's device and its current stream.

        Blocks until ovstage has taken the last frame's writes, and the first time until it has reset the transform
        stacks. You may then drop ``poses``, or change them on that stream or on torch's current one.

        Args:
            poses: ``wp.transform`` values, ``(N, 7)`` floats, or a pair of ``(N, 3)`` positions and ``(N, 4)``
                orientations, on the writer's device. Quaternions are x, y, z, w.

        Raises:
            DeviceMismatchError: The poses are on another device.
            TypeError: They are not poses.
            ValueError: There is not one for each prim, or there are too few for ``indices``. Nothing is written.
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
        self._ring.write_from(sources, functools.partial(poses_to_matrices, poses, **self._uploads))


class _PoseConsumer(StageConsumer):
    """Resets the transform stack along with the first poses: any sooner, and the prims would leave their parents."""

    def __init__(self, frames: Frames, prims: Prims, uploads: dict[str, wp.array]) -> None:
        super().__init__(frames, prims, XFORM, USUAL_TYPES[XFORM], semantic_value("MATRIX"), must_exist=False)
        self._uploads = uploads  # which must live as long as the ring may have a kernel in flight
        self.is_in_world = True

    def submit(self, description: TensorTable, stream: int | None, event: int | None) -> PendingOperation:
        if self.is_in_world:
            flag = USUAL_TYPES[RESET_XFORM_STACK]
            write_host_values(self._frames, self._prims, RESET_XFORM_STACK, [True], flag).wait()
            self.is_in_world = False
        return super().submit(description, stream, event)


def make_pose_binding(frames: Frames, prims: Prims, indices: Any, scales: Any) -> PoseBinding:
    host_indices = None if indices is None else _checked_indices(_to_host(indices), prims)
    host_scales = None if scales is None else _checked_scales(_to_host(scales), prims)
    if host_indices is not None and (host_indices < 0).any():
        return _bind_those_with_a_body(frames, prims, host_indices, host_scales)
    if scales is None:
        host_scales = world_scales(prims)
    else:
        prims.require_existing()

    # Upload these before the ring is made, which orders each later fill behind this stream.
    given = {"indices": host_indices, "scales": host_scales}
    uploads = {name: wp.array(host, device=frames.adapter.memory) for name, host in given.items() if host is not None}
    consumer = _PoseConsumer(frames, prims, uploads)
    ring = Ring(frames.adapter, Rows(wp.mat44d, len(prims), None), 2, consumer, frames.lock)
    return PoseBinding(ring, uploads, 0 if host_indices is None else int(host_indices.max(initial=-1)) + 1)


def _bind_those_with_a_body(frames: Frames, prims: Prims, indices: NDArray[Any], scales: Any) -> PoseBinding:
    """The others are never written, so they stay as they are, and go on following their parents."""
    prims.require_existing()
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
