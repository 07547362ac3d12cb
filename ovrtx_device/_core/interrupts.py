"""Context managers that stay correct under Ctrl-C, which Python may raise anywhere, even during a clean-up."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Yielded = TypeVar("_Yielded")

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_sigaction: Any = (lambda *_: 0) if sys.platform == "win32" else ctypes.CDLL(None).sigaction


class HeldInterrupts:
    """A ``with`` block that defers signal handlers, such as the one that raises ``KeyboardInterrupt``, to its end.

    Use it around short calls into Warp and ovstage that leak a handle if they are interrupted. It costs system calls,
    so the usual per-frame calls do not use it.
    """

    def __init__(self) -> None:
        self._is_holding = self._is_open = False
        self._handlers: dict[int, Any] = {}
        self._arrived: list[int] = []

    def __enter__(self) -> HeldInterrupts:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self._handle)
        self._is_holding = self._is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        self._is_holding = self._is_open = False
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:
                _set_handler(number, handler)
        self._run_arrived()

    def call_interruptibly(self, function: Callable[[], object]) -> None:
        """Run the user's code, which may take long, with signals handled at once. Then defer them again."""
        try:
            self._is_holding = False
            self._run_arrived()
            function()
        finally:
            self._is_holding = True

    def _run_arrived(self) -> None:
        while self._arrived:
            self._handle(self._arrived.pop(0), sys._getframe())

    def _handle(self, number: int, frame: Any) -> None:
        if self._is_holding:
            self._arrived.append(number)
            return
        self._is_holding = self._is_open  # if the handler raises inside the block, keep deferring signals
        self._handlers[number](number, frame)
        self._is_holding = False


def _set_handler(number: int, handler: Any) -> None:
    """Like ``signal.signal``, but keeps a native handler that was installed over Python's, such as that of ROS."""
    native = ctypes.create_string_buffer(256)
    _sigaction(number, None, native)
    signal.signal(number, handler)
    _sigaction(number, native, None)


class _WatchedExit:
    """A descriptor that gives each ``with`` statement its own ``__exit__`` object.

    Python drops that object however the statement ends, so a weak reference to it detects a skipped ``__exit__``.
    """

    def __get__(self, block: _Block[Any] | None, kind: type) -> Any:
        if block is None:
            return _Block.leave
        leave = functools.partial(_Block.leave, block)
        block.exit_in_use = weakref.ref(leave)
        return leave


class _Block(Generic[_Yielded]):
    __exit__ = _WatchedExit()
    exit_in_use: Callable[[], object] | None = None

    def __init__(self, steps: Generator[_Yielded, None, None]) -> None:
        self._steps = steps

    def __enter__(self) -> _Yielded:
        if self.exit_in_use is not None and (leave := self.exit_in_use()) is not None:
            self._watch: object = weakref.ref(leave, self._abandon)
            del leave  # a traceback would keep it alive
        for yielded in self._steps:
            return yielded
        raise RuntimeError("This block has been entered before. Call the function again for each `with` line.")

    def leave(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            next(self._steps, None)
        else:
            try:
                self._steps.throw(error := error or kind())
            except BaseException as raised:
                if error not in (raised, raised.__cause__):  # a generator turns StopIteration into another error
                    raise
                error.__traceback__ = traceback
        self._watch = None

    def _abandon(self, _: object) -> None:
        self._steps.close()


def with_block(
    generator: Callable[_Arguments, Generator[_Yielded, None, None]],
) -> Callable[_Arguments, contextlib.AbstractContextManager[_Yielded, None]]:
    """Like ``contextlib.contextmanager``, but also cleans up if Ctrl-C interrupts ``__enter__`` or ``__exit__``.

    With ``contextmanager``, the block would stay open as long as anything references the exception, as a notebook does.
    """

    @functools.wraps(generator)
    def begin(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Any:
        return _Block(generator(*arguments, **keywords))

    return begin
