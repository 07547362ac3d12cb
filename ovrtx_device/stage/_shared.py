"""The state that all of this library's writers and reads of one stage share."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator, Set
from typing import Any

from ovrtx_device.stage._ledger import Ledger
from ovrtx_device.stage._ovstage import has_placement
from ovrtx_device.stage._shapes import Shapes


class SharedState:
    """One stage's shared state. It lives as long as the stage, so it must hold no strong reference to the stage."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held for each of our calls on the stage. ovstage can crash if two threads use it, even on different prims."""
        self.floor = -1
        """The highest ordinal known to be sealed, including queued seals, which ovstage reports only once they run."""
        self.open_prims: weakref.WeakValueDictionary[tuple[str, ...], Any] = weakref.WeakValueDictionary()
        self.ledgers: dict[str, Ledger] = collections.defaultdict(Ledger)
        """The ledger of each attribute, by name."""
        self.shapes = Shapes()
        self.is_our_call = False
        """Whether the thread that holds ``lock`` is making one of this library's calls, which ``_edits`` ignores."""
        self.flag_writes = 0
        """How often anything but a pose binding has written ``omni:resetXformStack``."""
        self.clone_sources: dict[str, str] = {}
        """The path that each of the application's clones was made from."""
        self.usd_operation: Any = None
        """The id of the application's last USD operation, until we have waited for it."""
        self.usd_opened_above = self.usd_applied_above = -1
        """The write floor when the application last opened a scene, and when it last changed the stage from USD."""
        self.may_have_earlier_edits = True
        """True until we know whether a scene was loaded before the stage's first writer was made."""
        self.has_unapplied_usd = False
        """Whether the application may have pending USD edits, which our next ``apply_usd_changes`` would also apply."""
        self.needs_render_settings = False
        """Whether the scene may have a render product that has not been checked for ovrtx's settings."""
        self.needs_hierarchy = False
        """Whether world matrices or visibility may be out of date. A write of any transform refreshes them all."""
        self.has_unapplied_flags = False
        """Whether a write of ``omni:resetXformStack`` may not have taken effect yet.

        ovstage 0.2 applies that flag only when the transform of the prim, or of an ancestor, is written.
        """

    def raise_floor(self, ordinal: int) -> None:
        if ordinal > self.floor:
            self.floor = ordinal
            for ledger in self.ledgers.values():
                ledger.forget_sealed(ordinal)

    @contextlib.contextmanager
    def our_calls(self) -> Iterator[None]:
        was_ours, self.is_our_call = self.is_our_call, True
        try:
            yield
        finally:
            self.is_our_call = was_ours

    def note_edit(self, paths: Set[str] | None = None) -> None:
        """Record that these prims, or with ``None`` any prims, may have been removed or reloaded."""
        for prims in list(self.open_prims.values()):
            if paths is None or not paths.isdisjoint(prims.paths):
                prims.edits += 1
        for ledger in self.ledgers.values():
            ledger.outdate(paths)
        self.shapes.forget(paths)
        for path in paths or ():
            self.clone_sources.pop(path, None)

    def note_attribute(self, attribute: str) -> None:
        """Record what a write of ``attribute`` means for the next commit, and for pose bindings."""
        if attribute == "omni:xform":
            self.needs_hierarchy = False
        elif attribute == "visibility":
            self.needs_hierarchy = True
        elif attribute == "omni:resetXformStack":
            self.flag_writes += 1
            self.has_unapplied_flags = not has_placement()  # that is, before ovstage 0.3
        elif attribute == "camera":
            self.needs_render_settings = True


_states: weakref.WeakKeyDictionary[Any, SharedState] = weakref.WeakKeyDictionary()


def shared_state(stage: Any) -> SharedState:
    return _states.get(stage) or _states.setdefault(stage, SharedState())
