"""Records what a check has found, watched and missed in one process. ``summary`` merges and formats these records."""

from __future__ import annotations

import collections
import dataclasses
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ovrtx_device.testing._checker.summary import combined
from ovrtx_device.testing._ordering.reports import POSSIBLE_RACE, Finding

_UNSEEN_LIBRARIES = {
    "cupy": "CuPy",
    "jax": "JAX",
    "numba.cuda": "Numba",
    "torch._inductor.runtime.triton_heuristics": "kernels made by torch.compile",
    "triton": "Triton",
    "ovphysx": "ovphysx",
    "omni.physx": "PhysX",
}
"""Libraries whose work is visible only through the CUDA driver, by module name."""


def texts_to_accept(texts: Iterable[str] | str, files: Iterable[str | Path] = ()) -> list[str]:
    """The texts, and the lines of the files. Raises ``ValueError`` for a blank text or a file that cannot be read."""
    accepted = [texts] if isinstance(texts, str) else list(texts)
    for text in accepted:
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"To accept a finding, name one of its lines, as in 'renderer.py:120'. Got {text!r}.")
    for file in files:
        try:
            accepted += filter(None, map(str.strip, Path(file).read_text("utf-8-sig").splitlines()))
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "It is not UTF-8 text"
            raise ValueError(
                f"Cannot read the accept file {str(file)!r}: {why}. Check its path and contents."
            ) from None
    return accepted


def accepting_text(texts: Iterable[str], lines: list[str]) -> str | None:
    """The first text that one of the lines has as whole words: ``app.py:12`` is not in ``my_app.py:120``."""
    for text in texts:
        start, end = (r"\b" if re.match(r"\w", edge) else "" for edge in (text.strip()[0], text.strip()[-1]))
        if any(re.search(start + re.escape(text.strip()) + end, line) for line in lines):
            return text
    return None


class Report:
    """One process's results. A finding is accepted if at every occurrence one of its lines matches ``accept``."""

    def __init__(self, accept: Iterable[str] | str = (), *, simulated: int | None = None) -> None:
        self.accept, self.simulated = texts_to_accept(accept), simulated
        self.watched: collections.Counter[str] = collections.Counter()
        self.not_seen: collections.Counter[str] = collections.Counter()
        self.is_watching = True
        self.fault: str | None = None
        """Why the checking stopped before the program did."""
        self.without_driver: str | None = None
        """Why the CUDA driver's calls were not watched, for all or part of the check."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when there is a new finding, warning or fault to report."""
        self.last_checks: Callable[[], None] = lambda: None
        """Runs the checks that are possible only at the end, and completes the counts. It never blocks."""
        self._warnings: dict[str, None] = {}
        self._verdicts: dict[Finding, tuple[Finding, str | None]] = {}  # the fault to show, and what accepts it
        self._recent: dict[Finding, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """The findings that fail the check: they are certain, and were not accepted."""
        failing = ((shown, each) for each, (shown, text) in self._verdicts.items() if text is None)
        return [_counted_as(shown, finding) for shown, finding in failing if finding.kind != POSSIBLE_RACE]

    def add_finding(self, finding: Finding) -> None:
        if not self.is_watching:
            return
        fault = finding.latest or finding
        sites = (*(site for _, at in fault.steps for site in (at, at.own)), *fault.stack)
        text = accepting_text(self.accept, list(map(str, sites))) if self.accept else None
        if text is None and finding.kind != POSSIBLE_RACE:
            self._recent.setdefault(finding, fault)
        if finding not in self._verdicts or (text is None and self._verdicts[finding][1] is not None):
            self._verdicts[finding] = (fault, text)
            self.on_change()

    def add_refusal(self, text: str, is_unmodelled: bool) -> None:
        if not is_unmodelled:
            self.warn(text)
            return
        self.not_seen[text] += 1
        if self.not_seen[text] == 1:
            self.on_change()

    def take_recent(self) -> list[Finding]:
        """Return the findings that have occurred since the last call, each as its first occurrence since then."""
        recent, self._recent = self._recent, {}
        return list(recent.values())

    def warn(self, text: str) -> None:
        if self.is_watching and text not in self._warnings:
            self._warnings[text] = None
            self.on_change()

    def note_without_driver(self, why: str) -> None:
        self.without_driver = why
        self.warn(f"The CUDA driver was not watched, because {why}.")

    def forget(self) -> None:
        """Clear the results in a forked child, since its parent reports everything from before the fork."""
        for finding in self._verdicts:
            finding.count = 0
        for known in (self.watched, self.not_seen, self._verdicts, self._recent):
            known.clear()

    def give_up(self, error: BaseException) -> None:
        """Stop checking after an internal error. Continuing could miss a wait, which would give false alarms."""
        if not self.is_watching:
            return
        self.is_watching = False
        where = "".join(f" at {at.filename}:{at.lineno}" for at in traceback.extract_tb(error.__traceback__)[-1:])
        loaded = (f"{name} {getattr(sys.modules[name], '__version__', '?')}" for name in _loaded("warp", "torch"))
        self.fault = (
            f"The checker failed, and checked nothing from then on: {type(error).__name__}: {error}{where}. "
            f"The program was not affected. This is a bug in ovrtx_device, or it does not know one of these "
            f"versions: {', '.join(loaded)}."
        )
        self.on_change()

    def as_record(self) -> dict[str, Any]:
        """Return this process's results in the form that ``summary.combined`` takes."""
        hears_driver = not (self.simulated or self.without_driver)
        libraries = [] if hears_driver else [_UNSEEN_LIBRARIES[name] for name in _loaded(*_UNSEEN_LIBRARIES)]
        verdicts = list(self._verdicts.items())
        return {
            "findings": [_counted_as(shown, each).as_json() | {"accepted_by": by} for each, (shown, by) in verdicts],
            "accept": self.accept,
            "watched": dict(self.watched),
            "not_seen": dict(self.not_seen),
            "libraries": libraries + ["torch's own CUDA streams"] * bool(self.simulated and _loaded("torch")),
            "hears_driver": hears_driver,
            "warnings": list(self._warnings),
            "fault": self.fault,
        }

    def as_json(self) -> dict[str, Any]:
        return combined([self.as_record()], self.simulated, sees_children=False)


def _counted_as(fault: Finding, finding: Finding) -> Finding:
    return dataclasses.replace(fault, count=finding.count, echoes=dict(finding.echoes))


def _loaded(*modules: str) -> list[str]:
    return [name for name in modules if sys.modules.get(name) is not None]
