"""Gather the report's data from the host, the CUDA driver and NVML, under one deadline.

If one probe fails or hangs, the results of the others are still returned.
"""

from __future__ import annotations

import copy
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ovrtx_device.oom import _cards, _cuda, _host
from ovrtx_device.oom._failure import Failure, message_of

_PROBE_SECONDS = 3.0


@dataclass
class Evidence:
    failure: Failure
    pid: int = field(default_factory=os.getpid)
    gpu: _cuda.GpuEvidence = field(default_factory=_cuda.GpuEvidence)
    cards: list[_cards.Card] = field(default_factory=list)
    host: _host.Host = field(default_factory=_host.Host)
    unanswered: dict[str, str] = field(default_factory=dict)  # probe name -> why it gave no result

    @property
    def card(self) -> _cards.Card | None:
        """The entry of ``cards`` for the failing GPU. Matched by UUID, as CUDA and NVML number GPUs differently."""
        return next((card for card in self.cards if card.uuid.lower() == (self.gpu.uuid or "").lower()), None)


def gather(failure: Failure) -> Evidence:
    deadline = time.monotonic() + _PROBE_SECONDS
    evidence = Evidence(failure, gpu=_cuda.GpuEvidence(ordinal=failure.ordinal))
    drivers: list[_cuda.DriverQueries] = []

    def attempt(name: str, probe: Callable[[], object]) -> bool:
        evidence.unanswered[name] = f"no answer in {_PROBE_SECONDS:g} s"
        try:
            probe()
        except Exception as error:
            evidence.unanswered[name] = f"{type(error).__name__}: {message_of(error)}"
            return False
        del evidence.unanswered[name]
        return True

    def start(name: str, probe: Callable[[], object]) -> Callable[[], None]:
        """Start a probe, and return a function that waits for it until the deadline.

        The probe runs on a daemon thread, so that a hung driver cannot prevent the process from exiting.
        """
        thread = threading.Thread(target=probe, name=f"ovrtx_device.oom {name}", daemon=True)
        started = attempt(f"thread for {name}", thread.start)
        return lambda: thread.join(max(deadline - time.monotonic(), 0)) if started else None

    def ask_cards() -> None:
        if not attempt("nvml", lambda: _cards.ask_nvml(evidence.cards)) and not evidence.cards:
            attempt("nvidia-smi", lambda: _cards.ask_nvidia_smi(evidence.cards, deadline))

    def load_driver() -> None:
        if not attempt("cuda-bindings", lambda: drivers.append(_cuda.DriverQueries(evidence.gpu))):
            attempt("warp", lambda: _cuda.ask_warp(evidence.gpu))

    def ask_driver() -> None:
        if not attempt("cuda-bindings", drivers[0].read_gpu) and evidence.gpu.free_bytes is None:
            attempt("warp", lambda: _cuda.ask_warp(evidence.gpu))

    # Probe the host first and on this thread, because a process that is out of address space cannot start a thread.
    attempt("host", lambda: _host.ask_host(evidence.host))
    wait_for_cards = start("cards", ask_cards)
    start("driver", load_driver)()
    if drivers:
        attempt("current context", drivers[0].read_current_context)
        start("driver", ask_driver)()
    wait_for_cards()
    return _snapshot(evidence)


def _snapshot(evidence: Evidence) -> Evidence:
    """Deep-copy the evidence, so that a probe that is still running after the deadline cannot change the result."""
    while True:
        try:
            return copy.deepcopy(evidence)
        except RuntimeError as error:
            if "during iteration" not in str(error):
                raise
