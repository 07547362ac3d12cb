"""Merges each process's record into the JSON report of a check, and formats its summary."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from ovrtx_device.testing._ordering.reports import POSSIBLE_RACE, text_of_echoes

_WITHOUT_DRIVER = "code that calls CUDA itself, as NCCL and native extensions do, and "
_OF_OTHER_KERNELS = "whether {} kernels read or write an argument, and how far they reach from its address"
_UNSEEN_CHILDREN = " that are not Python, or that a shell gives another PYTHONPATH"


def combined(records: list[dict[str, Any]], simulated: int | None, *, sees_children: bool) -> dict[str, Any]:
    """Merge records, any field of which may be missing. The same finding in several processes is reported once."""

    def joined(field: str) -> list[Any]:
        return list(dict.fromkeys(item for record in records for item in record.get(field, ())))

    def summed(field: str) -> list[tuple[str, int]]:
        return sorted(sum((collections.Counter(r.get(field)) for r in records), collections.Counter[str]()).items())

    findings = list(_merged(finding for record in records for finding in record.get("findings", ())))
    used = {finding["accepted_by"] for finding in findings} | {*joined("used_accept")}
    others = [what.removesuffix(" kernels") for what, _ in summed("watched") if what.endswith(" kernels")]
    without_driver = simulated or not all(record.get("hears_driver", True) for record in records)
    return {
        "version": 1,
        "simulated_gpus": simulated,
        "findings": [{k: v for k, v in f.items() if k != "accepted_by"} for f in findings if not f["accepted_by"]],
        "accepted": [finding for finding in findings if finding["accepted_by"]],
        "unused_accept": sorted({*joined("accept")} - used),
        "watched": dict(summed("watched")),
        "not_seen": [
            *(f"{what} ({counted(count, 'time')})" for what, count in summed("not_seen")),
            *joined("libraries"),
            *["real ovrtx, for which a double stood in"] * bool(simulated),
            *[_OF_OTHER_KERNELS.format(" and ".join(f"{name}'s" for name in others))] * bool(others),
            _WITHOUT_DRIVER * bool(without_driver) + "child processes" + _UNSEEN_CHILDREN * sees_children,
        ],
        "warnings": joined("warnings"),
        "checker_fault": " ".join(dict.fromkeys(filter(None, (record.get("fault") for record in records)))) or None,
    }


def identity_of(finding: dict[str, Any]) -> object:
    lines = (line for step in finding["steps"] for line in (step, step["caller"] or step))
    places = frozenset((line["file"], line["line"]) for line in lines)
    return finding["headline"] if finding["kind"] == "misuse" else finding["kind"], places, finding.get("accepted_by")


def _merged(findings: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    alike = collections.defaultdict(list)
    for finding in findings:
        alike[identity_of(finding)].append(finding)
    return (same[0] | {"count": sum(finding["count"] for finding in same)} for same in alike.values())


def failing(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The findings that fail a check."""
    return [finding for finding in report["findings"] if finding["kind"] != POSSIBLE_RACE]


def summary_of(report: dict[str, Any]) -> str:
    certain, accepted = len(failing(report)), len(report["accepted"])
    possible = len(report["findings"]) - certain
    counts = [
        counted(certain, "finding"),
        possible and counted(possible, "possible race"),
        accepted and f"{accepted} accepted",
    ]
    lines = [", and ".join(str(count) for count in counts if count) + "."]
    for finding in report["findings"]:
        own = (step["caller"] or step for step in finding["steps"])
        places = " and ".join(dict.fromkeys(f"{line['file']}:{line['line']}" for line in own))
        lines.append(f"  {finding['kind']}, {counted(finding['count'], 'time')}: {places}")
        lines += [f"    {echoes}" for echoes in [text_of_echoes(finding)] if echoes]
    lines += [f"No finding matched the accepted text {text!r}." for text in report["unused_accept"]]
    watched = ", ".join(f"{what} {count:,}" for what, count in report["watched"].items())
    lines += [f"Watched: {watched or 'no GPU work at all'}.", f"Not seen: {'; '.join(report['not_seen'])}."]
    return "\n".join([*lines, *report["warnings"], *filter(None, [report["checker_fault"]])])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
