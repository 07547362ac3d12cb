"""A graph's copy to or from a buffer that moves, and pointing it at the new address."""

from __future__ import annotations

import importlib.util
from typing import Any

import warp as wp

from ovrtx_device._core.warp_internals import executable_of, forget_executable


def is_available() -> bool:
    return all(importlib.util.find_spec(name) is not None for name in ("cuda", "cuda.bindings"))


class CopyNode:
    """The copy out of our staging buffer if ``fills``, or else into it."""

    graph: wp.Graph

    def __init__(self, fills: bool) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._end = "dst" if fills else "src"

    def capture(self, staging: wp.array, stream: Any) -> None:
        """Add the copy to the capture on ``stream``. Until ``point_at``, both of its ends are in ``staging``."""
        driver = self._driver
        size = staging.size * wp.types.type_size_in_bytes(staging.dtype)
        _check(driver.cuMemcpyAsync(staging.ptr, staging.ptr, size, stream.cuda_stream))
        info = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
        _check(info)
        (self._node,) = info[4]  # what the next captured call would depend on: the copy
        found = driver.cuGraphMemcpyNodeGetParams(self._node)
        _check(found)
        self._parameters = found[1]
        self._context = driver.CUcontext(staging.device.context)
        setattr(self._parameters, f"{self._end}MemoryType", driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED)
        setattr(self._parameters, f"{self._end}XInBytes", 0)

    def point_at(self, array: wp.array) -> str | None:
        """Aim the next launch at ``array``, and say which count that adds to. If this raises, do not launch.

        It is done even if the address is the same, because the memory there may have been freed and mapped anew.
        """
        driver, graph = self._driver, self.graph
        setattr(self._parameters, f"{self._end}Device", array.ptr)
        change = None
        if (executable := executable_of(graph)) is not None:
            result = driver.cuGraphExecMemcpyNodeSetParams(executable, self._node, self._parameters, self._context)
            if result[0] != driver.CUresult.CUDA_ERROR_INVALID_VALUE:
                _check(result)
                return "retargets"
            # The driver refuses some changes of memory class, and its executable would still use the old buffer.
            forget_executable(graph)
            _check(driver.cuGraphExecDestroy(executable))
            change = "rebuilds"
        with wp.ScopedDevice(graph.device):
            _check(driver.cuGraphMemcpyNodeSetParams(self._node, self._parameters))
        return change


def _check(result: tuple[Any, ...]) -> None:
    if int(result[0]):
        raise RuntimeError(f"The CUDA driver answered {result[0].name} ({int(result[0])}) for a graph's copy.")
