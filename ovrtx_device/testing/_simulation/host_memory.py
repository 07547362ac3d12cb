"""Detects when the pageable host memory of a captured copy is freed. A CUDA graph stores only the address."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.warp_internals import owner_of, tensor_of
from ovrtx_device.graphs._memory import span_of
from ovrtx_device.testing._ordering.sites import Site, user_site


class HostMemory:
    """Records where the owner of ``array``'s memory is freed.

    If the owner is unknown, this keeps ``array`` alive instead, so that a replay is safe.
    """

    def __init__(self, array: Any) -> None:
        self.freed_at: Site | None = None
        owner = _owner(array)
        self._kept = array if owner is None else weakref.ref(owner, lambda _: setattr(self, "freed_at", user_site()))

    @classmethod
    def find(cls, address: int, frames: Iterable[FrameType]) -> HostMemory | None:
        """Find the array that contains ``address`` among the locals of Warp's ``frames``.

        The native call receives only the address, not the array.
        """
        values = (value for frame in frames for value in frame.f_locals.values())
        arrays = (value for value in values if isinstance(value, np.ndarray | wp.array) and getattr(value, "ptr", True))
        holders = [array for array in arrays if span_of(array)[0] <= address < span_of(array)[1]]
        return cls(max(holders, key=lambda array: _owner(array) is not None)) if holders else None


def _owner(array: Any) -> Any:
    """The base array of a chain of views, or its torch storage. ``None`` if that array does not own its memory."""
    while isinstance(base := array.base if isinstance(array, np.ndarray) else owner_of(array), np.ndarray | wp.array):
        array = base
    if isinstance(array, np.ndarray):
        return array if array.flags.owndata else None
    tensor: Any = tensor_of(array)
    return tensor.untyped_storage() if tensor is not None else array if array.deleter is not None else None
