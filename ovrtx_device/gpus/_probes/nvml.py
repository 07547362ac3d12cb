"""The GPUs and MIG instances that NVML lists. An instance carries its parent's index."""

import contextlib
from collections.abc import Callable
from typing import Any


def probe() -> dict[str, Any]:
    try:
        import pynvml as nvml
    except ModuleNotFoundError:
        raise ImportError("nvidia-ml-py is not installed: pip install nvidia-ml-py") from None
    try:
        nvml.nvmlInit()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded) as error:
        raise OSError(str(error)) from None

    def ask(function: Callable[..., Any], *arguments: object) -> Any:
        """A GPU that is lost or forbidden, or lacks a feature, must not hide the others."""
        with contextlib.suppress(nvml.NVMLError):
            answer = function(*arguments)
            return answer.decode(errors="replace") if isinstance(answer, bytes) else answer

    def describe(index: int, handle: object) -> dict[str, Any]:
        return {
            "index": index,
            "name": ask(nvml.nvmlDeviceGetName, handle) or "",
            "uuid": ask(nvml.nvmlDeviceGetUUID, handle),
            "pci": ask(lambda: nvml.nvmlDeviceGetPciInfo(handle).busId),
            "memory": ask(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total),
        }

    entries = []
    for index in range(nvml.nvmlDeviceGetCount()):
        if (handle := ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
            entries.append({"index": index, "name": "a GPU that NVML cannot open"})
            continue
        entries.append(gpu := describe(index, handle))
        mode = ask(nvml.nvmlDeviceGetMigMode, handle)
        slots = ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) if mode and mode[0] else 0
        for slot in range(slots or 0):
            if (instance := ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is not None:
                entries.append(describe(index, instance) | {"pci": gpu["pci"], "parent": gpu["uuid"]})
    return {"version": ask(nvml.nvmlSystemGetDriverVersion), "entries": entries}
