"""Cutting a tiled render into one image for each camera."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import warp as wp

from ovrtx_device import _tile_kernels as kernels
from ovrtx_device._arrays import import_tensor, name_of, same_scalar, scalar_layout, size_of
from ovrtx_device._device import state_of
from ovrtx_device._rows import whole_number

_Axes = tuple[int, ...]
_REMEMBERED = 256


class _View(NamedTuple):
    dtype: Any
    shape: _Axes
    strides: _Axes


class _Plan(NamedTuple):
    kernel: Any
    source: _View
    target: _View
    columns: int
    source_reach: tuple[int, int]
    target_reach: tuple[int, int]


def split_tiles(tiled: Any, out: Any, *, columns: int | None = None) -> None:
    """Copy each tile of ``(rows * H, columns * W, C)`` into ``(cameras, H, W, C')``, left to right and top down.

    Runs on the device that both are on, on its current stream, and does not block. Keep both alive until it is done.

    Args:
        tiled: A Warp array or DLPack tensor. Its channels may be a vector dtype, or be left out if there is one.
        out: Likewise, and it may be strided. It gets the first ``C'`` channels. It has the scalars of ``tiled``,
            except that float16 may widen to float32 and an integer may change its sign, keeping its bits.
        columns: Tiles in a row. By default, ``ceil(sqrt(cameras))``.
    """
    source = import_tensor(tiled, None, None, "the tiled image")
    target = import_tensor(out, source.device, None, "out, like the tiled image,")
    if columns is not None:
        columns = whole_number(columns, "columns", least=1)
    if source.device.is_capturing:  # a graph may want to know the arrays, and it is recorded only once
        launch = _record(source, target, columns, owning=True)
    else:
        # Preparing a launch takes the host longer than the GPU takes to split a thousand tiles.
        launches: dict[object, wp.Launch | None] = state_of(source.device, "_tile_launches", dict)
        key = (*((a.ptr, a.shape, a.strides, a.dtype) for a in (source, target)), columns)
        launch = launches.get(key)
        if launch is None:
            if len(launches) >= _REMEMBERED:
                launches.clear()
            launch = launches[key] = _record(source, target, columns, owning=False)
    if launch is not None:
        launch.launch()


def _record(source: wp.array, target: wp.array, columns: int | None, *, owning: bool) -> wp.Launch | None:
    read, written = source.ptr or 0, target.ptr or 0
    plan = _plan(scalar_layout(source), scalar_layout(target), columns, math.gcd(16, read, written))
    if plan is None:
        return None
    (read_from, read_to), (written_from, written_to) = plan.source_reach, plan.target_reach
    if read + read_from < written + written_to and written + written_from < read + read_to:
        raise ValueError("Expected out apart from the tiled image, found that they share memory. Allocate another.")
    views = []
    for array, (dtype, shape, strides) in ((source, plan.source), (target, plan.target)):
        views.append(wp.array(ptr=array.ptr, dtype=dtype, shape=shape, strides=strides, device=array.device))
        views[-1]._ref = array if owning else None  # a remembered launch must not keep a render output mapped
    threads = kernels.threads(plan.target.shape)
    return wp.launch(plan.kernel, threads, [views[0], plan.columns], [views[1]], device=source.device, record_cmd=True)


@functools.lru_cache(128)
def _plan(tiled: tuple[Any, _Axes, _Axes], out: tuple[Any, _Axes, _Axes], columns: int | None, aligned: int) -> Any:
    source = _with_channels(_View(*tiled), 3, "the tiled image to be (height, width, channels)")
    target = _with_channels(_View(*out), 4, "out to be (cameras, height, width, channels)")
    widens = _check_scalars(source.dtype, target.dtype)
    if 0 in target.shape:
        return None
    if any(length > 1 and stride == 0 for length, stride in zip(target.shape, target.strides, strict=True)):
        raise ValueError(
            f"Expected out to have memory for each value, found strides {target.strides}. Do not expand it."
        )
    columns = columns or math.isqrt(target.shape[0] - 1) + 1
    _check_bounds(source.shape, target.shape, columns)
    plan = functools.partial(_Plan, columns=columns, source_reach=_reach(source), target_reach=_reach(target))
    if widens:
        return plan(kernels.widen_channels, source, target)

    size, channels, kept = size_of(source.dtype), source.shape[2], target.shape[3]
    width = target.shape[2]
    if _rows_are_packed(source, size) and _rows_are_packed(target, size):
        word = math.gcd(aligned, source.strides[0], *target.strides[:2], width * kept * size)
        if kept == channels:  # a tile's row is one run of bytes
            words = width * kept * size // word
            return plan(kernels.COPY_ROWS[word], *_in_words(source, target, columns, words, *[kernels.WORDS[word]] * 2))
        if (size, channels, kept) == (1, 4, 3) and word >= 4 and math.gcd(aligned, source.strides[0]) == 16:
            return plan(kernels.drop_alpha, *_in_words(source, target, columns, width // 4, wp.vec4ui, wp.vec3ui))
    bits = kernels.WORDS[size]
    return plan(kernels.COPY_CHANNELS[size], source._replace(dtype=bits), target._replace(dtype=bits))


def _in_words(source: _View, target: _View, columns: int, words: int, read: Any, written: Any) -> tuple[_View, _View]:
    return (
        _View(read, (source.shape[0], columns * words), (source.strides[0], size_of(read))),
        _View(written, (*target.shape[:2], words), (*target.strides[:2], size_of(written))),
    )


def _with_channels(view: _View, axes: int, wanted: str) -> _View:
    if len(view.shape) == axes - 1:
        return _View(view.dtype, (*view.shape, 1), (*view.strides, size_of(view.dtype)))
    if len(view.shape) != axes:
        raise ValueError(f"Expected {wanted}, found shape {view.shape}. Reshape it.")
    return view


def _check_scalars(source: Any, target: Any) -> bool:
    """Whether the copy widens float16 to float32. Any other copy keeps the bits."""
    if (source, target) == (wp.float16, wp.float32):
        return True
    both_integers = wp.types.type_is_int(source) and wp.types.type_is_int(target)
    if same_scalar(source, target) or (both_integers and size_of(source) == size_of(target)):
        return False
    raise TypeError(
        f"Expected out to hold {name_of(source)} like the tiled image, found {name_of(target)}. Only float16 is "
        "converted, to float32. To reinterpret the bits, pass tiled.view(dtype)."
    )


def _check_bounds(tiled: _Axes, out: _Axes, columns: int) -> None:
    cameras, height, width, kept = out
    rows = -(-cameras // columns)
    if tiled[1] != columns * width or tiled[0] < rows * height or tiled[0] % height:
        raise ValueError(
            f"Expected a tiled image {rows * height} high and {columns * width} wide, for {cameras} cameras of "
            f"{height} by {width} in {columns} columns; found {tiled[0]} by {tiled[1]}. Check out's shape and columns=."
        )
    if kept > tiled[2]:
        raise ValueError(f"Expected out to have at most the tiled image's {tiled[2]} channels, found {kept}.")


def _rows_are_packed(view: _View, size: int) -> bool:
    return view.strides[-2] == view.shape[-1] * size and (view.shape[-1] == 1 or view.strides[-1] == size)


def _reach(view: _View) -> tuple[int, int]:
    """The first byte and the end of a view, from its address."""
    steps = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + size_of(view.dtype)
