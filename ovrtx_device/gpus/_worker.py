"""Data classes that describe a launcher's worker process, and helpers that read its environment variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Assignment:
    """A launcher's claim that it limited this worker to ``count`` visible GPUs, and which of them the worker uses.

    The claim is trusted only if CUDA lists exactly ``count`` GPUs, because other processes also inherit a launcher's
    variables.
    """

    count: int
    ordinal: int | None = 0  # None if every visible GPU may belong to another worker
    all_its_own: bool = True  # these GPUs are meant to be visible to this worker only
    shared: bool = False  # the launcher gave this GPU to an earlier worker too


@dataclass(frozen=True)
class Worker:
    """This process, as its launcher describes it."""

    launcher: str
    local_rank: int | None = None  # None under Ray, which assigns GPUs instead of ranks
    local_size: int | None = None
    assignments: tuple[Assignment, ...] = ()  # candidates, with the most reliable first
    ray_gpu_ids: tuple[str, ...] = ()

    def assignment(self, count: int) -> Assignment | None:
        """Return the first assignment that is consistent with ``count`` visible GPUs."""
        return next((assignment for assignment in self.assignments if assignment.count == count), None)


def env_text(name: str) -> str:
    return os.environ.get(name, "").strip()


def env_number(name: str) -> int | None:
    text = env_text(name)
    if text and not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"Expected {name} to be a whole number from 0 up, found {text!r}. Correct it or unset it.")
    return int(text) if text else None
