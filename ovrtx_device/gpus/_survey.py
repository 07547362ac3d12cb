"""Query each library (CUDA, NVML, EGL, Vulkan) for its list of GPUs, each in a separate child process.

If a driver hangs or crashes, only its own list is lost. No driver is loaded into the caller's process.
"""

from __future__ import annotations

import contextlib
import json
import re
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

LABELS = {"cuda": "CUDA", "nvml": "NVML", "egl": "EGL", "vulkan": "Vulkan", "warp": "Warp"}
APIS = ("cuda", "nvml", "egl", "vulkan")

_DRIVERS = Path(__file__).with_name("_drivers")
_VERBS = {"unavailable": "could not be loaded", "failed": "failed", "crashed": "crashed", "timeout": "did not answer"}


@dataclass(frozen=True)
class Entry:
    """One device in one library's list."""

    index: int
    name: str = ""
    uuid: str | None = None  # normalized by uuid_text
    pci: str | None = None  # normalized by pci_text
    memory: int | None = None
    parent: str | None = None  # NVML only: the UUID of this MIG instance's parent GPU
    cuda: int | None = None  # EGL, where there is no UUID: the device's CUDA ordinal
    software: bool = False
    nvidia: bool = True  # driven by NVIDIA's driver; Mesa lists NVIDIA cards that it cannot drive


@dataclass(frozen=True)
class Listing:
    """The result of probing one library: its devices and version, or the reason that the probe failed."""

    entries: tuple[Entry, ...] = ()
    version: str | None = None
    status: Literal["ok", "unavailable", "failed", "crashed", "timeout"] = "ok"
    detail: str | None = None


Survey = Mapping[str, Listing]


def survey(names: Sequence[str], timeout: float = 60.0) -> dict[str, Listing]:
    """Run the named probes in parallel, for ``timeout`` seconds at most. A probe's failure is part of the result."""
    deadline = time.monotonic() + timeout
    with ThreadPoolExecutor(len(names)) as pool, contextlib.ExitStack() as at_exit:
        answers = {}
        for name in names:
            try:
                child = _start_probe(name)
            except OSError as error:
                answers[name] = pool.submit(Listing, status="failed", detail=f"its probe could not start ({error})")
            else:
                at_exit.callback(child.kill)  # after Ctrl-C, do not wait for a driver that hangs
                answers[name] = pool.submit(_read_probe, child, deadline, timeout)
        return {name: answer.result() for name, answer in answers.items()}


def describe_failure(name: str, listing: Listing) -> str:
    """Return a sentence that explains why a library's probe failed."""
    return f"{LABELS[name]} {_VERBS[listing.status]}: {listing.detail}."


def uuid_text(text: str | None) -> str | None:
    """Normalize a UUID from any library to Warp's format, or return ``None`` if it is not a UUID."""
    digits = re.sub(r"^(gpu|mig)|-", "", (text or "").lower())
    return f"GPU-{uuid.UUID(digits)}" if re.fullmatch(r"[0-9a-f]{32}", digits) else None


def pci_text(text: str | None) -> str | None:
    """Normalize a PCI address to the format of ``lspci -D``. Warp omits the function number, which defaults to 0."""
    parts = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?", (text or "").lower())
    return f"{int(parts[1], 16):04x}:{parts[2]}{parts[3] or '.0'}" if parts else None


def listing_from(answer: Mapping[str, Any]) -> Listing:
    spellings = {"uuid": uuid_text, "parent": uuid_text, "pci": pci_text}
    entries = [
        Entry(**(raw | {key: spell(raw.get(key)) for key, spell in spellings.items()}))
        for raw in answer.get("entries", ())
    ]
    return Listing(**{**answer, "entries": tuple(entries)})


def _start_probe(name: str) -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter")
    # -S skips the start-up work of the site module. The child gets this process's sys.path as arguments instead.
    command = [sys.executable, "-S", "-P", *map(str, (_DRIVERS / "_child.py", _DRIVERS / f"{name}.py", *sys.path))]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def _read_probe(child: subprocess.Popen[bytes], deadline: float, timeout: float) -> Listing:
    try:
        output, errors = child.communicate(timeout=max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired as late:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the kernel outlives a kill
            child.communicate(timeout=0.1)
        return _parse(late.stdout) or Listing(status="timeout", detail=f"stopped after {timeout:g} s")
    return _parse(output) or Listing(status="crashed", detail=_describe_crash(child.returncode, errors))


def _parse(output: bytes | None) -> Listing | None:
    try:
        return listing_from(json.loads(output or b""))
    except ValueError:
        return None


def _describe_crash(status: int, errors: bytes) -> str:
    cause = (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
    lines = errors.decode(errors="replace").strip().splitlines()
    return f"{cause}, after {lines[-1][:200]!r}" if lines else cause
