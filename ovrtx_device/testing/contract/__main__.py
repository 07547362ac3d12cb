"""Run the contract checks on real ovrtx and ovstage where they are installed, and on the ovrtx double."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

import warp as wp

from ovrtx_device import resolve_device
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from ovrtx_device.testing.contract import Outcome, check_ovrtx, check_ovstage

_CHECKS = {"ovrtx": check_ovrtx, "ovstage": check_ovstage}  # ovrtx has to start before ovstage does


def _with_doubles(name: str, version: str | None, device: wp.Device | None) -> list[Outcome]:
    if device is None:
        with simulated_gpus(2) as gpus:
            return _with_doubles(name, version, gpus.devices[1])
    with ovrtx_doubles(version) as doubles:
        return _CHECKS[name](getattr(doubles, name), device)


def _subjects(device: wp.Device) -> Iterator[tuple[str, Callable[[], list[Outcome]] | str]]:
    """Yield a title for each library and device, with a function that checks it or the reason to skip it.

    Call each function before taking the next item, because the functions refer to the loop variables.
    """
    for name, check in _CHECKS.items():
        if importlib.util.find_spec(name) is None:
            yield f"real {name}", "it is not installed"
        elif name == "ovrtx" and not device.is_cuda:
            yield f"real {name}", "it needs a GPU"
        else:
            yield f"real {name} on {device}", lambda: check(importlib.import_module(name), device)  # noqa: B023
    if importlib.util.find_spec("ovstage") is not None:
        yield "real ovstage on a simulated GPU", lambda: _with_doubles("ovstage", None, None)
    for where in (None, device):  # last, because the double starts ovstage too
        for version in (f"0.{minor}" for minor in range(4, 8)):
            title = f"the ovrtx {version} double on {where or 'a simulated GPU'}"
            yield title, lambda: _with_doubles("ovrtx", version, where)  # noqa: B023


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ovrtx_device.testing.contract", description=__doc__)
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the first GPU, or else the CPU)")
    parser.add_argument("--verbose", action="store_true", help="list every check, with the traceback of a failure")
    parser.add_argument(
        "--require", action="append", default=[], choices=["gpu", "ovrtx"], help="exit with 1 if this cannot be checked"
    )
    options = parser.parse_args(arguments)
    wp.config.log_level = wp.LOG_WARNING
    try:
        device = resolve_device(options.device or wp.get_preferred_device())
    except ValueError as error:
        parser.error(str(error))
    if "ovrtx" in options.require and importlib.util.find_spec("ovrtx") is None:
        print("--require ovrtx was given, and it is not installed. Install it in this environment.", file=sys.stderr)
        return 1
    if options.require and not device.is_cuda:
        print(
            f"--require {options.require[0]} needs a GPU, and the device is the CPU. `ovrtx-device doctor` says more.",
            file=sys.stderr,
        )
        return 1
    try:
        return _report(device, options.verbose)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _report(device: wp.Device, verbose: bool) -> int:
    failures = 0
    for title, check in _subjects(device):
        if isinstance(check, str):
            print(f"{title}: not run, {check}")
            continue
        try:
            outcomes = check()
        except Exception as error:
            outcomes = [Outcome("it starts and ends cleanly", error)]
        failed = sum(outcome.error is not None for outcome in outcomes)
        skipped = sum(outcome.skipped is not None for outcome in outcomes)
        print(f"{title}: {len(outcomes) - failed - skipped} passed, {failed} failed, {skipped} skipped", flush=True)
        for outcome in outcomes:
            if outcome.error is not None:
                print(f"  FAILED {outcome.claim}: {type(outcome.error).__name__}: {outcome.error}")
                if verbose:
                    traceback.print_exception(outcome.error, file=sys.stdout)
            elif verbose:
                print(f"  skipped {outcome.claim}: {outcome.skipped}" if outcome.skipped else f"  ok {outcome.claim}")
        failures += failed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
