import os

import pytest
import warp as wp

from ovrtx_device.gpus import _survey
from tests.gpus import hosts
from tests.processes import LAUNCHER_PREFIXES


@pytest.fixture
def bare_environment(monkeypatch):
    """No launcher and no mask, whatever the tests themselves run under."""
    wp.init()  # first, so that real CUDA never starts under a test's mask
    for name in list(os.environ):
        if name.startswith((*LAUNCHER_PREFIXES, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def host(monkeypatch, bare_environment):
    """Call it with ``hosts.answers(...)``, and the versions of any packages that are to look installed."""

    def install(found, **packages):
        monkeypatch.setattr(_survey, "survey", hosts.survey_of(found))
        monkeypatch.setattr("ovrtx_device.gpus._environment.installed_version", packages.get)
        monkeypatch.setattr("ovrtx_device.cli._doctor_report.installed_version", packages.get)

    return install
