"""Test the NVIDIA-only code paths of the CUDA and EGL probes, against stand-ins made of ctypes callbacks."""

import ctypes
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_ssize_t, c_void_p
from types import SimpleNamespace

import pytest

from ovrtx_device.gpus._drivers import cuda, egl
from ovrtx_device.gpus._survey import Entry, listing_from
from tests.gpus.hosts import Card


def put(address, data):
    ctypes.memmove(address, data, len(data))


def c_function(result, *types):
    """Wraps a body that only fills its arguments, and returns ``result``."""
    return lambda body: CFUNCTYPE(c_int, *types)(lambda *arguments: (body(*arguments), result)[1])


def fake_cuda(monkeypatch, init):
    name = ctypes.c_char_p(b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")
    library = SimpleNamespace(  # it has no call that makes a context
        cuInit=lambda flags: init,
        cuDriverGetVersion=c_function(0, POINTER(c_int))(lambda out: out.__setitem__(0, 12080)),
        cuGetErrorName=c_function(0, c_int, c_void_p)(lambda code, out: put(out, bytes(name))),
        cuDeviceGetCount=c_function(0, POINTER(c_int))(lambda out: out.__setitem__(0, 2)),
        cuDeviceGet=c_function(0, POINTER(c_int), c_int)(lambda out, index: out.__setitem__(0, 5 + index)),
        cuDeviceGetName=c_function(0, c_void_p, c_int, c_int)(lambda out, _, n: put(out, b"Card %d\0" % n)),
        cuDeviceGetUuid_v2=c_function(0, c_void_p, c_int)(lambda out, n: put(out, Card(n).id.bytes)),
        cuDeviceGetPCIBusId=c_function(0, c_void_p, c_int, c_int)(lambda out, _, n: put(out, b"0000:A%d:00.0\0" % n)),
        cuDeviceTotalMem_v2=c_function(0, POINTER(c_size_t), c_int)(lambda out, n: out.__setitem__(0, n << 33)),
    )
    monkeypatch.setattr(cuda, "load_driver", lambda: library)
    return listing_from(cuda.probe())


def test_the_cuda_probe_lists_each_devices_name_uuid_pci_address_and_memory(monkeypatch):
    assert fake_cuda(monkeypatch, init=0).entries == (
        Entry(0, "Card 5", Card(5).uuid, "0000:a5:00.0", 5 << 33),
        Entry(1, "Card 6", Card(6).uuid, "0000:a6:00.0", 6 << 33),
    )


@pytest.mark.parametrize(
    ("init", "status", "detail"),
    [(100, "ok", None), (803, "failed", "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)")],
)
def test_cuda_without_devices_still_gives_its_version(monkeypatch, init, status, detail):
    listing = fake_cuda(monkeypatch, init)
    assert (listing.entries, listing.version, listing.status, listing.detail) == ((), "12.8", status, detail)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no DRM nodes")
def test_the_egl_probe_lists_devices_of_new_old_and_non_nvidia_drivers(monkeypatch, tmp_path):
    (tmp_path / "card1").mkdir()
    (tmp_path / "0000:3b:00.0").mkdir()
    os.symlink(tmp_path / "0000:3b:00.0", tmp_path / "card1" / "device")
    monkeypatch.setattr(egl, "_DRM_NODES", str(tmp_path))
    texts = {
        (1, 0x3055): b"EGL_NV_device_cuda EGL_EXT_device_persistent_id EGL_EXT_device_query_name",
        (1, 0x335F): b"New",
        (2, 0x3055): b"EGL_NV_device_cuda EGL_EXT_device_drm",
        (2, 0x3233): b"/dev/dri/card1",
        (3, 0x3055): b"EGL_EXT_device_drm",
        (3, 0x3233): b"/dev/dri/card7",
    }
    strings = {key: ctypes.create_string_buffer(text) for key, text in texts.items()}

    def devices(room, out, count):
        count[0] = 3
        for index in range(room):
            out[index] = index + 1

    functions = {
        b"eglQueryDevicesEXT": c_function(1, c_int, POINTER(c_void_p), POINTER(c_int))(devices),
        b"eglQueryDeviceStringEXT": CFUNCTYPE(c_void_p, c_void_p, c_int)(lambda *key: ctypes.addressof(strings[key])),
        b"eglQueryDeviceBinaryEXT": c_function(1, c_void_p, c_int, c_int, c_void_p, c_void_p)(
            lambda device, name, size, out, written: put(out, Card(device).id.bytes)
        ),
        b"eglQueryDeviceAttribEXT": c_function(1, c_void_p, c_int, POINTER(c_ssize_t))(
            lambda device, name, out: out.__setitem__(0, 4)
        ),
    }
    library = SimpleNamespace(eglGetProcAddress=lambda name: ctypes.cast(functions[name], c_void_p).value)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert listing_from(egl.probe()).entries == (
        Entry(0, "New", Card(1).uuid),
        Entry(1, "/dev/dri/card1", pci="0000:3b:00.0", cuda=4),
        Entry(2, "/dev/dri/card7", nvidia=False),
    )
