"""Work that has been handed over and is not finished: who waits for it, and what stays alive until then."""

from __future__ import annotations

import atexit
import collections
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import warp as wp

from ovrtx_device._device import context_for, has_ended, is_real, state_of
from ovrtx_device._errors import run_all


class _Finalizer(weakref.finalize):  # type: ignore[type-arg]
    """Unlike its base, it can be a member of a ``WeakSet``."""


_finalizers: weakref.WeakSet[_Finalizer] = weakref.WeakSet()


class Operation(Protocol):
    def wait(self) -> object: ...


class Ticket:
    """An ovrtx or ovstage operation that is waited for once, and whose failure is raised once.

    ovrtx lets a wait be repeated and raises again each time; ovstage refuses a second wait.
    """

    __slots__ = ("_error", "_interrupted", "_lock", "_operation", "_waited")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation  # kept after the wait too: an ovrtx operation owns its inputs
        self._waited = self._interrupted = False
        self._error: Exception | None = None
        self._lock = threading.RLock()

    def finish(self) -> None:
        """Block until the operation has run, and keep any failure for ``wait``."""
        with self._lock:
            if self._waited:
                return
            again, self._interrupted = self._interrupted, True
            try:
                if again:
                    self._wait_again()
                else:
                    self._operation.wait()
            except Exception as error:
                self._error = error.with_traceback(None)  # its frames would keep a dropped binding alive
            self._waited = True

    def wait(self) -> None:
        """Block until the operation has run, and raise its failure if nobody has yet."""
        self.finish()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _wait_again(self) -> None:
        """Take up a wait that Ctrl-C cut short."""
        self._operation.wait()


class StageTicket(Ticket):
    """Ctrl-C lands when ovstage's native wait returns: its Python operation is used up, and its outcome is unread."""

    __slots__ = ("_stage",)
    _operation: Any

    def __init__(self, operation: Operation, stage: Any) -> None:
        super().__init__(operation)
        self._stage = stage

    def _wait_again(self) -> None:
        operation = self._operation
        try:
            if isinstance(getattr(operation, "op_id", None), int):  # a fresh wrapper asks the native side again
                operation = type(operation)(self._stage, operation.status, operation.op_id)
            operation.wait()
        except RuntimeError as error:
            if str(error) != "INVALID_ARGUMENT" and "already been waited" not in str(error):  # the first wait got there
                raise


def wait_for_all(tickets: Iterable[Ticket]) -> None:
    """Wait for each even if some fail, then raise the first failure with the others as notes."""
    run_all(ticket.wait for ticket in tickets)


class Submitter(Protocol):
    def _tickets(self) -> list[Ticket]: ...


class _Postponement:
    """Clean-ups that a capture put off run when this dies."""


class _Ledger:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: collections.deque[tuple[wp.Event, wp.Stream, object]] = collections.deque()
        self.submitters: weakref.WeakSet[Any] = weakref.WeakSet()
        self.postponement = _Postponement()

    def pop_finished(self) -> wp.Event | None:
        """Let go of what its stream has passed, and return an event that is free again."""
        event = None
        while self.held and self.held[0][0].is_complete:  # letting go can run a finalizer that calls `hold`
            event = self.held.popleft()[0]
        return event


def _ledger(device: wp.Device) -> _Ledger:
    return state_of(device, "_in_flight", _Ledger)


def hold(device: wp.Device, stream: wp.Stream | None, things: object) -> None:
    """Keep ``things`` alive until the work now queued on ``stream`` is done; let go of what was held before and is.

    Warp frees on the default stream, which does not wait for a non-blocking one. Does not block.
    """
    if stream is None or not is_real(device):
        return
    ledger = _ledger(device)
    with ledger.lock, context_for(device, stream):
        ledger.held.append((stream.record_event(ledger.pop_finished()), stream, things))


def tidy(device: wp.Device) -> None:
    """Run the clean-ups that a capture put off, and let go of what was held and is done. Call it outside a capture."""
    if is_real(device):
        ledger = _ledger(device)
        ledger.postponement = _Postponement()
        with ledger.lock:
            ledger.pop_finished()


def when_dropped(owner: object, device: wp.Device, clean_up: Callable[[], object]) -> Callable[[], object]:
    """Run ``clean_up`` when ``owner`` is collected or Python exits, and return a function that cancels that.

    The collector can strike during a capture, which any wait would spoil. The clean-up then falls to ``tidy``.
    """
    finalizer = _Finalizer(owner, _outside_capture, device, clean_up)
    _finalizers.add(finalizer)
    atexit.unregister(_finalize_all)  # the newest hook runs first, and ovrtx shuts down in one that is older
    atexit.register(_finalize_all)
    return finalizer.detach


def _finalize_all() -> None:
    run_all(list(_finalizers))


def _outside_capture(device: wp.Device, clean_up: Callable[[], object]) -> None:
    if has_ended(device):
        return
    if is_real(device) and device.is_capturing:
        when_dropped(_ledger(device).postponement, device, clean_up)
    else:
        clean_up()


def enrol(device: wp.Device, submitter: Submitter) -> None:
    if is_real(device):
        ledger = _ledger(device)
        with ledger.lock:
            ledger.submitters.add(submitter)


def settle(device: wp.Device) -> None:
    """Block until ovrtx and ovstage have run everything that we gave them on ``device``. Failures stay pending."""
    tidy(device)
    ledger = _ledger(device)
    with ledger.lock:
        submitters = list(ledger.submitters)
    for submitter in submitters:
        for ticket in submitter._tickets():
            ticket.finish()
