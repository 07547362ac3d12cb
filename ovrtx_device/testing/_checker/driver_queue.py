"""Compiles ``driver_queue.cpp``, and reads the queue that it fills with the CUDA driver's calls."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from warp._src import build, context

IN_OPERATOR, WHOLLY = 1, 2
"""Bits that mute a thread. ``IN_OPERATOR`` omits only GPU work, which the torch hook describes more exactly."""
INSIDE_A_STRUCT = 1 << 63
"""Marks an address that was found inside a larger kernel argument, and may be a stale value in an unused field."""
HOST_FUNCTION_REACHED = 0
"""The number of the only entry that is not a driver call. It says that a stream has reached a host function."""

FIELDS = "stream event graph node other target source size flags kernel parameters extra".split()  # noqa: SIM905
_FROM_LIBC = ("calloc", "free", "backtrace")
_FROM_PYTHON = (
    *("PyThread_get_thread_ident", "PyThread_tss_get", "PyThread_tss_set", "PyThread_start_new_thread"),
    *("Py_AddPendingCall", "PyGILState_Ensure", "PyGILState_Release", "PyObject_CallNoArgs", "Py_DecRef"),
    "PyErr_Clear",
)
FROM_THE_DRIVER = (
    *("cuCtxGetDevice", "cuStreamIsCapturing", "cuStreamGetFlags", "cuLaunchHostFunc", "cuFuncGetParamInfo"),
    "cuKernelGetParamInfo",
)
MOST_NUMBERS = 2048


class Kind(enum.IntEnum):
    ORDER = 0
    WORK = 1
    HOST_FUNCTION = 2
    CAPTURE = 3
    """The call is queued even if it fails, since a failed capture has ended too."""


class Layout(ctypes.Structure):
    """Where the callback finds each of ``FIELDS`` among a call's parameters."""

    _fields_ = (
        *((name, ctypes.c_int8 * len(FIELDS)) for name in ("parameter", "member")),
        *((name, ctypes.c_int8) for name in ("kind", "is_per_thread")),
    )


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("earlier", "number", "thread", "muted")),
        *((name, ctypes.c_int) for name in ("result", "gpu", "stream_flags", "address_count")),
        *((name, ctypes.c_uint64) for name in FIELDS),
        ("stack", ctypes.c_uint64 * 16),
        ("kernel_name", ctypes.c_char * 96),
        ("addresses", ctypes.c_uint64 * 128),
    )


class _Queue(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("latest", "length", "lost", "is_open", "main_thread")),
        *((name, ctypes.c_uint64) for name in ("main_is_asked", "helper_is_running", "lowest_address")),
        ("reader", ctypes.py_object),
        *((name, ctypes.c_void_p) for name in ("muted_key", *_FROM_LIBC, *_FROM_PYTHON, *FROM_THE_DRIVER)),
        ("layouts", Layout * MOST_NUMBERS),
    )


class DriverQueue:
    """The process's only queue. Its code is never unloaded, since a callback or a host function may still run."""

    def __init__(self) -> None:
        find, libc = _compile(), ctypes.CDLL(None)
        self.callback = find(b"on_driver_call")
        self.mute = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(find(b"mute"))
        self.unmute = ctypes.PYFUNCTYPE(None, ctypes.c_uint64)(find(b"unmute"))
        self._take = ctypes.PYFUNCTYPE(ctypes.c_void_p)(find(b"take_calls"))
        self._free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", libc))
        self._read: Callable[[], None] = lambda: None
        self.shared = shared = _Queue.from_address(ctypes.PYFUNCTYPE(ctypes.c_void_p)(find(b"the_queue"))())
        shared.reader, shared.lowest_address = self.read, 1 << 32
        shared.muted_key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
        ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(shared.muted_key))
        self._link(libc, _FROM_LIBC)
        self._link(ctypes.pythonapi, _FROM_PYTHON)
        libc.backtrace((ctypes.c_void_p * 1)(), 1)  # its first call loads a library, which a callback must not do
        os.register_at_fork(after_in_child=self._forked)

    def open(self, driver: Any, layouts: Mapping[int, Layout], read: Callable[[], None]) -> None:
        """Python calls ``read`` soon after work has been queued, on the main thread or on a short-lived one."""
        self._link(driver, FROM_THE_DRIVER)
        for number, layout in layouts.items():
            self.shared.layouts[number] = layout
        self.take()
        self._read, self.shared.main_thread = read, threading.main_thread().ident
        self.shared.lost, self.shared.is_open = 0, 1

    def close(self) -> None:
        """Stop queueing calls. The caller must not hold any lock that ``read`` takes."""
        self.shared.is_open, self._read = 0, lambda: None
        while self.shared.helper_is_running:  # that thread must not take the GIL while Python shuts down
            time.sleep(0.001)

    def read(self) -> None:
        self._read()

    def take(self) -> list[Call]:
        """Remove and return the queued calls, in the order in which they returned."""
        calls, address = [], self._take()
        while address:
            calls.append(Call.from_buffer_copy(Call.from_address(address)))
            self._free(address)
            address = calls[-1].earlier
        return calls[::-1]

    def _link(self, library: Any, names: tuple[str, ...]) -> None:
        for name in names:
            setattr(self.shared, name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)

    def _forked(self) -> None:
        self.shared.main_thread, self.shared.helper_is_running = threading.get_ident(), 0


driver_queue = functools.cache(DriverQueue)


def _compile() -> Callable[[bytes], int]:
    """Compile the callback, and return a function that looks up the address of a symbol in it.

    This uses Warp's Clang without initializing Warp, which would initialize CUDA.
    """
    folder, module = Path(build.warp_home, "bin"), b"ovrtx_device_driver_queue"
    llvm = ctypes.CDLL(str(folder / "warp-clang.so"))
    if context.runtime is None and hasattr(llvm, "wp_llvm_set_cpu_block_runtime"):  # needed to load any module
        get_api = ctypes.CFUNCTYPE(ctypes.c_void_p)(("wp_cpu_block_runtime_get_api", ctypes.CDLL(f"{folder}/warp.so")))
        llvm.wp_llvm_set_cpu_block_runtime(ctypes.c_void_p(get_api()))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(context, "runtime", context.runtime or SimpleNamespace(llvm=llvm)),
    ):
        compiled = os.path.join(scratch, "driver_queue.o")
        build.build_cpu(compiled, str(Path(__file__).with_suffix(".cpp")), extra_flags="-fno-builtin")
        if llvm.wp_load_obj(os.fsencode(compiled), module, False):
            raise RuntimeError("Warp could not load the callback")
    return functools.partial(ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(("wp_lookup", llvm)), module)
