"""Works out which memory a Warp kernel reads and writes, given the arguments of one launch."""

from __future__ import annotations

import ast
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray
from warp._src import codegen, context, types

from ovrtx_device.testing._ordering.accesses import BufferIndex, Use, View
from ovrtx_device.testing._ordering.kernel_source import NATIVE, Path, Source, Usage, usage_of
from ovrtx_device.testing._ordering.warp_geometry import Geometry, view_of

_ADDRESSES = range(1 << 16, 1 << 62)  # outside it, an id is a placeholder such as 0 or -1


@dataclass
class WarpMemory:
    """The known allocations and geometries, used to find what an integer or a pointer argument refers to."""

    buffers: BufferIndex
    read: Callable[[View], NDArray[np.uint8] | None] = lambda view: None
    """Returns a view's bytes, one row per element, or ``None``. It is used to follow ids and arrays inside arrays."""
    geometries: dict[int, Geometry] = field(default_factory=dict)
    """The geometries by id. The watcher adds and removes them."""

    def pointer_uses(self, address: int, by: str, **how: Any) -> list[Use]:
        """Return a pointer's uses. Only its first byte is surely used; other writes are found by comparing memory."""
        buffer = self.buffers.find(address)
        rest = View.of_bytes(address, buffer.address + buffer.size - address if buffer else 0)
        return [Use(View.of_bytes(address, 1), by, **how), Use(rest, by, exact=False, atomic=how.get("atomic"))]


def array_uses(array: Any, item_size: int, by: str, **how: Any) -> list[Use]:
    """The uses of an array as Warp passes it to native code. A Fabric array's uses cannot be seen."""
    if isinstance(array, types.indexedarray_t):
        indices = [View(ptr, (n,), (4,), 4) for ptr, n in zip(array.indices, array.shape, strict=True) if ptr]
        data = array_uses(array.data, item_size, by, **{**how, "exact": False})
        return data + [Use(view, by, reads=True) for view in indices]
    return [Use(view_of(array, item_size), by, **how)] if isinstance(array, types.array_t) else []


class KernelPlan:
    """The layout of a kernel's arguments, and what its source does with each."""

    def __init__(self, kernel: Any) -> None:
        self.name = kernel.key
        self._kinds = {arg.label: arg.type for arg in kernel.adj.args}
        members = dict(pair for name, kind in self._kinds.items() for pair in _members(kind, (name,)))
        self._arrays = {path: kind for path, kind in members.items() if types.is_array(kind)}
        self._integers = [path for path, kind in members.items() if kind in (wp.uint64, wp.int64)]
        axes = {path: kind.ndim for path, kind in self._arrays.items()} | dict.fromkeys(self._integers, 0)
        self.usage: Usage = usage_of(_source(kernel.adj), {p: n if isinstance(n, int) else 1 for p, n in axes.items()})
        self.cooperates, self._follows_integers = self.usage.cooperates, self.usage.follows_integers
        self._reads_velocities = bool(self.usage.builtins & {"mesh_get", "mesh_get_velocity", "mesh_eval_velocity"})
        self._access_modes = {path: self._access_mode(path) for path in axes}
        self.has_fabric_arrays = any("fabric" in type(kind.__ctype__()).__name__ for kind in self._arrays.values())

    def unpack(self, pointers: Any, adjoint: bool = False) -> list[Any]:
        """Copies of the arguments, and then of their adjoints, from what ``wp_cuda_launch_kernel`` receives."""
        structs, index = [layout() for layout in self.layouts[: 1 + adjoint]], 1
        for struct in structs:
            for name in self._kinds:
                member = getattr(type(struct), name)
                ctypes.memmove(ctypes.addressof(struct) + member.offset, pointers[index], member.size)
                index += 1
        return structs

    def uses(self, memory: WarpMemory, arguments: Any, adjoints: Any = None, *, only: str = "") -> list[Use]:
        """Return a launch's uses, or only those of the parameter named ``only``.

        ``arguments`` and ``adjoints`` have an attribute for each of those parameters.
        """
        uses: list[Use] = []
        name = f"kernel {self.name}" if adjoints is None else f"the adjoint of kernel {self.name}"
        for path, how in self._access_modes.items():
            if only and path[0] != only:
                continue
            value, by = functools.reduce(getattr, path, arguments), f"{name} (argument '{'.'.join(path)}')"
            primal = how if adjoints is None else {"reads": how["reads"]}  # an adjoint skips the stores
            if path not in self._arrays:
                uses += self._integer_uses(memory, path, getattr(value, "value", value), by, primal)
                continue
            dtype = self._arrays[path].dtype
            size = types.type_size_in_bytes(dtype)
            if primal.get("atomic") and _is_single(value):
                # A kernel that reads a counter while its own threads update it tolerates other updates too.
                primal = primal | {"reads": False}
            uses += array_uses(value, size, by, exact=False, **primal)
            if how["reads"] and isinstance(value, types.array_t):
                uses += self._uses_inside(memory, view_of(value, size), dtype, by)
            if adjoints is not None:
                uses += _gradient_uses(value, functools.reduce(getattr, path, adjoints), size, by, how)
        return uses

    @functools.cached_property
    def layouts(self) -> list[Any]:
        forward = [(name, _ctype(kind)) for name, kind in self._kinds.items()]
        backward = [(name, types.array_t if (name,) in self._arrays else kind) for name, kind in forward]
        return [type("Arguments", (ctypes.Structure,), {"_fields_": fields}) for fields in (forward, backward)]

    def _access_mode(self, path: Path) -> dict[str, Any]:
        operations = [operation for operation, paths in self.usage.atomics.items() if path in paths]
        stores = path in self.usage.stores
        atomic = operations[0] if len(operations) == 1 and not stores else None
        return {"reads": path in self.usage.loads, "writes": stores or bool(operations), "atomic": atomic}

    def _integer_uses(self, memory: WarpMemory, path: Path, value: int, by: str, how: dict[str, Any]) -> list[Use]:
        if not self._follows_integers or value not in _ADDRESSES:
            return []
        if geometry := memory.geometries.get(value):
            return self._geometry_uses(geometry, by, exact=False, writes=how.get("writes", False))
        if path in self.usage.addresses or memory.buffers.find(value):
            return memory.pointer_uses(value, by, **how)
        return []

    def _geometry_uses(self, geometry: Geometry, by: str, exact: bool, writes: bool = False) -> list[Use]:
        uses = [Use(geometry.own, by, reads=not writes, writes=writes, exact=exact)]
        for name, view in geometry.arrays.items():
            if geometry.queries_read_arrays and (name != "velocities" or self._reads_velocities):
                uses.append(Use(view, f"{by}, as the {geometry.kind}'s {name},", reads=True, exact=exact))
        return uses

    def _uses_inside(self, memory: WarpMemory, view: View, dtype: Any, by: str) -> list[Use]:
        """Return the uses of ids and arrays stored in an array. Some may be unused, so freed ones are skipped."""
        ids, arrays = _id_and_array_offsets(dtype)
        ids = ids if self._follows_integers and memory.geometries else []
        if not (ids or arrays) or (rows := memory.read(view)) is None:
            return []
        uses = []
        for offset in ids:
            for value in memory.geometries.keys() & rows[:, offset : offset + 8].copy().view("u8").ravel().tolist():
                uses += self._geometry_uses(memory.geometries[value], by, exact=True)
        for offset, size in arrays:
            for array in (types.array_t.from_buffer_copy(row.tobytes(), offset) for row in rows):
                if (buffer := memory.buffers.find(array.data)) and not buffer.ended:
                    uses += array_uses(array, size, f"{by}, through a struct,", reads=True, exact=False)
        return uses


