"""A pytest plugin whose skips and failures tell the truth. Switch it on with ``-p ovrtx_device.testing.plugin``."""

from __future__ import annotations

import pytest

from ovrtx_device.testing import _plugin_needs


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ovrtx_device")
    for need in _plugin_needs.NEEDS:
        spellings = dict.fromkeys([need.option, f"--require-{need.marker}"])
        group.addoption(*spellings, action="store_true", help=f"fail tests marked {need.marker} instead of skipping")


def pytest_configure(config: pytest.Config) -> None:
    for need in _plugin_needs.NEEDS:
        config.addinivalue_line("markers", f"{need.marker}: needs {need.what}; skipped only if known to be absent")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if unmet := _plugin_needs.unmet_need(item):
        if unmet.fails:
            pytest.fail(unmet.message, pytrace=False)
        pytest.skip(unmet.message)
