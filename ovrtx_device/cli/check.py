"""``ovrtx-device check``: run an unchanged program, and report its stream races and wrong-GPU hand-offs."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import io
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ovrtx_device.gpus._rank import global_rank

HELP = "run a Python program and report its stream races and wrong-GPU hand-offs"

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--simulate", type=int, metavar="N", help="use N simulated GPUs and the ovrtx double")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON, one file per rank")
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="LINE",
        help="accept a known finding by one of its source lines: 'viewer.py:120', or text in that line; repeatable",
    )
    parser.add_argument(
        "--accept-file", action="append", default=[], metavar="FILE", help="a file with one --accept text on each line"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and its arguments")


def run(args: argparse.Namespace) -> int:
    """Check the program, and return the exit status.

    The program runs in a child process, so that it behaves as it does under ``python``, and so that the summary is
    printed even if the program crashes or is killed.
    """
    from ovrtx_device.testing._checker import api
    from ovrtx_device.testing._checker.report import texts_to_accept
    from ovrtx_device.testing._checker.summary import failing, identity_of, summary_of
    from ovrtx_device.testing._ordering.reports import text_of_finding
    from ovrtx_device.testing._run.folder import RunFolder
    from ovrtx_device.testing._simulation.api import gpu_count

    command, accept = _command(args), texts_to_accept(args.accept, args.accept_file)
    if args.simulate is not None:
        gpu_count(args.simulate)
    elif reason := api.why_there_is_no_gpu():
        raise RuntimeError(f"There is no GPU to watch: {reason} Add --simulate 2 to run on two simulated GPUs.")
    rank, announced, last_state = global_rank(), set[object](), object()
    path = args.json and _file_for_rank(args.json.absolute(), rank)
    prefix = "ovrtx-device check" + ("" if rank is None else f" (rank {rank})")

    def update(status: int | None = None) -> dict[str, Any]:
        """Print new findings and rewrite the JSON file, so that both are current if the program hangs or is killed."""
        report = folder.report(is_over=status is not None)
        for finding in report["findings"]:
            if identity_of(finding) not in announced:
                announced.add(identity_of(finding))
                print(f"{prefix}: {text_of_finding(finding)}\n", file=sys.stderr, flush=True)
        if status is not None:
            print(f"{prefix}: {summary_of(report)}", file=sys.stderr, flush=True)
        if path:
            content = report | {"program": command, "rank": rank, "program_status": status}
            path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        return report

    def update_if_changed() -> None:
        nonlocal last_state
        with contextlib.suppress(OSError):  # the final update() raises the error if it persists
            if last_state != (last_state := folder.state()):
                update()

    folder = RunFolder(args.simulate, accept)
    try:
        update()  # fail before the program runs if the JSON file cannot be written
        program = ["-m", *command] if args.module is not None else ["--", *command]
        status = _run_python(program, folder.environment(), update_if_changed)
        report = update(status)
    finally:
        folder.remove()
    return status or (1 if failing(report) else 2 if report["checker_fault"] else 0)


def _command(args: argparse.Namespace) -> list[str]:
    """Return the script or module name, followed by its arguments."""
    if args.module is not None:
        command: list[str] = args.module + args.program  # argparse splits them at a "--"
    else:
        command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command or not command[0]:
        raise ValueError("Name the program to check. For example: ovrtx-device check train.py --steps 10")
    if args.module is None and not os.path.exists(command[0]):
        hint = " Give the script itself, with no interpreter before it." if command[0].startswith("python") else ""
        raise ValueError(f"There is no script {command[0]!r}.{hint or ' For a module, use -m MODULE.'}")
    return command


def _file_for_rank(path: Path, rank: int | None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if rank is None else path.with_stem(f"{path.stem}.rank{rank}")


def _run_python(arguments: list[str], environment: dict[str, str], meanwhile: Callable[[], None]) -> int:
    """Run this interpreter in a child with the same options, forward signals, and return a shell-style status."""
    options = [word for word in subprocess._args_from_interpreter_flags() if word not in ("-E", "-I", "-S")]  # type: ignore[attr-defined]
    options += ["-u"] * isinstance(getattr(sys.__stdout__, "buffer", None), io.RawIOBase)
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    die_with_us = prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
    child = subprocess.Popen(
        [sys.executable, *options, *arguments], env=environment, close_fds=False, preexec_fn=die_with_us
    )

    def forward(number: int, frame: object) -> None:
        if not (signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _is_in_foreground()):
            child.send_signal(number)

    with contextlib.ExitStack() as handlers:
        for number in (getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)):
            handlers.callback(signal.signal, number, signal.signal(number, forward))
        while child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            meanwhile()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _is_in_foreground() -> bool:
    """Whether this process is in the terminal's foreground group, in which case Ctrl-C already reaches the child."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return sys.platform == "win32"
