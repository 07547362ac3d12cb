"""Converts a simulator's poses to USD transform matrices."""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._core.arrays import import_tensor
from ovrtx_device._core.device import adapt
from ovrtx_device._core.launches import launch_prepared
from ovrtx_device._core.mocks import is_mock
from ovrtx_device._core.pose_arguments import ORIENTATIONS, POSES, POSITIONS, PoseLaunch, PoseOptions, options_for
from ovrtx_device._core.torch_order import note_write
from ovrtx_device.typing import SupportsDLPack, _Poses, _QuaternionOrder

_SEQUENCES = (list, tuple)


def poses_to_matrices(
    poses: _Poses,
    out: SupportsDLPack,
    *,
    scales: SupportsDLPack | None = None,
    indices: SupportsDLPack | None = None,
    quaternion_order: _QuaternionOrder = "xyzw",
    origins: SupportsDLPack | None = None,
    offsets: SupportsDLPack | None = None,
) -> None:
    """Fill ``out[i]`` with the USD matrix of ``scales[i]``, ``offsets[i]``, ``poses[indices[i]]`` and ``origins[i]``.

    A point is scaled first, and moved by the origin last. Each argument may have any leading shape, such as
    ``(worlds, bodies)``, which is flattened in row-major order, and may be a strided view. Floats have 32 or 64 bits.

    This launches one double-precision kernel on the current stream of the device of ``out``, in program order with
    torch's current stream. It does not block, and can be captured in a graph. Every array must be a Warp array or a
    DLPack tensor on that device. Keep every array other than a torch tensor alive until the kernel has run.

    The matrices are in the same coordinate frame as the poses. USD applies ``omni:xform`` relative to the prim's
    parent, so give world poses to ``StageWriter.bind_poses``, or set ``omni:resetXformStack`` on the prims.

    Args:
        poses: ``wp.transform`` values, rows of 7 floats, or a pair of positions and orientations. Orientations are
            quaternions of any length, or 3 by 3 rotation matrices that rotate column vectors, as Warp's and MuJoCo's
            do.
        out: ``wp.mat44d`` values or 4 by 4 doubles, such as the array of a mapped ``omni:xform``.
        scales: One float or three for each matrix, which may be negative. By default 1.
        indices: An integer of 32 or 64 bits for each matrix. By default, ``i`` itself. -1 means "no body", and leaves
            that matrix as it is. Any other out-of-range index also leaves its matrix unchanged, and once the kernel has
            run, the next commit or hand-off on the device raises an ``IndexError``.
        quaternion_order: ``"wxyz"`` if the quaternions of ``poses`` and ``offsets`` have w first. MuJoCo Warp's do,
            although their type is ``wp.quat``.
        origins: A position for each matrix, which is added to its pose. Use it to spread out worlds that are all
            simulated at the origin.
        offsets: A fixed pose for each matrix, as 7 floats, in the frame of its pose: a sensor's mount, for example.

    Raises:
        DeviceMismatchError: An argument is not on the device of ``out``.
        TypeError: An argument is not an array of the right type.
        ValueError: The lengths do not agree, or ``quaternion_order`` is unknown.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import poses_to_matrices
        >>> poses = wp.array([wp.transform((1, 2, 3), wp.quat_identity())], dtype=wp.transform, device="cpu")
        >>> xforms = wp.empty(1, wp.mat44d, "cpu")
        >>> poses_to_matrices(poses, xforms)
        >>> xforms.numpy()[0, 3].tolist()
        [1.0, 2.0, 3.0, 1.0]
    """
    arrays = pose_arrays(poses)
    if not (scales is indices is origins is offsets is None):
        optional = {"scales": scales, "indices": indices, "origins": origins, "offsets": offsets}
        arrays |= {what: array for what, array in optional.items() if array is not None}
    launch_poses(arrays, out, options_for(quaternion_order))


def pose_arrays(poses: Any) -> dict[str, Any]:
    """Split ``poses`` into its one or two arrays, keyed by the names that error messages use."""
    is_pair = isinstance(poses, _SEQUENCES) and len(poses) == 2
    return {POSITIONS: poses[0], ORIENTATIONS: poses[1]} if is_pair else {POSES: poses}


def launch_poses(arrays: dict[str, Any], out: Any, options: PoseOptions) -> None:
    """Run ``poses_to_matrices`` with its input arrays given as a dictionary. Modifies that dictionary."""
    if type(out) is not wp.array and is_mock(out):  # a mocked hand-off has no memory to fill
        return
    target = arrays["out"] = out if type(out) is wp.array else import_tensor(out, None, ..., "out", writable=True)
    adapter = adapt(device := target.device)
    key: tuple[object, ...] = options
    addresses = []
    for what, array in arrays.items():
        if type(array) is not wp.array or array.device is not device:
            array = arrays[what] = import_tensor(array, adapter, ..., what)
        key += (what, array.shape, array.strides, array.dtype)
        addresses.append(array.ptr or 0)
    launch_prepared(adapter, key, addresses, lambda owning: PoseLaunch(adapter, arrays, options, owning))
    note_write(adapter, out)
