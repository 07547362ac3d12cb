"""The state that all renderers in one ``ovrtx_doubles`` block share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import warp as wp

from ovrtx_device.testing._intercept.ovstage.committed import CommittedCopies
from ovrtx_device.testing._intercept.ovstage.history import Stages

Painter = Callable[[Callable[[list[str], str], wp.array], dict[str, wp.array]], None]
"""A callback that queues the work that fills the images.

Its arguments are a function ``read(paths, attribute)`` that reads the scene, and the images by source name.
"""


@dataclass
class State:
    version: tuple[int, int, int]
    committed: CommittedCopies = field(default_factory=dict)
    on_exit: list[Callable[[], None]] = field(default_factory=list)
    """Callbacks to run when the block ends, in reverse order."""
    stages: Stages = field(default_factory=Stages)
    pixels: Callable[[str, tuple[int, ...]], Any] | None = None
    painter: Painter | None = None
    """Draws the images, in place of ``pixels``."""
    is_strict: bool = True
    """False for the demo's back end, which runs outside any block and skips the errors for misuse it can tolerate."""


states: list[State] = []
"""The state of the ``ovrtx_doubles`` block that is running, if any. The block adds and removes it."""


def current_state() -> State:
    if not states:
        raise RuntimeError("Expected the ovrtx double to be used inside `with ovrtx_doubles():`.")
    return states[-1]
