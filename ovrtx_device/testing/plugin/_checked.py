"""``--check-gpus``: the whole run is watched as by ``checked_gpus``, and a finding fails the test that caused it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from ovrtx_device.testing._checker.api import watching, why_there_is_no_gpu
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._ordering.reports import Finding
from ovrtx_device.testing.plugin import _skips


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption("--check-gpus", action="store_true", help="watch the real GPUs, and fail tests that misuse them")
    group.addoption(
        "--check-gpus-accept",
        action="append",
        default=[],
        metavar="LINE",
        help="let a known finding pass, named by one of its lines: 'viewer.py:120', or words in it",
    )


def configure(config: pytest.Config) -> None:
    if not config.getoption("check_gpus"):
        return
    if reason := why_there_is_no_gpu():
        raise pytest.UsageError(f"--check-gpus has no GPU to watch: {reason} Use the `simulated` fixture instead.")
    try:
        config.pluginmanager.register(_CheckedRun(Report(config.getoption("check_gpus_accept")), config))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


class _CheckedRun:
    def __init__(self, report: Report, config: pytest.Config) -> None:
        self._report, self._block = report, contextlib.ExitStack()
        self._blamed: dict[Finding, int] = {}  # how many times each had happened when it last failed a test
        self._summaries: list[str] = []
        self._block.enter_context(watching(report))
        config.add_cleanup(self._block.close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        result = yield
        if text := self._take_new_findings():
            if result.failed:
                result.sections.append(("ovrtx_device: checked GPUs", text))
            else:
                _skips.fail(result, text)
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._block.close()
        unblamed = self._take_new_findings()  # what was left open, or happened outside any test
        failed, summary = bool(unblamed or self._report.fault), f"{unblamed}\n{self._report.summary()}".lstrip()
        if (output := getattr(session.config, "workeroutput", None)) is not None:  # a worker of pytest-xdist
            output["ovrtx_device_check"] = (failed, summary)
        elif not self._summaries:
            self._conclude(session, failed, summary)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if outcome := getattr(node, "workeroutput", {}).get("ovrtx_device_check"):
            self._conclude(node.config.pluginmanager.get_plugin("session"), *outcome)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("checked GPUs")
        terminalreporter.line("\n".join(self._summaries))

    def _conclude(self, session: pytest.Session, failed: bool, summary: str) -> None:
        self._summaries.append(summary)
        session.testsfailed += failed
        if failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _take_new_findings(self) -> str:
        news = [finding for finding in self._report.findings if finding.count > self._blamed.get(finding, 0)]
        self._blamed.update({finding: finding.count for finding in news})
        return "\n\n".join(map(str, news))
