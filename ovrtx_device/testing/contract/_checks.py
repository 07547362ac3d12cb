"""Registers and runs the contract checks, and holds the helpers that they share."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device.oom._failure import linked_exceptions
from ovrtx_device.testing._doubles.streams import non_blocking_stream
from ovrtx_device.testing._simulation.running import running_driver

_Scene = TypeVar("_Scene")
_LATE = 1_000_000  # iterations of _busy_wait: enough that a consumer which does not wait runs before the producer


@dataclass(frozen=True)
class Outcome:
    """The result of one check. It passed if it neither failed nor was skipped."""

    claim: str
    error: Exception | None = None
    skipped: str | None = None
    """The reason that the check could not run."""


class Checks(Generic[_Scene]):
    """A list of checks, each named for the claim that it tests. They share a scene: a real renderer starts slowly."""

    def __init__(self, scene: Callable[[Any, wp.Device], contextlib.AbstractContextManager[_Scene]]) -> None:
        self._scene = scene
        self._checks: list[tuple[Callable[[_Scene], None], bool]] = []

    def anywhere(self, check: Callable[[_Scene], None]) -> None:
        self._checks.append((check, False))

    def on_a_gpu(self, check: Callable[[_Scene], None]) -> None:
        self._checks.append((check, True))

    def run(self, module: Any, device: wp.Device, skip: str | None = None) -> list[Outcome]:
        adapt(device)
        if skip:
            return [Outcome(_claim_of(check), skipped=skip) for check, _ in self._checks]
        outcomes, callers_error = [], sys.exception()
        with wp.ScopedDevice(device), self._scene(module, device) as scene:
            for check, needs_gpu in self._checks:
                claim = _claim_of(check)
                if needs_gpu and not device.is_cuda:
                    outcomes.append(Outcome(claim, skipped="it needs a GPU"))
                    continue
                try:
                    check(scene)
                except Exception as error:
                    _release_locals(error, callers_error)
                    outcomes.append(Outcome(claim, error))
                else:
                    outcomes.append(Outcome(claim))
        return outcomes


def _release_locals(error: Exception, callers_error: BaseException | None) -> None:
    """Clear a failed check's variables from its traceback, so that its mappings are freed before the renderer is.

    The traceback keeps its files and lines. An error that the caller was already handling is left as it is.
    """
    spared = {id(link) for link in linked_exceptions(callers_error)} if callers_error is not None else set()
    for link in linked_exceptions(error):
        if id(link) not in spared:
            traceback.clear_frames(link.__traceback__)
            if isinstance(link, AttributeError):
                link.obj = None  # the object that lacked the attribute may be a mapping


def _claim_of(check: Callable[..., None]) -> str:
    return check.__name__.replace("_", " ")


def expect(found: Any, expected: Any) -> None:
    """Raise unless the values are equal. An ``assert`` would be removed by ``python -O``."""
    if not (np.array_equal(found, expected) if isinstance(expected, np.ndarray) else found == expected):
        raise AssertionError(f"Expected {expected!r}, found {found!r}.")


@contextlib.contextmanager
def raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise AssertionError(f"Expected {text!r} in the error, found {error!r}.") from error
    else:
        raise AssertionError(f"Expected a {kind.__name__}, found no error.")


def transforms(x: float) -> Any:
    """Two translation matrices, by ``x`` and by ``-x`` along the x axis."""
    matrices = np.stack([np.eye(4), np.eye(4)])
    matrices[:, 3, 0] = (x, -x)
    return matrices


@wp.kernel(enable_backward=False)  # type: ignore[untyped-decorator]
def _busy_wait(state: wp.array[float], steps: int):  # type: ignore[no-untyped-def]
    value = state[0]
    for _ in range(steps):
        value = wp.sin(value) + 1.0
    state[0] = value


@contextlib.contextmanager
def late_stream(device: wp.Device, *, default: bool = False) -> Iterator[Callable[[], wp.Stream]]:
    """Make a new non-blocking stream, or the default stream, current.

    Yields a function that delays the stream with a slow kernel, and returns the stream.
    """
    state = wp.zeros(1, dtype=float, device=device)
    wp.launch(_busy_wait, 1, [state, 1], device=device)
    wp.synchronize_device(device)
    stream = device.null_stream if default else non_blocking_stream(device)

    def hold_up() -> wp.Stream:
        wp.launch(_busy_wait, 1, [state, 1 if running_driver() else _LATE], stream=stream)
        return stream

    try:
        with wp.ScopedStream(stream):
            yield hold_up
    finally:
        wp.synchronize_device(device)
