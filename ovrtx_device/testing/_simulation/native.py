"""Stands in for Warp's native library, ``runtime.core``. Warp's Python runs unchanged on top of it."""

from __future__ import annotations

import ctypes
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ovrtx_device.testing._ordering.reports import RefusedCall
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._ordering.warp_calls import copies_of_batch, copy_uses, native_call
from ovrtx_device.testing._ordering.warp_geometry import DESTROYS
from ovrtx_device.testing._simulation import kernels
from ovrtx_device.testing._simulation.driver import SimulatedDriver, is_simulated
from ovrtx_device.testing._simulation.graph_calls import GraphCalls
from ovrtx_device.testing._simulation.host_memory import HostMemory
from ovrtx_device.testing._simulation.host_twins import HostTwins
from ovrtx_device.testing._simulation.memory import GPU_BYTES

_NEEDS_A_GPU = re.compile(r"^cuda_(?!.*version|compile_)|_device|memcpy_|capture_debug|deterministic_|_cuda_array")
_RELEASES = re.compile(r"destroy|^free_|unload|unregister")
_ABSENT = re.compile(r"cuda_(device_(get|is)_.*(access|supported|access_from_host))")
_FAIL_WITH_A_CODE = re.compile(r"launch_kernel|_query$|context_check")  # other calls return 0 on failure, or nothing
_SAVED_GRAPHS = ("apic_load", "apic_state_save")
_HOST_FILLS = ("memset_host", "memtile_host", "array_fill_host")
_FACTS = {"arch": 90, "sm_count": 1, "max_shared_memory": 48 << 10, "pci_domain_id": 0, "pci_device_id": 0}
_DISABLE_TIMING = 2
_USUAL_BLOCK = 256
_SCAN_SCRATCH_BYTES = 256


