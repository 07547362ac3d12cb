"""Tells the watcher which bytes each of torch's operators reads and writes, which the driver does not know."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from ovrtx_device.testing._checker import torch_operators
from ovrtx_device.testing._checker.driver_queue import IN_OPERATOR, DriverQueue
from ovrtx_device.testing._checker.torch_memory import Block, TorchMemory
from ovrtx_device.testing._checker.torch_operators import Operator, hide_from_compiler, hook_this_thread
from ovrtx_device.testing._checker.torch_waits import TorchWaits
from ovrtx_device.testing._checker.torch_work import TorchWork, Touch
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import user_site

_FAILED = object()


def has_cuda() -> bool:
    return torch.version.cuda is not None


def gpu_of(tensor: Any) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def current_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def cuda_stream(stream: Any) -> Any:
    """Operators get a plain ``torch.Stream``, which does not tell its handle."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def watch_torch(patches: Patches, watcher: GpuWatcher) -> None:
    """Operators are described on this thread and on those that start later. On others only the driver sees them."""
    if not has_cuda():
        return
    hooks = _TorchHooks(watcher)
    for function in (GpuWatcher.tell, DriverQueue.read, TorchMemory.freed):
        hide_from_compiler(function.__code__)
    watcher.once_without_driver(functools.partial(TorchWaits(watcher, hooks.current).install, patches))
    patches.replace(torch.cuda.Event, "query", functools.partial(hooks.polling, lambda e: watcher.event(e.cuda_event)))
    patches.replace(torch.cuda.Stream, "query", functools.partial(hooks.polling, hooks.stream_of))
    patches.replace(wp, "from_torch", hooks.lending)
    patches.callback(hooks.memory.forget)
    if torch_operators.register_kernels() is None:
        watcher.report.not_seen["what torch's operators read and write, because their dispatch key is taken"] += 1
        return
    if threading.current_thread() is not threading.main_thread() and watcher.serves_a_run:
        watcher.report.not_seen["what the main thread's operators read and write, since another imported torch"] += 1
    torch_operators.hooks.append(hooks.run)
    patches.callback(torch_operators.hooks.remove, hooks.run)
    patches.replace(threading.Thread, "_bootstrap_inner", _hooking_its_thread)
    hook_this_thread()
    patches.callback(hook_this_thread, False)


def _hooking_its_thread(start: Callable[[Any], None]) -> Callable[[Any], None]:
    def hooked(thread: Any) -> None:
        hook_this_thread()
        start(thread)

    return hooked


class _HasMemory(dict[type, bool | None]):
    """``None`` for what is no tensor. False for one such as DTensor, which passes operators on to those inside it."""

    def __missing__(self, kind: Any) -> bool | None:
        is_tensor = issubclass(kind, torch.Tensor)
        return self.setdefault(kind, kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ if is_tensor else None)


_has_memory = _HasMemory()


class _TorchHooks:
    def __init__(self, watcher: GpuWatcher) -> None:
        self._watcher, self.memory = watcher, TorchMemory(watcher)
        self._work = TorchWork(watcher, self.memory, self.current)

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        tensors = []
        for position, name, by, is_written in operator.tensor_parameters:
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in value if type(value) is list else (value,):
                if (has_memory := _has_memory[type(tensor)]) is False:
                    return operator.call(args, kwargs)
                if has_memory:
                    tensors.append((tensor, by, is_written))
        watcher, thread = self._watcher, threading.get_ident()
        watcher.in_operator[thread], muted = [], watcher.mute(IN_OPERATOR)
        result: Any = _FAILED
        try:
            result = operator.call(args, kwargs)
            return result
        finally:
            watcher.unmute(muted)
            watcher.tell_in_passing(self._ran, operator, args, tensors, result, thread)

    def current(self, gpu: int) -> Stream:
        return self._watcher.stream(current_stream(gpu), gpu)

    def stream_of(self, stream: Any) -> Stream:
        return self._watcher.stream(stream.cuda_stream, stream.device_index)

    def polling(self, find: Callable[[Any], Any], query: Callable[[Any], bool]) -> Callable[[Any], bool]:
        @functools.wraps(query)
        def poll(thing: Any) -> bool:
            with self._watcher.muted():
                is_finished = query(thing)
            answer = self._watcher.tell(lambda: self._watcher.poll(find(thing), is_finished))
            return is_finished if answer is None else answer

        return poll

    def lending(self, from_torch: Callable[..., Any]) -> Callable[..., Any]:
        """Warp may be the first to use a tensor, which then no operator has shown."""

        @functools.wraps(from_torch)
        def lend(t: Any, *args: Any, **kwargs: Any) -> Any:
            array = from_torch(t, *args, **kwargs)
            self._watcher.tell(self._meet, t)
            return array

        return lend

    def _meet(self, tensor: Any) -> Block | None:
        if not _has_memory[type(tensor)] or (gpu := gpu_of(tensor)) is None or not tensor.numel():
            return None
        if (block := self.memory.block_of(tensor.untyped_storage(), gpu, self.current(gpu), user_site())) is not None:
            self.memory.buffer_of(block)
        return block

    def _ran(self, operator: Operator, args: Any, tensors: list[Any], result: Any, thread: int) -> None:
        """A wait inside an operator, as in ``item()``, comes after its work. So it is noted after that too."""
        watcher = self._watcher
        if result is not _FAILED and not watcher.in_library:
            with torch._C.DisableTorchFunction():  # a subclass, or a mode of the program's, must not notice us
                if operator.name != "record_stream":
                    self._work.note(_touches(operator, tensors, result), len(tensors))
                elif args[0].layout is torch.strided and (block := self._meet(args[0])) is not None:
                    block.recorded_streams = (*{*block.recorded_streams, self.stream_of(cuda_stream(args[1]))},)
        for note in watcher.in_operator.pop(thread, ()):
            note()


def _touches(operator: Operator, tensors: list[Any], result: Any) -> list[Touch]:
    touches = [(tensor, gpu_of(tensor), by, is_written) for tensor, by, is_written in tensors]
    for value in result if isinstance(result, (list, tuple)) else (result,):
        for tensor in value if type(value) is list else (value,):
            if _has_memory[type(tensor)]:
                touches.append((tensor, gpu_of(tensor), operator.by, True))
    return touches
