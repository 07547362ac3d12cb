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
def move(out: wp.array[wp.mat44d], x: float):
    matrix = wp.identity(4, dtype=wp.float64)
    matrix[3, 0] = wp.float64(x)
    out[wp.tid()] = matrix


@wp.kernel
def copy_image(source: wp.array3d[wp.uint8], out: wp.array3d[wp.uint8]):
    row, column, channel = wp.tid()
    out[row, column, channel] = source[row, column, channel]


@wp.kernel
def subtract(total: wp.array[float]):
    total[0] -= 2.0


@wp.kernel
def raise_to(total: wp.array[float], value: float):
    wp.atomic_max(total, 0, value)


@wp.kernel
def exchange(total: wp.array[float]):
    wp.atomic_exch(total, 0, 9.0)


@wp.kernel
def add_and_raise(total: wp.array[float]):
    wp.atomic_add(total, 0, 1.0)
    wp.atomic_max(total, 0, 5.0)


@wp.kernel
def fill_at_pointer(pointer: wp.uint64, value: float):
    out = wp.array(ptr=pointer, shape=(4,), dtype=float)
    out[wp.tid()] = value


@wp.kernel
def fill_past_pointer(pointer: wp.uint64, offset: wp.uint64):
    out = wp.array(ptr=pointer + offset, shape=(4,), dtype=float)
    out[wp.tid()] = 3.0


@wp.kernel
def load_at_pointer(pointer: wp.uint64, out: wp.array[float]):
    source = wp.array(ptr=pointer, shape=(4,), dtype=float)
    out[wp.tid()] = source[wp.tid()]


@wp.kernel
def keep_number(number: wp.uint64, out: wp.array[wp.uint64]):
    out[0] = number


@wp.kernel
def sum_pairs(pairs: wp.array[Pair], out: wp.array[float]):
    i = wp.tid()
    out[i] = pairs[i].source[0]


@wp.kernel
def mesh_height(mesh: wp.uint64, out: wp.array[float]):
    out[0] = wp.mesh_query_ray(mesh, wp.vec3(0.2, 0.2, 0.0), wp.vec3(0.0, 0.0, 1.0), 100.0).t


@wp.kernel
def first_corners(meshes: wp.array[wp.uint64], out: wp.array[float]):
    out[wp.tid()] = wp.mesh_get_point(meshes[wp.tid()], 0)[2]


@wp.kernel
def count_boxes(bvh: wp.uint64, out: wp.array[float]):
    query = wp.bvh_query_aabb(bvh, wp.vec3(-0.5), wp.vec3(1.5))
    box = int(0)  # noqa: RUF046, UP018
    while wp.bvh_query_next(query, box):
        out[0] += 1.0


@wp.kernel
def count_neighbours(grid: wp.uint64, out: wp.array[float]):
    for _ in wp.hash_grid_query(grid, wp.vec3(1.0), 0.9):
        out[0] += 1.0


@wp.kernel
def load_voxel(volume: wp.uint64, out: wp.array[float]):
    out[0] = wp.volume_lookup_f(volume, 1, 1, 1)


@wp.kernel
def store_voxel(volume: wp.uint64, value: float):
    wp.volume_store_f(volume, 1, 1, 1, value)


@wp.kernel(module="unique")
def sum_rows(rows: wp.array2d[float], out: wp.array[float]):
    row = wp.tid()
    wp.tile_store(out, wp.tile_sum(wp.tile_load(rows[row], shape=4)), offset=row)


@wp.kernel(module="unique")
def sum_threads(values: wp.array[float], total: wp.array[float]):
    value = values[wp.tid()]
    wp.tile_atomic_add(total, wp.tile_sum(wp.tile(value)))


@wp.kernel(module="unique")
def sum_strided(values: wp.array[float], total: wp.array[float]):
    _, lane = wp.tid()
    part = float(0.0)  # noqa: UP018
    for i in range(lane, values.shape[0], wp.block_dim()):
        part += values[i]
    wp.tile_atomic_add(total, wp.tile_sum(wp.tile(part)))


@wp.kernel(module="unique", enable_backward=True)
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def count_down(left: wp.array[int]):
    left[0] = left[0] - 1


@wp.kernel
def count_up_to(total: wp.array[float], limit: float):
    if total[total.shape[0] - 1] < limit:
        wp.atomic_add(total, 0, 1.0)


@wp.kernel(launch_bounds=64)
def count_in_small_blocks(total: wp.array[float]):
    wp.atomic_add(total, 0, 1.0)


@wp.kernel
def append_positive(value: float, length: wp.array[int], out: wp.array[float]):
    if value > 0.0:
        first = wp.atomic_add(length, 0, 2)
        for i in range(2):
            put(out, first + i, value)
