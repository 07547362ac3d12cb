"""Collects and formats findings. One mistake is one finding, however many faults follow from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ovrtx_device.testing._ordering.sites import Site, call_stack, is_installed, text_of_line, user_site

POSSIBLE_RACE = "possible-race"
"""The only kind of finding that does not fail a check."""

_CALLS_SHOWN, _ECHOES_SHOWN = 8, 3
_FOLLOW_A_WRONG_DEVICE = ("race", "default-stream-order", "freed-in-use")

Step = tuple[str, Site]


class SimulationError(AssertionError):
    """Simulated or checked GPUs found a fault in the program, or a simulation met something it does not model."""


class NotModelledError(SimulationError):
    """The program did something that cannot be simulated. That says nothing about whether the program is right.

    Unlike a fault, it is not raised again at the end of the simulation once it was caught.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device.testing import NotModelledError, simulated_gpus
        >>> with simulated_gpus():
        ...     try:
        ...         wp.timing_begin()
        ...     except NotModelledError as error:
        ...         print(str(error).splitlines()[0])
        The simulated GPUs do not model wp.timing_begin.
    """


class RefusedCall(SimulationError, RuntimeError):
    """Raised for a call that CUDA would fail, even in a run that otherwise continues after a finding."""


@dataclass(frozen=True)
class Advice:
    """How to report the accesses that a library makes on a user's behalf."""

    call: str
    if_early: str | None = None
    """The fix if such an access can start before the user's work is over."""
    if_overtaken: str | None = None
    """The fix if the user's work can start before such an access is over."""
    site: Site | None = None
    """The line to blame, if it is not the one running."""


@dataclass(eq=False)
class Finding:
    """One mistake, described by its first occurrence."""

    kind: str
    headline: str
    steps: tuple[Step, ...]
    fix: str
    stack: tuple[Site, ...] = ()
    """The call stack when the fault occurred."""
    count: int = 0
    """How often the fault has occurred at the same lines."""
    echoes: dict[tuple[str, Site], None] = field(default_factory=dict)
    """The kind and the line of each other fault that follows from it."""
    latest: Finding | None = None
    """The last fault that was counted or merged in, with its own steps and stack."""

    def as_json(self) -> dict[str, Any]:
        steps = [{"what": what, **at.as_json(), "caller": at.caller and at.caller.as_json()} for what, at in self.steps]
        return {
            "kind": self.kind,
            "headline": self.headline,
            "count": self.count,
            "steps": steps,
            "fix": self.fix,
            "stack": [site.as_json() for site in self.stack],
            "echoes": [{"kind": kind, **site.as_json()} for kind, site in self.echoes],
        }

    def __str__(self) -> str:
        return text_of_finding(self.as_json())

    @functools.cached_property
    def error(self) -> SimulationError:
        return SimulationError(str(self))


