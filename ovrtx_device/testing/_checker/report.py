"""What a check has found, watched and missed, as text and as JSON."""

from __future__ import annotations

import collections
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from ovrtx_device.testing._ordering.reports import Finding

_NEVER_SEEN = "code that calls CUDA itself, as native extensions do, and child processes"
_UNSEEN_LIBRARIES = {
    "cupy": "CuPy",
    "jax": "JAX",
    "numba.cuda": "Numba",
    "torch._inductor.runtime.triton_heuristics": "kernels made by torch.compile",
    "ovphysx": "ovphysx",
    "omni.physx": "PhysX",
}


class Report:
    """A finding is accepted if one of its lines, as the report prints it, contains one of the texts in ``accept``."""

    def __init__(self, accept: Iterable[str] | str = (), *, simulated: int | None = None) -> None:
        texts = [accept] if isinstance(accept, str) else list(accept)
        for text in texts:
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"To accept a finding, name one of its lines, as in 'renderer.py:120'. Got {text!r}.")
        self.watched: collections.Counter[str] = collections.Counter()
        self.not_seen: collections.Counter[str] = collections.Counter()
        self.is_watching = True
        self.fault: str | None = None
        """Why the checking stopped before the program did."""
        self.on_change: Callable[[str], None] = lambda text: None
        """Hears of each new finding that is not accepted, and of a fault."""
        self._simulated = simulated
        self._warnings: list[str] = []
        self._patterns = {text: _whole_words(text.strip()) for text in texts}
        self._accepted_by: dict[Finding, str | None] = {}

    @property
    def findings(self) -> list[Finding]:
        """Those that were not accepted."""
        return [finding for finding, text in self._accepted_by.items() if text is None]

    def hear(self, finding: Finding) -> None:
        if finding in self._accepted_by or not self.is_watching:
            return
        lines = [str(site) for _, site in finding.steps]
        matches = (text for text, pattern in self._patterns.items() if any(map(pattern.search, lines)))
        self._accepted_by[finding] = next(matches, None)
        if self._accepted_by[finding] is None:
            self.on_change(str(finding))

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def give_up(self, error: BaseException) -> None:
        """Stop checking. Going on without one wait would give false alarms."""
        if not self.is_watching:
            return
        self.is_watching = False
        where = "".join(f" at {at.filename}:{at.lineno}" for at in traceback.extract_tb(error.__traceback__)[-1:])
        loaded = (f"{name} {getattr(sys.modules[name], '__version__', '?')}" for name in _loaded("warp", "torch"))
        self.fault = (
            f"The checker failed, and checked nothing from then on: {type(error).__name__}: {error}{where}. "
            f"The program was not affected. This is a fault in ovrtx_device, or it does not know one of these "
            f"versions: {', '.join(loaded)}."
        )
        self.on_change(self.fault)

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "simulated_gpus": self._simulated,
            "findings": [_finding_as_json(finding) for finding in self.findings],
            "accepted": [_finding_as_json(f) | {"accepted_by": by} for f, by in self._accepted_by.items() if by],
            "watched": dict(sorted(self.watched.items())),
            "not_seen": self._not_seen(),
            "warnings": list(self._warnings),
            "checker_fault": self.fault,
        }

    def summary(self) -> str:
        accepted = len(self._accepted_by) - len(self.findings)
        lines = [_counted(len(self.findings), "finding") + (f", and {accepted} accepted." if accepted else ".")]
        for finding in self.findings:
            places = " and ".join(dict.fromkeys(site.location for _, site in finding.steps))
            lines.append(f"  {finding.kind}, {_counted(finding.count, 'time')}: {places}")
        unused = self._patterns.keys() - self._accepted_by.values()
        lines += [f"No finding matched the accepted text {text!r}." for text in sorted(unused)]
        watched = ", ".join(f"{what} {count:,}" for what, count in sorted(self.watched.items()))
        lines += [f"Watched: {watched or 'no GPU work at all'}.", f"Not seen: {'; '.join(self._not_seen())}."]
        return "\n".join([*lines, *self._warnings, *filter(None, [self.fault])])

    def _not_seen(self) -> list[str]:
        met = [f"{what} ({_counted(count, 'time')})" for what, count in sorted(self.not_seen.items())]
        libraries = [_UNSEEN_LIBRARIES[name] for name in _loaded(*_UNSEEN_LIBRARIES)]
        if self._simulated:
            libraries += ["torch on CUDA"] * len(_loaded("torch")) + ["real ovrtx, for which a double stood in"]
        return [*met, *libraries, _NEVER_SEEN]


def _whole_words(text: str) -> re.Pattern[str]:
    """So that ``app.py:12`` matches neither ``app.py:120`` nor ``my_app.py:12``."""
    start, end = (r"\b" if re.match(r"\w", edge) else "" for edge in (text[0], text[-1]))
    return re.compile(start + re.escape(text) + end)


def _loaded(*modules: str) -> list[str]:
    return [name for name in modules if sys.modules.get(name) is not None]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    steps = [{"what": what, "file": at.file, "line": at.line, "source": at.source} for what, at in finding.steps]
    return {
        "kind": finding.kind,
        "headline": finding.headline,
        "count": finding.count,
        "steps": steps,
        "fix": finding.fix,
    }
