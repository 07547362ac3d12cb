"""The address ranges that a captured function uses, and checks for uses of memory that a graph would get wrong."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.arrays import byte_span, size_of
from ovrtx_device.graphs._reach import CannotReplay, Reach

Span = tuple[int, int]
"""The address of the first byte, and the address just past the last."""


class Spans:
    def __init__(self, spans: Iterable[Span]) -> None:
        ordered = sorted(span for span in spans if span[0] < span[1])
        self._starts = [start for start, _ in ordered]
        self._furthest_ends = list(itertools.accumulate((end for _, end in ordered), max))

    def overlap(self, span: Span) -> bool:
        count = bisect.bisect_left(self._starts, span[1])
        return count > 0 and self._furthest_ends[count - 1] > span[0]


def span_of(array: Any) -> Span:
    """The address range of a Warp array, a NumPy array or a torch tensor."""
    if isinstance(array, wp.array):
        address, strides = array.ptr or 0, array.strides
        if array.is_contiguous:
            return address, address + array.shape[0] * strides[0]
        size = size_of(array.dtype)
    elif isinstance(array, np.ndarray):
        address, size, strides = array.ctypes.data, array.itemsize, array.strides
    else:
        address, size = array.data_ptr(), array.element_size()
        strides = [stride * size for stride in array.stride()]
    return byte_span(address, array.shape, strides, size)


def require_one_device(reach: Reach, device: wp.Device) -> None:
    """Refuse to replay if the function reaches an array on another device, where work would run only at the capture."""
    for array, name in reach.arrays:
        if array.device is not device and array.size and not (array.pinned and device.is_cuda):
            raise CannotReplay(f"it uses {name}, which is on {array.device}")


def require_no_host_view(reach: Reach, used: Iterable[Span]) -> None:
    """Refuse to replay if the function can also read, on the host, memory that its launches use.

    A graph's work runs after the function has returned, so the function would read that memory too early.
    """
    spans = Spans(used)
    for data, name in reach.host_data:
        if spans.overlap(span_of(data)):
            raise CannotReplay(f"its launches use the memory of {name}, which it can also read on the host")
