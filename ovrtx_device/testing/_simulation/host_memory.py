"""The ordinary host memory that a captured copy uses. A graph keeps only its address."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.warp_internals import owner_of
from ovrtx_device.graphs._memory import span_of
from ovrtx_device.testing._ordering.sites import Site, user_site


class HostMemory:
    """Follows the array that owns the memory, without keeping it alive."""

    def __init__(self, owner: Any) -> None:
        self.freed_at: Site | None = None
        self._owner = weakref.ref(owner, lambda _: setattr(self, "freed_at", user_site()))

    @classmethod
    def find(cls, address: int, frames: Iterable[FrameType]) -> HostMemory | None:
        """The native call gets only an address. Its callers in Warp have the array."""
        for frame in frames:
            arrays = [value for value in frame.f_locals.values() if isinstance(value, np.ndarray | wp.array)]
            for array in arrays:
                if (
                    getattr(array, "ptr", True)
                    and span_of(array)[0] <= address < span_of(array)[1]
                    and (owner := _owner(array)) is not None
                ):
                    return cls(owner)
        return None


def _owner(array: Any) -> Any:
    """The last array in a chain of views, unless that has nothing but an address."""
    while isinstance(base := array.base if isinstance(array, np.ndarray) else owner_of(array), np.ndarray | wp.array):
        array = base
    owns = array.flags.owndata if isinstance(array, np.ndarray) else array.deleter is not None
    return array if owns else None
