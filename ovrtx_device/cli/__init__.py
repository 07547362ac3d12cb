"""The ``ovrtx-device`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ovrtx_device.cli import check, demo, doctor, run

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status. An error that the user can fix is printed, with status 2."""
    parser = argparse.ArgumentParser(prog="ovrtx-device", description="One GPU, the right stream.")
    commands = parser.add_subparsers(dest="subcommand", required=True)
    modules = {"check": check, "demo": demo, "doctor": doctor, "run": run}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.HELP, description=module.HELP))
    args = parser.parse_args(argv)
    try:
        return int(modules[args.subcommand].run(args))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"ovrtx-device {args.subcommand}:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\novrtx-device {args.subcommand}: interrupted", file=sys.stderr)
        return 130  # as a shell reports it
