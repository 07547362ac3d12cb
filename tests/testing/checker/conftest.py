import contextlib

import pytest
import warp as wp

from tests.testing.checker.machines import CudaWithoutCupti, Machine, RealTorch, TorchStandIn, simulated_machine


@pytest.fixture
def two_gpus():
    with simulated_machine() as machine:
        yield machine


_REAL = {"real": lambda: Machine(), "real without CUPTI": lambda: Machine(CudaWithoutCupti())}


@pytest.fixture(params=["simulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in _REAL)])
def machine(request):
    with contextlib.nullcontext(_REAL[request.param]()) if request.param in _REAL else simulated_machine() as machine:
        with wp.ScopedDevice(machine.device):
            yield machine
        wp.synchronize()


@pytest.fixture
def torch_on(machine, monkeypatch):
    """torch on the machine's GPU."""
    return RealTorch() if machine.is_real else TorchStandIn(machine.cuda, monkeypatch)
