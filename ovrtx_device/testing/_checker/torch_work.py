"""Converts torch operators into accesses, and skips the conversion where no race is possible.

A training loop mostly works on one stream, and synchronizes it every few operators. An operator that is ordered after
all other work cannot race with any of it. Nor can later work race with the operator, once the host has waited for it.
Such operators therefore go into a backlog, which is discarded when the host waits for their stream. Any other activity
first flushes the backlog to the tracker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from ovrtx_device.testing._checker.torch_memory import Block, TorchMemory
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import Site, user_site

Touch = tuple[Any, str, bool]
"""A tensor, the description of its use, and whether it is written."""
_Layout = int | tuple[Any, Any, int]
"""The size in bytes of a contiguous tensor, or the shape, strides and element size of any other."""
_Touched = tuple[Block, int, _Layout, str, bool] | tuple[Use, Buffer]
"""The first form is cheaper to create, and is converted to the second when it is passed to the tracker."""

_LONGEST_BACKLOG = 8192

gpu_of: Callable[[Any], int] = torch.Tensor.get_device
"""Negative for a tensor on the host."""


class TorchWork:
    def __init__(self, watcher: GpuWatcher, memory: TorchMemory, current_stream: Callable[[int], Stream]) -> None:
        self._watcher, self._memory, self._current_stream = watcher, memory, current_stream
        self._backlog: list[tuple[Sequence[_Touched], Site]] = []
        self.stream: Stream | None = None
        """The stream that the backlog's operators are on, or ``None`` if it is empty."""

    def note(self, touches: list[Touch], arguments: int, caller: FrameType | None) -> None:
        """Record an operator. The first ``arguments`` touches are its arguments, and the rest are its results."""
        watcher, gpus = self._watcher, [gpu_of(touch[0]) for touch in touches]
        last = max(gpus, default=-1)
        if gpus.count(last) + gpus.count(-1) < len(gpus):  # each GPU's stream works on that GPU's tensors
            for gpu in {*gpus} - {-1}:
                own = [touch for touch, other in zip(touches, gpus, strict=True) if other == gpu]
                self.note(own, len(own), caller)
            return
        stream = None if last < 0 else self._current_stream(last)
        if stream is None and not any(map(self._is_known_host_memory, touches)):
            return
        site = user_site(caller)
        if touched := self._touched(touches, gpus, arguments, stream, site):
            watcher.report.watched["torch operators"] += 1
            if stream is None or stream is not self.stream:
                watcher.flush_backlog()
                if stream is None or not watcher.begin_backlog(self, stream):
                    self._record(touched, stream, site)
                    return
                self.stream = stream
            self.add(touched, site)

    def add(self, touched: Sequence[_Touched], site: Site) -> None:
        self._backlog.append((touched, site))
        if len(self._backlog) >= _LONGEST_BACKLOG:
            self._watcher.flush_backlog()

    def flush(self, *, with_freed: bool = True) -> None:
        backlog, stream = self._backlog, self.stream
        self.drop()
        for touched, site in backlog:
            kept = touched if with_freed else [each for each in touched if len(each) == 2 or not each[0].is_freed]
            self._record(kept, stream, site)

    def drop(self) -> None:
        self._backlog, self.stream = [], None

    def _is_known_host_memory(self, touch: Touch) -> bool:
        try:
            return self._watcher.buffers.find_seen(touch[0].data_ptr()) is not None
        except RuntimeError:  # it has no plain memory
            return False

    def _touched(
        self, touches: list[Touch], gpus: list[int], arguments: int, stream: Stream | None, site: Site
    ) -> list[_Touched]:
        watcher, block_of = self._watcher, self._memory.block_of
        touched: list[_Touched] = []
        storages: list[Any] = []
        for index, (tensor, by, is_written) in enumerate(touches):
            is_on_host = gpus[index] < 0
            try:
                storage, address, layout = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
                if not address or not layout or (index >= arguments and storage in storages):
                    continue  # it is empty, or a result that is an argument or a view of one
                storages.append(storage)
                if not tensor.is_contiguous():
                    layout = (tensor.shape, tensor.stride(), tensor.element_size())
                is_known = is_on_host and watcher.buffers.find_seen(address) is not None
                gpu = None if is_on_host else gpus[index]
                block = None if is_known or stream is None else block_of(storage, gpu, stream, site)
            except RuntimeError:  # it has no plain memory
                if not is_on_host and not tensor._is_zerotensor():
                    watcher.report.not_seen["torch's sparse and nested tensors"] += 1
                continue
            if block is None:
                if is_known or not is_on_host:
                    touched += watcher.locate(stream, [_use(address, layout, by, is_written)], site)
                continue
            touched.append((block, address, layout, by, is_written))
            if is_on_host:
                self._memory.buffer_of(block)  # so that the host's own use of it is noticed
            elif stream is not block.stream and stream and watcher.driver.queue is None:
                # Assume record_stream: autograd and NCCL call it natively, which cannot be seen without CUPTI.
                block.recorded_streams = (*{*block.recorded_streams, stream},)
        return touched

    def _record(self, touched: Sequence[_Touched], stream: Stream | None, site: Site) -> None:
        located = [each if len(each) == 2 else (_use(*each[1:]), self._memory.buffer_of(each[0])) for each in touched]
        self._watcher.located_work(stream, located, site)


def _use(address: int, layout: _Layout, by: str, is_written: bool) -> Use:
    if isinstance(layout, int):
        view = View.of_bytes(address, layout)
    else:
        shape, strides, size = layout
        view = View(address, tuple(shape), tuple([step * size for step in strides]), size)
    return Use(view, by, not is_written, is_written, anywhere=True)
