"""Exports the double's memory through DLPack, and imports the DLPack tensors that callers pass."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device.testing._doubles.types import DLDataType, DLDevice, DLDeviceType, dldatatype_of

Memory = Any  # a Warp array on a GPU, and a NumPy array on the CPU, since NumPy cannot write through Warp's capsules


class _HostView(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    lender: object


class Tensor:
    """Memory that is exported through DLPack. Rendered output is read-only, and its views keep this object alive."""

    _is_rendered = False

    def _memory(self) -> Memory:
        """Raises ``RuntimeError`` if there is no memory to export, as after an unmap."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._memory().shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DLDataType:
        memory = self._memory()
        return dldatatype_of(memory.dtype if isinstance(memory, np.ndarray) else scalar_in(memory))

    @property
    def data(self) -> int:
        memory = self._memory()
        return int(memory.ctypes.data if isinstance(memory, np.ndarray) else memory.ptr or 0)

    @property
    def device(self) -> Any:
        kind, ordinal = self.__dlpack_device__()
        return DLDevice(DLDeviceType(kind), ordinal)

    def __dlpack_device__(self) -> Any:
        return self._memory().__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """Does not synchronise, because ovrtx ignores ``stream``."""
        if options.get("copy"):
            raise BufferError("ovrtx exports only views of its memory, and cannot export a copy.")
        memory, lender = self._memory(), self if self._is_rendered else None
        if isinstance(memory, np.ndarray):
            host = memory.view(_HostView)
            host.lender = lender
            # Only a versioned DLPack capsule can be marked read-only.
            host.flags.writeable = not (self._is_rendered and options.get("max_version"))
            return host.__dlpack__(**options)
        return wp.to_dlpack(_view(memory, memory.shape, lender))


def scalar_in(array: wp.array) -> np.dtype[Any]:
    scalar: np.dtype[Any] = np.dtype(wp.dtype_to_numpy(array.dtype))
    return scalar


def borrow(tensor: Any, stream: int | None) -> wp.array:
    """View a caller's tensor as a Warp array of scalars.

    As ovrtx does, this passes ``stream`` to a GPU tensor's ``__dlpack__``, which may make that stream wait.
    """
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"Expected a tensor with __dlpack__, found {type(tensor).__name__}.")
    if isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous and not tensor.flags.writeable:
        tensor = tensor.copy()  # NumPy does not export read-only memory in the capsule that Warp reads
    on_gpu = tensor.__dlpack_device__()[0] == DLDeviceType.kDLCUDA
    array = wp.from_dlpack(tensor.__dlpack__(stream=stream) if on_gpu and stream is not None else tensor.__dlpack__())
    size = scalar_in(array).itemsize
    for axis, (length, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        if array.size and length > 1 and stride != size * math.prod(array.shape[axis + 1 :]):
            raise RuntimeError(
                f"The tensor is not contiguous: its shape is {array.shape}, its strides {array.strides}."
            )
    return array


def flat(array: wp.array) -> wp.array:
    """A flat view of ``array``. Unlike ``flatten``, this accepts any stride on an axis of length 1."""
    return _view(array, (array.size,), None)


def _view(array: wp.array, shape: tuple[int, ...], lender: object) -> wp.array:
    view = wp.array(ptr=array.ptr or 0, dtype=array.dtype, shape=shape, device=array.device)
    view._ref = (array, lender)
    return view


def check_release_fence(on_gpu: bool, event: int | None, stream: int | None) -> None:
    if event is not None and stream is not None:
        raise ValueError("Give unmap an event or a stream, not both.")
    if not on_gpu and (event is not None or stream is not None):
        raise ValueError("A CPU mapping takes no event and no stream.")
