"""DLPack's device type codes, and conversions of scalar types between DLPack, Warp and NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import warp as wp

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # from NumPy's kinds to DLPack's
_KINDS = {code: kind for kind, code in _CODES.items()}


def scalar_of(dl_data_type: Any) -> np.dtype[Any]:
    """The NumPy type of one lane of any library's ``DLDataType``. Its code may be a number, an enum or a ctypes one."""
    code = getattr(dl_data_type.code, "value", dl_data_type.code)
    return np.dtype(f"{_KINDS[code]}{dl_data_type.bits // 8}")


def code_and_bits(scalar: np.dtype[Any]) -> tuple[int, int]:
    """The first two fields of the ``DLDataType`` for ``scalar``."""
    return _CODES[scalar.kind], 8 * scalar.itemsize


def numpy_type(scalar: Any) -> Any:
    """The NumPy type for a Warp scalar type. Raises for bfloat16, for which Warp would return an integer type."""
    if scalar is wp.bfloat16:
        raise TypeError("NumPy has no bfloat16, so these values cannot be read on the host. Convert them to float32.")
    return wp.dtype_to_numpy(scalar)
