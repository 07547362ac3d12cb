"""Resolves a device name, index or UUID to a Warp device, and gets the handle of its current stream."""

from __future__ import annotations

import operator
import os
import re
from typing import Any

import warp as wp

from ovrtx_device._core.device import adapt, handle_of, is_warp_device
from ovrtx_device.typing import DeviceLike

_UUID = re.compile(r"(?:gpu-|mig-)([0-9a-f][0-9a-f-]*)|([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})")
_FORMS = '"cuda", "cuda:1", "cpu", a GPU index, a GPU UUID, or a torch or Warp device'


def resolve_device(device: DeviceLike) -> wp.Device:
    """Turn a description of a device into the Warp device. Call it once and keep the result.

    Args:
        device: ``"cuda"``, ``"cuda:1"``, ``"cpu"``, a CUDA index, a GPU UUID (or an unambiguous prefix of one, with
            its ``GPU-`` prefix), or a torch or Warp device. A bare ``"cuda"`` is Warp's current CUDA device.

    Raises:
        TypeError: ``device`` is ``None`` or of another type.
        ValueError: There is no such device. The message lists those that exist.

    Example:
        >>> from ovrtx_device import resolve_device
        >>> resolve_device("CPU").is_cuda
        False
    """
    name = _warp_name(device)
    try:
        resolved = wp.get_device(name)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"There is no device {device!r}. {_describe_available_devices()}") from error
    if is_warp_device(resolved) and resolved.is_cuda and not resolved.is_primary:
        raise ValueError(
            f"The device {resolved} wraps a CUDA context that is not its GPU's primary one. Tensors shared through "
            f"DLPack always belong to the primary context: use 'cuda:{resolved.ordinal}'."
        )
    return resolved


def stream_handle(device: wp.Device) -> int | None:
    """The handle of the current stream of ``device``, in the form that ovrtx and ovstage take; ``None`` on the CPU.

    Warp's handle for the default stream is 0 or ``None``. Both libraries read that as "do not synchronize", so this
    returns 1, CUDA's explicit handle for the default stream. Does not block. The handle is right only until the current
    stream changes, so call this at each use.

    Raises:
        TypeError: ``device`` has not been resolved.

    Example:
        >>> from ovrtx_device import resolve_device, stream_handle
        >>> print(stream_handle(resolve_device("cpu")))
        None
    """
    return handle_of(adapt(device).current_stream())


def is_bare_cuda(device: object) -> bool:
    """Whether ``device`` asks for a GPU without saying which."""
    return (isinstance(device, str) or _is_torch_device(device)) and str(device).strip().lower() == "cuda"


def _is_torch_device(device: object) -> bool:
    return type(device).__module__ == "torch" and type(device).__name__ == "device"


def _warp_name(device: Any) -> Any:
    """The argument for ``wp.get_device``. A bare "cuda" is passed on unchanged, so that Warp chooses the GPU."""
    if _is_torch_device(device):
        device = str(device)
    if isinstance(device, str):
        text = device.strip().lower()
        if index := re.fullmatch(r"(?:cuda\s*:\s*)?([0-9]+)", text):
            return f"cuda:{int(index[1])}"
        if uuid := _UUID.fullmatch(text):
            return _with_uuid(device, (uuid[1] or uuid[2]).replace("-", ""))
        return {"cuda": "cuda", "cpu": "cpu", "cpu:0": "cpu"}.get(text, device)
    if hasattr(device, "ordinal"):
        return adapt(device).device
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return f"cuda:{operator.index(device)}"
    why = " None could mean GPU 0 or the CPU, so name the one you want." if device is None else ""
    raise TypeError(f"Expected {_FORMS}; found {device!r}.{why}")


def _with_uuid(typed: str, digits: str) -> wp.Device:
    gpus = [gpu for gpu in wp.get_cuda_devices() if gpu.is_primary]
    matches = [gpu for gpu in gpus if gpu.uuid[4:].replace("-", "").startswith(digits)]
    if len(matches) != 1:
        raise ValueError(
            f"Expected one GPU with the UUID {typed!r}, found {len(matches)}. {_describe_available_devices()}"
        )
    return matches[0]


def _describe_available_devices() -> str:
    gpus = wp.get_cuda_devices()
    listed = ", ".join(["cpu", *(f"{gpu} ({gpu.name}, {gpu.uuid})" for gpu in gpus)])
    parts = [f"Warp has: {listed}."]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None:
        parts.append(f"CUDA_VISIBLE_DEVICES={mask!r} hides the GPUs that it leaves out and numbers the rest from 0.")
    if not gpus:
        parts.append(f"{_why_no_cuda()} Run `ovrtx-device doctor` for details.")
    parts.append(f"Pass {_FORMS}.")
    return " ".join(parts)


def _why_no_cuda() -> str:
    driver, toolkit = wp.get_cuda_driver_version(), wp.get_cuda_toolkit_version()
    if not toolkit:
        return "This build of Warp has no CUDA support."
    if not driver:
        return "No working NVIDIA driver was found."
    if driver[0] < toolkit[0]:
        return f"This Warp needs a CUDA {toolkit[0]} driver, and the installed one supports {driver[0]}.{driver[1]}."
    return "The NVIDIA driver shows this process no GPU."
