"""A torch tensor as out: when it may skip DLPack, and how autograd detects the write."""

import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError, split_tiles
from ovrtx_device.testing import simulated_gpus

pytestmark = pytest.mark.torch


def test_a_known_layout_is_not_exported_again_and_any_other_is_checked(device, mocker):
    import torch

    stack, tiled = torch.zeros((4, 3, 4, 4), device=str(device)), wp.ones((8, 8), float)
    split_tiles(tiled, stack[:, 0])
    export = mocker.spy(torch.Tensor, "__dlpack__")
    split_tiles(tiled, stack[:, 2])
    export.assert_not_called()
    split_tiles(wp.full((8, 8), 2.0), stack[:, 1].mT)
    assert stack.mean(dim=(0, 2, 3)).tolist() == [1, 2, 1]
    with pytest.raises(TypeError, match="found int32"):
        split_tiles(tiled, stack.int()[:, 0])
    with pytest.raises(BufferError, match="gradient"):
        split_tiles(tiled, stack.requires_grad_()[:, 0])


def test_a_tensor_on_the_host_is_refused_for_an_image_on_a_gpu():
    import torch

    with simulated_gpus(1), pytest.raises(DeviceMismatchError):
        split_tiles(wp.ones((8, 8), float), torch.zeros((4, 4, 4)))


@pytest.mark.parametrize("form", ["tensor", "slice", "Warp view", "slice of a Warp view"])
def test_autograd_refuses_a_tensor_that_was_refilled_after_it_was_saved(form, device):
    import torch

    stack, weight = torch.zeros((4, 4, 4), device=str(device)), torch.ones(1, device=str(device), requires_grad=True)
    out = wp.from_torch(stack) if "Warp" in form else stack
    loss = (stack * weight).sum()
    split_tiles(wp.ones((8, 8), float), out[:] if "slice" in form else out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_image_that_is_only_read_keeps_its_version_and_an_inference_tensor_has_none(device):
    import torch

    tiled = torch.ones((8, 8), device=str(device))
    with torch.inference_mode():
        out = torch.zeros((4, 4, 4), device=str(device))
    split_tiles(tiled, out)
    assert (tiled._version, out.mean().item()) == (0, 1)
