"""``split_tiles``, which splits a tiled render into one image for each camera."""

from __future__ import annotations

import math
import sys
from typing import Any

import warp as wp
from numpy.typing import ArrayLike

from ovrtx_device._core.arrays import import_tensor, scalar_layout, view_of
from ovrtx_device._core.device import DeviceAdapter, adapt
from ovrtx_device._core.launches import launch_prepared
from ovrtx_device._core.rows import whole_number
from ovrtx_device._core.torch_order import note_write
from ovrtx_device._core.warp_internals import point_launch_at, set_owner
from ovrtx_device._tiles.checks import numbers_in
from ovrtx_device._tiles.plan import Options, Plan, Step, plan_split
from ovrtx_device._tiles.views import View
from ovrtx_device.typing import SupportsDLPack

_OUT = "out (like the tiled image)"


def split_tiles(
    tiled: SupportsDLPack,
    out: SupportsDLPack,
    *,
    columns: int | None = None,
    channels_first: bool = False,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    background: ArrayLike | None = None,
) -> None:
    """Copy each tile of ``(rows * H, columns * W, C)`` into ``(cameras, H, W, C')``, left to right and top down.

    Both arrays must be on one device. The work is queued on its current stream, in program order with torch's, and does
    not block. Keep every array other than a torch tensor alive until the work is done.

    With ``scale``, ``offset`` or ``background``, the same pass computes ``value * scale + offset`` in float32, and
    ``out`` holds float32, float16 or bfloat16. Each of the three is one number, or one for each channel of ``out``.

    Args:
        tiled: A Warp array or DLPack tensor. Its channels may be a vector dtype, or be left out if there is one.
        out: A Warp array or DLPack tensor, with the same options for its channels. It may be strided, such as a slice
            of a frame stack. It gets the first ``C'`` channels. With no arithmetic it has the scalars of ``tiled``, or
            a wider integer type that holds every value, or float32 for 16-bit floats. An integer type may also differ
            only in signedness, in which case the bits are copied.
        columns: Tiles in a row. By default, ``ceil(sqrt(cameras))``.
        channels_first: Whether ``out`` is ``(cameras, C', H, W)``.
        scale: What each value is multiplied by.
        offset: What is then added.
        background: Written, without scale or offset, in place of a result that is infinite or NaN, such as the depth of
            the sky.

    Raises:
        TypeError: ``out`` cannot hold these values, or an argument is of the wrong type.
        ValueError: The shapes do not fit the grid, or ``out`` is read-only or shares memory with ``tiled``.
        DeviceMismatchError: The two are on different devices.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import split_tiles
        >>> tiled = wp.full((16, 16, 4), 64, dtype=wp.uint8, device="cpu")  # four RGBA cameras of 8 by 8
        >>> images = wp.zeros((4, 3, 8, 8), dtype=wp.float32, device="cpu")
        >>> split_tiles(tiled, images, channels_first=True, scale=1 / 256, offset=-0.5)
        >>> images.numpy()[3, :, 0, 0].tolist()
        [-0.25, -0.25, -0.25]
    """
    source = import_tensor(tiled, None, None, "the tiled image")
    adapter = adapt(source.device)
    if (direct := _torch_layout(out, adapter)) is not None:
        target, (written, layout) = None, direct
    else:
        target = import_tensor(out, adapter, None, _OUT, writable=True)
        written, layout = target.ptr or 0, (target.dtype, target.shape, target.strides)
    if channels_first not in (True, False):
        raise TypeError(f"Expected channels_first= to be True or False, found {channels_first!r}.")
    options = (
        None if columns is None else whole_number(columns, "columns", least=1),
        channels_first,
        numbers_in(scale, "scale"),
        numbers_in(offset, "offset"),
        numbers_in(background, "background"),
    )
    read = source.ptr or 0
    alignment = math.gcd(16, read, written)

    def prepare(owns_arrays: bool) -> _RecordedSplit:
        whole = import_tensor(out, adapter, None, _OUT, writable=True) if target is None else target
        plan = plan_split(View(*scalar_layout(source)), View(*scalar_layout(whole)), Options(*options), alignment)
        return _RecordedSplit(plan, source, whole, owns_arrays=owns_arrays)

    key = (source.dtype, source.shape, source.strides, layout, options, alignment)
    launch_prepared(adapter, key, [read, written], prepare)
    note_write(adapter, out)


def _torch_layout(tensor: Any, adapter: DeviceAdapter) -> tuple[int, object] | None:
    """The address and layout of a torch tensor on this device. An export through DLPack would double a split's time."""
    torch: Any = sys.modules.get("torch")
    if type(tensor) is not getattr(torch, "Tensor", None) or tensor.requires_grad:
        return None
    is_here = tensor.is_cuda and tensor.get_device() == adapter.device.ordinal if adapter.is_cuda else tensor.is_cpu
    return (tensor.data_ptr(), (tensor.dtype, tensor.shape, tensor.stride())) if is_here else None


class _RecordedSplit:
    def __init__(self, plan: Plan, source: wp.array, target: wp.array, *, owns_arrays: bool) -> None:
        self._plan = plan
        self._launches = [
            (_record(step, source, target, owns_arrays), step.source.start, step.target.start) for step in plan.steps
        ]

    def launch(self, addresses: list[int]) -> None:
        read, written = addresses
        if written - read in self._plan.overlapping:
            raise ValueError("out and the tiled image share memory. Allocate another array for out.")
        for launch, source_start, target_start in self._launches:
            point_launch_at(launch, 0, read + source_start)
            point_launch_at(launch, 2, written + target_start)
            launch.launch()


def _record(step: Step, source: wp.array, target: wp.array, owns_arrays: bool) -> wp.Launch:
    image, out = view_of(source, *step.source), view_of(target, *step.target)
    if not owns_arrays:
        set_owner(image, None)
        set_owner(out, None)
    arguments = [image, step.columns, out, *step.rest]
    return wp.launch(step.kernel, step.threads, arguments, device=source.device, record_cmd=True)
