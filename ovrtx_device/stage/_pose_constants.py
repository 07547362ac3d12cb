"""Checking the arrays that ``bind_poses`` is given, and copying them to the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.pose_arguments import leading_shape
from ovrtx_device._core.rows import MOST_VALUES
from ovrtx_device._core.torch_order import to_numpy
from ovrtx_device.stage._values import on_host

_ONE_FOR_ALL: dict[str, list[tuple[int, ...]]] = {"scales": [()], "offsets": [(7,), (1, 7)]}


def host_constants(given: dict[str, Any], paths: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Check each argument that is not ``None``, and return it as a host array with one row for each prim."""
    constants = {}
    for name, values in given.items():
        if values is not None:
            rows = _rows(name, values, len(paths))
            constants[name] = _checked_indices(rows, paths) if name == "indices" else _checked_floats(name, rows, paths)
    return constants


def _rows(name: str, values: Any, count: int) -> NDArray[Any]:
    host = _to_host(name, values)
    if host.size and host.dtype.kind not in ("iu" if name == "indices" else "iuf"):
        wanted = {"indices": "integers", "scales": "numbers or 'physics'"}.get(name, "numbers")
        raise TypeError(f"Expected {name} to be {wanted}, found {values if isinstance(values, str) else host.dtype}.")
    if not (host.size or count):  # an empty list has no last axis to check
        return np.empty((0, {"origins": 3, "offsets": 7}.get(name, 1)))
    if host.shape in _ONE_FOR_ALL.get(name, ()):
        return np.tile(host.ravel(), (count, 1))
    shape, dtype = (values.shape, values.dtype) if isinstance(values, wp.array) else (host.shape, None)
    leading_shape(name, shape, dtype, count, "prim")  # raises unless there is one item for each prim
    return host.reshape(count, -1)


def _to_host(name: str, values: Any) -> NDArray[Any]:
    if isinstance(values, wp.array):
        return to_numpy(values)  # type: ignore[no-any-return]
    is_tensor = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
    listed = values.tolist() if is_tensor else on_host(values)
    try:
        return np.asarray(listed)
    except ValueError as error:
        raise ValueError(f"Expected the rows of {name} to have one length, and they differ.") from error


def _checked_indices(rows: NDArray[Any], paths: Sequence[str]) -> NDArray[np.int32]:
    indices = rows[:, 0]
    if (wrong := np.flatnonzero((indices < -1) | (indices >= MOST_VALUES))).size:
        raise ValueError(
            f"The index of {paths[wrong[0]]!r} is {indices[wrong[0]]}, which no pose has. "
            "Use -1 for a prim that has no body."
        )
    return indices.astype(np.int32)


def _checked_floats(name: str, rows: NDArray[Any], paths: Sequence[str]) -> NDArray[np.float64]:
    if (wrong := np.flatnonzero(~np.isfinite(rows).all(axis=1))).size:
        raise ValueError(f"{name} holds a value that is not finite, for {paths[wrong[0]]!r}.")
    return rows.astype(np.float64)
