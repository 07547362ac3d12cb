"""Checks that each memory access is on the right device, to live memory, and ordered after conflicting accesses."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.testing._ordering.accesses import Buffer, BufferIndex, Use
from ovrtx_device.testing._ordering.clocks import Clock, Ordering, Stream, Timeline
from ovrtx_device.testing._ordering.history import READ_OR_WRITTEN, Access, History, Operation
from ovrtx_device.testing._ordering.reports import POSSIBLE_RACE, Advice, Finding, Findings
from ovrtx_device.testing._ordering.sites import Site, user_site

_MISSED_WAITS_KEPT = 64
_ONE_DEVICE = (
    "Resolve the device once with resolve_device(...) and pass it as device= to every allocation and launch. "
    "Call code that takes no device inside `with wp.ScopedDevice(device):`. "
    'A bare "cuda" is Warp\'s current GPU, which need not be GPU 0.'
)
_KEEP_THE_ARRAY = (
    "Keep a reference to the array until that work is over, for example until after wp.synchronize_stream(stream). "
    "Warp's pool waits only for blocking streams on the same GPU."
)
_KEEP_THE_TENSOR = (
    "Keep the first tensor until that work is over, or call tensor.record_stream(stream) with the stream that uses "
    "it. torch reuses memory at once, in the order of the stream that allocated it, so work on a new tensor must "
    "also wait for that stream."
)


class RepeatedUses:
    """Uses that one source line repeats, such as a launch argument. Their accesses are created once, then updated."""

    __slots__ = ("accesses", "located", "operation")

    def __init__(self, located: Sequence[tuple[Use, Buffer]]) -> None:
        self.located = located
        self.operation: Operation | None = None
        self.accesses: list[tuple[Buffer, Access]] = []


class Tracker:
    def __init__(self, gpus: int, findings: Findings | None = None, buffers: BufferIndex | None = None) -> None:
        self.findings = findings or Findings()
        self.ordering = Ordering(gpus)
        self.buffers = buffers or BufferIndex()
        self.left_open: dict[object, tuple[str, Site, str]] = {}
        self.operations = self.library_operations = 0
        self.seen_by_allocator: Clock = {}
        """The work that torch's allocator has seen finish. It allows torch to reuse memory, and orders nothing else."""
        self.muted: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Returns a context manager inside which this thread's CUDA driver calls are ignored."""
        self._advice: Advice | None = None
        self._last_raced: dict[Site, int] = {}  # for each line, the last operation that was found to race with it
        # For each stream that failed to wait for a timeline: the timeline's length at that point, and the finding.
        self._missed_waits: dict[tuple[Stream | None, Timeline | None], tuple[int, Finding]] = {}

    def allocated(self, address: int, size: int, gpu: int | None, pool_stream: Stream | None = None) -> Buffer:
        buffer = Buffer(address, size, gpu, pool_stream is not None, user_site())
        self.buffers.add(buffer)
        if pool_stream is not None:
            operation, clock = self._begin(pool_stream, buffer.site, None)
            buffer.history.add(Access(operation, buffer.whole, "allocated", "the memory pool", buffer), clock)
        return buffer

    def freed(self, buffer: Buffer) -> None:
        """Record that ``buffer`` was freed, and report it if it is still in use.

        This never raises, since it runs in ``__del__``. It adds no ordering, so no result depends on when the garbage
        collector runs.
        """
        site = user_site()
        if buffer.pooled and buffer.gpu is not None:  # the other kinds of free wait for the whole GPU
            gpu = buffer.gpu
            in_use = [a for a in buffer.history if a.verb != "allocated" and not self._default_stream_waits(gpu, a)]
            if in_use:
                self.findings.record(
                    f"Freed while in use: {buffer}.",
                    _latest(in_use).step(),
                    (f"freed on {self.ordering.default_streams[gpu]}, which does not wait for that stream", site),
                    fix=_KEEP_THE_ARRAY,
                    kind="freed-in-use",
                    cause=self._missed_wait_for(_latest(in_use), [stream for stream, _ in self._missed_waits]),
                )
        buffer.ended = buffer.ended or ("freed", site, "Keep the array that owns the memory for as long as its views.")
        buffer.history = History()

    def locate(self, stream: Stream | None, uses: Sequence[Use], site: Site | None = None) -> list[tuple[Use, Buffer]]:
        """Pair each use with its allocation, and check that ``stream`` (the host, if ``None``) may access it."""
        located, find, gpu = [], self.buffers.find, stream and stream.gpu
        for use in uses:
            view = use.view
            if view.is_empty:
                continue
            buffer = find(view.address)
            if buffer is not None and not buffer.ended:  # a use after free is not also reported as a race
                located.append((use, buffer))
                start, end = view.span
                if buffer.gpu == gpu and buffer.address <= start and end <= buffer.address + buffer.size:
                    continue
            self._check_place(use, buffer, stream, site or self._site())
        return located

    def record(
        self,
        stream: Stream | None,
        located: Sequence[tuple[Use, Buffer]],
        changed: Mapping[Use, NDArray[np.bool_]] | None = None,
        site: Site | None = None,
    ) -> None:
        """Add the next operation of ``stream``, and check its order.

        ``changed`` holds the elements that a use was seen to write, where memory can be compared before and after.
        """
        operation, clock = self._begin(stream, site or self._site(), self._advice)
        for buffer, access in _accesses(operation, located, changed):
            if races := buffer.history.add(access, clock):
                self._report_race(buffer, races, access)

    def repeat(self, stream: Stream, parts: Sequence[RepeatedUses], site: Site) -> None:
        """Like ``record``, but several times faster. A real program runs this loop for each array of each launch."""
        serial = self.operations = self.operations + 1
        timeline = self.ordering.enqueue(stream)
        count = timeline.length
        for part in parts:
            last = part.operation
            if last is not None and last.timeline is timeline and last.site is site:
                last.stream, last.count, last.serial = stream, count, serial
            else:
                part.operation = Operation(stream, timeline, count, serial, site, None)
                part.accesses = list(_accesses(part.operation, part.located, None))
            for buffer, access in part.accesses:
                history = buffer.history
                if access.is_kept and history.sole_timeline is timeline:
                    history.frontier[timeline] = count
                elif races := history.add(access, stream.clock):
                    self._report_race(buffer, races, access)

    def record_host_write(self, buffer: Buffer, by: str, changed: NDArray[np.bool_]) -> None:
        """Check a write to pinned memory that was only noticed afterwards. ``changed`` has one entry per byte."""
        operation, clock = self._begin(None, user_site(), None)
        access = Access(operation, buffer.whole, "written", by, buffer, None, _counts(changed, operation))
        if races := buffer.history.add(access, clock):
            self._report_race(buffer, races, access)

    def is_idle(self, buffer: Buffer) -> bool:
        """Whether the host has waited for all work on ``buffer``."""
        return buffer.history.is_over_by({})

    def report_left_open(self, opened_earlier: Container[object] = ()) -> None:
        if self.left_open:
            gc.collect()  # an object that only awaits garbage collection was not left open
        for what, site, fix in [entry for key, entry in list(self.left_open.items()) if key not in opened_earlier]:
            headline = f"Left open at the end of the {self.findings.subject}: {what}."
            self.findings.record(headline, ("opened", site), fix=fix, kind="left-open")

    @contextlib.contextmanager
    def advised(self, advice: Advice) -> Iterator[None]:
        """Use the call name and the fixes of ``advice`` to report the accesses made inside the block."""
        outer, self._advice = self._advice, advice
        try:
            yield
        finally:
            self._advice = outer

    def describe(self, address: int, label: str, wrong_device_fix: str | None = None) -> None:
        if buffer := self.buffers.find(address):
            buffer.label = label
            buffer.wrong_device_fix = wrong_device_fix or buffer.wrong_device_fix

    def revoke(self, address: int, how: str, fix: str) -> None:
        """Make any later access to the allocation a fault, although arrays still refer to it."""
        if buffer := self.buffers.find(address):
            buffer.ended = (how, user_site(), fix)

    def report_use_after_end(self, buffer: Buffer, step: tuple[str, Site]) -> None:
        if buffer.ended:
            how, where, fix = buffer.ended
            self.findings.found(
                f"Used after it was {how}: {buffer}.", (how, where), step, fix=fix, kind="used-after-end"
            )

    def report_uncaptured(self, stream: Stream, captured: Stream, began: Site) -> None:
        """Report work that was queued on ``stream`` during a capture that has no stream on that GPU."""
        self.findings.found(
            f"Wrong device: work on cuda:{stream.gpu} runs at once, and is in no graph, since the capture is on "
            f"cuda:{captured.gpu}.",
            (f"the capture of {captured} began", began),
            (f"queued on {stream}", user_site()),
            fix="Give wp.ScopedCapture the device of the work. With no device, it captures Warp's current one.",
            kind="wrong-device",
        )

    def _site(self) -> Site:
        return (self._advice and self._advice.site) or user_site()

    def _begin(self, stream: Stream | None, site: Site, advice: Advice | None) -> tuple[Operation, Clock]:
        self.operations += 1
        self.library_operations += advice is not None
        if stream is None:
            return Operation(None, None, 1, self.operations, site, advice), {}
        timeline = self.ordering.enqueue(stream)
        return Operation(stream, timeline, timeline.length, self.operations, site, advice), stream.clock

    def _check_place(self, use: Use, buffer: Buffer | None, stream: Stream | None, site: Site) -> None:
        findings = self.findings
        step = (f"used by {self._advice.call if self._advice else use.by} on {stream or 'the host'}", site)
        if buffer is None:
            if stream is not None and not use.anywhere:
                gpus = "simulated GPU" if findings.subject == "simulation" else "GPU"
                headline = f"Wrong device: work on cuda:{stream.gpu} was given memory that is on no {gpus}."
                fix = f"It is probably an array on the cpu. {_ONE_DEVICE}"
                findings.found(headline, step, fix=fix, kind="wrong-device")
            return
        self.report_use_after_end(buffer, step)
        origin = (f"allocated on {buffer.place}", buffer.site)
        if buffer.gpu is not None and not use.anywhere and (stream is None or stream.gpu != buffer.gpu):
            headline = f"Wrong device: {buffer} is used on {'the cpu' if stream is None else f'cuda:{stream.gpu}'}."
            findings.found(headline, origin, step, fix=buffer.wrong_device_fix or _ONE_DEVICE, kind="wrong-device")
        start, end = use.view.span
        if start < buffer.address or end > buffer.address + buffer.size:
            # A simulation cannot continue: the work would overwrite unrelated host memory.
            report = findings.fail if findings.subject == "simulation" else findings.found
            fix = "Check the shape and strides that were given with the pointer."
            report(f"Out of bounds: a view reaches outside {buffer}.", origin, step, fix=fix, kind="out-of-bounds")

    def _default_stream_waits(self, gpu: int, access: Access) -> bool:
        timeline = access.operation.timeline
        return timeline is None or self.ordering.default_stream_waits_for(gpu, timeline, access.operation.count)

    def _report_race(self, buffer: Buffer, races: list[Access], later: Access) -> None:
        stream, advice = later.operation.stream, later.operation.advice
        races = [race for race in races if not self._is_safe_reuse(race, buffer)]
        if not (certain := [race for race in races if race.surely_writes or later.surely_writes]):
            if races:
                self._report_possible_race(buffer, _latest(races), later)
            return
        races = certain
        # ovstage happens to work on the default stream, which hides a missing fence. It does not promise to.
        gpu = stream.gpu if stream is not None and advice is not None and advice.if_early else None
        plain = [race for race in races if gpu is None or not self._default_stream_waits(gpu, race)]
        earlier = _latest(plain or races)
        if self._last_raced.get(earlier.operation.site) == later.operation.serial:
            return  # two operations count as one race, however many arrays they share
        self._last_raced[earlier.operation.site] = later.operation.serial
        kind, headline, fix = "race", f"Race on {buffer}: nothing orders these two.", _fix_for_race(earlier, later)
        steps = [earlier.step(), later.step()]
        if not plain:
            kind = "default-stream-order"
            headline += " They run in order only because the default stream happens to wait for the first."
        elif isinstance(previous := earlier.owner, Buffer) and previous is not buffer and previous.ended:
            kind, headline, fix = "freed-in-use", f"Freed while in use: {previous}.", _KEEP_THE_TENSOR
            steps[1] = (f"freed, given to a new tensor, and {steps[1][0]}", steps[1][1])
        is_users = advice is None and earlier.operation.advice is None  # each hand-off needs a fence of its own
        cause = self._missed_wait_for(earlier, [stream]) if is_users else None
        finding = self.findings.record(headline, *steps, fix=fix, kind=kind, cause=cause)
        if is_users and cause is None and (timeline := earlier.operation.timeline):
            if len(self._missed_waits) >= _MISSED_WAITS_KEPT:
                self._missed_waits.clear()
            self._missed_waits[stream, timeline] = (timeline.length, finding)
        self.findings.raise_if_no_listener(finding)

    def _is_safe_reuse(self, earlier: Access, buffer: Buffer) -> bool:
        may_be_another_tensor = earlier.owner is not buffer or not buffer.is_indexed
        return may_be_another_tensor and earlier.is_over_by(self.seen_by_allocator)

    def _report_possible_race(self, buffer: Buffer, earlier: Access, later: Access) -> None:
        self.findings.record(
            f"Possible race on {buffer}: nothing orders these two, which is a race if a kernel writes there.",
            earlier.step(),
            later.step(),
            fix=f"If they only read, nothing is wrong. Otherwise: {_fix_for_race(earlier, later)}",
            kind=POSSIBLE_RACE,
            cause=self._missed_wait_for(earlier, [later.operation.stream]),
        )

    def _missed_wait_for(self, access: Access, streams: list[Stream | None]) -> Finding | None:
        """Return the race, if any, whose missing wait on one of ``streams`` would have covered ``access`` too."""
        missed = (self._missed_waits.get((stream, access.operation.timeline)) for stream in streams)
        return next((finding for length, finding in filter(None, missed) if access.operation.count <= length), None)


