"""Checks whether a marker's requirement works, is absent or is broken. Only an absent one may skip a test.

Each check returns ``None`` if the requirement works, or the reason if it is known to be absent. Otherwise it raises.
"""

from __future__ import annotations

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

from ovrtx_device.gpus._drivers import cuda, egl

_CUDA_ERROR_STUB_LIBRARY = 34


def _is_installed(name: str, load: Callable[[], object]) -> bool:
    """Whether a system library is installed. Raises if it is installed but fails to load."""
    if sys.platform != "linux" and ctypes.util.find_library(name) is None:
        return False
    try:
        load()
    except OSError as error:
        # The loader's error names the missing file, which may be only a dependency of an installed library.
        if str(error).startswith(f"{name}: ") and "No such file" in str(error):
            return False
        raise
    return True


def _gpus(wanted: int) -> str | None:
    if not _is_installed(cuda.LIBRARY, cuda.load_driver):
        return "no NVIDIA driver is installed"
    try:
        count = cuda.count_gpus()
    except cuda.CudaDriverError as error:
        if error.code == _CUDA_ERROR_STUB_LIBRARY:
            return "no NVIDIA driver is installed, only the CUDA toolkit's stub of one"
        raise
    if count < wanted:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        masked = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}"
        return f"the NVIDIA driver shows {'only one' if count else 'no'} GPU{masked}"
    usable = sum(gpu.is_primary for gpu in wp.get_cuda_devices())
    if usable < wanted:
        raise RuntimeError(
            f"The driver shows {count} GPU(s), but Warp can use {usable}. "
            f"Warp is built for CUDA {wp.get_cuda_toolkit_version()}; the driver has {wp.get_cuda_driver_version()}."
        )
    return None


def _egl() -> str | None:
    return None if _is_installed(egl.LIBRARY, partial(ctypes.CDLL, egl.LIBRARY)) else "libEGL is not installed"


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
    """The unmet requirement that stops ``item``, if any.

    One that fails the test takes priority over one that skips it. Each requirement is checked once per run, when it is
    first needed.
    """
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
            f"This test needs {need.what}, which is installed but does not work. Repair it (`ovrtx-device doctor` may "
            f'help), or leave these tests out with -m "not {need.marker}".\n\n{traceback.format_exc()}',
            fails=True,
        )
    if absent is None:
        return None
    if required:
        return Unmet(f"{need.option} makes this test require {need.what}, but {absent}.", fails=True)
    return Unmet(f"{need.marker}: {absent}", fails=False)
