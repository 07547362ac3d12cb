"""Writes Warp data to a scene attribute, either by mapping the attribute or from the caller's own arrays."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core import ovrtx_api
from ovrtx_device._core.arrays import import_tensor, size_of
from ovrtx_device._core.device import DeviceAdapter, adapt, handle_of
from ovrtx_device._core.errors import clean_up_after, require_method
from ovrtx_device._core.interrupts import with_block
from ovrtx_device._core.lifetimes import keep_alive_until_done
from ovrtx_device._core.mocks import mapping_in
from ovrtx_device._core.published import Published, published_through
from ovrtx_device._core.ring_binding import RingBinding, ring_of
from ovrtx_device._core.rows import locate_list, runs_at
from ovrtx_device._core.torch_order import begin_ordered_call, join_torch, make_torch_wait, rejoin_torch, wait_for_torch
from ovrtx_device._core.warp_internals import has_open_capture
from ovrtx_device.typing import AttributeBinding, SupportsDLPack

_A_BINDING = "an ovrtx binding, a BufferedBinding or the result of StageWriter.bind"
_MAPPED_ELSEWHERE = "Create the renderer with renderer_config(self.warp_device), which sets active_cuda_gpus."


@with_block
def map_attribute_for_warp_writes(
    binding: AttributeBinding, device: wp.Device, dtype: type | None = None
) -> Generator[wp.array, None, None]:
    """Yield an attribute's current values as an array on ``device``, and publish the array when the block ends.

    Change as much of it as you like, and do not use it after the block. A block that raises changes nothing. An ovrtx
    binding cannot be read, so its block starts with what this library last published through that binding. Write every
    element the first time, and after anything else has changed the attribute.

    ovrtx or ovstage waits for the stream that is current at the end of the block, and for the one that was current at
    its start. At both points, Warp's current stream and torch's also wait for each other. Work on any other stream must
    be joined first: put ``wp.ScopedStream`` outside the block, or give it ``sync_exit=True``.

    With a raw ovrtx binding, the host blocks when the ``with`` block ends. With a stage binding, it blocks at the start
    if the values have to be read from the stage, as they do the first time. To publish nothing, call ``discard()`` on a
    ``BufferedBinding`` or a stage binding.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        device: The resolved Warp device.
        dtype: The Warp type of the array. By default, the dtype of a ``BufferedBinding`` or a stage binding, or the
            scalar type of a raw binding.

    Raises:
        DeviceMismatchError: The binding's memory is on another device.
        TypeError: ``dtype`` does not fit the binding, or a raw binding is of an array attribute.
        BusyError: The ``BufferedBinding`` or stage binding is mapped already.
        ClosedError: The ``BufferedBinding`` or stage binding is closed.
        IndexError: An earlier ``poses_to_matrices`` on this device was given an out-of-range index.
        RuntimeError: The device is capturing a graph, an earlier write from this buffer failed, or the block left
            values unwritten that the stage cannot read before the next commit.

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
    entered, torch_stream = begin_ordered_call(adapter)
    if isinstance(binding, RingBinding):
        yield from ring_of(binding).fill(adapter, dtype, torch_stream)
        return

    # ovrtx commits at every unmap, so check as much as possible before mapping.
    map_binding = require_method(binding, "map", _A_BINDING)
    if ovrtx_api.is_array(binding):
        raise TypeError(
            "ovrtx cannot map an array attribute. Wrap the binding in BufferedBinding(binding, device, sizes=...), "
            "or use write_attribute_from_warp."
        )
    if dtype is not None:
        ovrtx_api.require_fits(binding, dtype)
    published = published_through(binding, adapter)
    if entered is None:
        mapping = map_binding(device=ovrtx_api.memory_kind(cuda=False))
    else:
        mapping = map_binding(device=ovrtx_api.memory_kind(cuda=True), device_id=device.ordinal)
    mapping, array = mapping_in(mapping), None

    def end(has_raised: bool) -> None:
        try:
            stream = adapter.current_stream_after(entered)
            is_copied = published is not None and _is_contiguous_array(array) and not has_open_capture(adapter.memory)
            rejoin_torch(adapter, torch_stream, for_fence=not is_copied)
            if published is not None and array is not None and is_copied:
                published.stream = stream
                if has_raised:  # ovrtx cannot cancel a mapping
                    published.restore(adapter, array)
                else:
                    published.keep_copy(adapter, [_address_and_size(array)])
        finally:
            ovrtx_api.unmap(mapping, adapter)

    try:
        array = import_tensor(
            mapping.tensor, adapter, dtype, "the mapped attribute", _MAPPED_ELSEWHERE, writable=True, may_be_mock=True
        )
        if published is not None and _is_contiguous_array(array):  # ovrtx leaves a new mapping's contents undefined
            published.follow(adapter)
            published.restore(adapter, array)
        join_torch(adapter, torch_stream)
        yield array
    except BaseException as error:
        clean_up_after(error, lambda: end(has_raised=True))
        raise
    end(has_raised=False)