def _is_single(array: Any) -> bool:
    return isinstance(array, types.array_t) and all(length == 1 for length in array.shape[: array.ndim])


def _gradient_uses(array: Any, adjoint: Any, size: int, by: str, how: dict[str, Any]) -> list[Use]:
    """An adjoint kernel adds to the gradient of a loaded array, and reads and clears that of a stored array."""
    array, adjoint = (a.data if isinstance(a, types.indexedarray_t) else a for a in (array, adjoint))
    if not isinstance(array, types.array_t):
        return []
    own = view_of(array, size)
    view = view_of(adjoint, size) if adjoint.data else View(array.grad, own.shape, own.strides, size)
    cleared = how["writes"] and not how["atomic"]
    by, atomic = f"{by}, as its gradient,", None if how["writes"] else "add"
    return [Use(view, by, reads=how["writes"], writes=how["reads"] or cleared, atomic=atomic, exact=False)]


_plans: weakref.WeakKeyDictionary[Any, KernelPlan] = weakref.WeakKeyDictionary()


def plan_of(kernel: Any) -> KernelPlan:
    if kernel not in _plans:
        _plans[kernel] = KernelPlan(kernel)
    return _plans[kernel]


def _members(kind: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(kind, codegen.Struct):
        for name, member in kind.vars.items():
            yield from _members(member.type, (*path, name))
    else:
        yield path, kind


@functools.lru_cache(256)
def _id_and_array_offsets(dtype: Any) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the offsets of possible ids in an element, and the offset and item size of each array in it."""
    ids, arrays = [], []
    for path, kind in _members(dtype, ()):
        offset, owner = 0, dtype
        for name in path:
            offset, owner = offset + getattr(owner.ctype, name).offset, owner.vars[name].type
        if kind is wp.uint64:
            ids.append(offset)
        elif types.is_array(kind) and _ctype(kind) is types.array_t:
            arrays.append((offset, types.type_size_in_bytes(kind.dtype)))
    return ids, arrays


def _ctype(kind: Any) -> Any:
    if types.is_array(kind):
        return type(kind.__ctype__())
    if isinstance(kind, codegen.Struct):
        return kind.ctype
    if issubclass(kind, wp.Texture):
        return kind._wp_ctype_
    return kind if issubclass(kind, ctypes.Array | ctypes.Structure) else getattr(kind, "_type_", ctypes.c_uint64)


def _source(adj: Any) -> Source:
    def resolve(node: ast.expr) -> list[Source] | str:
        function, path = adj.resolve_static_expression(node, eval_types=False)
        function = getattr(node, "warp_func", function)  # what wp.static(...) left in its place
        if not isinstance(function, context.Function) or function.is_builtin():
            return str(getattr(function, "key", path[-1] if path else ""))
        overloads = [*function.user_overloads.values(), *function.user_templates.values()] or [function]
        snippet = "".join(overload.native_snippet or "" for overload in overloads)
        return f"{NATIVE}:{snippet}" if snippet else [_source(overload.adj) for overload in overloads]

    return Source(adj.tree.body[0], resolve)
