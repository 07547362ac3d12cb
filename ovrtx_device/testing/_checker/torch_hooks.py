"""Hooks torch to record which bytes each operator reads and writes, which the CUDA driver does not report."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import warp as wp

from ovrtx_device.testing._checker import torch_operators, torch_work
from ovrtx_device.testing._checker.driver_queue import IN_OPERATOR, DriverQueue
from ovrtx_device.testing._checker.torch_memory import Block, TorchMemory
from ovrtx_device.testing._checker.torch_operators import Operator, hide_from_compiler, hook_this_thread
from ovrtx_device.testing._checker.torch_waits import TorchWaits
from ovrtx_device.testing._checker.torch_work import TorchWork, Touch
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import user_site


def has_cuda() -> bool:
    return torch.version.cuda is not None


def current_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def cuda_stream(stream: Any) -> Any:
    """Convert the plain ``torch.Stream`` that operators receive, which does not expose its CUDA handle."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def watch_torch(patches: Patches, watcher: GpuWatcher) -> None:
    """Hook operators on this thread and on threads that start later. On others only their driver calls are seen."""
    if not has_cuda():
        return
    hooks = _TorchHooks(watcher)
    for function in (GpuWatcher.tell, DriverQueue.read, TorchMemory.freed):
        hide_from_compiler(function.__code__)
    watcher.driver.add_fallback(functools.partial(TorchWaits(watcher, hooks.current).install, patches))
    patches.replace(torch.cuda.Event, "query", functools.partial(hooks.polling, lambda e: watcher.event(e.cuda_event)))
    patches.replace(torch.cuda.Stream, "query", functools.partial(hooks.polling, hooks.stream_of))
    patches.replace(wp, "from_torch", hooks.lending)
    patches.replace(torch.Tensor, "__dlpack__", hooks.lending)
    patches.replace(torch.Tensor, "__cuda_array_interface__", lambda old: property(hooks.lending(old.fget)))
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
    """By type: ``None`` for a non-tensor; False for a wrapper such as DTensor, which dispatches to inner tensors."""

    def __missing__(self, kind: Any) -> bool | None:
        is_tensor = issubclass(kind, torch.Tensor)
        return self.setdefault(kind, kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ if is_tensor else None)


_has_memory = _HasMemory()


class _TorchHooks:
    def __init__(self, watcher: GpuWatcher) -> None:
        self._watcher, self.memory = watcher, TorchMemory(watcher)
        self._work = TorchWork(watcher, self.memory, self.current)

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        touches: list[Touch] = []
        for position, name, by, is_written in operator.tensor_parameters:
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in value if type(value) is list else (value,):
                if (has_memory := _has_memory[type(tensor)]) is False:
                    return operator.call(args, kwargs)
                if has_memory:
                    touches.append((tensor, by, is_written))
        watcher, thread = self._watcher, threading.get_ident()
        watcher.in_operator[thread], muted = [], watcher.driver.mute(IN_OPERATOR)
        try:
            result = operator.call(args, kwargs)
        except BaseException:
            watcher.driver.unmute(muted)
            watcher.tell_keeping_backlog(self._ran, operator, args, [], 0, thread, None)
            raise
        watcher.driver.unmute(muted)
        arguments = len(touches)
        for value in result if type(result) is tuple else (result,):
            for tensor in value if type(value) is list else (value,):
                if _has_memory[type(tensor)]:
                    touches.append((tensor, operator.by, True))
        watcher.tell_keeping_backlog(self._ran, operator, args, touches, arguments, thread, sys._getframe(1).f_back)
        return result

    def current(self, gpu: int) -> Stream:
        return self._watcher.stream(current_stream(gpu), gpu)

    def stream_of(self, stream: Any) -> Stream:
        return self._watcher.stream(stream.cuda_stream, stream.device_index)

    def polling(self, find: Callable[[Any], Any], query: Callable[[Any], bool]) -> Callable[[Any], bool]:
        @functools.wraps(query)
        def poll(thing: Any) -> bool:
            with self._watcher.driver.muted():
                is_finished = query(thing)
            answer = self._watcher.tell(lambda: self._watcher.poll(find(thing), is_finished))
            return is_finished if answer is None else answer

        return poll

    def lending(self, export: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an export to register the tensor, since another library may use it before any torch operator does."""

        @functools.wraps(export)
        def lend(t: Any, *args: Any, **kwargs: Any) -> Any:  # wp.from_torch calls it t
            exported = export(t, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                self._watcher.tell(self._register_tensor, t)
            return exported

        return lend

    def _register_tensor(self, tensor: Any) -> Block | None:
        if not _has_memory[type(tensor)] or (gpu := torch_work.gpu_of(tensor)) < 0 or not tensor.numel():
            return None
        if tensor.layout is not torch.strided:
            return None
        if (block := self.memory.block_of(tensor.untyped_storage(), gpu, self.current(gpu), user_site())) is not None:
            self.memory.buffer_of(block)
        return block

    def _ran(
        self, operator: Operator, args: Any, touches: list[Touch], arguments: int, thread: int, caller: FrameType | None
    ) -> None:
        """Record an operator's work, and then any waits that it made, such as the one in ``item()``."""
        watcher = self._watcher
        if touches and not watcher.in_library:
            with torch._C.DisableTorchFunction():  # hide these calls from the program's subclasses and modes
                if operator.name != "record_stream":
                    self._work.note(touches, arguments, caller)
                elif (block := self._register_tensor(args[0])) is not None:
                    block.recorded_streams = (*{*block.recorded_streams, self.stream_of(cuda_stream(args[1]))},)
        for note in watcher.in_operator.pop(thread, ()):
            note()
