"""Tells a watcher of ovrtx's calls, which are passed on unchanged. It uses only what ovrtx and its double both have."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ovrtx_device.testing._layer.dlpack import GPU_DEVICE_TYPES, gpu_memory, tensor_in
from ovrtx_device.testing._layer.patching import Depth, Intercepted, Patches
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory
from ovrtx_device.testing._ordering.ovrtx_calls import MappedAttribute, MappedOutput, RendererWork
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._ordering.watcher import Watcher

_COPIED_IN_THE_CALL = 1  # DataAccess.SYNC
_LINEAR_GPU_MEMORY = 2  # Device.CUDA
_PAYLOADS = ("data", "tensor", "tensors", "dest")  # what the calls that move values name them
_BLOCKING = "reset open_usd open_usd_from_string clone_usd update_from_stage read_array_attribute"


def watch_ovrtx(patches: Patches, ovrtx: Any, current_watcher: Callable[[], Watcher | None]) -> None:
    """Report calls to whatever ``current_watcher`` returns at the time, until ``patches`` are undone."""
    _RendererCalls(current_watcher).install(patches, ovrtx)


class _Thread(threading.local):
    is_inside = False  # of one of ovrtx's calls, whose own calls are no hand-offs


class _RendererCalls:
    def __init__(self, current_watcher: Callable[[], Watcher | None]) -> None:
        self._current_watcher, self._thread = current_watcher, _Thread()
        self._work: RendererWork | None = None
        # Each is keyed by the id of one of ovrtx's objects, until that is collected.
        self._attributes: dict[int, str] = {}
        self._operations: dict[int, int] = {}
        self._mapped_attributes: dict[int, MappedAttribute] = {}
        self._mapped_outputs: dict[int, MappedOutput] = {}

    def install(self, patches: Patches, ovrtx: Any) -> None:
        handlers = [
            ("Renderer", _with_twins("bind_attribute bind_array_attribute"), self._bind),
            ("Renderer", _with_twins("write_attribute write_array_attribute read_attribute"), self._transfer),
            ("Renderer", _with_twins("map_attribute"), self._map_attribute),
            ("Renderer", _with_twins("unmap_attribute"), self._unmap_attribute),
            ("Renderer", _with_twins(_BLOCKING) + " destroy", self._operate),
            ("Renderer", _with_twins("step"), self._step),
            ("AttributeBinding", _with_twins("write"), self._transfer),
            ("AttributeBinding", "map", self._map_attribute),
            ("AttributeBinding", "unbind", self._operate),
            ("AttributeMapping", _with_twins("unmap") + " __exit__", self._unmap_attribute),
            ("AttributeMapping", "__del__", self._unseen),
            ("Operation", "wait", self._wait),
            ("RenderVarOutput", "map", self._map_output),
            ("MappedRenderVar", "wait wait_on", self._wait_for_output),
            ("MappedRenderVar", "unmap __exit__", self._unmap_output),
        ]
        for kind, names, handler in handlers:
            patches.intercept(
                getattr(ovrtx, kind, None), names, Depth.WATCHING, functools.partial(self._if_watched, handler)
            )

    def _if_watched(self, handler: Callable[[Intercepted, RendererWork], Any], call: Intercepted) -> Any:
        watcher = self._current_watcher()
        if watcher is None or self._thread.is_inside:
            return call.run()
        if self._work is None or self._work.watcher != watcher:
            self._work = RendererWork(watcher)
        return handler(call, self._work)

    def _unseen(self, call: Intercepted, work: RendererWork) -> Any:
        self._thread.is_inside = True
        try:
            with work.watcher.library_call():
                return call.run()
        finally:
            self._thread.is_inside = False

    def _operate(self, call: Intercepted, work: RendererWork, describe: Callable[[int], None] | None = None) -> Any:
        """Make a call that queues one operation, and that also waits for it unless it is an ``_async`` one."""
        result = self._unseen(call, work)
        with work.watcher.guarded():
            operation = work.next_operation()
            if describe:
                describe(operation)
            if not call.name.endswith("_async") or call["data_access"] == _COPIED_IN_THE_CALL:
                work.finish(operation)
            if call.name.endswith("_async"):
                work.expect_wait(operation, call.name)
                self._remember(self._operations, result, operation, lambda: work.finish(operation))
        return result

    def _step(self, call: Intercepted, work: RendererWork) -> Any:
        return self._operate(call, work, work.step)

    def _wait(self, call: Intercepted, work: RendererWork) -> Any:
        result = True  # a wait that raises has ended too
        try:
            result = self._unseen(call, work)
        finally:
            if result is not None and (operation := self._operations.get(id(call.receiver))):
                with work.watcher.guarded():
                    work.finish(operation)
        return result

    def _bind(self, call: Intercepted, work: RendererWork) -> Any:
        binding = self._operate(call, work)
        if not call.name.endswith("_async"):
            with work.watcher.guarded():
                self._remember(self._attributes, binding, call["attribute_name"])
        return binding

    def _transfer(self, call: Intercepted, work: RendererWork) -> Any:
        def describe(operation: int) -> None:
            [data] = [call[name] for name in _PAYLOADS if call[name] is not None] or [()]
            tensors = data if isinstance(data, list | tuple) else [data]
            memory = [part for tensor in tensors for part in _memory_of(tensor, call["cuda_stream"])]
            fence = Fence(call["cuda_stream"], call["cuda_event"])
            work.transfer(operation, self._attribute(call), memory, fence, is_read=call["dest"] is not None)

        return self._operate(call, work, describe)

    def _map_attribute(self, call: Intercepted, work: RendererWork) -> Any:
        mapping = self._unseen(call, work)
        with work.watcher.guarded():
            if memory := _memory_of(getattr(mapping, "tensor", None)):
                mapped = work.map_attribute(self._attribute(call), memory)
                self._remember(self._mapped_attributes, mapping, mapped, functools.partial(work.drop_attribute, mapped))
        return mapping

    def _unmap_attribute(self, call: Intercepted, work: RendererWork) -> Any:
        mapped = self._mapped_attributes.get(id(call.receiver if call["mapping"] is None else call["mapping"]))
        if mapped is None or not mapped.is_open:
            return self._unseen(call, work)
        # First, because ovrtx frees the memory. What it refuses to unmap stays mapped.
        if call["event"] is None or call["stream"] is None:
            with work.watcher.guarded():
                work.unmap_attribute(work.next_operation(), mapped, Fence(call["stream"], call["event"]))
        return self._operate(call, work)

    def _map_output(self, call: Intercepted, work: RendererWork) -> Any:
        output, mapping = call.receiver, self._unseen(call, work)
        with work.watcher.guarded():
            tensors = mapping.values() if call["device"] == _LINEAR_GPU_MEMORY else ()  # a CUDA array has no address
            if memory := [part for tensor in tensors for part in _memory_of(tensor)]:
                path = getattr(output, "render_var_path", None) or output.name
                mapped = work.map_output(path, memory, call["sync_stream"], mapping.wait_event)
                self._remember(self._mapped_outputs, mapping, mapped, functools.partial(work.release_output, mapped))
        return mapping

    def _wait_for_output(self, call: Intercepted, work: RendererWork) -> None:
        self._unseen(call, work)
        if mapped := self._mapped_outputs.get(id(call.receiver)):
            with work.watcher.guarded():
                work.wait_for_output(mapped, call["stream"])

    def _unmap_output(self, call: Intercepted, work: RendererWork) -> Any:
        result = self._unseen(call, work)
        if mapped := self._mapped_outputs.get(id(call.receiver)):
            with work.watcher.guarded():
                work.unmap_output(mapped, Fence(call["stream"], call["event"]))
        return result

    def _attribute(self, call: Intercepted) -> str:
        return str(call["attribute_name"] or self._attributes.get(id(call.receiver), "a bound attribute"))

    def _remember(
        self, table: dict[int, Any], thing: object, value: object, when_collected: Callable[[], None] | None = None
    ) -> None:
        table[id(thing)] = value
        weakref.finalize(thing, self._collected, table, id(thing), when_collected, self._work).atexit = False

    def _collected(
        self, table: dict[int, Any], key: int, step: Callable[[], None] | None, work: RendererWork | None
    ) -> None:
        del table[key]
        if step and work and work.watcher == self._current_watcher():
            # A finalizer cannot raise. A fault has been recorded, and is reported at the end.
            with work.watcher.guarded(), contextlib.suppress(SimulationError):
                step()


def _with_twins(names: str) -> str:
    return " ".join(f"{name} {name}_async" for name in names.split())


def _memory_of(tensor: Any, stream: int | None = None) -> list[GpuMemory]:
    """Asks as ovrtx asks. The producer may order ``stream`` behind its own, which the watcher has to hear of."""
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] not in GPU_DEVICE_TYPES:
        return []
    capsule = tensor.__dlpack__() if stream is None else tensor.__dlpack__(stream=stream)
    return gpu_memory([tensor_in(capsule)])
