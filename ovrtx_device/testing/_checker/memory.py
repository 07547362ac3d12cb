"""Maps real addresses to allocations. Addresses are reused, also by libraries that the checker does not watch."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable

from ovrtx_device.testing._checker.cuda import Cuda
from ovrtx_device.testing._ordering.accesses import Buffer, BufferIndex
from ovrtx_device.testing._ordering.sites import user_site

_REMEMBERED = 1024
"""How many buffers are remembered after they are freed or released, so that a late use is recognised."""


class RealBuffers(BufferIndex):
    """The allocations that the checker saw being made. Any other address is looked up in the driver."""

    def __init__(self, cuda: Cuda) -> None:
        super().__init__()
        self._cuda = cuda
        self.index_tensors: Callable[[int], None] = lambda address: None
        """Adds the torch tensor at an address, if there is one. Tensors are not added until something needs them."""
        self._serials: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._unseen: collections.OrderedDict[int, Buffer] = collections.OrderedDict()  # by the driver's serial
        self._freed: collections.deque[Buffer] = collections.deque()
        self._lent: collections.deque[Buffer] = collections.deque()

    def add(self, buffer: Buffer) -> None:
        for stale in self.overlapping(buffer.address, buffer.size):
            self.remove(stale)
        super().add(buffer)

    def find(self, address: int) -> Buffer | None:
        if (buffer := super().find(address)) is None or buffer.ended:
            self.index_tensors(address)
            buffer = super().find(address)
        if buffer is not None and buffer.ended:
            allocation = self._cuda.allocation_at(address)
            if allocation is not None and allocation.serial != self._serials.get(buffer):
                self.remove(buffer)  # the address belongs to a newer allocation
                buffer = None
        return buffer or self.whole_allocation(address)

    def find_seen(self, address: int) -> Buffer | None:
        """Return the live indexed buffer at ``address``. This skips the driver, so it is fast on host memory."""
        buffer = super().find(address)
        return None if buffer is None or buffer.ended else buffer

    def discard(self, buffer: Buffer) -> None:
        if buffer.is_indexed:
            self.remove(buffer)

    def whole_allocation(self, address: int) -> Buffer | None:
        """The driver's allocation at ``address``, of which a caching allocator may hand out many parts."""
        if (allocation := self._cuda.allocation_at(address)) is None:
            return None
        if allocation.serial not in self._unseen:
            site = user_site()
            label = f"the memory first seen at {site.location}"
            buffer = Buffer(allocation.address, allocation.size, allocation.gpu, False, site, label)
            self._unseen[allocation.serial] = buffer
            if len(self._unseen) > _REMEMBERED:
                self._unseen.popitem(last=False)
        self._unseen.move_to_end(allocation.serial)
        return self._unseen[allocation.serial]

    def add_lent(self, address: int, size: int, gpu: int | None) -> None:
        buffer = Buffer(address, size, gpu, False, user_site())
        self.add(buffer)
        if allocation := self._cuda.allocation_at(address):
            self._serials[buffer] = allocation.serial
        self._keep_for_a_while(self._lent, buffer)

    def note_freed(self, buffer: Buffer) -> None:
        self._serials.pop(buffer, None)
        self._keep_for_a_while(self._freed, buffer)

    def _keep_for_a_while(self, queue: collections.deque[Buffer], buffer: Buffer) -> None:
        queue.append(buffer)
        if len(queue) > _REMEMBERED:
            self.discard(queue.popleft())
