"""A torch tensor as out: when it may skip DLPack, and that it stays ordered behind torch's stream."""

from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError, split_tiles
from ovrtx_device._tiles import split
from ovrtx_device.testing import simulated_gpus
from tests.gpu_support import non_blocking_stream, racing_on_purpose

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


@pytest.mark.parametrize(
    ("gpu_index", "theirs", "ours", "is_blocking", "is_in_order"),
    [
        (1, 7, 7, False, True),
        (1, 0, None, True, True),
        (1, 0, 7, True, True),
        (1, 0, 7, False, False),
        (1, 9, 7, True, False),
        (0, 7, 7, True, False),
    ],
)
def test_dlpack_is_skipped_only_if_the_streams_are_in_order(gpu_index, theirs, ours, is_blocking, is_in_order, mocker):
    import torch

    tensor, stream = torch.zeros(1), SimpleNamespace(cuda_stream=ours, is_blocking=is_blocking)
    mocker.patch.multiple(torch.Tensor, is_cuda=True, get_device=lambda _: gpu_index)
    mocker.patch.object(torch.cuda, "current_stream", {1: SimpleNamespace(cuda_stream=theirs)}.get)
    adapter = SimpleNamespace(current_stream=lambda: stream, device=SimpleNamespace(ordinal=1))
    assert (split._torch_tensor_in_order(tensor, adapter) is not None) == is_in_order


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("theirs", "ours", "as_tensor"),
    [
        *((theirs, ours, True) for theirs in ("default", "side") for ours in ("Warp's", "non-blocking")),
        ("side", "Warp's", False),
    ],
)
def test_a_split_comes_after_torchs_late_use_of_out(theirs, ours, as_tensor):
    """The control passes a Warp array, so nothing orders it, and torch's late fill wipes the images."""
    import torch

    gpu = wp.get_device("cuda:0")
    tiled, tensor = wp.ones((8, 8), float, gpu), torch.zeros((4, 4, 4), device="cuda:0")
    out = tensor if as_tensor else wp.from_torch(tensor)
    side = torch.cuda.Stream() if theirs == "side" else torch.cuda.default_stream()
    warps = gpu.stream if ours == "Warp's" else non_blocking_stream(gpu)
    with racing_on_purpose(not as_tensor), wp.ScopedStream(warps), torch.cuda.stream(side):
        for _ in range(2):  # the first loads the kernels, which can wait for the whole GPU
            torch.cuda.synchronize()
            torch.cuda._sleep(200_000_000)  # cycles
            tensor.fill_(-1)
            split_tiles(tiled, out)
        torch.cuda.synchronize()
    assert (tensor == (1 if as_tensor else -1)).all()
