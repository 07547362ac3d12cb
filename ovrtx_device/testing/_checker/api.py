"""Implements ``checked_gpus``, and the contexts that watch a whole program on real or on simulated GPUs."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import warp as wp

from ovrtx_device.gpus._survey import describe_failure, survey
from ovrtx_device.testing._checker.cuda import Cuda
from ovrtx_device.testing._checker.cupti import CannotListen
from ovrtx_device.testing._checker.driver_calls import listening
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._checker.summary import summary_of
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._doubles.api import doubles_for_a_run
from ovrtx_device.testing._doubles.module import ovrtx as ovrtx_double
from ovrtx_device.testing._intercept.imports import when_imported
from ovrtx_device.testing._intercept.ovrtx import watch_ovrtx
from ovrtx_device.testing._intercept.ovstage.watching import watch_ovstage
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.reports import POSSIBLE_RACE, text_of_finding
from ovrtx_device.testing._ordering.tracker import running_tracker
from ovrtx_device.testing._ordering.watcher import running_watcher, watchers
from ovrtx_device.testing._simulation.api import simulated_gpus
from ovrtx_device.testing._simulation.running import drivers

_TESTED = {"warp": ((1, 17), (1, 20)), "torch": ((2, 11), (2, 13))}
_PROFILERS = {
    "torch.autograd.profiler": "_prepare_profiler",
    "jax._src.profiler": "start_trace",
    "jax.profiler": "start_trace",
}


@contextlib.contextmanager
def checked_gpus(*, accept: Iterable[str] = ()) -> Iterator[dict[str, Any]]:
    """Watch the work that the block does on the real GPUs, and raise at its end if there were any findings.

    It sees Warp, torch, ovstage and ovrtx, and with CUPTI any other library. It adds no waits. It yields a dictionary,
    which it fills on exit with the report that ``ovrtx-device check --json`` writes. A possible race is only printed.

    Args:
        accept: Known findings to ignore, each named by one of its lines: ``"viewer.py:120"``, or words in that line.

    Raises:
        SimulationError: Work was on the wrong device, out of order, or on memory that was no longer valid. The
            error is the first finding, with the others as notes. If the block raises, all findings become notes on
            its exception.
        RuntimeError: There is no GPU, a simulation or another such block is running, or the checker itself failed.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device.testing import checked_gpus, simulated_gpus
        >>> with checked_gpus() if wp.is_cuda_available() else simulated_gpus():
        ...     wp.zeros(4, device="cuda:0").fill_(1.0)
    """
    report, result = Report(accept), dict[str, Any]()
    if running_tracker() is not None:
        raise RuntimeError("checked_gpus() watches real GPUs. Inside simulated_gpus() the work is checked already.")
    if not wp.is_cuda_available():
        raise RuntimeError("checked_gpus() needs a GPU, and Warp finds none. Without one, use simulated_gpus().")
    outer = running_watcher()
    is_in_a_run = isinstance(outer, GpuWatcher) and outer.serves_a_run
    try:
        with _part_of_a_run(report, outer) if is_in_a_run else watching(report):
            yield result
    except BaseException as error:
        _add_notes(error, [*report.findings, *filter(None, [report.fault])])
        raise
    finally:
        result.update(report.as_json())
        for finding in result["findings"]:
            if finding["kind"] == POSSIBLE_RACE:
                print(text_of_finding(finding), file=sys.stderr)
    if report.findings:
        first, *others = report.findings
        raise _add_notes(first.error, [*others, summary_of(result)])
    if report.fault:
        raise RuntimeError(report.fault)


def why_there_is_no_gpu() -> str | None:
    """Return why there is no GPU, or ``None``. A child process asks CUDA, so the program can still choose its GPUs."""
    listing = survey(["cuda"])["cuda"]
    if listing.entries:
        return None
    return "CUDA shows this process no GPU." if listing.status == "ok" else describe_failure("cuda", listing)


@contextlib.contextmanager
def watching(report: Report, cuda: Cuda | None = None, *, serves_a_run: bool = False) -> Iterator[None]:
    """Watch the work on the real GPUs, and collect the findings in ``report`` instead of raising them."""
    if running_watcher() is not None:
        raise RuntimeError("A check is running already, and sees this block too. Checks do not nest.")
    watcher = GpuWatcher(report, cuda or Cuda())
    watcher.serves_a_run = serves_a_run

    def last_checks() -> None:
        watcher.catch_up()
        report.watched += collections.Counter({"ovstage and ovrtx accesses": watcher.tracker.library_operations})
        if report.is_watching:
            watcher.tracker.report_left_open()

    report.last_checks = last_checks
    watchers.append(watcher)
    try:
        with Patches() as patches:
            _listen_to_driver(patches, watcher)
            watcher.tell(_hook_libraries, patches, watcher)
            try:
                yield
            except BaseException:
                report.is_watching = False  # what an exception leaves open is no fault
                raise
            finally:
                with watcher.guarded():
                    last_checks()
    finally:
        report.is_watching = False
        watchers.remove(watcher)


@contextlib.contextmanager
def _part_of_a_run(report: Report, watcher: Any) -> Iterator[None]:
    """Inside a checked run, send the findings of this block to ``report`` instead of to the run's report."""
    watcher.catch_up()
    tracker, whole = watcher.tracker, watcher.report
    watched, not_seen, left_open = whole.watched.copy(), whole.not_seen.copy(), set(tracker.left_open)
    with Patches() as patches:
        patches.replace(tracker.findings, "listener", lambda _: report.add_finding)
        try:
            yield
            watcher.tell(tracker.report_left_open, left_open)
        finally:
            report.watched, report.not_seen = whole.watched - watched, whole.not_seen - not_seen
            report.fault, report.without_driver = whole.fault, whole.without_driver


