"""What the hand-offs know of ovrtx without importing it: two enums, and how a binding states its type."""

from __future__ import annotations

import enum
import functools
import math
import sys
from typing import Any

from ovrtx_device._arrays import SCALARS, element, name_of

_MATRIX_SEMANTICS = (1, 9)  # XFORM_MAT4x4 and MATRIX


class Device(enum.IntEnum):
    CPU = 1
    CUDA = 2


class DataAccess(enum.IntEnum):
    ASYNC = 0


def memory_kind(cuda: bool) -> Any:
    kinds = getattr(sys.modules.get("ovrtx"), "Device", Device)
    return kinds.CUDA if cuda else kinds.CPU


def write_options(stream: int | None) -> dict[str, Any]:
    """The keywords of a write that makes no copy and is fenced on ``stream``. The CPU takes no stream."""
    access = getattr(sys.modules.get("ovrtx"), "DataAccess", DataAccess).ASYNC
    return {"data_access": access} if stream is None else {"data_access": access, "cuda_stream": stream}


def is_array(binding: object) -> bool | None:
    """Whether the binding is of an array attribute; ``None`` if it does not say."""
    answer = getattr(binding, "is_array", None)
    return answer if isinstance(answer, bool) else None


def declared_type(binding: object) -> tuple[Any, tuple[int, ...]] | None:
    """The Warp scalar type and the shape of one of the binding's values; ``None`` if it does not say."""
    dtype = getattr(binding, "dtype", None)
    lanes = getattr(dtype, "lanes", None)
    if dtype is None or not isinstance(lanes, int):
        return None
    scalar = SCALARS.get((getattr(dtype.code, "value", dtype.code), dtype.bits))
    shape = getattr(binding, "shape", None) or ()
    if not shape and lanes > 1:  # bound by a semantic or a DLDataType
        shape = (math.isqrt(lanes),) * 2 if getattr(binding, "semantic", 0) in _MATRIX_SEMANTICS else (lanes,)
    return None if scalar is None else (scalar, tuple(shape))


def require_fits(binding: object, dtype: Any) -> None:
    """Check that the binding's values can be seen as ``dtype``: whole, or as their rows or scalars."""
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


def same_values(one: tuple[Any, tuple[int, ...]], other: tuple[Any, tuple[int, ...]]) -> bool:
    """Whether two (scalar type, shape) pairs describe the same bytes. ovrtx counts components, not axes."""
    return one[0] is other[0] and math.prod(one[1]) == math.prod(other[1])
