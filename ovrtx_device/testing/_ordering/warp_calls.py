"""Describes the memory that Warp's native calls read and write, except for kernel launches.

Each of these calls works on the current stream of its GPU. No memory is read here.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from ovrtx_device.testing._ordering.accesses import Use, View
from ovrtx_device.testing._ordering.warp_geometry import address_of, given_arrays, items, view_of
from ovrtx_device.testing._ordering.warp_kernels import WarpMemory, array_uses

_SCALAR_SIZES = {"int": 4, "uint": 4, "float": 4, "int64": 8, "uint64": 8, "double": 8}
_GRID_POINT_SIZES = (6, 12, 24)  # by the hash grid's type id
_TAKES_A_CONTEXT = re.compile(r"mem(set|tile)_|array_(fill|copy)_device|.*_create_|volume_(index_)?from_")
_TAKES_AN_ID = re.compile(r"mesh_|bvh_|hash_grid_|volume_")

_Touched = tuple[Sequence[View], Sequence[View]]  # what is read, and what is written


class NativeCall:
    """One of Warp's native functions that does work on a GPU."""

    def __init__(self, name: str, by: str, describe: Callable[..., Any], *groups: str) -> None:
        self.name, self.by, self._describe, self._groups = name, by, describe, groups
        self.takes_context = bool(_TAKES_A_CONTEXT.match(name))
        self.takes_id = not self.takes_context and bool(_TAKES_AN_ID.match(name))
        """Whether the first argument is a geometry's id. With neither an id nor a context, the current GPU is used."""

    def uses(self, memory: WarpMemory, args: Sequence[Any]) -> list[Use]:
        touched = self._describe(self, memory, *self._groups, *args)
        if isinstance(touched, list):
            return touched
        read, written = touched
        return [Use(view, self.by, reads=True) for view in read] + [Use(view, self.by, writes=True) for view in written]


def contiguous_copy_uses(target: int, source: int, size: int, *, anywhere: bool) -> list[Use]:
    return [
        Use(View.of_bytes(source, size), "a copy", reads=True, anywhere=anywhere),
        Use(View.of_bytes(target, size), "a copy", writes=True, anywhere=anywhere),
    ]


def copies_of_batch(targets: Any, sources: Any, sizes: Any, count: int) -> list[tuple[int, ...]]:
    """The target, source and size of each copy in a call of ``wp_memcpy_batch``."""
    columns = [(ctypes.c_size_t * count).from_address(address_of(column)) for column in (targets, sources, sizes)]
    return list(zip(*columns, strict=True))


@functools.cache
def native_call(name: str) -> NativeCall | None:
    """The description of the native function ``wp_<name>``, if it has one."""
    for pattern, by, describe in _CALLS:
        if found := re.fullmatch(f"{pattern}_device", name):
            return NativeCall(name, by, describe, *found.groups())
    return None


def copy_uses(target: Any, source: Any, item_size: int) -> list[Use]:
    """The uses of a copy between arrays that are strided or indexed."""
    read = array_uses(source.contents, item_size, "a copy", reads=True)
    return read + array_uses(target.contents, item_size, "a copy", writes=True)


def _memset(call: NativeCall, memory: WarpMemory, context: int, ptr: int, value: int, size: int, *_: Any) -> _Touched:
    return [], [View.of_bytes(ptr, size)]


def _memtile(call: NativeCall, memory: WarpMemory, context: int, ptr: int, value: Any, size: int, n: int) -> _Touched:
    return [], [View.of_bytes(ptr, size * n)]


def _fill(call: NativeCall, memory: WarpMemory, context: int, array: Any, *rest: Any) -> list[Use]:
    return array_uses(array.contents, rest[-1], call.by, writes=True)


def _copy(call: NativeCall, memory: WarpMemory, context: int, target: Any, source: Any, *rest: int) -> list[Use]:
    return copy_uses(target, source, rest[-1])


def _sum(call: NativeCall, memory: WarpMemory, scalar: str, *args: int) -> _Touched:
    values, out, count, stride, length = args
    size = _SCALAR_SIZES[scalar] * length
    return [items(values, count, size, stride)], [items(out, 1, size)]


def _inner(call: NativeCall, memory: WarpMemory, scalar: str, *args: int) -> _Touched:
    a, b, out, count, a_stride, b_stride, length = args
    size = _SCALAR_SIZES[scalar]
    return [items(a, count, size * length, a_stride), items(b, count, size * length, b_stride)], [items(out, 1, size)]


def _scan(call: NativeCall, memory: WarpMemory, scalar: str, *args: int) -> _Touched:
    values, out, count, in_stride, out_stride, length, _, *scratch = args
    size = _SCALAR_SIZES[scalar] * length
    written = [items(out, count, size, out_stride), *([View.of_bytes(*scratch)] if scratch else [])]
    return [items(values, count, size, in_stride)], written


def _sort(call: NativeCall, memory: WarpMemory, scalar: str, keys: int, values: int, n: int, *rest: int) -> _Touched:
    return [], [items(keys, 2 * n, _SCALAR_SIZES[scalar]), items(values, 2 * n, rest[-1])]  # half of each is scratch


