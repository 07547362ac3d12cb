"""Describes how many values each prim of a binding has, and checks and locates data with that layout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.arrays import are_alike, element, import_tensor, name_of, require_contiguous, size_of
from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.torch_order import to_numpy
from ovrtx_device._core.warp_internals import are_views_of_one_array
from ovrtx_device.typing import _Sizes

MOST_VALUES = 2**31 - 1  # the longest Warp array

Location = int | NDArray[np.int64]
"""The address of all the prims' values if they lie back to back in one array, or else the address of each prim's."""


class Rows:
    """``count`` prims with one value of ``dtype`` each, or with ``sizes[i]`` values for an array attribute.

    Instances are immutable and a resize makes a new one, so an identity check shows whether a cached description of a
    buffer is still valid.
    """

    def __init__(self, dtype: Any, count: int | None, sizes: _Sizes | None) -> None:
        scalar, inner = element(dtype)
        self.dtype = dtype if inner else scalar
        self.sizes = None if sizes is None else _checked_sizes(sizes)
        self.count = len(self.sizes) if count is None and self.sizes is not None else whole_number(count, "count")
        if self.sizes is not None and len(self.sizes) != self.count:
            raise ValueError(f"Expected one size for each of the {self.count} prims, found {len(self.sizes)} sizes.")
        self.total = self.count if self.sizes is None else int(self.sizes.sum())
        if self.total > MOST_VALUES:
            raise ValueError(
                f"A binding holds at most {MOST_VALUES} values, the longest Warp array, and these sizes add up to "
                f"{self.total}. Split the prims over several bindings."
            )
        self.byte_count = self.total * size_of(self.dtype)

    @functools.cached_property
    def offsets(self) -> NDArray[np.int64]:
        """For an array attribute, the byte offset of each prim's values when they lie back to back."""
        assert self.sizes is not None
        return (np.cumsum(self.sizes) - self.sizes) * size_of(self.dtype)

    def addresses(self, location: Location) -> NDArray[np.int64]:
        """For an array attribute, the address of each prim's values."""
        return location + self.offsets if isinstance(location, int) else location

    def runs(self, location: Location) -> list[tuple[int, int]]:
        """The runs of memory that hold the values, in order, each as its address and its number of bytes."""
        if isinstance(location, int):
            return [(location, self.byte_count)]
        assert self.sizes is not None
        return runs_at(location, self.sizes * size_of(self.dtype))

    def locate(self, data: Any, adapter: DeviceAdapter) -> tuple[list[wp.array], Location]:
        """Check a caller's data, and return it as Warp arrays together with its location."""
        if not isinstance(data, list | tuple):
            array = self._checked(data, adapter, self.total, "the data")
            return [array], int(array.ptr or 0)
        if self.sizes is None:
            raise TypeError(
                f"Expected one array of {self.count} values, found a {type(data).__name__}. Only an array attribute, "
                "bound with sizes=, takes one array for each prim."
            )
        if len(data) != self.count:
            raise ValueError(f"Expected one array for each of the {self.count} prims, found {len(data)} arrays.")
        arrays, sizes = list(data), self.sizes.tolist()
        if arrays and are_alike(arrays) and [array.size for array in arrays] == sizes:
            self._checked(arrays[0], adapter, sizes[0], "array 0 of the data")
        else:
            arrays = [
                self._checked(item, adapter, size, f"array {index} of the data")
                for index, (item, size) in enumerate(zip(arrays, sizes, strict=True))
            ]
        return arrays, locate_list(data, arrays, self.offsets)

    def _checked(self, data: Any, adapter: DeviceAdapter, size: int, what: str) -> wp.array:
        array = import_tensor(data, adapter, self.dtype, what)
        if array.size != size:
            change = "call resize(sizes) if the sizes" if self.sizes is not None else "make a new binding if the prims"
            raise ValueError(
                f"Expected {what} to hold {size} values of {name_of(self.dtype)}, found {array.size} "
                f"(shape {array.shape}). Slice the data, or {change} have changed."
            )
        require_contiguous(array, what)
        return array


def locate_list(data: Sequence[Any], arrays: list[wp.array], offsets: NDArray[np.int64]) -> Location:
    """One address if the list ``data`` holds consecutive slices of one array, or else the address of each item.

    ``arrays`` are the items as Warp arrays. ``offsets`` are the byte offsets that they would have as such slices.
    Separate allocations can also lie back to back, but CUDA does not allow one copy to span them.
    """
    addresses = np.array([array.ptr or 0 for array in arrays], np.int64)
    if arrays and np.array_equal(addresses, addresses[0] + offsets) and are_views_of_one_array(data):
        return int(addresses[0])
    return addresses


def runs_at(location: Location, byte_counts: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The address and byte count of each piece of memory to copy. ``byte_counts`` has the size of each prim's data."""
    if isinstance(location, int):
        return [(location, int(byte_counts.sum()))]
    return list(zip(location.tolist(), byte_counts.tolist(), strict=True))


def whole_number(value: Any, name: str, least: int = 0, most: int = MOST_VALUES) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Expected {name} to be an integer, found {value!r}.")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"Expected {name} to be from {least} to {most}, found {number}.")
    return number


def _checked_sizes(sizes: Any) -> NDArray[np.int64]:
    if isinstance(sizes, wp.array):
        sizes = to_numpy(sizes)
    if not (isinstance(sizes, np.ndarray) and sizes.ndim == 1 and sizes.dtype.kind in "iu"):
        if hasattr(sizes, "tolist"):
            sizes = sizes.tolist()
        if isinstance(sizes, str) or not isinstance(sizes, Iterable):
            raise TypeError(
                f"Expected sizes to list one length for each prim, such as [n] * len(paths); found {sizes!r}."
            )
        if isinstance(sizes, Set | Mapping):
            raise TypeError(
                f"Expected sizes in the order of the prims, found a {type(sizes).__name__}. "
                "Pass a list with one length for each prim."
            )
        sizes = np.array([size if type(size) is int else whole_number(size, "each size") for size in sizes])
    if sizes.size:
        whole_number(int(sizes.min()), "each size")
        whole_number(int(sizes.max()), "each size")
    return sizes.astype(np.int64)  # type: ignore[no-any-return]
