"""Runs each piece of work and checks its memory accesses: the right device, still allocated, and in order."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.testing._memory import Access, Advice, Buffer, Heap, View
from ovrtx_device.testing._ordering import Clock, Ordering, Stream
from ovrtx_device.testing._reports import Findings, Site, user_site

_ONE_DEVICE = (
    "Resolve the device once with resolve_device(...) and pass it as device= to every allocation and launch. "
    'A bare "cuda" is Warp\'s current GPU, which need not be GPU 0.'
)


@dataclass(frozen=True)
class Use:
    """How one piece of work treats one array."""

    view: View
    by: str
    reads: bool = False
    writes: bool = False
    atomic: bool = False
    exact: bool = True
    """False for a kernel: which elements it wrote is found by comparing them before and after."""
    anywhere: bool = False
    """True for the ends of a copy, which may lie on any device."""


class Tracker:
    def __init__(self, gpus: int) -> None:
        self.findings = Findings()
        self.ordering = Ordering(gpus)
        self.heap = Heap()
        self.left_open: dict[object, tuple[str, Site, str]] = {}
        self._advice: Advice | None = None
        self._wrong_device_fixes: dict[int, str] = {}
        self._pinned_in_use: set[Buffer] = set()

    def allocate(self, size: int, gpu: int | None, pool_stream: Stream | None = None) -> int | None:
        buffer = self.heap.allocate(size, gpu, pool_stream is not None, user_site())
        if buffer is None:
            return None
        if pool_stream is not None:
            count = self.ordering.enqueue(pool_stream)[pool_stream]
            buffer.history.append(Access(buffer.whole, "allocated", "the memory pool", buffer.site, pool_stream, count))
        return buffer.address

    def free(self, address: int) -> None:
        """Never raises, since it runs in ``__del__``. It orders nothing, so no verdict depends on the GC."""
        buffer, site = self.heap[address], user_site()
        if buffer.pooled and buffer.gpu is not None:  # the other kinds of free wait for the whole GPU
            default = self.ordering.default_streams[buffer.gpu]
            clock = self.ordering.ahead_of(default)
            for access in reversed(buffer.history):
                if access.verb != "allocated" and not access.is_over_by(clock):
                    self.findings.record(
                        f"Freed while in use: {buffer}.",
                        access.step(),
                        (f"freed on {default}, which does not wait for that stream", site),
                        fix="Keep a reference to the array until that work is over, for example until after "
                        "wp.synchronize_stream(stream). Warp's pool waits only for blocking streams on the same GPU.",
                    )
                    break
        buffer.ended = buffer.ended or ("freed", site, "Keep the array that owns the memory for as long as its views.")
        buffer.history = []
        self.heap.free(buffer)

    def run(self, stream: Stream | None, uses: Sequence[Use], work: Callable[[], object] | None = None) -> None:
        """Do ``work`` now, as the next operation of ``stream`` (of the host, if that is ``None``)."""
        site = (self._advice and self._advice.site) or user_site()
        located = [(use, self._locate(use, stream, site)) for use in uses if not use.view.is_empty]
        tracked = [(use, buffer) for use, buffer in located if buffer is not None]
        pinned = [buffer for _, buffer in tracked if buffer.gpu is None]
        for buffer in pinned:
            self._check_host_writes(buffer)
        before = [None if use.exact else use.view.over(b.memory, b.address).copy() for use, b in tracked]
        if work is not None:
            work()
        for buffer in pinned:
            buffer.last_seen = buffer.memory.copy()
            self._pinned_in_use.add(buffer)
        clock = self.ordering.host if stream is None else self.ordering.enqueue(stream)
        count = 0 if stream is None else clock[stream]
        for (use, buffer), old in zip(tracked, before, strict=True):
            changed = None if old is None else _changed(old, use.view.over(buffer.memory, buffer.address))
            if use.writes or changed is not None:
                verb = "updated atomically" if use.atomic else "written"
                self._add(buffer, Access(use.view, verb, use.by, site, stream, count, self._advice, changed), clock)
            if use.reads:
                self._add(buffer, Access(use.view, "read", use.by, site, stream, count, self._advice), clock)

    def host_wait(self, clock: Clock) -> None:
        self.check_pinned_memory()
        self.ordering.host_wait(clock)

    def check_pinned_memory(self) -> None:
        for buffer in sorted(self._pinned_in_use, key=lambda buffer: (buffer.site.file, buffer.site.line)):
            self._check_host_writes(buffer)

    def report_left_open(self) -> None:
        if self.left_open:
            gc.collect()  # what is merely waiting for the collector was not left open
        for what, site, fix in list(self.left_open.values()):
            self.findings.record(f"Left open at the end of the simulation: {what}.", ("opened", site), fix=fix)

    @contextlib.contextmanager
    def advised(self, advice: Advice) -> Iterator[None]:
        """Report the accesses made inside the block in the words of ``advice``."""
        outer, self._advice = self._advice, advice
        try:
            yield
        finally:
            self._advice = outer

    def describe(self, address: int, label: str, wrong_device_fix: str | None = None) -> None:
        if buffer := self.heap.find(address):
            buffer.label = label
            if wrong_device_fix:
                self._wrong_device_fixes[buffer.address] = wrong_device_fix

    def revoke(self, address: int, how: str, fix: str) -> None:
        """Make any later access to the allocation a fault, although arrays still refer to it."""
        if buffer := self.heap.find(address):
            buffer.ended = (how, user_site(), fix)

    def _locate(self, use: Use, stream: Stream | None, site: Site) -> Buffer | None:
        buffer = self.heap.find(use.view.address)
        step = (f"used by {self._advice.call if self._advice else use.by} on {stream or 'the host'}", site)
        if buffer is None:
            if stream is not None and not use.anywhere:
                headline = f"Wrong device: work on cuda:{stream.gpu} was given memory that is on no simulated GPU."
                self.findings.fail(headline, step, fix=f"It is probably an array on the cpu. {_ONE_DEVICE}")
            return None
        if buffer.ended:
            how, where, fix = buffer.ended
            self.findings.fail(f"Used after it was {how}: {buffer}.", (how, where), step, fix=fix)
        origin = (f"allocated on {buffer.place}", buffer.site)
        if buffer.gpu is not None and not use.anywhere and (stream is None or stream.gpu != buffer.gpu):
            user = "the cpu" if stream is None else f"cuda:{stream.gpu}"
            fix = self._wrong_device_fixes.get(buffer.address, _ONE_DEVICE)
            self.findings.fail(f"Wrong device: {buffer} is used on {user}.", origin, step, fix=fix)
        start, end = use.view.span
        if start < buffer.address or end > buffer.address + buffer.memory.size:
            fix = "Check the shape and strides that were given with the pointer."
            self.findings.fail(f"Out of bounds: a view reaches outside {buffer}.", origin, step, fix=fix)
        return buffer

    def _add(self, buffer: Buffer, access: Access, clock: Clock) -> None:
        pending = [earlier for earlier in buffer.history if not earlier.is_over_by(self.ordering.host)]
        races = [earlier for earlier in pending if not earlier.is_over_by(clock) and earlier.conflicts_with(access)]
        if races:
            headline = f"Race on {buffer}: nothing orders these two."
            self.findings.fail(headline, races[-1].step(), access.step(), fix=_fix_for_race(races[-1], access))
        if access.stream is not None:
            pending = [earlier for earlier in pending if not (earlier.is_over_by(clock) and access.absorb(earlier))]
            pending.append(access)
        buffer.history = pending

    def _check_host_writes(self, buffer: Buffer) -> None:
        """NumPy writes to pinned memory unseen, so look for them whenever their order is about to matter."""
        seen, host = buffer.last_seen, self.ordering.host
        if seen is None or all(access.is_over_by(host) for access in buffer.history):
            self._pinned_in_use.discard(buffer)
        elif (changed := _changed(seen[:, None], buffer.memory[:, None])) is not None:
            buffer.last_seen = buffer.memory.copy()
            by = "NumPy or other host code, some time before this line,"
            self._add(buffer, Access(buffer.whole, "written", by, user_site(), None, 0, None, changed), host)


def _changed(old: NDArray[np.uint8], new: NDArray[np.uint8]) -> NDArray[np.bool_] | None:
    """Which elements differ, or ``None`` if none does."""
    if np.array_equal(old, new):
        return None
    word = f"u{min(old.shape[-1] & -old.shape[-1], 8)}"
    changed: Any = (old.view(word) != new.view(word)).any(axis=-1)
    return np.asarray(changed, bool)


def _fix_for_race(earlier: Access, later: Access) -> str:
    if later.advice and later.advice.if_early:
        return later.advice.if_early
    if earlier.advice and earlier.advice.if_overtaken:
        return earlier.advice.if_overtaken
    if later.stream is None:
        return "Call wp.synchronize_stream(stream) before the host touches pinned memory that the stream uses."
    return (
        "Do both on one stream, or call second_stream.wait_stream(first_stream) between them. "
        "If they touch different parts of the buffer, give each only its slice."
    )
