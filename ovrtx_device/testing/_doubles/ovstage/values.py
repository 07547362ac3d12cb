"""The latest value of each attribute of each prim in the double of a stage, and ovstage's rules for changing one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device._core.dlpack_types import scalar_of
from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.ovstage.gpu_memory import host_bytes
from ovrtx_device.testing._doubles.ovstage.tensors import value_shape
from ovrtx_device.testing._doubles.ovstage.types import AttributeSemantic, ErrorCode, OvstageError, WriteDesc
from ovrtx_device.testing._doubles.usda import Prim
from ovrtx_device.testing._layer.dlpack import DLDeviceType, DLTensor, is_compact, view_of

WORLD_MATRIX = "omni:fabric:worldMatrix"
_NOT_STORED = ("int8", "int16", "uint16")
_ID_LANES = {"TOKEN_ID": 1, "RELATIONSHIP_PATH_ID": 1, "ASSET_PATH_ID": 2, "CONNECTION_PATH_ID": 2}


@dataclass(frozen=True)
class Cell:
    """One attribute of one prim."""

    value: NDArray[Any]
    is_array: bool
    semantic: int
    ordinal: int

    @property
    def schema(self) -> tuple[Any, int, bool]:
        return self.value.dtype, math.prod(self.value.shape[self.is_array :]), self.is_array


def cells_of(write: WriteDesc, prims: int, ordinal: int) -> list[Cell]:
    """A copy of each prim's value, unless ovstage would refuse the write whatever the stage holds."""
    tensors: list[DLTensor] = write.tensors
    scalar, shape = scalar_of(tensors[0].dtype), value_shape(tensors[0])
    if any(tensor.device.device_type != DLDeviceType.kDLCPU for tensor in tensors):
        raise OvstageError(ErrorCode.NOT_SUPPORTED, "a tensor is in pinned memory, which ovstage does not take")
    if write.cuda_stream or write.cuda_event:
        raise OvstageError(ErrorCode.NOT_SUPPORTED, "cuda_stream and cuda_event are only for tensors on a GPU")
    if scalar.name in _NOT_STORED:
        raise OvstageError(ErrorCode.NOT_SUPPORTED, f"ovstage does not store {scalar.name}")
    semantic = AttributeSemantic(write.semantic).name
    if semantic in _ID_LANES and (scalar.name, math.prod(shape)) != ("uint64", _ID_LANES[semantic]):
        raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"a {semantic} is {_ID_LANES[semantic]} x uint64")
    rows: Any = [host_bytes(view_of(tensor)).view(scalar).reshape(-1, *shape) for tensor in tensors]
    if not write.is_array:
        if not all(map(is_compact, tensors)):
            raise OvstageError(ErrorCode.NOT_SUPPORTED, "a tensor is not contiguous")
        if len(rows) != 1 or len(rows[0]) != prims:
            raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"expected one tensor of {prims} rows, one for each prim")
        rows = rows[0]
    elif len(rows) != prims:
        if len(rows) != 1 or not prims or len(rows[0]) % prims:
            raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"expected {prims} tensors, or one of {prims} equal parts")
        rows = np.split(rows[0], prims)
    if write.is_array and tensors[0].ndim > 1:
        raise OvstageError(ErrorCode.OP_FAILED, "an array's components must be lanes: see make_dltensor(dtype=)")
    return [Cell(np.asarray(row), write.is_array, write.semantic, ordinal) for row in rows]


def replaced(old: Cell | None, new: Cell, where: str) -> Cell:
    """What a prim holds after a write. A write with no semantic keeps the one that is there."""
    if old is None:
        return new
    if old.schema != new.schema or (old.semantic and new.semantic and old.semantic != new.semantic):
        raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"{where} has another type")
    if old.ordinal > new.ordinal:
        raise OvstageError(ErrorCode.OP_FAILED, f"{where} is from a later ordinal, {old.ordinal}")
    return Cell(new.value, new.is_array, new.semantic or old.semantic, new.ordinal)


def world_matrix(path: str, cells: dict[tuple[str, str], Cell], loaded: dict[str, Prim]) -> Cell | None:
    """From the ``omni:xform`` values that were written. Only a loaded prim has a world matrix, as in ovstage."""
    if path not in loaded:
        return None
    matrix = np.eye(4)
    while path:
        if local := cells.get((path, "omni:xform")):
            matrix = matrix @ local.value.reshape(4, 4)
        elif path in loaded and "xformOpOrder" in loaded[path].text:
            record.not_modelled(f"the transform that USD authors for {path} (real_ovstage=True loads it)")
        reset = cells.get((path, "omni:resetXformStack"))
        path = "" if reset and reset.value.dtype == bool and reset.value else path.rpartition("/")[0]
    return Cell(matrix, is_array=False, semantic=AttributeSemantic["MATRIX"], ordinal=0)
