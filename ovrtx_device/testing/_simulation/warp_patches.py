"""Patches Warp to use the simulated driver, and restores it afterwards."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import warp as wp
from warp._src import context, types
from warp._src import torch as warp_torch

from ovrtx_device.testing._intercept.imports import when_imported
from ovrtx_device.testing._ordering.warp_kernels import array_uses
from ovrtx_device.testing._simulation import kernels
from ovrtx_device.testing._simulation.cuda_bindings import wrap_cuda_bindings
from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.library_hooks import wrap_library
from ovrtx_device.testing._simulation.native import NativeLibrary
from ovrtx_device.testing._simulation.running import EndedDevice
from ovrtx_device.testing._simulation.warp_caches import caches_set_aside

_NOTHING_TO_RELEASE: dict[type, dict[str, object]] = {
    wp.Stream: {"cuda_stream": None},
    wp.Event: {"owner": False},
    wp.Graph: {"graph": None},
    **{kind: {"id": 0} for kind in (wp.Mesh, wp.Bvh, wp.HashGrid, wp.Volume)},
}
"""For each class, the attribute values that make its ``__del__`` do nothing."""


def teach_torch(undo: contextlib.ExitStack) -> None:
    """Let torch use the simulated GPUs, now or once it is imported."""

    def teach(torch: ModuleType) -> None:
        if hasattr(torch, "__path__"):  # the real package, and not a test's mock
            from ovrtx_device.testing._simulation.torch_devices import simulated_devices

            undo.enter_context(simulated_devices())

    undo.callback(when_imported("torch", teach))


@contextlib.contextmanager
def installed(driver: SimulatedDriver) -> Iterator[list[wp.Device]]:
    """Patch Warp to use ``driver`` in place of any real GPUs, and yield the simulated devices."""
    wp.init()
    runtime, cpu, memory = context.runtime, wp.get_device("cpu"), driver.memory
    load, real_to_torch = context.Module.load, wp.to_torch
    interface, dlpack = types.array.__array_interface__, types.array.__dlpack__
    devices: list[wp.Device] = []
    handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def load_for_cpu(module: Any, device: Any, block_dim: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if runtime.get_device(device).is_cpu:
            return load(module, device, block_dim, *args, **kwargs)
        return kernels.CpuBuild(module, block_dim, load, driver.tracker.findings)

    def read_on_host(array: Any, by: str) -> None:
        if array.pinned:
            memory.run(None, array_uses(array.__ctype__(), types.type_size_in_bytes(array.dtype), by, reads=True))

    def seen_by_numpy(array: Any) -> Any:
        read_on_host(array, "NumPy")
        return interface.fget(array)

    def seen_through_dlpack(array: Any, stream: int | None = None) -> Any:
        if stream is None:  # with -1, the consumer is responsible for synchronizing
            read_on_host(array, "a DLPack consumer")
        return dlpack(array, stream)

    def to_torch(a: Any, requires_grad: bool | None = None) -> Any:
        if not any(a.device is device for device in devices):
            return real_to_torch(a, requires_grad)
        from ovrtx_device.testing._simulation import torch_tensors  # here, because it imports torch

        driver.has_torch_tensors = True
        return torch_tensors.to_torch(real_to_torch, a, requires_grad)

    def registering_instances(init: Any) -> Any:
        return lambda self, *args, **kwargs: init(handles.setdefault(id(self), self), *args, **kwargs)

    def owned(allocator: Any) -> Any:
        # Each array references this function, which keeps the simulated memory alive even after the simulation ends.
        allocator.deallocate = lambda ptr, size: memory.free(ptr) if ptr else None
        return allocator

    def disable_devices_and_handles() -> None:
        for device in devices:
            device.context_guard, device.__class__ = contextlib.nullcontext(), EndedDevice
        for handle in list(handles.values()):
            if isinstance(getattr(handle, "device", None), EndedDevice):
                vars(handle).update(next(v for kind, v in _NOTHING_TO_RELEASE.items() if isinstance(handle, kind)))

    with caches_set_aside(driver), contextlib.ExitStack() as undo:

        def patch(owner: Any, **values: Any) -> None:
            for name, value in values.items():
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                    setattr(owner, name, value)

        patch(runtime, core=NativeLibrary(runtime.core, driver), cuda_devices=devices, cuda_primary_devices=devices)
        patch(runtime, device_map={"cpu": cpu}, context_map={None: cpu}, captures={}, is_cuda_enabled=True)
        patch(runtime, cuda_peer_access_enabled={}, cuda_mempool_access_enabled={})
        patch(runtime, driver_version=runtime.toolkit_version or (13, 0))
        patch(cpu, pinned_allocator=owned(context.CpuPinnedAllocator(cpu)))
        patch(cpu, memset=runtime.core.wp_memset_host, memtile=runtime.core.wp_memtile_host)
        patch(context.Module, load=load_for_cpu)
        patch(types.array, __array_interface__=property(seen_by_numpy), __dlpack__=seen_through_dlpack)
        patch(context, condition_host=None)  # pinned memory that Warp would cache beyond the simulation
        patch(wp, to_torch=to_torch)
        patch(warp_torch, to_torch=to_torch)
        for name in ("invoke", "invoke_cpu_blocks"):
            patch(context, **{name: functools.partial(kernels.invoke_on_host, driver, getattr(context, name, None))})
        for kind in _NOTHING_TO_RELEASE:
            patch(kind, __init__=registering_instances(vars(kind)["__init__"]))
        wrap_library(driver, patch)
        wrap_cuda_bindings(driver, patch)
        teach_torch(undo)
        undo.callback(disable_devices_and_handles)
        for gpu in range(len(driver.contexts)):
            device = runtime.device_map[f"cuda:{gpu}"] = wp.Device(runtime, f"cuda:{gpu}", gpu, is_primary=True)
            devices.append(device)
            owned(device.default_allocator)
            owned(device.mempool_allocator)
        patch(runtime, default_device=devices[0])
        yield devices
