"""Models which GPU memory each ovrtx call accesses, and when. The simulation and the checker both use this model.

A renderer runs its operations in call order, so waiting for one also waits for that renderer's earlier ones.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ovrtx_device.testing._ordering import advice
from ovrtx_device.testing._ordering.accesses import Advice
from ovrtx_device.testing._ordering.clocks import Event, Stream
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory, LibraryWork, gpus_of
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.watcher import Watcher


class Operation(NamedTuple):
    """One ovrtx operation. ``renderer`` is ``None`` if the binding predates the check and may be any renderer's."""

    number: int
    renderer: int | None


class Transfer(NamedTuple):
    """A write from the caller's memory, or a read into it."""

    attribute: str
    memory: Sequence[GpuMemory]
    fence: Fence
    is_read: bool

    @property
    def advice(self) -> Advice:
        verb, (stream, event) = "read" if self.is_read else "write", self.fence
        call = f"ovrtx's {verb} of {self.attribute!r} (cuda_stream={stream}, cuda_event={event})"
        helper = "a dest on the CPU" if self.is_read else "write_attribute_from_warp"
        if_overtaken = advice.WAIT_FOR_THE_READ if self.is_read else advice.HOLD_THE_BUFFER
        return Advice(call, advice.fence_advice("cuda_stream", stream, event, helper), if_overtaken)


@dataclass(eq=False)
class MappedAttribute:
    renderer: int | None
    memory: Sequence[GpuMemory]
    is_open: bool = True


@dataclass(eq=False)
class MappedOutput:
    memory: Sequence[GpuMemory]
    ready: Event
    fence: Fence | None = None
    unmapped_at: Site | None = None


@dataclass
class _Queue:
    """One renderer's work."""

    streams: dict[int, Stream] = field(default_factory=dict)  # by GPU
    unfinished: collections.deque[tuple[int, Callable[[], None]]] = field(default_factory=collections.deque)
    """Each operation's number, and the effect to apply when a wait covers that operation."""
    before_render: list[Event] = field(default_factory=list)
    """Events that follow the work queued before the last finished step."""


