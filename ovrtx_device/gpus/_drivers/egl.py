"""List EGL's devices, in the order that GL libraries use for device indices. No display is opened."""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

LIBRARY = "libEGL.dll" if sys.platform == "win32" else "libEGL.so.1"
_EXTENSIONS, _RENDERER, _DEVICE_UUID, _CUDA_DEVICE, _DRM_DEVICE_FILE = 0x3055, 0x335F, 0x335C, 0x323A, 0x3233
_DRM_NODES = "/sys/class/drm"


class Egl:
    """EGL's device queries. They are extensions, so they are not exported and need ``eglGetProcAddress``."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._library.eglGetProcAddress.restype = c_void_p

    def devices(self) -> list[int]:
        query, count = self._function("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p), c_int()
        query(0, None, byref(count))
        handles = (c_void_p * count.value)()
        if handles and not query(len(handles), handles, byref(count)):
            raise RuntimeError(f"eglQueryDevicesEXT failed with error {self._library.eglGetError():#x}")
        return [handle or 0 for handle in handles[: count.value]]

    def text(self, device: int, name: int) -> str:
        answer: bytes | None = self._function("eglQueryDeviceStringEXT", c_char_p, c_void_p, c_int)(device, name)
        return (answer or b"").decode(errors="replace")

    def uuid(self, device: int) -> str | None:
        query = self._function("eglQueryDeviceBinaryEXT", c_uint, c_void_p, c_int, c_int, c_void_p, c_void_p)
        uuid = ctypes.create_string_buffer(16)
        return uuid.raw.hex() if query(device, _DEVICE_UUID, 16, uuid, byref(c_int())) and any(uuid.raw) else None

    def cuda_ordinal(self, device: int) -> int | None:
        query = self._function("eglQueryDeviceAttribEXT", c_uint, c_void_p, c_int, c_void_p)
        ordinal = ctypes.c_ssize_t(-1)
        return ordinal.value if query(device, _CUDA_DEVICE, byref(ordinal)) and ordinal.value >= 0 else None

    def _function(self, name: str, *types: Any) -> Any:
        if not (address := self._library.eglGetProcAddress(name.encode())):
            raise RuntimeError(f"no EGL driver offers {name}")
        return ctypes.CFUNCTYPE(*types)(address)


def probe() -> dict[str, Any]:
    egl = Egl()
    return {"entries": [_entry(egl, index, device) for index, device in enumerate(egl.devices())]}


def _entry(egl: Egl, index: int, device: int) -> dict[str, Any]:
    extensions = egl.text(device, _EXTENSIONS).split()
    software, nvidia = "EGL_MESA_device_software" in extensions, "EGL_NV_device_cuda" in extensions
    name = egl.text(device, _RENDERER) if "EGL_EXT_device_query_name" in extensions else ""
    uuid = egl.uuid(device) if "EGL_EXT_device_persistent_id" in extensions else None
    node = egl.text(device, _DRM_DEVICE_FILE) if "EGL_EXT_device_drm" in extensions else ""
    return {
        "index": index,
        "name": name or ("Mesa software renderer" if software else node),
        "uuid": uuid,
        "pci": _pci_address(node),
        # This query may initialize CUDA, which is slow, so make it only if there is no UUID.
        "cuda": egl.cuda_ordinal(device) if nvidia and uuid is None else None,
        "software": software,
        "nvidia": nvidia,
    }


def _pci_address(node: str) -> str | None:
    link = os.path.join(_DRM_NODES, os.path.basename(node), "device")
    return os.path.basename(os.path.realpath(link)) if node and os.path.exists(link) else None
