"""Tensors and modules that torch itself puts on a simulated GPU."""

import copy

import pytest
import warp as wp

from ovrtx_device import on_torch_stream
from ovrtx_device.testing import simulated_gpus
from tests.testing import kernels
from tests.testing.simulation.streams import raises

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    import torch

    return torch


def test_tensors_are_made_on_and_moved_to_the_device_of_another(simulated, torch):
    obs, host = wp.to_torch(wp.ones(4, device="cuda:1")), torch.ones(4)
    made = [
        torch.ones(4, device=obs.device),
        torch.tensor([1.0] * 4, device="cuda:1"),
        torch.as_tensor(host, device=1),
        torch.ones_like(host, device=obs.device),
        torch.ones_like(obs),
        obs.new_ones(4),
        obs.new_tensor([1] * 4),
        torch.arange(4, device=obs.device).clamp(1, 1),
        host.to(obs.device),
        host.double().to(obs),
        host.cuda(1),
        host.cuda().to(obs.device),
    ]
    assert [(tensor.device, (tensor + obs).tolist()) for tensor in made] == [(obs.device, [2] * 4)] * len(made)
    assert wp.from_torch(made[0]).device is simulated.devices[1]
    assert (host.cuda().device.index, obs.to(obs.device) is obs, torch.ones_like(obs, device="cpu").is_cpu) == (
        0,
        True,
        True,
    )
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device="cuda:2")


def test_a_policy_moves_to_the_gpu_trains_there_as_on_the_cpu_and_comes_back(simulated, torch):
    nn = torch.nn
    policy = nn.Sequential(nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 2))
    twin, images = copy.deepcopy(policy), torch.rand(5, 3, 4, 4)
    for module, obs in ((policy, wp.to_torch(wp.array(images.numpy(), device="cuda:1"))), (twin, images)):
        optimizer = torch.optim.Adam(module.parameters(), eps=1e-3)
        module.to(obs.device)
        assert {tensor.device for tensor in (*module.parameters(), *module.buffers())} == {obs.device}
        for _ in range(2):
            optimizer.zero_grad()
            actions = torch.distributions.Normal(module(obs)[:, 1:], 1.0)
            actions.log_prob(torch.ones(5, 1, device=obs.device)).mean().backward()
            optimizer.step()
    policy = copy.deepcopy(policy)
    torch.testing.assert_close(policy.cpu().state_dict(), twin.state_dict())
    assert {type(parameter) for parameter in policy.parameters()} == {nn.Parameter}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscripts_internal_tensors_are_not_reported_as_on_the_wrong_device(simulated, torch):
    script = torch.jit.CompilationUnit("def more(x):\n    return x + torch.ones(2, device=x.device)\n")
    assert script.more(torch.ones(2, device="cuda:1")).tolist() == [2, 2]


def test_a_policy_that_was_left_on_another_device_is_found(torch):
    for where in ("cpu", "cuda:0"):
        with raises("Wrong device"), simulated_gpus(2):
            torch.nn.Linear(4, 2).to(where)(torch.ones(3, 4, device="cuda:1"))


@pytest.mark.parametrize("fence", [None, "on_torch_stream", "synchronize"])
def test_a_warp_kernel_races_with_a_torch_operator_unless_fenced(fence, torch):
    with raises(None if fence else "Race"), simulated_gpus(2) as gpus:
        device = gpus.devices[1]
        device.set_stream(gpus.non_blocking_stream(device), sync=False)
        obs = torch.zeros(4, device="cuda:1")
        if fence == "synchronize":
            torch.cuda.synchronize(obs.device)
        with on_torch_stream(device) if fence == "on_torch_stream" else raises(None):
            wp.launch(kernels.fill, 4, [wp.from_torch(obs), 1.0], device=device)


def test_torch_is_restored_after_the_simulation(torch):
    before = vars(torch.cuda).copy()
    with simulated_gpus():
        torch.zeros(1, device="cuda")
    assert (vars(torch.cuda), torch.overrides._len_torch_function_stack()) == (before, 0)
