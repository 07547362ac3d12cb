"""Subscribes to the CUDA driver's calls through CUPTI, and identifies the library that made each call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ovrtx_device.gpus._drivers.cuda import load_driver
from ovrtx_device.testing._checker.driver_queue import FROM_THE_DRIVER, MOST_NUMBERS

_DRIVER_API = 1  # CUPTI_CB_DOMAIN_DRIVER_API
_HAS_A_SUBSCRIBER = (33, 39)  # CUPTI_ERROR_MAX_LIMIT_REACHED, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
_CUDA_ITSELF = re.compile(r"lib(cuda|cupti|cudart)[.-]")
_LIBRARIES = {
    "ovstage": r"^/ovstage/|/ovstage/bin/|/libovstage[^/]*$",
    "ovrtx": r"^/ovrtx/|/ovrtx/bin/|/libovrtx[^/]*$",
    "torch's allocator": r"/libc10[^/]*$",
    "torch": r"/libtorch[^/]*$",
    "NCCL": r"/libnccl[^/]*$",
    "JAX": r"/(jax_plugins|jax_cuda\w+|jaxlib)/",
    "cuda.bindings": r"/cuda/(bindings|core)/",
    "CuPy": r"/cupy\w*/",
    "Triton": r"/triton/|triton_launcher[^/]*$|/cuda_utils\.[^/]*$",
}


class CannotListen(Exception):
    """Raised if the driver cannot be watched. The message completes "The CUDA driver was not watched, because ..."."""


class Cupti:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise CannotListen("that needs Linux")
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            self._cupti = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
        except (ImportError, OSError, RuntimeError, ValueError):
            raise CannotListen("CUPTI was not found. Install ovrtx-device[cupti]") from None
        try:
            self.driver: Any = load_driver()
        except OSError:
            raise CannotListen("there is none") from None
        if not all(hasattr(self.driver, name) for name in FROM_THE_DRIVER):
            raise CannotListen("it is older than CUDA 12.4")

    def names(self) -> dict[int, str]:
        """The driver's functions, by CUPTI's number for each."""
        name, get_name = ctypes.c_char_p(), self._cupti.cuptiGetCallbackName
        known = (number for number in range(1, MOST_NUMBERS) if not get_name(_DRIVER_API, number, ctypes.byref(name)))
        return {number: (name.value or b"").decode() for number in known}

    @contextlib.contextmanager
    def subscribed(self, callback: int, numbers: list[int]) -> Iterator[None]:
        subscriber = ctypes.c_void_p()
        self._call(self._cupti.cuptiSubscribe, ctypes.byref(subscriber), ctypes.c_void_p(callback), None)
        try:
            for number in numbers:
                self._call(self._cupti.cuptiEnableCallback, 1, subscriber, _DRIVER_API, number)
            yield
        finally:
            self._cupti.cuptiUnsubscribe(subscriber)

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        if (code := function(*arguments)) in _HAS_A_SUBSCRIBER:
            raise CannotListen("a profiler was using CUPTI")
        if code:
            name = ctypes.c_char_p()
            self._cupti.cuptiGetResultString(code, ctypes.byref(name))
            raise CannotListen(f"CUPTI failed with {(name.value or b'an error').decode()} ({code})")


@functools.lru_cache(4096)
def caller_in(stack: bytes) -> str:
    """The library that called CUDA, given the return addresses of a call."""
    found = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the file's path
    for address in memoryview(stack).cast("Q"):
        path = os.fsdecode(found[0] or b"") if ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found) else ""
        if path and not _CUDA_ITSELF.match(os.path.basename(path)):
            return library_at(path)
    return "another library"


def library_at(path: str) -> str:
    inside_its_package = re.sub(r".*-packages(?=/)", "", os.path.normpath(path))
    known = (name for name, pattern in _LIBRARIES.items() if re.search(pattern, inside_its_package))
    return next(known, os.path.basename(path).partition(".")[0])
