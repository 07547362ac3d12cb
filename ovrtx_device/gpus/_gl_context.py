"""Check which GPU the current OpenGL context is on. Only GL queries are used, so EGL, GLX and WGL all work."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

import warp as wp

from ovrtx_device._core.errors import DeviceMismatchError
from ovrtx_device.gpus import _survey
from ovrtx_device.gpus._identity import entry_of, mig_parent_uuid

_VENDOR, _RENDERER, _VERSION, _EXTENSIONS, _NUM_EXTENSIONS = 0x1F00, 0x1F01, 0x1F02, 0x1F03, 0x821D
_NUM_DEVICE_UUIDS, _DEVICE_UUID = 0x9596, 0x9597
_LOADERS = (
    (("opengl32.dll", "wglGetProcAddress"),)
    if sys.platform == "win32"
    else (("libEGL.so.1", "eglGetProcAddress"), ("libGL.so.1", "glXGetProcAddressARB"))
)


@dataclass(frozen=True)
class GlContext:
    vendor: str
    renderer: str
    uuids: tuple[str | None, ...]


def check_gl_context(device: wp.Device) -> None:
    """Raise unless this thread's current OpenGL context is on ``device``. Call it before registering a GL buffer.

    Changes no GL state, uses no stream and creates no CUDA context.

    Raises:
        DeviceMismatchError: The context is on another GPU, or in a software renderer.
        RuntimeError: No context is current, or its driver does not report which GPU the context is on.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import gpus
        >>> def register(buffer, device):
        ...     gpus.check_gl_context(device)
        ...     return wp.RegisteredGLBuffer(buffer, device, fallback_to_copy=False)
    """
    target, context = entry_of(device), current_context()
    if context is None:
        raise RuntimeError("No OpenGL context is current on this thread. Create one, or make it current, first.")
    if target.uuid in context.uuids:
        return
    if not context.uuids and "NVIDIA" in context.vendor:
        raise RuntimeError(
            f"The OpenGL context on {context.renderer} cannot report which GPU it is on, because it lacks "
            "GL_EXT_memory_object. Update the NVIDIA driver."
        )
    parent = mig_parent_uuid(target, _survey.survey(("nvml",))) if " MIG " in target.name else None
    if parent is None or parent not in context.uuids:
        found = ", ".join([context.renderer, *filter(None, context.uuids)])
        raise DeviceMismatchError(
            f"Expected the OpenGL context on {device} ({target.name}, {target.uuid}), found it on {found}. Apply "
            "graphics_environment(device) before importing the GL library. A window's context stays on the GPU that "
            "drives the display: use that GPU for Warp too."
        )


def current_context() -> GlContext | None:
    for name, lookup in _LOADERS:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        if context := _describe(_functions(library, lookup)):
            return context
    return None


def _functions(library: ctypes.CDLL, lookup: str) -> Callable[..., Any]:
    address_of = getattr(library, lookup)
    address_of.restype = c_void_p

    def function(name: str, *types: Any) -> Any:
        # wglGetProcAddress finds only the functions added after OpenGL 1.1. The library exports the older ones.
        exported = getattr(library, name, None)
        address = ctypes.cast(exported, c_void_p).value if exported else address_of(name.encode())
        return ctypes.CFUNCTYPE(*types)(address) if address else lambda *arguments: None

    return function


def _describe(function: Callable[..., Any]) -> GlContext | None:
    """Describe the current context. Only supported queries are made, because any other would set a GL error."""

    def text(name: int) -> str:
        return bytes(function("glGetString", c_char_p, c_uint)(name) or b"").decode(errors="replace")

    def up_to(name: int) -> range:
        count = c_int()
        function("glGetIntegerv", None, c_uint, c_void_p)(name, ctypes.byref(count))
        return range(count.value)

    def uuid(index: int) -> str | None:
        data = ctypes.create_string_buffer(16)
        function("glGetUnsignedBytei_vEXT", None, c_uint, c_uint, c_void_p)(_DEVICE_UUID, index, data)
        return _survey.uuid_text(data.raw.hex())

    if not (version := text(_VERSION)):
        return None
    if version.startswith(("1.", "2.", "OpenGL ES")):
        extensions = text(_EXTENSIONS).encode().split()
    else:
        extension = function("glGetStringi", c_char_p, c_uint, c_uint)
        extensions = [extension(_EXTENSIONS, index) for index in up_to(_NUM_EXTENSIONS)]
    answers = b"GL_EXT_memory_object" in extensions or b"GL_EXT_semaphore" in extensions
    return GlContext(text(_VENDOR), text(_RENDERER), tuple(map(uuid, up_to(_NUM_DEVICE_UUIDS))) if answers else ())
