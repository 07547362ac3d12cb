"""``make_dltensor`` and its kin."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovrtx_device._core.dlpack_types import code_and_bits, scalar_of
from ovrtx_device.testing._layer.dlpack import DLDataType, DLTensor, is_compact, tensor_in


class DLDataTypeCode(enum.IntEnum):
    kDLInt = 0
    kDLUInt = 1
    kDLFloat = 2
    kDLBool = 6


def numpy_to_dldatatype(dtype: Any, lanes: int = 1) -> DLDataType:
    return DLDataType(*code_and_bits(np.dtype(dtype)), lanes)


def make_dltensor(
    array: Any, *, dtype: DLDataType | None = None, shape: Sequence[int] | None = None, ndim: int | None = None
) -> DLTensor:
    """Describe ``array`` without copying it. A ``dtype`` with lanes folds the trailing axes into each element."""
    is_shared = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
    capsule = (array if is_shared else np.require(array, requirements=("C", "W"))).__dlpack__()
    source = tensor_in(capsule)
    own, dtype = source.dtype, dtype or source.dtype
    if shape is None:
        lengths, folded = list(source.shape_tuple), 1
        while lengths and folded < dtype.lanes:
            folded *= lengths.pop()
        shape = lengths or [1]
    shape = shape[:ndim]
    size = math.prod(source.shape_tuple)
    if (dtype.code, dtype.bits) != (own.code, own.bits) or math.prod(shape) * dtype.lanes != size:
        raise ValueError(
            f"Expected a dtype and shape that describe {source.shape_tuple} {scalar_of(own)} values, "
            f"found {tuple(shape)} elements of {dtype.lanes} {scalar_of(dtype)}."
        )
    lengths_in_c = (ctypes.c_int64 * len(shape))(*shape)
    tensor = DLTensor(source.data, source.device, len(shape), dtype, lengths_in_c, None, source.byte_offset)
    if size and not is_compact(source):
        if tuple(shape) != source.shape_tuple:
            raise ValueError("Only a contiguous tensor can be given another dtype or shape.")
        tensor.strides = source.strides
    tensor.kept_alive = capsule
    return tensor


def lane_shape(lanes: int) -> tuple[int, ...]:
    return {1: (), 16: (4, 4)}.get(lanes, (lanes,))


def value_shape(tensor: DLTensor) -> tuple[int, ...]:
    """The shape of each value along the tensor's first axis."""
    return (*tensor.shape_tuple[1:], *lane_shape(tensor.dtype.lanes))