def _is_contiguous_array(array: Any) -> bool:
    """A real ovrtx mapping is assumed to pass this check. A test's mock of one may be any object."""
    return type(array) is wp.array and array.is_contiguous


def _address_and_size(array: wp.array) -> tuple[int, int]:
    """The address of a contiguous array, and its number of bytes."""
    return array.ptr or 0, array.size * size_of(array.dtype)


def write_attribute_from_warp(
    binding: AttributeBinding, data: SupportsDLPack | Sequence[SupportsDLPack], device: wp.Device, *, wait: bool = True
) -> None:
    """Publish your own arrays on ``device``, after the work queued on Warp's and torch's current streams.

    When this returns you may drop the arrays, or refill them on either stream or on a stream that waits for one of
    them. The library holds a reference to them until a later write or ``close`` finds that the stream has finished with
    them. The binding keeps a copy as the starting values of its next ``map_attribute_for_warp_writes`` block, unless it
    is a stage binding without buffers.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        data: A contiguous Warp array or DLPack tensor. For an array attribute, a list with one for each prim. A
            ``BufferedBinding`` or a stage binding also takes all the prims' values as one flat array, which is faster.
        device: The resolved Warp device.
        wait: ``True`` passes your arrays to ovrtx or ovstage, and blocks until it has processed the write. ``False``
            passes a copy that is made on the current stream, and blocks only when mapping the binding would. It needs a
            ``BufferedBinding`` or a stage binding.

    Raises:
        DeviceMismatchError: The data is on another device.
        TypeError: The data is not of the binding's type.
        ValueError: The data is not contiguous, or has the wrong length.
        BusyError: The ``BufferedBinding`` or stage binding is mapped.
        ClosedError: The ``BufferedBinding`` or stage binding is closed.
        IndexError: An earlier ``poses_to_matrices`` on this device was given an out-of-range index.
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
    stream, torch_stream = begin_ordered_call(adapter)
    if isinstance(binding, RingBinding):
        if wait:
            ring_of(binding).write_in_place(data, adapter, stream)
        else:
            ring_of(binding).write_copy(data, adapter, torch_stream)
        return

    write = require_method(binding, "write", _A_BINDING)
    if not wait:
        raise TypeError("wait=False needs a buffer to copy into. Wrap the binding in a BufferedBinding.")
    data, arrays = ovrtx_api.checked_for_write(binding, data, adapter)
    torch_stream = wait_for_torch(adapter, for_fence=True)
    published = published_through(binding, adapter)
    try:
        with adapter.made_current():  # ovrtx exports the tensors, which torch allows only with their GPU current
            write(data, **ovrtx_api.write_options(handle_of(stream)))
        if published is not None and arrays is not None:
            _keep_written(adapter, published, data, arrays)
    finally:
        keep_alive_until_done(adapter, stream, (data, published))
        make_torch_wait(adapter, torch_stream)


def _keep_written(adapter: DeviceAdapter, published: Published, data: Any, arrays: list[wp.array]) -> None:
    published.follow(adapter)
    if not isinstance(data, list):
        published.keep_copy(adapter, [_address_and_size(arrays[0])])
        return
    sizes = np.array([array.shape[0] for array in arrays], np.int64)
    byte_counts = sizes * (math.prod(arrays[0].shape[1:]) * size_of(arrays[0].dtype))
    location = locate_list(data, arrays, np.cumsum(byte_counts) - byte_counts)
    published.keep_copy(adapter, runs_at(location, byte_counts), sizes)
