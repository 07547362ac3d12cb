"""torch's tensors as buffers. Its allocator cuts them out of larger allocations, and reuses their memory at once."""

from __future__ import annotations

import weakref
from typing import Any

from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.history import Access, History
from ovrtx_device.testing._ordering.sites import Site, user_site

_KEEP_THE_TENSOR = "Keep the tensor for as long as a graph or a Warp array refers to it."


class Block(weakref.ref[Any]):
    """A reference to a tensor's storage."""

    __slots__ = ("buffer", "recorded_streams", "stream")
    buffer: Buffer
    stream: Stream | None
    recorded_streams: tuple[Stream, ...]
    """The allocator waits for these before it reuses the memory."""


class TorchMemory:
    def __init__(self, watcher: GpuWatcher) -> None:
        self._watcher, self._buffers = watcher, watcher.buffers
        self._blocks: dict[int, Block] = {}

    def block_of(self, storage: Any, gpu: int | None, stream: Stream | None, site: Site) -> Block | None:
        """A storage becomes a buffer when it is first met. ``None`` if it is empty, or borrowed, as from Warp."""
        address, size = storage.data_ptr(), storage.nbytes()
        if (block := self._blocks.get(address)) is not None and block() is storage and block.buffer.size == size:
            return block
        if not address or not size or (gpu is not None and not storage.resizable()):
            return None
        if (allocation := self._buffers.whole_allocation(address)) is None and gpu is None:
            return None  # it is not pinned
        for earlier in self._buffers.overlapping(address, size):  # a storage can give up its memory, and live on
            if (other := self._blocks.get(earlier.address)) is not None:
                self._release(other)
        # Work on a GPU's memory may outlive the tensor. torch reuses pinned memory only after its copies.
        history = allocation.history if allocation and gpu is not None else History()
        block = self._blocks[address] = Block(storage, self.freed)
        block.buffer = Buffer(
            address, size, gpu, False, site, f"the torch tensor from {site.file}:{site.line}", history
        )
        block.stream, block.recorded_streams = stream, ()
        self._buffers.add(block.buffer)
        if stream is not None and self._watcher.capture_on(stream):
            self._watcher.graph_owned.add(block.buffer)
        return block

    def freed(self, block: Block) -> None:
        self._watcher.tell(self._release, block)

    def forget(self) -> None:
        """Drop the references, so that no tensor calls back after the check."""
        self._blocks.clear()

    def _release(self, block: Block) -> None:
        buffer = block.buffer
        if self._blocks.get(buffer.address) is not block:
            return
        del self._blocks[buffer.address]
        # Only a report on a graph's replay names the line, and finding it for every tensor is slow.
        buffer.ended = ("freed", user_site() if buffer.is_in_a_graph else buffer.site, _KEEP_THE_TENSOR)
        self._buffers.discard(buffer)
        if block.recorded_streams:
            clocks = [self._watcher.tracker.ordering.queued_on(stream) for stream in block.recorded_streams]

            def is_waited_for(access: Access) -> bool:
                return 0 <= access.view.address - buffer.address < buffer.size and any(map(access.is_over_by, clocks))

            buffer.history.forget(is_waited_for)
