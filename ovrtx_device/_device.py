"""Which GPU and which stream: every device id and stream handle that leaves the library is made here.

This file is also the one seam for users' hand-made mocks. A stand-in device may have only ``ordinal`` or only
``stream.cuda_stream``; the checks that need a true ``wp.Device`` ask ``is_real`` and pass over anything else.
"""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import warp as wp

from ovrtx_device._errors import DeviceMismatchError

_UUID = re.compile(r"(?:gpu-|mig-)([0-9a-f][0-9a-f-]*)|([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})")
_T = TypeVar("_T")
_NO_SCOPE = contextlib.nullcontext()
_FORMS = '"cuda", "cuda:1", "cpu", a GPU index, a GPU UUID, or a torch or Warp device'


def resolve_device(device: object) -> wp.Device:
    """Turn a description of a device into the Warp device. Call it once and keep the result.

    Args:
        device: ``"cuda"``, ``"cuda:1"``, ``"cpu"``, a CUDA index, a GPU UUID (or an unambiguous start of one, with
            its ``GPU-`` prefix), or a torch or Warp device. A bare ``"cuda"`` is Warp's current CUDA device.

    Raises:
        TypeError: ``device`` is ``None`` or of another type.
        ValueError: There is no such device. The message lists those that exist.
    """
    name = device if is_real(device) else _warp_name(device)
    try:
        resolved = wp.get_device(name)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"There is no device {device!r}. {_what_exists()}") from error
    if is_real(resolved) and resolved.is_cuda and not resolved.is_primary:
        raise ValueError(
            f"Expected a GPU's primary CUDA context, found {resolved}, which wraps another one. Tensors shared through "
            f"DLPack always land on the primary context: use 'cuda:{resolved.ordinal}'."
        )
    return resolved


def stream_handle(device: wp.Device) -> int | None:
    """The stream that is current on ``device`` now, as ovrtx and ovstage spell it; ``None`` on the CPU.

    Warp calls the default stream 0 or ``None``, which both libraries read as "do not synchronise", so it becomes 1.
    Does not block. The value holds until the stream changes: read it at each use.
    """
    require_resolved(device)
    return handle_of(current_stream(device))


def handle_of(stream: wp.Stream | None) -> int | None:
    """The one conversion from a Warp stream to the integer that ovrtx and ovstage take."""
    return None if stream is None else stream.cuda_stream or 1


def is_real(device: object) -> bool:
    """Whether this is a true Warp device rather than a test's stand-in."""
    return issubclass(type(device), wp.Device)  # isinstance would believe MagicMock(spec=wp.Device)


def is_cuda(device: wp.Device) -> bool:
    try:
        return bool(device.is_cuda)
    except AttributeError:
        return getattr(device, "ordinal", 0) != -1


def current_stream(device: wp.Device) -> wp.Stream | None:
    return device.stream if is_cuda(device) else None


def require_resolved(device: object) -> None:
    if not is_real(device) and not any(hasattr(device, name) for name in ("ordinal", "stream", "is_cuda")):
        raise TypeError(
            f"Expected a resolved Warp device, found {device!r}. Call resolve_device(...) once and pass its result, "
            "or pass the mixin's self.warp_device. If you did, check the order of the arguments."
        )


def begin_hand_off(device: wp.Device) -> wp.Stream | None:
    """Check that a hand-off may happen on ``device`` now, and return its current stream."""
    if not is_real(device):
        require_resolved(device)
        return current_stream(device)
    if device.is_capturing:
        raise RuntimeError(
            f"Expected to be called outside a graph capture, found {device} capturing. ovrtx and ovstage calls "
            "cannot be captured: capture only the Warp work (ovrtx_device.graphs does) and hand over afterwards."
        )
    return current_stream(device)


