"""Runs Warp's native ``*_device`` functions (fills, sorts, scans, meshes and so on) with their ``*_host`` twins."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

from warp._src import fabric

from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.warp_calls import NativeCall
from ovrtx_device.testing._ordering.warp_geometry import CREATES, address_of, created_geometry
from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.graphs import Work

# BVH constructors. The CPU lacks LBVH. Using SAH instead changes a tree's shape, but not a query's hits.
_SAH, _LBVH = 0, 2
_CONSTRUCTOR_AT = {"mesh_create_device": 6, "bvh_create_device": 3}
_HOST_ARGUMENT_COUNTS = {"memset": 3, "array_scan": 7}
_FILL_VALUE_AT = {"memtile_device": 2, "array_fill_device": 3}


class HostTwins:
    def __init__(self, real: Any, driver: SimulatedDriver) -> None:
        self._real, self._driver, self._geometries = real, driver, driver.warp_memory.geometries
        self._bvh_constructors: dict[int, int] = {}
        # By id, the destructor of each volume that aliases a caller's array.
        self._aliases: dict[int, Callable[[], object]] = {}

    def call(self, call: NativeCall, *args: Any) -> int:
        driver = self._driver
        if call.takes_id and args[0] not in self._geometries:
            driver.tracker.findings.not_modelled(f"{call.by} on a real GPU, or on a GPU of an earlier simulation")
        if any(_is_fabric(arg) for arg in args):
            driver.tracker.findings.not_modelled("Fabric arrays")
        stream = self._stream_for(call, args)
        if CREATES.fullmatch(call.name):
            return self._create(call, args, stream)
        values = list(args)
        if (at := _FILL_VALUE_AT.get(call.name)) is not None:  # copy the value, since the caller may change it
            values[at] = ctypes.string_at(args[at], args[at + 1])
        host = self._twin(call, values)

        def run() -> None:
            host()
            if call.takes_id:
                self._geometries[args[0]].replace_array(call.name, args)

        def uses() -> Any:
            # If the geometry was destroyed before this replay, a use of its id reports that.
            if call.takes_id and args[0] not in self._geometries:
                return driver.warp_memory.pointer_uses(args[0], call.by, writes=True)
            return call.uses(driver.warp_memory, args)

        def frozen() -> dict[str, object]:
            numbers = [value for value in values if isinstance(value, int | float | bytes)]
            return {"the memory": [use.view for use in uses()], "a value": numbers}

        driver.submit(stream, Work(call.by, uses, run, frozen))
        if call.name.startswith("bsr_") and isinstance(args[-1], int) and driver.is_event(args[-1]):
            driver.record_event(driver.event(args[-1]), stream)  # older versions of Warp pass an event to record
        return 1

    def destroy(self, geometry_id: int, *_: object) -> None:
        del self._geometries[geometry_id]
        self._bvh_constructors.pop(geometry_id, None)
        if geometry_id in self._aliases:
            self._aliases.pop(geometry_id)()
        else:
            self._driver.memory.free(geometry_id)

    def _stream_for(self, call: NativeCall, args: tuple[Any, ...]) -> Stream:
        driver = self._driver
        if call.takes_context:
            return driver.current_stream(driver.bind(args[0]))
        owner = driver.tracker.buffers.find(args[0]) if call.takes_id else None
        return driver.current_stream(driver.current_gpu() if owner is None or owner.gpu is None else owner.gpu)

    def _twin(self, call: NativeCall, args: list[Any]) -> Any:
        args = args[call.takes_context :]
        for prefix, count in _HOST_ARGUMENT_COUNTS.items():
            args = args[:count] if call.name.startswith(prefix) else args
        if (at := _CONSTRUCTOR_AT.get(call.name)) is not None and args[at] == _LBVH:
            args[at] = _SAH
        if call.name == "bvh_rebuild_device":
            args.append(min(self._bvh_constructors[args[0]], _SAH))
        return functools.partial(getattr(self._real, f"wp_{call.name.removesuffix('device')}host"), *args)

    def _create(self, call: NativeCall, args: tuple[Any, ...], stream: Stream) -> int:
        driver, kind = self._driver, next(k for k in ("mesh", "bvh", "hash_grid", "volume") if call.name.startswith(k))
        if driver.captures.of(stream):
            driver.tracker.findings.not_modelled(f"{call.by} during a graph capture")
        made: list[int] = []
        twin = self._twin(call, list(args))
        driver.submit(stream, Work(call.by, lambda: call.uses(driver.warp_memory, args), lambda: made.append(twin())))
        if not (new_id := made[0]):
            return 0
        geometry = self._geometries[new_id] = created_geometry(call.name, args, new_id, self._real)
        grid_type = args[1:2] if kind == "hash_grid" else ()
        release = functools.partial(getattr(self._real, f"wp_{kind}_destroy_host"), new_id, *grid_type)
        if kind == "bvh":
            self._bvh_constructors[new_id] = args[_CONSTRUCTOR_AT[call.name] + 1]
        if kind == "volume" and new_id == address_of(args[1]):
            self._aliases[new_id] = weakref.finalize(self, release)
        else:
            driver.memory.adopt(geometry.own, stream, release)
            driver.tracker.describe(new_id, f"the {geometry.kind} with id {new_id:#x}")
        if kind == "volume":
            driver.finish(stream)  # Warp reads the grid's header back
        return new_id


def _is_fabric(argument: Any) -> bool:
    return isinstance(argument, ctypes._Pointer) and issubclass(
        argument._type_, fabric.fabricarray_t | fabric.indexedfabricarray_t
    )
