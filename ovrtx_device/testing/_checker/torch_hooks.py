"""Watches torch: its operators through a dispatch mode, and its events and waits through its GPU trace."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.cuda import _gpu_trace
from torch.utils._python_dispatch import TorchDispatchMode

from ovrtx_device.testing._checker.captures import Graph
from ovrtx_device.testing._checker.torch_operators import Touch, call, tensors_in, touches_of
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.history import Access
from ovrtx_device.testing._ordering.sites import user_site


def start_trace() -> bool:
    """Switch torch's GPU trace on, if it has CUDA. It cannot be switched off, but without callbacks it does nothing."""
    if torch.version.cuda is None:
        return False
    torch._C._activate_gpu_trace()
    return True


def gpu_of(tensor: Any) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def current_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def cuda_stream(stream: Any) -> Any:
    """Operators get a plain ``torch.Stream``, which does not tell its handle."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def watch_torch(patches: Patches, watcher: GpuWatcher, owner: threading.Thread) -> None:
    """A dispatch mode belongs to one thread, and to the backward passes that it starts. That thread is ``owner``."""
    if not start_trace():
        return
    hooks = _TorchHooks(watcher)
    for name, callback in hooks.callbacks().items():
        callbacks = getattr(_gpu_trace, f"{name}Callbacks").callback_list
        callbacks.append(callback)
        patches.callback(callbacks.remove, callback)
    patches.replace(torch.cuda.Event, "query", functools.partial(hooks.polling, lambda e: watcher.event(e.cuda_event)))
    patches.replace(torch.cuda.Stream, "query", functools.partial(hooks.polling, hooks.stream_of))
    for name in ("capture_begin", "capture_end", "replay"):
        patches.replace(torch.cuda.CUDAGraph, name, getattr(hooks, name))
    if threading.current_thread() is owner:
        patches.enter_context(_Operators(hooks))
    else:
        watcher.report.not_seen["torch's operators, because another thread imported it"] += 1


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, hooks: _TorchHooks) -> None:
        super().__init__()
        self._hooks = hooks

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would quietly stop compiling

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._hooks.run(operator, args, kwargs or {})


@dataclass
class _Block:
    """A tensor's storage, which torch's caching allocator cut out of a larger allocation."""

    buffer: Buffer
    stream: Stream
    other_streams: set[Stream] = field(default_factory=set)
    """The allocator is taken to wait for these before it reuses the block."""


class _ThisThread(threading.local):
    delayed: list[tuple[Any, ...]] | None = None
    has_mode = False


class _TorchHooks:
    def __init__(self, watcher: GpuWatcher) -> None:
        self._watcher, self._thread = watcher, _ThisThread()
        self._blocks: dict[int, _Block] = {}
        self._graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()

    def callbacks(self) -> dict[str, Callable[..., None]]:
        watcher = self._watcher
        waits: dict[str, Callable[..., None]] = {
            "EventRecord": lambda gpu, event, stream: watcher.record(watcher.event(event), watcher.stream(stream, gpu)),
            "EventWait": lambda gpu, event, stream: watcher.wait(watcher.stream(stream, gpu), watcher.event(event)),
            "EventDeletion": lambda gpu, event: watcher.event_destroyed(event),
            "EventSynchronization": lambda gpu, event: watcher.finish(watcher.event(event)),
            "StreamSynchronization": lambda gpu, stream: watcher.finish(watcher.stream(stream, gpu)),
            "DeviceSynchronization": watcher.finish,
        }
        callbacks = {name: functools.partial(watcher.tell, self._traced, note) for name, note in waits.items()}
        callbacks["MemoryAllocation"] = functools.partial(watcher.tell, self._allocated)
        return {**callbacks, "MemoryDeallocation": functools.partial(watcher.tell, self._freed)}

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """A wait inside an operator, as in ``item()``, comes after its work. So it is noted after that too."""
        tell, thread = self._watcher.tell, self._thread
        thread.has_mode = True
        if getattr(operator, "namespace", None) != "aten":
            tell(self._not_seen, operator, args)
            return operator(*args, **kwargs)
        outer, thread.delayed = thread.delayed, []
        try:
            result = call(operator, args, kwargs)
            tell(self._ran, operator, args, kwargs, result)
            return result
        finally:
            delayed, thread.delayed = thread.delayed or [], outer
            for note in delayed:
                tell(*note)

    def stream_of(self, stream: Any) -> Stream:
        return self._watcher.stream(stream.cuda_stream, stream.device_index)

    def polling(self, find: Callable[[Any], Any], query: Callable[[Any], bool]) -> Callable[[Any], bool]:
        @functools.wraps(query)
        def poll(thing: Any) -> bool:
            is_finished = query(thing)
            answer = self._watcher.tell(lambda: self._watcher.poll(find(thing), is_finished))
            return is_finished if answer is None else answer

        return poll

    def capture_begin(self, begin: Callable[..., None]) -> Callable[..., None]:
        def begun(graph: Any, stream: Stream) -> None:
            self._graphs[graph] = self._watcher.begin_capture(stream)

        @functools.wraps(begin)
        def watched(graph: Any, *args: Any, **kwargs: Any) -> None:
            stream = self._watcher.tell(self._current)  # the driver cannot be asked about it once it is capturing
            begin(graph, *args, **kwargs)
            self._watcher.tell(begun, graph, stream)

        return watched

    def capture_end(self, end: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(end)
        def watched(graph: Any) -> None:
            try:
                end(graph)
            finally:
                if graph in self._graphs:
                    self._watcher.tell(self._watcher.end_capture, self._graphs[graph])

        return watched

    def replay(self, replay: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(replay)
        def watched(graph: Any) -> None:
            replay(graph)
            self._watcher.tell(lambda: self._watcher.replay(self._graphs.get(graph), self._current()))

        return watched

    def _current(self, gpu: int | None = None) -> Stream:
        gpu = self._watcher.cuda.current_gpu() if gpu is None else gpu
        return self._watcher.stream(current_stream(gpu), gpu)

    def _traced(self, note: Callable[..., None], *handles: int) -> None:
        gpu = self._watcher.cuda.current_gpu()
        if self._thread.delayed is None:
            note(gpu, *handles)
        else:
            self._thread.delayed.append((note, gpu, *handles))

    def _not_seen(self, operator: Any, args: Any) -> None:
        """The work of NCCL, or of a custom operator, may be on any stream."""
        if any(gpu_of(tensor) is not None for tensor in tensors_in(args)):
            name = getattr(operator, "namespace", "")
            self._watcher.report.not_seen["NCCL" if "c10d" in name else f"torch's operator {operator}"] += 1

    def _ran(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        watcher = self._watcher
        if operator is torch.ops.aten.record_stream.default:
            self._record_stream(*args)
            return
        touches = touches_of(operator, args, kwargs, result)
        gpus = [gpu_of(touch.tensor) for touch in touches]
        streams = {gpu: self._current(gpu) for gpu in dict.fromkeys(gpus) if gpu is not None}
        first = next(iter(streams.values()), None)
        work: dict[Stream | None, list[Use]] = {}
        for touch, gpu in zip(touches, gpus, strict=True):
            stream = first if gpu is None else streams[gpu]
            if self._is_tracked(touch, gpu, stream) and (touch.reads or touch.writes):
                tensor, size = touch.tensor, touch.tensor.element_size()
                view = View(tensor.data_ptr(), tuple(tensor.shape), tuple(n * size for n in tensor.stride()), size)
                work.setdefault(stream, []).append(Use(view, touch.by, touch.reads, touch.writes, anywhere=True))
        for stream, uses in work.items():
            watcher.work("torch operators", stream, uses)

    def _is_tracked(self, touch: Touch, gpu: int | None, stream: Stream | None) -> bool:
        """Whether a tensor is on a GPU or pinned. Memory that torch owns becomes a buffer when it is first met."""
        storage, buffers = touch.tensor.untyped_storage(), self._watcher.buffers
        address, size = storage.data_ptr(), storage.nbytes()
        if not address or not size:
            return False
        if gpu is None:
            if buffers.find_seen(address):
                return True
            if stream is None or not buffers.whole_allocation(address):
                return False
            # torch reuses pinned memory only when its copies are over, so each storage starts afresh.
            buffer = self._new_buffer(address, size, None)
            weakref.finalize(storage, self._watcher.tell, buffers.discard, buffer).atexit = False
            return True
        assert stream is not None
        block = self._blocks.get(address)
        if (block is None or block.buffer.size != size) and storage.resizable():  # else it is borrowed, as from Warp
            block = self._blocks[address] = _Block(self._new_buffer(address, size, gpu), stream)
            if allocation := buffers.whole_allocation(address):
                block.buffer.history = allocation.history  # what is left running on the memory outlives the tensor
            if self._watcher.capture_on(stream) and touch.is_result:
                self._watcher.graph_owned.add(block.buffer)
        if block is not None and stream is not block.stream and (touch.reads or touch.writes):
            block.other_streams.add(stream)  # autograd and NCCL call record_stream unseen
        return True

    def _new_buffer(self, address: int, size: int, gpu: int | None) -> Buffer:
        buffer = self._watcher.allocated(address, size, gpu)
        buffer.label = f"the torch tensor from {buffer.site.location}"
        return buffer

    def _record_stream(self, tensor: Any, stream: Any) -> None:
        if list(tensors_in(tensor)) and (gpu := gpu_of(tensor)) is not None:
            self._is_tracked(Touch(tensor, ""), gpu, self._current(gpu))
            if block := self._blocks.get(tensor.untyped_storage().data_ptr()):
                block.other_streams.add(self.stream_of(cuda_stream(stream)))

    def _allocated(self, address: int) -> None:
        """The one sign of work on a thread that has no dispatch mode."""
        if not self._thread.has_mode and not torch._C._len_torch_dispatch_stack():
            self._watcher.report.not_seen["torch's work on other threads"] += 1

    def _freed(self, address: int) -> None:
        if (block := self._blocks.pop(address, None)) is None:
            return
        buffer, ordering = block.buffer, self._watcher.tracker.ordering
        buffer.ended = ("freed", user_site(), "Keep the tensor for as long as a graph or a Warp array refers to it.")
        self._watcher.buffers.discard(buffer)
        if clocks := [ordering.queued_on(stream) for stream in block.other_streams]:

            def is_waited_for(access: Access) -> bool:
                return access.owner is buffer and any(map(access.is_over_by, clocks))

            buffer.history.forget(is_waited_for)
