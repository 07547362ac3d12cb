"""A fake machine, with stand-ins for cuda-bindings and NVML. NVML lists the GPUs in the reverse of CUDA's order."""

import enum
import sys
import threading
import uuid
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from ovrtx_device.oom import _cuda, _host

MIB, GIB = 1024**2, 1024**3
ADDRESSES = range(0x7F0000000000, 0x7F0000000000 + 300 * GIB)
Status = enum.IntEnum(
    "Status",
    {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_INVALID_CONTEXT": 201}
    | {"CUDA_ERROR_NOT_FOUND": 500, "CUDA_ERROR_ILLEGAL_ADDRESS": 700},
)


def warp_error(size, device="cuda:0"):
    return RuntimeError(f"Failed to allocate {size} bytes on device '{device}'")


@dataclass
class FakeGpu:
    number: int
    total: int
    free: int
    active: bool = True
    pool: int = 0  # this process's bytes in the pool
    direct: int = 0  # this process's bytes outside the pool
    pool_unused: int = 0  # the bytes in the pool that are not in use
    pool_peak: int = 0
    compute: dict = field(default_factory=dict)
    graphics: dict = field(default_factory=dict)

    @property
    def uuid(self):
        return uuid.UUID(int=0xABC0 + self.number)


class Machine:
    def __init__(self, monkeypatch):
        self.gpus = [FakeGpu(0, 24 * GIB, 23 * GIB), FakeGpu(1, 48 * GIB, 47 * GIB, active=False)]
        self.host = {"total_bytes": 64 * GIB, "available_bytes": 40 * GIB, "address_space_bytes": 20 * GIB}
        self.calls = Counter()
        self.trouble = {}  # function name -> a Status to return, an exception to raise or an Event to hang on
        self.thread = threading.local()
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self._driver())
        monkeypatch.setitem(sys.modules, "pynvml", self._nvml())
        monkeypatch.setattr(_host, "ask_host", lambda host: vars(host).update(self.host))
        monkeypatch.setattr(_cuda, "reserved_ranges", lambda: [ADDRESSES])
        monkeypatch.setattr(_cuda, "_held_by_torch", lambda ordinal: None)
        monkeypatch.setattr(_cuda, "warp_runtime", lambda: None)

    @property
    def context(self):
        """This thread's current context. A GPU's context handle is 100 plus its ordinal."""
        return getattr(self.thread, "context", 0)

    def _module(self, functions, **constants):
        def watched(name, function):
            def call(*arguments):
                self.calls[name] += 1
                trouble = self.trouble.get(name)
                if isinstance(trouble, threading.Event):
                    trouble.wait()
                    raise RuntimeError("released")
                if isinstance(trouble, Exception):
                    raise trouble
                return function(*arguments) if trouble is None else (trouble, None)

            return call

        return SimpleNamespace(**{name: watched(name, function) for name, function in functions.items()}, **constants)

    def _driver(self):
        def ok(*values):
            return (Status.CUDA_SUCCESS, *values)

        def set_current(context):
            self.thread.context = context
            return ok()

        def retain(device):
            self.gpus[device].active = True
            return ok(100 + device)

        def memory():
            if not self.context:
                return Status.CUDA_ERROR_INVALID_CONTEXT, None, None
            return ok(self.gpus[self.context - 100].free, self.gpus[self.context - 100].total)

        def pool_size(pool, name):
            gpu = self.gpus[pool - 200]
            sizes = {"RELEASE_THRESHOLD": 0, "RESERVED_MEM_HIGH": max(gpu.pool, gpu.pool_peak)}
            return ok((sizes | {"USED_MEM_CURRENT": gpu.pool - gpu.pool_unused}).get(name, gpu.pool))

        def owner(address):
            ordinal, offset = divmod(address - ADDRESSES.start, 100 * GIB)
            return ordinal if ordinal < 2 and offset < self.gpus[ordinal].pool + self.gpus[ordinal].direct else None

        names = ("USED_MEM_CURRENT", "RESERVED_MEM_CURRENT", "RESERVED_MEM_HIGH", "RELEASE_THRESHOLD")
        return self._module(
            {
                "cuDriverGetVersion": lambda: ok(13000),
                "cuCtxGetCurrent": lambda: ok(self.context),
                "cuCtxSetCurrent": set_current,
                "cuCtxGetDevice": lambda: ok(self.context - 100),
                "cuDeviceGetCount": lambda: ok(len(self.gpus)),
                "cuDeviceGet": ok,
                "cuDeviceGetName": lambda size, device: ok(f"Card {device}".encode().ljust(size, b"\0")),
                "cuDeviceGetUuid": lambda device: ok(self.gpus[device].uuid),
                "cuDeviceTotalMem": lambda device: ok(self.gpus[device].total),
                "cuDevicePrimaryCtxGetState": lambda device: ok(0, int(self.gpus[device].active)),
                "cuDevicePrimaryCtxRetain": retain,
                "cuDevicePrimaryCtxRelease": lambda device: ok(),
                "cuMemGetInfo": memory,
                "cuDeviceGetMemPool": lambda device: ok(200 + device),
                "cuDeviceGetDefaultMemPool": lambda device: ok(200 + device),
                "cuMemPoolGetAttribute": pool_size,
                "cuMemGetAddressRange": lambda at: (Status(500 if owner(at) is None else 0), None, None),
                "cuPointerGetAttribute": lambda attribute, address: ok(owner(address)),
            },
            CUcontext=int,
            CUmemPool_attribute=SimpleNamespace(**{f"CU_MEMPOOL_ATTR_{name}": name for name in names}),
            CUpointer_attribute=SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9),
        )

    def _nvml(self):
        class NVMLError(Exception):
            pass

        def unsupported(handle):
            raise NVMLError("Not Supported")

        def entries(held):
            return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held.items()]

        return self._module(
            {
                "nvmlInit": lambda: None,
                "nvmlShutdown": lambda: None,
                "nvmlSystemGetDriverVersion": lambda: "580.1",
                "nvmlSystemGetProcessName": lambda pid: f"program-{pid}",
                "nvmlDeviceGetCount": lambda: len(self.gpus),
                "nvmlDeviceGetHandleByIndex": lambda index: self.gpus[::-1][index],
                "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu.uuid}",
                "nvmlDeviceGetName": lambda gpu: f"Card {gpu.number}".encode(),
                "nvmlDeviceGetCurrentDriverModel": unsupported,
                "nvmlDeviceGetComputeMode": lambda gpu: 3,
                "nvmlDeviceGetMemoryInfo": lambda gpu: gpu,
                "nvmlDeviceGetComputeRunningProcesses": lambda gpu: entries(gpu.compute),
                "nvmlDeviceGetGraphicsRunningProcesses": lambda gpu: entries(gpu.graphics),
            },
            NVMLError=NVMLError,
            NVMLError_LibraryNotFound=type("LibraryNotFound", (NVMLError,), {}),
            NVMLError_DriverNotLoaded=type("DriverNotLoaded", (NVMLError,), {}),
            NVMLLibraryMismatchError=type("NVMLLibraryMismatchError", (Exception,), {}),
        )
