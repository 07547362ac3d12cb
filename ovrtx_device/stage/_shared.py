"""What all our writers and reads of one stage have in common."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

from ovrtx_device.stage._ledger import Ledger


class SharedState:
    """It lives as long as its stage, so nothing in it may keep the stage alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held for each of our calls on the stage. ovstage can crash if two threads use it, even on different prims."""
        self.floor = -1
        """The highest ordinal that we know to be sealed. ovstage itself knows of a seal only once it has run."""
        self.open_prims: weakref.WeakValueDictionary[tuple[str, ...], Any] = weakref.WeakValueDictionary()
        self.ledgers: dict[str, Ledger] = collections.defaultdict(Ledger)
        """By attribute."""

    def raise_floor(self, ordinal: int) -> None:
        if ordinal > self.floor:
            self.floor = ordinal
            for ledger in self.ledgers.values():
                ledger.forget_sealed(ordinal)


_states: weakref.WeakKeyDictionary[Any, SharedState] = weakref.WeakKeyDictionary()


def shared_state(stage: Any) -> SharedState:
    return _states.get(stage) or _states.setdefault(stage, SharedState())