def text_of_finding(finding: dict[str, Any]) -> str:
    """Format a finding from its JSON form, in which findings are passed between processes."""
    lines, calls = [finding["headline"]], [text_of_line(call) for call in finding["stack"]]
    if len(calls) > 1:
        own = [index for index, call in enumerate(finding["stack"]) if not is_installed(call["file"])]
        first = max(0, min(len(calls) - _CALLS_SHOWN, *own[-1:], len(calls)))  # the innermost own line always shows
        shown = calls[first:]
        if len(shown) > _CALLS_SHOWN:
            shown[_CALLS_SHOWN // 2 : 1 - _CALLS_SHOWN // 2] = ["..."]
        lines += [f"  in {shown[0]}", *(f"    > {call}" for call in shown[1:])]
    for step in finding["steps"]:
        lines += [f"  {step['what']}", f"    at {text_of_line(step)}"]
        if step["caller"] and step["caller"] not in finding["stack"]:
            lines.append(f"    called from {text_of_line(step['caller'])}")
    return "\n".join([*lines, f"Fix: {finding['fix']}"])


def text_of_echoes(finding: dict[str, Any]) -> str:
    """Return a sentence on the other lines at which the same mistake caused faults, or "" if there are none."""
    named = {(step["file"], step["line"]) for step in finding["steps"]}
    echoes = (echo for echo in finding["echoes"] if (echo["file"], echo["line"]) not in named)
    places = list(dict.fromkeys(f"{echo['file']}:{echo['line']}" for echo in echoes))
    if len(places) > _ECHOES_SHOWN:
        return f"It also causes faults at {len(places)} other lines, which the JSON report lists."
    return f"It also causes faults at {' and '.join(places)}." if places else ""


class Findings:
    """Stores every fault of one run, so that one swallowed by a ``__del__`` or an ``except`` still fails the run."""

    def __init__(self, subject: str = "simulation") -> None:
        self.subject = subject
        self.listener: Callable[[Finding], None] | None = None
        """If set, it is called for each fault instead of raising an exception, and the program continues."""
        self.on_refusal: Callable[[str, bool], None] = lambda text, is_unmodelled: None
        """Called for each refused or unmodelled call. These are not faults, and the program may catch their errors."""
        self._found: list[Finding] = []
        self._by_key: dict[object, Finding] = {}

    def record(
        self, headline: str, *steps: Step, fix: str, kind: str = "misuse", cause: Finding | None = None
    ) -> Finding:
        """Count a fault, or merge it into the finding that caused it. Pass ``cause`` if that finding is known."""
        fault = Finding(kind, headline, steps, fix, call_stack())
        keys = list(_keys_of(fault))
        known = (self._by_key.get(key) for key in [*keys, *_keys_of_causes(fault)])
        finding = next(filter(None, known), cause or fault)
        if finding is fault:
            self._found.append(fault)
        for key in keys:
            self._by_key.setdefault(key, finding)
        if kind == finding.kind and {at for _, at in steps} == {at for _, at in finding.steps}:
            finding.count += 1
        else:
            finding.echoes[kind, steps[-1][1]] = None
        finding.latest = fault
        if self.listener is not None:
            self.listener(finding)
        return finding

    def raise_if_no_listener(self, finding: Finding) -> None:
        if self.listener is None:
            raise finding.error

    def found(self, headline: str, *steps: Step, fix: str, kind: str = "misuse") -> None:
        """Report a fault after which the program can continue. It is raised, unless there is a listener."""
        self.raise_if_no_listener(self.record(headline, *steps, fix=fix, kind=kind))

    def fail(self, headline: str, *steps: Step, fix: str, kind: str = "misuse") -> NoReturn:
        """Report a fault after which the call cannot return. This raises even if there is a listener."""
        self.found(headline, *steps, fix=fix, kind=kind)
        raise RefusedCall(headline)

    def refuse(self, headline: str, *steps: Step, fix: str) -> NoReturn:
        """Like ``fail``, for a call that Warp itself rejects at once. With a listener, it raises but is not a fault."""
        if self.listener is None:
            self.fail(headline, *steps, fix=fix)
        self.on_refusal(f"Refused at {steps[-1][1].own.location}: {headline}", False)
        raise RefusedCall(f"{headline} {fix}")

    def not_modelled(self, what: str) -> NoReturn:
        headline, fix = f"The simulated GPUs do not model {what}.", "Leave that part out, or run it on a real GPU."
        self.on_refusal(f"{what}, refused as not modelled at {(site := user_site()).own.location}", True)
        raise NotModelledError(str(Finding("not-modelled", headline, (("asked for", site),), fix)))

    def conclude(self, in_flight: BaseException | None) -> None:
        """Raise the first fault, unless an exception is already propagating. The other faults become notes."""
        errors = [] if self.listener else [finding.error for finding in self._found]
        first = in_flight or next(iter(errors), None)
        if first is None:
            return
        others = [error for error in errors if error is not first]
        for error in others[:3]:
            first.add_note(f"The simulation also found: {error}")
        if len(others) > 3:
            first.add_note(f"And {len(others) - 3} more.")
        if in_flight is None:
            raise first


def _keys_of(fault: Finding) -> Iterator[object]:
    """Faults that share a key are one mistake. A call into an installed package counts as the line that made it."""
    if fault.kind != "wrong-device":
        own = frozenset(site.own for _, site in fault.steps)
        lines = own if len(own) > 1 else frozenset(site for _, site in fault.steps)
        yield fault.headline if fault.kind == "misuse" else fault.kind, lines
        return
    used = fault.steps[-1][1]
    yield fault.kind, used.own
    # A module that relies on the current device fails at every launch if its caller did not set the device.
    callers = (site for site in reversed(fault.stack) if site.file != used.file and not is_installed(site.file))
    if used.caller is None and (caller := next(callers, None)):
        yield fault.kind, caller, used.file


def _keys_of_causes(fault: Finding) -> list[object]:
    """Return the keys of wrong-device findings that may explain ``fault``: the wrong GPU means the wrong stream too."""
    return [("wrong-device", site.own) for _, site in fault.steps] if fault.kind in _FOLLOW_A_WRONG_DEVICE else []
