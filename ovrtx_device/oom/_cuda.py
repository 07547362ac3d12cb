"""Query this process's memory use on the GPU that failed, with the CUDA driver or, as a fallback, Warp.

Nothing here initializes CUDA or creates a context, because a context takes GPU memory. Each result is stored in the
``GpuEvidence`` immediately, so that earlier results are kept if a later call hangs.
"""

from __future__ import annotations

import importlib
import sys
import uuid
from dataclasses import dataclass, field
from typing import Any

import warp as wp

from ovrtx_device.oom._failure import warp_runtime
from ovrtx_device.oom._host import reserved_ranges

_PAGE = 2 * 1024**2
_SAMPLES = 20_000


@dataclass
class Pool:
    handle: int | None = None
    used_bytes: int | None = None
    reserved_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    release_threshold_bytes: int | None = None


@dataclass
class GpuEvidence:
    source: str | None = None
    current_context: int | None = None  # of the failing thread; 0 if it has none
    in_use: bool | None = None  # whether this process has a context on any GPU
    ordinal: int | None = None
    name: str | None = None
    uuid: str | None = None
    has_context: bool | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    pools: dict[str, Pool] = field(default_factory=dict)
    torch_bytes: int | None = None
    mapped_bytes: int | None = None  # an estimate of all the CUDA allocations of this process
    errors: dict[str, str] = field(default_factory=dict)  # driver function name -> the error that it returned


class DriverQueries:
    """Queries the driver through cuda-bindings. CUDA errors are recorded in ``gpu.errors`` instead of being raised."""

    def __init__(self, gpu: GpuEvidence) -> None:
        self.api: Any = importlib.import_module("cuda.bindings.driver")
        self.api.cuDriverGetVersion()  # the first call loads the library, which is slow and may raise
        self.gpu = gpu

    def ask(self, function: str, *arguments: object) -> Any:
        status, *values = getattr(self.api, function)(*arguments)
        if int(status):
            self.gpu.errors[function] = status.name
            return None
        return values[0] if len(values) == 1 else values

    def read_current_context(self) -> None:
        """Call this on the thread that failed, since each thread has its own current context."""
        context = self.ask("cuCtxGetCurrent")
        self.gpu.source = "cuda-bindings"
        self.gpu.current_context = None if context is None else int(context)

    def read_gpu(self) -> None:
        """Fill in the other fields of ``self.gpu``. This changes the current context, so run it on its own thread."""
        gpu = self.gpu
        current = None
        if gpu.current_context and self.ask("cuCtxSetCurrent", self.api.CUcontext(gpu.current_context)) is not None:
            found = self.ask("cuCtxGetDevice")
            current = None if found is None else int(found)
        states = [self.ask("cuDevicePrimaryCtxGetState", index) for index in range(self.ask("cuDeviceGetCount") or 0)]
        active = [bool(state and state[1]) for state in states]
        gpu.in_use = bool(gpu.current_context) or any(active)
        if gpu.ordinal is None:
            gpu.ordinal = _only_candidate(active) if current is None else current
        if gpu.ordinal is None or (device := self.ask("cuDeviceGet", gpu.ordinal)) is None:
            return
        if name := self.ask("cuDeviceGetName", 256, device):
            gpu.name = name.partition(b"\0")[0].decode(errors="replace")
        if (identity := self.ask("cuDeviceGetUuid", device)) is not None:
            gpu.uuid = f"GPU-{uuid.UUID(bytes=bytes(identity.bytes))}"
        gpu.total_bytes = self.ask("cuDeviceTotalMem", device)
        if gpu.ordinal == current:
            self._read_memory(device)
        elif not active[gpu.ordinal]:
            gpu.has_context = None if states[gpu.ordinal] is None else False
        elif (primary := self.ask("cuDevicePrimaryCtxRetain", device)) is not None:
            try:
                if self.ask("cuCtxSetCurrent", primary) is not None:
                    self._read_memory(device)
            finally:
                self.ask("cuDevicePrimaryCtxRelease", device)

    def _read_memory(self, device: object) -> None:
        gpu = self.gpu
        names = ("USED_MEM_CURRENT", "RESERVED_MEM_CURRENT", "RESERVED_MEM_HIGH", "RELEASE_THRESHOLD")
        attributes = [getattr(self.api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}") for name in names]
        gpu.has_context = True
        if memory := self.ask("cuMemGetInfo"):
            gpu.free_bytes, gpu.total_bytes = memory
        for role, function in (("current", "cuDeviceGetMemPool"), ("default", "cuDeviceGetDefaultMemPool")):
            if (pool := self.ask(function, device)) is not None:
                sizes = (self.ask("cuMemPoolGetAttribute", pool, attribute) for attribute in attributes)
                gpu.pools[role] = Pool(int(pool), *(None if size is None else int(size) for size in sizes))
        gpu.torch_bytes = _held_by_torch(gpu.ordinal)
        if memory:
            gpu.mapped_bytes = self._estimate_mapped()

    def _estimate_mapped(self) -> int | None:
        """Estimate the total size of this process's CUDA allocations on the GPU, by sampling its address space.

        No driver call gives this figure, and in a container NVML often does not either.
        """
        ranges = reserved_ranges()
        if not ranges:
            return None
        pages = sum(map(len, ranges)) // _PAGE
        step = (pages // _SAMPLES | 1) * _PAGE  # an odd number of pages avoids aliasing with equal-sized allocations
        which_gpu = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        hits = 0
        for span in ranges:
            for address in range(span.start + -span.start % step, span.stop, step):
                if not int(self.api.cuMemGetAddressRange(address)[0]):
                    ordinal = self.ask("cuPointerGetAttribute", which_gpu, address)
                    if ordinal is None:
                        return None
                    hits += int(ordinal) == self.gpu.ordinal
        return hits * step


def ask_warp(gpu: GpuEvidence) -> None:
    """Fill in the fields that Warp can provide. This is the fallback when cuda-bindings is missing or fails."""
    devices = [device for device in wp.get_cuda_devices() if device.is_primary] if warp_runtime() else []
    # If GPUs exist, in_use stays unknown, because Warp does not see other libraries' contexts.
    if warp_runtime() and not devices:
        gpu.in_use = False
    if gpu.ordinal is None:
        gpu.ordinal = _only_candidate([device.has_context for device in devices])
    for device in devices:
        if device.ordinal == gpu.ordinal:
            gpu.source, gpu.name, gpu.uuid = "warp", device.name, device.uuid
            if device.has_context:
                gpu.has_context = True
                if total := device.total_memory:  # Warp returns 0 when the query fails
                    gpu.free_bytes, gpu.total_bytes = device.free_memory, total
                if device.is_mempool_supported:
                    gpu.pools["default"] = Pool(
                        used_bytes=wp.get_mempool_used_mem_current(device),
                        release_threshold_bytes=wp.get_mempool_release_threshold(device),
                    )
            gpu.torch_bytes = _held_by_torch(gpu.ordinal)


def _only_candidate(in_use: list[bool]) -> int | None:
    """Infer the GPU for an error that names none: the only GPU in use, or else the only GPU that exists."""
    candidates = [ordinal for ordinal, used in enumerate(in_use) if used or not any(in_use)]
    return candidates[0] if len(candidates) == 1 else None


def _held_by_torch(ordinal: int | None) -> int | None:
    cuda = sys.modules.get("torch.cuda")
    # torch's cudaMallocAsync back end allocates from the CUDA memory pool, which is already counted.
    if cuda is None or not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
        return None
    return int(cuda.memory_reserved(ordinal))
