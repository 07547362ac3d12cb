"""The one checked way from any tensor to a Warp array.

``wp.from_dlpack`` drops ``byte_offset`` and does not scale strides by ``lanes``, so the descriptor is read here.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from typing import Any

import warp as wp

from ovrtx_device._device import context_for, current_stream, handle_of, has_ended, require_on, state_of

# (DLPack type code, bits)
SCALARS: dict[tuple[int, int], Any] = {
    **{(0, bits): getattr(wp, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): getattr(wp, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): getattr(wp, f"float{bits}") for bits in (16, 32, 64)},
    (6, 8): wp.bool,
}
_PYTHON_SCALARS = {float: wp.float32, int: wp.int32, bool: wp.bool}
_REMEMBERED = 1024
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_DLTENSOR = struct.Struct("PiiiBBHPPQ")  # data, device type and id, ndim, code, bits, lanes, shape, strides, offset
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_bytes_at = (ctypes.c_char * 512).from_address  # reads nothing until it is unpacked
_WARPS_IMPORT = wp.from_dlpack


class Lease:
    """What an imported array keeps alive: its tensor, and any stream that the tensor's release will use."""

    def __init__(self, capsule: object, source: object) -> None:
        self.tensor: object = (capsule, source)
        self.stream: wp.Stream | None = None

    def __del__(self) -> None:
        # A capsule's destructor may be a ctypes callback, which eats an exception in flight. Python shields that
        # exception during __del__, but not while it clears attributes. The stream also has to go last.
        stream = self.stream
        if stream is None or has_ended(stream.device):
            self.tensor = None
            return
        with context_for(stream.device, stream):
            self.tensor = None


def import_tensor(source: Any, device: wp.Device | None, dtype: Any, what: str, fix: str | None = None) -> wp.array:
    """View ``source`` as a Warp array of ``dtype`` (``None``: as it is), checked to be on ``device`` if one is given.

    Never copies or blocks. The tensor's producer is asked to order its own work before Warp's current stream.
    """
    if isinstance(source, wp.array):
        if source.device is not device and device is not None:
            require_on(device, source.device, what, fix)
        if dtype is None or dtype is source.dtype:
            return source
        return view_as(source, dtype, what)
    if wp.from_dlpack is not _WARPS_IMPORT:  # a test has replaced it, and expects to be asked
        patched = wp.from_dlpack(source) if dtype is None else wp.from_dlpack(source, dtype=dtype)
        return import_tensor(patched, device, dtype, what, fix) if isinstance(patched, wp.array) else patched
    if not hasattr(source, "__dlpack__"):
        raise TypeError(
            f"Expected {what} as a Warp array or a DLPack tensor (torch, NumPy, CuPy), found {type(source).__name__}."
        )

    kind, index = source.__dlpack_device__()
    found = _device_at(kind, index, device, what)
    if device is not None:
        require_on(device, found, what, fix)
    stream = current_stream(found)
    with context_for(found, stream):
        capsule = source.__dlpack__() if stream is None else source.__dlpack__(stream=handle_of(stream))
    lease = Lease(capsule, source)
    header = _bytes_at(_capsule_pointer(capsule, b"dltensor"))
    del capsule
    data, _, _, ndim, code, bits, lanes, shape_at, strides_at, offset = _DLTENSOR.unpack_from(header)
    layout = (code, bits, lanes, _integers(shape_at, ndim), _integers(strides_at, ndim) if strides_at else None, dtype)

    # From frame to frame only the address changes, and copying an array object is several times faster than making one.
    patterns: dict[object, dict[str, Any]] = state_of(found, "_imported_layouts", dict)
    pattern = patterns.get((kind, layout))
    if pattern is None:
        dtype, shape, strides = _as_array(*layout, what)
        fresh = wp.array(
            ptr=data + offset, dtype=dtype, shape=shape, strides=strides, device=found, pinned=kind == _PINNED
        )
        if len(patterns) >= _REMEMBERED:
            patterns.clear()
        pattern = patterns[kind, layout] = vars(fresh)
    array = object.__new__(wp.array)
    array.__dict__ = {**pattern, "ptr": data + offset, "_ref": lease}
    return array


def view_as(array: wp.array, dtype: Any, what: str) -> wp.array:
    """The same scalars of ``array``, grouped as ``dtype``. Never reinterprets bits."""
    dtype, shape, strides = _group(*scalar_layout(array), dtype, what)
    view = wp.array(ptr=array.ptr or 0, dtype=dtype, shape=shape, strides=strides, device=array.device)
    view.pinned, view._ref = array.pinned, array
    return view


