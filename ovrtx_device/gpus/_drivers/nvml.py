"""List GPUs and MIG instances with NVML, through nvidia-ml-py."""

from collections.abc import Iterator
from typing import Any


class Nvml:
    """Initializes NVML for a ``with`` block. Entering raises ``ImportError`` or ``OSError`` if it is not installed."""

    def __enter__(self) -> "Nvml":
        try:
            import pynvml
        except ModuleNotFoundError:
            raise ImportError("nvidia-ml-py is not installed: pip install nvidia-ml-py") from None
        try:
            pynvml.nvmlInit()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
            raise OSError(str(error)) from None
        self._api = pynvml
        return self

    def __exit__(self, *error: object) -> None:
        self.ask("nvmlShutdown")

    def ask(self, function: str, *arguments: object) -> Any:
        """Call an NVML function, and return ``None`` if it fails for this GPU, driver or user.

        NVML's errors are not raised, so that one lost GPU does not hide the others.
        """
        try:
            answer = getattr(self._api, function)(*arguments)
        except (self._api.NVMLError, self._api.NVMLLibraryMismatchError):
            return None
        return _decoded(answer)

    def handles(self) -> list[Any]:
        """Return each GPU's handle in NVML's order, with ``None`` for a GPU that NVML cannot open."""
        return [self.ask("nvmlDeviceGetHandleByIndex", index) for index in range(self._api.nvmlDeviceGetCount())]


def _decoded(answer: Any) -> Any:
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def probe() -> dict[str, Any]:
    with Nvml() as nvml:
        return {"version": nvml.ask("nvmlSystemGetDriverVersion"), "entries": list(_entries(nvml))}


def _entries(nvml: Nvml) -> Iterator[dict[str, Any]]:
    """Yield each GPU, followed by its MIG instances. An instance has the same index as its parent GPU."""
    for index, handle in enumerate(nvml.handles()):
        if handle is None:
            yield {"index": index, "name": "a GPU that NVML cannot open"}
            continue
        yield (gpu := _entry(nvml, index, handle))
        mode = nvml.ask("nvmlDeviceGetMigMode", handle)
        slots = nvml.ask("nvmlDeviceGetMaxMigDeviceCount", handle) if mode and mode[0] else 0
        for slot in range(slots or 0):
            if (instance := nvml.ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)) is not None:
                yield _entry(nvml, index, instance) | {"pci": gpu["pci"], "parent": gpu["uuid"]}


def _entry(nvml: Nvml, index: int, handle: object) -> dict[str, Any]:
    return {
        "index": index,
        "name": nvml.ask("nvmlDeviceGetName", handle) or "",
        "uuid": nvml.ask("nvmlDeviceGetUUID", handle),
        "pci": _decoded(getattr(nvml.ask("nvmlDeviceGetPciInfo", handle), "busId", None)),
        "memory": getattr(nvml.ask("nvmlDeviceGetMemoryInfo", handle), "total", None),
    }
