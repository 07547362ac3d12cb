"""Recognize allocation failures among exceptions, and parse the requested size and the device from them.

Exceptions are matched by class name and message, so this module imports none of the libraries that raise them.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_WARP_ALLOCATION = re.compile(r"Failed to allocate (\d+) bytes (?:with \w+ )?on device '([^']*)'")
_WARP_SET_UP = re.compile(r"Failed to (?:load CUDA module|acquire primary context|create (?:stream|event))")
_CUDA = re.compile(
    r"CUDA out of memory|CUDA (?:driver )?error(?: 2)?: out of memory|CUDA_ERROR_OUT_OF_MEMORY|"
    r"cudaErrorMemoryAllocation|CU[A-Z]+_STATUS_ALLOC_FAILED|CUDA staging allocation failed .*error=(?:2\b|out of mem)"
)
_TORCH_HOST = re.compile(r"DefaultCPUAllocator: (?:can't allocate|not enough) memory")
# A queued ovstage operation that runs out of memory has the generic code OP_FAILED, so its message must be matched.
_OVSTAGE = re.compile(
    r"^OUT_OF_MEMORY\b|out of memory|failed to allocate|(?<!staging )allocation failed|bad_alloc", re.IGNORECASE
)
_OVSTAGE_GPU = re.compile(r"allocate (?:CUDA|device) memory")
_OVSTAGE_HOST = re.compile(r"allocate (?:CPU|system) memory|bad_alloc")
_OTHER_CAUSE = re.compile(r"illegal memory access|Failed to allocate memory during graph capture")
_SIZE = re.compile(r"(?:allocate|allocating|Requested\s*:) (\d[\d,]*(?:\.\d*)?) (bytes|[KMGTPE]iB)|\(bytes=(\d+)")
_ORDINAL = re.compile(r"(?:\bGPU |on device |device(?:_id)?=)(\d+)\b")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_LIBRARIES = {"cuda", "cupy", "cupy_backends", "ovstage", "torch"}

_OUT_OF_MEMORY = 2
# CUDA error codes with other causes: no driver, no device, a kernel fault, or a call forbidden during graph capture.
_NOT_MEMORY = {35, 100, *range(700, 720), *range(900, 911)}


@dataclass(frozen=True)
class Failure:
    """One failed allocation. A field is ``None`` if the error does not give that information."""

    type: str
    message: str
    memory: str | None  # "gpu" or "host"
    requested_bytes: int | None = None
    ordinal: int | None = None
    native_error: str | None = None


def linked_exceptions(error: BaseException) -> Iterator[BaseException]:
    """Yield ``error`` and, recursively, its causes, its contexts (even suppressed ones) and its group members."""
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        link = waiting.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            waiting += [link.__context__, link.__cause__, *reversed(members)]


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def warp_runtime() -> Any:
    """Return Warp's runtime, or ``None`` if Warp is not initialized. Warp's public API would initialize it."""
    return getattr(sys.modules.get("warp._src.context"), "runtime", None)


def find_failure(error: BaseException) -> Failure | None:
    """Find an allocation failure in ``error`` or its linked exceptions, preferring the first that gives a size."""
    failures = filter(None, map(as_allocation_failure, linked_exceptions(error)))
    return min(failures, key=lambda failure: failure.requested_bytes is None, default=None)


def as_allocation_failure(error: BaseException) -> Failure | None:
    """Parse ``error`` itself as an allocation failure, ignoring its linked exceptions."""
    kind, message = type(error), message_of(error)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    libraries = _LIBRARIES & {package for package, _ in classes}
    # Check the type, to exclude an assertion or a pytest skip that only quotes an out-of-memory message.
    if not (libraries or kind is Exception or isinstance(error, RuntimeError | MemoryError)):
        return None
    if _OTHER_CAUSE.search(message):
        return None

    if asked := _WARP_ALLOCATION.search(message):
        native, code = _warp_native_error(error)
        if code in _NOT_MEMORY:
            return None
        memory = "host" if asked[2] == "cpu" else "gpu"
        return Failure(name, message, memory, int(asked[1]), _warp_ordinal(asked[2]), native)
    if _WARP_SET_UP.match(message):
        native, code = _warp_native_error(error)
        return Failure(name, message, "gpu", native_error=native) if code == _OUT_OF_MEMORY else None

    size = _size_in(message)
    from_stage = "ovstage" in libraries
    out_of_gpu_memory = classes & {("torch", "OutOfMemoryError"), ("cupy", "OutOfMemoryError")}
    if out_of_gpu_memory or _CUDA.search(message) or (from_stage and _OVSTAGE_GPU.search(message)):
        ordinal = _ORDINAL.search(message)
        return Failure(name, message, "gpu", size, int(ordinal[1]) if ordinal else None)
    if isinstance(error, MemoryError) or _TORCH_HOST.search(message) or (from_stage and _OVSTAGE_HOST.search(message)):
        return Failure(name, message, "host", size)
    if from_stage and _OVSTAGE.search(message):
        return Failure(name, message, None, size)
    return None


def _warp_native_error(error: BaseException) -> tuple[str | None, int | None]:
    """Return the text and code of the CUDA error that caused a Warp exception.

    Warp raises the same message whenever an allocator returns a null pointer, whatever the cause.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    runtime = warp_runtime()
    if runtime is None or not frames or not frames[-1].f_globals.get("__name__", "").startswith("warp."):
        return None, None
    if frames[-1].f_code.co_qualname.startswith("CpuDefaultAllocator."):
        return None, None  # a failed malloc does not set Warp's last error, which would be stale
    native = runtime.get_error_string()
    code = re.match(r"Warp CUDA error (\d+)", native)
    return native or None, int(code[1]) if code else None


def _warp_ordinal(alias: str) -> int | None:
    device = getattr(warp_runtime(), "device_map", {}).get(alias)
    if device is not None:
        return int(device.ordinal) if device.is_cuda else None
    index = re.match(r"cuda:(\d+)", alias)
    return int(index[1]) if index else None


def _size_in(message: str) -> int | None:
    size = _SIZE.search(message)
    if size is None:
        return None
    whole, _, fraction = (size[1] or size[3]).replace(",", "").partition(".")
    unit: int = 1024 ** _UNITS.index(size[2] or "bytes")
    return int(whole) * unit + round(float(f"0.{fraction}") * unit)


def format_bytes(size: int | None) -> str:
    if size is None:
        return "unknown"
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_UNITS[power]}" if power else f"{size} bytes"
