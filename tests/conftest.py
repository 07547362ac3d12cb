import contextlib
from types import SimpleNamespace

import pytest
import warp as wp
from hypothesis import HealthCheck, settings

from ovrtx_device.oom import _recorder
from ovrtx_device.stage import stage_config
from tests.support import remove_the_join_with_torch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

wp.config.log_level = wp.LOG_WARNING


def pytest_collection_modifyitems(items):
    """Start with the examples, which compile for minutes, so that a parallel run does not end waiting for one."""
    items.sort(key=lambda item: item.path.name != "test_warp_examples.py")


@pytest.fixture(autouse=True)
def no_failure_yet():
    """Reset the out-of-memory recorder, which reports only its first error, so that test order does not matter."""
    _recorder.PROCESS.reset()
    yield
    _recorder.PROCESS.reset()


@pytest.fixture(autouse=True)
def torch_only_where_it_is_asked_for(request, monkeypatch):
    """Hide torch's stream unless the test is marked ``torch``.

    Ordering with torch's stream would hide the races that controls expect, and would depend on which tests ran before.
    """
    if not request.node.get_closest_marker("torch"):
        remove_the_join_with_torch(monkeypatch)


@pytest.fixture
def cpu():
    return wp.get_device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """The CPU, and a real GPU. Either is Warp's default device during the test."""
    with wp.ScopedDevice(request.param) as device:
        yield device


@pytest.fixture
def stage(device):
    import ovstage

    with ovstage.Stage("test", stage_config(device)) as stage:
        yield stage


@pytest.fixture
def gpu(simulated):
    """cuda:1, on a non-blocking stream. A race on it fails the test."""
    device = simulated.devices[1]
    device.set_stream(simulated.non_blocking_stream(device), sync=False)
    return device


@pytest.fixture
def raw(mocker):
    return mocker.Mock(spec=["map", "write", "write_async"])


@pytest.fixture
def graphs(mocker):
    """Make ``wp.ScopedCapture`` record nothing, and return a mock of ``wp.capture_launch``."""
    mocker.patch.object(wp, "ScopedCapture", lambda device: contextlib.nullcontext(SimpleNamespace(graph=object())))
    return mocker.patch.object(wp, "capture_launch", autospec=True)
