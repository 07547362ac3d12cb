"""Test GPU identification on a real GPU with NVIDIA's graphics libraries. Failures print each library's listing."""

import json
import pprint
import sys

import pytest

from ovrtx_device import gpus, resolve_device
from ovrtx_device.gpus._survey import APIS, survey
from tests.processes import python, story
from tests.support import needs

pytestmark = pytest.mark.gpu
needs_nvml = needs("pynvml", "nvidia-ml-py")


@pytest.fixture(scope="module")
def lists():
    return survey(APIS)


@pytest.fixture(autouse=True)
def show_the_lists(lists):
    pprint.pp(lists, width=160)


@needs_nvml
@pytest.mark.egl
def test_all_four_libraries_name_the_same_gpu(lists):
    device = resolve_device("cuda:0")
    gpu = gpus.identify(device)
    assert gpu.missing == {}, gpu
    for api in APIS:
        assert device.uuid in [entry.uuid for entry in lists[api].entries if entry.index == getattr(gpu, api)], gpu
    assert (gpu.name, gpu.uuid) == (device.name, device.uuid)
    assert gpu.pci_address == lists["cuda"].entries[0].pci == f"{device.pci_bus_id[4:].lower()}.0"
    assert gpu.total_memory == pytest.approx(device.total_memory, rel=0.1)
    assert lists["egl"].entries[gpu.egl].nvidia
    assert lists["vulkan"].entries[gpu.vulkan].nvidia


@pytest.mark.egl
def test_egls_cuda_attribute_agrees_with_its_uuid():
    index = gpus.identify(resolve_device("cuda:0")).egl
    code = f"from ovrtx_device.gpus._drivers.egl import Egl; e = Egl(); print(e.cuda_ordinal(e.devices()[{index}]))"
    result = python("-c", code)
    assert result.stdout.split()[-1:] == ["0"], story(result)


CONTEXTS = """
import ctypes, sys
import warp as wp
from ovrtx_device import gpus, resolve_device

def active():
    cuda, flags, state = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_uint(), []
    for ordinal in range(wp.get_cuda_device_count()):
        on = ctypes.c_int()
        assert cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(on)) == 0
        state.append(on.value)
    return sum(state)

wp.config.log_level = wp.LOG_WARNING
device = resolve_device("cuda:0")
counts = [active()]
gpus.identify(device)
gpus.graphics_environment(device)
counts.append(active())
kept = wp.zeros(1, device=device)
print(*counts, active())
"""


@pytest.mark.egl
def test_no_context_is_created():
    result = python("-c", CONTEXTS)
    # The last count is a control: it shows that creating a context is detected.
    assert result.stdout.split()[-3:] == ["0", "0", "1"], story(result)


INTEROP = """
import ctypes, types
import pyglet
import warp as wp
from ovrtx_device import DeviceMismatchError, gpus, resolve_device
from ovrtx_device.gpus._gl_context import current_context

device = resolve_device("cuda:0")
print("options", pyglet.options["headless"], pyglet.options["headless_device"], flush=True)
window = pyglet.window.Window(8, 8, visible=False)
gl = pyglet.gl
print(current_context(), device.uuid, flush=True)
gpus.check_gl_context(device)
twin = types.SimpleNamespace(ordinal=1, name=device.name, uuid="GPU-" + "1" * 32, pci_bus_id=None)
try:
    gpus.check_gl_context(twin)
except DeviceMismatchError as error:
    print("twin refused:", error, flush=True)

name, values = gl.GLuint(), (ctypes.c_float * 4)()
gl.glGenBuffers(1, ctypes.byref(name))
gl.glBindBuffer(gl.GL_ARRAY_BUFFER, name)
gl.glBufferData(gl.GL_ARRAY_BUFFER, 16, values, gl.GL_DYNAMIC_DRAW)
registered = wp.RegisteredGLBuffer(name.value, device, fallback_to_copy=False)
registered.map(wp.float32, (4,)).fill_(5.0)
registered.unmap()
gl.glGetBufferSubData(gl.GL_ARRAY_BUFFER, 0, 16, values)
print("GL reads", list(values), flush=True)
del registered
window.close()
"""


@pytest.mark.egl
def test_gl_reads_what_warp_wrote_in_a_pinned_pyglet_context():
    result = python("-m", "ovrtx_device", "run", "--device", "cuda:0", "--", sys.executable, "-c", INTEROP)
    assert "twin refused:" in result.stdout, story(result)
    assert "GL reads [5.0, 5.0, 5.0, 5.0]" in result.stdout, story(result)
    assert result.returncode == 0, story(result)


@needs_nvml
@pytest.mark.egl
def test_doctor_finds_the_gpu_under_a_uuid_mask():
    uuid = resolve_device("cuda:0").uuid
    result = python("-m", "ovrtx_device", "doctor", "--json", "--timeout", "60", CUDA_VISIBLE_DEVICES=uuid[:17])
    assert result.returncode == 0, story(result)
    report = json.loads(result.stdout)
    assert [(gpu["uuid"], gpu["missing"]) for gpu in report["gpus"] if gpu["cuda"] is not None] == [(uuid, {})], report
    assert all(report["versions"][name] for name in ("driver", "driver_cuda", "warp_cuda")), report


@needs_nvml
def test_doctor_fails_when_the_mask_hides_every_gpu():
    result = python("-m", "ovrtx_device", "doctor", "--json", "--timeout", "60", CUDA_VISIBLE_DEVICES="-1")
    assert result.returncode == 1, story(result)
    assert json.loads(result.stdout)["findings"][0]["code"] == "cuda-unusable", story(result)


def test_a_second_worker_is_not_put_on_the_first_ones_gpu():
    code = "from ovrtx_device.gpus._rank import device_for_rank as f; print('shared', f(share=True), flush=True); f()"
    mask = resolve_device("cuda:0").uuid
    result = python("-c", code, CUDA_VISIBLE_DEVICES=mask, LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert "shared cuda:0" in result.stdout, story(result)
    assert "There is no GPU for local rank" in result.stderr, story(result)
