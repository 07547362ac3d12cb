"""The environment variables that put GL libraries on a chosen GPU."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings

import warp as wp

from ovrtx_device.gpus import _survey
from ovrtx_device.gpus._identity import entry_of, locate

# Modules that read a variable once, as they are imported.
_READ_AT_IMPORT = (
    ("mujoco", "MuJoCo", "MUJOCO_GL"),
    ("dm_control._render", "dm_control", "MUJOCO_GL"),
    ("dm_control._render.pyopengl.egl_renderer", "dm_control", "MUJOCO_EGL_DEVICE_ID"),
    ("OpenGL.platform", "PyOpenGL", "PYOPENGL_PLATFORM"),
)


def graphics_environment(device: wp.Device) -> dict[str, str]:
    """The variables that make pyglet, MuJoCo, dm_control and pyrender render headless, through EGL, on ``device``.

    Sets nothing: pass the result to ``os.environ.update`` before importing those libraries, or to a child process.
    Blocks like ``identify``, and creates no CUDA context.

    Warns:
        RuntimeWarning: One of those libraries has already read other values, so it is too late for this process; or
            the installed MuJoCo and dm_control need different values of the variable that they share.

    Raises:
        RuntimeError: EGL does not list the GPU. The message gives the cause.
        ValueError: ``device`` is the CPU.
    """
    gpu = locate(entry_of(device), _survey.survey(("cuda", "nvml", "egl")), known_in="cuda")
    if gpu.egl is None:
        raise RuntimeError(
            f"Expected EGL to list {device} ({gpu.name}, {gpu.uuid}), found no match. {gpu.missing['egl']} "
            "`ovrtx-device doctor` says how to mend it."
        )
    variables = {
        "PYGLET_HEADLESS": "1",
        "PYGLET_HEADLESS_DEVICE": str(gpu.egl),
        "MUJOCO_GL": "egl",
        "MUJOCO_EGL_DEVICE_ID": str(_mujoco_id(device.ordinal, gpu.egl)),
        "PYOPENGL_PLATFORM": "egl",
        "EGL_DEVICE_ID": str(gpu.egl),
    }
    if late := _already_read(variables):
        warnings.warn(
            f"It is too late to pin this process to {device} through the environment: {'; '.join(late)}. Set the "
            f"variables before those imports, or start the program with `ovrtx-device run --device {device} -- ...`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return variables


def installed_version(distribution: str) -> str | None:
    """A package's version, without importing it."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mujoco_id(ordinal: int, egl: int) -> int:
    """MuJoCo 3 and dm_control read MUJOCO_EGL_DEVICE_ID as an EGL index. From 4.0, MuJoCo reads it as a CUDA one."""
    major = (installed_version("mujoco") or "0").partition(".")[0]
    if not major.isdecimal() or int(major) < 4:
        return egl
    # Where the mask only reorders GPUs 0 to n, MuJoCo sends the value through it a second time. Undo that.
    parts = [part.strip() for part in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if part.strip()]
    order = [int(part) if part.isdecimal() else -1 for part in parts]
    value = order.index(ordinal) if ordinal in order and sorted(order) == list(range(len(order))) else ordinal
    if value == egl or installed_version("dm_control") is None:
        return value
    warnings.warn(
        f"dm_control needs MUJOCO_EGL_DEVICE_ID={egl} for this GPU, and MuJoCo's own renderer needs {value}. "
        f"It is given as {egl}: change it to {value} if you render with mujoco.Renderer.",
        RuntimeWarning,
        stacklevel=3,
    )
    return egl


def _already_read(wanted: dict[str, str]) -> list[str]:
    read = [(library, name) for module, library, name in _READ_AT_IMPORT if module in sys.modules]
    if getattr(sys.modules.get("mujoco.egl"), "EGL_DISPLAY", None) is not None:  # set by the first context
        read.append(("MuJoCo", "MUJOCO_EGL_DEVICE_ID"))
    late = [f"{library} has already read {name}" for library, name in read if os.environ.get(name) != wanted[name]]
    options = getattr(sys.modules.get("pyglet"), "options", None)
    if options and not (options["headless"] and str(options["headless_device"]) == wanted["PYGLET_HEADLESS_DEVICE"]):
        late.append("pyglet has already read PYGLET_HEADLESS and PYGLET_HEADLESS_DEVICE")
    return late
