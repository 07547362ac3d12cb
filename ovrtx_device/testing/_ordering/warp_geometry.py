"""Tracks Warp's meshes, BVHs, hash grids and volumes, and the GPU memory that each id refers to."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ovrtx_device.testing._ordering.accesses import View

CREATES = re.compile(r"(mesh|bvh|hash_grid|volume)_(create|(index_)?from_\w+)_device")
DESTROYS = re.compile(r"(mesh|bvh|hash_grid|volume)_destroy_device")
"""Native call names, without ``wp_``. ``CREATES`` calls return an id, and ``DESTROYS`` calls take it first."""

_KINDS = {"mesh": "mesh", "bvh": "BVH", "hash_grid": "hash grid", "volume": "volume"}


@dataclass
class Geometry:
    kind: str
    own: View
    """The memory that Warp allocated for it. It starts at the id, and its first byte stands for a whole tree."""
    arrays: dict[str, View] = field(default_factory=dict)
    """The caller's arrays that it refers to."""
    queries_read_arrays: bool = True

    def replace_array(self, name: str, args: Sequence[Any]) -> None:
        """Update ``arrays`` if the native call replaces a mesh's points or velocities."""
        if found := re.fullmatch(r"mesh_set_(\w+)_device", name):
            self.arrays[found[1]] = view_of(args[1], 12)


def created_geometry(name: str, args: Sequence[Any], new_id: int, core: Any) -> Geometry:
    """Describe the result of a call that matches ``CREATES``. ``core`` is Warp's native library."""
    kind = next(kind for prefix, kind in _KINDS.items() if name.startswith(prefix))
    size = ctypes.c_uint64(1)
    if kind == "volume":
        core.wp_volume_get_buffer_info(new_id, ctypes.byref(ctypes.c_void_p()), ctypes.byref(size))
    # A BVH leaf with one item stores that item's bounds, so queries do not read the caller's arrays.
    return Geometry(kind, View.of_bytes(new_id, size.value), given_arrays(name, args), kind != "BVH" or args[6] > 1)


def given_arrays(name: str, args: Sequence[Any]) -> dict[str, View]:
    """The arrays that a new mesh or BVH keeps referring to after the call."""
    if name == "mesh_create_device":
        return {"points": view_of(args[1], 12), "velocities": view_of(args[2], 12), "indices": view_of(args[3], 4)}
    if name == "bvh_create_device":
        return {"lowers": items(args[1], args[3], 12), "uppers": items(args[2], args[3], 12)}
    return {}


def view_of(array: Any, item_size: int) -> View:
    """The bytes of an ``array_t``, the form in which Warp passes an array to native code."""
    return View(array.data, tuple(array.shape[: array.ndim]), tuple(array.strides[: array.ndim]), item_size)


def items(pointer: Any, count: int, size: int, stride: int | None = None) -> View:
    return View(address_of(pointer), (count,), (size if stride is None else stride,), size)


def address_of(pointer: Any) -> int:
    """Warp passes addresses as integers, as ``None`` and as ctypes pointers."""
    return pointer if isinstance(pointer, int) else ctypes.cast(pointer, ctypes.c_void_p).value or 0
