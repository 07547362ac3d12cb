"""Moving bytes between a GPU and the host, unseen by Warp and by whoever checks the order of its work."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.gpus._drivers.cuda import call_driver
from ovrtx_device.testing._ordering.accesses import View
from ovrtx_device.testing._ordering.hand_offs import Fence
from ovrtx_device.testing._simulation.api import running_driver
from ovrtx_device.testing._simulation.driver import SimulatedDriver

_NON_BLOCKING = 1


def host_bytes(view: View) -> NDArray[np.uint8]:
    """A flat copy of host memory."""
    if view.is_empty:
        return np.empty(0, np.uint8)
    start, end = view.span
    memory = np.frombuffer(ctypes.string_at(start, end - start), np.uint8)
    return view.over(memory, start).flatten()


@dataclass(frozen=True)
class SimulatedMemory:
    """A simulated GPU's memory is the host's, and its work has always run."""

    driver: SimulatedDriver
    gpu: int

    def download(self, views: Sequence[View], fences: Sequence[Fence] = ()) -> list[NDArray[np.uint8]]:
        return [host_bytes(view) for view in views]

    def upload(self, data: NDArray[np.uint8]) -> int:
        address = self.driver.memory.allocate(max(data.size, 1), self.gpu)
        if address is None:
            raise MemoryError(f"The simulated cuda:{self.gpu} has no room for {data.size} more bytes.")
        ctypes.memmove(address, data.ctypes.data, data.size)
        return address

    def free(self, address: int) -> None:
        self.driver.memory.free(address)

    def signal(self, event: int, stream: int) -> None:
        """Nothing to do: the description of the call records the event."""


@dataclass(frozen=True)
class CudaMemory:
    """Copies block the host, on a stream that waits for no other. So a missing fence can show as stale data."""

    gpu: int

    def download(self, views: Sequence[View], fences: Sequence[Fence] = ()) -> list[NDArray[np.uint8]]:
        copies = [np.empty(view.shape[0], np.uint8) for view in views]
        with self._own_stream() as stream:
            for fence in fences:
                if fence.stream:
                    call_driver("cuStreamSynchronize", ctypes.c_void_p(fence.stream))
                if fence.event:
                    call_driver("cuEventSynchronize", ctypes.c_void_p(fence.event))
            for view, copy in zip(views, copies, strict=True):
                if copy.size:
                    call_driver("cuMemcpyDtoHAsync_v2", *_words(copy.ctypes.data, view.address, copy.size), stream)
        return copies

    def upload(self, data: NDArray[np.uint8]) -> int:
        address = ctypes.c_void_p()
        with self._own_stream() as stream:
            call_driver("cuMemAlloc_v2", ctypes.byref(address), *_words(max(data.size, 1)))
            call_driver("cuMemcpyHtoDAsync_v2", address, *_words(data.ctypes.data, data.size), stream)
        return address.value or 0

    def free(self, address: int) -> None:
        with self._current():
            call_driver("cuMemFree_v2", *_words(address))

    def signal(self, event: int, stream: int) -> None:
        with self._current():
            call_driver("cuEventRecord", *_words(event, stream))

    def _current(self) -> Any:
        return wp.get_cuda_device(self.gpu).context_guard

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[ctypes.c_void_p]:
        stream = ctypes.c_void_p()
        with self._current():
            call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
            try:
                yield stream
                call_driver("cuStreamSynchronize", stream)
            finally:
                call_driver("cuStreamDestroy_v2", stream)


def memory_of(gpu: int) -> SimulatedMemory | CudaMemory:
    driver = running_driver()
    return SimulatedMemory(driver, gpu) if driver else CudaMemory(gpu)


def _words(*values: int) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(value) for value in values]
