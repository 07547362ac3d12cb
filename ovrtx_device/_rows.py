"""How many values each prim of a binding has, and whether some data has that shape."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import warp as wp

from ovrtx_device._arrays import element, import_tensor, name_of, require_contiguous, size_of
from ovrtx_device._device import memory_of

MOST_VALUES = 2**31 - 1  # the longest Warp array

Row = tuple[int, int]  # an address, and the number of values there


class Rows:
    """``count`` prims with one value of ``dtype`` each, or with ``sizes[i]`` values for an array attribute."""

    def __init__(self, dtype: Any, count: int | None, sizes: Iterable[int] | None) -> None:
        scalar, inner = element(dtype)
        self.dtype = dtype if inner else scalar
        self.sizes = None if sizes is None else _checked_sizes(sizes)
        self.count = whole_number(count, "count") if count is not None else len(self.sizes or ())
        if self.sizes is not None and len(self.sizes) != self.count:
            raise ValueError(f"Expected one size for each of the {self.count} prims, found {len(self.sizes)} sizes.")
        self.total = self.count if self.sizes is None else sum(self.sizes)
        if self.total > MOST_VALUES:
            raise ValueError(
                f"Expected at most {MOST_VALUES} values in a binding, the longest Warp array; found {self.total}. "
                "Split the prims over several bindings."
            )

    def split(self, address: int) -> list[Row]:
        """The rows of an array attribute that lie back to back from ``address``."""
        sizes, step = self.sizes or (), size_of(self.dtype)
        return [(address + start * step, size) for start, size in zip(itertools.accumulate((0, *sizes)), sizes)]  # noqa: B905

    def view(self, row: Row, device: wp.Device) -> wp.array:
        """An array over ``row`` that does not keep its memory alive."""
        return wp.array(ptr=row[0], dtype=self.dtype, shape=(row[1],), device=memory_of(device))

    def locate(self, data: Any, device: wp.Device) -> tuple[list[wp.array], list[Row], Row | None]:
        """Check a caller's data. Returns its arrays, then its rows if it is a list, or else the one whole row."""
        if not isinstance(data, list | tuple):
            array = self._checked(data, device, self.total, "the data")
            return [array], [], (array.ptr or 0, self.total)
        if self.sizes is None:
            raise TypeError(
                f"Expected one array of {self.count} values, found a {type(data).__name__}. Only an array attribute, "
                "bound with sizes=, takes one array for each prim."
            )
        if len(data) != self.count:
            raise ValueError(f"Expected one array for each of the {self.count} prims, found {len(data)} arrays.")
        arrays = [
            self._checked(item, device, size, f"array {index} of the data")
            for index, (item, size) in enumerate(zip(data, self.sizes, strict=True))
        ]
        return arrays, [(array.ptr or 0, size) for array, size in zip(arrays, self.sizes, strict=True)], None

    def _checked(self, data: Any, device: wp.Device, size: int, what: str) -> wp.array:
        array = import_tensor(data, device, self.dtype, what)
        if array.size != size:
            raise ValueError(
                f"Expected {what} to hold {size} values of {name_of(self.dtype)}, found {math.prod(array.shape)} "
                f"(shape {array.shape}). Slice the data, or make a new binding if the prims or their sizes changed."
            )
        require_contiguous(array, what)
        return array


def whole_number(value: Any, name: str, least: int = 0, most: int = MOST_VALUES) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Expected {name} to be an integer, found {value!r}.")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"Expected {name} to be from {least} to {most}, found {number}.")
    return number


def _checked_sizes(sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, wp.array):
        sizes = sizes.numpy()
    if hasattr(sizes, "tolist"):
        sizes = sizes.tolist()
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"Expected sizes to list one length for each prim, such as [n] * len(paths); found {sizes!r}.")
    return tuple(whole_number(size, "each size") for size in sizes)
