"""Every use of something that Warp does not document. Each has a test that fails by name when a new Warp breaks it."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import warp as wp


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


def copy_at(template: wp.array, address: int, owner: object) -> wp.array:
    """An array like ``template`` at another address. ``template`` was made from a pointer, and has never been used.

    This takes about a quarter of the time of ``wp.array(ptr=...)``, which would add a third to a raw mapping's cost.
    """
    array = object.__new__(wp.array)
    array.__dict__ = {**template.__dict__, "ptr": address, "_ref": owner}
    return array


def copy_bytes(target: wp.array, offset: int, source: int, count: int) -> None:
    """Copy from an address on the device of ``target``, on its current stream, without the Python of ``wp.copy``."""
    device = target.device
    if not count:
        return
    if not device.is_cuda:
        ctypes.memmove(target.ptr + offset, source, count)
    elif not device.runtime.core.wp_memcpy_d2d(
        device.context, target.ptr + offset, source, count, device.stream.cuda_stream
    ):
        raise RuntimeError(f"A copy on {device} failed: {device.runtime.get_error_string()}")


def point_launch_at(launch: wp.Launch, index: int, address: int) -> None:
    """Move the array that is argument ``index`` of a recorded launch. That array must not be used for anything else."""
    launch.params[index + 1].data = address  # the launch's bounds come first


def arguments_of(launch: wp.Launch) -> list[Any]:
    """The list in which a recorded launch keeps its current arguments."""
    return launch.fwd_args or []


def struct_fields(value: Any) -> list[str] | None:
    """The field names of an instance of a ``wp.struct``; ``None`` for anything else."""
    return list(value._cls.vars) if hasattr(type(value), "__ctype__") and hasattr(value, "_cls") else None


def executable_of(graph: wp.Graph) -> int | None:
    """The handle of a CUDA graph's executable, which Warp makes at the first launch."""
    return None if graph.graph_exec is None else int(graph.graph_exec.value)


def forget_executable(graph: wp.Graph) -> None:
    """Make Warp instantiate ``graph`` again at its next launch. The caller destroys the old executable."""
    graph.graph_exec = None
