"""Finding everything that a function can reach, and putting a guard on it.

The walk starts at the function and its arguments. It follows closures, globals, containers, and the attributes whose
names appear in any code that it has visited. If that code can compute a name, the walk follows all attributes.
"""

from __future__ import annotations

import array
import builtins
import collections
import ctypes
import importlib.util
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.torch_order import is_tensor
from ovrtx_device._core.warp_internals import arguments_of, packed_arguments_of
from ovrtx_device.graphs import _libraries as libraries
from ovrtx_device.graphs._arguments import has_interface, interface_state, layout_of, tensor_state
from ovrtx_device.graphs._code import ENTERING, FORMATTING, MAKING, mentions_of
from ovrtx_device.graphs._guards import Guards

_MOST_MICROSECONDS = 2500
_MISSING = object()
_PLAIN = {int, float, complex, bool, str, bytes, type(None)}
_ONLY_IF_MENTIONED = {*MAKING, *ENTERING, *FORMATTING, "__del__", "__init_subclass__"}
_ANY_ATTRIBUTE = {"__dict__", "__getattribute__", "__getstate__"}
_ARRAY_LAYOUT = {"ptr", "shape", "strides", "dtype", "size", "ndim", "device"}
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()))
_BUFFERS = (bytearray, array.array, memoryview, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_TRANSPARENT_PACKAGES = {"builtins", "abc", "typing", "enum", "types", "ovrtx_device"}
"""Packages whose classes, as bases, use only the attributes that the subclass's own code mentions."""


class CannotReplay(BaseException):
    """Raised with the reason why a replay could not be trusted.

    It also aborts a capture from inside the user's function. It is a ``BaseException`` so that the function does not
    catch it by accident.
    """


class Reach:
    """Everything that is reachable from ``roots`` now, with a guard on each part.

    Raises:
        CannotReplay: Some of it cannot be watched.
    """

    def __init__(self, roots: list[tuple[Any, str]], arrays: list[tuple[wp.array, str]]) -> None:
        """Each root and array is paired with its name. The caller compares the layouts of ``arrays`` itself."""
        self._names: set[str] = set()
        known = -1
        # Repeat, since a method found late may name attributes of an object visited earlier.
        while known != len(self._names):
            known = len(self._names)
            self.guards = Guards()
            self.arrays = list(arrays)
            self.host_data: list[tuple[Any, str]] = []
            """The NumPy arrays and torch tensors whose values are watched."""
            self.tensors: list[Any] = []
            """The torch tensors on a GPU."""
            self.largest, most = "", 0.0
            """The name of what takes longest to compare."""
            self._seen: dict[object, object] = {}
            self._pending = list(roots)
            for each, _ in arrays:
                self._visit_added_attributes(each)
            for thing, name in self._pending:  # visits append to this list
                if type(thing) not in _PLAIN and id(thing) not in self._seen:
                    self._seen[id(thing)], before = thing, self.guards.microseconds
                    try:
                        self._visit(thing, name)
                    # Inspecting an arbitrary object can fail, and a direct call is always correct.
                    except Exception as error:
                        raise CannotReplay(f"{name} cannot be inspected: {error!r}") from error
                    most, self.largest = max((most, self.largest), (self.guards.microseconds - before, name))

    def _visit(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if any(thing is function or kind is function for function in libraries.REFLECTION):
            self._names.add("__dict__")
        elif issubclass(kind, pathlib.Path) and self._names & libraries.FILE_METHODS:
            raise CannotReplay(f"it may read the file at {name}")
        elif issubclass(kind, types.ModuleType):
            self._visit_module(thing)
        elif issubclass(kind, type):
            self._visit_class(thing)
        elif kind is types.FunctionType:
            self._visit_function(thing)
        elif kind is types.BuiltinFunctionType:
            if thing.__module__ is None and not isinstance(thing.__self__, types.ModuleType):  # a bound method
                self._pending.append((thing.__self__, name))
            else:
                _require_computes_only(thing)
        elif not (libraries.is_constant(thing) or libraries.has_no_state(thing) or self._visit_array(thing, name)):
            self._visit_object(thing, name)
        self._spend(0, name)

    def _visit_module(self, module: types.ModuleType) -> None:
        members = vars(module)
        if not libraries.is_library(module):
            self._visit_attributes(members, self._wanted(members))
            return
        _require_computes_only(module)
        package = libraries.package_of(module)
        for name in self._names & libraries.OUTSIDE_NAMES.get(package, set()):
            raise CannotReplay(f"it uses {package}.{name}, whose effects cannot be watched")
        for name in self._names & members.keys():
            if not (callable(member := members[name]) or isinstance(member, types.ModuleType)):  # such as an option
                self._watch(partial(members.get, name, _MISSING), name)
            elif any(member is function for function in libraries.REFLECTION) or (
                isinstance(member, types.ModuleType) and member.__name__.startswith(f"{package}.")
            ):
                self._pending.append((member, name))

    def _visit_class(self, kind: type) -> None:
        if libraries.is_library(kind) or libraries.is_native(kind):
            if not issubclass(kind, BaseException):
                _require_computes_only(kind)
            return
        self._visit_members(kind, MAKING)
        self._pending += [(base, base.__name__) for base in (*kind.__bases__, type(kind))]

    def _visit_function(self, function: types.FunctionType) -> None:
        code, is_library = function.__code__, libraries.is_library(function)
        if is_library:
            _require_computes_only(function)
            if libraries.package_of(function) in ("warp", "numpy", "ovrtx_device"):
                return
        # Also for a library's function, which may be a decorator's wrapper.
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
            if name != "__class__":  # super() leads to the same members as self
                self._watch(partial(_or_missing, cell.__getattribute__, "cell_contents"), name)
        if is_library:
            return
        mentions, variables = mentions_of(code), function.__globals__
        self._names |= mentions.attributes
        self.guards.watch_object(partial(getattr, function, "__code__"), function.__name__)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._watch(partial(getattr, function, defaults), f"a default of {function.__name__}")
        if self._names & vars(function).keys() - {"__wrapped__"}:
            self._visit_attributes(vars(function), self._names & vars(function).keys())
        for name in mentions.globals:
            if name in variables or not hasattr(builtins, name):
                self._watch(partial(variables.get, name, _MISSING), name)
            elif name in libraries.OUTSIDE_NAMES["builtins"]:
                raise CannotReplay(f"it calls {name}(), which depends on more than its arguments")
            else:
                self._pending.append((getattr(builtins, name), name))
        for name in mentions.imports:
            whole = importlib.util.resolve_name(name, variables.get("__package__"))
            for each in {whole, whole.partition(".")[0]}:
                self._watch(partial(sys.modules.get, each), each)

    def _visit_array(self, thing: Any, name: str) -> bool:
        """Watch ``thing`` if it is an array of some kind, or a launch, and say whether it is."""
        kind, watch = type(thing), self.guards.watch_value
        if issubclass(kind, wp.array):
            self.arrays.append((thing, name))
            watch(partial(layout_of, thing), name)
        elif issubclass(kind, np.ndarray) or is_tensor(thing):
            is_numpy = issubclass(kind, np.ndarray)
            if not is_numpy and str(thing.layout) != "torch.strided":
                raise CannotReplay(f"{name} is a sparse tensor, whose memory cannot be watched")
            byte_count = thing.nbytes if is_numpy or thing.is_cpu else 0
            self._spend(byte_count / 5000, name)
            watch(partial(tensor_state, thing), name, 5000 + byte_count)
            if byte_count:
                self.host_data.append((thing, name))
            elif not is_numpy:
                self.tensors.append(thing)
            if is_numpy and thing.dtype.hasobject:
                self._pending += [(item, name) for item in thing.ravel().tolist()]
        elif issubclass(kind, _BUFFERS) and not issubclass(kind, ctypes.c_void_p | ctypes.c_char_p | ctypes.py_object):
            watch(partial(bytes, thing), name, memoryview(thing).nbytes)
        elif issubclass(kind, wp.Launch):
            watch(partial(packed_arguments_of, thing), name, 1000 * len(arguments_of(thing)))
            self._pending += [(argument, name) for argument in arguments_of(thing)]
        elif issubclass(kind, wp.Stream | wp.Event | wp.Tape):
            raise CannotReplay(f"it uses {name}, a {kind.__name__} that is not part of the capture")
        elif has_interface(thing) and not self._names & set(dir(kind)) - _ARRAY_LAYOUT:  # the code uses only its layout
            watch(partial(interface_state, thing), name, 20_000)
            return True
        else:
            return False
        self._visit_added_attributes(thing)
        return True

    def _visit_added_attributes(self, thing: Any) -> None:
        """Watch what a program has stored on an array or has defined in a subclass, and the array's gradient."""
        stored = getattr(thing, "__dict__", {})
        self._visit_attributes(stored, self._names & stored.keys() - _ARRAY_LAYOUT)
        self._visit_members(type(thing))
        if "grad" in self._names and (isinstance(thing, wp.array) or (is_tensor(thing) and thing.is_leaf)):
            self._watch(partial(getattr, thing, "grad"), "grad")

    def _visit_object(self, thing: Any, name: str) -> None:
        kind = type(thing)
        native = next(base for base in kind.__mro__ if libraries.is_native(base) and base.__name__ != "Generic")
        self._visit_contents(thing, native, name)
        bases = [base for base in kind.__mro__ if libraries.is_library(base) and not libraries.is_native(base)]
        opaque = [base for base in bases if libraries.package_of(base) not in _TRANSPARENT_PACKAGES]
        for base in opaque:
            _require_computes_only(base)
        # A library's methods use attributes by names that the walk does not see.
        is_open = bool(opaque) or (native is types.SimpleNamespace and bool(self._names & {"__eq__", "__repr__"}))
        if isinstance(stored := getattr(thing, "__dict__", None), dict):
            shadowing = {each for each in self._names if hasattr(kind, each) and not each.startswith("__")}
            self.guards.watch_value(partial(len, stored), f"the attributes of {name}")
            self._visit_attributes(stored, self._wanted(stored, is_open) | shadowing)
        for base in kind.__mro__:
            for each in self._wanted(vars(base), is_open) if "__slots__" in vars(base) else ():
                if type(slot := vars(base)[each]) is types.MemberDescriptorType:
                    self._watch(partial(_or_missing, slot.__get__, thing), each)
        self._visit_members(kind, is_open=is_open)

    def _visit_contents(self, thing: Any, native: type, name: str) -> None:
        """Watch the part of an object that is not in its attributes. ``native`` is the class in C that holds it."""
        if native in _PARTS:
            self._pending += [(getattr(thing, part), name) for part in _PARTS[native]]
        elif issubclass(native, dict | types.MappingProxyType):
            self._spend(0.06 * len(thing), name)
            self._add_items(self.guards.watch_items(native.keys(thing), name), name)
            self._add_items(self.guards.watch_items(native.values(thing), name), name)
            self._pending.append((getattr(thing, "default_factory", None) if native is not dict else None, name))
        elif issubclass(native, (list, set, collections.deque, *_VIEWS)):
            self._spend(0.004 * len(thing), name)
            self._add_items(self.guards.watch_items(thing, name), name)
        elif issubclass(native, tuple | frozenset):
            self._add_items(thing, name)
        elif native is weakref.ref:
            self._watch(thing, name)
        elif native not in (object, types.SimpleNamespace, *_PLAIN):
            raise CannotReplay(f"{name} is a {type(thing).__name__}, whose state is hidden in native code")

    def _visit_members(self, kind: type, also: Iterable[str] = (), *, is_open: bool = False) -> None:
        """Watch the methods and the class attributes that may be used."""
        for base in kind.__mro__:
            members = vars(base)
            if libraries.is_library(base):
                continue
            special = {name for name, member in members.items() if _may_be_called_unmentioned(name, member)}
            for name in self._wanted(members, is_open) | special | (members.keys() & also):
                is_bookkeeping = name.startswith(("__", "_abc_")) and not hasattr(members[name], "__get__")
                if not is_bookkeeping and (id(base), name) not in self._seen:
                    self._seen[id(base), name] = base
                    self._watch(partial(members.get, name, _MISSING), name)
                    if type(members[name]) is classmethod:
                        self._pending.append((kind, kind.__name__))

    def _wanted(self, members: Any, is_open: bool = False) -> set[str]:
        if is_open or self._names & _ANY_ATTRIBUTE:
            return {name for name in members if not name.startswith("__") or name in self._names}
        return self._names & members.keys()  # type: ignore[no-any-return]

    def _visit_attributes(self, stored: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._watch(partial(stored.get, name, _MISSING), name)

    def _watch(self, look: Callable[[], Any], name: str) -> None:
        self._pending.append((self.guards.watch_object(look, repr(name)), repr(name)))

    def _add_items(self, items: Iterable[Any], name: str) -> None:
        self._pending += [(item, name) for item in items if type(item) not in _PLAIN]

    def _spend(self, microseconds: float, name: str) -> None:
        if self.guards.microseconds + microseconds > _MOST_MICROSECONDS:
            raise CannotReplay(f"it reaches too many values to compare at each call, such as those in {name}")


def _require_computes_only(thing: Any) -> None:
    if not libraries.only_computes(thing):
        module = libraries.module_name_of(thing)
        name = module if isinstance(thing, types.ModuleType) else f"{module}.{thing.__name__}"
        raise CannotReplay(f"it uses {name}, which may depend on more than its arguments")


def _may_be_called_unmentioned(name: str, member: Any) -> bool:
    """Whether this is a special method that code can call without naming it.

    A dataclass's generated ``__eq__`` mentions every field, so it is followed only if the code makes a comparison.
    """
    is_generated = name == "__eq__" and getattr(getattr(member, "__code__", None), "co_filename", "") == "<string>"
    return name.startswith("__") and name.endswith("__") and name not in _ONLY_IF_MENTIONED and not is_generated


def _or_missing(get: Callable[[Any], Any], argument: Any) -> Any:
    """Return ``get(argument)``, or ``_MISSING`` for an empty slot or closure cell, which raises when it is read."""
    try:
        return get(argument)
    except (AttributeError, ValueError):
        return _MISSING
