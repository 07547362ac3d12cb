"""Describes strided views without their memory, and splits them into parts whose strides fit Warp's 32 bits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ovrtx_device._core.arrays import byte_span, size_of

INT32_LIMIT = 2**31


class View(NamedTuple):
    """``strides`` and ``start`` are in bytes, and ``start`` counts from the address of the caller's array."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0

    def narrow(self, axis: int, first: int, length: int = 1) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis:][1:])
        return self._replace(shape=shape, start=self.start + first * self.strides[axis])

    def overflows(self, axis: int) -> bool:
        return self.shape[axis] > 1 and abs(self.strides[axis]) >= INT32_LIMIT

    def has_packed_rows(self) -> bool:
        """Whether the last two axes, pixels and channels, are one run of bytes."""
        size, channels = size_of(self.dtype), self.shape[-1]
        return self.strides[-2] == channels * size and (channels == 1 or self.strides[-1] == size)

    def span(self) -> tuple[int, int]:
        """The byte offsets at which the view's memory starts and ends."""
        return byte_span(self.start, self.shape, self.strides, size_of(self.dtype))


class Part(NamedTuple):
    """Tiles of ``(height, width, channels)``, and their place in ``(cameras, height, width, channels)``."""

    source: View
    target: View
    columns: int
    first_channel: int = 0

    def channels(self, first: int, count: int) -> Part:
        source, target = self.source.narrow(2, first, count), self.target.narrow(3, first, count)
        return Part(source, target, self.columns, self.first_channel + first)

    def camera(self, index: int) -> Part:
        (row, column), (_, height, width, _) = divmod(index, self.columns), self.target.shape
        tile = self.source.narrow(0, row * height, height).narrow(1, column * width, width)
        return Part(tile, self.target.narrow(0, index), 1, self.first_channel)


def within_32_bits(part: Part) -> Iterator[Part]:
    """Split ``part`` along each axis whose stride overflows 32 bits. Such an axis is short, at 2 GiB per element."""
    source, target = part.source, part.target
    cameras, height, width, channels = target.shape
    rows_overflow, pixels_overflow = (source.overflows(axis) or target.overflows(axis + 1) for axis in (0, 1))
    if channels > 1 and (source.overflows(2) or target.overflows(3)):
        smaller = [part.channels(channel, 1) for channel in range(channels)]
    elif not (target.overflows(0) or rows_overflow or pixels_overflow):
        yield part
        return
    elif cameras > 1 or source.shape[:2] != (height, width):
        smaller = [part.camera(camera) for camera in range(cameras)]
    else:
        axis = 0 if rows_overflow else 1
        smaller = [
            part._replace(source=source.narrow(axis, index), target=target.narrow(axis + 1, index))
            for index in range(source.shape[axis])
        ]
    for one in smaller:
        yield from within_32_bits(one)
