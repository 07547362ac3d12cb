"""Running a function under a capture, and stopping it if it does something that a graph would not repeat."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import warp as wp

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device._core.lifetimes import collector_paused
from ovrtx_device._core.warp_internals import host_operation_count, native_calls_through
from ovrtx_device.graphs._copy_node import CopyNodes
from ovrtx_device.graphs._memory import Spans
from ovrtx_device.graphs._reach import CannotReplay

_HOST_READS = ("numpy", "cptr", "__dlpack__", "__array_interface__")
_QUEUED_WORK = ("wp_cuda_launch_kernel", "wp_memcpy_d2d", "wp_memset_device", "wp_memtile_device")
_HOST_ADDRESS_OF_COPY = {"wp_memcpy_d2h": 1, "wp_memcpy_h2d": 2}

_one_at_a_time = threading.RLock()  # since each capture patches Warp


class Capture(NamedTuple):
    graph: wp.Graph
    launches: int
    tensors_written: list[Any]


def capture(
    adapter: DeviceAdapter,
    stream: wp.Stream | None,
    work: Callable[[], object],
    copies: CopyNodes | None,
    pinned: Spans,
) -> Capture:
    """Record ``work`` on ``stream``. It may copy to and from the ``pinned`` host memory, which the graph will keep.

    Raises:
        CannotReplay: The work read values back, copied to or from other host memory, or ran a torch operator. None of
            it has been queued.
    """
    device, watch = adapter.device, _Watch(pinned)
    written: list[Any] = []
    with (
        _one_at_a_time,
        HeldInterrupts() as interrupts,
        collector_paused(),  # a collection may free memory or destroy a graph or a stream, which invalidates a capture
        wp.ScopedDevice(device),
        wp.ScopedStream(stream, sync_enter=False),
        wp.ScopedCapture(device) as captured,
    ):
        if copies is not None:
            copies.capture_copy_in(stream)
        try:
            adapter.tensors_written = written
            with watch.host_reads(), native_calls_through(device, watch.native_function), watch.torch_operators():
                interrupts.call_interruptibly(work)
        finally:
            adapter.tensors_written = None
        if watch.cause is not None:  # the function caught the CannotReplay
            watch.stop(watch.cause)
        if copies is not None:
            copies.capture_copy_out(stream)
    return Capture(captured.graph, watch.launches or host_operation_count(captured.graph), written)


class _Watch:
    """Hooks that count launches, and stop the capture at work that a graph cannot replay. They ignore other threads."""

    def __init__(self, pinned: Spans) -> None:
        self.launches = 0
        self.cause: str | None = None
        self._pinned, self._thread = pinned, threading.get_ident()

    def stop(self, cause: str) -> NoReturn:
        self.cause = cause
        raise CannotReplay(cause)

    def native_function(self, name: str, function: Any) -> Any:
        """Count launches, and wrap host copies so that their addresses are checked.

        A launch gets no wrapper, because the race checker finds its kernel in the caller's stack frame.
        """
        if threading.get_ident() != self._thread:
            return function
        self.launches += name in _QUEUED_WORK
        position = _HOST_ADDRESS_OF_COPY.get(name)
        return function if position is None else functools.partial(self._copy, function, position)

    def _copy(self, function: Any, position: int, *arguments: Any) -> Any:
        address = getattr(arguments[position], "value", arguments[position])
        if not self._pinned.overlap((address, address + 1)):
            self.stop("it copies to or from host memory that is not a pinned array of its own")
        return function(*arguments)

    @contextlib.contextmanager
    def host_reads(self) -> Iterator[None]:
        def watched(read: Callable[..., Any]) -> Callable[..., Any]:
            def stop_or_read(*arguments: Any, **keywords: Any) -> Any:
                if threading.get_ident() == self._thread:
                    self.stop("it reads an array's values back to the host")
                return read(*arguments, **keywords)

            return stop_or_read

        with contextlib.ExitStack() as undo:
            for name in _HOST_READS:
                undo.callback(setattr, wp.array, name, member := vars(wp.array)[name])
                is_property = isinstance(member, property)
                setattr(wp.array, name, property(watched(member.__get__)) if is_property else watched(member))
            yield

    def torch_operators(self) -> contextlib.AbstractContextManager[Any]:
        dispatch = sys.modules.get("torch.utils._python_dispatch")
        return contextlib.nullcontext() if dispatch is None else _operator_mode(dispatch.TorchDispatchMode)(self.stop)


@functools.cache
def _operator_mode(base: Any) -> Any:
    class StopAtOperators(base):  # type: ignore[misc]
        def __init__(self, stop: Callable[[str], None]) -> None:
            super().__init__()
            self._stop = stop

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or else the first operator imports torch's compiler, which takes seconds

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = operator.overloadpacket.__name__
            # The guards compare a host tensor's values.
            only_looks = name in ("is_pinned", "_local_scalar_dense") and args[0].is_cpu
            if not (operator.is_view or only_looks):
                self._stop(f"it runs torch's operator {name}")
            return operator(*args, **kwargs or {})

    return StopAtOperators
