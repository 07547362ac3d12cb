"""Compute the environment variables that make OpenGL libraries render on a chosen GPU."""

from __future__ import annotations

import importlib.metadata
import os
import sys

import warp as wp

from ovrtx_device._core.errors import warn_caller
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
    """Return the variables that make pyglet, MuJoCo, dm_control and pyrender render with headless EGL on ``device``.

    This does not change the environment. Pass the result to ``os.environ.update`` before importing those libraries, or
    to a child process. Like ``identify``, it blocks while it queries the drivers, and creates no CUDA context.

    Warns:
        RuntimeWarning: One of those libraries has already read other values, so it is too late for this process;
            MuJoCo and dm_control or robosuite need different values of ``MUJOCO_EGL_DEVICE_ID``; or robosuite will
            reject that variable's value because it does not appear in ``CUDA_VISIBLE_DEVICES``.

    Raises:
        RuntimeError: EGL does not list the GPU. The message gives the cause.
        ValueError: ``device`` is the CPU.

    Example:
        >>> import os, subprocess
        >>> from ovrtx_device import gpus
        >>> def run_on(device, command):
        ...     subprocess.run(command, env=os.environ | gpus.graphics_environment(device), check=True)
    """
    gpu = locate(entry_of(device), _survey.survey(("cuda", "nvml", "egl")), known_in="cuda")
    if gpu.egl is None:
        raise RuntimeError(
            f"EGL does not list {device} ({gpu.name}, {gpu.uuid}). {gpu.missing['egl']} "
            "`ovrtx-device doctor` says how to fix it."
        )
    variables = {
        "PYGLET_HEADLESS": "1",
        "PYGLET_HEADLESS_DEVICE": str(gpu.egl),
        "MUJOCO_GL": "egl",
        "MUJOCO_EGL_DEVICE_ID": str(_mujoco_device_id(device.ordinal, gpu.egl)),
        "PYOPENGL_PLATFORM": "egl",
        "EGL_DEVICE_ID": str(gpu.egl),
    }
    if late := _other_values_already_read(variables):
        warn_caller(
            f"It is too late to pin this process to {device} through the environment: {'; '.join(late)}. Set the "
            f"variables before those imports, or start the program with `ovrtx-device run --device {device} -- ...`."
        )
    mask, index = os.environ.get("CUDA_VISIBLE_DEVICES"), variables["MUJOCO_EGL_DEVICE_ID"]
    # robosuite checks for the index as a substring of CUDA_VISIBLE_DEVICES, and only when it is first imported.
    if mask and index not in mask and "robosuite" not in sys.modules and installed_version("robosuite"):
        warn_caller(
            f"`import robosuite` will fail: it needs MUJOCO_EGL_DEVICE_ID to appear in CUDA_VISIBLE_DEVICES={mask!r}, "
            f"but {device} is EGL device {index}. Set MUJOCO_EGL_DEVICE_ID after importing robosuite, or unset "
            "CUDA_VISIBLE_DEVICES."
        )
    return variables


def installed_version(distribution: str) -> str | None:
    """Return a package's version without importing it, or ``None`` if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mujoco_device_id(ordinal: int, egl: int) -> int:
    """MuJoCo 3, dm_control and robosuite read MUJOCO_EGL_DEVICE_ID as an EGL index, and MuJoCo 4 as a CUDA one."""
    major = (installed_version("mujoco") or "0").partition(".")[0]
    if not major.isdecimal() or int(major) < 4:
        return egl
    # If CUDA_VISIBLE_DEVICES is a permutation of 0 to n, MuJoCo 4 maps the value through it a second time. Apply the
    # inverse permutation to cancel that.
    parts = [part.strip() for part in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if part.strip()]
    order = [int(part) if part.isdecimal() else -1 for part in parts]
    value = order.index(ordinal) if ordinal in order and sorted(order) == list(range(len(order))) else ordinal
    library = next(filter(installed_version, ("dm_control", "robosuite")), None)
    if value == egl or library is None:
        return value
    warn_caller(
        f"{library} needs MUJOCO_EGL_DEVICE_ID={egl} for this GPU, and MuJoCo's own renderer needs {value}. "
        f"The returned value is {egl}: change it to {value} if you render with mujoco.Renderer."
    )
    return egl


def _other_values_already_read(wanted: dict[str, str]) -> list[str]:
    read = [(library, name) for module, library, name in _READ_AT_IMPORT if module in sys.modules]
    if getattr(sys.modules.get("mujoco.egl"), "EGL_DISPLAY", None) is not None:  # set by the first context
        read.append(("MuJoCo", "MUJOCO_EGL_DEVICE_ID"))
    late = [f"{library} has already read {name}" for library, name in read if os.environ.get(name) != wanted[name]]
    options = getattr(sys.modules.get("pyglet"), "options", None)
    if options and not (options["headless"] and str(options["headless_device"]) == wanted["PYGLET_HEADLESS_DEVICE"]):
        late.append("pyglet has already read PYGLET_HEADLESS and PYGLET_HEADLESS_DEVICE")
    return late
