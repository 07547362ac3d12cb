"""Imports DLPack tensors as Warp arrays, and checks their device, dtype and layout.

``wp.from_dlpack`` drops ``byte_offset`` and does not scale strides by ``lanes``, so the descriptor is read here.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._core.device import DeviceAdapter, adapt, handle_of
from ovrtx_device._core.dlpack_types import CPU, CUDA, MANAGED, PINNED
from ovrtx_device._core.mocks import import_stand_in, is_mock
from ovrtx_device._core.torch_order import is_tensor
from ovrtx_device._core.warp_internals import copy_at, has_open_capture, scalar_type_of, set_owner, shape_of

Axis = tuple[int, int]
"""A length, and a stride in bytes."""

# (DLPack type code, bits)
SCALARS: dict[tuple[int, int], Any] = {
    **{(0, bits): getattr(wp, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): getattr(wp, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): getattr(wp, f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): wp.bfloat16,
    (6, 8): wp.bool,
}
_PYTHON_SCALARS = {float: wp.float32, int: wp.int32, bool: wp.bool}
_MAX_TEMPLATES = 1024
_DLTENSOR = struct.Struct("PiiiBBHPPQ")  # data, device type and id, ndim, code, bits, lanes, shape, strides, offset
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_bytes_at = (ctypes.c_char * 512).from_address  # reads nothing until it is unpacked


class Lease:
    """Owned by an imported array. Keeps alive the source tensor, and any stream that freeing the tensor will use."""

    def __init__(self, capsule: object, source: object, adapter: DeviceAdapter) -> None:
        self._tensor: object = (capsule, source)
        self._adapter = adapter
        self.stream: wp.Stream | None = None

    def __del__(self) -> None:
        # A capsule's destructor may be a ctypes callback, which swallows a propagating exception. Python saves that
        # exception during __del__, but not while it clears attributes, so drop the tensor here. The stream must also
        # outlive the tensor.
        if self.stream is None or self._adapter.is_released:
            self._tensor = None
            return
        with self._adapter.scope_for(self.stream):
            self._tensor = None


def import_tensor(
    source: Any,
    adapter: DeviceAdapter | None,
    dtype: Any,
    what: str,
    fix: str | None = None,
    *,
    writable: bool = False,
    may_be_mock: bool = False,
) -> wp.array:
    """View ``source`` as a Warp array of ``dtype``, and check that it is on the device of ``adapter``, if given.

    A ``dtype`` of ``None`` keeps the source's type. So does ``...``, which also merges leading axes if there are more
    than a Warp array can have.

    Never copies or blocks. The tensor's producer is asked to order its own work before Warp's current stream, unless it
    is torch: the caller must wait for torch's stream itself. The result's ``strides`` are the true ones, even if they
    are too long for a kernel: see ``require_32_bit_strides``. Pass ``may_be_mock`` only if the result's memory is not
    needed.
    """
    if issubclass(type(source), wp.array):  # isinstance would accept MagicMock(spec=wp.array)
        if adapter is not None and source.device is not adapter.device:
            adapter.require_same(source.device, what, fix)
        return source if dtype is None or dtype is source.dtype or dtype is ... else view_as(source, dtype, what)
    if not hasattr(source, "__dlpack__") or is_mock(source):
        stand_in = import_stand_in(source, dtype, what, may_be_mock=may_be_mock)
        return import_tensor(stand_in, adapter, dtype, what, fix) if type(stand_in) is wp.array else stand_in

    kind, index = source.__dlpack_device__()
    found = _adapter_at(kind, index, adapter, what)
    if adapter is not None and found is not adapter:
        adapter.require_same(found.device, what, fix)
    if found.is_cuda:
        with found.made_current():  # torch refuses to export a tensor whose GPU is not the current one
            # -1 asks for no ordering. A capturing stream cannot wait for work outside its capture.
            needs_no_order = is_tensor(source) or has_open_capture(found.device)
            capsule = source.__dlpack__(stream=-1 if needs_no_order else handle_of(found.current_stream()))
    elif not is_read_only(source):
        capsule = source.__dlpack__()
    elif writable:
        raise ValueError(f"Cannot write to {what}, which is a read-only NumPy array. Pass a writable one.")
    else:  # DLPack's first version has no read-only flag, so NumPy exports only arrays marked writable
        interface = {**source.__array_interface__, "data": (source.ctypes.data, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface)).__dlpack__()
    lease = Lease(capsule, source, found)
    header = _bytes_at(_capsule_pointer(capsule, b"dltensor"))
    del capsule
    data, _, _, ndim, code, bits, lanes, shape_at, strides_at, offset = _DLTENSOR.unpack_from(header)
    layout = (code, bits, lanes, _integers(shape_at, ndim), _integers(strides_at, ndim) if strides_at else None, dtype)

    templates = found.array_templates  # from frame to frame only the address changes
    template = templates.get((kind, layout))
    if template is None:
        if (code, bits) not in SCALARS:
            held = getattr(source, "dtype", f"DLPack type code {code} with {bits} bits")
            raise TypeError(
                f"Expected {what} to hold integers, floats or booleans that Warp has, found {held}. Convert it."
            )
        dtype, shape, strides = _as_array(*layout, what)
        if len(templates) >= _MAX_TEMPLATES:
            templates.clear()
        template = templates[kind, layout] = wp.array(
            ptr=0, dtype=dtype, shape=shape, strides=strides, device=found.device, pinned=kind == PINNED
        )
    return copy_at(template, data + offset, lease)


def is_read_only(source: object) -> bool:
    return isinstance(source, np.ndarray) and not source.flags.writeable


def view_as(array: wp.array, dtype: Any, what: str) -> wp.array:
    """The same scalars of ``array``, grouped as ``dtype``. Never reinterprets bits."""
    return view_of(array, *_group(*scalar_layout(array), dtype, what, array.dtype))


def view_of(
    array: wp.array, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None, offset: int = 0
) -> wp.array:
    """An unchecked view of the memory ``offset`` bytes into ``array``, which it keeps alive."""
    address = (array.ptr or 0) + offset
    view = wp.array(ptr=address, dtype=dtype, shape=shape, strides=strides, device=array.device, pinned=array.pinned)
    set_owner(view, array)
    return view


def byte_span(start: int, shape: Sequence[int], strides: Sequence[int], value_size: int) -> tuple[int, int]:
    """The lowest address that a strided array uses, and the end of its highest value. Strides may be negative."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return start + sum(min(step, 0) for step in steps), start + sum(max(step, 0) for step in steps) + value_size


