"""Stands in for the calls of ``cuda.bindings.driver`` with which ``ovrtx_device.graphs`` retargets a graph's copy."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.graphs import Node


def wrap_cuda_bindings(driver: SimulatedDriver, patch: Callable[..., None]) -> None:
    if all(importlib.util.find_spec(name) is not None for name in ("cuda", "cuda.bindings")):
        module = importlib.import_module("cuda.bindings.driver")
        calls = _CopyCalls(driver, module.CUresult)
        patch(module, **{name: getattr(calls, name) for name in dir(calls) if name.startswith("cu")})


class _CopyCalls:
    def __init__(self, driver: SimulatedDriver, results: Any) -> None:
        self._driver, self._success, self._invalid = driver, results.CUDA_SUCCESS, results.CUDA_ERROR_INVALID_VALUE

    def cuMemcpyAsync(self, target: int, source: int, size: int, stream: int) -> tuple[Any]:
        self._driver.copy(self._driver.stream(int(stream)), int(target), int(source), size)
        return (self._success,)

    def cuStreamGetCaptureInfo(self, stream: int) -> tuple[Any, ...]:
        capture = self._driver.captures.of(self._driver.stream(int(stream)))
        if capture is None:
            return self._success, 0, 0, None, [], [], 0
        last = capture.graph.nodes[-1:]
        return self._success, 1, capture.graph.handle, capture.graph.handle, last, [], len(last)

    def cuGraphMemcpyNodeGetParams(self, node: Node) -> tuple[Any, ...]:
        self._driver.retargeted.add(node)
        source, target = (use.view for use in node.work.uses())
        ends = {"srcDevice": source.address, "dstDevice": target.address}
        return self._success, SimpleNamespace(**ends, WidthInBytes=source.shape[0])

    def cuGraphMemcpyNodeSetParams(self, node: Node, copy: Any) -> tuple[Any]:
        node.work = self._driver.copy_work(int(copy.dstDevice), int(copy.srcDevice), copy.WidthInBytes)
        return (self._success,)

    def cuGraphExecMemcpyNodeSetParams(self, executable: int, node: Node, copy: Any, context: Any) -> tuple[Any]:
        """CUDA refuses to move an end to another GPU, or between a GPU and the host."""
        before = [self._place_of(use.view.address) for use in node.work.uses()]
        after = [self._place_of(int(address)) for address in (copy.srcDevice, copy.dstDevice)]
        return self.cuGraphMemcpyNodeSetParams(node, copy) if before == after else (self._invalid,)

    def cuGraphExecDestroy(self, executable: int) -> tuple[Any]:
        return (self._success,)

    def _place_of(self, address: int) -> int | None:
        buffer = self._driver.tracker.buffers.find(address)
        return None if buffer is None else buffer.gpu
