"""Reducing a value to a key, so that a new list or dataclass with the same contents finds the same graph."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import operator
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.torch_order import is_tensor
from ovrtx_device._core.warp_internals import struct_fields
from ovrtx_device.graphs._libraries import is_constant

_MOST_VALUES = 128
_EQUAL_IF_SAME = {type(None), bool, int, str, bytes}
_SEQUENCES = {tuple, list, set, frozenset, collections.deque}

layout_of: Callable[[wp.array], Hashable] = operator.attrgetter("ptr", "shape", "strides", "dtype")
"""The properties of an array that a captured graph depends on."""


class _TooLargeError(Exception):
    pass


def key_of(value: Any) -> Hashable:
    """Return a key that is equal for equal data, or for the same object, whose contents the guards then check.

    A key may contain an ``id()``, so keep ``value`` alive for as long as its key.
    """
    try:
        return _Key().of(value)
    except _TooLargeError:  # a cyclic value also ends here
        return id(value)


def tensor_state(tensor: Any) -> Hashable:
    """A NumPy array's or torch tensor's layout, and in host memory its values, which the function may have read."""
    if isinstance(tensor, np.ndarray):
        return tensor.__array_interface__["data"], tensor.shape, tensor.strides, tensor.dtype, tensor.tobytes()
    packed = tensor.contiguous() if tensor.is_cpu else None
    values = None if packed is None else ctypes.string_at(packed.data_ptr(), packed.nbytes)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, values


def has_interface(value: Any) -> bool:
    """Whether this is another library's array on a GPU, such as CuPy's."""
    name = "__cuda_array_interface__"
    return hasattr(type(value), name) and not isinstance(value, wp.array) and hasattr(value, name)


def interface_state(tensor: Any) -> Hashable:
    interface = tensor.__cuda_array_interface__
    return interface["data"], interface["shape"], interface.get("strides"), interface["typestr"]


class _Key:
    def __init__(self) -> None:
        self._allowance = _MOST_VALUES

    def of(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _EQUAL_IF_SAME:
            return kind, value
        if kind is float:
            return kind, value.hex()  # unlike a float, its hex text equals itself for NaN, and tells -0.0 from 0.0
        if kind is wp.array:
            return layout_of(value)
        return kind, self._contents(kind, value)

    def _contents(self, kind: Any, value: Any) -> Hashable:
        if kind in _SEQUENCES or (issubclass(kind, tuple) and not hasattr(value, "__dict__")):
            return self._each(value)
        if kind in (dict, collections.OrderedDict):
            return self._each(value), self._each(value.values())
        if kind is types.MethodType:  # each look-up creates a new bound method
            return id(value.__func__), id(value.__self__)
        if kind is np.ndarray or is_tensor(value):
            self._spend(value.nbytes // 64 if kind is np.ndarray or value.is_cpu else 0)
            return tensor_state(value)
        if issubclass(kind, np.generic):
            return value.dtype, value.tobytes()
        if issubclass(kind, ctypes.Array):  # a Warp vector or matrix
            return bytes(value)
        if kind is wp.bool or wp.types.type_is_scalar(kind):
            return float(value).hex() if wp.types.type_is_float(kind) else int(value)
        if kind in (complex, slice):
            return repr(value)
        if is_constant(value):
            return (value,)
        if has_interface(value):
            return interface_state(value)
        if (fields := struct_fields(value)) is not None:
            return self._each([getattr(value, name) for name in fields])
        if kind is types.SimpleNamespace or (kind.__bases__ == (object,) and dataclasses.is_dataclass(kind)):
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            return self.of({**getattr(value, "__dict__", {}), **slots})
        return id(value)

    def _each(self, values: Collection[Any]) -> Hashable:
        self._spend(len(values))
        return tuple([self.of(value) for value in values])

    def _spend(self, count: int) -> None:
        self._allowance -= count
        if self._allowance < 0:
            raise _TooLargeError
