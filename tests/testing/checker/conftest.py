import contextlib

import pytest
import warp as wp

from tests.testing.checker.machines import Machine, RealTorch, TorchStandIn, simulated_machine


@pytest.fixture
def two_gpus():
    with simulated_machine() as machine:
        yield machine


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    with contextlib.nullcontext(Machine()) if request.param == "real" else simulated_machine() as machine:
        with wp.ScopedDevice(machine.device):
            yield machine
        wp.synchronize()


@pytest.fixture
def torch_on(machine, monkeypatch):
    """torch on the machine's GPU."""
    if machine.is_real:
        yield RealTorch()
    else:
        stand_in = TorchStandIn(machine.cuda, monkeypatch)
        with stand_in.mode:
            yield stand_in
