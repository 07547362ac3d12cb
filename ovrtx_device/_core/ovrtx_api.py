"""The parts of ovrtx's API that the hand-offs need, without importing ovrtx: enums, settings and binding checks."""

from __future__ import annotations

import enum
import functools
import math
import sys
from typing import Any

import warp as wp

from ovrtx_device._core.arrays import (
    SCALARS,
    are_alike,
    element,
    import_tensor,
    is_read_only,
    name_of,
    require_contiguous,
    scalar_layout,
    view_of,
)
from ovrtx_device._core.device import DeviceAdapter, handle_of

_MATRIX_SEMANTICS = (1, 9)  # XFORM_MAT4x4 and MATRIX


class Device(enum.IntEnum):
    CPU = 1
    CUDA = 2


class DataAccess(enum.IntEnum):
    ASYNC = 0


ECO_MODE = "omni:rtx:rt:ecoMode:enabled"
"""A RenderProduct setting. With it on, ovrtx before 0.7 misses GPU transform changes and freezes after 500 frames."""
GPU_CAMERA_READS = "omni:rtx:scene:hydra:readGPUCameraTransformsFromFabricInRenderDelegate"
"""A setting of the scene's RenderSettings. With it on, ovrtx 0.7 mixes up tiled views and misses camera movement."""


def tile_grid(cameras: int) -> tuple[int, int]:
    """The columns and rows of the grid on which ovrtx lays out this many cameras, which must be at least one."""
    columns = math.isqrt(cameras - 1) + 1
    return columns, -(-cameras // columns)


def memory_kind(cuda: bool) -> Any:
    kinds = getattr(sys.modules.get("ovrtx"), "Device", Device)
    return kinds.CUDA if cuda else kinds.CPU


def write_options(stream: int | None) -> dict[str, Any]:
    """The keywords of a write that makes no copy and is fenced on ``stream``. The CPU takes no stream."""
    access = getattr(sys.modules.get("ovrtx"), "DataAccess", DataAccess).ASYNC
    return {"data_access": access} if stream is None else {"data_access": access, "cuda_stream": stream}


def is_array(binding: object) -> bool | None:
    """Whether the binding is of an array attribute; ``None`` if the binding does not expose that."""
    answer = getattr(binding, "is_array", None)
    return answer if isinstance(answer, bool) else None


def declared_type(binding: object) -> tuple[Any, tuple[int, ...]] | None:
    """The Warp scalar type and the shape of one of the binding's values; ``None`` if it does not expose them."""
    dtype = getattr(binding, "dtype", None)
    lanes = getattr(dtype, "lanes", None)
    if dtype is None or not isinstance(lanes, int):
        return None
    scalar = SCALARS.get((getattr(dtype.code, "value", dtype.code), dtype.bits))
    shape = getattr(binding, "shape", None) or ()
    if not shape and lanes > 1:  # bound by a semantic or a DLDataType
        shape = (math.isqrt(lanes),) * 2 if _is_matrix(binding) else (lanes,)
    return None if scalar is None else (scalar, tuple(shape))


def require_fits(binding: object, dtype: Any) -> None:
    """Check that the binding's values can be viewed as ``dtype``: whole, or as their rows or scalars."""
    _require_fits(declared_type(binding), dtype)


@functools.lru_cache(64)
def _require_fits(declared: tuple[Any, tuple[int, ...]] | None, dtype: Any) -> None:
    scalar, inner = element(dtype)
    if declared is None:
        return
    held, shape = declared
    if held is not scalar or not (
        inner == shape[len(shape) - len(inner) :] or (len(inner) == 2 and shape == (math.prod(inner),))
    ):
        raise TypeError(
            f"Expected a dtype for the binding's {name_of(held)} values of shape {shape}, found {name_of(dtype)}. "
            "Change the dtype, or bind the attribute with the type that you write."
        )


def require_writable_from_warp(binding: object) -> None:
    """Raise ``TypeError`` for a vector binding to which ovrtx would refuse to write a Warp array.

    Unless the binding has a shape, ovrtx requires the same number of DLPack lanes, and Warp always exports one lane.
    """
    lanes = getattr(getattr(binding, "dtype", None), "lanes", None)
    if isinstance(lanes, int) and lanes > 1 and getattr(binding, "shape", ()) is None and not _is_matrix(binding):
        raise TypeError(
            f"This binding was made from a DLDataType of {lanes} lanes, so ovrtx refuses to write a Warp array or a "
            f"torch tensor to it. Bind the attribute with a scalar dtype= and shape=({lanes},) instead."
        )


def checked_for_write(binding: object, data: Any, adapter: DeviceAdapter) -> tuple[Any, list[wp.array] | None]:
    """Validate a caller's data, since ovrtx does not.

    Returns the data in the form for a raw binding's ``write``, and also as Warp arrays unless any of it is a mock.
    """
    listed = isinstance(data, list | tuple)
    if is_array(binding) is (not listed):
        wanted, found = ("one array", "a list") if listed else ("a list with one array for each prim", "one array")
        raise TypeError(f"Expected {wanted} for this binding, found {found}.")
    items = list(data) if listed else [data]
    if not items:
        raise ValueError("Expected one array for each prim, found an empty list. With no prims, skip the write.")

    expected, arrays, has_mock = declared_type(binding), items.copy(), False
    for index, item in enumerate(items):
        what = f"array {index} of the data" if listed else "the data"
        arrays[index] = array = import_tensor(item, adapter, None, what, may_be_mock=True)
        if not issubclass(type(array), wp.array):
            has_mock = True
            continue
        require_contiguous(array, what)
        scalar, (length, *shape), _ = scalar_layout(array)
        expected = expected or (scalar, tuple(shape))
        if scalar is not expected[0] or math.prod(shape) != math.prod(expected[1]):
            raise TypeError(
                f"Expected {what} to hold {name_of(expected[0])} values of shape {expected[1]}, found "
                f"{name_of(array.dtype)} in shape {array.shape}. Convert it, or bind the attribute with the type "
                "that you write."
            )
        if array is item:
            require_writable_from_warp(binding)
        # For other types, ovrtx checks only the component count.
        if _is_matrix(binding) and tuple(shape) != expected[1]:
            items[index] = view_of(array, scalar, (length, *expected[1]))
        elif is_read_only(item):  # NumPy would refuse to export it to ovrtx
            items[index] = array
        elif index == 0 and are_alike(items):
            break
    return (items if listed else items[0]), (None if has_mock else arrays)


def unmap(mapping: Any, adapter: DeviceAdapter) -> wp.Stream | None:
    """Unmap after the work queued on the current stream, and return that stream."""
    stream = adapter.current_stream()
    if stream is None:
        mapping.unmap()
    else:
        with adapter.scope_for(stream):
            mapping.unmap(stream=handle_of(stream))
    return stream


def _is_matrix(binding: object) -> bool:
    return getattr(binding, "semantic", 0) in _MATRIX_SEMANTICS
