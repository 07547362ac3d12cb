"""The objects that the double's asynchronous calls return, and a helper that makes the blocking form of each call."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from types import GenericAlias
from typing import Any

from ovrtx_device.testing._doubles.engine import Engine, Work
from ovrtx_device.testing._doubles.types import EventStatus, OperationStatus
from ovrtx_device.testing._intercept.call_log import recorded
from ovrtx_device.testing._ordering.sites import Site


class PendingFetch:
    """Holds the result of a step or a read until ``fetch``. ``Operation.wait`` returns it."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, result: Any) -> None:
        self._result = result
        self._unfetched = weakref.finalize(self, _warn_dropped, "A PendingFetch was dropped without a fetch.")
        self._unfetched.atexit = False

    def fetch(self, timeout_ns: int | None = None) -> Any:
        self._unfetched.detach()
        return self._result


class Operation:
    """Queued work. It keeps its ``inputs`` alive, and blocks if it is garbage collected without a wait.

    A wait also completes every earlier operation. A failure is raised by the first wait that completes the failed
    operation, which may be the wait for a later one. Repeating that wait raises the failure again. The first poll of a
    step (``timeout_ns=0``) returns ``None``.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        engine: Engine,
        finish: Callable[[], None] | None = None,
        inputs: object = None,
        *,
        result: Any = True,
        is_fetched: bool = False,
        step_site: Site | None = None,
    ) -> None:
        self._engine, self._inputs, self._result, self._is_fetched = engine, inputs, result, is_fetched
        self._work = engine.enqueue(finish, step_site)
        self._failure: BaseException | None = None
        self._was_polled = False
        self._unwaited = weakref.finalize(self, _finish_dropped, engine, self._work, inputs)
        self._unwaited.atexit = False
        self.op_id = engine.handle("OpId", self._work.number)

    @recorded
    def wait(self, timeout_ns: int | None = None) -> Any:
        if timeout_ns == 0 and not self._was_polled and self._engine.step_in_flight() is self._work:
            self._was_polled = True
            return None
        if self._unwaited.detach():
            if failures := self._engine.wait_until(self._work):
                self._failure = failures[0]
                for other in failures[1:]:
                    self._failure.add_note(f"A later operation failed too: {other!r}")
            elif self._is_fetched:
                self._result = PendingFetch(self._result)
        if self._failure:
            raise self._failure
        return self._result

    def query_status(self) -> OperationStatus:
        if self._failure:
            return OperationStatus(EventStatus.FAILURE, -1.0, [])
        if not self._unwaited.alive:
            raise RuntimeError("The operation has been waited for, and has no status any more.")
        return OperationStatus(EventStatus.PENDING, -1.0, [])  # a negative progress means unknown


def blocking(queue: Callable[..., Operation]) -> Callable[..., Any]:
    """Make the blocking form of the ``*_async`` method ``queue``, which calls it, waits, and fetches the result."""

    @functools.wraps(queue)
    def call(self: Any, *args: Any, **options: Any) -> Any:
        result = getattr(self, queue.__name__)(*args, **options).wait()
        return result.fetch() if isinstance(result, PendingFetch) else None if result is True else result

    call.__name__, call.__qualname__ = (name.removesuffix("_async") for name in (queue.__name__, queue.__qualname__))
    return recorded(call)


def _finish_dropped(engine: Engine, work: Work, inputs: object) -> None:
    engine.wait_until(work)
    _warn_dropped("An Operation was dropped without a wait, which blocks.")


def _warn_dropped(message: str) -> None:
    warnings.warn(message, ResourceWarning, stacklevel=1)
