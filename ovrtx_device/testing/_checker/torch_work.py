"""Turns each of torch's operators into accesses, and skips that where no race is possible.

A training loop mostly works on one stream, and waits for it every few operators. An operator that comes after all
other work cannot race with any of it. Nor can later work race with it, once the host has waited for it. So such
operators go into a backlog, which a wait for their stream drops, and which anything else files first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ovrtx_device.testing._checker.torch_memory import Block, TorchMemory
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import Site, user_site

Touch = tuple[Any, int | None, str, bool]
"""A tensor, its GPU, the words for its use, and whether it is written."""
_Layout = int | tuple[Any, Any, int]
"""The bytes of a contiguous tensor, or the shape, the strides and the element's size of another."""
_Touched = tuple[Block | Buffer, int, _Layout, str, bool]

_LONGEST_BACKLOG = 2048


class TorchWork:
    def __init__(self, watcher: GpuWatcher, memory: TorchMemory, current_stream: Callable[[int], Stream]) -> None:
        self._watcher, self._memory, self._current_stream = watcher, memory, current_stream
        self._backlog: list[tuple[list[_Touched], Site]] = []
        self.stream: Stream | None = None
        """The backlog's, if there is one."""

    def note(self, touches: list[Touch], arguments: int) -> None:
        """The first ``arguments`` of the touches went in, and the others came out."""
        watcher, gpus = self._watcher, {touch[1] for touch in touches}
        gpus.discard(None)
        if len(gpus) > 1:  # each GPU's stream works on that GPU's tensors
            for gpu in gpus:
                own = [touch for touch in touches if touch[1] == gpu]
                self.note(own, len(own))
            return
        stream = self._current_stream(gpu) if gpus and (gpu := gpus.pop()) is not None else None
        if stream is None and not any(map(self._is_known_host_memory, touches)):
            return
        site = user_site()
        if touched := self._touched(touches, arguments, stream, site):
            watcher.report.watched["torch operators"] += 1
            if stream is None or stream is not self.stream or len(self._backlog) >= _LONGEST_BACKLOG:
                watcher.file_backlog()
                if stream is None or not watcher.begin_backlog(self, stream):
                    self._file(touched, stream, site)
                    return
                self.stream = stream
            self._backlog.append((touched, site))

    def file(self, *, with_freed: bool = True) -> None:
        backlog, stream = self._backlog, self.stream
        self.drop()
        for touched, site in backlog:
            kept = [each for each in touched if with_freed or not (isinstance(each[0], Block) and each[0].is_freed)]
            self._file(kept, stream, site)

    def drop(self) -> None:
        self._backlog, self.stream = [], None

    def _is_known_host_memory(self, touch: Touch) -> bool:
        try:
            return self._watcher.buffers.find_seen(touch[0].data_ptr()) is not None
        except RuntimeError:  # it has no plain memory
            return False

    def _touched(self, touches: list[Touch], arguments: int, stream: Stream | None, site: Site) -> list[_Touched]:
        watcher, block_of = self._watcher, self._memory.block_of
        touched: list[_Touched] = []
        storages: list[Any] = []
        for tensor, gpu, by, is_written in touches:
            try:
                storages.append(storage := tensor.untyped_storage())
                address, layout = tensor.data_ptr(), tensor.nbytes
                if not address or not layout or (len(storages) > arguments and storages.count(storage) > 1):
                    continue  # it is empty, or a result that is a view of an argument
                if not tensor.is_contiguous():
                    layout = (tensor.shape, tensor.stride(), tensor.element_size())
                is_known = gpu is None and watcher.buffers.find_seen(address) is not None
                block = None if is_known or stream is None else block_of(storage, gpu, stream, site)
            except RuntimeError:  # it has no plain memory
                if gpu is not None and not tensor._is_zerotensor():
                    watcher.report.not_seen["torch's sparse and nested tensors"] += 1
                continue
            if block is None:
                if gpu is not None or is_known:
                    located = watcher.locate(stream, [_use(address, layout, by, is_written)], site)
                    touched += [(buffer, address, layout, by, is_written) for _, buffer in located]
                continue
            touched.append((block, address, layout, by, is_written))
            if gpu is None:
                self._memory.buffer_of(block)  # so that the host's own use of it is noticed
            elif stream and stream is not block.stream and watcher.queue is None:
                # autograd and NCCL call record_stream where only the driver shows it.
                block.recorded_streams = (*{*block.recorded_streams, stream},)
        return touched

    def _file(self, touched: list[_Touched], stream: Stream | None, site: Site) -> None:
        located = [
            (_use(address, layout, by, is_written), self._memory.buffer_of(of) if isinstance(of, Block) else of)
            for of, address, layout, by, is_written in touched
        ]
        self._watcher.located_work(stream, located, site)


def _use(address: int, layout: _Layout, by: str, is_written: bool) -> Use:
    if isinstance(layout, int):
        view = View(address, (layout,), (1,), 1)
    else:
        shape, strides, size = layout
        view = View(address, tuple(shape), tuple([step * size for step in strides]), size)
    return Use(view, by, not is_written, is_written, anywhere=True)
