"""Wraps every undocumented Warp feature that the library uses. Each has its own test, in case a new Warp breaks it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import warp as wp

SMALLEST_BATCH = 16
"""Fewer copies than this are quicker to make one by one, because a batch takes about 20 µs to set up."""


def context_guard(device: wp.Device) -> contextlib.AbstractContextManager[Any]:
    """A scope in which ``device`` is this thread's GPU. ``wp.ScopedDevice`` also changes every thread's default."""
    return device.context_guard  # type: ignore[no-any-return]


def has_open_capture(device: wp.Device) -> bool:
    """Whether Warp itself is capturing on ``device``. Unlike ``is_capturing``, this makes no call into the driver."""
    return bool(device.captures if device.ordinal >= 0 else device.is_capturing)


def scalar_type_of(dtype: Any) -> Any:
    """The scalar type of a vector or matrix type or value; ``None`` for anything else."""
    return getattr(dtype, "_wp_scalar_type_", None)


def shape_of(dtype: Any) -> tuple[int, ...]:
    """The shape of a vector or matrix type; ``()`` for a scalar."""
    return tuple(getattr(dtype, "_shape_", ()))


def set_owner(view: wp.array, owner: object) -> None:
    """Keep ``owner`` alive for as long as ``view`` or any slice of it lives."""
    view._ref = owner


def owner_of(view: object) -> object:
    return getattr(view, "_ref", None)


def are_views_of_one_array(arrays: Sequence[Any]) -> bool:
    """Whether all were sliced from the same Warp array, torch tensor, or NumPy or CuPy array."""
    for name in ("_ref", "_base", "base"):
        if (parent := getattr(arrays[0], name, None)) is not None:
            # A list is quicker than all() for thousands of arrays.
            return not [array for array in arrays if getattr(array, name, None) is not parent]
    return False


def tensor_of(array: wp.array) -> object:
    """The torch tensor that ``wp.from_torch`` made ``array`` from, if it did."""
    return array.__dict__.get("_tensor")


def new_pinned_integer(device: wp.Device) -> ctypes.c_int64:
    """An int64 of 0 in pinned host memory that kernels on ``device`` can write. Safe to call during a capture."""
    if not device.is_cuda:
        return ctypes.c_int64()
    exchange_mode, relaxed = device.runtime.core.wp_cuda_thread_exchange_capture_mode, 2
    with device.context_guard:
        mode = exchange_mode(relaxed)
        try:
            memory = wp.empty(1, wp.int64, "cpu", pinned=True)
        finally:
            exchange_mode(mode)
    integer = ctypes.c_int64.from_address(memory.ptr)
    integer.value, integer.memory = 0, memory  # type: ignore[attr-defined]
    return integer


def end_open_captures(device: wp.Device) -> None:
    """End every capture that Warp has begun on ``device``, and drop its graph."""
    for stream in list(device.captures) if device.is_cuda else [None] * bool(device.is_capturing):
        with contextlib.suppress(RuntimeError):  # the capture was invalidated, but has still ended
            wp.capture_end(device, stream)


def copy_at(template: wp.array, address: int, owner: object) -> wp.array:
    """An array like ``template`` at another address. ``template`` must be made from a pointer, and never used.

    This takes about a quarter of the time of ``wp.array(ptr=...)``, which would add a third to a raw mapping's cost.
    """
    array = object.__new__(wp.array)
    array.__dict__ = {**template.__dict__, "ptr": address, "_ref": owner}
    return array


def copy_bytes(target: wp.array, offset: int, source: int, count: int) -> None:
    """Copy from an address on the device of ``target``, on its current stream, with less overhead than ``wp.copy``."""
    device = target.device
    if not count:
        return
    if not device.is_cuda:
        ctypes.memmove(target.ptr + offset, source, count)
    elif not device.runtime.core.wp_memcpy_d2d(
        device.context, target.ptr + offset, source, count, device.stream.cuda_stream
    ):
        raise RuntimeError(f"A copy on {device} failed: {device.runtime.get_error_string()}")


def gather_bytes(target: wp.array, runs: Sequence[tuple[int, int]]) -> None:
    """Copy runs of memory, each an address and a byte count, back to back into ``target``, on its current stream.

    A long list goes to CUDA in one batch, except on a default stream, where CUDA refuses batches. A kernel could read
    from a table of addresses, but the race checker would not see those reads.
    """
    device = target.device
    if len(runs) < SMALLEST_BATCH or not device.is_cuda or device.stream.cuda_stream in (None, 0, 1):
        offset = 0
        for address, count in runs:
            copy_bytes(target, offset, address, count)
            offset += count
        return
    table = np.fromiter(itertools.chain.from_iterable(runs), np.int64).reshape(-1, 2)
    sources, counts = table[table[:, 1] > 0].T.copy()  # CUDA also refuses a batch that has an empty copy
    targets = (target.ptr or 0) + np.cumsum(counts) - counts
    columns = [column.ctypes.data for column in (targets, sources, counts)]
    if counts.size and not device.runtime.core.wp_memcpy_batch(
        device.context, *columns, counts.size, device.stream.cuda_stream
    ):
        raise RuntimeError(f"A copy on {device} failed: {device.runtime.get_error_string()}")


def point_launch_at(launch: wp.Launch, index: int, address: int) -> None:
    """Set the address of array argument ``index`` of a recorded launch. That array must not be used elsewhere."""
    launch.params[index + 1].data = address  # the launch's bounds come first


def arguments_of(launch: wp.Launch) -> list[Any]:
    """The list in which a recorded launch keeps its current arguments."""
    return launch.fwd_args or []


def packed_arguments_of(launch: wp.Launch) -> list[bytes]:
    """The bounds and the arguments of a recorded launch, as its kernel will get them."""
    return [bytes(launch.bounds), *map(bytes, launch.params)]


def is_taping(device: wp.Device) -> bool:
    """Whether a ``wp.Tape`` is recording launches."""
    return device.runtime.tape is not None


def host_operation_count(graph: wp.Graph) -> int:
    """How many launches and copies a graph on the CPU has; 0 for a CUDA graph."""
    recorded = getattr(graph, "_apic_capture", None)
    return 0 if recorded is None else int(recorded.operation_count)


def host_spans_of(graph: wp.Graph) -> list[tuple[int, int]]:
    """The start and the end of each allocation that a graph on the CPU uses; none for a CUDA graph."""
    recorded = getattr(graph, "_apic_capture", None)
    return [] if recorded is None else [(start, start + size) for _, start, size, _ in recorded._regions.values()]


@contextlib.contextmanager
def native_calls_through(device: wp.Device, wrap: Callable[[str, Any], Any]) -> Iterator[None]:
    """A block in which Warp gets ``wrap(name, function)`` each time that it looks up a native function to call."""
    runtime = device.runtime
    core = runtime.core

    class WrappedCore:
        def __getattr__(self, name: str) -> Any:
            return wrap(name, getattr(core, name))

    runtime.core = WrappedCore()
    try:
        yield
    finally:
        runtime.core = core


def struct_fields(value: Any) -> list[str] | None:
    """The field names of an instance of a ``wp.struct``; ``None`` for anything else."""
    return list(value._cls.vars) if hasattr(type(value), "__ctype__") and hasattr(value, "_cls") else None


def executable_of(graph: wp.Graph) -> int | None:
    """The handle of a CUDA graph's executable, which Warp makes at the first launch."""
    return None if graph.graph_exec is None else int(graph.graph_exec.value)


def forget_executable(graph: wp.Graph) -> None:
    """Make Warp instantiate ``graph`` again at its next launch. The caller destroys the old executable."""
    graph.graph_exec = None