class RendererWork(LibraryWork):
    """The GPU work of the process's renderers, each identified by its id."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._queues: dict[int | None, _Queue] = collections.defaultdict(_Queue)
        self._numbers = itertools.count(1)

    def next_operation(self, renderer: int | None) -> Operation:
        return Operation(next(self._numbers), renderer)

    def expect_wait(self, operation: Operation, call: str) -> None:
        what = f"the operation of {call}"
        self._tracker.left_open[self, operation] = (what, user_site(), advice.WAIT_FOR_THE_OPERATION)

    def finish(self, operation: Operation) -> None:
        """Record that a wait for the operation has returned."""
        self._tracker.left_open.pop((self, operation), None)
        self.drop(operation)

    def drop(self, operation: Operation) -> None:
        """Dropping an operation blocks as a wait does. It still counts as left open, since any error is lost."""
        for queue in self._queues_of(operation):
            while queue.unfinished and queue.unfinished[0][0] <= operation.number:
                queue.unfinished.popleft()[1]()

    def check_transfer(self, transfer: Transfer) -> None:
        self._check_memory(transfer.memory, transfer.advice)

    def transfer(self, operation: Operation, transfer: Transfer) -> None:
        """Record a copy. Given a stream, ``wait()`` only orders that stream after the copy, which may still run."""
        memory, fence = transfer.memory, transfer.fence
        for gpu in gpus_of(memory):
            end = self._fenced_access(operation, gpu, memory, fence, transfer.advice, writes=transfer.is_read)
            if fence.stream:
                self._at_wait(operation, self._ordering.wait, self.watcher.stream(fence.stream, gpu), end)
            else:
                self._at_wait(operation, self.watcher.host_wait, end.clock)

    def drain(self, operation: Operation) -> None:
        """Record a read to the host or a renderer's destruction. Waiting for either covers all earlier copies."""
        for end in self._ends_before(operation):
            self._at_wait(operation, self.watcher.host_wait, end.clock)

    def step(self, operation: Operation) -> None:
        """Record a step. Its render is ordered after the writes before the step, but not after later ones."""
        ends = self._ends_before(operation)
        self._at_wait(operation, setattr, self._queues[operation.renderer], "before_render", ends)

    def map_attribute(self, renderer: int | None, attribute: str, memory: Sequence[GpuMemory]) -> MappedAttribute:
        mapped, name = MappedAttribute(renderer, memory), f"the mapping of {attribute!r}"
        self._lend(memory, name, advice.MAP_ON_YOUR_GPU)
        self._tracker.left_open[mapped] = (name, user_site(), advice.UNMAP_THE_ATTRIBUTE)
        return mapped

    def drop_attribute(self, mapped: MappedAttribute) -> None:
        """Record that a mapping was garbage collected, which commits it with no fence."""
        if mapped.is_open:
            self._commit(mapped, Fence())

    def unmap_attribute(self, mapped: MappedAttribute, fence: Fence) -> None:
        self._tracker.left_open.pop(mapped, None)
        self._commit(mapped, fence)

    def map_output(
        self, path: str, memory: Sequence[GpuMemory], sync_stream: int | None, wait_event: int | None
    ) -> MappedOutput:
        """Record the mapping of an output whose render may still be running.

        ``sync_stream`` waits for the render. ``None`` means the default stream, and 0 means no wait.
        """
        name, gpu = f"the mapping of {path}", memory[0].gpu
        self._lend(memory, name, advice.PIN_THE_PRODUCT)
        stream = _own_stream(gpu)
        for end in self._ends_before_renders():
            self._ordering.wait(stream, end)
        render = Advice(f"ovrtx's render, for map(sync_stream={sync_stream})", None, advice.WAIT_FOR_THE_RENDER)
        mapped = MappedOutput(memory, self._access(stream, memory, render, writes=True))
        self._tracker.left_open[mapped] = (name, user_site(), advice.UNMAP_THE_RENDER_VAR)
        if wait_event:
            self._ordering.record(self.watcher.event(wait_event), stream)
        if sync_stream != 0:
            self.wait_for_output(mapped, sync_stream or 1)
        return mapped

    def map_output_on_host(self) -> None:
        """Record a mapping on the host. The render has finished, and so have the writes before it."""
        for end in self._ends_before_renders():
            self.watcher.host_wait(end.clock)

    def wait_for_output(self, mapped: MappedOutput, stream: int | None) -> None:
        """Make ``stream``, or the host if it is ``None``, wait for the render.

        ovrtx passes this handle straight to CUDA, so 0 is the default stream.
        """
        if stream is None:
            self.watcher.host_wait(mapped.ready.clock)
        else:
            self._ordering.wait(self.watcher.stream(stream or 1, mapped.ready.gpu), mapped.ready)

    def unmap_output(self, mapped: MappedOutput, fence: Fence) -> None:
        """Store the fence for ``release_output``. Only the first unmap counts."""
        if mapped.fence is None:
            mapped.fence, mapped.unmapped_at = fence, user_site()
            self._tracker.left_open.pop(mapped, None)

    def release_output(self, mapped: MappedOutput) -> None:
        """Record that the mapping and its last view are gone. After the fence, the next frame may overwrite them."""
        self._tracker.left_open.pop(mapped, None)
        fence, ended = mapped.fence or Fence(), self._end_loans(mapped.memory)
        call = f"ovrtx's reuse of it after unmap(event={fence.event}, stream={fence.stream})"
        fix = advice.fence_advice("stream", *fence, "map_render_var_for_warp_reads")
        try:
            stream = _own_stream(mapped.ready.gpu)
            stream.is_queued_later = True  # nothing waits for this stream, so keep it out of the GPU's clock
            self._ordering.wait(stream, mapped.ready)
            self._wait_for_fence(stream, fence)
            self._access(stream, ended, Advice(call, fix, None, mapped.unmapped_at), writes=True)
        finally:
            self._revoke(ended, "released", advice.KEEP_A_VIEW)

    def _commit(self, mapped: MappedAttribute, fence: Fence) -> None:
        mapped.is_open, operation = False, self.next_operation(mapped.renderer)
        call = f"ovrtx's commit at unmap(event={fence.event}, stream={fence.stream})"
        commit = Advice(call, advice.fence_advice("stream", *fence, "map_attribute_for_warp_writes"))
        try:
            for gpu in gpus_of(mapped.memory):
                end = self._fenced_access(operation, gpu, mapped.memory, fence, commit)
                self._at_wait(operation, self.watcher.host_wait, end.clock)
        finally:
            self._revoke(self._end_loans(mapped.memory), "unmapped", advice.MAP_AGAIN)

    def _fenced_access(
        self,
        operation: Operation,
        gpu: int,
        memory: Sequence[GpuMemory],
        fence: Fence,
        call_advice: Advice,
        *,
        writes: bool = False,
    ) -> Event:
        stream = self._queues[operation.renderer].streams.setdefault(gpu, _own_stream(gpu))
        self._wait_for_fence(stream, fence)
        return self._access(stream, memory, call_advice, writes=writes)

    def _at_wait(self, operation: Operation, effect: Callable[..., None], *arguments: object) -> None:
        self._queues[operation.renderer].unfinished.append((operation.number, functools.partial(effect, *arguments)))

    def _queues_of(self, operation: Operation) -> list[_Queue]:
        if operation.renderer is None:
            return list(self._queues.values())
        return [self._queues[operation.renderer], self._queues[None]]

    def _ends_before(self, operation: Operation) -> list[Event]:
        return [self._mark(stream) for queue in self._queues_of(operation) for stream in queue.streams.values()]

    def _ends_before_renders(self) -> list[Event]:
        """Return ``before_render`` of every renderer, since an output does not identify its renderer."""
        return [end for queue in self._queues.values() for end in queue.before_render]


def _own_stream(gpu: int) -> Stream:
    return Stream(gpu, "ovrtx's own stream", blocking=False)