def context_for(device: wp.Device, stream: wp.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """A scope for passing ``stream`` on. To CUDA, "the default stream" is that of whichever GPU is current."""
    if stream is None or stream.cuda_stream or not is_real(device):
        return _NO_SCOPE
    # Not wp.ScopedDevice, which also swaps the default device that all threads share.
    return device.context_guard  # type: ignore[no-any-return]


def stream_after(device: wp.Device, earlier: wp.Stream | None) -> wp.Stream | None:
    """The stream current now, first ordered behind ``earlier`` if that is another one. Does not block."""
    stream = current_stream(device)
    if stream is not earlier and stream is not None and earlier is not None and is_real(device):
        with device.context_guard:  # either may be the default stream: see context_for
            stream.wait_stream(earlier)
    return stream


def finish_stream(device: wp.Device, stream: wp.Stream | None) -> None:
    """Block until the work queued on ``stream`` is done."""
    if stream is not None and is_real(device):
        with context_for(device, stream):
            wp.synchronize_stream(stream)


def require_on(device: wp.Device, found: wp.Device, what: str, fix: str | None = None) -> None:
    """The one device check. Compares by identity, because ``==`` on two devices creates a context on each."""
    if found is device:
        return
    if is_real(device) != is_real(found):
        return  # a stand-in GPU's tensors are real CPU arrays
    if is_real(device) or getattr(found, "ordinal", None) != getattr(device, "ordinal", None):
        fix = (
            fix
            or f"Allocate it with device='{device}', or move it there. With no device=, each library uses its default."
        )
        raise DeviceMismatchError(f"Expected {what} on {device}, found it on {found}. {fix}")


def memory_of(device: wp.Device) -> wp.Device:
    """Where to allocate for ``device``: itself, or the CPU for a stand-in, which has no memory."""
    return device if is_real(device) else wp.get_devices()[0]


def state_of(device: wp.Device, name: str, make: Callable[[], _T]) -> _T:
    """Something of ours that lasts exactly as long as ``device`` does. A device cannot be a dictionary key."""
    attributes = vars(device)
    state: _T = attributes[name] if name in attributes else attributes.setdefault(name, make())
    return state


def has_ended(device: wp.Device) -> bool:
    """Whether this was a simulated GPU whose simulation is over, so that there is nothing left to wait for."""
    return is_real(device) and hasattr(device, "simulation_has_ended")


def is_bare_cuda(device: object) -> bool:
    """Whether ``device`` asks for a GPU without saying which."""
    return (isinstance(device, str) or _is_torch_device(device)) and str(device).strip().lower() == "cuda"


def _is_torch_device(device: object) -> bool:
    return type(device).__module__ == "torch" and type(device).__name__ == "device"


def _warp_name(device: Any) -> Any:
    """What to ask ``wp.get_device`` for. A bare "cuda" stays bare, so that Warp answers and nothing is parsed."""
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
        return device
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return f"cuda:{operator.index(device)}"
    why = " None could mean GPU 0 or the CPU, so name the one you want." if device is None else ""
    raise TypeError(f"Expected {_FORMS}; found {device!r}.{why}")


def _with_uuid(typed: str, digits: str) -> wp.Device:
    gpus = [gpu for gpu in wp.get_cuda_devices() if gpu.is_primary]
    matches = [gpu for gpu in gpus if gpu.uuid[4:].replace("-", "").startswith(digits)]
    if len(matches) != 1:
        raise ValueError(f"Expected one GPU with the UUID {typed!r}, found {len(matches)}. {_what_exists()}")
    return matches[0]


def _what_exists() -> str:
    gpus = wp.get_cuda_devices()
    listed = ", ".join(["cpu", *(f"{gpu} ({gpu.name}, {gpu.uuid})" for gpu in gpus)])
    parts = [f"Warp has: {listed}."]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None:
        parts.append(f"CUDA_VISIBLE_DEVICES={mask!r} hides the GPUs that it leaves out and numbers the rest from 0.")
    if not gpus:
        parts.append(f"{_why_no_cuda()} `ovrtx-device doctor` says more.")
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
