"""The one kernel from poses to matrices, and the checks of its arguments."""

# mypy: disable-error-code="untyped-decorator, empty-body"

import ctypes
import itertools
from typing import Any

import warp as wp

from ovrtx_device._core.arrays import name_of, require_32_bit_strides, scalar_layout, size_of, view_as
from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.warp_internals import new_pinned_integer, set_owner

wp.set_module_options({"enable_backward": False})

_FLOATS = (wp.float32, wp.float64)
_INTEGERS = (wp.int32, wp.uint32, wp.int64, wp.uint64)


@wp.func_native("*reinterpret_cast<volatile long long*>(address) = value;")
def _report(address: wp.uint64, value: wp.int64) -> None: ...


@wp.kernel
def _poses_to_matrices(
    positions: wp.array2d[Any],
    orientations: wp.array2d[Any],
    scales: wp.array2d[Any],  # no columns for none, one for all axes, or nine for a matrix with shear
    indices: wp.array2d[wp.int32],  # no columns for none, or two for the halves of 64 bits
    bad_index: wp.uint64,  # the address of DeviceAdapter.bad_index
    out: wp.array[wp.mat44d],
) -> None:
    i = wp.tid()
    index = wp.int64(i)
    if indices.shape[1] == 1:
        index = wp.int64(indices[i, 0])
    if indices.shape[1] == 2:
        index = (wp.int64(indices[i, 1]) << wp.int64(32)) | wp.int64(wp.uint32(indices[i, 0]))
    if index < wp.int64(0) or index >= wp.int64(positions.shape[0]):
        if index != wp.int64(-1):
            _report(bad_index, index + wp.int64(1))
        return
    pose = int(index)

    rotation = wp.quatd()
    for axis in range(4):
        rotation[axis] = wp.float64(orientations[pose, axis])
    if wp.length_sq(rotation) == wp.float64(0.0):
        rotation[3] = wp.float64(1.0)
    turn = wp.quat_to_matrix(rotation / wp.length(rotation))

    matrix = wp.identity(4, wp.float64)  # USD multiplies row vectors, so each row says where an axis goes
    for row in range(3):
        scale = wp.float64(1.0)
        if scales.shape[1] > 0:
            scale = wp.float64(scales[i, wp.min(row, scales.shape[1] - 1)])
        for column in range(3):
            value = scale * turn[column, row]
            if scales.shape[1] == 9:
                value = wp.float64(0.0)
                for axis in range(3):
                    value += wp.float64(scales[i, 3 * row + axis]) * turn[column, axis]
            matrix[row, column] = value
        matrix[3, row] = wp.float64(positions[pose, row])
    out[i] = matrix


_KERNELS = {
    (pose, scale): wp.overload(
        _poses_to_matrices,
        [wp.array2d[pose], wp.array2d[pose], wp.array2d[scale], wp.array2d[wp.int32], wp.uint64, wp.array[wp.mat44d]],
    )
    for pose, scale in itertools.product(_FLOATS, _FLOATS)
}


def record(adapter: DeviceAdapter, arrays: dict[str, wp.array], owning: bool) -> wp.Launch | None:
    """Check the arguments, which are named as errors name them, and prepare their launch."""
    out = view_as(arrays["out"], wp.mat44d, "out")
    if out.ndim != 1:
        raise ValueError(f"Expected out to be a list of matrices, found them in shape {out.shape}. Flatten it.")
    require_32_bit_strides(out, "out")

    if "the poses" in arrays:
        whole = _table(arrays, "the poses", _FLOATS, (7,))
        positions, orientations = _columns(whole, 0, 3), _columns(whole, 3, 4)
    else:
        positions = _table(arrays, "the positions", _FLOATS, (3,))
        orientations = _table(arrays, "the orientations", (positions.dtype,), (4,), len(positions), "position")
    unused = {"ptr": out.ptr or 0, "shape": (0, 0), "device": out.device}
    scales, indices = wp.array(dtype=wp.float32, **unused), wp.array(dtype=wp.int32, **unused)
    if "scales" in arrays:
        scales = _table(arrays, "scales", _FLOATS, (1, 3), len(out), "matrix of out")
    if "stretches" in arrays:
        scales = _table(arrays, "stretches", _FLOATS, (9,), len(out), "matrix of out")
    if "indices" in arrays:
        table = _table(arrays, "indices", _INTEGERS, (1,), len(out), "matrix of out")
        shape, strides = (len(out), size_of(table.dtype) // 4), (table.strides[0], 4)
        indices = wp.array(ptr=table.ptr, dtype=wp.int32, shape=shape, strides=strides, device=out.device)
        if adapter.bad_index is None:
            adapter.bad_index = new_pinned_integer(out.device)
    elif len(positions) != len(out):
        raise ValueError(
            f"Expected one pose for each of the {len(out)} matrices of out, found {len(positions)}. "
            "Pass indices= to say which pose each matrix takes."
        )
    if not len(out):
        return None

    views = [positions, orientations, scales, indices, out]
    for view in views:
        set_owner(view, arrays if owning else None)
    kernel = _KERNELS[positions.dtype, scales.dtype]
    bad_index = wp.uint64(0 if adapter.bad_index is None else ctypes.addressof(adapter.bad_index))
    return wp.launch(kernel, len(out), [*views[:-1], bad_index], views[-1:], device=out.device, record_cmd=True)


def _table(
    arrays: dict[str, wp.array],
    what: str,
    scalars: tuple[Any, ...],
    widths: tuple[int, ...],
    length: int | None = None,
    one_for_each: str = "",
) -> wp.array:
    """One argument as rows of scalars."""
    array = arrays[what]
    scalar, shape, strides = scalar_layout(array)
    if len(shape) == 1:
        shape, strides = (*shape, 1), (*strides, size_of(scalar))
    if scalar not in scalars or len(shape) != 2 or shape[1] not in widths:
        raise TypeError(
            f"Expected {what} to be rows of {' or '.join(map(str, widths))} {' or '.join(map(name_of, scalars))} "
            f"values, found {name_of(array.dtype)} in shape {array.shape}. Convert or reshape it."
        )
    if length is not None and shape[0] != length:
        raise ValueError(f"Expected {what} to have {length} rows, one for each {one_for_each}; found {shape[0]}.")
    table = wp.array(ptr=array.ptr or 0, dtype=scalar, shape=shape, strides=strides, device=array.device)
    require_32_bit_strides(table, what)
    return table


def _columns(table: wp.array, first: int, count: int) -> wp.array:
    address = table.ptr + first * table.strides[1]
    return wp.array(
        ptr=address, dtype=table.dtype, shape=(len(table), count), strides=table.strides, device=table.device
    )