def scalar_layout(array: wp.array) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """The scalar type, shape and byte strides of ``array`` with its vectors and matrices spelled out as axes."""
    scalar, inner = element(array.dtype)
    if not inner:
        return scalar, array.shape, array.strides
    return scalar, array.shape + inner, array.strides + packed_strides(inner, size_of(scalar))


@functools.cache
def element(dtype: Any) -> tuple[Any, tuple[int, ...]]:
    """The scalar type and the shape of a Warp dtype."""
    scalar = getattr(dtype, "_wp_scalar_type_", _PYTHON_SCALARS.get(dtype, dtype))
    if scalar not in SCALARS.values():
        raise TypeError(f"Expected a Warp scalar, vector or matrix dtype such as wp.mat44d, found {dtype!r}.")
    return scalar, tuple(getattr(dtype, "_shape_", ()))


@functools.cache
def size_of(dtype: Any) -> int:
    return int(wp.types.type_size_in_bytes(_PYTHON_SCALARS.get(dtype, dtype)))


def name_of(dtype: Any) -> str:
    return str(wp.types.type_repr(dtype))


def same_scalar(one: Any, other: Any) -> bool:
    return one is other or {one, other} == {wp.bool, wp.uint8}  # libraries disagree on which of these a flag is


def packed_strides(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def require_contiguous(array: wp.array, what: str) -> None:
    if not array.is_contiguous and not _is_packed(array.shape, array.strides, size_of(array.dtype)):
        raise ValueError(
            f"Expected {what} to be contiguous, found shape {array.shape} with byte strides {array.strides}. "
            "Call .contiguous() on it, or copy it into a mapped buffer."
        )


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> bool:
    wanted = packed_strides(shape, size)
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


def _device_at(kind: int, index: int, expected: Any, what: str) -> wp.Device:
    if kind in (_CUDA, _MANAGED):
        if type(expected) is wp.Device and expected.ordinal == index:
            return expected
        return wp.get_cuda_device(index)
    if kind in (_CPU, _PINNED):
        return expected if type(expected) is wp.Device and expected.is_cpu else wp.get_devices()[0]
    raise TypeError(f"Expected {what} in CPU or CUDA memory, found DLPack device type {int(kind)}.")


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"{count}q", _bytes_at(address)) if count else ()


def _as_array(
    code: int, bits: int, lanes: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: Any, what: str
) -> tuple[Any, tuple[int, ...], tuple[int, ...] | None]:
    scalar = SCALARS.get((code, bits))
    if scalar is None:
        raise TypeError(
            f"Expected {what} to hold integers, floats or booleans, found DLPack type code {code} with {bits} bits."
        )
    size = bits // 8
    strides = packed_strides(shape, size * lanes) if strides is None else tuple(s * size * lanes for s in strides)
    if lanes > 1:
        shape, strides = (*shape, lanes), (*strides, size)
    return _group(scalar, shape, strides, scalar if dtype is None else dtype, what)


@functools.lru_cache(256)
def _group(
    scalar: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, what: str
) -> tuple[Any, tuple[int, ...], tuple[int, ...] | None]:
    """Fold the last axes of a scalar tensor into ``dtype``. Strides come back as ``None`` if they are packed."""
    wanted, inner = element(dtype)
    outer = len(shape) - len(inner)
    if inner and shape[max(outer, 0) :] != inner:
        outer = 1 if shape[1:] == (math.prod(inner),) else -1  # (N, 16) is N matrices as well
    if not same_scalar(scalar, wanted) or outer < 0:
        raise TypeError(
            f"Expected {what} to hold {name_of(dtype)}, found {name_of(scalar)} with shape {shape}. "
            "Use a dtype with the same scalars and the same last axes, or convert the data."
        )
    if 0 not in shape and not _is_packed(shape[outer:], strides[outer:], size_of(scalar)):
        raise ValueError(
            f"Expected the components of each {name_of(dtype)} in {what} side by side, found shape {shape} with "
            f"byte strides {strides}. Call .contiguous() on it."
        )
    if outer > 4:
        raise ValueError(f"Expected {what} to have at most 4 axes, as Warp arrays do; found {shape}. Reshape it.")
    shape, strides = shape[:outer], strides[:outer]
    return dtype, shape or (1,), None if _is_packed(shape, strides, size_of(dtype)) else strides