def _accesses(
    operation: Operation, located: Sequence[tuple[Use, Buffer]], changed: Mapping[Use, NDArray[np.bool_]] | None
) -> Iterator[tuple[Buffer, Access]]:
    for use, buffer in located:
        elements = changed.get(use) if changed else None
        if use.writes or elements is not None:
            verb, counts = "updated atomically" if use.atomic else "written", _counts(elements, operation)
            yield buffer, Access(operation, use.view, verb, use.by, buffer, use.atomic or None, counts, use.ordered_by)
            if counts is None and not use.atomic:
                continue  # whatever races with its reads races with this write
        if use.reads:
            verb = READ_OR_WRITTEN if use.may_write else "read"
            yield buffer, Access(operation, use.view, verb, use.by, buffer, None, None, use.ordered_by)


def _counts(elements: NDArray[np.bool_] | None, operation: Operation) -> NDArray[np.uint32] | None:
    return None if elements is None or elements.all() else elements * np.uint32(operation.count)


def _latest(accesses: list[Access]) -> Access:
    return max(accesses, key=lambda access: access.operation.serial)


def _fix_for_race(earlier: Access, later: Access) -> str:
    first, second = earlier.operation.advice, later.operation.advice
    if second and second.if_early:
        return second.if_early
    if first and first.if_overtaken:
        return first.if_overtaken
    if later.operation.stream is None:
        return "Call wp.synchronize_stream(stream) before the host touches pinned memory that the stream uses."
    libraries = {found[1] if (found := re.match(r"(\S+)'s ", access.by)) else "Warp" for access in (earlier, later)}
    if libraries == {"Warp", "torch"}:
        return (
            "Warp and torch each have a current stream of their own. Run Warp's part inside "
            "`with on_torch_stream(device):`, or make the second stream wait for the first."
        )
    return (
        "Do both on one stream, or call second_stream.wait_stream(first_stream) between them. "
        "If they touch different parts of the buffer, give each only its slice."
    )


running: list[Tracker] = []
"""The tracker of the ``simulated_gpus`` block that is running, if any. The block adds and removes it."""


def running_tracker() -> Tracker | None:
    return running[-1] if running else None
