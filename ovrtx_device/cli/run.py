"""``ovrtx-device run``: start a program with its GL libraries pinned to one GPU."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import warnings

HELP = "run a program with pyglet, MuJoCo, dm_control and pyrender pinned to one GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] --device DEVICE -- COMMAND [ARGUMENT ...]"
    parser.add_argument("--device", required=True, help='"cuda:1", an index, a GPU UUID, or "rank" under a launcher')
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="run as given, with no shell")


def run(args: argparse.Namespace) -> int:
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command or not command[0]:
        raise ValueError("No command was given. For example: ovrtx-device run --device 1 -- python app.py")
    environment = os.environ | _variables(args.device)
    try:
        return (_wait_for if sys.platform == "win32" else _replace_this_process)(command, environment)
    except OSError as error:
        hint = " There is no shell: give each argument as a word of its own." if " " in command[0] else ""
        print(f"ovrtx-device run: cannot run {command[0]!r}: {error.strerror}.{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as env and the shells do


def _variables(name: str) -> dict[str, str]:
    import warp as wp

    from ovrtx_device import gpus
    from ovrtx_device._device import resolve_device
    from ovrtx_device.gpus._rank import device_for_rank

    # Suppress Warp's start-up banner. It would appear in the program's output, and printing it briefly creates a
    # context on every GPU.
    wp.config.log_level = wp.LOG_WARNING
    device = device_for_rank() if name.strip().lower() == "rank" else resolve_device(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        variables = gpus.graphics_environment(device)
    for warning in caught:
        print(f"ovrtx-device run: {warning.message}", file=sys.stderr)
    return variables


def _replace_this_process(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process, so that signals and the exit status are the program's own."""
    sys.stdout.flush()
    sys.stderr.flush()
    # Python ignores SIGPIPE and SIGXFSZ. Restore their defaults, or the program would ignore them too.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, environment)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Run the program as a child and wait for it, because Windows cannot replace a process.

    This process ignores Ctrl+C meanwhile. The console also sends it to the program, which decides whether to exit.
    """
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call(command, env=environment)
    finally:
        signal.signal(signal.SIGINT, handler)
