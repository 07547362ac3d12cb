import os

import pytest
import warp as wp

from ovrtx_device.gpus import _survey
from tests.gpus import hosts
from tests.processes import LAUNCHER_PREFIXES


@pytest.fixture
def bare_environment(monkeypatch):
    """Removes the launcher and CUDA device variables that the test run inherited."""
    wp.init()  # first, so that real CUDA is never initialized with a test's CUDA_VISIBLE_DEVICES
    for name in list(os.environ):
        if name.startswith((*LAUNCHER_PREFIXES, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def host(monkeypatch, bare_environment):
    """A function that installs a fake host. Pass ``hosts.answers(...)``, and versions for packages to fake."""

    def install(found, **packages):
        monkeypatch.setattr(_survey, "survey", hosts.survey_of(found))
        monkeypatch.setattr("ovrtx_device.gpus._environment.installed_version", packages.get)
        monkeypatch.setattr("ovrtx_device.cli._doctor_report.installed_version", packages.get)

    return install
