"""``on_torch_stream`` with real torch on a real GPU. Each control leaves Warp on its own stream."""

import contextlib

import pytest
import warp as wp

from ovrtx_device import on_torch_stream
from tests.gpu_support import delay, racing_on_purpose

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.torch,
    pytest.mark.parametrize(("stream", "shared"), [("default", True), ("side", True), ("side", False)]),
]


def last_of_two_frames(stream, shared, frame):
    """``frame`` copies its number between two tensors. The first frame loads kernels, which can synchronize the GPU."""
    import torch

    gpu = wp.get_device("cuda:0")
    source, target = (torch.zeros(4, device="cuda:0") for _ in range(2))
    theirs = torch.cuda.Stream() if stream == "side" else torch.cuda.default_stream()
    with racing_on_purpose(not shared), torch.cuda.stream(theirs):
        for number in (1.0, 2.0):
            torch.cuda.synchronize()
            frame(on_torch_stream(gpu) if shared else contextlib.nullcontext(), number, source, target)
    torch.cuda.synchronize()
    return set(target.tolist())


def test_a_late_producer_on_torchs_stream_is_waited_for(stream, shared):
    import torch

    def frame(scope, number, source, target):
        torch.cuda._sleep(200_000_000)  # cycles
        source.fill_(number)
        with scope:
            wp.copy(wp.from_torch(target), wp.from_torch(source))

    assert last_of_two_frames(stream, shared, frame) == {2 if shared else 1}


def test_torch_can_use_warps_results_at_once(stream, shared):
    def frame(scope, number, source, target):
        with scope:
            delay(wp.get_device("cuda:0"), 100)
            wp.from_torch(source).fill_(number)
        target.copy_(source)

    assert last_of_two_frames(stream, shared, frame) == {2 if shared else 1}
