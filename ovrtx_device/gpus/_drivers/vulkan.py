"""List the Vulkan loader's physical devices. No logical device is created."""

import ctypes
import sys
from ctypes import Structure, byref, c_char, c_ubyte, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

_VERSION_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_INCOMPATIBLE_DRIVER, _CPU, _NVIDIA = -9, 4, 0x10DE


class _Header(Structure):
    _fields_: ClassVar[Any] = (("type", c_uint32), ("next", c_void_p))


class _Application(_Header):
    _fields_ = (
        ("name", c_void_p),
        ("version", c_uint32),
        ("engine", c_void_p),
        ("engine_version", c_uint32),
        ("api", c_uint32),
    )


class _Instance(_Header):
    _fields_ = (("flags", c_uint32), ("application", c_void_p), ("no_layers_or_extensions", c_uint64 * 4))


class _Properties(_Header):
    _fields_ = (
        ("versions", c_uint32 * 2),
        ("vendor", c_uint32),
        ("model", c_uint32),
        ("kind", c_uint32),
        ("name", c_char * 256),
        ("rest", c_uint64 * 128),  # padding that covers the cache UUID, limits and sparse properties
    )


class _Identity(_Header):
    _fields_ = (("uuid", c_ubyte * 16), ("rest", c_uint64 * 4))


def probe() -> dict[str, Any]:
    vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application = _Application(_APPLICATION_INFO, api=_VERSION_1_1)
    request = _Instance(_INSTANCE_CREATE_INFO, application=ctypes.addressof(application))
    instance, count = c_void_p(), c_uint32()
    if (result := vulkan.vkCreateInstance(byref(request), None, byref(instance))) == _INCOMPATIBLE_DRIVER:
        return {"entries": []}  # the loader works, and found no driver
    _check("vkCreateInstance", result)
    _check("vkEnumeratePhysicalDevices", vulkan.vkEnumeratePhysicalDevices(instance, byref(count), None))
    handles = (c_void_p * count.value)()
    _check("vkEnumeratePhysicalDevices", vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles))
    entries = []
    for index, handle in enumerate(handles[: count.value]):
        identity = _Identity(_ID_PROPERTIES)
        properties = _Properties(_PROPERTIES_2, ctypes.addressof(identity))
        vulkan.vkGetPhysicalDeviceProperties2(c_void_p(handle), byref(properties))
        entries.append(
            {
                "index": index,
                "name": properties.name.decode(errors="replace"),
                "uuid": bytes(identity.uuid).hex() if any(identity.uuid) else None,
                "software": properties.kind == _CPU,
                "nvidia": properties.vendor == _NVIDIA,
            }
        )
    return {"entries": entries}


def _check(function: str, result: int) -> None:
    if result < 0:
        raise RuntimeError(f"{function} returned VkResult {result}")
