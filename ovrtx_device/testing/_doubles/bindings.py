"""The double's ``AttributeBinding`` and ``AttributeMapping``."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from types import GenericAlias, SimpleNamespace
from typing import Any

import warp as wp

from ovrtx_device.testing._doubles.operations import Operation, blocking
from ovrtx_device.testing._doubles.streams import host_wait
from ovrtx_device.testing._doubles.tensors import Memory, Tensor, check_release_fence
from ovrtx_device.testing._doubles.types import DataAccess, Device, DLDataType, Semantic, dldatatype_of
from ovrtx_device.testing._doubles.writes import Element, Options, Target
from ovrtx_device.testing._intercept.call_log import recorded
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._simulation.running import has_ended

_TEXT = DLDataType(1, 128)  # a pointer and a length


class AttributeBinding:
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, target: Target, element: Element) -> None:
        self._target, self._element, self._engine = target, element, target.engine
        self.dtype = _TEXT if element.scalar is None else dldatatype_of(element.scalar, math.prod(element.shape))
        self.shape = (element.shape or None) if element.semantic == Semantic.NONE and not element.in_lanes else None
        self.semantic, self.is_array = element.semantic, target.is_array
        self.handle = self._engine.handle("AttributeBindingHandle")
        self._engine.bindings[self.handle] = (f"{target.attribute!r}, bound at {user_site()}", weakref.ref(self))

    @recorded
    def write_async(
        self,
        data: Any,
        dirty_bits: bytes | None = None,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Operation:
        self._begin("AttributeBinding.write")
        return self._target.write(data, self._element, Options(dirty_bits, data_access, cuda_stream, cuda_event))

    write = blocking(write_async)  # it blocks even with DataAccess.ASYNC

    @recorded
    def map(self, device: Device = Device.CPU, device_id: int = 0) -> AttributeMapping:
        self._begin("AttributeBinding.map")
        return AttributeMapping(self._target, self._element, device, device_id)

    @recorded
    def unbind(self) -> None:
        if self.handle is not None:
            self._engine.warn_deprecated("AttributeBinding.unbind")
            if self._engine.is_strict:
                self._engine.require_alive()
            self._engine.bindings.pop(self.handle, None)
            self.handle = None

    def _begin(self, call: str) -> None:
        if self.handle is None:
            raise RuntimeError("The binding has been unbound.")
        self._engine.begin_scene_call(call)


class AttributeMapping(Tensor):
    """A buffer that holds one value for each prim.

    Unmapping, leaving the ``with`` block and garbage collection all commit it. Only unmapping takes a stream or event.
    """

    _buffer: wp.array | None = None

    def __init__(self, target: Target, element: Element, device: Device, device_id: int) -> None:
        if target.is_array or element.scalar is None:
            raise RuntimeError(f"{'An array' if target.is_array else 'A token'} attribute cannot be mapped.")
        if device not in (Device.CPU, Device.CUDA):
            raise ValueError(f"An attribute is mapped on Device.CPU or Device.CUDA, not on {device!r}.")
        self._target, self._engine, self._shape, self._device = target, target.engine, element.shape, Device(device)
        self.map_handle = self._engine.handle("MapHandle")
        stream = self._engine.stream_on(device_id if device == Device.CUDA else None)
        with stream.current():  # ovrtx leaves the contents undefined, so make unwritten elements stand out
            unwritten, scalar = math.nan if element.scalar.kind == "f" else 1, wp.dtype_from_numpy(element.scalar)
            buffer = wp.full((len(target.paths), *element.shape), unwritten, dtype=scalar, device=stream.device)
        host_wait(stream.record_event())
        self._buffer = buffer

    @property
    def tensor(self) -> Any:
        self._open_buffer()
        if self._engine.version >= (0, 5):
            return self
        return SimpleNamespace(
            __dlpack__=super().__dlpack__, __dlpack_device__=self.__dlpack_device__, shape=self.shape
        )

    @property
    def device(self) -> Any:
        return super().device if self._engine.version >= (0, 5) else self._device

    @property
    def __dlpack__(self) -> Any:
        if self._engine.version < (0, 5):
            raise AttributeError("In ovrtx 0.4 a mapping is not a DLPack tensor: use its .tensor.")
        return super().__dlpack__

    @recorded
    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        if self._buffer is not None:
            self.unmap_async(event, stream).wait()

    @recorded
    def unmap_async(self, event: int | None = None, stream: int | None = None) -> Operation:
        self._engine.warn_deprecated("AttributeMapping.unmap")
        return self._commit(event, stream)

    def __enter__(self) -> AttributeMapping:
        return self

    @recorded
    def __exit__(self, *error: object) -> None:
        if self._buffer is not None:
            self._commit(None, None).wait()

    def __del__(self) -> None:
        if self._buffer is not None and not has_ended(self._buffer.device):
            buffer, self._buffer = self._buffer, None
            with contextlib.suppress(SimulationError):  # the error is recorded, and raised when the simulation ends
                host_wait(self._target.commit([buffer], self._shape, None, None))

    def _commit(self, event: int | None, stream: int | None) -> Operation:
        buffer = self._open_buffer()
        check_release_fence(buffer.device.is_cuda, event, stream)
        self._buffer = None
        done = self._target.commit([buffer], self._shape, stream, event)
        return Operation(self._engine, functools.partial(host_wait, done), buffer)

    def _memory(self) -> Memory:
        buffer = self._open_buffer()
        return buffer if buffer.device.is_cuda else buffer.numpy()

    def _open_buffer(self) -> wp.array:
        if self._buffer is None:
            raise RuntimeError("The attribute has been unmapped.")
        return self._buffer
