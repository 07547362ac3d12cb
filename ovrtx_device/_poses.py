"""From a simulator's poses to USD's matrices."""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._core import pose_kernel
from ovrtx_device._core.arrays import import_tensor
from ovrtx_device._core.device import adapt
from ovrtx_device._core.launches import launch_recorded
from ovrtx_device._core.torch_order import make_torch_wait, note_write, wait_for_torch


def poses_to_matrices(poses: Any, out: Any, *, scales: Any = None, indices: Any = None) -> None:
    """Fill ``out[i]`` with the USD matrix that scales by ``scales[i]`` and then applies ``poses[indices[i]]``.

    It is one kernel, in double precision, on the device of ``out`` and its current stream, in program order with torch.
    It does not block, and can be captured. Every argument is a Warp array or a DLPack tensor on that device: keep any
    that is not torch's alive until it is done.

    The matrices are as local or as global as the poses. USD applies ``omni:xform`` inside the prim's parent, so give
    world poses to ``StageWriter.bind_poses``, or set ``omni:resetXformStack`` on the prims.

    Args:
        poses: ``wp.transform`` values, ``(N, 7)`` floats, or a pair of ``(N, 3)`` positions and ``(N, 4)``
            orientations. Quaternions are x, y, z, w, and need not have unit length. Single or double precision.
        out: ``wp.mat44d`` values or ``(M, 4, 4)`` doubles, such as the array of a mapped ``omni:xform``.
        scales: ``(M,)`` or ``(M, 3)`` floats, which may be negative. By default 1.
        indices: ``(M,)`` integers of 32 or 64 bits. By default, ``i`` itself. -1 means "no body", and leaves that
            matrix as it is. So does any other index that no pose has, and once the kernel has run, the next commit or
            hand-off on the device raises an ``IndexError`` for it.

    Raises:
        DeviceMismatchError: An argument is not on the device of ``out``.
        TypeError: An argument is not an array of the right type.
        ValueError: The lengths do not agree.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import poses_to_matrices
        >>> poses = wp.array([wp.transform((1, 2, 3), wp.quat_identity())], dtype=wp.transform, device="cpu")
        >>> xforms = wp.empty(1, wp.mat44d, "cpu")
        >>> poses_to_matrices(poses, xforms)
        >>> xforms.numpy()[0, 3].tolist()
        [1.0, 2.0, 3.0, 1.0]
    """
    optional = {"scales": scales, "indices": indices}
    launch_poses(poses, out, {name: array for name, array in optional.items() if array is not None})


def launch_poses(poses: Any, out: Any, optional: dict[str, Any]) -> None:
    """``poses_to_matrices``, with its optional arrays by name.

    In place of ``scales`` there may be ``stretches``, which keep shear: a 3 by 3 matrix for each output, as a row of 9.
    """
    target = import_tensor(out, None, None, "out", writable=True)
    adapter = adapt(target.device)
    if isinstance(poses, list | tuple) and len(poses) == 2:
        arrays = {"the positions": poses[0], "the orientations": poses[1], "out": target}
    else:
        arrays = {"the poses": poses, "out": target}
    arrays |= optional
    key: tuple[object, ...] = ()
    for what, array in arrays.items():
        if type(array) is not wp.array or array.device is not target.device:
            array = arrays[what] = import_tensor(array, adapter, None, what)
        key += (what, array.ptr, array.shape, array.strides, array.dtype)
    torch_stream = wait_for_torch(adapter)
    launch_recorded(adapter, key, lambda owning: pose_kernel.record(adapter, arrays, owning))
    make_torch_wait(adapter, torch_stream)
    note_write(adapter, out)
