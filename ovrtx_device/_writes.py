"""Handing Warp's data to the renderer: by a mapping, or by a write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import warp as wp

from ovrtx_device._core import ovrtx_api
from ovrtx_device._core.arrays import import_tensor
from ovrtx_device._core.device import adapt, handle_of
from ovrtx_device._core.errors import clean_up_after, require_method
from ovrtx_device._core.lifetimes import keep_alive_until_done
from ovrtx_device._core.ring_binding import RingBinding, ring_of

_A_BINDING = "an ovrtx binding, a BufferedBinding or the result of StageWriter.bind"
_MAPPED_ELSEWHERE = "Create the renderer with renderer_config(self.warp_device), which sets active_cuda_gpus."


@contextlib.contextmanager
def map_attribute_for_warp_writes(binding: Any, device: wp.Device, dtype: Any = None) -> Iterator[wp.array]:
    """Yield an array on ``device`` to fill with an attribute's values, and publish it when the block ends.

    The consumer waits for the stream that is current at the end of the block, and for the one that was current at
    its start. Work on any other stream must be joined first: put ``wp.ScopedStream`` outside the block, or give it
    ``sync_exit=True``. Write every element, and do not use the array after the block.

    A raw ovrtx binding blocks at the end, and publishes even if the block raises, because ovrtx cannot discard a
    mapping. A ``BufferedBinding`` or a stage binding does neither, and has ``discard()``.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        device: The resolved Warp device.
        dtype: The Warp type of the array. By default, that of our own bindings, or a raw binding's scalars.

    Raises:
        DeviceMismatchError: The binding's memory is on another device.
        TypeError: ``dtype`` does not fit the binding, or a raw binding is of an array attribute.
        BusyError: One of our bindings is mapped already.
        ClosedError: One of our bindings is closed.
        RuntimeError: The device is capturing a graph, or an earlier write from this buffer failed.

    Example:
        >>> import ovstage, warp as wp
        >>> from ovrtx_device import map_attribute_for_warp_writes, resolve_device
        >>> from ovrtx_device.stage import StageWriter
        >>> device = resolve_device("cpu")
        >>> with ovstage.Stage("scene") as stage, StageWriter(stage, device) as writer:
        ...     binding = writer.bind(["/Ball"], "omni:xform", wp.mat44d)
        ...     with map_attribute_for_warp_writes(binding, device) as xforms:
        ...         xforms.fill_(wp.diag(wp.vec4d(1.0)))
        ...     writer.commit()
        1
    """
    adapter = adapt(device)
    entered = adapter.begin_hand_off()
    if isinstance(binding, RingBinding):
        yield from ring_of(binding).fill(adapter, dtype)
        return

    # Every unmap commits, so all that can be checked is checked before there is a mapping.
    require_method(binding, "map", _A_BINDING)
    if ovrtx_api.is_array(binding):
        raise TypeError(
            "ovrtx cannot map an array attribute. Wrap the binding in BufferedBinding(binding, device, sizes=...), "
            "or use write_attribute_from_warp."
        )
    if dtype is not None:
        ovrtx_api.require_fits(binding, dtype)
    if entered is None:
        mapping = binding.map(device=ovrtx_api.memory_kind(cuda=False))
    else:
        mapping = binding.map(device=ovrtx_api.memory_kind(cuda=True), device_id=device.ordinal)
    try:
        yield import_tensor(mapping.tensor, adapter, dtype, "the mapped attribute", _MAPPED_ELSEWHERE, writable=True)
    except BaseException as error:
        clean_up_after(error, lambda: ovrtx_api.unmap(mapping, adapter, entered))
        raise
    ovrtx_api.unmap(mapping, adapter, entered)


def write_attribute_from_warp(binding: Any, data: Any, device: wp.Device, *, wait: bool = True) -> None:
    """Publish arrays that you own, on ``device``, behind the stream that is current now.

    When this returns you may drop the arrays, or refill them on that stream or on one ordered behind it. They stay
    referenced until a later write or ``close`` finds that the stream has passed them.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        data: A contiguous Warp array or DLPack tensor. For an array attribute, a list with one for each prim; our
            own bindings also take all the prims' values as one flat array, which is faster.
        device: The resolved Warp device.
        wait: ``True`` makes no copy, and blocks until the consumer has taken the write. ``False``, for our own
            bindings, copies the data into the binding's next buffer on the current stream, and blocks only as
            mapping that binding would.

    Raises:
        DeviceMismatchError: The data is on another device.
        TypeError: The data is not of the binding's type.
        ValueError: The data is not contiguous, or has the wrong length.
        BusyError: One of our bindings is mapped.
        ClosedError: One of our bindings is closed.
        RuntimeError: The device is capturing a graph, or the write failed.

    Example:
        >>> import ovstage, warp as wp
        >>> from ovrtx_device import resolve_device, write_attribute_from_warp
        >>> from ovrtx_device.stage import StageWriter
        >>> device = resolve_device("cpu")
        >>> points = wp.zeros(7, wp.vec3f, device)
        >>> with ovstage.Stage("scene") as stage, StageWriter(stage, device) as writer:
        ...     cloth = writer.bind(["/Flag", "/Sail"], "points", wp.vec3f, sizes=[3, 4])
        ...     write_attribute_from_warp(cloth, points, device)
        ...     writer.commit()
        1
    """
    adapter = adapt(device)
    stream = adapter.begin_hand_off()
    if isinstance(binding, RingBinding):
        ring = ring_of(binding)
        (ring.write_in_place if wait else ring.write_copy)(data, adapter, stream)
        return

    require_method(binding, "write", _A_BINDING)
    if not wait:
        raise TypeError("wait=False needs a buffer to copy into. Wrap the binding in a BufferedBinding.")
    data = ovrtx_api.checked_for_write(binding, data, adapter)
    try:
        with adapter.made_current():  # ovrtx exports the tensors, which torch allows only with their GPU current
            binding.write(data, **ovrtx_api.write_options(handle_of(stream)))
    finally:
        keep_alive_until_done(adapter, stream, data)
