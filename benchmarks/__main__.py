"""Runs the benchmarks, prints a table and writes it as JSON."""

import argparse
import dataclasses
import json
import platform
from pathlib import Path

import ovstage
import warp as wp

from benchmarks import calls, checker, frames, loop, poses, stages, tiles
from benchmarks.harness import Effort, Row
from ovrtx_device import resolve_device

GROUPS = {
    "loop": loop.loop,
    "poses": stages.poses,
    "matrices": poses.kernel,
    "points": stages.points,
    "binding": stages.binding,
    "instancer": stages.instancer,
    "tiles": tiles.tiles,
    "with": calls.with_line,
    "torch": calls.torch_on_a_side_stream,
    "list": calls.raw_list,
    "graphs": calls.graphs,
    "frames": frames.frames,
    "growth": frames.growth,
    "checker": checker.newton,
}


def line(row: Row, judged: bool) -> str:
    target = f"at most {row.at_most_extra_us} µs more" if row.at_most_extra_us else f"{row.at_least or 0:.2f}"
    verdict = "" if row.met is None or not judged else f"{target}: {'met' if row.met else 'MISSED'}"
    return (
        f"| {row.work} | {row.against} | {row.theirs_us:,.1f} | {row.ours_us:,.1f} | {row.speed_up:.2f} | {verdict} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, "memory"], default=[*GROUPS, "memory"])
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--shrink", type=int, help="divide the sizes by this (default: 1 on a GPU, 16 on the CPU)")
    parser.add_argument("--rounds", type=int, default=Effort.rounds)
    parser.add_argument("--json", type=Path, default=Path("bench.json"))
    args = parser.parse_args()
    if args.rounds < 1 or (args.shrink is not None and args.shrink < 1):
        parser.error("expected --rounds and --shrink to be 1 or more")

    wp.config.log_level = wp.LOG_WARNING
    device = resolve_device(args.device or ("cuda" if wp.get_cuda_devices() else "cpu"))
    effort = Effort(args.shrink or (1 if device.is_cuda else 16), args.rounds)
    judged = device.is_cuda and effort.shrink == 1
    setting = {
        "device": f"{device} ({device.name})",
        "cuda_driver": wp.get_cuda_driver_version(),
        "warp": wp.__version__,
        "ovstage": ovstage.__version__,
        "python": platform.python_version(),
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()), end="\n\n")
    print("| Work | Against | Theirs, µs | Ours, µs | Speed-up | Target |\n|---|---|--:|--:|--:|---|")
    rows = []
    for name in GROUPS:
        for row in GROUPS[name](device, effort) if name in args.only else ():
            print(line(row, judged), flush=True)
            rows.append({**dataclasses.asdict(row), "speed_up": row.speed_up, "met": row.met if judged else None})
    memories = {}
    for name, measure in (("memory", frames.memory), ("checked_memory", checker.memory)):
        memories[name] = memory = measure(device, effort) if "memory" in args.only else None
        if memory:
            print(f"\n{name}:", ", ".join(f"{key} {value:g}" for key, value in memory.items() if value is not None))
    report = {"version": 1, **setting, **dataclasses.asdict(effort), "rows": rows, **memories}
    args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
