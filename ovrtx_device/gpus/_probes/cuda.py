"""The GPUs that the CUDA driver shows this environment. None of these calls creates a context."""

import ctypes
import sys
from typing import Any

_NO_DEVICE = 100


def probe() -> dict[str, Any]:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    number = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None
    try:
        return {"version": version, "entries": _entries(cuda)}
    except RuntimeError as error:
        return {"version": version, "status": "failed", "detail": str(error)}


def _entries(cuda: ctypes.CDLL) -> list[dict[str, Any]]:
    def check(function: str, result: int) -> None:
        if result:
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(result, ctypes.byref(name))
            raise RuntimeError(f"{function} returned {(name.value or b'an error').decode()} ({result})")

    def call(function: str, *arguments: object) -> None:
        check(function, getattr(cuda, function)(*arguments))

    if (result := cuda.cuInit(0)) == _NO_DEVICE:
        return []
    check("cuInit", result)
    count, device, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, uuid, pci = (ctypes.create_string_buffer(size) for size in (256, 16, 32))
    call("cuDeviceGetCount", ctypes.byref(count))
    entries = []
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", uuid, device)  # like Warp; the first version gives a MIG instance its parent's
        call("cuDeviceGetPCIBusId", pci, len(pci), device)
        call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        entries.append(
            {
                "index": index,
                "name": name.value.decode(errors="replace"),
                "uuid": uuid.raw.hex(),
                "pci": pci.value.decode(),
                "memory": memory.value,
            }
        )
    return entries
