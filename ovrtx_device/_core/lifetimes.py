"""Keeps objects alive until the GPU has finished with them, waits for pending writes, and runs finalizers safely."""

from __future__ import annotations

import atexit
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import warp as wp

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.errors import run_all
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.warp_internals import end_open_captures


class OperationOwner(Protocol):
    def pending_operations(self) -> list[PendingOperation]: ...


class _Finalizer(weakref.finalize):  # type: ignore[type-arg]
    """A ``weakref.finalize`` that, unlike its base class, can be a member of a ``WeakSet``."""


class _Postponement:
    """The owner of a postponed clean-up. Dropping this object runs the clean-up."""


_finalizers: weakref.WeakSet[_Finalizer] = weakref.WeakSet()
_is_exiting = False


def keep_alive_until_done(adapter: DeviceAdapter, stream: wp.Stream | None, things: object) -> None:
    """Keep ``things`` alive until the work now queued on ``stream`` is done. Does not block.

    Warp frees on the default stream, which does not wait for a non-blocking one. This also releases earlier objects
    whose work has finished.
    """
    if stream is not None:
        with adapter.lock:
            if event := adapter.record_event(stream, _release_finished(adapter)):
                adapter.kept_alive.append((event, stream, things))


def run_postponed_clean_ups(adapter: DeviceAdapter) -> None:
    """Run postponed clean-ups, and release objects whose work has finished. Never call this during a capture."""
    adapter.postponements = []  # what is postponed again goes into the new list
    with adapter.lock:
        _release_finished(adapter)


def clean_up_when_dropped(
    owner: object, adapter: DeviceAdapter, clean_up: Callable[[], object], lock: threading.RLock | None = None
) -> Callable[[], object]:
    """Run ``clean_up`` when ``owner`` is collected or Python exits, and return a function that cancels that.

    The garbage collector can run during a graph capture, which any wait would invalidate. It can also run while another
    thread holds ``lock`` and waits for a lock that this thread holds, which would deadlock. The clean-up is therefore
    postponed during a capture, or if ``lock`` is not free.
    """
    finalizer = _Finalizer(owner, _run_or_postpone, adapter, clean_up, lock or threading.RLock())
    _finalizers.add(finalizer)
    atexit.unregister(_finalize_all)  # the newest hook runs first, and this must run before ovrtx's shutdown hook
    atexit.register(_finalize_all)
    return finalizer.detach


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A block in which Python's garbage collector does not start by itself."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def register_operation_owner(adapter: DeviceAdapter, owner: OperationOwner) -> None:
    """Let ``wait_for_pending_writes`` find the operations of ``owner``, for as long as it lives."""
    with adapter.lock:
        adapter.operation_owners.add(owner)


def wait_for_pending_writes(adapter: DeviceAdapter) -> None:
    """Block until ovrtx and ovstage have run all of our writes on this device. Failures are kept to raise later."""
    run_postponed_clean_ups(adapter)
    with adapter.lock:
        owners: list[OperationOwner] = list(adapter.operation_owners)
    for owner in owners:
        for operation in owner.pending_operations():
            operation.wait_without_raising()


def _release_finished(adapter: DeviceAdapter) -> wp.Event | None:
    """Release the objects whose event has completed, and return one of those events for reuse."""
    event, kept = None, adapter.kept_alive
    while kept and kept[0][0].is_complete:  # releasing can run a finalizer that keeps something else alive
        event = kept.popleft()[0]
    return event


def _finalize_all() -> None:
    global _is_exiting
    _is_exiting = True
    run_all(list(_finalizers))


def _run_or_postpone(adapter: DeviceAdapter, clean_up: Callable[[], object], lock: threading.RLock) -> None:
    if adapter.is_released:
        return
    if _is_exiting:  # the clean-up cannot be postponed any further
        end_open_captures(adapter.memory)
        clean_up()
    elif not adapter.is_capturing and lock.acquire(blocking=False):
        try:
            clean_up()
        finally:
            lock.release()
    else:
        adapter.postponements.append(postponement := _Postponement())
        clean_up_when_dropped(postponement, adapter, clean_up, lock)
