"""Turn a skip that hides a compile error into a failure, and count the other skips in the final summary."""

from __future__ import annotations

import re
import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest
import warp as wp

from ovrtx_device.oom._failure import as_allocation_failure, linked_exceptions, message_of
from ovrtx_device.oom._text import printable

# Warp's code-generation errors share no base class, so they are matched by name. The other names are from
# cuda.core, cuda-bindings and CuPy.
_CLASSES = re.compile(r"WarpCodegen\w*Error|NVRTCError|nvrtcError|nvJitLinkError|CompileException")
_MESSAGES = re.compile(
    r"Error while parsing function|kernel build failed with error code|Failed to compile LTO|"
    r"Failed to load CUDA module|NVRTC_ERROR_(?:COMPILATION|INVALID_OPTION)|nvrtc: error"
)
_UNSUPPORTED = re.compile(
    r"\A(?:CUDA \d+\.\d+|cuda_arch_suffix=\"\w\") requires sm_\d+ or higher|"
    r"nvrtc: error: invalid value for --gpu-architecture"
)
_PRINTED = re.compile(r"\berror\b.*:", re.IGNORECASE)
_EARLIER_OUTPUT = pytest.StashKey[dict[str, str]]()

Report = pytest.TestReport | pytest.CollectReport


def fail(report: Report, message: str) -> None:
    report.outcome, report.longrepr = "failed", message
    vars(report).pop("wasxfail", None)


def expose_compile_error(config: pytest.Config, report: Report, errors: Iterable[BaseException]) -> None:
    """Fail ``report`` if it is a skip or an xfail with a compile error behind it."""
    links = (link for error in errors for link in linked_exceptions(error)) if not report.passed else ()
    broken = next((link for link in links if _is_compile_error(link) and not _is_unsupported(link)), None)
    if broken is None:
        return
    compiler = _compiler_output(config, report, message_of(broken))
    if report.skipped:
        reason = getattr(report, "wasxfail", None)
        hidden = f"an xfail ({reason})" if reason is not None else f"a skip ({_skip_reason(report)})"
        fail(
            report,
            f"A compile error was reported as {hidden}. Fix the kernel, or expect the error with pytest.raises.\n\n"
            f"{''.join(traceback.format_exception(broken, limit=2, chain=False))}{compiler}",
        )


def _warp_frames(error: BaseException) -> dict[str, Any]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {f.f_code.co_name: f for f in frames if f.f_globals.get("__name__", "").startswith("warp.")}


def _is_compile_error(error: BaseException) -> bool:
    if not isinstance(error, Exception) or as_allocation_failure(error):  # a module may fail to load for lack of memory
        return False
    if any(_CLASSES.fullmatch(base.__name__) for base in type(error).__mro__):
        return True
    # Whatever its type, an error from inside Warp's build of a module means that the module did not compile.
    return "_compile" in _warp_frames(error) or (
        not isinstance(error, AssertionError) and _MESSAGES.search(message_of(error)) is not None
    )


def _is_unsupported(error: BaseException) -> bool:
    """Whether the compiler rejected the GPU architecture. This depends on the error, not on the skip's reason."""
    message = message_of(error)
    build = _warp_frames(error).get("build_cuda")
    if build is not None and message.endswith("error code 5"):  # NVRTC_ERROR_INVALID_OPTION, for any option
        arch = build.f_locals.get("arch")
        return isinstance(arch, int) and arch not in wp.get_cuda_supported_archs()
    return _UNSUPPORTED.search(message) is not None


def _compiler_output(config: pytest.Config, report: Report, message: str) -> str:
    """The compiler's output for a failed build, from this test or an earlier one.

    Warp's native compilers print their message only once, and a later launch repeats only the exception.
    """
    if "kernel build failed" not in message:
        return ""
    earlier = config.stash.setdefault(_EARLIER_OUTPUT, {})
    if _PRINTED.search(report.capstderr):
        earlier[message] = f"\nThe last build that failed this way, in {report.nodeid}, printed:\n{report.capstderr}"
        return f"\nThe compiler printed:\n{report.capstderr}"
    return earlier.get(message, "\nThe compiler printed its message to standard error when the module was first built.")


def _skip_reason(report: Report) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped").removeprefix(": ") or "no reason given"


def summarise_not_run(terminal: pytest.TerminalReporter) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for report in terminal.stats.get("skipped", ()):
        counts["module" if report.when == "collect" else "test", _skip_reason(report)] += 1
    for report in terminal.stats.get("xfailed", ()):
        if report.when == "setup":
            counts["test", f"xfail: {report.wasxfail.removeprefix('[NOTRUN] ') or 'no reason given'}"] += 1
    if counts:
        terminal.section("not run", yellow=True)
        for (noun, reason), count in sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])):
            terminal.write_line(f"{count:5} {noun + 's' * (count > 1):7} {printable(reason)}")
