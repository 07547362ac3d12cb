"""Validates the arguments of ``split_tiles``."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.arrays import name_of, same_scalar, size_of
from ovrtx_device._tiles.views import View

_LARGEST = {wp.float32: (2 - 2**-23) * 2.0**127, wp.float16: 65504.0, wp.bfloat16: (2 - 2**-7) * 2.0**127}
_SIGNED = (wp.int8, wp.int16, wp.int32, wp.int64)


def numbers_in(value: Any, name: str) -> bytes | None:
    """One number or several as float64 bytes, which compare exactly even if they are NaN or -0.0."""
    if value is None:
        return None
    if type(value) is float:
        return struct.pack("d", value)
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # a ragged list, or a tensor on a GPU
        raise TypeError(_not_numbers(value, name)) from error
    if numbers.dtype.kind not in "fiu":
        raise TypeError(_not_numbers(value, name))
    return numbers.astype(np.float64, copy=False).tobytes()


def _not_numbers(value: object, name: str) -> str:
    return f"Expected {name}= as a number, or one for each channel in host memory; found {value!r}."


def for_each_channel(numbers: bytes, name: str, target: View) -> list[float]:
    """The result of ``numbers_in`` as one number for each channel of ``target``."""
    values, channels, is_background = np.frombuffer(numbers), target.shape[3], name == "background"
    if len(values) not in (1, channels):
        raise ValueError(
            f"Expected {name}= as one number, or one for each of {channels} channels; found {len(values)}."
        )
    scalar = target.dtype if is_background else wp.float32
    for value in values:
        if not (abs(value) <= _LARGEST[scalar] or (is_background and not np.isfinite(value))):
            raise ValueError(f"Expected {name}= to fit a finite {name_of(scalar)}, found {value}.")
    return [float(value) for value in np.broadcast_to(values, channels)]


def with_channels_last(view: View, axes: int, wanted: str, channels_first: bool = False) -> View:
    if len(view.shape) == axes - 1:
        return View(view.dtype, (*view.shape, 1), (*view.strides, size_of(view.dtype)))
    if len(view.shape) != axes:
        raise ValueError(f"Expected {wanted}, found shape {view.shape}. Reshape it.")
    if channels_first:
        return View(view.dtype, *((each[0], *each[2:], each[1]) for each in (view.shape, view.strides)))  # type: ignore[arg-type]
    return view


def converts(source: Any, target: Any, has_arithmetic: bool) -> bool:
    """Whether going from scalar type ``source`` to ``target`` is a conversion, rather than a copy of the bits."""
    if has_arithmetic:
        if target not in _LARGEST:
            raise TypeError(
                "Expected out to hold float32, float16 or bfloat16 for scale=, offset= or background=, "
                f"found {name_of(target)}."
            )
        return True
    if source in (wp.float16, wp.bfloat16) and target is wp.float32:
        return True
    is_integer = wp.types.type_is_int(source) or source is wp.bool
    both_integers = is_integer and wp.types.type_is_int(target)
    if same_scalar(source, target) or (both_integers and size_of(source) == size_of(target)):
        return False
    if both_integers and size_of(source) < size_of(target) and (target in _SIGNED or source not in _SIGNED):
        return True
    if is_integer and (size_of(source) > 2 or target not in _LARGEST):
        fix = (
            "Ids stay exact only in an integer type that holds every value, such as int64. For other values, pass "
            "scale= and an out of floats, which rounds large integers."
        )
    else:
        fix = "To convert the values to float32, float16 or bfloat16, pass scale=, such as 1 or 1 / 255."
    raise TypeError(
        f"Expected out to hold {name_of(source)} like the tiled image, found {name_of(target)}. {fix} "
        "To reinterpret the bits, pass tiled.view(dtype)."
    )


def require_distinct_elements(target: View) -> None:
    if any(length > 1 and stride == 0 for length, stride in zip(target.shape, target.strides, strict=True)):
        raise ValueError(
            f"Expected out to have memory for each value, found strides {target.strides}. Do not expand it."
        )


def require_grid(source: View, target: View, columns: int) -> None:
    cameras, height, width, kept = target.shape
    (found_height, found_width, channels), rows = source.shape, -(-cameras // columns)
    if found_width != columns * width or found_height < rows * height or found_height % height:
        raise ValueError(
            f"Expected a tiled image {rows * height} high and {columns * width} wide, for {cameras} cameras of "
            f"{height} by {width} in {columns} columns; found {found_height} by {found_width}. "
            "Check out's shape, channels_first= and columns=."
        )
    if kept > channels:
        raise ValueError(f"Expected out to have at most the tiled image's {channels} channels, found {kept}.")


def require_all_rows_read(source: View, target: View, columns: int) -> None:
    """Raise if a row of tiles would go unread. A renderer makes no unused row, so ``out`` is probably misshapen."""
    cameras, height, width, _ = target.shape
    read, rows = -(-cameras // columns), source.shape[0] // height
    if read != rows:
        raise ValueError(
            f"split_tiles would read only {read} of {rows} rows of tiles: {cameras} cameras of {height} by {width} do "
            f"not fill a tiled image of {source.shape[0]} by {source.shape[1]}. "
            f"Check out's shape. If this is intended, pass columns={columns}."
        )
