"""Noticing that a captured function would no longer do what its graph does.

A graph freezes every pointer and number. The function may get them from its closure, its globals or ``self``, so
before a capture we follow the names that its code mentions, hold what they lead to, and compare before each replay.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

_Link = tuple[Callable[[Any, Any], Any], Any, Any, Any]  # how to look, where, for what, and what was found

_MOST_LINKS = 10_000
_PLAIN = (int, float, complex, str, bytes, type(None))
_OPAQUE = {"warp", "numpy", "torch", "cupy", "ovrtx", "ovstage", *sys.stdlib_module_names} - {"types", "test"}
_GONE = object()


class Guards:
    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._names = {"__call__", "__getitem__", "__getattr__"}
        self._held: list[object] = []
        known = -1
        while known != len(self._names):  # a method found late mentions names on objects that were passed early
            known = len(self._names)
            self._links = self._walk([function, *arguments])

    def broken(self) -> str | None:
        """The name of something that has changed, if anything has."""
        for look, owner, name, value in self._links:
            now = look(owner, name)
            if now is not value and not _same_number(now, value):
                return repr(name)
        return None

    def forgive_changes(self) -> None:
        """Stop comparing what the function itself changed, such as a count of its calls, but hold the new arrays."""
        links, self._links = self._links, []
        for look, owner, name, value in links:
            now = look(owner, name)
            if now is value or _same_number(now, value):
                self._links.append((look, owner, name, value))
            else:
                self._held += [value, now]

    def _walk(self, pending: list[Any]) -> list[_Link]:
        links: list[_Link] = []
        seen: set[int] = set()
        for thing in pending:  # grows as we go, so the nearest come first
            if id(thing) in seen or isinstance(thing, _PLAIN):
                continue
            seen.add(id(thing))
            pending += self._fixed_parts(thing)
            for look, owner, name in self._places(thing):
                value = look(owner, name)
                links.append((look, owner, name, value))
                pending.append(value)
                if len(links) > _MOST_LINKS:
                    raise ValueError(
                        f"Expected the function to reach at most {_MOST_LINKS} values by name, found more in a "
                        f"{type(thing).__name__}. Use a function that takes its arrays as arguments."
                    )
        return links

    def _fixed_parts(self, thing: Any) -> list[Any]:
        """What ``thing`` leads to that cannot be replaced. Also learns the names that a function mentions."""
        if isinstance(thing, types.MethodType):
            return [thing.__self__, thing.__func__]
        if isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        if isinstance(thing, property | staticmethod | classmethod):
            return [getattr(thing, "fget", None), getattr(thing, "__func__", None)]
        if isinstance(thing, tuple):
            return list(thing)
        if _is_opaque(thing):
            return []
        if isinstance(thing, types.FunctionType):
            self._names.update(_mentioned(thing.__code__))
            return [thing.__defaults__, thing.__kwdefaults__]
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__
        return [vars(c)[name] for c in classes if not _is_opaque(c) for name in vars(c).keys() & self._names]

    def _places(self, thing: Any) -> Iterator[tuple[Callable[[Any, Any], Any], Any, Any]]:
        """Each place in ``thing`` whose value could be replaced, and how to look there."""
        if isinstance(thing, list | dict):
            yield _length, thing, "the length of a list or dict"
            yield from ((_item, thing, key) for key in (list(thing) if isinstance(thing, dict) else range(len(thing))))
        elif isinstance(thing, ctypes.Array):  # a Warp vector or matrix, which can be changed in place
            yield _contents, thing, "a vector's value"
        elif isinstance(thing, wp.Launch):
            yield _attribute, thing, "fwd_args"
        elif hasattr(type(thing), "__ctype__") and hasattr(thing, "_cls"):  # an instance of a wp.struct
            yield from ((_attribute, thing, name) for name in thing._cls.vars)
        elif _is_opaque(thing):
            return
        elif isinstance(thing, types.FunctionType):
            cells = zip(thing.__closure__ or (), thing.__code__.co_freevars, strict=True)
            yield from ((_cell, cell, name) for cell, name in cells)
            yield from ((_item, thing.__globals__, n) for n in _mentioned(thing.__code__) if n in thing.__globals__)
        else:
            stored = getattr(thing, "__dict__", {})
            for name in self._names:
                if name in stored or _is_data(getattr(type(thing), name, _GONE)):
                    yield _attribute, thing, name


def _is_opaque(thing: Any) -> bool:
    """Whether this is a library's code or object, which is compared as a whole and not looked into."""
    if isinstance(thing, types.ModuleType):
        module = thing.__name__
    else:
        module = (thing if isinstance(thing, type | types.FunctionType) else type(thing)).__module__ or ""
    return module.partition(".")[0] in _OPAQUE


def _is_data(member: Any) -> bool:
    """Whether a member of a class is a slot or a default value, rather than code."""
    return isinstance(member, types.MemberDescriptorType) or not (member is _GONE or hasattr(type(member), "__get__"))


def _mentioned(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # getattr(self, "name")
            names.add(constant)
    return names


def _same_number(one: Any, other: Any) -> bool:
    return type(one) is type(other) and isinstance(one, _PLAIN) and bool(one == other)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return vars(owner)[name]  # not getattr, which makes a new bound method each time
    except (KeyError, TypeError):
        return getattr(owner, name, _GONE)


def _item(owner: Any, key: Any) -> Any:
    try:
        return owner[key]
    except LookupError:
        return _GONE


def _cell(cell: types.CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _GONE


def _length(owner: Any, name: str) -> int:
    return len(owner)


def _contents(owner: Any, name: str) -> bytes:
    return bytes(owner)
