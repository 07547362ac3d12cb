"""Format the out-of-memory report as text, from the same data as the JSON report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ovrtx_device.oom._failure import format_bytes

_NO_PROCESSES = "none listed, which proves nothing: a container may hide them"
_TITLES = {
    "failure": "Failure",
    "process": "Process",
    "gpu": "The GPU, from inside this process",
    "cards": "A GPU of this machine",
    "host": "Host",
    "unanswered": "Probes that gave no answer",
}


def as_text(data: dict[str, Any]) -> str:
    lines = [f"Out of memory. {data['verdict']['summary']}"]
    for key, title in _TITLES.items():
        for section in data[key] if key == "cards" else [data[key]]:
            rows = [(name.removesuffix("_bytes").replace("_", " "), value) for name, value in _rows(section)]
            if rows:
                width = max(len(name) for name, _ in rows)
                lines += ["", title, *(f"  {name:{width}}  {value}" for name, value in rows)]
    lines += ["", *data["traceback"].splitlines()]
    return "".join(f"{printable(line)}\n" for line in lines)


def printable(text: str) -> str:
    """Escape unprintable characters, so that ``text`` is one line, has no terminal control codes and can be encoded."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _rows(section: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if name == "processes":
            for process in sorted(value, key=lambda process: -(process["used_bytes"] or 0)):
                size = format_bytes(process["used_bytes"])
                yield f"pid {process['pid']}", f"{size}  {process['name'] or ''}".rstrip()
            if not value:
                yield name, _NO_PROCESSES
        elif name == "pools":
            for role, pool in value.items():
                known = (f"{key.removesuffix('_bytes').replace('_', ' ')} {cell}" for key, cell in _rows(pool))
                yield f"{role} pool", ", ".join(known)
        elif isinstance(value, dict):
            if value:
                yield name, ", ".join(f"{key}={entry}" for key, entry in value.items())
        elif value is not None:
            yield name, _cell(name, value)


def _cell(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        return format_bytes(value)
    if name in ("handle", "current_context"):
        return hex(value) if value else "none"
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
