"""Implements ``--check-gpus`` and ``--simulate-gpus``, which check a pytest run as ``ovrtx-device check`` does."""

from __future__ import annotations

import contextlib
import os
from unittest import mock

import pytest

from ovrtx_device.testing._checker.api import why_there_is_no_gpu
from ovrtx_device.testing._checker.report import texts_to_accept
from ovrtx_device.testing._checker.summary import failing, summary_of
from ovrtx_device.testing._intercept.imports import when_imported
from ovrtx_device.testing._ordering.reports import text_of_finding
from ovrtx_device.testing._run.folder import RunFolder
from ovrtx_device.testing._run.process import watch_process, watches
from ovrtx_device.testing._run.startup import BLAME_PLUGIN, children_watched
from ovrtx_device.testing._simulation.api import gpu_count


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption("--check-gpus", action="store_true", help="watch the real GPUs, and fail tests that misuse them")
    group.addoption("--simulate-gpus", type=gpu_count, metavar="N", help="like --check-gpus, but on N simulated GPUs")
    group.addoption(
        "--check-gpus-accept",
        action="append",
        default=[],
        metavar="LINE",
        help="let a known finding pass, named by one of its lines: 'viewer.py:120', or words in it",
    )
    group.addoption(
        "--check-gpus-accept-file",
        action="append",
        default=[],
        metavar="FILE",
        help="a file with one --check-gpus-accept text on each line",
    )


def begin_early(config: pytest.Config) -> None:
    """Start the simulation before any ``conftest.py`` is loaded, since one may ask Warp for its GPUs."""
    options = config.known_args_namespace
    if options.simulate_gpus and not watches:
        with contextlib.suppress(ValueError):  # configure() reports this error
            accept = texts_to_accept(options.check_gpus_accept, options.check_gpus_accept_file)
            config.pluginmanager.register(_CheckedRun(config, options.simulate_gpus, accept))


def configure(config: pytest.Config) -> None:
    options = config.option
    if options.check_gpus and (options.simulate_gpus or (watches and watches[-1].report.simulated)):
        raise pytest.UsageError("--check-gpus watches real GPUs, and this run has simulated ones. Choose one kind.")
    try:
        accept = texts_to_accept(options.check_gpus_accept, options.check_gpus_accept_file)
    except ValueError as error:
        pytest.exit(str(error), returncode=2)
    if watches:  # the run began early, or this is an xdist worker, or it is under `ovrtx-device check`
        report = watches[-1].report
        if options.simulate_gpus not in (None, report.simulated):
            raise pytest.UsageError("--simulate-gpus differs from the GPUs of the enclosing check. Leave it out.")
        report.accept = list(dict.fromkeys(report.accept + accept))
    elif options.check_gpus and (reason := why_there_is_no_gpu()):
        raise pytest.UsageError(f"--check-gpus has no GPU to watch: {reason} Use --simulate-gpus 2 instead.")
    elif options.check_gpus or options.simulate_gpus:
        config.pluginmanager.register(_CheckedRun(config, options.simulate_gpus, accept))


class _CheckedRun:
    def __init__(self, config: pytest.Config, simulate: int | None, accept: list[str]) -> None:
        self._folder, self._stack, self._text = RunFolder(simulate, accept), contextlib.ExitStack(), ""
        config.add_cleanup(self._folder.remove)
        config.add_cleanup(self._stack.close)
        changed = {name: value for name, value in self._folder.environment().items() if os.environ.get(name) != value}
        self._stack.enter_context(mock.patch.dict(os.environ, changed))
        self._stack.enter_context(children_watched(self._folder.path, when_imported))
        self._stack.callback(watch_process(self._folder.path).close)
        config.pluginmanager.import_plugin(BLAME_PLUGIN)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._stack.close()
        report = self._folder.report(is_over=True)
        self._text = "\n\n".join([*map(text_of_finding, report["findings"]), summary_of(report)])
        passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if passed and (failing(report) or report["checker_fault"]):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("checked GPUs")
        terminalreporter.line(self._text)
