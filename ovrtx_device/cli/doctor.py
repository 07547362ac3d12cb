"""``ovrtx-device doctor``: list each GPU's index in CUDA, NVML, EGL and Vulkan, and report set-up problems."""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

HELP = "list the GPUs as CUDA, NVML, EGL and Vulkan number them, and check the set-up"

_COLUMNS = {"cuda": "CUDA", "nvml": "NVML", "egl": "EGL", "vulkan": "Vulkan"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    parser.add_argument(
        "--timeout", type=_seconds, default=1.8, metavar="SECONDS", help="how long to wait for drivers (default: 1.8)"
    )
    parser.add_argument(
        "--require", action="append", default=[], choices=["gpu", "ovrtx"], help="exit with 1 if this is absent"
    )


def run(args: argparse.Namespace) -> int:
    from ovrtx_device.cli._doctor_report import gather

    report = gather(args.timeout, args.require)
    print(json.dumps(report, indent=2) if args.json else as_text(report))
    return 0 if report["ok"] else 1


def as_text(report: dict[str, Any]) -> str:
    """Format the report as text. The text contains no information that the JSON lacks."""
    versions = {name: version or "not found" for name, version in report["versions"].items()}
    lines = [
        *_table(report["gpus"]),
        "",
        f"Driver:  {versions['driver']} (CUDA: {versions['driver_cuda']})",
        f"Warp:    {versions['warp']} (CUDA: {versions['warp_cuda']})",
        f"ovrtx:   {versions['ovrtx']}",
        f"ovstage: {versions['ovstage']}",
        f"Worker:  {_worker(report['worker'])}",
        *(f"{name} is {'not set' if value is None else repr(value)}" for name, value in report["environment"].items()),
    ]
    for finding in report["findings"]:
        lines += ["", *_wrap(f"{finding['severity']}: {finding['message']}", ""), *_wrap(finding["fix"], "  Fix: ")]
    if not report["findings"]:
        lines += ["", "No findings."]
    # Names and messages come from drivers and the environment: escape control characters before printing.
    return "\n".join("".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line) for line in lines)


def _table(gpus: list[dict[str, Any]]) -> list[str]:
    if not gpus:
        return ["No library lists a device."]
    rows = [[*_COLUMNS.values(), "Name", "Memory", "PCI", "UUID"]]
    for gpu in gpus:
        memory = gpu["total_memory"] and f"{gpu['total_memory'] / 2**30:.0f} GiB"
        cells = [*(gpu[api] for api in _COLUMNS), gpu["name"] or None, memory, gpu["pci_address"], gpu["uuid"]]
        rows.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _worker(worker: dict[str, Any] | None) -> str:
    if worker is None:
        return "no launcher found"
    size = "" if worker["local_size"] is None else f" of {worker['local_size']}"
    return f"local rank {worker['local_rank']}{size} under {worker['launcher']}, on {worker['device'] or 'no GPU'}"


def _wrap(text: str, start: str) -> list[str]:
    return textwrap.wrap(
        text, 100, initial_indent=start, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text.strip().removesuffix("s"))
    except ValueError:
        seconds = 0.0
    if not 0 < seconds <= 3600:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0 and up to 3600, found {text!r}")
    return seconds
