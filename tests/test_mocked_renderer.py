"""A renderer's own unit tests, as a pytest-mock user writes them."""

import copy
import inspect
from types import SimpleNamespace
from unittest.mock import MagicMock, PropertyMock, create_autospec, patch

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    DeviceMismatchError,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    poses_to_matrices,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.stage import PoseBinding, StageBinding
from tests.stand_ins import gpu


class Renderer(WarpDeviceMixin):
    def update(self, binding):
        with map_attribute_for_warp_writes(binding, self.warp_device, wp.mat44d) as xforms:
            poses_to_matrices(wp.array([[1, 2, 3, 0, 0, 0, 1]], wp.transform, device="cpu"), xforms)

    def read(self, render_var):
        out = wp.zeros((4, 1, 1), wp.uint8, "cpu")
        with map_render_var_for_warp_reads(render_var, self.warp_device) as tiled:
            split_tiles(tiled, out)
        return out.numpy().ravel().tolist()


@pytest.fixture
def renderer():
    renderer = Renderer()
    renderer.warp_device = gpu()
    return renderer


@pytest.mark.parametrize("array", [MagicMock(), MagicMock(spec=wp.array)], ids=["plain", "spec"])
def test_poses_into_a_mocked_array_do_nothing(array, renderer, mocker):
    binding, from_dlpack = MagicMock(), mocker.patch("warp.from_dlpack", return_value=array)
    renderer.update(binding)
    from_dlpack.assert_called_once_with(binding.map.return_value.tensor, dtype=wp.mat44d)
    binding.map.return_value.unmap.assert_called_once_with(stream=42)


@pytest.mark.parametrize("is_patched", [False, True])
def test_poses_fill_the_real_array_of_a_mocked_mapping(is_patched, renderer, mocker):
    binding, xforms = MagicMock(), wp.zeros(1, wp.mat44d, "cpu")
    if is_patched:
        mocker.patch("warp.from_dlpack", return_value=xforms)
    else:
        binding.map.return_value.tensor = xforms
    renderer.update(binding)
    assert xforms.numpy()[0, 3].tolist() == [1, 2, 3, 1]


def test_real_memory_is_never_left_unfilled_because_of_a_mock(renderer, mocker, cpu):
    with pytest.raises(TypeError, match="return_value=array"):
        renderer.update(MagicMock())
    from_dlpack = mocker.patch("warp.from_dlpack")
    with pytest.raises(TypeError, match=r"the tiled image .* return_value=array"):
        renderer.read(MagicMock())
    with pytest.raises(TypeError, match=r"the poses .* return_value=array"):
        poses_to_matrices(MagicMock(spec=wp.array), wp.zeros(1, wp.mat44d, cpu))
    with BufferedBinding(MagicMock(), cpu, count=1, dtype=wp.mat44d) as ours, pytest.raises(TypeError, match="DLPack"):
        write_attribute_from_warp(ours, MagicMock(), cpu)
    from_dlpack.return_value = wp.array(np.uint8([[1, 2], [3, 4]]), device=cpu)
    assert renderer.read(MagicMock()) == [1, 2, 3, 4]


@pytest.mark.parametrize("hand_off", [map_attribute_for_warp_writes, map_render_var_for_warp_reads])
@pytest.mark.parametrize("style", ["plain", "entered afterwards", "entered beforehand", "enters as itself"])
def test_reads_and_writes_use_the_mock_mapping_that_the_test_configured(style, hand_off, mocker):
    source, from_dlpack = MagicMock(), mocker.patch("warp.from_dlpack")
    mapping = source.map.return_value
    if style == "entered beforehand":
        mapping = mapping.__enter__.return_value
    if style == "enters as itself":
        mapping.__enter__ = lambda self: self
    with hand_off(source, gpu()):
        pass
    if style == "entered afterwards":
        mapping = mapping.__enter__.return_value
    mapping.unmap.assert_called_once_with(stream=42)
    from_dlpack.assert_called_once_with(mapping.tensor if hand_off is map_attribute_for_warp_writes else mapping)


@pytest.mark.parametrize("kind", [StageBinding, PoseBinding, BufferedBinding])
@pytest.mark.parametrize("make", [lambda kind: MagicMock(spec=kind), lambda kind: create_autospec(kind, instance=True)])
def test_a_mock_with_the_spec_of_a_ring_binding_is_refused_with_advice(make, kind, renderer, cpu):
    with pytest.raises(TypeError, match=rf"spec of a {kind.__name__}.* no spec.*ovrtx_doubles"):
        renderer.update(make(kind))
    with pytest.raises(TypeError, match="no spec"):
        write_attribute_from_warp(make(kind), wp.zeros(1, wp.mat44d, cpu), cpu)


def test_a_renderer_with_no_device_can_be_inspected():
    renderer = Renderer()
    assert not any(hasattr(renderer, name) for name in ("warp_device", "device_ids", "active_cuda_gpus"))
    assert "update" in dict(inspect.getmembers(renderer))
    with pytest.raises(TypeError, match="binding"):
        create_autospec(renderer).update()


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_patched_device_is_used_until_the_patch_ends(is_pinned, cpu):
    renderer = Renderer()
    if is_pinned:
        renderer.pin_device(cpu)
    with patch.object(renderer, "warp_device", gpu(ordinal=1), create=not is_pinned):
        with patch.object(renderer, "warp_device", gpu(ordinal=2)):
            assert renderer.device_ids == [2]
        assert renderer.active_cuda_gpus == "1"
    with patch.object(Renderer, "warp_device", new_callable=PropertyMock, return_value=gpu(ordinal=3)):
        assert renderer.device_ids == [3]
    assert getattr(renderer, "warp_device", None) is (cpu if is_pinned else None)


def test_monkeypatch_leaves_a_renderer_that_can_be_copied(cpu):
    renderer = Renderer()
    renderer.pin_device(cpu)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(renderer, "warp_device", gpu())
        assert renderer.device_ids == [1]
    assert vars(copy.deepcopy(renderer)).keys() == {"_warp_device", "_device"}


def test_assigning_another_real_device_is_refused(simulated):
    renderer = Renderer()
    renderer.warp_device = simulated.devices[1]
    for other in (simulated.devices[0], "cuda:0"):
        with pytest.raises(DeviceMismatchError):
            renderer.warp_device = other
    assert (renderer.warp_device, renderer._device) == (simulated.devices[1], "cuda:1")


@pytest.mark.parametrize("kept", [None, "cuda:0", "warp", pytest.param("torch", marks=pytest.mark.torch)])
def test_an_existing_device_attribute_is_replaced_only_if_it_is_a_string_or_none(kept, cpu):
    renderer = Renderer()
    renderer._device = own = __import__("torch").device("cpu") if kept == "torch" else cpu if kept == "warp" else kept
    renderer.create_render_data(SimpleNamespace(device="cpu"))
    for each in (renderer, copy.deepcopy(renderer)):
        assert (type(each._device), str(each._device)) == (type(own) if kept in ("warp", "torch") else str, "cpu")
