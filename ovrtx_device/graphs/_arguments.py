"""Reducing a call's arguments to a key that is equal only if the function would record the same graph."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import enum
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.warp_internals import arguments_of, struct_fields
from ovrtx_device.graphs._guards import is_library_code, package_of

MOST_VALUES_IN_AN_OBJECT = 128
_EQUAL_IF_SAME = {type(None), bool, int, str, bytes}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, functools.partial, enum.Enum)
_HANDLES = {"warp", "ovrtx", "ovstage", "ovrtx_device"}  # their objects stand for things that a graph refers to

layout_of: Callable[[wp.array], Hashable] = operator.attrgetter("ptr", "shape", "strides", "dtype")
"""What a graph freezes of an array."""


class _TooLargeError(Exception):
    pass


class Arguments:
    """A snapshot of one call's arguments.

    Attributes:
        key: One item for each argument.
        held: What a graph that was recorded from these arguments must keep alive.
        code: Functions, classes and inexact objects among them, which are left to the guards.
    """

    def __init__(self, values: tuple[Any, ...], inexact: set[type]) -> None:
        """``inexact`` has the classes whose objects can only be compared by identity. Any more are added to it."""
        self._inexact = inexact
        while True:
            self.held: list[object] = []
            self.code: list[object] = []
            self._visited: dict[int, int] = {}
            self._allowance = math.inf
            try:
                self.key = tuple([self._freeze(value) for value in values])
            except _TooLargeError:
                continue  # that class is inexact now, and what was visited inside it has to be forgotten
            return

    def _freeze(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _EQUAL_IF_SAME:
            return kind, value
        if kind is float:
            return kind, value.hex()  # unlike the number, this equals itself for NaN and differs for -0.0
        self.held.append(value)
        if isinstance(value, wp.array):
            return layout_of(value)
        if id(value) in self._visited:  # which may be a cycle
            return self._visited[id(value)]
        self._visited[id(value)] = len(self._visited)
        if kind is tuple or kind is list:
            return kind, self._each(value)
        for freeze in (self._code, self._tensor, self._warp_value):
            if (frozen := freeze(value)) is not None:
                return kind, frozen
        return kind, self._object(value)

    def _each(self, values: Collection[Any]) -> Hashable:
        self._allowance -= len(values)
        if self._allowance < 0:
            raise _TooLargeError
        return tuple([self._freeze(value) for value in values])

    def _code(self, value: Any) -> Hashable:
        if isinstance(value, types.MethodType):  # a new object at each look-up
            self.code.append(value)
            return id(value.__func__), id(value.__self__)
        if isinstance(value, _CODE) or type(value) in self._inexact:
            self.code.append(value)
            return id(value)
        return None

    def _tensor(self, value: Any) -> Hashable:
        """The function may launch on a tensor's address, and in host memory it may also read its values."""
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if isinstance(value, np.ndarray):
            values = self._freeze(value.tolist()) if value.dtype.hasobject else value.tobytes()
            return value.ctypes.data, value.shape, value.strides, value.dtype, values
        if getattr(sys.modules.get("torch"), "Tensor", None) in type(value).__mro__:
            packed = value.contiguous() if value.device.type == "cpu" else None
            values = None if packed is None else ctypes.string_at(packed.data_ptr(), packed.nbytes)
            return value.data_ptr(), value.shape, value.stride(), value.dtype, values
        if hasattr(type(value), "__cuda_array_interface__"):
            interface = value.__cuda_array_interface__
            return interface["data"], interface["shape"], interface.get("strides"), interface["typestr"]
        return None

    def _warp_value(self, value: Any) -> Hashable:
        kind = type(value)
        if isinstance(value, ctypes.Array):  # a vector or a matrix
            return bytes(value)
        if kind is wp.bool or wp.types.type_is_scalar(kind):
            return float(value).hex() if wp.types.type_is_float(kind) else int(value)
        if (fields := struct_fields(value)) is not None:
            return self._each([getattr(value, name) for name in fields])
        if isinstance(value, wp.Launch):
            return id(value), bytes(value.bounds), self._each(arguments_of(value))
        if package_of(value) in _HANDLES:  # such as a wp.Mesh, whose points can be replaced
            return id(value), self._each([item for item in _attributes(value).values() if isinstance(item, wp.array)])
        return None

    def _object(self, value: Any) -> Hashable:
        """Data is compared in full. Any other object may lead to a whole application, so there is a limit."""
        kind = type(value)
        if not is_library_code(value):
            self.code.append(kind)
        if isinstance(value, dict | types.MappingProxyType):
            return self._mapping(value), self._mapping(_attributes(value))
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return self._each(value), self._mapping(_attributes(value))
        if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            return self._mapping(_attributes(value))
        if isinstance(value, int | float | complex | str | bytes | slice):
            return repr(value), self._mapping(_attributes(value))
        if is_library_code(value) and (frozen := self._library_object(value)) is not None:
            return frozen
        is_outermost = self._allowance == math.inf
        self._allowance = min(self._allowance, MOST_VALUES_IN_AN_OBJECT)
        try:
            return id(value), self._mapping(_attributes(value))
        except _TooLargeError:
            if is_outermost:
                self._inexact.add(kind)
            raise
        finally:
            if is_outermost:
                self._allowance = math.inf

    def _library_object(self, value: Any) -> Hashable:
        kind: Any = type(value)
        with contextlib.suppress(TypeError):
            return memoryview(value).tobytes()  # such as a bytearray or a ctypes number
        is_constant = kind is object or kind.__name__ in ("dtype", "ellipsis")  # torch's dtypes define no equality
        if is_constant or (kind.__hash__ is not None and kind.__eq__ is not object.__eq__):
            return (value,)  # such as a range or a path
        if hasattr(value, "__dict__"):
            return None
        self._inexact.add(kind)  # its state is hidden in native code
        return id(value)

    def _mapping(self, mapping: Mapping[Any, Any]) -> Hashable:
        return self._each(mapping.values()), tuple([self._freeze(name) for name in mapping])


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    slots = {name: getattr(value, name, None) for name in _slots_of(kind)}
    return {**getattr(value, "__dict__", {}), **slots}


@functools.lru_cache(256)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
