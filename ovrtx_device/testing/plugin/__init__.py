"""Fixtures, GPU markers and failure reports for pytest. Switch them on with ``-p ovrtx_device.testing.plugin``."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import pytest

from ovrtx_device import testing
from ovrtx_device.testing.plugin import _checked, _needs, _oom, _skips

__all__: list[str] = []

_OOM = pytest.StashKey[_oom.OomReports]()
_UNMET = pytest.StashKey[_needs.Unmet]()


@pytest.fixture
def simulated() -> Iterator[testing.SimulatedGpus]:
    """Two simulated GPUs for the whole test: ``simulated_gpus(2)``."""
    with testing.simulated_gpus(2) as gpus:
        yield gpus


@pytest.fixture
def doubles(simulated: testing.SimulatedGpus) -> Iterator[testing.Doubles]:
    """The ovrtx double, and real ovstage if it is installed, on those GPUs: ``ovrtx_doubles()``."""
    with testing.ovrtx_doubles() as installed:
        yield installed


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ovrtx_device")
    for need in _needs.NEEDS:
        spellings = dict.fromkeys([need.option, f"--require-{need.marker}"])
        group.addoption(*spellings, action="store_true", help=f"fail tests marked {need.marker} instead of skipping")
    group.addoption("--oom-report-dir", metavar="DIR", help="where out-of-memory reports go (rootdir/oom-reports)")
    _checked.add_options(group)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _checked.begin_early(early_config)


def pytest_configure(config: pytest.Config) -> None:
    for need in _needs.NEEDS:
        config.addinivalue_line("markers", f"{need.marker}: needs {need.what}; skipped only if known to be absent")
    config.stash[_OOM] = _oom.OomReports(config)
    config.pluginmanager.register(config.stash[_OOM])
    _checked.configure(config)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Runs after pytest has honoured the test's own skip marks, and before any of its fixtures."""
    if unmet := _needs.unmet_need(item):
        item.stash[_UNMET] = unmet
        if unmet.fails:
            pytest.fail(unmet.message, pytrace=False)
        pytest.skip(unmet.message)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    oom, errors = item.config.stash[_OOM], []
    if call.excinfo:
        errors.append(call.excinfo.value)
        oom.record(errors[-1], item.nodeid, call.when)
    report = yield
    # The error of a unittest test is available only after the yield.
    if call.excinfo and not any(call.excinfo.value is error for error in errors):
        errors.append(call.excinfo.value)
        oom.record(errors[-1], item.nodeid, call.when)
    oom.attach(report)
    _skips.expose_compile_error(item.config, report, errors)
    if call.when == "setup" and (unmet := item.stash.get(_UNMET, None)):
        if unmet.fails:
            _skips.fail(report, unmet.message)  # even under an xfail mark
        else:
            # Report the skip at the test's line, and not at this file's.
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, unmet.message)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if excinfo := getattr(getattr(report, "call", None), "excinfo", None):
        oom = collector.config.stash[_OOM]
        oom.record(excinfo.value, collector.nodeid, "collection")
        oom.attach(report)
        _skips.expose_compile_error(collector.config, report, [excinfo.value])
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    _skips.summarise_not_run(terminalreporter)
