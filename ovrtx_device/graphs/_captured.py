"""Capturing a function once for each set of buffers, and choosing the graph to replay."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import warp as wp

from ovrtx_device._core.arrays import require_32_bit_strides
from ovrtx_device._core.device import adapt
from ovrtx_device._core.errors import ClosedError, close_after, warn_caller
from ovrtx_device._core.lifetimes import clean_up_when_dropped, collector_paused, wait_for_pending_writes
from ovrtx_device._core.rows import whole_number
from ovrtx_device.graphs import _copy_node
from ovrtx_device.graphs._arguments import MOST_VALUES_IN_AN_OBJECT, Arguments, layout_of
from ovrtx_device.graphs._guards import Guards
from ovrtx_device.graphs._recordings import Key, Recording, Recordings


@dataclasses.dataclass(frozen=True)
class GraphCounts:
    """What a captured function has done so far.

    Attributes:
        captures: Times that the function ran, to be recorded.
        replays: Graph launches: one for each call.
        retargets: Times that the driver pointed a graph's copy at another buffer.
        rebuilds: Times that it refused to, so that the graph was instantiated afresh.
    """

    captures: int = 0
    replays: int = 0
    retargets: int = 0
    rebuilds: int = 0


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
        self._recordings = Recordings(adapter, whole_number(max_graphs, "max_graphs", least=1), type(self).__name__)
        self._counts = dataclasses.asdict(GraphCounts())
        self._inexact_classes: set[type] = set()
        self._reported_classes: set[type] = set()
        self._capture_stream: wp.Stream | None = None
        self._closed = False
        self._cancel_clean_up = clean_up_when_dropped(self, adapter, self._recordings.close)

    @property
    def counts(self) -> GraphCounts:
        return GraphCounts(**self._counts)

    def __call__(self, array: wp.array, *arguments: Any) -> None:
        """Do the work of ``function(array, *arguments)`` on the stream that is current now.

        Blocks only to capture. Nothing of ``array`` is kept after the call, unless it is stable.

        Raises:
            ClosedError: This has been closed.
            DeviceMismatchError: ``array``, or an argument that is a Warp array, is on another device.
            RuntimeError: The device is capturing already.
        """
        if self._closed:
            raise ClosedError(f"This {type(self).__name__} is closed. Make a new one.")
        device, adapter = self._device, self._adapter
        stream = adapter.begin_hand_off()
        if not isinstance(array, wp.array):
            raise TypeError(f"Expected the Warp array that the `with` block yielded, found {type(array).__name__}.")
        if array.device is not device and not (array.pinned and device.is_cuda):
            adapter.require_same(array.device, "the array")
        if not array.size:
            return
        stable = array.device is device and (id(array) in adapter.ring_arrays if self._stable is None else self._stable)
        if not (stable or array.is_contiguous):
            require_32_bit_strides(array, "the array")
        first = layout_of(array) if stable else (array.shape, array.dtype, array.is_contiguous)
        key: Key = (first,)
        for argument in arguments:  # a replay takes so little time that the usual case is worth its own path
            if type(argument) is not wp.array:
                key = (first, *Arguments(arguments, self._inexact_classes).key)
                break
            key += (layout_of(argument),)
        recordings = self._recordings
        if recordings.stream is not stream:  # the staging buffers serve every stream
            recordings.stream = adapter.current_stream_after(recordings.stream)
        recording = recordings.find(key) or self._capture(key, array, arguments, stable)
        if stream is None or stream.cuda_stream:
            self._replay(recording, array, arguments)
        else:
            with adapter.scope_for(stream):
                self._replay(recording, array, arguments)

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
        """Queue the graph that stands for ``function(array, *arguments)`` on the current stream."""
        copy_outside = recording.staging is not None and recording.copy is None
        if recording.copy is not None and (change := recording.copy.point_at(array)):
            self._counts[change] += 1
        if copy_outside and not self._fills:
            wp.copy(recording.staging, array, stream=self._recordings.stream)
        wp.capture_launch(recording.graph)
        self._counts["replays"] += 1
        if copy_outside and self._fills:
            wp.copy(array, recording.staging, stream=self._recordings.stream)

    def _capture(self, key: Key, array: wp.array, arguments: tuple[Any, ...], is_stable: bool) -> Recording:
        device, stable = self._device, array if is_stable else None
        for index, argument in enumerate(arguments, 1):
            if isinstance(argument, wp.array) and not argument.pinned:
                self._adapter.require_same(argument.device, f"argument {index}")
        snapshot = Arguments(arguments, self._inexact_classes)
        self._warn_of_inexact_arguments()
        self._recordings.warn_if_it_never_replays(key, stable)
        wait_for_pending_writes(self._adapter)  # ovstage's thread uses the default stream, which spoils a capture
        staging = None if is_stable else wp.zeros(array.shape, array.dtype, device)
        copy = _copy_node.CopyNode(self._fills) if self._retarget and not is_stable and array.is_contiguous else None
        guards = Guards([self._function, *snapshot.code])
        if device.is_cuda and self._capture_stream is None:
            self._capture_stream = wp.Stream(device)  # the current one may be the default stream, which cannot capture
        with (
            collector_paused(),  # garbage may free memory or destroy a graph or a stream, which spoils a capture
            wp.ScopedDevice(device),
            wp.ScopedStream(self._capture_stream, sync_enter=False),
            wp.ScopedCapture(device) as capture,
        ):
            if copy is not None and not self._fills:
                copy.capture(staging, self._capture_stream)
            self._function(array if is_stable else staging, *arguments)
            if copy is not None and self._fills:
                copy.capture(staging, self._capture_stream)
        if copy is not None:
            copy.graph = capture.graph
        guards.ignore_own_changes()
        held = snapshot.held + Arguments(arguments, self._inexact_classes).held  # the function may have added arrays
        recording = Recording(key, capture.graph, guards, stable, staging, held, copy)
        self._recordings.add(recording)
        self._counts["captures"] += 1
        return recording

    def _warn_of_inexact_arguments(self) -> None:
        for kind in self._inexact_classes - self._reported_classes:
            self._reported_classes.add(kind)
            warn_caller(
                f"{type(self).__name__} cannot compare the {kind.__name__} among its arguments in full, because it "
                f"holds more than {MOST_VALUES_IN_AN_OBJECT} values or hides them in native code. A change inside it "
                "may go unnoticed. Pass the arrays and numbers that the function needs instead."
            )


class CapturedFill(_Captured):
    """``function(out, *arguments)``, captured at its first call and replayed after that. Call it like the function.

    A stable ``out`` gets a graph of its own. Any other is filled through a buffer of ours and a copy, so the function
    must write every element and not read them. The graphs and their arrays live on ``device`` until ``close``.

    Pass whatever may change as an argument: arguments are compared exactly, and a change is captured again. What the
    function reaches through its closure, its globals or ``self`` is watched too, but only as a best effort.

    Args:
        function: Launches and copies on the device's current stream. It must not synchronise or hand data over.
        device: The resolved Warp device.
        stable: Whether the arrays come back at the same addresses, and may be held. By default only those of a
            ``BufferedBinding`` or a stage binding do. Never say so of a raw mapping.
        retarget: Keep the copy inside the graph and point it at each new array. This takes ``cuda-bindings``;
            without it, or with ``False``, the copy is queued beside the graph.
        max_graphs: How many graphs to keep for each slot of an open binding, and for all other arrays together. The
            one unused for longest goes first.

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
    """``function(source, *arguments)``, captured likewise, for a source on the device or in pinned host memory.

    A source that is not stable is first copied to a buffer of ours. The arguments are those of ``CapturedFill``.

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