@contextlib.contextmanager
def simulating(report: Report, count: int) -> Iterator[None]:
    """Run the block on ``count`` simulated GPUs with the ovrtx double, and collect the findings in ``report``.

    The GPUs are created when the program initializes Warp, so that the program can configure Warp first.
    """
    from ovrtx_device.testing._checker.warp_hooks import when_warp_starts
    from ovrtx_device.testing._simulation.warp_patches import teach_torch

    def begin(runtime: object) -> None:
        simulation.enter_context(simulated_gpus(count))
        driver = drivers[-1]
        driver.tracker.findings.listener, driver.tracker.findings.on_refusal = report.add_finding, report.add_refusal
        driver.serves_a_run = True

        def last_checks() -> None:
            driver.last_checks()
            report.watched["simulated operations"] = driver.tracker.operations

        report.last_checks = last_checks

    with contextlib.ExitStack() as simulation, Patches() as patches, doubles_for_a_run():
        teach_torch(patches)
        when_warp_starts(patches, begin)
        try:
            yield
            report.last_checks()
        finally:
            report.is_watching = False


def _listen_to_driver(patches: Patches, watcher: GpuWatcher) -> None:
    """Subscribe to CUPTI. It allows one subscriber, so unsubscribe for good if the program starts a profiler."""
    subscription = patches.enter_context(contextlib.ExitStack())
    try:
        subscription.enter_context(listening(watcher))
    except CannotListen as why:
        watcher.driver.fall_back(str(why))
        return

    def unsubscribing_first(start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def started(*args: Any, **kwargs: Any) -> Any:
            subscription.close()
            watcher.tell(watcher.driver.fall_back, "the program started a profiler, which needs CUPTI for itself")
            return start(*args, **kwargs)

        return started

    for module, name in _PROFILERS.items():
        patches.callback(when_imported(module, functools.partial(patches.replace, name=name, wrap=unsubscribing_first)))


def _hook_libraries(patches: Patches, watcher: GpuWatcher) -> None:
    # Imported here, so that a change in a library's internals cannot break the import of this package.
    from ovrtx_device.testing._checker.warp_hooks import watch_warp

    report, simulation = watcher.report, running_tracker()

    def current_watcher() -> GpuWatcher | None:
        """Return ``None`` once the check has stopped, or inside a nested simulation, which checks its own GPUs."""
        return watcher if report.is_watching and running_tracker() is simulation else None

    def on_torch(torch: ModuleType) -> None:
        from ovrtx_device.testing._checker.torch_hooks import watch_torch

        _note_untested_version(report, torch)
        watch_torch(patches, watcher)

    def on_ovstage(ovstage: ModuleType) -> None:
        if getattr(getattr(ovstage, "Stage", None), "__module__", "").startswith("ovstage"):  # and not a mock
            watch_ovstage(patches, ovstage, current_watcher)

    def on_ovrtx(ovrtx: ModuleType) -> None:
        if ovrtx is not ovrtx_double:
            watch_ovrtx(patches, ovrtx, current_watcher)

    _note_untested_version(report, wp)
    watch_warp(patches, watcher)
    watch_ovrtx(patches, ovrtx_double, current_watcher)  # ovrtx_doubles() installs it with no import
    for name, hook in (("torch", on_torch), ("ovstage", on_ovstage), ("ovrtx", on_ovrtx)):
        patches.callback(when_imported(name, functools.partial(watcher.tell, hook)))


def _note_untested_version(report: Report, module: ModuleType) -> None:
    oldest, newest = _TESTED[module.__name__]
    if not oldest <= tuple(int(part) for part in str(module.__version__).split(".")[:2]) <= newest:
        span = " to ".join(".".join(map(str, end)) for end in (oldest, newest))
        report.warn(f"The checker knows {module.__name__} {span}. With {module.__version__} it may miss some work.")


def _after_fork() -> None:
    for watcher in watchers:
        if isinstance(watcher, GpuWatcher):
            watcher.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _add_notes(error: BaseException, notes: list[object]) -> BaseException:
    for note in notes:
        error.add_note(str(note))
    return error