class NativeLibrary:
    """Dispatches Warp's native calls. A call that needs a GPU and is not simulated raises ``NotModelledError``."""

    def __init__(self, real: Any, driver: SimulatedDriver) -> None:
        self._real, self._driver, self._twins = real, driver, HostTwins(real, driver)
        d, buffers, graphs = driver, driver.tracker.buffers, GraphCalls(driver)
        thresholds: dict[int, int] = {}
        self._calls: dict[str, Callable[..., Any]] = {
            **{f"cuda_device_get_{name}": lambda _, value=value: value for name, value in _FACTS.items()},
            **{name: getattr(graphs, name) for name in dir(graphs) if name.startswith("cuda_")},
            "get_error_string": lambda: d.take_refusal().encode() or real.wp_get_error_string(),
            "cuda_driver_is_initialized": lambda: True,
            "cuda_device_get_count": lambda: len(d.contexts),
            "cuda_device_get_name": lambda gpu: b"Simulated GPU",
            "cuda_device_get_uuid": lambda gpu, out: ctypes.memmove(out, bytes([0xA0 + gpu]) * 16, 16),
            "cuda_device_get_pci_bus_id": lambda gpu: 0xA0 + gpu,
            "cuda_device_is_uva": lambda gpu: 1,
            "cuda_device_is_mempool_supported": lambda gpu: 1,
            "cuda_device_get_primary_context": lambda gpu: d.contexts[gpu],
            "cuda_context_get_current": lambda: d.thread.contexts[-1],
            "cuda_context_set_current": lambda ctx: d.thread.contexts.__setitem__(-1, ctx),
            "cuda_context_synchronize": lambda ctx: d.finish(d.gpu_of(ctx)),
            "cuda_context_check": lambda ctx: int(not d.finish(d.gpu_of(ctx))),
            "cuda_is_peer_access_supported": operator.eq,
            "cuda_is_peer_access_enabled": operator.eq,
            "cuda_is_mempool_access_enabled": operator.eq,
            "cuda_set_peer_access_enabled": lambda target, peer, enable: target == peer or not enable,
            "cuda_set_mempool_access_enabled": lambda target, peer, enable: target == peer or not enable,
            "cuda_device_get_mempool_release_threshold": lambda gpu: thresholds.get(gpu, 0),
            "cuda_device_set_mempool_release_threshold": lambda gpu, size: thresholds.update({gpu: size}) or True,
            "cuda_device_get_mempool_used_mem_current": lambda gpu: d.memory.pooled[gpu],
            "cuda_device_get_mempool_used_mem_high": lambda gpu: d.memory.most_pooled[gpu],
            "cuda_stream_synchronize": lambda s: d.finish(d.stream(s)),
            "cuda_stream_query": lambda s: int(not d.is_finished(d.stream(s))),
            "cuda_stream_is_blocking": lambda s: d.stream(s).blocking,
            "cuda_stream_get_priority": lambda s: d.stream(s).priority,
            "cuda_stream_wait_event": d.wait,
            "cuda_event_create": lambda ctx, flags: d.create_event(d.gpu_of(ctx), not flags & _DISABLE_TIMING),
            "cuda_event_destroy": d.destroy,
            "cuda_event_record": d.record,
            "cuda_event_synchronize": lambda event: d.finish(d.event(event)),
            "cuda_event_query": lambda event: int(not d.is_finished(d.event(event))),
            "cuda_event_elapsed_time": lambda start, end: d.milliseconds_between(d.event(start), d.event(end)),
            "cuda_pointer_get_memory_kind": lambda ctx, ptr: 3 + b.pooled if (b := buffers.find(ptr)) else 0,
            "alloc_pinned": lambda size, *_: d.allocate(size, None),
            "alloc_device_default": lambda ctx, size, *_: d.allocate(size, d.bind(ctx)),
            "alloc_device_async": lambda ctx, size, *_: d.allocate_from_pool(size, d.current_stream(d.bind(ctx))),
            "memcpy_h2h": lambda to, source, size: d.copy(None, to, source, size),
            **{name: functools.partial(self._fill_on_host, name) for name in _HOST_FILLS},
            **dict.fromkeys(("memcpy_h2d", "memcpy_d2h", "memcpy_d2d"), self._memcpy),
        }

    def __getattr__(self, native_name: str) -> Any:
        if not native_name.startswith("wp_"):
            raise AttributeError(native_name)
        name = native_name[3:]
        model, releases = self._model_of(name), _RELEASES.search(name)

        def call(*args: Any) -> Any:
            if releases and not (model and self._owns(args[0])):
                return getattr(self._real, native_name)(*args)  # a real object, collected during the simulation
            if model is not None:
                try:
                    with self._driver.lock:
                        return model(*args)
                # Return failure as CUDA does, so that the program sees Warp's usual handling of it.
                except RefusedCall as refusal:
                    self._driver.refuse(str(refusal))
                    return 1 if _FAIL_WITH_A_CODE.search(name) else 0
            if _ABSENT.fullmatch(name):
                return 0
            is_for_a_gpu = name.startswith(_SAVED_GRAPHS) and any(
                arg in self._driver.contexts for arg in map(_plain, args)
            )
            if not (is_for_a_gpu or _NEEDS_A_GPU.search(name)):
                return getattr(self._real, native_name)(*args)
            self._driver.tracker.findings.not_modelled(_public_name() or native_name)

        setattr(self, native_name, call)
        return call

    def _model_of(self, name: str) -> Callable[..., Any] | None:
        if described := native_call(name):
            return functools.partial(self._twins.call, described)
        if DESTROYS.fullmatch(name):
            return self._twins.destroy
        if name.endswith("_device_temp_storage_size"):
            return self._scan_scratch_size
        return self._calls.get(name) or (getattr(self, f"_{name}") if hasattr(NativeLibrary, f"_{name}") else None)

    def _owns(self, handle: int) -> bool:
        return is_simulated(handle) or handle in self._driver.warp_memory.geometries

    def _scan_scratch_size(self, context: int, count: int, size_out: Any) -> bool:
        size_out._obj.value = _SCAN_SCRATCH_BYTES
        return True

    def _cuda_context_push_current(self, ctx: int) -> None:
        self._driver.thread.contexts.append(ctx)
        if not is_simulated(ctx):
            self._real.wp_cuda_context_push_current(ctx)

    def _cuda_context_pop_current(self) -> None:
        if (ctx := self._driver.thread.contexts.pop()) and not is_simulated(ctx):
            self._real.wp_cuda_context_pop_current()

    def _cuda_context_set_stream(self, ctx: int, stream: int | None, sync: int) -> None:
        driver, gpu = self._driver, self._driver.gpu_of(ctx)
        if sync and driver.current_handles[gpu] in driver.registered:
            driver.order(driver.current_stream(gpu), driver.stream(stream))
        driver.current_handles[gpu] = stream

    def _cuda_stream_create(self, ctx: int, priority: int) -> int:
        handle = self._driver.create_stream(self._driver.gpu_of(ctx), blocking=True, priority=priority)
        self._driver.registered.add(handle)
        return handle

    def _cuda_stream_register(self, ctx: int, stream: int | None) -> None:
        if stream:
            self._driver.stream(stream, self._driver.gpu_of(ctx))
            self._driver.registered.add(stream)

    def _cuda_stream_unregister(self, ctx: int, stream: int) -> None:
        self._driver.registered.discard(stream)
        handles = self._driver.current_handles
        if stream in handles:
            handles[handles.index(stream)] = None

    def _cuda_stream_destroy(self, ctx: int, stream: int) -> None:
        self._cuda_stream_unregister(ctx, stream)
        self._driver.destroy(stream)

    def _cuda_stream_wait_stream(self, stream: int | None, other: int | None, event: int, external: bool) -> None:
        self._driver.record(event, other, external)
        self._driver.wait(stream, event, external)

    def _cuda_device_get_memory_info(self, gpu: int, free: Any, total: Any) -> None:
        for out, value in ((free, GPU_BYTES - self._driver.memory.used[gpu]), (total, GPU_BYTES)):
            if out is not None:
                out._obj.value = value

    def _memcpy(self, ctx: int, target: int, source: int, size: int, handle: int | None) -> bool:
        target, source, handle = map(_plain, (target, source, handle))
        stream = self._driver.stream(handle, self._driver.bind(ctx))
        pageable = [end for end in (target, source) if self._driver.tracker.buffers.find(end) is None]
        is_kept = self._driver.captures.of(stream) and pageable
        owners = [HostMemory.find(end, _warp_frames()) for end in pageable] if is_kept else []
        return self._driver.copy(stream, target, source, size, list(filter(None, owners)))

    def _memcpy_batch(self, ctx: int, *arguments: Any) -> bool:
        copies, handle = copies_of_batch(*arguments[:-1]), _plain(arguments[-1])
        if handle in (None, 0, 1) or not copies or not all(size for *_, size in copies):
            return self._driver.refuse("CUDA refuses a batch of copies on the default stream, or with an empty copy.")
        return all(self._memcpy(ctx, target, source, size, handle) for target, source, size in copies)

    def _memcpy_p2p(self, _: int, target: int, __: int, source: int, size: int, handle: int | None) -> bool:
        driver, stream = self._driver, self._driver.stream(handle)
        ends = [driver.tracker.buffers.find(end) for end in (target, source)]
        if driver.captures.of(stream) and all(end and driver.memory.is_from_a_pool(end) for end in ends):
            return driver.refuse(
                "CUDA cannot capture a copy between the pools of two GPUs that have no access to each other."
            )
        return driver.copy(stream, target, source, size)

    def _fill_on_host(self, name: str, *args: Any) -> Any:
        described, done = native_call(name.replace("_host", "_device")), []
        assert described is not None
        uses = described.uses(self._driver.warp_memory, (None, *args))
        self._driver.memory.run(None, uses, lambda: done.append(getattr(self._real, f"wp_{name}")(*args)))
        return done[0]

    def _cuda_get_suggested_block_size(
        self, ctx: int, entry: kernels.EntryPoint, _: int, block: Any, grid: Any
    ) -> bool:
        block._obj.value, grid._obj.value = min(_USUAL_BLOCK, kernels.most_threads(entry.kernel)), _FACTS["sm_count"]
        return True

    def _array_copy_host(self, target: Any, source: Any, *rest: int) -> bool:
        done: list[bool] = []
        uses = copy_uses(target, source, rest[-1])
        self._driver.memory.run(None, uses, lambda: done.append(self._real.wp_array_copy_host(target, source, *rest)))
        return done[0]

    def _cuda_launch_kernel(self, ctx: int, entry: kernels.EntryPoint, *rest: Any) -> int:
        driver, gpu = self._driver, self._driver.bind(ctx)
        block_dim, pointers, stream = rest[2], rest[-3], driver.stream(rest[-2], gpu)
        if block_dim > (most := kernels.most_threads(entry.kernel)):
            return not driver.refuse(f"Warp CUDA error 1: invalid argument (a block has at most {most} threads)")
        driver.require_on(gpu, stream, f"kernel {entry.kernel.key}")
        kernels.launch(driver, self._real, stream, entry, block_dim, pointers)
        return 0


def _plain(argument: object) -> Any:
    """Warp passes a pointer as an integer, or now and then in a ``c_void_p``."""
    return getattr(argument, "value", argument)


def _warp_frames() -> Iterator[FrameType]:
    """The frames of Warp's own code between here and the line of user code, from the inside out."""
    site = user_site()
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != (site.file, site.line):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("warp.") and not module.endswith("function_dispatch"):
            yield frame
        frame = frame.f_back


def _public_name() -> str | None:
    """What the user called, such as ``wp.Texture2D``."""
    frames = list(_warp_frames())
    if not frames:
        return None
    name = frames[-1].f_code.co_qualname.removesuffix(".__init__").removesuffix(".__enter__")
    module = frames[-1].f_globals["__name__"].removeprefix("warp.").removeprefix("_src.").partition(".")[0]
    return f"wp.{name}" if hasattr(sys.modules["warp"], name.partition(".")[0]) else f"wp.{module}.{name}"
