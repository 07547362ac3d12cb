"""All that the simulation knows of Warp's internals: its native calls, its kernels' arguments, what gets patched.

Warp's Python runs unchanged. Only the native library under it is exchanged, for ``_Core``.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import warp as wp
from warp._src import codegen, context, types

from ovrtx_device.testing._driver import Driver, is_simulated
from ovrtx_device.testing._kernel_source import Path, Source, usage_of
from ovrtx_device.testing._memory import GPU_BYTES, View
from ovrtx_device.testing._ordering import Stream
from ovrtx_device.testing._tracker import Tracker, Use

_NEEDS_A_GPU = re.compile(r"^cuda_(?!.*version|compile_)|_device|memcpy_")
_RELEASES = re.compile(r"destroy|free_|unload|unregister")
_ABSENT = re.compile(r"cuda_(device_(get|is)_.*(access|supported|access_from_host)|is_.*_access_.*|.*is_capturing)")
_FACTS = {"arch": 90, "sm_count": 1, "max_shared_memory": 48 << 10, "pci_domain_id": 0, "pci_device_id": 0}


class _Core:
    """Stands in for ``runtime.core``. A call that it does not know raises."""

    def __init__(self, real: Any, driver: Driver) -> None:
        self._real, self._driver, self._tracker = real, driver, driver.tracker
        self._current: dict[int, int | None] = {}  # the native side's own idea of each context's stream
        self._lock = threading.RLock()
        d, heap = driver, driver.tracker.heap
        self._calls: dict[str, Callable[..., Any]] = {
            **{f"cuda_device_get_{name}": lambda _, value=value: value for name, value in _FACTS.items()},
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
            "cuda_stream_create": lambda ctx, rank: d.create_stream(d.gpu_of(ctx), blocking=True, priority=rank),
            "cuda_stream_register": lambda ctx, s: s and d.stream(s, d.gpu_of(ctx)),
            "cuda_stream_synchronize": lambda s: d.finish(d.stream(s)),
            "cuda_stream_query": lambda s: int(not d.is_finished(d.stream(s))),
            "cuda_stream_is_blocking": lambda s: d.stream(s).blocking,
            "cuda_stream_get_priority": lambda s: d.stream(s).priority,
            "cuda_stream_wait_event": lambda s, event, *_: d.wait(s, event),
            "cuda_event_create": lambda ctx, flags: d.create_event(d.gpu_of(ctx)),
            "cuda_event_destroy": d.destroy,
            "cuda_event_record": lambda event, s, *_: d.record(event, s),
            "cuda_event_synchronize": lambda event: d.finish(d.event(event)),
            "cuda_event_query": lambda event: int(not d.is_finished(d.event(event))),
            "cuda_pointer_get_memory_kind": lambda ctx, ptr: 3 + b.pooled if (b := heap.find(ptr)) else 0,
            "alloc_pinned": lambda size, *_: d.tracker.allocate(size, None),
            "alloc_device_default": lambda ctx, size, *_: d.tracker.allocate(size, d.bind(ctx)),
            "alloc_device_async": lambda ctx, size, *_: d.tracker.allocate(size, d.bind(ctx), self._stream(ctx)),
            "memcpy_h2h": lambda to, source, size: d.copy(None, to, source, size),
            "memcpy_p2p": lambda _, to, __, source, size, s: d.copy(d.stream(s), to, source, size),
            **dict.fromkeys(("memcpy_h2d", "memcpy_d2h", "memcpy_d2d"), self._memcpy),
            "array_copy_host": functools.partial(self._array_copy_device, None),
        }

    def __getattr__(self, native_name: str) -> Any:
        if not native_name.startswith("wp_"):
            raise AttributeError(native_name)
        name = native_name[3:]
        model = self._calls.get(name) or (getattr(self, f"_{name}") if hasattr(_Core, f"_{name}") else None)

        def call(*args: Any) -> Any:
            if _RELEASES.search(name) and not (model and is_simulated(args[0])):
                return getattr(self._real, native_name)(*args)  # a real object, collected during the simulation
            if model is not None:
                with self._lock:
                    return model(*args)
            if _ABSENT.fullmatch(name):
                return 0
            if not _NEEDS_A_GPU.search(name):
                return getattr(self._real, native_name)(*args)
            self._tracker.findings.not_modelled(f"{'graph capture' if 'graph_' in name else 'this'} ({native_name})")

        setattr(self, native_name, call)
        return call

    def _stream(self, ctx: int) -> Stream:
        return self._driver.stream(self._current.get(ctx), self._driver.bind(ctx))

    def _cuda_context_push_current(self, ctx: int) -> None:
        self._driver.thread.contexts.append(ctx)
        if not is_simulated(ctx):
            self._real.wp_cuda_context_push_current(ctx)

    def _cuda_context_pop_current(self) -> None:
        if (ctx := self._driver.thread.contexts.pop()) and not is_simulated(ctx):
            self._real.wp_cuda_context_pop_current()

    def _cuda_context_set_stream(self, ctx: int, stream: int | None, sync: int) -> None:
        self._driver.gpu_of(ctx)
        if sync and self._current.get(ctx):
            self._driver.order(self._driver.stream(self._current[ctx]), self._driver.stream(stream))
        self._current[ctx] = stream

    def _cuda_stream_unregister(self, ctx: int, stream: int) -> None:
        if self._current.get(ctx) == stream:
            self._current[ctx] = None

    def _cuda_stream_destroy(self, ctx: int, stream: int) -> None:
        self._cuda_stream_unregister(ctx, stream)
        self._driver.destroy(stream)

    def _cuda_stream_wait_stream(self, stream: int | None, other: int | None, event: int, *_: object) -> None:
        self._driver.record(event, other)
        self._driver.wait(stream, event)

    def _cuda_device_get_memory_info(self, gpu: int, free: Any, total: Any) -> None:
        for out, value in ((free, GPU_BYTES - self._tracker.heap.used[gpu]), (total, GPU_BYTES)):
            if out is not None:
                out._obj.value = value

    def _memcpy(self, ctx: int, target: int, source: int, size: int, stream: int | None) -> bool:
        return self._driver.copy(self._driver.stream(stream, self._driver.bind(ctx)), target, source, size)

    def _memset_device(self, ctx: int, ptr: int, value: int, size: int, *_: object) -> bool:
        use = Use(View.of_bytes(ptr, size), "a fill", writes=True)
        self._tracker.run(self._stream(ctx), [use], lambda: ctypes.memset(ptr, value, size))
        return True

    def _memtile_device(self, ctx: int, ptr: int, value: Any, size: int, count: int) -> None:
        use = Use(View.of_bytes(ptr, size * count), "a fill", writes=True)
        self._tracker.run(self._stream(ctx), [use], lambda: self._real.wp_memtile_host(ptr, value, size, count))

    def _array_fill_device(self, ctx: int, array: Any, kind: int, value: Any, size: int) -> None:
        uses = _uses(self._tracker, array.contents, size, "a fill", writes=True)
        self._tracker.run(self._stream(ctx), uses, lambda: self._real.wp_array_fill_host(array, kind, value, size))

    def _array_copy_device(self, ctx: int | None, target: Any, source: Any, *rest: int) -> bool:
        uses = _uses(self._tracker, source.contents, rest[-1], "a copy", reads=True)
        uses += _uses(self._tracker, target.contents, rest[-1], "a copy", writes=True)
        done: list[bool] = []
        stream = None if ctx is None else self._stream(ctx)
        self._tracker.run(stream, uses, lambda: done.append(self._real.wp_array_copy_host(target, source, *rest)))
        return done[0]

    def _cuda_launch_kernel(self, ctx: int, entry: Any, *rest: Any) -> int:
        pointers, stream = rest[-3], self._driver.stream(rest[-2], self._driver.bind(ctx))
        kernel, compiled = entry
        if compiled is None:
            self._tracker.findings.not_modelled("adjoint launches")
        self._driver.require_on(self._driver.gpu_of(ctx), stream, f"kernel {kernel.key}")
        plan = _plan(kernel)
        packed = plan.layout()
        for index, (name, kind) in enumerate(plan.layout._fields_, 1):
            offset = getattr(plan.layout, name).offset
            ctypes.memmove(ctypes.addressof(packed) + offset, pointers[index], ctypes.sizeof(kind))
        if plan.unmodelled:
            self._tracker.findings.not_modelled(f"{plan.unmodelled} (in kernel {kernel.key})")
        uses = _kernel_uses(self._tracker, kernel, packed)
        self._tracker.run(stream, uses, lambda: compiled(ctypes.c_void_p(pointers[0]), ctypes.byref(packed)))
        return 0


def _uses(tracker: Tracker, array: Any, item_size: int, by: str, **how: bool) -> list[Use]:
    if isinstance(array, types.indexedarray_t):
        indices = [View(ptr, (n,), (4,), 4) for ptr, n in zip(array.indices, array.shape, strict=True) if ptr]
        data = _uses(tracker, array.data, item_size, by, **{**how, "exact": False})
        return data + [Use(view, by, reads=True) for view in indices]
    if not isinstance(array, types.array_t):
        tracker.findings.not_modelled("Fabric arrays")
    shape, strides = tuple(array.shape[: array.ndim]), tuple(array.strides[: array.ndim])
    return [Use(View(array.data, shape, strides, item_size), by, **how)]


def _kernel_uses(tracker: Tracker, kernel: Any, arguments: Any) -> list[Use]:
    plan, uses = _plan(kernel), []
    for path, (item_size, how) in plan.arrays.items():
        by = f"kernel {kernel.key} (argument '{'.'.join(path)}')"
        uses += _uses(tracker, functools.reduce(getattr, path, arguments), item_size, by, exact=False, **how)
    return uses


def _arrays_in(kind: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if types.is_array(kind):
        yield path, kind
    elif isinstance(kind, codegen.Struct):
        for name, member in kind.vars.items():
            yield from _arrays_in(member.type, (*path, name))


def _ctype(kind: Any) -> Any:
    if types.is_array(kind):
        return type(kind.__ctype__())
    if isinstance(kind, codegen.Struct):
        return kind.ctype
    return kind if issubclass(kind, ctypes.Array | ctypes.Structure) else getattr(kind, "_type_", ctypes.c_uint64)


_plans: weakref.WeakKeyDictionary[Any, SimpleNamespace] = weakref.WeakKeyDictionary()


def _plan(kernel: Any) -> SimpleNamespace:
    """The layout of a kernel's arguments, and what it does with each array among them."""
    if kernel not in _plans:
        found = dict(pair for arg in kernel.adj.args for pair in _arrays_in(arg.type, (arg.label,)))
        usage = usage_of(_source(kernel.adj), {path: kind.ndim for path, kind in found.items()})
        arrays = {}
        for path, kind in found.items():
            stores, atomics = path in usage.stores, path in usage.atomics
            how = {"reads": path in usage.loads, "writes": stores or atomics, "atomic": atomics and not stores}
            arrays[path] = (types.type_size_in_bytes(kind.dtype), how)
        nested = any(any(_arrays_in(kind.dtype, ())) for kind in found.values())
        fields = [(arg.label, _ctype(arg.type)) for arg in kernel.adj.args]
        _plans[kernel] = SimpleNamespace(
            layout=type("Arguments", (ctypes.Structure,), {"_fields_": fields}),
            arrays=arrays,
            unmodelled="tiles" if usage.cooperates else "arrays of structs that hold arrays" if nested else None,
        )
    return _plans[kernel]


