"""A best effort at noticing that a captured function would no longer do what its graph does.

A graph freezes every pointer and number. Arguments are compared exactly, elsewhere. But the function may also use its
closure, its globals or ``self``, so before a capture we follow the names that its code mentions, keep alive what they
lead to, and compare before each replay.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

from ovrtx_device._core.warp_internals import arguments_of, struct_fields

_Look = Callable[[Any, Any], Any]
_Link = tuple[_Look, Any, Any, Any]  # how to look, where, for what, and what was found

_MOST_LINKS = 10_000
_LONG = 16  # a list, tuple or dict with more items than this may be as long as the scene is large
_SAMPLE = 128  # how many of the links through long ones are compared at each replay
_PLAIN = (int, float, complex, str, bytes, type(None))
_STANDARD_LIBRARY = sys.stdlib_module_names - {"types", "test"}
_LIBRARIES = {"warp", "numpy", "torch", "cupy", "ovrtx", "ovstage", "ovrtx_device", *_STANDARD_LIBRARY}
_MISSING = object()


class Guards:
    """What ``roots`` lead to now. Long lists are compared part by part, so a replay costs the same in any scene."""

    def __init__(self, roots: list[Any]) -> None:
        self._names = {"__call__", "__getitem__", "__getattr__"}
        known = -1
        while known != len(self._names):  # a method found late mentions names on objects that were passed early
            known = len(self._names)
            self._held: list[object] = []
            self._seen: set[int] = set()
            long: list[Any] = []
            self._links = self._follow([], list(roots), long)
            items = itertools.chain.from_iterable(_items_of(each) for each in long if not isinstance(each, tuple))
            links = [(*place, _item(*place[1:])) for place in itertools.islice(items, _MOST_LINKS)]
            tuples = itertools.chain.from_iterable(each for each in long if isinstance(each, tuple))
            pending = [*(link[3] for link in links), *itertools.islice(tuples, _MOST_LINKS)]
            self._sampled = self._follow(links, pending, None)
        self._next_sample = 0
        self.has_long_lists = bool(self._sampled)

    @property
    def may_notice_late(self) -> bool:
        """Whether ``find_change_in_lists`` needs several calls to compare everything."""
        return len(self._sampled) > _SAMPLE

    def find_change(self) -> str | None:
        """The name of something outside the long lists that has changed, if anything has."""
        return _first_change(self._links)

    def find_change_in_lists(self, *, everything: bool) -> str | None:
        """Likewise for the next part of the long lists."""
        if everything or len(self._sampled) <= _SAMPLE:
            return _first_change(self._sampled)
        start = self._next_sample
        self._next_sample = start + _SAMPLE if start + _SAMPLE < len(self._sampled) else 0
        return _first_change(self._sampled[start : start + _SAMPLE])

    def ignore_own_changes(self) -> None:
        """Stop comparing what the function itself changed, such as a count of its calls, but keep its arrays alive."""
        for links in (self._links, self._sampled):
            self._held += [(value, look(owner, name)) for look, owner, name, value in links]
            links[:] = [link for link in links if _first_change([link]) is None]

    def _follow(self, links: list[_Link], pending: list[Any], long: list[Any] | None) -> list[_Link]:
        """Add what ``pending`` leads to. Long containers are put aside in ``long``, if that is given."""
        for thing in pending:  # grows as we go, so the nearest come first
            if id(thing) in self._seen or isinstance(thing, _PLAIN):
                continue
            self._seen.add(id(thing))
            if isinstance(thing, list | dict):
                links.append((_length, thing, "the length of a list or dict", len(thing)))
                self._held.append(list(thing.values() if isinstance(thing, dict) else thing))
            if long is not None and isinstance(thing, list | dict | tuple) and len(thing) > _LONG:
                long.append(thing)
            elif len(links) < _MOST_LINKS:
                pending += self._fixed_parts(thing)
                for look, owner, name in itertools.islice(self._places(thing), _MOST_LINKS - len(links)):
                    links.append((look, owner, name, look(owner, name)))
                    pending.append(links[-1][3])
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
        if isinstance(thing, wp.Launch):
            return [arguments_of(thing)]
        if is_library_code(thing):
            return []
        if isinstance(thing, types.FunctionType):
            self._names.update(_mentioned(thing.__code__))
            return [thing.__defaults__, thing.__kwdefaults__]
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__
        return [vars(c)[name] for c in classes if not is_library_code(c) for name in vars(c).keys() & self._names]

    def _places(self, thing: Any) -> Iterator[tuple[_Look, Any, Any]]:
        """Each place in ``thing`` whose value could be replaced, and how to look there."""
        if isinstance(thing, list | dict):
            yield from _items_of(thing)
        elif isinstance(thing, ctypes.Array):  # a Warp vector or matrix, which can be changed in place
            yield _contents, thing, "a vector's value"
        elif (fields := struct_fields(thing)) is not None:
            yield from ((_attribute, thing, name) for name in fields)
        elif is_library_code(thing):
            return
        elif isinstance(thing, types.FunctionType):
            cells = zip(thing.__closure__ or (), thing.__code__.co_freevars, strict=True)
            yield from ((_cell, cell, name) for cell, name in cells)
            yield from ((dict.get, thing.__globals__, n) for n in _mentioned(thing.__code__) if n in thing.__globals__)
        else:
            stored = getattr(thing, "__dict__", {})
            for name in self._names:
                if name in stored or _is_data(getattr(type(thing), name, _MISSING)):
                    yield _attribute, thing, name


def package_of(thing: Any) -> str:
    """The top-level package of a module, a class or a function, or else of an object's class."""
    if isinstance(thing, types.ModuleType):
        module = thing.__name__
    else:
        module = (thing if isinstance(thing, type | types.FunctionType) else type(thing)).__module__ or ""
    return module.partition(".")[0]


def is_library_code(thing: Any) -> bool:
    """Whether this is a library's code or object, whose names are not followed."""
    return package_of(thing) in _LIBRARIES


def _first_change(links: list[_Link]) -> str | None:
    for look, owner, name, value in links:
        now = look(owner, name)
        if now is not value and not _same_number(now, value):
            return repr(name)
    return None


def _items_of(container: list[Any] | dict[Any, Any]) -> Iterator[tuple[_Look, Any, Any]]:
    return ((_item, container, key) for key in (container if isinstance(container, dict) else range(len(container))))


def _is_data(member: Any) -> bool:
    """Whether a member of a class is a slot or a default value, rather than code."""
    is_slot = isinstance(member, types.MemberDescriptorType)
    return is_slot or not (member is _MISSING or hasattr(type(member), "__get__"))


def _mentioned(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # getattr(self, "name")
            names.add(constant)
    return names


def _same_number(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or not isinstance(one, _PLAIN):
        return False
    return one.hex() == other.hex() if isinstance(one, float) else bool(one == other)  # NaN is NaN; -0.0 is not 0.0


def _attribute(owner: Any, name: str) -> Any:
    try:
        return vars(owner)[name]  # not getattr, which makes a new bound method each time
    except (KeyError, TypeError):
        return getattr(owner, name, _MISSING)


def _item(owner: Any, key: Any) -> Any:
    try:
        return owner[key]
    except LookupError:
        return _MISSING


def _cell(cell: types.CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _length(owner: Any, name: str) -> int:
    return len(owner)


def _contents(owner: Any, name: str) -> bytes:
    return bytes(owner)
