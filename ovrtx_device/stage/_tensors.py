"""The value types that a stage stores, and the DLPack descriptors that pass arrays of them to ovstage."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.arrays import element, name_of
from ovrtx_device._core.dlpack_types import code_and_bits
from ovrtx_device._core.rows import Rows
from ovrtx_device.stage._ovstage import import_ovstage

_TEXTS = {
    "TOKEN_ID": "token",
    "PATH_EXPRESSION_STRING": "path expression",
    "ASSET_PATH_ID": "asset path",
    "RELATIONSHIP_PATH_ID": "prim path",
    "STRING": "string",
}
NOT_STORED = (np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.uint16))
MOST_LANES = 255


class ValueType(NamedTuple):
    """How a stage stores an attribute: ``lanes`` scalars make a value, and a prim has one value or an array of them."""

    scalar: np.dtype[Any]
    lanes: int
    is_array: bool
    semantic: str = "NONE"

    @classmethod
    def from_warp(cls, dtype: Any, is_array: bool) -> ValueType:
        scalar, inner = element(dtype)
        found = cls(np.dtype(wp.dtype_to_numpy(scalar)), math.prod(inner), is_array)
        if found.scalar in NOT_STORED:
            raise TypeError(f"ovstage cannot store {name_of(dtype)}. Use 32-bit integers, or wp.uint8.")
        if found.lanes > MOST_LANES:
            raise ValueError(f"An ovstage value has at most {MOST_LANES} components, and {name_of(dtype)} has more.")
        return found

    @property
    def is_text(self) -> bool:
        return self.semantic in _TEXTS

    @property
    def storage(self) -> tuple[np.dtype[Any], int, bool]:
        """The fields that ovstage compares with the stored type. It rejects a write that differs in any of them."""
        return self.scalar, self.lanes, self.is_array

    def warp_dtype(self) -> Any:
        scalar, side = wp.dtype_from_numpy(self.scalar), math.isqrt(self.lanes)
        if self.lanes == 1:
            return scalar
        suffix = {wp.float16: "h", wp.float32: "f", wp.float64: "d", wp.int32: "i", wp.uint32: "ui", wp.uint8: "ub"}
        if self.semantic == "QUATERNION" and self.lanes == 4:
            stem = "quat"
        elif side**2 == self.lanes and (self.semantic in ("MATRIX", "FRAME") or side == 4):
            stem = f"mat{side}{side}"
        else:
            stem = f"vec{self.lanes}"
        return getattr(wp, f"{stem}{suffix.get(scalar, '?')}", None) or wp.types.vector(self.lanes, scalar)

    def dl_data_type(self) -> Any:
        return import_ovstage().DLDataType(*code_and_bits(self.scalar), self.lanes)

    def described_as(self, dtype: Any) -> str:
        """Describe this type by the name of the caller's ``dtype``: ``wp.quatf`` and ``wp.vec4f`` are stored alike."""
        value = _TEXTS.get(self.semantic) or name_of(dtype)
        return f"an array of {value}s" if self.is_array and self.semantic != "STRING" else f"one {value}"

    def __str__(self) -> str:
        return self.described_as(None if self.is_text else self.warp_dtype())


def describe_host(values: NDArray[Any], value_type: ValueType) -> Any:
    """Return a DLPack descriptor of contiguous host values. The descriptor keeps the values alive."""
    shape = [values.size // value_type.lanes]
    return import_ovstage().make_dltensor(values, dtype=value_type.dl_data_type(), shape=shape)


class TensorTable:
    """DLPack descriptors of ranges of Warp memory, in one C array so that NumPy can update them all at once.

    ovstage reads a descriptor's length when the write runs, so change a table only once its last write has finished.
    """

    rows: Rows
    """The lengths of the prims' values that it describes."""

    def __init__(self, count: int, dtype: Any, value_type: ValueType, device: wp.Device) -> None:
        self.count, self.tensors = count, list[Any]()
        self._dtype, self._device, self._dl_data_type = dtype, device, value_type.dl_data_type()
        self._lengths = np.zeros(count, np.int64)
        self._addresses: NDArray[np.int64] | None = None

    def update(self, addresses: Any, lengths: Any) -> None:
        """Point the descriptors at other memory. Both arguments have one integer for each descriptor."""
        self._lengths[:] = lengths
        if self._addresses is None:
            view = wp.array(ptr=int(addresses[0]), dtype=self._dtype, shape=int(lengths[0]), device=self._device)
            self._addresses = self._repeat(import_ovstage().make_dltensor(view, dtype=self._dl_data_type))
        self._addresses[:] = addresses

    def _repeat(self, first: Any) -> NDArray[np.int64]:
        """Fill the table with copies of ``first``, each with a length of its own. Returns the column of addresses."""
        kind = type(first)
        table = (kind * self.count).from_buffer_copy(bytes(first) * self.count)
        # Each descriptor keeps the table alive, and the table points into these.
        table.keep_alive = first, self._lengths
        words = np.frombuffer(table, np.int64).reshape(self.count, -1)
        words[:, kind.shape.offset // 8] = self._lengths.ctypes.data + 8 * np.arange(self.count)
        self.tensors = table[:]
        return words[:, kind.data.offset // 8]
