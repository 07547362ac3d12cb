"""The kernels of the simulation's tests, in one module so that they compile once."""

from typing import Any

import warp as wp

wp.set_module_options({"enable_backward": False})


@wp.kernel
def fill(out: wp.array[float], value: float):
    out[wp.tid()] = value


@wp.kernel
def add_one(source: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = source[i] + 1.0


@wp.kernel
def fill_from(out: wp.array[float], start: int, value: float):
    out[start + wp.tid()] = value


@wp.kernel
def count(total: wp.array[float]):
    wp.atomic_add(total, 0, 1.0)


@wp.kernel
def double(values: wp.array[Any]):
    i = wp.tid()
    values[i] = values[i] + values[i]


wp.overload(double, [wp.array[wp.int32]])
wp.overload(double, [wp.array[wp.float32]])


@wp.struct
class Pair:
    scale: wp.float64
    source: wp.array[float]
    out: wp.array[float]


@wp.func
def put(into: wp.array[float], i: int, value: float):
    into[i] = value


@wp.kernel
def scale_pair(flag: wp.uint8, pair: Pair, offset: wp.vec3):
    i = wp.tid()
    put(pair.out, i, pair.source[i] * float(pair.scale) + offset[2] + float(flag))


@wp.func_native("reinterpret_cast<float*>(out.data)[i] = source[i] + 7.0f;")
def native_add(source: wp.array[float], out: wp.array[float], i: int): ...


@wp.kernel
def add_natively(source: wp.array[float], out: wp.array[float]):
    native_add(source, out, wp.tid())


@wp.kernel
def zero_row(rows: wp.array2d[float], row_index: int):
    row = rows[row_index]
    row[wp.tid()] = 0.0


@wp.kernel
def change_a_local(points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    point = points[i]
    point[0] = 2.0
    out[i] = point[0] + point[1]


@wp.kernel
def sum_tile(values: wp.array[float], out: wp.array[float]):
    wp.tile_store(out, wp.tile_sum(wp.tile_load(values, shape=4)))


@wp.kernel
def move(out: wp.array[wp.mat44d], x: float):
    matrix = wp.identity(4, dtype=wp.float64)
    matrix[3, 0] = wp.float64(x)
    out[wp.tid()] = matrix


@wp.kernel
def copy_image(source: wp.array3d[wp.uint8], out: wp.array3d[wp.uint8]):
    row, column, channel = wp.tid()
    out[row, column, channel] = source[row, column, channel]
