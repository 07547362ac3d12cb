"""Test the EGL, Vulkan and OpenGL ctypes code against Mesa's software drivers."""

import glob
import json

import pytest

from ovrtx_device import gpus
from ovrtx_device.gpus._survey import survey
from tests.gpus.hosts import device
from tests.processes import python, story

MESA_EGL = glob.glob("/usr/share/glvnd/egl_vendor.d/*mesa*.json")
MESA_VULKAN = glob.glob("/usr/share/vulkan/icd.d/lvp_icd*.json")
needs_egl = pytest.mark.skipif(not MESA_EGL, reason="Mesa's EGL driver is not installed")
needs_vulkan = pytest.mark.skipif(not MESA_VULKAN, reason="Mesa's software Vulkan driver is not installed")
pytestmark = pytest.mark.egl


@pytest.fixture(autouse=True)
def only_mesa(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", ":".join(MESA_EGL))
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, ":".join(MESA_VULKAN))


@needs_egl
def test_egl_lists_the_software_device():
    listing = survey(["egl"])["egl"]
    assert listing.status == "ok", listing
    assert [entry.nvidia for entry in listing.entries if entry.software] == [False], listing


@needs_vulkan
def test_vulkan_lists_the_software_device():
    (entry,) = survey(["vulkan"])["vulkan"].entries
    assert (entry.index, entry.software, entry.nvidia, entry.name[:8]) == (0, True, False, "llvmpipe")
    assert bytes.fromhex(entry.uuid[4:].replace("-", "")).startswith(b"mesa")  # lavapipe's UUID is its version


@needs_vulkan
def test_vulkan_lists_no_device_if_its_driver_cannot_load(monkeypatch, tmp_path):
    manifest = tmp_path / "nvidia_icd.json"
    driver = {"library_path": str(tmp_path / "libmissing.so"), "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(manifest))
    listing = survey(["vulkan"])["vulkan"]
    assert (listing.status, listing.entries) == ("ok", ())


@needs_egl
@needs_vulkan
def test_a_gpu_is_never_matched_to_the_software_device():
    gpu = gpus.identify(device(0, ordinal=0))
    assert (gpu.egl, gpu.vulkan) == (None, None)
    assert "graphics driver did not load" in gpu.missing["egl"]
    assert "graphics driver did not load: Vulkan lists only software devices (llvmpipe" in gpu.missing["vulkan"]


PYGLET = """
import os, sys
from unittest import mock
from ovrtx_device import gpus
from ovrtx_device.gpus import _survey
from tests.gpus import hosts

def check():
    try:
        gpus.check_gl_context(gpu)
    except (RuntimeError, ValueError) as error:
        print(type(error).__name__, error)

gpu = hosts.device(0, ordinal=0)
found = hosts.answers(cuda=[0], egl=[hosts.SOFTWARE] * int(sys.argv[1]) + [0])
with mock.patch.object(_survey, "survey", hosts.survey_of(found)):
    os.environ.update(gpus.graphics_environment(gpu))
check()
import pyglet
window = pyglet.window.Window(8, 8, visible=False)
check()
print("GL error", pyglet.gl.glGetError())
"""


@needs_egl
def test_a_software_context_is_refused_and_left_without_a_gl_error():
    (index,) = [entry.index for entry in survey(["egl"])["egl"].entries if entry.software]
    result = python("-c", PYGLET, index)
    assert result.returncode == 0, story(result)
    before, after, error = result.stdout.splitlines()[-3:]
    assert before.startswith("RuntimeError No OpenGL context is current")
    assert after.startswith("DeviceMismatchError")
    assert "found it on llvmpipe" in after
    assert error == "GL error 0"


@needs_egl
def test_pyglet_takes_its_device_from_our_variables():
    result = python("-c", PYGLET, 77)
    assert "Invalid EGL device id: 77" in result.stderr, story(result)


@needs_egl
@needs_vulkan
def test_a_context_passes_for_the_uuid_that_vulkan_gives_the_same_device():
    (index,) = [entry.index for entry in survey(["egl"])["egl"].entries if entry.software]
    (entry,) = survey(["vulkan"])["vulkan"].entries
    result = python("-c", f"{PYGLET}\ngpu.uuid = {entry.uuid!r}\ngpus.check_gl_context(gpu)\nprint('passed')", index)
    assert result.stdout.endswith("passed\n"), story(result)