def require_32_bit_strides(array: wp.array, what: str) -> None:
    """Warp passes strides to kernels as 32-bit integers, and a longer one would silently overflow."""
    if type(array) is wp.array and _strides_overflow(array.shape, array.strides):
        raise ValueError(
            f"A Warp kernel cannot index {what}: its byte strides are {array.strides}, and Warp's limit is 2 GiB. "
            "Use a contiguous copy, or smaller parts."
        )


@functools.lru_cache(256)
def _strides_overflow(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return any(length > 1 and abs(stride) >= 2**31 for length, stride in zip(shape, strides, strict=True))


def scalar_layout(array: wp.array) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """The scalar type, shape and byte strides of ``array`` with its vectors and matrices expanded into axes."""
    scalar, inner = element(array.dtype)
    if not inner:
        return scalar, array.shape, array.strides
    return scalar, array.shape + inner, array.strides + packed_strides(inner, size_of(scalar))


@functools.cache
def element(dtype: Any) -> tuple[Any, tuple[int, ...]]:
    """The scalar type and the shape of a Warp dtype."""
    scalar = scalar_type_of(dtype) or _PYTHON_SCALARS.get(dtype, dtype)
    if scalar not in SCALARS.values():
        raise TypeError(f"Expected a Warp scalar, vector or matrix dtype such as wp.mat44d, found {dtype!r}.")
    return scalar, shape_of(dtype)


@functools.cache
def size_of(dtype: Any) -> int:
    return int(wp.types.type_size_in_bytes(_PYTHON_SCALARS.get(dtype, dtype)))


@functools.cache
def name_of(dtype: Any) -> str:
    if getattr(dtype, "__name__", "").startswith("spatial_"):  # type_repr would print these as a plain vector or matrix
        return str(dtype.__name__)
    # type_repr prefixes bool with its module.
    return str(wp.types.type_repr(dtype)).removeprefix(f"{wp.bool.__module__}.")


def same_scalar(one: Any, other: Any) -> bool:
    return one is other or {one, other} == {wp.bool, wp.uint8}  # libraries store booleans as either type


def packed_strides(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that reach the same addresses in the same order."""
    merged: list[Axis] = []
    for length, stride in axes:
        if merged and (merged[-1][1] == length * stride or not length * merged[-1][0]):
            merged[-1] = (merged[-1][0] * length, stride)
        elif length != 1:
            merged.append((length, stride))
    return merged


def require_contiguous(array: wp.array, what: str) -> None:
    if not array.is_contiguous and not _is_packed(array.shape, array.strides, size_of(array.dtype)):
        raise ValueError(
            f"Expected {what} to be contiguous, found shape {array.shape} with byte strides {array.strides}. "
            "Call .contiguous() on it, or copy it into a mapped buffer."
        )


def are_alike(arrays: Sequence[Any]) -> bool:
    """Whether all are contiguous Warp arrays with one device and one layout of values, whatever their lengths.

    This is the fast path for a long list: if it is true, only the first array needs a full check.
    """
    first = arrays[0]
    if type(first) is not wp.array:
        return False
    kind, device, dtype, strides = wp.array, first.device, first.dtype, first.strides
    for array in arrays:
        if not (
            type(array) is kind
            and array.device is device
            and array.dtype is dtype
            and array.strides == strides
            and array.is_contiguous
        ):
            return False
    return True


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> bool:
    wanted = packed_strides(shape, size)
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


def _adapter_at(kind: int, index: int, expected: DeviceAdapter | None, what: str) -> DeviceAdapter:
    if kind not in (CUDA, MANAGED, CPU, PINNED):
        raise TypeError(f"Expected {what} in CPU or CUDA memory, found DLPack device type {int(kind)}.")
    ordinal = index if kind in (CUDA, MANAGED) else -1
    if expected is not None and expected.memory.ordinal == ordinal:
        return expected if expected.memory is expected.device else adapt(expected.memory)
    return adapt(wp.get_cuda_device(ordinal) if ordinal >= 0 else wp.get_devices()[0])


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"{count}q", _bytes_at(address)) if count else ()


def _as_array(
    code: int, bits: int, lanes: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: Any, what: str
) -> tuple[Any, tuple[int, ...], tuple[int, ...] | None]:
    scalar = SCALARS[code, bits]
    size = bits // 8
    strides = packed_strides(shape, size * lanes) if strides is None else tuple(s * size * lanes for s in strides)
    if lanes > 1:
        shape, strides = (*shape, lanes), (*strides, size)
    if dtype is ... and len(shape) > 4:
        axes = list(zip(shape, strides, strict=True))
        shape, strides = zip(*merge_axes(axes[:-2]), *axes[-2:], strict=True)
    return _group(scalar, shape, strides, scalar if dtype in (None, ...) else dtype, what, scalar)


@functools.lru_cache(256)
def _group(
    scalar: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, what: str, held: Any
) -> tuple[Any, tuple[int, ...], tuple[int, ...] | None]:
    """Fold the last axes of a scalar tensor into ``dtype``. The strides are returned as ``None`` if they are packed.

    ``held`` is the caller's own dtype, for error messages.
    """
    wanted, inner = element(dtype)
    outer = len(shape) - len(inner)
    if inner and shape[max(outer, 0) :] != inner:
        outer = 1 if shape[1:] == (math.prod(inner),) else -1  # (N, 16) is N matrices as well
    if not same_scalar(scalar, wanted) or outer < 0:
        found = f"{name_of(held)} with shape {shape[: len(shape) - len(element(held)[1])]}"
        raise TypeError(
            f"Expected {what} to hold {name_of(dtype)}, found {found}. "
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
