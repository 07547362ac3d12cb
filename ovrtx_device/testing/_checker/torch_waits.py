"""Watches torch's events, waits and graphs through torch's own hooks, when the driver cannot be watched."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.cuda import _gpu_trace

from ovrtx_device.testing._checker.captures import Graph
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import user_site


def start_trace() -> None:
    """Turn on torch's GPU trace. It cannot be turned off again, but without callbacks it does nothing."""
    torch._C._activate_gpu_trace()


class TorchWaits:
    def __init__(self, watcher: GpuWatcher, current_stream: Callable[[int], Stream]) -> None:
        self._watcher, self._current_stream = watcher, current_stream
        self._graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        watcher = self._watcher
        notes: dict[str, Callable[..., None]] = {
            "EventRecord": self._record,
            "EventWait": lambda gpu, event, stream: watcher.wait(watcher.stream(stream, gpu), watcher.event(event)),
            "EventDeletion": lambda gpu, event: watcher.event_destroyed(event),
            "EventSynchronization": lambda gpu, event: watcher.finish(watcher.event(event)),
            "StreamSynchronization": lambda gpu, stream: watcher.finish(watcher.stream(stream, gpu)),
            "DeviceSynchronization": watcher.finish,
        }
        for name, note in notes.items():
            callbacks = getattr(_gpu_trace, f"{name}Callbacks").callback_list
            callbacks.append(functools.partial(watcher.tell, self._traced, note))
            patches.callback(callbacks.remove, callbacks[-1])
        for name in ("capture_begin", "capture_end", "replay"):
            patches.replace(torch.cuda.CUDAGraph, name, getattr(self, f"_{name}"))
        start_trace()

    def _traced(self, note: Callable[..., None], *handles: int) -> None:
        gpu = self._watcher.cuda.current_gpu()
        self._watcher.after_operator(threading.get_ident(), functools.partial(note, gpu, *handles))

    def _record(self, gpu: int, event: int, stream: int) -> None:
        """The trace does not say whether a graph's replay records the event, so record it as external and internal."""
        for external in (True, False):
            self._watcher.record(self._watcher.event(event), self._watcher.stream(stream, gpu), external)

    def _capture_begin(self, begin: Callable[..., None]) -> Callable[..., None]:
        def begun(graph: Any, stream: Stream) -> None:
            self._graphs[graph] = self._watcher.begin_capture(stream, threading.get_ident(), user_site())
            self._graphs[graph].note_who_captures(sys._getframe())

        @functools.wraps(begin)
        def watched(graph: Any, *args: Any, **kwargs: Any) -> None:
            stream = self._watcher.tell(self._current)  # a stream cannot be queried once it is capturing
            begin(graph, *args, **kwargs)
            self._watcher.tell(begun, graph, stream)

        return watched

    def _capture_end(self, end: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(end)
        def watched(graph: Any) -> None:
            try:
                end(graph)
            finally:
                if graph in self._graphs:
                    self._watcher.tell(self._watcher.end_capture, self._graphs[graph])

        return watched

    def _replay(self, replay: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(replay)
        def watched(graph: Any) -> None:
            replay(graph)
            self._watcher.tell(lambda: self._watcher.replay(self._graphs.get(graph), self._current(), user_site()))

        return watched

    def _current(self) -> Stream:
        return self._current_stream(self._watcher.cuda.current_gpu())
