"""The pytest plugin that each process of a checked run loads: a finding fails the test that caused it.

PYTEST_DONT_REWRITE, since it may have been imported before pytest loads it.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest

from ovrtx_device.testing._run.process import watches


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    if text := "\n\n".join(str(finding) for watch in watches for finding in watch.report.take_recent()):
        if result.failed:
            result.sections.append(("ovrtx_device: checked GPUs", text))
        else:
            result.outcome, result.longrepr = "failed", text
            vars(result).pop("wasxfail", None)
    return result


def pytest_runtest_logstart() -> None:
    """Do not blame a test for findings made between tests, such as during collection. They still fail the run."""
    for watch in watches:
        watch.report.take_recent()
