import pytest
import warp as wp
from hypothesis import HealthCheck, settings

from ovrtx_device.stage import stage_config

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

wp.config.log_level = wp.LOG_WARNING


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
