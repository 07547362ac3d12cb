"""Tracks the stage state that an attached ovrtx double needs, and that ovstage's API does not expose."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class StageHistory:
    last_written: int = 0
    """The highest ordinal of any write, map, delete, clone or USD load that the stage accepted."""
    destroyed: bool = False
    listeners: list[Callable[[str], None]] = field(default_factory=list)
    """Callbacks that receive the call's name before each such change, and before ``Stage.destroy``."""

    def announce(self, call: str) -> None:
        for listener in list(self.listeners):
            listener(call)


class Stages:
    """The history of each stage since the ``ovrtx_doubles`` block began."""

    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, StageHistory] = weakref.WeakKeyDictionary()

    def history(self, stage: Any) -> StageHistory:
        return self._histories.setdefault(stage, StageHistory())

    def alive(self) -> list[Any]:
        """The stages that have not been destroyed, oldest first."""
        return [stage for stage, history in self._histories.items() if not history.destroyed]
