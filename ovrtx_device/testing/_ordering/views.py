"""Describes the bytes that a strided array covers, and tests whether two such arrays overlap."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_OVERLAP_WORK: Any = 100_000  # for NumPy's exact overlap test, which can take exponential time


class View(NamedTuple):
    """The bytes of a strided array. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @classmethod
    def of_bytes(cls, address: int, size: int) -> View:
        return cls(address, (size,), (1,), 1)

    @property
    def is_empty(self) -> bool:
        return not self.address or 0 in self.shape

    @property
    def span(self) -> tuple[int, int]:
        """The address of the first byte, and the one after the last."""
        before, after = _reach(self.shape, self.strides)
        return self.address + before, self.address + after + self.item_size

    def over(self, memory: NDArray[np.uint8], base: int) -> NDArray[np.uint8]:
        """This view of ``memory``, which starts at address ``base``; the last axis is an element's bytes."""
        return np.ndarray((*self.shape, self.item_size), np.uint8, memory, self.address - base, (*self.strides, 1))

    def overlaps(self, other: View) -> bool:
        (start, end), (other_start, other_end) = self.span, other.span
        if end <= other_start or other_end <= start:
            return False
        try:
            return self.address == other.address or np.shares_memory(_layout(self), _layout(other), _MAX_OVERLAP_WORK)
        except np.exceptions.TooHardError:
            return True


@functools.lru_cache(4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)


def _layout(view: View) -> NDArray[np.uint8]:
    """An array at the view's address, for arithmetic on its layout. Never read it: the memory may be a GPU's."""
    shape, strides = (*view.shape, view.item_size), (*view.strides, 1)
    interface = {"data": (view.address, True), "shape": shape, "strides": strides, "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