def _source(adj: Any) -> Source:
    def resolve(node: ast.expr) -> list[Source] | str:
        function, path = adj.resolve_static_expression(node, eval_types=False)
        if not isinstance(function, context.Function) or function.is_builtin():
            return str(getattr(function, "key", path[-1] if path else ""))
        overloads = [*function.user_overloads.values(), *function.user_templates.values()] or [function]
        return "" if any(f.native_snippet for f in overloads) else [_source(f.adj) for f in overloads]

    return Source(adj.tree.body[0], resolve)


class _EndedDevice(wp.Device):  # type: ignore[misc]
    """What a simulated device becomes afterwards, so that its handles never reach the real driver."""

    def _refuse(self) -> NoReturn:
        raise RuntimeError(f"The simulation has ended. Use {self} and its arrays inside the simulated_gpus() block.")

    simulation_has_ended = True
    context = runtime = property(_refuse)
    __hash__ = _refuse  # wp.get_device looks up what is not exactly a Device


@contextlib.contextmanager
def installed(driver: Driver) -> Iterator[list[wp.Device]]:
    """Put ``driver`` under Warp in place of any real GPUs, and yield its devices."""
    wp.init()
    runtime, tracker, cpu = context.runtime, driver.tracker, wp.get_device("cpu")
    load, interface = context.Module.load, types.array.__array_interface__
    devices: list[wp.Device] = []
    handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def load_for_cpu(module: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime.get_device(device).is_cpu:
            return load(module, device, *args, **kwargs)
        built = load(module, cpu, 1)
        return built and SimpleNamespace(
            get_kernel_hooks=lambda k: context.KernelHooks((k, built.get_kernel_hooks(k).forward), (k, None))
        )

    def on_host(invoke: Any, kernel: Any, hooks: Any, params: Any, adjoint: bool) -> None:
        arguments = SimpleNamespace(**{arg.label: p for arg, p in zip(kernel.adj.args, params[1:], strict=False)})
        tracker.run(None, _kernel_uses(tracker, kernel, arguments), lambda: invoke(kernel, hooks, params, adjoint))

    def seen_by_numpy(array: Any) -> Any:
        if array.pinned:
            size = types.type_size_in_bytes(array.dtype)
            tracker.run(None, _uses(tracker, array.__ctype__(), size, "NumPy", reads=True))
        return interface.fget(array)

    def remembering(init: Any) -> Any:
        return lambda self, *args, **kwargs: init(handles.setdefault(id(self), self), *args, **kwargs)

    def owned(allocator: Any) -> Any:
        # An array keeps this function, and through it its memory, even past the end of the simulation.
        allocator.deallocate = lambda ptr, size: tracker.free(ptr)
        return allocator

    def retire() -> None:
        for device in devices:
            device.context_guard, device.__class__ = contextlib.nullcontext(), _EndedDevice
        for handle in list(handles.values()):
            if isinstance(getattr(handle, "device", None), _EndedDevice):
                handle.owner, handle.cuda_stream = False, None  # leaves its __del__ nothing to do

    with contextlib.ExitStack() as undo:

        def patch(owner: Any, **values: Any) -> None:
            for name, value in values.items():
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                    setattr(owner, name, value)

        patch(runtime, core=_Core(runtime.core, driver), cuda_devices=devices, cuda_primary_devices=devices)
        patch(runtime, device_map={"cpu": cpu}, context_map={None: cpu}, captures={}, is_cuda_enabled=True)
        patch(runtime, cuda_peer_access_enabled={}, cuda_mempool_access_enabled={})
        patch(runtime, driver_version=runtime.toolkit_version or (13, 0))
        patch(cpu, pinned_allocator=owned(context.CpuPinnedAllocator(cpu)))
        patch(context.Module, load=load_for_cpu)
        patch(types.array, __array_interface__=property(seen_by_numpy))
        for name in ("invoke", "invoke_cpu_blocks"):
            patch(context, **{name: functools.partial(on_host, getattr(context, name, None))})
        for kind in (wp.Stream, wp.Event):
            patch(kind, __init__=remembering(kind.__init__))
        undo.callback(retire)
        for gpu in range(len(driver.contexts)):
            device = runtime.device_map[f"cuda:{gpu}"] = wp.Device(runtime, f"cuda:{gpu}", gpu, is_primary=True)
            devices.append(device)
            owned(device.default_allocator)
            owned(device.mempool_allocator)
        patch(runtime, default_device=devices[0])
        yield devices
