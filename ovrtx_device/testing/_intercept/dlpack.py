"""Defines DLPack's C structures, and finds the memory that a ``DLTensor`` describes."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Iterable
from typing import Any

from ovrtx_device.testing._ordering.accesses import View
from ovrtx_device.testing._ordering.hand_offs import GpuMemory

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLDeviceType(enum.IntEnum):
    kDLCPU = 1
    kDLCUDA = 2
    kDLCUDAHost = 3
    kDLCUDAManaged = 13


GPU_DEVICE_TYPES = (DLDeviceType.kDLCUDA, DLDeviceType.kDLCUDAManaged)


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


def fields_of(tensor: Any) -> DLTensor:
    """View another library's ``DLTensor`` as this module's, whose fields are plain numbers. Nothing is copied."""
    return DLTensor.from_buffer(tensor)


def gpu_of(tensor: DLTensor) -> int | None:
    device = tensor.device
    return device.device_id if device.device_type in GPU_DEVICE_TYPES else None


def is_compact(tensor: DLTensor) -> bool:
    if not tensor.strides:
        return True
    shape = tensor.shape_tuple
    return all(length == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape))


def view_of(tensor: DLTensor) -> View:
    """The memory that ``tensor`` describes now. Its owner may update the descriptor in place afterwards."""
    dtype, address = tensor.dtype, (tensor.data or 0) + tensor.byte_offset
    item_size = dtype.bits * dtype.lanes // 8
    if is_compact(tensor):
        return View.of_bytes(address, math.prod(tensor.shape[: tensor.ndim]) * item_size)
    strides = tuple(stride * item_size for stride in tensor.strides[: tensor.ndim])
    return View(address, tensor.shape_tuple, strides, item_size)


def gpu_memory(tensors: Iterable[Any]) -> list[GpuMemory]:
    """The memory of those ``DLTensor``s that are on a GPU and not empty."""
    found = [GpuMemory(gpu, view_of(t)) for t in map(fields_of, tensors) if (gpu := gpu_of(t)) is not None]
    return [memory for memory in found if not memory.view.is_empty]


def tensor_in(capsule: object) -> DLTensor:
    """The tensor in what ``__dlpack__()`` returned. It is valid for as long as the capsule lives."""
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
