"""Capturing a function once for each set of buffers, and choosing the graph to replay."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import warp as wp

from ovrtx_device._device import begin_hand_off, context_for, finish_stream, require_on, require_resolved, stream_after
from ovrtx_device._in_flight import hold, settle, when_dropped
from ovrtx_device._ring import close_after
from ovrtx_device._rows import whole_number
from ovrtx_device.graphs import _copy_node
from ovrtx_device.graphs._guards import Guards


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


@dataclasses.dataclass(eq=False)
class _Recording:
    key: object
    graph: wp.Graph
    guards: Guards
    held: object  # a CUDA graph does not keep its arrays alive
    staging: wp.array | None
    copy: _copy_node.CopyNode | None


@dataclasses.dataclass
class _Last:
    """The stream of the last replay, and the graphs that must outlive it."""

    stream: wp.Stream | None
    recordings: list[_Recording]

    def finish(self, device: wp.Device) -> None:
        finish_stream(device, self.stream)
        self.recordings.clear()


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
        require_resolved(device)
        if not callable(function) or isinstance(function, wp.Kernel):
            raise TypeError(f"Expected a Python function that launches kernels, found {function!r}. Wrap it in one.")
        self._function, self._device, self._stable = function, device, stable
        self._retarget = retarget and device.is_cuda and _copy_node.is_available()
        self._max_graphs = whole_number(max_graphs, "max_graphs", least=1)
        self._recordings: list[_Recording] = []  # the last used first
        self._counts = dataclasses.asdict(GraphCounts())
        self._misses = 0
        self._capture_stream: wp.Stream | None = None
        self._last = _Last(None, self._recordings)
        self._closed = False
        self._disarm = when_dropped(self, device, functools.partial(self._last.finish, device))

    @property
    def counts(self) -> GraphCounts:
        return GraphCounts(**self._counts)

    def __call__(self, array: wp.array, *arguments: Any) -> None:
        """Do the work of ``function(array, *arguments)`` on the stream that is current now.

        Blocks only to capture. Nothing of ``array`` is kept after the call, unless it is stable.
        """
        if self._closed:
            raise RuntimeError(f"Expected an open {type(self).__name__}, found it closed. Make a new one.")
        device = self._device
        stream = begin_hand_off(device)
        if not isinstance(array, wp.array):
            raise TypeError(f"Expected the Warp array that the `with` block yielded, found {type(array).__name__}.")
        if not (array.pinned and device.is_cuda):
            require_on(device, array.device, "the array")
        if not array.size:
            return
        stable = array.device is device and (hasattr(array, "_in_ring") if self._stable is None else self._stable)
        first = _identity(array) if stable else (array.shape, array.dtype, array.is_contiguous)
        key = (first, *map(_identity, arguments))
        self._last.stream = stream_after(device, self._last.stream)  # the staging buffers serve every stream
        recording = self._find(key) or self._capture(key, array, arguments, stable)

        with context_for(device, stream):
            copy_outside = recording.staging is not None and recording.copy is None
            if recording.copy is not None and (change := recording.copy.point_at(array)):
                self._counts[change] += 1
            if copy_outside and not self._fills:
                wp.copy(recording.staging, array, stream=stream)
            wp.capture_launch(recording.graph)
            self._counts["replays"] += 1
            if copy_outside and self._fills:
                wp.copy(array, recording.staging, stream=stream)

    def close(self) -> None:
        """Block until the last replay is done, then free the graphs and let go of their arrays. Can be repeated."""
        if not self._closed:
            begin_hand_off(self._device)
            self._last.finish(self._device)
            self._disarm()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def _find(self, key: object) -> _Recording | None:
        for index, recording in enumerate(self._recordings):
            if recording.key == key and recording.guards.broken() is None:
                if index:
                    self._recordings.insert(0, self._recordings.pop(index))
                self._misses = 0
                return recording
        return None

    def _capture(self, key: object, array: wp.array, arguments: tuple[Any, ...], stable: bool) -> _Recording:
        device = self._device
        for index, argument in enumerate(arguments, 1):
            if isinstance(argument, wp.array) and not argument.pinned:
                require_on(device, argument.device, f"argument {index}")
        self._warn_if_it_never_replays(key)
        settle(device)  # ovstage's thread uses the default stream, which would spoil the capture
        staging = None if stable else wp.zeros(array.shape, array.dtype, device)
        copy = _copy_node.CopyNode(self._fills) if self._retarget and not stable and array.is_contiguous else None
        guards = Guards(self._function, arguments)
        if device.is_cuda and self._capture_stream is None:
            self._capture_stream = wp.Stream(device)  # the current one may be the default stream, which cannot capture
        with (
            wp.ScopedDevice(device),
            wp.ScopedStream(self._capture_stream, sync_enter=False),
            wp.ScopedCapture(device) as capture,
        ):
            if copy is not None and not self._fills:
                copy.capture(staging, self._capture_stream)
            self._function(array if stable else staging, *arguments)
            if copy is not None and self._fills:
                copy.capture(staging, self._capture_stream)
        if copy is not None:
            copy.graph = capture.graph
        guards.forgive_changes()
        recording = _Recording(key, capture.graph, guards, (array if stable else None, arguments), staging, copy)
        self._recordings.insert(0, recording)
        if len(self._recordings) > self._max_graphs:
            hold(device, self._last.stream, self._recordings.pop())
        self._counts["captures"] += 1
        return recording

    def _warn_if_it_never_replays(self, key: object) -> None:
        self._misses += 1
        if self._misses == 2 * self._max_graphs + 2:
            latest = self._recordings[0] if self._recordings else None
            changed = latest.guards.broken() if latest and latest.key == key else "an argument"
            warnings.warn(
                f"{type(self).__name__} has captured {self._misses} times in a row, which is slower than no graph: "
                f"{changed} keeps changing. Keep buffers from frame to frame, and pass numbers in a one-element array.",
                RuntimeWarning,
                stacklevel=4,
            )


class CapturedFill(_Captured):
    """``function(out, *arguments)``, captured at its first call and replayed after that. Call it like the function.

    A stable ``out`` gets a graph of its own. Any other is filled through a buffer of ours and a copy, so the function
    must write every element and not read them. If an argument changes, or an array or a number that the function
    reaches by name, it is captured again. The graphs and their arrays live on ``device`` until ``close``.

    Args:
        function: Launches and copies on the device's current stream. It must not synchronise or hand data over.
        device: The resolved Warp device.
        stable: Whether the arrays come back at the same addresses, and may be held. By default only those of a
            ``BufferedBinding`` or a stage binding do. Never say so of a raw mapping.
        retarget: Keep the copy inside the graph and point it at each new array. This takes ``cuda-bindings``;
            without it, or with ``False``, the copy is queued beside the graph.
        max_graphs: How many graphs to keep. The one unused for longest goes first.
    """

    _fills = True


class CapturedRead(_Captured):
    """``function(source, *arguments)``, captured likewise, for a source on the device or in pinned host memory.

    A source that is not stable is first copied to a buffer of ours. The arguments are those of ``CapturedFill``.
    """

    _fills = False


def _identity(argument: Any) -> object:
    """What a graph freezes of an argument."""
    if isinstance(argument, wp.array):
        return argument.ptr, argument.shape, argument.strides, argument.dtype
    if isinstance(argument, list | tuple):
        return tuple(map(_identity, argument))
    if argument is None or isinstance(argument, int | float | str):
        return type(argument), argument
    if hasattr(argument, "_wp_scalar_type_") or wp.types.type_is_scalar(type(argument)):
        return type(argument), repr(argument) if hasattr(argument, "value") else bytes(argument)
    return id(argument)  # the recording holds it, and the guards look inside it
