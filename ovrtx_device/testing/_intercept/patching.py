"""Wraps a library's functions with handlers, and restores the functions afterwards.

The doubles, the simulation and the checker may be entered and left in any order, so a function has one wrapper, and
its handlers run in the order of their ``Depth``.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

Handler = Callable[["Intercepted"], Any]


class Depth(enum.IntEnum):
    """The order in which handlers run: 0 is nearest the caller, and the highest is nearest the library."""

    RECORDING = 0
    BOOKKEEPING = 1
    WATCHING = 2
    TRANSPORT = 3


class Intercepted:
    """A call as a handler receives it. Index it by parameter name to get a positional or keyword argument."""

    def __init__(self, wrapped: _Wrapped, given: dict[str, Any], inner: Sequence[Handler]) -> None:
        self._wrapped, self._given, self._inner = wrapped, given, inner
        self.name = wrapped.name

    def __getitem__(self, parameter: str) -> Any:
        """The argument, or its default. ``None`` if this release of the library has no such parameter."""
        if parameter in self._given:
            return self._given[parameter]
        declared = self._wrapped.signature.parameters.get(parameter)
        return None if declared is None else declared.default

    @property
    def receiver(self) -> Any:
        """The first argument: the object of a method, or the stage of a population function."""
        return next(iter(self._given.values()))

    def arguments(self) -> dict[str, Any]:
        bound = inspect.BoundArguments(self._wrapped.signature, dict(self._given))
        bound.apply_defaults()
        return bound.arguments

    def run(self, **changes: Any) -> Any:
        """Run the next handler, or the function itself, with ``changes`` to the arguments.

        A change to a parameter that the function lacks is ignored.
        """
        signature = self._wrapped.signature
        given = self._given | {name: value for name, value in changes.items() if name in signature.parameters}
        if self._inner:
            return self._inner[0](Intercepted(self._wrapped, given, self._inner[1:]))
        bound = inspect.BoundArguments(signature, given)
        return self._wrapped.function(*bound.args, **bound.kwargs)


class _Wrapped:
    def __init__(self, owner: Any, name: str) -> None:
        self.name, self.function = name, getattr(owner, name)
        self.signature = inspect.signature(self.function)
        self.handlers: list[tuple[Depth, Handler]] = []
        self.undo = Patches()
        self.undo.replace(owner, name, lambda function: functools.wraps(function)(lambda *a, **k: self._call(a, k)))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError:
            given = None  # let the function raise its own TypeError
        if given is None:
            return self.function(*args, **kwargs)
        return Intercepted(self, given, [handler for _, handler in self.handlers]).run()


_wrapped: dict[tuple[Any, str], _Wrapped] = {}


class Patches(contextlib.ExitStack):
    """Changes to classes and modules, undone on exit. A name that this release of a library lacks is skipped."""

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replace the attribute with ``wrap(current_value)``."""
        if not hasattr(owner, name):
            return
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited
            self.callback(delattr, owner, name)
        setattr(owner, name, wrap(getattr(owner, name)))

    def intercept(self, owner: Any, names: str, depth: Depth, handler: Handler) -> None:
        """Give ``handler`` each call of the functions in ``names``, which are separated by spaces."""
        for name in names.split():
            if _can_bind(getattr(owner, name, None)):
                wrapped = _wrapped.get((owner, name)) or _wrapped.setdefault((owner, name), _Wrapped(owner, name))
                wrapped.handlers = sorted([*wrapped.handlers, (depth, handler)], key=lambda entry: entry[0])
                self.callback(_remove, owner, name, handler)


def _can_bind(function: object) -> bool:
    """Whether ``function`` can be intercepted. Mocks, and wrappers that take only ``*args``, are left unpatched."""
    if not inspect.isfunction(function):
        return False
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and first.kind != first.VAR_POSITIONAL


def _remove(owner: Any, name: str, handler: Handler) -> None:
    wrapped = _wrapped[owner, name]
    wrapped.handlers = [entry for entry in wrapped.handlers if entry[1] is not handler]
    if not wrapped.handlers:
        del _wrapped[owner, name]
        wrapped.undo.close()


def wait_unseen(stage: Any, operation: Any, timeout_ns: int = 2**64 - 1) -> int:
    """Wait for an ovstage operation, bypassing all handlers, and return its ``ErrorCode``."""
    return int(inspect.unwrap(type(stage).wait_op_raw)(stage, operation, timeout_ns))
