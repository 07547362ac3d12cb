"""DLPack's C structures, as ovstage exposes them, and ``make_dltensor``."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}


class DLDeviceType(enum.IntEnum):
    kDLCPU = 1
    kDLCUDA = 2


class DLDataTypeCode(enum.IntEnum):
    kDLInt = 0
    kDLUInt = 1
    kDLFloat = 2
    kDLBool = 6


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLDevice(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", DLDevice),
        ("ndim", ctypes.c_int32),
        ("dtype", DLDataType),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def shape_tuple(self) -> tuple[int, ...]:
        return tuple(self.shape[: self.ndim])


def numpy_to_dldatatype(dtype: Any, lanes: int = 1) -> DLDataType:
    scalar = np.dtype(dtype)
    return DLDataType({kind: code for code, kind in _KINDS.items()}[scalar.kind], scalar.itemsize * 8, lanes)


def scalar_of(dtype: DLDataType) -> np.dtype[Any]:
    return np.dtype(f"{_KINDS[dtype.code]}{dtype.bits // 8}")


def make_dltensor(
    array: Any, *, dtype: DLDataType | None = None, shape: Sequence[int] | None = None, ndim: int | None = None
) -> DLTensor:
    """Describe ``array`` without copying it. A ``dtype`` with lanes folds the trailing axes into each element."""
    wp.init()
    is_shared = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
    source = wp.from_dlpack((array if is_shared else np.require(array, requirements=("C", "W"))).__dlpack__())
    own = numpy_to_dldatatype(wp.dtype_to_numpy(source.dtype))
    dtype = dtype or own
    if shape is None:
        lengths, folded = list(source.shape), 1
        while lengths and folded < dtype.lanes:
            folded *= lengths.pop()
        shape = lengths
    shape = shape[:ndim]
    if (dtype.code, dtype.bits) != (own.code, own.bits) or math.prod(shape) * dtype.lanes != source.size:
        raise ValueError(
            f"Expected a dtype and shape that describe {source.shape} {scalar_of(own)} values, "
            f"found {tuple(shape)} elements of {dtype.lanes} {scalar_of(dtype)}."
        )
    device = DLDevice(2, source.device.ordinal) if source.device.is_cuda else DLDevice(1, 0)
    tensor = DLTensor(source.ptr, device, len(shape), dtype, (ctypes.c_int64 * len(shape))(*shape))
    if not source.is_contiguous:
        steps = [stride * 8 // own.bits for stride in source.strides]
        tensor.strides = (ctypes.c_int64 * len(steps))(*steps)
    tensor.source = source
    return tensor


def is_compact(tensor: DLTensor) -> bool:
    shape = tensor.shape_tuple
    return not tensor.strides or all(
        length == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape)
    )


def bytes_of(tensor: DLTensor) -> wp.array:
    """A compact tensor's memory. Like the native library's pointer, it keeps nothing alive."""
    kind = getattr(tensor.device.device_type, "value", tensor.device.device_type)
    device = wp.get_cuda_device(tensor.device.device_id) if kind == DLDeviceType.kDLCUDA else "cpu"
    size = math.prod(tensor.shape_tuple) * tensor.dtype.lanes * tensor.dtype.bits // 8
    return wp.array(ptr=(tensor.data or 0) + tensor.byte_offset, shape=size, dtype=wp.uint8, device=device)
