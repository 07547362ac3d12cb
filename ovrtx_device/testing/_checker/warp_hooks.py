"""Hooks Warp's native library, which every launch, copy, allocation and wait goes through.

Driver calls are ignored during these native calls. The native arguments say more than the driver does, and waits that
Warp only happens to make must not count as fences.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from warp._src import context, types

from ovrtx_device.graphs._copy_node import CopyNodes
from ovrtx_device.testing._checker.captures import Graph
from ovrtx_device.testing._checker.cuda import StreamFacts
from ovrtx_device.testing._checker.driver_queue import WHOLLY
from ovrtx_device.testing._checker.warp_work import WarpWork
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.accesses import Use, View
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._ordering.warp_calls import NativeCall, contiguous_copy_uses, copies_of_batch, native_call
from ovrtx_device.testing._ordering.warp_geometry import DESTROYS, address_of

_NOT_READY = 600  # cudaErrorNotReady
_CURRENT_STREAM = 2**64 - 1
_DOES_WORK = re.compile(
    r"(?!.*(destroy|create|alloc|_get_)).*_device|cuda_graph_(insert|update)_memcpy.*"
    r"|cuda_graphics_(un)?map|cuda_ipc_open_.*|apic_[gs]et_param|volume_get_active_stats"
)


def when_warp_starts(patches: Patches, hook: Callable[[Any], object]) -> None:
    """Call ``hook`` with Warp's runtime, now or once there is one. The program may configure Warp first."""

    def starting(start: Callable[..., None]) -> Callable[..., None]:
        def started(runtime: Any, *args: Any, **kwargs: Any) -> None:
            start(runtime, *args, **kwargs)
            context.runtime = runtime  # as Warp is about to
            hook(runtime)

        return started

    if context.runtime is None:
        patches.replace(context.Runtime, "__init__", starting)
    else:
        hook(context.runtime)


def watch_warp(patches: Patches, watcher: GpuWatcher) -> None:
    def watch(runtime: Any) -> None:
        hooks = _WarpHooks(runtime.core, watcher)
        patches.replace(runtime, "core", lambda core: _WatchedCore(core, hooks))
        for name in ("memset", "memtile"):  # the CPU device has cached these functions
            patches.replace(runtime.cpu_device, name, functools.partial(hooks.wrap, f"{name}_host"))
        patches.replace(CopyNodes, "point_at", hooks.retargeting)

    def seen_by_host(array: Any, by: str) -> None:
        if watcher.buffers.find_seen(array.ptr or 0):
            watcher.work("host accesses to pinned memory", None, [Use(_view_of(array), by, reads=True)])

    def viewing(interface: property) -> property:
        def get(array: Any) -> Any:
            if array.pinned:
                watcher.tell(seen_by_host, array, "NumPy")
            return interface.__get__(array)

        return property(get)

    def exporting(export: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(export)
        def exported(array: Any, *args: Any, **kwargs: Any) -> Any:
            capsule = export(array, *args, **kwargs)  # the wait that it may add is seen like any other
            if array.device.is_cuda and not watcher.in_library:
                watcher.tell(watcher.report.watched.update, ["DLPack exports"])
            elif array.pinned and kwargs.get("stream", *args or [None]) is None:  # with -1 the consumer orders itself
                watcher.tell(seen_by_host, array, "a DLPack consumer")
            return capsule

        return exported

    when_warp_starts(patches, functools.partial(watcher.tell, watch))
    patches.replace(types.array, "__array_interface__", viewing)
    patches.replace(types.array, "__dlpack__", exporting)


def _view_of(array: Any) -> View:
    return View(array.ptr, array.shape, array.strides, types.type_size_in_bytes(array.dtype))


class _WatchedCore:
    """Stands in for ``runtime.core``, and passes every call on."""

    def __init__(self, core: Any, hooks: _WarpHooks) -> None:
        self._core, self._hooks = core, hooks

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._core, name)
        if name.startswith("wp_"):
            function = self._hooks.wrap(name.removeprefix("wp_"), function)
            setattr(self, name, function)
        return function


