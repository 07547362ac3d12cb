"""What a launcher says about this process, and the reading of its environment variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Assignment:
    """A launcher's word that it has narrowed what this worker sees to ``count`` GPUs, and which of them to take.

    It holds only if CUDA does show that many, because other processes inherit a launcher's variables too.
    """

    count: int
    ordinal: int | None = 0  # None if each of them may be another worker's
    all_its_own: bool = True  # no other worker is meant to see them
    shared: bool = False  # the launcher gave this GPU to an earlier worker too


@dataclass(frozen=True)
class Worker:
    """This process, as its launcher describes it."""

    launcher: str
    local_rank: int | None = None  # None under Ray, which assigns GPUs instead of ranks
    local_size: int | None = None
    assignments: tuple[Assignment, ...] = ()  # the most trusted first
    ray_gpu_ids: tuple[str, ...] = ()

    def assignment(self, count: int) -> Assignment | None:
        """The assignment that explains why CUDA shows ``count`` GPUs."""
        return next((assignment for assignment in self.assignments if assignment.count == count), None)


def env_text(name: str) -> str:
    return os.environ.get(name, "").strip()


def env_number(name: str) -> int | None:
    text = env_text(name)
    if text and not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"Expected {name} to be a whole number from 0 up, found {text!r}. Correct it or unset it.")
    return int(text) if text else None
