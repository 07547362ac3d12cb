"""``ovrtx-device check``: run an unchanged program, and report its stream races and wrong-GPU hand-offs."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import runpy
import sys
import threading
from pathlib import Path

from ovrtx_device.gpus._rank import global_rank

HELP = "run a Python program and report its stream races and wrong-GPU hand-offs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--simulate N] [--json FILE] [--accept LINE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--simulate", type=int, metavar="N", help="use N simulated GPUs and the ovrtx double")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there, one file for each rank")
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="LINE",
        help="let a known finding pass, named by one of its lines: 'viewer.py:120', or words in it; can be repeated",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and its arguments")


def run(args: argparse.Namespace) -> int:
    from ovrtx_device.testing._checker.api import simulating, watching, why_there_is_no_gpu
    from ovrtx_device.testing._checker.report import Report

    is_module, command = args.module is not None, _command(args)
    report = Report(args.accept, simulated=args.simulate)
    if args.simulate is None and (reason := why_there_is_no_gpu()):
        raise RuntimeError(f"There is no GPU to watch: {reason} Add --simulate 2 to run on two simulated GPUs.")
    rank, errors, process = global_rank(), sys.stderr, os.getpid()
    path = args.json and _file_for_rank(args.json.absolute(), rank)
    prefix = "ovrtx-device check" + ("" if rank is None else f" (rank {rank})")

    def save(status: int | None = None) -> None:
        if path:
            content = report.as_json() | {"program": command, "rank": rank, "program_status": status}
            path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def announce(text: str) -> None:
        """At once, so that a program that hangs or is killed still leaves its findings."""
        with contextlib.suppress(OSError, ValueError):  # the program may have closed stderr, or filled the disk
            print(f"{prefix}: {text}\n", file=errors, flush=True)
            save()

    report.on_change = announce
    with watching(report) if args.simulate is None else simulating(report, args.simulate):
        save()  # a path that cannot be written shows before the program runs
        status, _leftovers = _run_program(command, is_module)  # kept, since an array freed at exit is no fault
        if os.getpid() != process:  # a forked child, which is not watched
            sys.exit(status)
    if not errors.closed:
        print(f"{prefix}: {report.summary()}", file=errors, flush=True)
    save(status)
    return status or (1 if report.findings else 2 if report.fault else 0)


def _command(args: argparse.Namespace) -> list[str]:
    """What the program's ``sys.argv`` starts as."""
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


def _run_program(command: list[str], is_module: bool) -> tuple[int, object]:
    """Run it as ``python`` would. Returns its exit status, and what keeps its global variables alive."""
    arguments, search_path = sys.argv, sys.path[:]
    sys.argv = command[:]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    try:
        if is_module:
            return 0, runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        return 0, runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    except SystemExit as exit_:
        if not isinstance(exit_.code, int | None):
            print(exit_.code, file=sys.stderr)
        return (exit_.code or 0) if isinstance(exit_.code, int | None) else 1, exit_
    except BaseException as error:
        own = error.__traceback__
        while own is not None and own.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            own = own.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        return 130 if isinstance(error, KeyboardInterrupt) else 1, error
    finally:
        if any(thread is not threading.current_thread() and not thread.daemon for thread in threading.enumerate()):
            threading._shutdown()  # type: ignore[attr-defined]  # what Python does to wait for a program's threads
        sys.argv, sys.path[:] = arguments, search_path
