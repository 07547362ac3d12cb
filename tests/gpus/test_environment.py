import contextlib
import os
import sys
from types import SimpleNamespace

import pytest

from ovrtx_device import DeviceMismatchError, gpus
from ovrtx_device.gpus import _gl_context
from tests.gpus.hosts import SOFTWARE, Card, answers, device, with_mig

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PINNED = {
    "PYGLET_HEADLESS": "1",
    "PYGLET_HEADLESS_DEVICE": "2",
    "MUJOCO_GL": "egl",
    "MUJOCO_EGL_DEVICE_ID": "2",
    "PYOPENGL_PLATFORM": "egl",
    "EGL_DEVICE_ID": "2",
}
CROSSED = answers(cuda=[0, 1], egl=[SOFTWARE, 1, 0])


@pytest.fixture(autouse=True)
def no_gl_library_yet(monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] in ("pyglet", "mujoco", "dm_control", "OpenGL"):
            monkeypatch.delitem(sys.modules, name)
    for name in PINNED:
        monkeypatch.delenv(name, raising=False)


def test_the_variables_carry_the_egl_index_and_nothing_is_set(host):
    host(CROSSED, mujoco="3.17.0", dm_control="1.0.40")
    before = dict(os.environ)
    assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED
    assert dict(os.environ) == before


def test_a_gpu_that_egl_does_not_list_raises_instead_of_using_device_0(host):
    host(answers(cuda=[0], egl=[SOFTWARE]))
    with pytest.raises(RuntimeError, match=r"EGL does not list .*\. NVIDIA's graphics driver did not load"):
        gpus.graphics_environment(device(0, ordinal=0))


@pytest.mark.parametrize(
    ("mask", "expected"), [(None, "0"), ("0,1", "0"), ("5, 6", "0"), ("GPU-12,GPU-34", "0"), ("1,2,0", "2")]
)
def test_mujoco_4_is_given_a_cuda_index(host, monkeypatch, mask, expected):
    host(answers(cuda=[0], egl=[SOFTWARE, 1, 2, 0]), mujoco="4.0.0")
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    variables = gpus.graphics_environment(device(0, ordinal=0))
    assert (variables["MUJOCO_EGL_DEVICE_ID"], variables["EGL_DEVICE_ID"]) == (expected, "3")


@pytest.mark.parametrize("library", ["dm_control", "robosuite"])
def test_a_warning_is_given_only_if_mujoco_4_and_another_library_need_different_ids(host, library):
    host(CROSSED, mujoco="4.2.0", **{library: "1.0.54"})
    assert gpus.graphics_environment(device(1, ordinal=1))["MUJOCO_EGL_DEVICE_ID"] == "1"
    with pytest.warns(RuntimeWarning, match=rf"{library} needs MUJOCO_EGL_DEVICE_ID=2 .* renderer needs 0"):
        assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED


@pytest.mark.parametrize(
    ("module", "said"),
    [
        ("mujoco", "MuJoCo has already read MUJOCO_GL"),
        ("mujoco.egl", "MuJoCo has already read MUJOCO_EGL_DEVICE_ID"),
        ("dm_control._render", "dm_control has already read MUJOCO_GL"),
        ("dm_control._render.pyopengl.egl_renderer", "dm_control has already read MUJOCO_EGL_DEVICE_ID"),
        ("OpenGL.platform", "PyOpenGL has already read PYOPENGL_PLATFORM"),
    ],
)
def test_the_too_late_warning_is_given_only_if_a_library_read_other_values(host, monkeypatch, module, said):
    host(CROSSED)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(EGL_DISPLAY=object()))
    with pytest.warns(RuntimeWarning, match=f"too late .*{said}") as caught:
        assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED
    assert caught[0].filename == __file__
    for name, value in PINNED.items():
        monkeypatch.setenv(name, value)
    assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED


@pytest.mark.parametrize(
    ("mask", "refused"), [("3", True), ("GPU-ab", True), ("3,2", False), ("12", False), ("", False)]
)
def test_a_mask_that_robosuite_would_reject_gives_a_warning(host, monkeypatch, mask, refused):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    host(CROSSED, mujoco="3.3.0")
    assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED
    host(CROSSED, mujoco="3.3.0", robosuite="1.4.1")
    with pytest.warns(RuntimeWarning, match="import robosuite.*EGL device 2") if refused else contextlib.nullcontext():
        assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED
    monkeypatch.setitem(sys.modules, "robosuite", SimpleNamespace())  # robosuite has already been imported
    assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED


def test_an_imported_pyglet_gives_a_warning_unless_its_options_match(host, monkeypatch):
    host(CROSSED)
    import pyglet

    try:
        with pytest.warns(RuntimeWarning, match="pyglet has already read"):
            gpus.graphics_environment(device(0, ordinal=0))
        pyglet.options["headless"], pyglet.options["headless_device"] = True, 2
        assert gpus.graphics_environment(device(0, ordinal=0)) == PINNED
    finally:
        del sys.modules["pyglet"]


def on_context(monkeypatch, *numbers):
    context = _gl_context.GlContext("NVIDIA Corporation", "Model X/PCIe", tuple(Card(n).uuid for n in numbers))
    monkeypatch.setattr(_gl_context, "current_context", lambda: context)


def test_a_context_on_another_gpu_of_the_same_model_is_rejected_by_uuid(monkeypatch):
    on_context(monkeypatch, 1)
    gpus.check_gl_context(device(1, ordinal=0))
    with pytest.raises(DeviceMismatchError, match=f"(?s){Card(0).uuid}.*{Card(1).uuid}.*graphics_environment"):
        gpus.check_gl_context(device(0, ordinal=1))


def test_a_context_may_name_a_mig_instance_by_its_parent(host, monkeypatch):
    host(with_mig(answers(cuda=[9], nvml=[0, 1]), parent=1, instance=9))
    instance = device(9, ordinal=0, name="Model X MIG 1g.5gb")
    on_context(monkeypatch, 1)
    gpus.check_gl_context(instance)
    on_context(monkeypatch, 0)
    with pytest.raises(DeviceMismatchError):
        gpus.check_gl_context(instance)


def test_a_context_that_reports_no_uuid_raises(monkeypatch):
    on_context(monkeypatch)
    with pytest.raises(RuntimeError, match="GL_EXT_memory_object"):
        gpus.check_gl_context(device(0, ordinal=0))
