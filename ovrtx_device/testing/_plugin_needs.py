"""Whether the thing that a marker names is here. There are three answers, and only "absent" may become a skip.

Each check returns ``None`` if the thing works, returns the reason if it is known to be absent, and raises otherwise.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import importlib
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import warp as wp

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


def _load(linux_name: str, other_name: str) -> ctypes.CDLL | None:
    """A system library, or ``None`` if it is not installed. One that is installed and does not load raises."""
    if sys.platform != "linux":
        path = ctypes.util.find_library(other_name)
        return None if path is None else ctypes.CDLL(path)
    try:
        return ctypes.CDLL(linux_name)
    except OSError as error:
        # The loader names the file it missed, which may be a dependency of a library that is there.
        if str(error).startswith(f"{linux_name}: ") and "No such file" in str(error):
            return None
        raise


def _gpus(wanted: int) -> str | None:
    driver = _load("libcuda.so.1", "nvcuda")
    if driver is None:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    if status == _CUDA_ERROR_STUB_LIBRARY:
        return "no NVIDIA driver is installed, only the CUDA toolkit's stub of one"
    if status not in (0, _CUDA_ERROR_NO_DEVICE):
        raise RuntimeError(f"Expected the NVIDIA driver to start, found CUDA error {status}.")
    if count.value < wanted:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        masked = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}"
        return f"the NVIDIA driver shows {'only one' if count.value else 'no'} GPU{masked}"
    usable = sum(gpu.is_primary for gpu in wp.get_cuda_devices())
    if usable < wanted:
        raise RuntimeError(
            f"Expected Warp to use the {count.value} GPU(s) that the driver shows, found that it has {usable}. "
            f"Warp is built for CUDA {wp.get_cuda_toolkit_version()}; the driver has {wp.get_cuda_driver_version()}."
        )
    return None


def _egl() -> str | None:
    return "libEGL is not installed" if _load("libEGL.so.1", "libEGL") is None else None


def _package(name: str) -> str | None:
    # importlib.util.find_spec would answer from sys.modules, where a test may have put a double.
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if any(spec and spec.origin for spec in specs):  # a bare folder of that name has no origin
        importlib.import_module(name)
        return None
    if any(importlib.metadata.distributions(name=name)):
        raise ImportError(f"The package {name} is recorded as installed, but its module is missing. Reinstall it.")
    return f"{name} is not installed"


@dataclass(frozen=True)
class Need:
    marker: str
    what: str
    check: Callable[[], str | None]

    @property
    def option(self) -> str:
        return f"--require-{self.marker.replace('_', '-')}"


NEEDS = (
    Need("gpu", "an NVIDIA GPU", partial(_gpus, 1)),
    Need("multi_gpu", "two or more NVIDIA GPUs", partial(_gpus, 2)),
    Need("ovrtx", "the ovrtx package", partial(_package, "ovrtx")),
    Need("ovstage", "the ovstage package", partial(_package, "ovstage")),
    Need("torch", "the torch package", partial(_package, "torch")),
    Need("egl", "libEGL", _egl),
)


@dataclass(frozen=True)
class Unmet:
    """Why a test cannot run, and whether that fails it."""

    message: str
    fails: bool


_FINDINGS = pytest.StashKey[dict[str, Unmet | None]]()


def unmet_need(item: pytest.Item) -> Unmet | None:
    """What stops ``item``; a failure comes before a skip. Each thing is looked for once in a run, when first needed."""
    findings = item.config.stash.setdefault(_FINDINGS, {})
    unmet = []
    for need in NEEDS:
        if item.get_closest_marker(need.marker):
            if need.marker not in findings:
                findings[need.marker] = _look_for(need, required=item.config.getoption(need.option))
            if finding := findings[need.marker]:
                unmet.append(finding)
    return max(unmet, key=lambda finding: finding.fails, default=None)


def _look_for(need: Need, required: bool) -> Unmet | None:
    try:
        absent = need.check()
    except (Exception, SystemExit):
        return Unmet(
            f"This test needs {need.what}, which is not absent but broken. Repair it (`ovrtx-device doctor` may "
            f'help), or leave these tests out with -m "not {need.marker}".\n\n{traceback.format_exc()}',
            fails=True,
        )
    if absent is None:
        return None
    if required:
        return Unmet(f"Expected {need.what}, because of {need.option}; found that {absent}.", fails=True)
    return Unmet(f"{need.marker}: {absent}", fails=False)
