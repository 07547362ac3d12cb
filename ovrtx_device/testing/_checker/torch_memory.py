"""Tracks torch tensors as buffers. torch's allocator splits larger allocations, and reuses freed memory at once."""

from __future__ import annotations

import weakref
from typing import Any

from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.history import Access, History
from ovrtx_device.testing._ordering.sites import Site, user_site

_KEEP_THE_TENSOR = "Keep the tensor for as long as a graph or a Warp array refers to it."
_FEW_BLOCKS = 1024


class Block(weakref.ref[Any]):
    """A weak reference to a tensor's storage. It is cheap to create, and most blocks never need a ``Buffer``."""

    __slots__ = ("address", "buffer", "gpu", "recorded_streams", "site", "size", "stream")
    address: int
    size: int
    gpu: int | None
    site: Site
    stream: Stream
    buffer: Buffer | None
    recorded_streams: tuple[Stream, ...]
    """The allocator waits for these streams before it reuses the memory."""

    @property
    def is_freed(self) -> bool:
        """Whether the storage is gone, or is still alive but has released this memory."""
        return (storage := self()) is None or storage.data_ptr() != self.address


class _Indexed(weakref.ref[Any]):
    """Calls back when the storage of a block that has a buffer is freed."""

    __slots__ = ("block",)
    block: Block


class TorchMemory:
    def __init__(self, watcher: GpuWatcher) -> None:
        self._watcher, self._buffers = watcher, watcher.buffers
        self._blocks: dict[int, Block] = {}  # the latest at each address
        self._without_buffer: dict[int, Block] = {}
        self._indexed: dict[int, _Indexed] = {}
        self._prune_at = _FEW_BLOCKS
        self._buffers.index_tensors = self._index

    def block_of(self, storage: Any, gpu: int | None, stream: Stream, site: Site) -> Block | None:
        """``None`` if the storage is pageable, or borrowed, as from Warp."""
        address, size = storage.data_ptr(), storage.nbytes()
        if (block := self._blocks.get(address)) is not None and block() is storage and block.size == size:
            return block
        if not (storage.resizable() if gpu is not None else self._buffers.whole_allocation(address)):
            return None
        if len(self._blocks) > self._prune_at:
            self._blocks = {address: block for address, block in self._blocks.items() if block() is not None}
            self._without_buffer = {address: block for address, block in self._blocks.items() if not block.buffer}
            self._prune_at = 2 * len(self._blocks) + _FEW_BLOCKS
        block = self._blocks[address] = self._without_buffer[address] = Block(storage)
        block.address, block.size, block.gpu, block.site, block.stream = address, size, gpu, site, stream
        block.buffer, block.recorded_streams = None, ()
        return block

    def buffer_of(self, block: Block) -> Buffer:
        if block.buffer is not None:
            return block.buffer
        # Work on a GPU's memory may outlive the tensor. torch reuses pinned memory only after its copies.
        allocation = None if block.gpu is None else self._buffers.whole_allocation(block.address)
        label, history = f"the torch tensor from {block.site.location}", allocation.history if allocation else History()
        buffer = block.buffer = Buffer(block.address, block.size, block.gpu, False, block.site, label, history)
        if self._watcher.capture_on(block.stream):
            self._watcher.graph_owned.add(buffer)
        if (storage := block()) is None or block.is_freed:
            buffer.ended = ("freed", block.site, _KEEP_THE_TENSOR)
            return buffer
        for earlier in self._buffers.overlapping(block.address, block.size):
            if (other := self._indexed.get(earlier.address)) is not None:
                self._release(other)
        self._buffers.add(buffer)
        self._indexed[block.address] = _Indexed(storage, self.freed)
        self._indexed[block.address].block = block
        return buffer

    def freed(self, indexed: _Indexed) -> None:
        tell = self._watcher.tell if indexed.block.recorded_streams else self._watcher.tell_keeping_backlog
        tell(self._release, indexed)

    def forget(self) -> None:
        """Drop the weak references, so that freeing a tensor after the check runs no callback."""
        self._indexed.clear()

    def _index(self, address: int) -> None:
        """Index the tensor that starts at ``address``. If none does, index all live tensors, as one may contain it."""
        if (block := self._without_buffer.pop(address, None)) is not None and not block.is_freed:
            self.buffer_of(block)
            return
        blocks, self._without_buffer = self._without_buffer, {}
        for block in blocks.values():
            if not block.is_freed:
                self.buffer_of(block)

    def _release(self, indexed: _Indexed) -> None:
        block, buffer = indexed.block, indexed.block.buffer
        if buffer is None or self._indexed.get(block.address) is not indexed:
            return
        del self._indexed[block.address]
        if self._blocks.get(block.address) is block:
            del self._blocks[block.address]
        # Only a report on a graph replay names the line of the free, and finding it for every tensor is slow.
        buffer.ended = ("freed", user_site() if buffer.is_in_a_graph else buffer.site, _KEEP_THE_TENSOR)
        self._buffers.discard(buffer)
        if clocks := [self._watcher.tracker.ordering.queued_on(stream) for stream in block.recorded_streams]:

            def is_waited_for(access: Access) -> bool:
                return 0 <= access.view.address - block.address < block.size and any(map(access.is_over_by, clocks))

            buffer.history.forget(is_waited_for)