def _segmented_sort(call: NativeCall, memory: WarpMemory, *args: int) -> _Touched:
    keys, values, count, starts, ends, segments = args
    return [items(starts, segments, 4), items(ends, segments, 4)], [items(p, 2 * count, 4) for p in (keys, values)]


def _run_lengths(call: NativeCall, memory: WarpMemory, *args: int) -> _Touched:
    values, run_values, run_lengths, run_count, count = args
    return [items(values, count, 4)], [
        items(run_values, count, 4),
        items(run_lengths, count, 4),
        items(run_count, 1, 4),
    ]


def _sparse(call: NativeCall, memory: WarpMemory, name: str, *args: Any) -> list[Use]:
    """The array lengths are in GPU memory, so each array counts as a bare pointer. Outputs follow the inputs."""
    first_output = {"transpose": 6, "matrix_from_triplets": 11}.get(name, 0)
    kept = (13, 14, 15) if name == "matrix_from_triplets" and args[10] else (14,)  # a masked topology is an input
    uses = []
    for index, arg in enumerate(args):
        if isinstance(arg, ctypes._Pointer | ctypes.c_void_p) and memory.buffers.find(address_of(arg)):
            is_output = index >= first_output and index not in kept
            uses += memory.pointer_uses(address_of(arg), call.by, reads=not is_output, writes=is_output)
    return uses


def _create(call: NativeCall, memory: WarpMemory, *args: Any) -> _Touched:
    arrays = given_arrays(call.name, args)
    return [view for name, view in arrays.items() if name != "velocities"], []


def _refit(call: NativeCall, memory: WarpMemory, geometry_id: int, points: Any = None) -> _Touched:
    geometry = memory.geometries[geometry_id]
    arrays = geometry.arrays | ({} if points is None else {"points": view_of(points, 12)})
    return [view for name, view in arrays.items() if name != "velocities"], [geometry.own]


def _change(call: NativeCall, memory: WarpMemory, geometry_id: int, *_: Any) -> _Touched:
    return [], [memory.geometries[geometry_id].own]


def _build_grid(call: NativeCall, memory: WarpMemory, grid_id: int, type_id: int, *args: Any) -> _Touched:
    given = zip(args[1:], (_GRID_POINT_SIZES[type_id], 4), strict=True)
    return [view_of(array._obj, size) for array, size in given if array], [memory.geometries[grid_id].own]


def _load_volume(call: NativeCall, memory: WarpMemory, context: int, data: Any, size: int, *_: bool) -> _Touched:
    return [View.of_bytes(address_of(data), size)], []


def _build_volume(call: NativeCall, memory: WarpMemory, first: int, points: Any, count: int, *rest: Any) -> _Touched:
    mask, status = rest[0], rest[-1]
    rebuilt = [memory.geometries[first].own] if call.takes_id else []
    return [items(points, count, 12), items(mask, count, 4)], [*rebuilt, items(status, 1, 4)]


def _list_voxels(call: NativeCall, memory: WarpMemory, volume_id: int, out: int) -> list[Use]:
    return [Use(memory.geometries[volume_id].own, call.by, reads=True), *memory.pointer_uses(out, call.by, writes=True)]


_CALLS: list[tuple[str, str, Callable[..., Any]]] = [
    ("memset", "a fill", _memset),
    ("memtile", "a fill", _memtile),
    ("array_fill", "a fill", _fill),
    ("array_copy", "a copy", _copy),
    ("array_sum_(float|double)", "wp.utils.array_sum", _sum),
    ("array_inner_(float|double)", "wp.utils.array_inner", _inner),
    ("array_scan_(int|int64|float|double)", "wp.utils.array_scan", _scan),
    ("radix_sort_pairs_(u?int|u?int64|float|double)", "wp.utils.radix_sort_pairs", _sort),
    ("segmented_sort_pairs_(?:int|float)", "wp.utils.segmented_sort_pairs", _segmented_sort),
    ("runlength_encode_int", "wp.utils.runlength_encode", _run_lengths),
    ("bsr_(matrix_from_triplets|transpose|compress_inplace)", "wp.sparse", _sparse),
    ("mesh_create", "wp.Mesh", _create),
    ("mesh_(?:refit|set_points)", "wp.Mesh.refit", _refit),
    ("mesh_set_velocities", "wp.Mesh.velocities", _change),
    ("bvh_create", "wp.Bvh", _create),
    ("bvh_refit", "wp.Bvh.refit", _refit),
    ("bvh_rebuild", "wp.Bvh.rebuild", _refit),
    ("hash_grid_create", "wp.HashGrid", _create),
    ("hash_grid_reserve", "wp.HashGrid.reserve", _change),
    ("hash_grid_update", "wp.HashGrid.build", _build_grid),
    ("volume_create", "wp.Volume", _load_volume),
    ("volume_(?:index_)?from_(?:tiles|active_voxels)", "wp.Volume.allocate", _build_volume),
    ("volume_(?:index_)?rebuild_from_(?:tiles|active_voxels)", "wp.Volume.rebuild", _build_volume),
    ("volume_get_tiles", "wp.Volume.get_tiles", _list_voxels),
    ("volume_get_voxels", "wp.Volume.get_voxels", _list_voxels),
]
