"""Combines the JSON files of several benchmark runs into one table of medians."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

_NOTABLE_SPREAD = 1.1


def line(runs: tuple[dict[str, Any], ...]) -> str:
    """Format one row. The speed-up is the median of each run's own ratio, with its range if that is over 10%."""
    theirs, ours, speed_up = (
        statistics.median(run[key] for run in runs) for key in ("theirs_us", "ours_us", "speed_up")
    )
    low, high = (extreme(run["speed_up"] for run in runs) for extreme in (min, max))
    spread = f" ({low:.2f} to {high:.2f})" if high > low * _NOTABLE_SPREAD else ""
    return f"| {runs[0]['work']} | {runs[0]['against']} | {theirs:,.1f} | {ours:,.1f} | {speed_up:.2f}{spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.medians", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the --json file of each run")
    tables = [json.loads(path.read_text())["rows"] for path in parser.parse_args().files]
    if len({tuple((row["work"], row["against"]) for row in table) for table in tables}) > 1:
        parser.error("the files have different rows: give each run the same --only and --shrink")
    print("| Work | Against | Theirs, µs | Ours, µs | Speed-up |\n|---|---|--:|--:|--:|")
    for runs in zip(*tables, strict=True):
        print(line(runs))


if __name__ == "__main__":
    main()
