"""What the guards assume about the standard library, Warp, NumPy and torch. All other Python code is inspected."""

from __future__ import annotations

import _thread
import copy
import dataclasses
import datetime
import decimal
import logging
import operator
import pathlib
import re
import sys
import types
from typing import Any

import numpy as np

_COMPUTE_ONLY = {
    *("warp", "numpy", "torch", "ovrtx_device"),
    *("abc", "argparse", "array", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses"),
    *("decimal", "enum", "fractions", "functools", "heapq", "itertools", "logging", "math", "numbers", "operator"),
    *("re", "statistics", "string", "struct", "textwrap", "types", "typing", "warnings", "weakref"),
}
"""Packages whose functions depend only on their arguments, apart from the names in ``OUTSIDE_NAMES``."""
_LIBRARIES = {*_COMPUTE_ONLY, "ovrtx", "ovstage", *sys.stdlib_module_names} - {"test"}

OUTSIDE_NAMES = {
    "builtins": {"open", "input", "eval", "exec", "globals", "__import__"},
    "numpy": {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"},
    "torch": {"cuda", "load"},
    "warp": {"to_dlpack", "to_jax", "to_paddle"},
}
"""By package, the names that use state that cannot be watched (files, random numbers) or export memory to it."""
FILE_METHODS = set(dir(pathlib.Path)) - set(dir(pathlib.PurePath))
REFLECTION = (
    *(getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller),
    *(copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple, dataclasses.replace),
)
"""Functions that can access any attribute of an object, without the calling code mentioning its name."""

_CONSTANTS = (
    *(range, slice, type(...), type(NotImplemented), np.generic, np.dtype, re.Pattern, pathlib.PurePath),
    *(decimal.Decimal, datetime.date, datetime.timedelta, types.GenericAlias, types.UnionType),
)
_WITHOUT_STATE = (
    *(logging.Logger, _thread.LockType, _thread.RLock, operator.itemgetter, operator.attrgetter, operator.methodcaller),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)
_WARP_HANDLES = {"Device", "Runtime", "Kernel", "Function", "Struct", "Module", "Graph"}


def module_name_of(thing: Any) -> str:
    """The module of a module, a class or a function, or else of an object's class."""
    kind = type(thing)
    if issubclass(kind, types.ModuleType):
        return str(thing.__name__)
    if kind is types.FunctionType:
        return str(thing.__globals__.get("__name__"))  # functools.wraps copies __module__
    return str((thing if issubclass(kind, type | types.BuiltinFunctionType) else kind).__module__)


def package_of(thing: Any) -> str:
    package = module_name_of(thing).partition(".")[0]
    return package[1:] if package in ("_operator", "_functools", "_collections", "_struct", "_bisect") else package


def is_library(thing: Any) -> bool:
    return package_of(thing) in _LIBRARIES


def only_computes(thing: Any) -> bool:
    """Whether this module, class or function of a library depends on nothing but what it is given."""
    package, parts = package_of(thing), module_name_of(thing).split(".")[1:2]
    return package in _COMPUTE_ONLY and OUTSIDE_NAMES.get(package, set()).isdisjoint([*parts, thing.__name__])


def is_constant(value: Any) -> bool:
    """Whether this is a library's value that cannot change, and that compares by its contents."""
    kind = type(value)
    is_torchs = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "layout", "memory_format")
    return kind is object or is_torchs or issubclass(kind, _CONSTANTS)


def has_no_state(thing: Any) -> bool:
    """Whether this library object has no internal state that affects the work that a function queues."""
    kind, package = type(thing), package_of(type(thing))
    return (
        issubclass(kind, _WITHOUT_STATE)
        or kind.__name__ == "_tuplegetter"
        or package == "ovrtx_device"
        or (package == "warp" and kind.__name__ in _WARP_HANDLES)
        or (package == "numpy" and callable(thing) and is_native(kind))  # such as a ufunc
    )


def is_native(kind: type) -> bool:
    """Whether this class itself is written in C, so that its objects may have state that Python cannot see."""
    members = vars(kind)
    return getattr(members.get("__new__"), "__self__", None) is kind or any(
        type(member) in (types.WrapperDescriptorType, types.MethodDescriptorType) and member.__objclass__ is kind
        for member in members.values()
    )
