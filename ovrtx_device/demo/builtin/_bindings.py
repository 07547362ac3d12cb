"""Attribute bindings and their mappings."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device.demo.builtin._store import Store
from ovrtx_device.demo.builtin._streams import Lane, Operation, host_wait, is_gone, make_wait
from ovrtx_device.demo.builtin._types import DataAccess, Device, DLDataType, Semantic


class AttributeBinding:
    """One attribute of some prims. ``paths`` holds ``None`` for each prim that does not exist and is skipped."""

    def __init__(
        self,
        renderer: Any,
        paths: list[str | None],
        attribute: str,
        scalar: np.dtype[Any],
        shape: tuple[int, ...],
        semantic: Semantic,
        is_array: bool,
    ) -> None:
        self._renderer, self._paths, self._attribute = renderer, paths, attribute
        self._scalar, self._shape = wp.dtype_from_numpy(scalar), shape
        self.dtype = DLDataType({"i": 0, "u": 1, "f": 2, "b": 6}[scalar.kind], 8 * scalar.itemsize, math.prod(shape))
        self.shape = shape if shape and semantic == Semantic.NONE else None
        self.semantic, self.is_array = semantic, is_array
        self.handle: int | None = id(self)

    def write(self, data: Any, *args: Any, **options: Any) -> None:
        """``write_async`` and its wait: it blocks even with ``DataAccess.ASYNC``."""
        self.write_async(data, *args, **options).wait()

    def write_async(
        self,
        data: Any,
        dirty_bits: bytes | None = None,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Operation:
        self._require_usable()
        if isinstance(data, list) != self.is_array:
            raise TypeError("An array attribute takes a list with a tensor for each prim, and any other one tensor.")
        if self.is_array and not data:
            raise ValueError("The list of tensors is empty.")
        rows = [self._scalars_of(tensor, cuda_stream) for tensor in (data if self.is_array else [data])]
        count = len(rows) if self.is_array else rows[0].size // self.dtype.lanes
        if count != len(self._paths):
            raise RuntimeError(f"The binding has {len(self._paths)} prims, and the data is for {count}.")
        if data_access == DataAccess.SYNC and any(row.device.is_cuda for row in rows):
            raise RuntimeError("GPU data needs DataAccess.ASYNC.")
        done = self._consume(rows, cuda_stream, cuda_event, dirty_bits)
        # Given a stream, the wait orders that stream behind the copy and leaves the copy running.
        finish = functools.partial(make_wait, cuda_stream, done) if cuda_stream else functools.partial(host_wait, done)
        return Operation(finish, rows)

    def map(self, device: Device = Device.CPU, device_id: int = 0) -> AttributeMapping:
        self._require_usable()
        if self.is_array:
            raise RuntimeError("An array attribute cannot be mapped.")
        if device not in (Device.CPU, Device.CUDA):
            raise ValueError(f"An attribute is mapped on Device.CPU or Device.CUDA, not on {device!r}.")
        lane = self._renderer._lane(device_id if device == Device.CUDA else None)
        with lane.current():  # ovrtx promises no contents, so an element that is left unwritten has to show
            unwritten = math.nan if wp.types.type_is_float(self._scalar) else 1
            buffer = wp.full((len(self._paths), *self._shape), unwritten, dtype=self._scalar, device=lane.device)
        host_wait(lane.mark())
        return self._mapping(buffer)

    def unbind(self) -> None:
        self.handle = None

    def _mapping(self, buffer: wp.array) -> AttributeMapping:
        return AttributeMapping(self, buffer)

    def _require_usable(self) -> None:
        if self.handle is None:
            raise RuntimeError("The binding has been unbound.")
        self._renderer._require_own_scene()

    def _scalars_of(self, tensor: Any, stream: int | None) -> wp.array:
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(f"{type(tensor).__name__} has no __dlpack__.")
        on_gpu = tensor.__dlpack_device__()[0] == 2
        array = wp.from_dlpack(
            tensor.__dlpack__(stream=stream) if on_gpu and stream is not None else tensor.__dlpack__()
        )
        if array.dtype is not self._scalar or math.prod(array.shape[1:]) != self.dtype.lanes:
            raise ValueError(f"The binding holds {self.dtype}, and the tensor {array.dtype.__name__} {array.shape}.")
        return array.flatten() if array.size else array

    def _consume(
        self, rows: list[wp.array], stream: int | None, event: int | None, dirty_bits: bytes | None = None
    ) -> wp.Event | None:
        paths = self._paths
        if dirty_bits is not None:
            paths = [path if dirty_bits[i // 8] >> i % 8 & 1 else None for i, path in enumerate(paths)]
        store: Store = self._renderer._store
        home: Lane = self._renderer._home
        lane: Lane = self._renderer._lane(rows[0].device.ordinal) if rows[0].device.is_cuda else home
        lane.wait_for(stream, event)
        if lane is not home:  # the fence belongs to the data's GPU, and the store is elsewhere
            rows = [lane.to_host(row) for row in rows]
        with home.current() as in_use:
            store.write(paths, self._attribute, rows, in_use)
        store.shapes[self._attribute] = self._shape
        return lane.mark()


class AttributeMapping:
    """A buffer for every prim's value. Each way of letting go of it commits it, and only ``unmap`` takes a fence."""

    def __init__(self, binding: AttributeBinding, buffer: wp.array) -> None:
        self._binding = binding
        self._buffer: wp.array | None = buffer

    @property
    def tensor(self) -> AttributeMapping:
        self._open_buffer()
        return self

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        return export(self._open_buffer(), options)  # the stream is ignored, as ovrtx ignores it

    def __dlpack_device__(self) -> Any:
        return self._open_buffer().__dlpack_device__()

    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        if self._buffer is not None:
            self.unmap_async(event, stream).wait()

    def unmap_async(self, event: int | None = None, stream: int | None = None) -> Operation:
        buffer = self._open_buffer()
        check_release_fence(buffer.device, event, stream)
        self._buffer = None
        done = self._binding._consume([buffer.flatten()], stream, event)
        return Operation(functools.partial(host_wait, done), buffer)

    def __enter__(self) -> AttributeMapping:
        return self

    def __exit__(self, *error: object) -> None:
        self.unmap()

    def __del__(self) -> None:
        if self._buffer is not None and not is_gone(self._buffer.device):
            self.unmap()

    def _open_buffer(self) -> wp.array:
        if self._buffer is None:
            raise RuntimeError("The attribute has been unmapped.")
        return self._buffer


def export(array: wp.array, options: dict[str, Any]) -> Any:
    """A DLPack capsule. On the CPU it is NumPy's, since NumPy cannot write through one of Warp's."""
    return wp.to_dlpack(array) if array.device.is_cuda else array.numpy().__dlpack__(**options)


def check_release_fence(device: wp.Device, event: int | None, stream: int | None) -> None:
    if event is not None and stream is not None:
        raise ValueError("Give unmap an event or a stream, not both.")
    if not device.is_cuda and (event is not None or stream is not None):
        raise ValueError("A CPU mapping takes no event and no stream.")
