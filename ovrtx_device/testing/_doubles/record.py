"""What the doubles share: the record of calls, injected failures, and their words to a running simulation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.testing._doubles.ovstage.history import Stages
from ovrtx_device.testing._ordering.accesses import Advice
from ovrtx_device.testing._ordering.reports import NotModelledError, user_site
from ovrtx_device.testing._simulation.api import has_ended, running_driver

_P = ParamSpec("_P")
_R = TypeVar("_R")

CALL_NAMES: set[str] = set()
_NOT_RECORDED = ("self", "data", "tensors", "tensor", "dest", "mapping", "writes", "state")
_ALSO_RECORDED_AS = {"root_layer_content": "usda", "usd_file_path": "path"}  # names that tests of 0.1 look up

# Given a reader of (paths, attribute) and the images by source name, a painter queues the work that fills them.
Painter = Callable[[Callable[[list[str], str], wp.array], dict[str, wp.array]], None]


@dataclass(frozen=True)
class Call:
    """One call that a double received."""

    name: str
    """Class and method, such as ``"AttributeMapping.unmap"``."""
    arguments: dict[str, Any]
    """By parameter name, with defaults filled in. Tensors are left out: keeping them would hide an early free."""


@dataclass
class Record:
    """The state of one ``ovrtx_doubles`` block."""

    version: tuple[int, int, int]
    calls: list[Call] = field(default_factory=list)
    failures: dict[str, list[tuple[BaseException, bool]]] = field(default_factory=dict)
    committed: dict[tuple[str, str], Callable[[], NDArray[Any]]] = field(default_factory=dict)
    on_exit: list[Callable[[], None]] = field(default_factory=list)
    """Run when the block ends, last first."""
    stages: Stages = field(default_factory=Stages)
    pixels: Callable[[str, tuple[int, ...]], Any] | None = None
    real_ovstage: bool = False
    painter: Painter | None = None
    """Draws the images, in place of ``pixels``."""
    is_strict: bool = True
    """False for the demo's back end, which runs outside any block, and does not report what its caller leaves open."""


class _Running(threading.local):
    """The outermost call that this thread is making to a double."""

    active = False
    late_failure: BaseException | None = None


records: list[Record] = []
_running = _Running()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """A block whose calls are not the test's own."""
    outer, _running.active = _running.active, True
    try:
        yield
    finally:
        _running.active = outer


def will_fail() -> bool:
    return _running.late_failure is not None


def take_late_failure() -> BaseException | None:
    """The failure that the operation being made now is to raise from ``wait``."""
    error, _running.late_failure = _running.late_failure, None
    return error


def current() -> Record:
    if not records:
        raise RuntimeError("Expected the ovrtx and ovstage doubles to be used inside `with ovrtx_doubles():`.")
    return records[-1]


def recorded(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Note each call that comes from outside the doubles, and raise the failure that was injected for it.

    The call's name is the method's qualified name, so a double's class is named as the one that it stands for.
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
    """Whether a call made now is the test's own, and not one that a double makes."""
    return bool(records) and not _running.active


def run_recorded(name: str, arguments: dict[str, Any], run: Callable[[], _R]) -> _R:
    record = records[-1]
    kept = {key: value for key, value in arguments.items() if key not in _NOT_RECORDED}
    kept |= {other: kept[key] for key, other in _ALSO_RECORDED_AS.items() if key in kept}
    record.calls.append(Call(name, kept))
    if record.failures.get(name):
        error, late = record.failures[name].pop(0)
        if not late and "unmap" not in name:  # a mapping ends even if ending it fails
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


def not_modelled(what: str) -> NoReturn:
    if driver := running_driver():
        driver.tracker.findings.not_modelled(what)
    raise NotModelledError(f"The doubles do not model {what}. Leave that part out of this test.")


def unmodelled_call(what: str) -> Any:
    """A function or a method that a double has by name, and that raises ``NotModelledError`` when it is called."""

    def call(*args: Any, **options: Any) -> NoReturn:
        not_modelled(what)

    return call


def advised(advice: Advice) -> Any:
    """A block whose memory accesses are reported as those of ``advice.call``, with its fixes."""
    driver = running_driver()
    return driver.tracker.advised(advice) if driver else contextlib.nullcontext()


def opened(token: object, what: str, fix: str) -> None:
    if driver := running_driver():
        driver.tracker.left_open[token] = (what, user_site(), fix)


def closed(token: object) -> None:
    if driver := running_driver():
        driver.tracker.left_open.pop(token, None)


def describe(array: wp.array, label: str, wrong_device_fix: str | None = None) -> None:
    if driver := running_driver():
        driver.tracker.describe(array.ptr or 0, label, wrong_device_fix)


def revoke(array: wp.array, how: str, fix: str) -> None:
    if driver := running_driver():
        driver.tracker.revoke(array.ptr or 0, how, fix)


def peek(array: wp.array, start: int, end: int) -> NDArray[Any]:
    """A host copy of part of a flat array. On a simulated GPU it orders nothing, so looking cannot hide a race."""
    device = array.device
    if has_ended(device) or (device.is_cuda and running_driver()):
        device = "cpu"
    else:
        wp.synchronize_device(device)
    address = (array.ptr or 0) + start * array.strides[0]
    return np.array(wp.array(ptr=address, dtype=array.dtype, shape=end - start, device=device).numpy())