class _WarpHooks:
    """``_before_<call>`` gets a native call's arguments. ``_after_<call>`` gets its result first."""

    def __init__(self, core: Any, watcher: GpuWatcher) -> None:
        for name in ("cuda_launch_kernel", "cuda_stream_wait_event", "cuda_event_record", "cuda_context_get_stream"):
            getattr(core, f"wp_{name}")  # raise if one is missing, rather than silently miss work
        self._core, self._watcher, self._work = core, watcher, WarpWork(core, watcher)
        self._gpus: dict[int, int] = {}  # by context
        self._graphs = watcher.graphs
        self._began: dict[Stream, Graph] = {}
        self._geometry_contexts: dict[int, int] = {}
        self._unregistered: set[int] = set()

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        watcher, tell = self._watcher, self._watcher.tell
        if name == "cuda_launch_kernel":
            return functools.partial(self._launch, function)
        before, after = getattr(self, f"_before_{name}", None), getattr(self, f"_after_{name}", None)
        if after is None and (described := native_call(name)):
            after = functools.partial(self._native_work, described)
        elif DESTROYS.fullmatch(name):
            before = self._geometry_destroyed
        elif before is None and after is None:
            if _DOES_WORK.fullmatch(name) and not name.startswith("free_"):
                after = lambda *_: self._watcher.report.not_seen.update([f"Warp's wp_{name}"])  # noqa: E731
            elif not name.startswith("cuda_graph_"):  # mute graph calls, which pause and resume captures
                return function

        def call(*args: Any) -> Any:
            if before is not None:
                tell(before, *args)
            muted = watcher.driver.mute(WHOLLY)
            try:
                result = function(*args)
            finally:
                watcher.driver.unmute(muted)
            answer = None if after is None else tell(after, result, *args)
            return result if answer is None else answer

        return call

    def _gpu(self, ctx: int | None) -> int:
        if ctx is None:
            return self._watcher.cuda.current_gpu()
        if ctx not in self._gpus:
            self._gpus[ctx] = self._core.wp_cuda_context_get_device_ordinal(ctx)
        return self._gpus[ctx]

    def _stream(self, ctx: int | None, handle: Any = _CURRENT_STREAM) -> Stream:
        handle = getattr(handle, "value", handle)
        if handle == _CURRENT_STREAM:
            handle = self._core.wp_cuda_context_get_stream(ctx or self._core.wp_cuda_context_get_current())
        return self._watcher.stream(handle, self._gpu(ctx))

    # Work

    def _launch(self, function: Callable[..., int], *args: Any) -> int:
        muted = self._watcher.driver.mute(WHOLLY)
        try:
            error = function(*args)
        finally:
            self._watcher.driver.unmute(muted)
        if not error:
            self._watcher.tell(self._launched, sys._getframe(1), *args)
        return error

    def _launched(self, caller: Any, ctx: int, function: Any, *rest: Any) -> None:
        *_, pointers, stream, _ = rest
        self._work.launch(self._stream(ctx, stream), function, pointers, caller)

    def _before_cuda_unload_module(self, *_: Any) -> None:
        self._work.forget_kernels()

    def _native_work(self, call: NativeCall, result: Any, *args: Any) -> None:
        if call.takes_id and args[0] not in self._geometry_contexts:
            self._watcher.report.not_seen["meshes, grids and volumes made before the check began"] += 1
            return
        ctx = args[0] if call.takes_context else self._geometry_contexts[args[0]] if call.takes_id else None
        if self._work.native(call, self._stream(ctx), args, result):
            self._geometry_contexts[result] = args[0]

    def _geometry_destroyed(self, geometry_id: int, *_: Any) -> None:
        self._geometry_contexts.pop(geometry_id, None)
        self._work.destroy_geometry(geometry_id)

    def _after_memset_device(self, _: Any, ctx: int, target: int, value: int, size: int, stream: Any) -> None:
        self._work.contiguous(self._stream(ctx, stream), address_of(target), 0, size)

    def _after_memcpy_d2d(self, done: bool, ctx: int, target: Any, source: Any, size: int, stream: Any) -> None:
        if done:
            self._work.contiguous(self._stream(ctx, stream), address_of(target), address_of(source), size)

    _after_memcpy_h2d = _after_memcpy_d2d

    def _after_memcpy_batch(self, done: bool, ctx: int, *arguments: Any) -> None:
        *batch, stream = arguments
        for target, source, size in copies_of_batch(*batch):
            self._after_memcpy_d2d(done, ctx, target, source, size, stream)

    def _after_memcpy_d2h(self, done: bool, ctx: int, target: Any, source: Any, size: int, handle: Any) -> None:
        self._after_memcpy_d2d(done, ctx, target, source, size, handle)
        stream, watcher = self._stream(ctx, handle), self._watcher
        if done and size and not watcher.capture_on(stream) and not watcher.buffers.find(address_of(target)):
            watcher.finish(stream)  # a copy to pageable memory blocks

    def _after_memcpy_p2p(self, done: bool, _: int, to: Any, __: int, source: Any, size: int, stream: Any) -> None:
        if done:
            self._work.contiguous(self._watcher.stream(stream), address_of(to), address_of(source), size)

    def _after_memcpy_h2h(self, done: bool, target: Any, source: Any, size: int) -> None:
        target, source = address_of(target), address_of(source)
        if self._watcher.buffers.find_seen(target) or self._watcher.buffers.find_seen(source):
            uses = contiguous_copy_uses(target, source, size, anywhere=False)
            self._watcher.work("Warp copies and fills", None, uses)

    def _after_memset_host(self, _: Any, target: Any, value: Any, size: int, count: int = 1) -> None:
        if self._watcher.buffers.find_seen(address := address_of(target)):
            use = Use(View.of_bytes(address, size * count), "a fill", writes=True)
            self._watcher.work("Warp copies and fills", None, [use])

    _after_memtile_host = _after_memset_host

    # Memory. A free is recorded before the call, since another thread may get the address as soon as it is freed.

    def _after_alloc_device_async(self, address: int | None, ctx: int, size: int, stream: Any, *_: Any) -> None:
        if address:
            self._watcher.allocated(address, size, self._gpu(ctx), self._stream(ctx, stream))

    def _after_alloc_device_default(self, address: int | None, ctx: int, size: int, *_: Any) -> None:
        if address:
            self._watcher.allocated(address, size, self._gpu(ctx))

    def _after_alloc_pinned(self, address: int | None, size: int, *_: Any) -> None:
        if address:
            self._watcher.allocated(address, size, None)

    def _before_free_device_async(self, ctx: int, address: int | None, *_: Any) -> None:
        self._watcher.freed(address_of(address), pooled=True)

    def _before_free_device_default(self, ctx: int | None, address: int | None) -> None:
        self._watcher.freed(address_of(address), pooled=False)

    def _before_free_pinned(self, address: int | None) -> None:
        self._watcher.freed(address_of(address), pooled=False)

    # Streams and events

    def _after_cuda_stream_create(self, handle: int | None, ctx: int, priority: int) -> None:
        if handle:
            self._unregistered.discard(handle)
            self._watcher.stream_created(handle, StreamFacts(self._gpu(ctx), blocking=True))

    def _before_cuda_stream_register(self, ctx: int, handle: int) -> None:
        self._unregistered.discard(handle)

    def _before_cuda_stream_unregister(self, ctx: int, handle: int) -> None:
        self._unregistered.add(handle)

    def _before_cuda_stream_destroy(self, ctx: int, handle: int) -> None:
        self._watcher.stream_destroyed(handle)

    def _before_cuda_context_set_stream(self, ctx: int, handle: int | None, sync: int) -> None:
        """Warp does not wait for the default stream, nor for one that a collected ``wp.Stream`` has unregistered."""
        if sync and (old := self._core.wp_cuda_context_get_stream(ctx)) and old not in self._unregistered:
            event = Event(self._gpu(ctx))
            self._watcher.record(event, self._stream(ctx, old))
            self._watcher.wait(self._stream(ctx, handle), event)

    def _before_cuda_event_destroy(self, event: int) -> None:
        self._watcher.event_destroyed(event)

    def _after_cuda_event_record(self, _: Any, event: int, stream: int | None, external: bool) -> None:
        self._watcher.record(self._watcher.event(event), self._watcher.stream(stream), external)

    def _after_cuda_stream_wait_event(self, _: Any, stream: int | None, event: int, external: bool) -> None:
        self._watcher.wait(self._watcher.stream(stream), self._watcher.event(event))

    def _after_cuda_stream_wait_stream(self, _: Any, stream: Any, other: Any, event: int, external: bool) -> None:
        self._after_cuda_event_record(None, event, other, external)
        self._after_cuda_stream_wait_event(None, stream, event, external)

    def _after_cuda_stream_synchronize(self, _: Any, stream: int | None) -> None:
        self._watcher.finish(self._watcher.stream(stream))

    def _after_cuda_event_synchronize(self, _: Any, event: int) -> None:
        self._watcher.finish(self._watcher.event(event))

    def _after_cuda_context_synchronize(self, _: Any, ctx: int | None) -> None:
        self._watcher.finish(self._gpu(ctx))

    _after_cuda_context_check = _after_cuda_context_synchronize

    def _after_cuda_stream_query(self, code: int, stream: int | None) -> int:
        return 0 if self._watcher.poll(self._watcher.stream(stream), code == 0) else code or _NOT_READY

    def _after_cuda_event_query(self, code: int, event: int) -> int:
        return 0 if self._watcher.poll(self._watcher.event(event), code == 0) else code or _NOT_READY

    # Graphs. The bodies of a conditional node count as if each of them ran once.

    def _before_cuda_graph_begin_capture(self, ctx: int, handle: int, *_: Any) -> None:
        self._stream(ctx, handle)  # a stream cannot be queried once it is capturing

    def _after_cuda_graph_begin_capture(self, began: bool, ctx: int, handle: int, *_: Any) -> None:
        stream = self._stream(ctx, handle)
        if began and not self._watcher.capture_on(stream):  # or else Warp is joining torch's capture
            self._began[stream] = self._watcher.begin_capture(stream, threading.get_ident(), user_site())

    def _after_cuda_graph_end_capture(self, ended: bool, ctx: int, handle: int, out: Any) -> None:
        if graph := self._began.pop(self._stream(ctx, handle), None):
            self._watcher.end_capture(graph)
            if ended and out._obj.value:
                self._graphs[out._obj.value] = graph

    def _after_cuda_graph_create_exec(self, made: bool, ctx: int, stream: int, handle: Any, out: Any) -> None:
        if made and (graph := self._graphs.get(address_of(handle))):
            self._graphs[out._obj.value] = graph
        elif made:
            self._graphs.pop(out._obj.value, None)  # CUDA reuses handles

    def _after_cuda_graph_insert_child_graph(self, done: bool, ctx: int, stream: int, handle: Any) -> None:
        parent, child = self._watcher.capture_on(self._stream(ctx, stream)), self._graphs.get(address_of(handle))
        if done and parent and child:
            parent.add_child(child)

    def _after_cuda_graph_insert_while(self, done: bool, ctx: int, stream: int, *rest: Any) -> None:
        condition = next(argument for argument in rest if isinstance(argument, ctypes._Pointer))
        use = Use(View.of_bytes(address_of(condition), 4), "a graph's condition", reads=True)
        self._watcher.work("graph conditions", self._stream(ctx, stream), [use])

    _after_cuda_graph_insert_if_else = _after_cuda_graph_insert_while

    def _after_cuda_graph_launch(self, launched: bool, executable: Any, stream: int | None) -> None:
        if launched:
            graph = self._graphs.get(address_of(executable))
            self._watcher.replay(graph, self._watcher.stream(stream), user_site())

    def retargeting(self, point_at: Callable[[CopyNodes, Any], Any]) -> Callable[[CopyNodes, Any], Any]:
        """``CapturedFill`` and ``CapturedRead`` retarget a graph's copy through the driver, which Warp does not see."""

        def aimed(node: CopyNodes, array: Any) -> None:
            if graph := self._graphs.get(address_of(node.graph.graph)):
                use = Use(_view_of(array), "a graph's copy", reads=True, writes=node.fills, anywhere=True)
                graph.moving_copy = [use]

        def call(node: CopyNodes, array: Any) -> Any:
            self._watcher.tell(aimed, node, array)
            return point_at(node, array)

        return call

    def _before_cuda_graph_destroy(self, ctx: int, handle: Any) -> None:
        if graph := self._graphs.get(address_of(handle)):
            for key in [key for key, other in self._graphs.items() if other is graph]:
                del self._graphs[key]
