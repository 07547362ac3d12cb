"""Queries the CUDA driver about contexts, allocations and streams. No query blocks or changes any state."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from ovrtx_device.gpus._drivers.cuda import call_driver, load_driver
from ovrtx_device.testing._checker.cupti import Cupti

_NON_BLOCKING = 1
_DEVICE_MEMORY = 2
# CUpointer_attribute: memory type, is managed, device ordinal, range start, range size, buffer id
_ATTRIBUTES = (ctypes.c_int * 6)(2, 8, 9, 11, 12, 7)


class Allocation(NamedTuple):
    address: int
    size: int
    gpu: int | None
    """``None`` for pinned and managed memory, which every GPU may use."""
    serial: int
    """The driver's buffer id. Unlike the address, it is never reused."""


class StreamFacts(NamedTuple):
    gpu: int
    blocking: bool


def facts_from(gpu: int, flags: int) -> StreamFacts | None:
    """Return ``None`` if ``flags`` is negative, which means that they are unknown."""
    return None if flags < 0 else StreamFacts(gpu, not flags & _NON_BLOCKING)


class Cuda:
    """The checker's queries of the CUDA driver. Use an instance from one thread at a time."""

    def __init__(self) -> None:
        self._answers = (ctypes.c_uint64 * len(_ATTRIBUTES))()
        first = ctypes.addressof(self._answers)
        self._pointers = (ctypes.c_void_p * len(_ATTRIBUTES))(*range(first, first + ctypes.sizeof(self._answers), 8))

    def cupti(self) -> Cupti:
        """Raises ``CannotListen``."""
        return Cupti()

    def current_gpu(self) -> int:
        """Return the GPU of this thread's context. With no context, return 0, which the CUDA runtime would bind."""
        gpu = ctypes.c_int()
        return 0 if load_driver().cuCtxGetDevice(ctypes.byref(gpu)) else gpu.value

    def allocation_at(self, address: int) -> Allocation | None:
        """``None`` for pageable memory, freed memory, and a graph's memory before its first launch."""
        pointer = ctypes.c_uint64(address)
        call_driver("cuPointerGetAttributes", len(_ATTRIBUTES), _ATTRIBUTES, self._pointers, pointer)
        kind, managed, gpu, start, size, serial = self._answers[:]
        return (
            Allocation(start, size, gpu if kind == _DEVICE_MEMORY and not managed else None, serial) if kind else None
        )

    def stream_facts(self, handle: int) -> StreamFacts | None:
        """``None`` for a stream that is capturing, because querying it would end the capture with an error."""
        stream, capturing, flags, context = ctypes.c_void_p(handle), ctypes.c_int(), ctypes.c_uint(), ctypes.c_void_p()
        if load_driver().cuStreamIsCapturing(stream, ctypes.byref(capturing)) or capturing.value:
            return None
        call_driver("cuStreamGetFlags", stream, ctypes.byref(flags))
        call_driver("cuStreamGetCtx", stream, ctypes.byref(context))
        call_driver("cuCtxPushCurrent_v2", context)
        try:
            return facts_from(self.current_gpu(), flags.value)
        finally:
            call_driver("cuCtxPopCurrent_v2", ctypes.byref(context))
