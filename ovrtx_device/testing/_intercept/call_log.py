"""The log of the calls to ovrtx and ovstage inside ``ovrtx_doubles``, and the failures that a test has injected."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

CALL_NAMES: set[str] = set()
_NOT_RECORDED = ("self", "data", "tensors", "tensor", "dest", "mapping", "writes", "state")


@dataclass(frozen=True)
class Call:
    """One call that ovrtx's double or ovstage received."""

    name: str
    """Class and method, such as ``"AttributeMapping.unmap"``."""
    arguments: dict[str, Any]
    """By parameter name, with defaults filled in. Tensors are left out: keeping them would hide an early free."""


@dataclass
class CallLog:
    calls: list[Call] = field(default_factory=list)
    failures: dict[str, list[tuple[BaseException, bool]]] = field(default_factory=dict)
    """By call name, the errors to raise. Each has a flag that defers it to the operation's ``wait``."""


class _Running(threading.local):
    """The outermost call that this thread is making to either library."""

    active = False
    late_failure: BaseException | None = None


logs: list[CallLog] = []
"""The log of the ``ovrtx_doubles`` block that is running, if any. The block adds and removes it."""
_running = _Running()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Do not log the calls made inside this block, because they are not the test's own."""
    outer, _running.active = _running.active, True
    try:
        yield
    finally:
        _running.active = outer


def will_fail() -> bool:
    return _running.late_failure is not None


def take_late_failure() -> BaseException | None:
    """Return and clear the injected error that the current call's operation must raise from ``wait``."""
    error, _running.late_failure = _running.late_failure, None
    return error


def recorded(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Log each call that comes from outside the doubles, and raise any failure that was injected for it.

    The call's name is the method's qualified name, so a double's class must have the real class's name.
    """
    name, signature = method.__qualname__.removesuffix(".__init__"), inspect.signature(method)
    CALL_NAMES.add(name)

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not is_recording():
            return method(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return run_recorded(name, bound.arguments, functools.partial(method, *args, **kwargs))

    return call


def is_recording() -> bool:
    """Whether a call made now is logged: a log is open, and the call is not nested in another ovrtx or ovstage call."""
    return bool(logs) and not _running.active


def run_recorded(name: str, arguments: dict[str, Any], run: Callable[[], _R]) -> _R:
    log = logs[-1]
    kept = {key: value for key, value in arguments.items() if key not in _NOT_RECORDED}
    log.calls.append(Call(name, kept))
    if log.failures.get(name):
        error, late = log.failures[name].pop(0)
        if not late and "unmap" not in name:  # an unmap still runs, because a failed unmap also ends the mapping
            raise error
        _running.late_failure = error
    try:
        with unrecorded():
            result = run()
    finally:
        unclaimed = take_late_failure()
    if unclaimed is not None:
        raise unclaimed
    return result
