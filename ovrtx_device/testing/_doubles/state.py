"""What the renderers of one ``ovrtx_doubles`` block share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import warp as wp

from ovrtx_device.testing._intercept.ovstage.committed import CommittedCopies
from ovrtx_device.testing._intercept.ovstage.history import Stages

Painter = Callable[[Callable[[list[str], str], wp.array], dict[str, wp.array]], None]
"""Given a reader of (paths, attribute) and the images by source name, it queues the work that fills the images."""


@dataclass
class State:
    version: tuple[int, int, int]
    committed: CommittedCopies = field(default_factory=dict)
    on_exit: list[Callable[[], None]] = field(default_factory=list)
    """Run when the block ends, last first."""
    stages: Stages = field(default_factory=Stages)
    pixels: Callable[[str, tuple[int, ...]], Any] | None = None
    painter: Painter | None = None
    """Draws the images, in place of ``pixels``."""
    is_strict: bool = True
    """False for the demo's back end, which runs outside any block, and refuses nothing that it can carry out."""


states: list[State] = []
"""The state of the ``ovrtx_doubles`` block that is running, if any. The block adds and removes it."""


def current_state() -> State:
    if not states:
        raise RuntimeError("Expected the ovrtx double to be used inside `with ovrtx_doubles():`.")
    return states[-1]
