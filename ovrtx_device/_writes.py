"""Handing Warp's data to the renderer: by a mapping, or by a write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import warp as wp

from ovrtx_device import _ovrtx
from ovrtx_device._arrays import import_tensor, name_of, require_contiguous, scalar_layout
from ovrtx_device._device import begin_hand_off, context_for, handle_of, stream_after
from ovrtx_device._errors import clean_up_after, require_method
from ovrtx_device._in_flight import hold
from ovrtx_device._ring import Ring

_A_BINDING = "an ovrtx binding, a BufferedBinding or the result of StageWriter.bind"
_MAPPED_ELSEWHERE = "Create the renderer with RendererConfig(active_cuda_gpus=self.active_cuda_gpus)."


class MappableBinding(Protocol):
    def map(self, *args: Any, **options: Any) -> Any: ...


class WritableBinding(Protocol):
    def write(self, *args: Any, **options: Any) -> object: ...


@contextlib.contextmanager
def map_attribute_for_warp_writes(
    binding: MappableBinding | Ring, device: wp.Device, dtype: Any = None
) -> Iterator[wp.array]:
    """Yield an array on ``device`` to fill with an attribute's values, and publish it when the block ends.

    The consumer waits for the stream that is current at the end of the block, and for the one that was current at
    its start. Work on any other stream must be joined first: put ``wp.ScopedStream`` outside the block, or give it
    ``sync_exit=True``. Write every element, and do not use the array after the block.

    A raw ovrtx binding blocks at the end, and publishes even if the block raises, because ovrtx cannot discard a
    mapping. A ``BufferedBinding`` or a stage binding does neither.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        device: The resolved Warp device.
        dtype: The Warp type of the array. By default, that of our own bindings, or a raw binding's scalars.
    """
    entered = begin_hand_off(device)
    if isinstance(binding, Ring):
        with binding._fill(device, dtype) as array:
            yield array
        return

    # Every unmap commits, so all that can be checked is checked before there is a mapping.
    require_method(binding, "map", _A_BINDING)
    if _ovrtx.is_array(binding):
        raise TypeError(
            "Expected a fixed-size attribute, found an array attribute, which ovrtx cannot map. "
            "Wrap the binding in BufferedBinding(binding, device, sizes=...), or use write_attribute_from_warp."
        )
    if dtype is not None:
        _ovrtx.require_fits(binding, dtype)
    if entered is None:
        mapping = binding.map(device=_ovrtx.memory_kind(cuda=False))
    else:
        mapping = binding.map(device=_ovrtx.memory_kind(cuda=True), device_id=device.ordinal)
    try:
        yield import_tensor(mapping.tensor, device, dtype, "the mapped attribute", _MAPPED_ELSEWHERE)
    except BaseException as error:
        clean_up_after(error, lambda: unmap(mapping, device, entered))
        raise
    unmap(mapping, device, entered)


def write_attribute_from_warp(binding: WritableBinding | Ring, data: Any, device: wp.Device) -> None:
    """Publish arrays that you own, on ``device``, with no copy of ours and behind the stream that is current now.

    Blocks until the consumer has taken the write. After that you may drop the arrays, or refill them on that stream
    or on one ordered behind it. They stay referenced until a later write finds that the stream has passed them.

    Args:
        binding: An ovrtx binding, a ``BufferedBinding``, or a binding from ``StageWriter.bind``.
        data: A contiguous Warp array or DLPack tensor. For an array attribute, a list with one for each prim; our
            own bindings also take all the prims' values as one flat array, which is faster.
        device: The resolved Warp device.
    """
    stream = begin_hand_off(device)
    if isinstance(binding, Ring):
        binding._publish(data, device, stream)
        return

    require_method(binding, "write", _A_BINDING)
    listed = isinstance(data, list | tuple)
    _check_raw_write(binding, list(data) if listed else [data], listed, device)
    data = list(data) if isinstance(data, tuple) else data
    try:
        with context_for(device, stream):
            binding.write(data, **_ovrtx.write_options(handle_of(stream)))
    finally:
        hold(device, stream, tuple(data) if listed else data)


def unmap(mapping: Any, device: wp.Device, entered: wp.Stream | None) -> wp.Stream | None:
    """End a mapping behind the current stream and the one it began on. Returns the stream that ovrtx was given."""
    stream = stream_after(device, entered)
    if stream is None:
        mapping.unmap()
    else:
        with context_for(device, stream):
            mapping.unmap(stream=handle_of(stream))
    return stream


def _check_raw_write(binding: object, items: list[Any], listed: bool, device: wp.Device) -> None:
    if _ovrtx.is_array(binding) is (not listed):
        wanted, found = ("one array", "a list") if listed else ("a list with one array for each prim", "one array")
        raise TypeError(f"Expected {wanted} for this binding, found {found}.")
    if not items:
        raise ValueError("Expected one array for each prim, found an empty list. With no prims, skip the write.")
    declared = _ovrtx.declared_type(binding)
    first = None
    for index, item in enumerate(items):
        what = f"array {index} of the data" if listed else "the data"
        array = import_tensor(item, device, None, what)
        if not isinstance(array, wp.array):
            continue
        require_contiguous(array, what)
        scalar, shape, _ = scalar_layout(array)
        first = first or declared or (scalar, shape[1:])
        if not _ovrtx.same_values(first, (scalar, shape[1:])):
            raise TypeError(
                f"Expected {what} to hold {name_of(first[0])} values of shape {first[1]}, found {name_of(scalar)} "
                f"values of shape {shape[1:]}. Convert it, or bind the attribute with the type that you write."
            )
