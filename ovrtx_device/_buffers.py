"""Kept buffers in front of an ovrtx binding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import warp as wp

from ovrtx_device import _ovrtx
from ovrtx_device._arrays import name_of, size_of
from ovrtx_device._device import require_resolved
from ovrtx_device._in_flight import Operation, Ticket
from ovrtx_device._ring import Ring
from ovrtx_device._rows import Row, Rows


class AsyncBinding(Protocol):
    def write_async(self, data: Any, **options: Any) -> Operation: ...


class BufferedBinding(Ring):
    """An ovrtx binding with a ring of kept buffers in front: pass it wherever the binding went.

    A frame allocates nothing, array attributes can be mapped, and a fill that raises publishes nothing. The buffers
    are allocated on ``device`` now and live until ``close``, which leaves ``binding`` bound. Mapping blocks only if
    ovrtx has not yet taken the write from ``slots`` frames ago, and raises if that write failed.

    Args:
        binding: From ovrtx's ``bind_attribute`` or ``bind_array_attribute``.
        device: The resolved Warp device.
        count: The number of prims, which an ovrtx binding does not tell.
        sizes: For an array attribute, the length of each prim's array. It is mapped as one flat array.
        dtype: The Warp type of one value. By default it follows from the binding.
        slots: How many buffers to rotate.
    """

    def __init__(
        self,
        binding: AsyncBinding,
        device: wp.Device,
        *,
        count: int | None = None,
        sizes: Iterable[int] | None = None,
        dtype: Any = None,
        slots: int = 2,
    ) -> None:
        require_resolved(device)
        if not hasattr(binding, "write_async"):
            raise TypeError(
                f"Expected an ovrtx binding, found {type(binding).__name__}. "
                "A BufferedBinding or a StageWriter's binding has its buffers already: use it as it is."
            )
        is_array = _ovrtx.is_array(binding)
        if sizes is None and (is_array or count is None):
            needed = "sizes=, the length of each prim's array" if is_array else "count=, the number of prims"
            raise TypeError(f"Expected {needed}, found none. An ovrtx binding does not tell it.")
        if sizes is not None and is_array is False:
            raise TypeError("Expected count= for a fixed-size attribute, found sizes=. See bind_array_attribute.")
        self._binding = binding
        super().__init__(device, Rows(_value_type(binding, dtype), count, sizes), slots)

    def __repr__(self) -> str:
        return f"<BufferedBinding of {self._rows.count} prims, {name_of(self._rows.dtype)}, on {self._device}>"

    def _describe(self, rows: list[Row], whole: Row | None) -> Any:
        if whole is not None and self._rows.sizes is None:
            return self._rows.view(whole, self._device)
        rows = rows if whole is None else self._rows.split(whole[0])
        return [self._rows.view(row, self._device) for row in rows]

    def _submit(self, described: Any, stream: int | None) -> Ticket:
        return Ticket(self._binding.write_async(described, **_ovrtx.write_options(stream)))


def _value_type(binding: object, dtype: Any) -> Any:
    declared = _ovrtx.declared_type(binding)
    if declared is None:
        if dtype is None:
            raise TypeError("Expected dtype=, such as wp.mat44d, because this binding does not state its type.")
        return dtype
    scalar, shape = declared
    whole = scalar
    if shape:
        whole = wp.types.matrix(shape, scalar) if len(shape) == 2 else wp.types.vector(shape[0], scalar)
    if dtype is None:
        return whole
    _ovrtx.require_fits(binding, dtype)
    if size_of(dtype) != size_of(whole):
        raise TypeError(f"Expected the type of a whole value, {name_of(whole)}; found {name_of(dtype)}.")
    return dtype
