"""Reports the first out-of-memory error of a pytest run.

The test's process makes the report. Under xdist, the controller prints it.
"""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from ovrtx_device.oom._recorder import PROCESS, Recorder, Report

_ATTRIBUTE = "ovrtx_device_oom"  # xdist sends a report's plain attributes to the controller


class OomReports:
    """A plugin object, one for each run and each xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        chosen = config.getoption("--oom-report-dir")
        self._directory: Path = (
            config.invocation_params.dir / os.path.expanduser(chosen) if chosen else config.rootpath / "oom-reports"
        )
        self._recorder = Recorder()
        self._sent = False
        self._shown: list[tuple[str, Report]] = []

    def record(self, error: BaseException, nodeid: str, when: str) -> None:
        # The code under test has already reported this error.
        if PROCESS.report is not None and PROCESS.report.is_about(error):
            self._recorder.adopt(PROCESS.report)
        self._recorder.record(error, self._directory, f"{nodeid} ({when})")

    def attach(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if self._recorder.report is not None and not self._sent:
            self._sent = True
            setattr(report, _ATTRIBUTE, dict(vars(self._recorder.report)))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        fields = getattr(report, _ATTRIBUTE, None)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if fields is not None and terminal is not None and not hasattr(self._config, "workerinput"):
            self._shown.append((report.nodeid, Report(**fields)))
            # Print it now, since a run that is out of memory may crash before its summary.
            terminal.line("")
            terminal.write_sep("-", f"first out-of-memory error: {report.nodeid}", red=True)
            for line in fields["text"].splitlines():
                terminal.write_line(line)
            terminal.write_sep("-", red=True)
            terminal.flush()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.pytest_runtest_logreport(report)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._shown:
            terminalreporter.section("out of memory", red=True)
        for nodeid, report in self._shown:
            for line in (f"First in {nodeid}", f"  {report.summary}", f"  Report: {report.location}"):
                terminalreporter.write_line(line)
