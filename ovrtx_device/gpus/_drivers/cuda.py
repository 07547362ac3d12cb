"""Call the CUDA driver through ctypes. Loading the driver and listing its GPUs create no context."""

import ctypes
import functools
import sys
from typing import Any

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100


class CudaDriverError(RuntimeError):
    """A driver function failed. ``code`` is its ``CUresult``."""

    code: int


@functools.cache
def load_driver() -> ctypes.CDLL:
    """Load the driver library. Raises ``OSError`` if it is missing or fails to load."""
    return ctypes.CDLL(LIBRARY)


def call_driver(function: str, *arguments: object) -> None:
    """Call a driver function, and raise ``CudaDriverError`` if it fails. Pass handles as ``ctypes.c_void_p``."""
    if code := getattr(load_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        load_driver().cuGetErrorName(code, ctypes.byref(name))
        error = CudaDriverError(f"{function} returned {(name.value or b'an error').decode()} ({code})")
        error.code = code
        raise error


def count_gpus() -> int:
    """Initialize the driver, and count the GPUs that are visible to this process."""
    count = ctypes.c_int()
    try:
        call_driver("cuInit", 0)
        call_driver("cuDeviceGetCount", ctypes.pointer(count))
    except CudaDriverError as error:
        if error.code != _NO_DEVICE:
            raise
    return count.value


def probe() -> dict[str, Any]:
    number = ctypes.c_int()
    load_driver().cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None
    try:
        return {"version": version, "entries": [_entry(index) for index in range(count_gpus())]}
    except CudaDriverError as error:
        return {"version": version, "status": "failed", "detail": str(error)}


def _entry(index: int) -> dict[str, Any]:
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid, pci = (ctypes.create_string_buffer(size) for size in (256, 16, 32))
    call_driver("cuDeviceGet", ctypes.byref(device), index)
    call_driver("cuDeviceGetName", name, len(name), device)
    # Warp also uses version 2 of this call. Version 1 returns the parent GPU's UUID for a MIG instance.
    call_driver("cuDeviceGetUuid_v2", uuid, device)
    call_driver("cuDeviceGetPCIBusId", pci, len(pci), device)
    call_driver("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    label = name.value.decode(errors="replace")
    return {"index": index, "name": label, "uuid": uuid.raw.hex(), "pci": pci.value.decode(), "memory": memory.value}
