"""Graph nodes that copy between a staging buffer and an array, and can be retargeted when the array moves."""

from __future__ import annotations

import importlib.util
from typing import Any

import warp as wp

from ovrtx_device._core.warp_internals import executable_of, forget_executable


def is_available() -> bool:
    return all(importlib.util.find_spec(name) is not None for name in ("cuda", "cuda.bindings"))


class CopyNodes:
    """The node that copies an array into ``staging`` and, if ``fills`` is true, the node that copies it back."""

    graph: wp.Graph

    def __init__(self, staging: wp.array, fills: bool) -> None:
        from cuda.bindings import driver

        self._driver, self._staging, self.fills = driver, staging, fills
        # Each node, its parameters, and the name of the address field to retarget.
        self._nodes: list[tuple[Any, Any, str]] = []

    def capture_copy_in(self, stream: Any) -> None:
        self._capture(stream, "src")

    def capture_copy_out(self, stream: Any) -> None:
        if self.fills:
            self._capture(stream, "dst")

    def point_at(self, array: wp.array) -> str | None:
        """Point the next launch at ``array``. Returns the ``GraphCounts`` field to increment, if any.

        The nodes are updated even if the address is the same, because the memory there may have been freed and mapped
        again. If this raises, do not launch the graph.
        """
        driver, graph = self._driver, self.graph
        for _, parameters, moving in self._nodes:
            setattr(parameters, moving, array.ptr)
        change = None
        if (executable := executable_of(graph)) is not None:
            if self._update(executable):
                return "retargets"
            # The driver refuses some changes of memory class, and its executable would still use the old buffer.
            forget_executable(graph)
            _check(driver.cuGraphExecDestroy(executable))
            change = "rebuilds"
        with wp.ScopedDevice(graph.device):
            for node, parameters, _ in self._nodes:
                _check(driver.cuGraphMemcpyNodeSetParams(node, parameters))
        return change

    def _update(self, executable: int) -> bool:
        """Set the new address in the graph's executable, and return whether the driver accepted it."""
        for node, parameters, _ in self._nodes:
            result = self._driver.cuGraphExecMemcpyNodeSetParams(executable, node, parameters, self._context)
            if result[0]:
                if result[0] == self._driver.CUresult.CUDA_ERROR_INVALID_VALUE:
                    return False
                _check(result)
        return True

    def _capture(self, stream: Any, moving_end: str) -> None:
        """Add a copy to the capture on ``stream``. Until ``point_at``, both of its ends are in the staging buffer."""
        driver, staging = self._driver, self._staging
        size = staging.size * wp.types.type_size_in_bytes(staging.dtype)
        _check(driver.cuMemcpyAsync(staging.ptr, staging.ptr, size, stream.cuda_stream))
        info = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
        _check(info)
        (node,) = info[4]  # what the next captured call would depend on: the copy
        found = driver.cuGraphMemcpyNodeGetParams(node)
        _check(found)
        parameters = found[1]
        setattr(parameters, f"{moving_end}MemoryType", driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED)
        setattr(parameters, f"{moving_end}XInBytes", 0)
        self._context = driver.CUcontext(staging.device.context)
        self._nodes.append((node, parameters, f"{moving_end}Device"))


def _check(result: tuple[Any, ...]) -> None:
    if int(result[0]):
        raise RuntimeError(f"The CUDA driver returned {result[0].name} ({int(result[0])}) for a graph's copy.")
