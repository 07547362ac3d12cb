"""Copies memory to the host without going through Warp, so that neither the checker nor the simulation sees it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.gpus._drivers.cuda import call_driver
from ovrtx_device.testing._ordering.accesses import View
from ovrtx_device.testing._ordering.watcher import running_watcher
from ovrtx_device.testing._simulation.running import running_driver

_NON_BLOCKING = 1


def host_bytes(view: View) -> NDArray[np.uint8]:
    """A flat copy of host memory."""
    if view.is_empty:
        return np.empty(0, np.uint8)
    start, end = view.span
    memory = np.frombuffer(ctypes.string_at(start, end - start), np.uint8)
    return view.over(memory, start).flatten()


def download(views: Sequence[View], gpu: int | None) -> list[NDArray[np.uint8]]:
    """Flat copies of memory on ``gpu``, or on the host. On a real GPU it blocks, and waits for no other stream."""
    if gpu is None or running_driver():  # simulated GPU memory is host memory, and its work has already run
        return [host_bytes(view) for view in views]
    copies, stream = [np.empty(view.shape[0], np.uint8) for view in views], ctypes.c_void_p()
    watcher = running_watcher()
    with wp.get_cuda_device(gpu).context_guard, watcher.tracker.muted() if watcher else contextlib.nullcontext():
        call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        try:
            for view, copy in zip(views, copies, strict=True):
                if copy.size:
                    arguments = map(ctypes.c_void_p, (copy.ctypes.data, view.address, copy.size))
                    call_driver("cuMemcpyDtoHAsync_v2", *arguments, stream)
            call_driver("cuStreamSynchronize", stream)
        finally:
            call_driver("cuStreamDestroy_v2", stream)
    return copies
