"""``CapturedFill`` and ``CapturedRead``, which replay a function as a graph, or call it if a replay is unsuitable."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import warp as wp

from ovrtx_device._core import torch_order
from ovrtx_device._core.arrays import require_32_bit_strides
from ovrtx_device._core.device import adapt
from ovrtx_device._core.errors import ClosedError, close_after, warn_caller
from ovrtx_device._core.lifetimes import clean_up_when_dropped, wait_for_pending_writes
from ovrtx_device._core.rows import whole_number
from ovrtx_device._core.warp_internals import host_spans_of, is_taping
from ovrtx_device.graphs import _copy_node
from ovrtx_device.graphs._arguments import key_of, layout_of
from ovrtx_device.graphs._capturing import Capture, capture
from ovrtx_device.graphs._memory import Spans, require_no_host_view, require_one_device, span_of
from ovrtx_device.graphs._reach import CannotReplay, Reach
from ovrtx_device.graphs._recordings import Key, Recording, Recordings

_MICROSECONDS_A_LAUNCH = 25
_FIRST_PAUSE = 256  # calls without a new capture; each later pause is four times as long


@dataclasses.dataclass(frozen=True)
class GraphCounts:
    """What a captured function has done so far.

    Attributes:
        captures: Times that the function ran, to be recorded and replayed.
        replays: Calls that were served by a graph.
        retargets: Times that the driver pointed a graph's copies at another buffer.
        rebuilds: Times that the driver rejected the new buffer, so that the graph was instantiated again.
        direct: Calls that ran the function itself, because a replay could not be trusted or would be slower.
    """

    captures: int = 0
    replays: int = 0
    retargets: int = 0
    rebuilds: int = 0
    direct: int = 0


class _Captured:
    _fills: ClassVar[bool]

    def __init__(
        self,
        function: Callable[..., object],
        device: wp.Device,
        *,
        stable: bool | None = None,
        retarget: bool = True,
        max_graphs: int = 8,
    ) -> None:
        self._adapter = adapter = adapt(device)
        device = adapter.device
        if not callable(function) or isinstance(function, wp.Kernel):
            raise TypeError(f"Expected a Python function that launches kernels, found {function!r}. Wrap it in one.")
        self._function, self._device, self._stable = function, device, stable
        self._retarget = retarget and device.is_cuda and _copy_node.is_available()
        self._recordings = Recordings(adapter, whole_number(max_graphs, "max_graphs", least=1))
        self._counts = dataclasses.asdict(GraphCounts())
        self._paused_calls: float = 0  # how many more calls that find no graph run the function itself
        self._next_pause: float = _FIRST_PAUSE
        self._changed_its_state = self._has_warned = False
        self._capture_stream: wp.Stream | None = None
        self._closed = False
        self._cancel_clean_up = clean_up_when_dropped(self, adapter, self._recordings.close)

    @property
    def counts(self) -> GraphCounts:
        return GraphCounts(**self._counts)

    def __call__(self, array: wp.array, *arguments: Any) -> None:
        """Do the work of ``function(array, *arguments)`` on the stream that is current now.

        The work is in program order with torch's, and the call blocks only to capture. No reference to ``array`` is
        kept after the call, unless it is stable.

        Raises:
            ClosedError: This object has been closed.
            DeviceMismatchError: ``array``, or an argument that is a Warp array, is on another device.
            RuntimeError: The device is capturing already, or the function both changes its own state and does something
                that a graph cannot record.
        """
        if self._closed:
            raise ClosedError(f"This {type(self).__name__} is closed. Make a new one.")
        device, adapter = self._device, self._adapter
        stream = adapter.begin_hand_off()
        if not isinstance(array, wp.array):
            raise TypeError(f"Expected the Warp array that the `with` block yielded, found {type(array).__name__}.")
        if array.device is not device and not (array.pinned and device.is_cuda):
            adapter.require_same(array.device, "the array")
        stable = array.device is device and (id(array) in adapter.ring_arrays if self._stable is None else self._stable)
        if not (stable or array.is_contiguous):
            require_32_bit_strides(array, "the array")
        first = layout_of(array) if stable else (array.shape, array.dtype, array.is_contiguous)
        key: Key = (first,)
        for argument in arguments:  # a replay is so short that this fast path for Warp arrays matters
            key += (layout_of(argument) if type(argument) is wp.array else key_of(argument),)
        recordings = self._recordings
        if recordings.stream is not stream:  # all streams share the staging buffers
            recordings.stream = adapter.current_stream_after(recordings.stream)
        if (torch_stream := torch_order.unordered_torch_stream(adapter)) is not None:
            torch_order.require_no_capture(adapter, torch_stream)
            adapter.current_stream_after(torch_stream)
        try:
            recording = recordings.find(key)
            if recording is None or is_taping(device) or not (stable or _is_apart(array, recording.memory)):
                self._call_without_graph(key, array, arguments, stable)
            else:
                self._replay(recording, array, arguments)
        finally:
            torch_order.make_torch_wait(adapter, torch_stream)
            if self._fills:
                torch_order.note_write(adapter, array)

    def close(self) -> None:
        """Block until the last replay is done, then free the graphs and release their arrays. Can be repeated."""
        if not self._closed:
            self._adapter.begin_hand_off()
            self._recordings.close()
            self._cancel_clean_up()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def _replay(self, recording: Recording, array: wp.array, arguments: tuple[Any, ...]) -> None:
        """Queue the graph that was captured from ``function(array, *arguments)`` on the current stream."""
        self._launch(recording, array)
        self._counts["replays"] += 1
        for tensor in recording.tensors_written:
            torch_order.note_write(self._adapter, tensor)

    def _launch(self, recording: Recording, array: wp.array) -> None:
        stream, staging, copies = self._recordings.stream, recording.staging, recording.copies
        with self._adapter.scope_for(stream):
            if copies is not None:
                if change := copies.point_at(array):
                    self._counts[change] += 1
            elif staging is not None:
                wp.copy(staging, array, stream=stream)
            wp.capture_launch(recording.graph)
            if copies is None and staging is not None and self._fills:
                wp.copy(array, staging, stream=stream)

    def _call_without_graph(self, key: Key, array: wp.array, arguments: tuple[Any, ...], is_stable: bool) -> None:
        """Handle a call that matches no graph: capture one if that is safe and faster, or else call the function."""
        for index, argument in enumerate(arguments, 1):
            if isinstance(argument, wp.array) and not argument.pinned:
                self._adapter.require_same(argument.device, f"argument {index}")
        cause = None
        if self._paused_calls > 0 or not array.size:
            self._paused_calls -= 1
        else:
            try:
                return self._capture_and_launch(key, array, arguments, is_stable)
            except CannotReplay as refusal:
                cause = str(refusal)
        self._counts["direct"] += 1
        with wp.ScopedDevice(self._device), torch_order.torch_on_warps_stream(self._adapter):
            self._function(array, *arguments)
        if cause is not None:
            self._pause_captures(cause)

    def _capture_and_launch(self, key: Key, array: wp.array, arguments: tuple[Any, ...], is_stable: bool) -> None:
        device, stable = self._device, array if is_stable else None
        if is_taping(device):
            raise CannotReplay("a wp.Tape is recording, and would miss a replay's launches")
        if cause := self._recordings.why_it_never_replays(key, stable):
            raise CannotReplay(cause)
        named = [(argument, f"argument {index}") for index, argument in enumerate(arguments, 1)]
        roots = [(self._function, "the function"), *(each for each in named if type(each[0]) is not wp.array)]
        reach = Reach(roots, arrays=[each for each in named if type(each[0]) is wp.array])
        require_one_device(reach, device)
        memory = Spans(map(span_of, [*(each for each, _ in reach.arrays), *reach.tensors]))
        if not (is_stable or _is_apart(array, memory)):
            raise CannotReplay("its first array shares memory with another that it uses")
        on_host = [span_of(each) for each, _ in (*reach.arrays, (array, "")) if each.device.is_cpu]
        require_no_host_view(reach, on_host)

        # ovstage's thread uses the default stream, which would invalidate the capture.
        wait_for_pending_writes(self._adapter)
        staging = None if is_stable else wp.empty(array.shape, array.dtype, device)
        has_nodes = staging is not None and self._retarget and array.is_contiguous
        copies = _copy_node.CopyNodes(staging, self._fills) if has_nodes else None
        work = functools.partial(self._function, array if is_stable else staging, *arguments)
        captured = self._capture(work, reach, copies, Spans(on_host))
        held = (reach, arguments)
        recording = Recording(
            key, captured.graph, reach.guards, stable, staging, held, copies, memory, captured.tensors_written
        )

        changed = reach.guards.find_change()
        is_slow = reach.guards.microseconds > _MICROSECONDS_A_LAUNCH * max(captured.launches, 1)
        changed_before, self._changed_its_state = self._changed_its_state, changed is not None
        self._launch(recording, array)
        if changed is None and not is_slow:
            self._recordings.add(recording)
            self._counts["captures"] += 1
            self._counts["replays"] += 1
            return
        self._recordings.keep_until_done(recording)  # the function has run, and its graph is used for this call only
        self._counts["direct"] += 1
        if is_slow:
            self._pause_captures(f"comparing what it reaches, such as {reach.largest}, takes longer than its launches")
        elif changed_before:  # tolerate one change, since a first call may only have allocated buffers
            self._pause_captures(f"it changes {changed} itself, which a replay would not do")

    def _capture(
        self, work: Callable[[], object], reach: Reach, copies: _copy_node.CopyNodes | None, pinned: Spans
    ) -> Capture:
        if self._device.is_cuda and self._capture_stream is None:
            # The current stream may be the default stream, which cannot capture.
            self._capture_stream = wp.Stream(self._device)
        try:
            captured = capture(self._adapter, self._capture_stream, work, copies, pinned)
            require_no_host_view(reach, host_spans_of(captured.graph))
        except CannotReplay as refusal:
            # The function has changed its state, so calling it again would be wrong.
            if changed := reach.guards.find_change():
                raise RuntimeError(
                    f"{type(self).__name__} cannot capture its function, because {refusal}. Nothing was launched, but "
                    f"the function has changed {changed} already. Call it without {type(self).__name__}."
                ) from None
            self._next_pause = math.inf
            raise
        if copies is not None:
            copies.graph = captured.graph
        return captured

    def _pause_captures(self, cause: str) -> None:
        self._paused_calls, self._next_pause = self._next_pause, 4 * self._next_pause
        if not self._has_warned:
            self._has_warned = True
            warn_caller(f"{type(self).__name__} calls its function directly, which is slower, because {cause}.")


def _is_apart(array: wp.array, memory: Spans) -> bool:
    """Whether ``array`` is disjoint from ``memory``. A replay requires this of an array that is not stable.

    The function works on a staging copy of such an array, and would not see its own writes through another view.
    """
    return not memory.overlap(span_of(array))


class CapturedFill(_Captured):
    """``function(out, *arguments)``, captured at its first call and replayed after that. Call it like the function.

    A call gives what the function would give. Its arguments, and all that it can reach through its closure, its
    globals or ``self``, are compared before each replay, and a change causes a new capture. Where comparing is
    impossible or too slow, the function itself is called, ``counts.direct`` grows, and one ``RuntimeWarning`` names the
    cause.

    A stable ``out`` gets a graph of its own. Any other is copied to a staging buffer and back. The graphs and their
    arrays live on ``device`` until ``close``.

    Args:
        function: Launches and copies on the device's current stream. It must not synchronise or hand data over.
        device: The resolved Warp device.
        stable: Whether the arrays are reused at the same addresses, and may be kept alive. By default only those of a
            ``BufferedBinding`` or a stage binding are. Never pass ``stable=True`` for an array that ovrtx mapped.
        retarget: Keep the copies inside the graph and point them at each new array. This needs ``cuda-bindings``;
            without it, or with ``False``, the copies are queued separately, before and after the graph.
        max_graphs: How many graphs to keep for each slot of an open binding, and for all other arrays together. The
            least recently used graph is dropped first.

    Raises:
        TypeError: ``function`` is not a Python callable, or ``device`` is not resolved.
        ValueError: ``max_graphs`` is less than 1.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import resolve_device
        >>> from ovrtx_device.graphs import CapturedFill
        >>> cpu = resolve_device("cpu")
        >>> source, out = wp.zeros(2, device=cpu), wp.zeros(2, device=cpu)
        >>> with CapturedFill(wp.copy, cpu) as fill:
        ...     for frame in range(3):
        ...         source.fill_(frame)
        ...         fill(out, source)
        >>> out.numpy().tolist(), fill.counts.captures
        ([2.0, 2.0], 1)
    """

    _fills = True


class CapturedRead(_Captured):
    """``function(source, *arguments)``, captured and replayed like a ``CapturedFill``, for a source that it only reads.

    The source is on the device or in pinned host memory. One that is not stable is first copied to a staging buffer, so
    the function must not write to it. The arguments are those of ``CapturedFill``.

    Raises:
        TypeError: ``function`` is not a Python callable, or ``device`` is not resolved.
        ValueError: ``max_graphs`` is less than 1.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import resolve_device, split_tiles
        >>> from ovrtx_device.graphs import CapturedRead
        >>> cpu = resolve_device("cpu")
        >>> images = wp.zeros((4, 8, 8), device=cpu)
        >>> with CapturedRead(split_tiles, cpu) as read:
        ...     for depth in (1.0, 2.0):
        ...         read(wp.full((16, 16), depth, device=cpu), images)
        >>> float(images.numpy().min()), read.counts.captures
        (2.0, 1)
    """

    _fills = False
