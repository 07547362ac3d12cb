"""Reports ovrtx's calls to a watcher, and forwards them unchanged.

It uses only the API that ovrtx and its double have in common.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ovrtx_device._core.errors import clean_up_after
from ovrtx_device.testing._intercept.dlpack import GPU_DEVICE_TYPES, gpu_memory, tensor_in
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory
from ovrtx_device.testing._ordering.library_calls import in_library_call, library_call
from ovrtx_device.testing._ordering.ovrtx_calls import MappedAttribute, MappedOutput, Operation, RendererWork, Transfer
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._ordering.watcher import Watcher

_COPIED_IN_THE_CALL = 1  # DataAccess.SYNC
_HOST_MEMORY, _LINEAR_GPU_MEMORY = 1, 2  # Device.CPU and Device.CUDA
_PAYLOADS = ("data", "tensor", "tensors", "dest")  # the names of the data parameter in read and write calls

_Handler = Callable[[Intercepted, RendererWork], Any]


def watch_ovrtx(patches: Patches, ovrtx: Any, current_watcher: Callable[[], Watcher | None]) -> None:
    """Report calls to whatever ``current_watcher`` returns at the time, until ``patches`` are undone."""
    _RendererCalls(ovrtx, current_watcher).install(patches)


class _Subject(NamedTuple):
    """The id of the renderer, and the attribute, that a call or a binding applies to."""

    renderer: int | None
    attribute: str


class _RendererCalls:
    def __init__(self, ovrtx: Any, current_watcher: Callable[[], Watcher | None]) -> None:
        self._ovrtx, self._current_watcher = ovrtx, current_watcher
        self._work: RendererWork | None = None
        # These tables are keyed by the id of an ovrtx object. An entry is removed when its object is collected.
        self._subjects: dict[int, _Subject] = {}  # of bindings, and of the operations that will return one
        self._operations: dict[int, Operation] = {}
        self._mapped_attributes: dict[int, MappedAttribute] = {}
        self._mapped_outputs: dict[int, MappedOutput] = {}

    def install(self, patches: Patches) -> None:
        queued = [name for name in dir(getattr(self._ovrtx, "Renderer", None)) if name.endswith("_async")]
        on_renderer: dict[str, _Handler] = {
            **{name.removesuffix("_async"): self._operate for name in queued},
            **dict.fromkeys(["bind_attribute", "bind_array_attribute"], self._bind),
            **dict.fromkeys(["write_attribute", "write_array_attribute"], self._transfer),
            **dict.fromkeys(["read_attribute", "read_array_attribute"], self._read),
            "map_attribute": self._map_attribute,
            "unmap_attribute": self._unmap_attribute,
            "step": self._step,
            "destroy": self._drain,
        }
        handlers: list[tuple[str, str, _Handler]] = [
            *(("Renderer", f"{name} {name}_async", handler) for name, handler in on_renderer.items()),
            ("AttributeBinding", "write write_async", self._transfer),
            ("AttributeBinding", "map", self._map_attribute),
            ("AttributeBinding", "unbind", self._operate),
            ("AttributeMapping", "unmap unmap_async __exit__", self._unmap_attribute),
            ("AttributeMapping", "__del__", _run_as_library),
            ("Operation", "wait", self._wait),
            ("RenderVarOutput", "map", self._map_output),
            ("MappedRenderVar", "wait wait_on", self._wait_for_output),
            ("MappedRenderVar", "unmap __exit__", self._unmap_output),
            ("MappedRenderVar", "__del__", _run_as_library),
        ]
        for kind, names, handler in handlers:
            watched = functools.partial(self._if_watched, handler)
            patches.intercept(getattr(self._ovrtx, kind, None), names, Depth.WATCHING, watched)

    def _if_watched(self, handler: _Handler, call: Intercepted) -> Any:
        watcher = self._current_watcher()
        if watcher is None or in_library_call(watcher.tracker):  # ovrtx's internal calls are not hand-offs
            return call.run()
        if self._work is None or self._work.watcher != watcher:
            self._work = RendererWork(watcher)
        return handler(call, self._work)

    def _operate(
        self, call: Intercepted, work: RendererWork, describe: Callable[[Operation], None] | None = None
    ) -> Any:
        """Run a call that queues one operation. Unless it is an ``_async`` call, it also waits for that operation."""
        result, is_async = _run_as_library(call, work), call.name.endswith("_async")
        with work.watcher.guarded():
            operation = work.next_operation(self._subject(call).renderer)
            try:
                if describe:
                    describe(operation)
            except SimulationError as error:
                # The caller never receives the operation, and dropping it without a wait would also warn.
                if is_async:
                    clean_up_after(error, result.wait)
                raise
            if not is_async or call["data_access"] == _COPIED_IN_THE_CALL:
                work.finish(operation)
            if is_async:
                owner = "Renderer." if isinstance(call.receiver, self._ovrtx.Renderer) else ""
                work.expect_wait(operation, owner + call.name)
                self._remember(self._operations, result, operation, lambda: work.drop(operation))
        return result

    def _step(self, call: Intercepted, work: RendererWork) -> Any:
        return self._operate(call, work, work.step)

    def _drain(self, call: Intercepted, work: RendererWork) -> Any:
        return self._operate(call, work, work.drain)

    def _wait(self, call: Intercepted, work: RendererWork) -> Any:
        result = True  # the operation also counts as finished if the wait raises
        try:
            result = _run_as_library(call, work)
        finally:
            if result is not None and (operation := self._operations.get(id(call.receiver))):
                with work.watcher.guarded():
                    work.finish(operation)
        if (subject := self._subjects.get(id(call.receiver))) and isinstance(result, self._ovrtx.AttributeBinding):
            with work.watcher.guarded():
                self._remember(self._subjects, result, subject)
        return result

    def _bind(self, call: Intercepted, work: RendererWork) -> Any:
        result = self._operate(call, work)
        with work.watcher.guarded():
            self._remember(self._subjects, result, self._subject(call))
        return result

    def _read(self, call: Intercepted, work: RendererWork) -> Any:
        return self._drain(call, work) if call["dest"] is None else self._transfer(call, work)

    def _transfer(self, call: Intercepted, work: RendererWork) -> Any:
        describe = None
        with work.watcher.guarded():
            [data] = [call[name] for name in _PAYLOADS if call[name] is not None] or [()]
            tensors = data if isinstance(data, list | tuple) else [data]
            memory = [part for tensor in tensors for part in _memory_of(tensor, call["cuda_stream"])]
            fence = Fence(call["cuda_stream"], call["cuda_event"])
            transfer = Transfer(self._subject(call).attribute, memory, fence, is_read=call["dest"] is not None)
            work.check_transfer(transfer)
            describe = functools.partial(work.transfer, transfer=transfer)
        return self._operate(call, work, describe)

    def _map_attribute(self, call: Intercepted, work: RendererWork) -> Any:
        mapping = _run_as_library(call, work)
        with work.watcher.guarded():
            self._remember(self._subjects, mapping, self._subject(call))
            if memory := _memory_of(getattr(mapping, "tensor", None)):
                mapped = work.map_attribute(*self._subject(call), memory)
                self._remember(self._mapped_attributes, mapping, mapped, functools.partial(work.drop_attribute, mapped))
        return mapping

    def _unmap_attribute(self, call: Intercepted, work: RendererWork) -> Any:
        mapped = self._mapped_attributes.get(id(call.receiver if call["mapping"] is None else call["mapping"]))
        if mapped is not None and not mapped.is_open:
            return _run_as_library(call, work)
        if mapped is not None and (fence := _release_fence(call)):  # report before the call, which frees the memory
            with work.watcher.guarded():
                work.unmap_attribute(mapped, fence)
        return self._operate(call, work)

    def _map_output(self, call: Intercepted, work: RendererWork) -> Any:
        output, mapping = call.receiver, _run_as_library(call, work)
        with work.watcher.guarded():
            tensors = mapping.values() if call["device"] == _LINEAR_GPU_MEMORY else ()  # a CUDA array has no address
            if memory := [part for tensor in tensors for part in _memory_of(tensor)]:
                path = getattr(output, "render_var_path", None) or output.name
                mapped = work.map_output(path, memory, call["sync_stream"], mapping.wait_event)
                self._remember(self._mapped_outputs, mapping, mapped, functools.partial(work.release_output, mapped))
            elif call["device"] == _HOST_MEMORY:
                work.map_output_on_host()
        return mapping

    def _wait_for_output(self, call: Intercepted, work: RendererWork) -> None:
        _run_as_library(call, work)
        if mapped := self._mapped_outputs.get(id(call.receiver)):
            with work.watcher.guarded():
                work.wait_for_output(mapped, call["stream"])

    def _unmap_output(self, call: Intercepted, work: RendererWork) -> Any:
        if (mapped := self._mapped_outputs.get(id(call.receiver))) and (fence := _release_fence(call)):
            with work.watcher.guarded():  # report before the call, because a failed unmap also ends the mapping
                work.unmap_output(mapped, fence)
        return _run_as_library(call, work)

    def _subject(self, call: Intercepted) -> _Subject:
        if isinstance(call.receiver, self._ovrtx.Renderer):
            return _Subject(id(call.receiver), str(call["attribute_name"]))
        return self._subjects.get(id(call.receiver), _Subject(None, "a bound attribute"))

    def _remember(
        self, table: dict[int, Any], thing: object, value: object, when_collected: Callable[[], None] | None = None
    ) -> None:
        if id(thing) not in table:
            table[id(thing)] = value
            weakref.finalize(thing, self._collected, table, id(thing), when_collected, self._work).atexit = False

    def _collected(
        self, table: dict[int, Any], key: int, step: Callable[[], None] | None, work: RendererWork | None
    ) -> None:
        del table[key]
        if step and work and work.watcher == self._current_watcher():
            # A finalizer cannot raise. Any fault is recorded, and reported when the check ends.
            with work.watcher.guarded(), contextlib.suppress(SimulationError):
                step()


def _run_as_library(call: Intercepted, work: RendererWork) -> Any:
    with library_call(work.watcher.tracker):
        return call.run()


def _release_fence(call: Intercepted) -> Fence | None:
    """The fence of an unmap call, or ``None`` if the call has both a stream and an event.

    ovrtx rejects such a call, and the mapping stays open.
    """
    return Fence(call["stream"], call["event"]) if call["event"] is None or call["stream"] is None else None


def _memory_of(tensor: Any, stream: int | None = None) -> list[GpuMemory]:
    """The GPU memory of ``tensor``, found by exporting it through DLPack as ovrtx does.

    The producer may make ``stream`` wait for its own stream during the export, and that wait counts as ordering.
    """
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] not in GPU_DEVICE_TYPES:
        return []
    try:
        capsule = tensor.__dlpack__() if stream is None else tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError):  # ovrtx's own export will raise the same error to the caller
        return []
    return gpu_memory([tensor_in(capsule)])
