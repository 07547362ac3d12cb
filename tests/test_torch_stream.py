"""``on_torch_stream`` on a simulated GPU, with a stand-in for torch. See also test_torch_stream_on_gpu.py."""

import sys
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import on_torch_stream
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.support import remove_the_fence_between_streams


def three_writes(monkeypatch, torchs_kind, warps_kind):
    with simulated_gpus(2) as gpus:
        device = gpus.devices[1]
        make = {"default": gpus.default_stream, "non-blocking": gpus.non_blocking_stream}
        torchs, warps = make[torchs_kind](device), make[warps_kind](device)
        cuda = SimpleNamespace(current_stream={1: torchs}.__getitem__)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        device.set_stream(warps)
        values, seen = wp.zeros(4, device=device), []
        for frame in (1, 2):
            values.fill_(10 * frame)
            with on_torch_stream(device), on_torch_stream(device):
                assert device.stream.cuda_stream == torchs.cuda_stream
                seen.append(device.stream)
                values.fill_(frame)
            assert device.stream is warps
        values.fill_(3)
        assert seen[0] is seen[1]
        assert values.numpy().tolist() == [3] * 4
        wp.synchronize_device(device)


@pytest.mark.parametrize("torchs", ["default", "non-blocking"])
@pytest.mark.parametrize("warps", ["default", "non-blocking"])
def test_the_block_is_ordered_with_warps_own_stream_both_ways(torchs, warps, monkeypatch):
    three_writes(monkeypatch, torchs, warps)


def test_control_the_block_races_without_the_fences(monkeypatch):
    remove_the_fence_between_streams(monkeypatch)
    with pytest.raises(SimulationError, match="Race"):
        three_writes(monkeypatch, "non-blocking", "non-blocking")


def test_the_cpu_needs_no_torch(cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with on_torch_stream(cpu) as value:
        assert value is None
    with pytest.raises(TypeError, match="resolve_device"), on_torch_stream("cpu"):
        pass
