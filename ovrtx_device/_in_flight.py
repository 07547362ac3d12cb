"""Work that has been handed over and is not finished: who waits for it, and what stays alive until then."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any, Protocol

import warp as wp

from ovrtx_device._device import context_for, is_real, state_of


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
                self._operation.wait()
            except Exception as error:
                # Ctrl-C lands when ovstage's native wait returns, by which time the operation is used up.
                if not (again and "already been waited" in str(error)):
                    self._error = error
            self._waited = True

    def wait(self) -> None:
        """Block until the operation has run, and raise its failure if nobody has yet."""
        self.finish()
        error, self._error = self._error, None
        if error is not None:
            raise error


class Submitter(Protocol):
    def _tickets(self) -> list[Ticket]: ...


class _Ledger:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: collections.deque[tuple[wp.Event, wp.Stream, object]] = collections.deque()
        self.submitters: weakref.WeakSet[Any] = weakref.WeakSet()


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
        event = None
        for _ in range(len(ledger.held)):
            if not ledger.held[0][0].is_complete:
                break
            event = ledger.held.popleft()[0]
        ledger.held.append((stream.record_event(event), stream, things))


def enrol(device: wp.Device, submitter: Submitter) -> None:
    if is_real(device):
        ledger = _ledger(device)
        with ledger.lock:
            ledger.submitters.add(submitter)


def settle(device: wp.Device) -> None:
    """Block until ovrtx and ovstage have run everything that we gave them on ``device``. Failures stay pending."""
    ledger = _ledger(device)
    with ledger.lock:
        submitters = list(ledger.submitters)
    for submitter in submitters:
        for ticket in submitter._tickets():
            ticket.finish()
