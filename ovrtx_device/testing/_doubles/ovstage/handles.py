"""What the double's ``Stage`` hands out: queries, reads, their groups, and ordinal queries."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

import warp as wp
from numpy.typing import NDArray

from ovrtx_device.testing._doubles.ovstage.tensors import make_dltensor
from ovrtx_device.testing._doubles.ovstage.types import AttributeSemantic, ErrorCode, Operation, OvstageError
from ovrtx_device.testing._layer.dlpack import DLTensor, gpu_of


class _Handle:
    def __init__(self, stage: Any, handle: int, op: Operation | None) -> None:
        self._stage, self.handle, self.op = stage, handle, op
        self.released = False

    def wait(self, timeout: int | None = None) -> Self:
        if self.op is not None:
            self.op.wait()
        return self

    def release(self) -> Operation:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.handle and not self.released:
            self.release().wait()


class Query(_Handle):
    def result(self, timeout: int | None = None) -> SimpleNamespace:
        result: SimpleNamespace = self._stage.fetch_query_result(self)
        return result

    def release(self) -> Operation:
        operation: Operation = self._stage.release_query(self)
        return operation


class OrdinalQuery(_Handle):
    def fetch(self, timeout: int | None = None) -> int:
        return int(self._stage.write_floor)

    def release(self) -> Operation:
        operation: Operation = self._stage.release_ordinal_query(self)
        return operation


class Read(_Handle):
    def fetch_next(self, timeout: int | None = None) -> ReadGroup | None:
        group: ReadGroup | None = self._stage.fetch_read_next(self)
        return group

    def groups(self, timeout: int | None = None) -> Iterator[ReadGroup]:
        return iter(self.fetch_next, None)

    def release(self) -> Operation:
        operation: Operation = self._stage.release_read(self)
        return operation


class ReadGroup:
    """``tensors`` holds one array for each of ``prims``, or for a fixed-size attribute one with a row for each."""

    is_delete = has_prim_index_map = has_data_index_map = False

    def __init__(
        self,
        attribute: int,
        prim_list: int,
        prims: list[int],
        tensors: list[NDArray[Any]],
        is_array: bool,
        semantic: int,
    ) -> None:
        self.attribute, self.prim_list, self.is_array = attribute, prim_list, is_array
        self.semantic = AttributeSemantic(semantic)
        self.tensor_count, self.prim_count, self.data_count = len(tensors), len(prims), len(prims)
        self.released = False
        self._prims, self._tensors = prims, tensors

    def tensor(self, index: int) -> DLTensor:
        if self.released:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this group has been released")
        return make_dltensor(self._tensors[index])

    def array(self, index: int) -> NDArray[Any]:
        if gpu_of(self.tensor(index)) is not None:
            raise NotImplementedError("This group is on a GPU, and array() is for the host. Use dlpack().")
        return self._tensors[index]

    def dlpack(self, index: int) -> Any:
        tensor, values = self.tensor(index), self._tensors[index]
        if (gpu := gpu_of(tensor)) is None:
            return values
        scalar = wp.dtype_from_numpy(values.dtype)
        array = wp.array(ptr=tensor.data, shape=values.shape, dtype=scalar, device=wp.get_cuda_device(gpu))
        # Like ovstage's, this __dlpack__ ignores its stream.
        return SimpleNamespace(__dlpack__=lambda **_: wp.to_dlpack(array), __dlpack_device__=array.__dlpack_device__)

    def prim_index(self, index: int) -> int:
        return self._prims[index]

    def data_row_index(self, index: int) -> int:
        return index
