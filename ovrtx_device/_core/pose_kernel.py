"""The Warp kernel that converts poses to USD transform matrices.

Each argument is a *table*: a 4D array whose first three axes index the rows in row-major order, and whose last axis
holds a row's numbers. The first two axes have length 1 unless the strides prevent merging the three.
"""

# mypy: disable-error-code="untyped-decorator, empty-body, valid-type, index, attr-defined"

import functools
from typing import Any, NamedTuple

import warp as wp

# The kernel's arrays, in order.
TABLES = (
    "positions",
    "orientations",
    "y_axes",
    "z_axes",
    "scales",
    "scale_rows",
    "origins",
    "offsets",
    "indices",
    "out",
)


class Variant(NamedTuple):
    """What a kernel is compiled for. ``scalars`` and ``widths`` follow ``TABLES``, and an unused table has width 0."""

    scalars: tuple[Any, ...]
    widths: tuple[int, ...]
    strided: frozenset[str]  # the tables whose rows do not all lie along the third axis
    is_w_first: bool


@wp.func_native("*reinterpret_cast<volatile long long*>(address) = value;")
def _report(address: wp.uint64, value: wp.int64) -> None: ...


# Warp would store a matrix as 16 numbers, and those stores take most of the kernel's time.
_STORE_IN_PAIRS = """
#if defined(__CUDA_ARCH__)
auto* to = &wp::index(out, at[0], at[1], at[2]).data[0][0];
if (reinterpret_cast<unsigned long long>(to) % 16) return false;
#pragma unroll
for (int i = 0; i < 16; i += 2) {
    const double first = matrix.data[i / 4][i % 4], second = matrix.data[i / 4][i % 4 + 1];
    asm volatile("st.global.v2.f64 [%0], {%1, %2};" :: "l"(to + i), "d"(first), "d"(second));
}
return true;
#else
return false;
#endif
"""


@wp.func_native(_STORE_IN_PAIRS)
def _store_on_gpu(out: wp.array3d[wp.mat44d], at: wp.vec3i, matrix: wp.mat44d) -> bool: ...


@wp.func
def _flat_place(table: Any, row: int) -> wp.vec3i:
    return wp.vec3i(0, 0, row)


@wp.func
def _strided_place(table: Any, row: int) -> wp.vec3i:
    outer = row // table.shape[2]
    return wp.vec3i(outer // table.shape[1], outer % table.shape[1], row % table.shape[2])


@wp.func
def _number(table: wp.array4d[Any], place: wp.vec3i, column: int) -> wp.float64:
    return wp.float64(table[place[0], place[1], place[2], column])


@wp.func
def _vector(table: wp.array4d[Any], place: wp.vec3i, first: int) -> wp.vec3d:
    return wp.vec3d(_number(table, place, first), _number(table, place, first + 1), _number(table, place, first + 2))


@wp.func
def _axes(table: wp.array4d[Any], place: wp.vec3i, first: int, is_w_first: int) -> wp.mat33d:
    """Where a quaternion takes the x, y and z axes, as rows. Four zeros are no rotation."""
    rotation = wp.quatd(_vector(table, place, first + is_w_first), _number(table, place, first + 3 - 3 * is_w_first))
    if wp.length_sq(rotation) == wp.float64(0.0):
        rotation[3] = wp.float64(1.0)
    return wp.transpose(wp.quat_to_matrix(rotation / wp.length(rotation)))


@functools.cache
def pose_kernel(variant: Variant) -> Any:
    """Build the kernel for ``variant``. Each variant is compiled at first use, with only the features it needs."""
    position, orientation, _, _, scale, _, origin, offset, _, _ = variant.scalars
    _, _, axis_width, _, scale_width, row_width, origin_width, offset_width, index_width, _ = variant.widths
    place = {name: _strided_place if name in variant.strided else _flat_place for name in TABLES}
    is_w_first = int(variant.is_w_first)

    @wp.kernel(module="unique", module_options={"enable_backward": False})
    def poses_to_matrices(
        positions: wp.array4d[position],
        orientations: wp.array4d[orientation],  # quaternions, or the first columns of rotation matrices
        y_axes: wp.array4d[orientation],  # their second columns
        z_axes: wp.array4d[orientation],
        scales: wp.array4d[scale],  # one column for all axes, three, or nine for a matrix with shear
        scale_rows: wp.array4d[wp.int32],  # the row of scales that each matrix takes, if not its own
        origins: wp.array4d[origin],
        offsets: wp.array4d[offset],
        indices: wp.array4d[wp.int32],  # one column, or two for the halves of 64 bits
        out: wp.array3d[wp.mat44d],
        bad_index: wp.uint64,  # the address of DeviceAdapter.bad_index
    ) -> None:
        i = wp.tid()
        pose = i
        if wp.static(index_width > 0):
            at = wp.static(place["indices"])(indices, i)
            index = wp.int64(indices[at[0], at[1], at[2], index_width - 1])
            if wp.static(index_width == 2):
                index = (index << wp.int64(32)) | wp.int64(wp.uint32(indices[at[0], at[1], at[2], 0]))
            if index < wp.int64(0) or index >= wp.int64(positions.shape[0] * positions.shape[1] * positions.shape[2]):
                if index != wp.int64(-1):
                    _report(bad_index, index + wp.int64(1))
                return
            pose = int(index)

        # USD multiplies row vectors, so each row says where an axis goes, and what is applied first is on the left.
        translation = _vector(positions, wp.static(place["positions"])(positions, pose), 0)
        at = wp.static(place["orientations"])(orientations, pose)
        if wp.static(axis_width > 0):
            axes = wp.matrix_from_rows(_vector(orientations, at, 0), _vector(y_axes, at, 0), _vector(z_axes, at, 0))
        else:
            axes = _axes(orientations, at, 0, is_w_first)
        if wp.static(offset_width > 0):
            at = wp.static(place["offsets"])(offsets, i)
            translation += _vector(offsets, at, 0) @ axes
            axes = _axes(offsets, at, 3, is_w_first) @ axes
        if wp.static(origin_width > 0):
            translation += _vector(origins, wp.static(place["origins"])(origins, i), 0)
        if wp.static(row_width > 0):
            at = wp.static(place["scales"])(scales, scale_rows[0, 0, i, 0])
        elif wp.static(scale_width > 0):
            at = wp.static(place["scales"])(scales, i)
        if wp.static(scale_width == 9):
            axes = wp.matrix_from_rows(_vector(scales, at, 0), _vector(scales, at, 3), _vector(scales, at, 6)) @ axes

        matrix = wp.identity(4, wp.float64)
        for row in range(3):
            factor = wp.float64(1.0)
            if wp.static(scale_width in (1, 3)):
                factor = _number(scales, at, row % scale_width)
            for column in range(3):
                matrix[row, column] = factor * axes[row, column]
            matrix[3, row] = translation[row]
        at = wp.static(place["out"])(out, i)
        if not _store_on_gpu(out, at, matrix):
            out[at[0], at[1], at[2]] = matrix  # in Warp's own code, where tools that read a kernel can see it

    return poses_to_matrices
