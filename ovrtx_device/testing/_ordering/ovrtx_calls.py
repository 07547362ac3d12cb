"""What each of ovrtx's calls does to GPU memory, and when.

ovrtx runs its operations in the order of the calls, so the wait for one covers all those before it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovrtx_device.testing._ordering import advice
from ovrtx_device.testing._ordering.accesses import Advice
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory, LibraryWork, gpus_of
from ovrtx_device.testing._ordering.reports import Site, user_site
from ovrtx_device.testing._ordering.watcher import Watcher


def write_advice(attribute: str, fence: Fence, verb: str = "write") -> Advice:
    call = f"ovrtx's {verb} of {attribute!r} (cuda_stream={fence.stream}, cuda_event={fence.event})"
    return Advice(call, advice.fence_advice("cuda_stream", *fence, "write_attribute_from_warp"), advice.HOLD_THE_BUFFER)


def commit_advice(fence: Fence) -> Advice:
    call = f"ovrtx's commit at unmap(event={fence.event}, stream={fence.stream})"
    return Advice(call, advice.fence_advice("stream", *fence, "map_attribute_for_warp_writes"))


def render_advice(sync_stream: int | None) -> Advice:
    return Advice(f"ovrtx's render, for map(sync_stream={sync_stream})", None, advice.WAIT_FOR_THE_RENDER)


def reuse_advice(fence: Fence, unmapped_at: Site | None) -> Advice:
    call = f"ovrtx's reuse of it after unmap(event={fence.event}, stream={fence.stream})"
    return Advice(call, advice.fence_advice("stream", *fence, "map_render_var_for_warp_reads"), None, unmapped_at)


@dataclass(eq=False)
class MappedAttribute:
    memory: Sequence[GpuMemory]
    is_open: bool = True


@dataclass(eq=False)
class MappedOutput:
    memory: Sequence[GpuMemory]
    ready: Event
    fence: Fence | None = None
    unmapped_at: Site | None = None


class RendererWork(LibraryWork):
    """The GPU work of the process's renderers. Operations are known by their number, which counts up."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._streams: dict[int, Stream] = {}
        self._unfinished: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._operations = 0
        self._before_render: list[Event] = []  # the ends of what was queued before the last step that is over

    def next_operation(self) -> int:
        self._operations += 1
        return self._operations

    def expect_wait(self, operation: int, call: str) -> None:
        self._tracker.left_open[self, operation] = (f"the operation of {call}", user_site(), advice.WAIT_FOR_IT)

    def finish(self, operation: int) -> None:
        """A wait for the operation has returned, or it was dropped, which blocks."""
        self._tracker.left_open.pop((self, operation), None)
        while self._unfinished and self._unfinished[0][0] <= operation:
            self._unfinished.popleft()[1]()

    def transfer(
        self, operation: int, attribute: str, memory: Sequence[GpuMemory], fence: Fence, *, is_read: bool
    ) -> None:
        """A write from the caller's memory, or a read into it.

        Given a stream, the wait only orders that stream behind the copy, which may still be running.
        """
        words = write_advice(attribute, fence, "read" if is_read else "write")
        for gpu in gpus_of(memory):
            end = self._fenced_access(gpu, memory, fence, words, writes=is_read)
            if fence.stream:
                finish = functools.partial(self._ordering.wait, self.watcher.stream(fence.stream, gpu), end)
            else:
                finish = functools.partial(self.watcher.host_wait, end.clock)
            self._unfinished.append((operation, finish))

    def step(self, operation: int) -> None:
        """A render comes after the writes before its step, and says nothing of those after it."""
        ends = [self._mark(stream) for stream in self._streams.values()]
        self._unfinished.append((operation, functools.partial(setattr, self, "_before_render", ends)))

    def map_attribute(self, attribute: str, memory: Sequence[GpuMemory]) -> MappedAttribute:
        mapped, name = MappedAttribute(memory), f"the mapping of {attribute!r}"
        self._lend(memory, name, advice.MAP_ON_YOUR_GPU)
        self._tracker.left_open[mapped] = (name, user_site(), advice.UNMAP_THE_ATTRIBUTE)
        return mapped

    def drop_attribute(self, mapped: MappedAttribute) -> None:
        """Collection commits a mapping too, with no fence."""
        if mapped.is_open:
            self._commit(self.next_operation(), mapped, Fence())

    def unmap_attribute(self, operation: int, mapped: MappedAttribute, fence: Fence) -> None:
        self._tracker.left_open.pop(mapped, None)
        self._commit(operation, mapped, fence)

    def _commit(self, operation: int, mapped: MappedAttribute, fence: Fence) -> None:
        mapped.is_open = False
        try:
            for gpu in gpus_of(mapped.memory):
                end = self._fenced_access(gpu, mapped.memory, fence, commit_advice(fence))
                self._unfinished.append((operation, functools.partial(self.watcher.host_wait, end.clock)))
        finally:
            self._revoke(self._end_loans(mapped.memory), "unmapped", advice.MAP_AGAIN)

    def map_output(
        self, path: str, memory: Sequence[GpuMemory], sync_stream: int | None, wait_event: int | None
    ) -> MappedOutput:
        """The pixels may still be on their way. ``sync_stream`` waits for them; ``None`` is the default stream."""
        name, gpu = f"the mapping of {path}", memory[0].gpu
        self._lend(memory, name, advice.PIN_THE_PRODUCT)
        stream = _own_stream(gpu)
        for end in self._before_render:
            self._ordering.wait(stream, end)
        mapped = MappedOutput(memory, self._access(stream, memory, render_advice(sync_stream), writes=True))
        self._tracker.left_open[mapped] = (name, user_site(), advice.UNMAP_THE_RENDER_VAR)
        if wait_event:
            self._ordering.record(self.watcher.event(wait_event), stream)
        if sync_stream != 0:
            self.wait_for_output(mapped, sync_stream or 1)
        return mapped

    def wait_for_output(self, mapped: MappedOutput, stream: int | None) -> None:
        """On the host, if ``stream`` is ``None``. This handle goes straight to CUDA, so 0 is the default stream."""
        if stream is None:
            self.watcher.host_wait(mapped.ready.clock)
        else:
            self._ordering.wait(self.watcher.stream(stream or 1, mapped.ready.gpu), mapped.ready)

    def unmap_output(self, mapped: MappedOutput, fence: Fence) -> None:
        """It only notes the fence, and the first call wins."""
        if mapped.fence is None:
            mapped.fence, mapped.unmapped_at = fence, user_site()
            self._tracker.left_open.pop(mapped, None)

    def release_output(self, mapped: MappedOutput) -> None:
        """The mapping and its last view are gone. Behind the fence, the next frame may overwrite the memory."""
        self._tracker.left_open.pop(mapped, None)
        fence, ended = mapped.fence or Fence(), self._end_loans(mapped.memory)
        try:
            stream = _own_stream(mapped.ready.gpu)
            stream.is_queued_later = True  # nothing waits for it, so a wait for the whole GPU need not remember it
            self._ordering.wait(stream, mapped.ready)
            self._wait_for_fence(stream, fence)
            self._access(stream, ended, reuse_advice(fence, mapped.unmapped_at), writes=True)
        finally:
            self._revoke(ended, "released", "Keep a view of the mapping, and not only its address, while you read it.")

    def _fenced_access(
        self, gpu: int, memory: Sequence[GpuMemory], fence: Fence, words: Advice, *, writes: bool = False
    ) -> Event:
        stream = self._streams.setdefault(gpu, _own_stream(gpu))
        self._wait_for_fence(stream, fence)
        return self._access(stream, memory, words, writes=writes)


def _own_stream(gpu: int) -> Stream:
    return Stream(gpu, "ovrtx's own stream", blocking=False)
