"""Copies values into the renderer's own scene, for bindings, mappings and one-off writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.dlpack_types import scalar_of
from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.operations import Operation
from ovrtx_device.testing._doubles.streams import host_wait, make_wait, peek
from ovrtx_device.testing._doubles.tensors import borrow, flat, scalar_in
from ovrtx_device.testing._doubles.types import DataAccess, DLDataType, PrimMode, Semantic
from ovrtx_device.testing._intercept import call_log

_TEXT = {"token": Semantic.TOKEN_STRING, "path": Semantic.PATH_STRING}
_MATRICES = (Semantic.XFORM_MAT4x4, Semantic.MATRIX)


@dataclass(frozen=True)
class Element:
    """The type of one value. ``scalar`` is ``None`` for text, and ``in_lanes`` is set if a ``DLDataType`` gave it."""

    scalar: np.dtype[Any] | None
    shape: tuple[int, ...]
    semantic: Semantic
    in_lanes: bool = False

    @classmethod
    def declared(cls, dtype: Any, shape: Sequence[int] | None, semantic: Semantic = Semantic.NONE) -> Element:
        if semantic != Semantic.NONE and shape is not None:
            raise ValueError("A semantic fixes the shape: give one or the other.")
        semantic = _TEXT.get(dtype, semantic) if isinstance(dtype, str) else semantic
        lanes = dtype.lanes if isinstance(dtype, DLDataType) else 1
        if semantic in _TEXT.values():
            return cls(None, (), semantic)
        if semantic in _MATRICES:
            side = math.isqrt(lanes) if semantic == Semantic.MATRIX and lanes in (4, 9) else 4
            return cls(np.dtype(np.float64), (side, side), semantic)
        if dtype is None:
            raise ValueError("A binding needs a dtype or a semantic.")
        if isinstance(dtype, DLDataType):
            return cls(scalar_of(dtype), (lanes,) if lanes > 1 else (), semantic, in_lanes=True)
        try:
            if (scalar := np.dtype(dtype)).kind in "iufb":
                return cls(scalar, tuple(shape or ()), semantic)
        except TypeError:
            pass
        raise ValueError(f"Expected a dtype such as 'float32', np.int32, 'token' or 'path', found {dtype!r}.")

    def require_fits(self, array: wp.array) -> None:
        name = f"{self.scalar} values of shape {self.shape}"
        if scalar_in(array) != self.scalar or math.prod(array.shape[1:]) != math.prod(self.shape):
            raise ValueError(f"Expected a tensor of {name}, found {scalar_in(array)} of shape {array.shape}.")
        if self.semantic in _MATRICES and array.shape[1:] != self.shape:
            raise ValueError(f"Expected a tensor of {name} for {self.semantic!r}, found shape {array.shape}.")
        if self.in_lanes and self.shape:
            raise ValueError(
                f"The binding's DLDataType has {self.shape[0]} lanes, and ovrtx demands as many of the tensor, which "
                f"has one. Bind with dtype='{self.scalar}', shape={self.shape} instead."
            )


@dataclass(frozen=True)
class Options:
    """The arguments that every write has."""

    dirty_bits: bytes | None
    data_access: DataAccess
    cuda_stream: int | None
    cuda_event: int | None


class Target:
    """One attribute of some prims. ``paths`` holds ``None`` for each prim that is skipped."""

    def __init__(
        self, engine: Engine, paths: Iterable[str], attribute: str, mode: PrimMode, semantic: Semantic, is_array: bool
    ) -> None:
        paths = list(paths)
        if not paths or not all(isinstance(path, str) and path.strip() for path in paths):
            raise ValueError(f"Expected one or more prim paths, found {paths[:5]}.")
        if semantic == Semantic.MATRIX and engine.version < (0, 6):
            raise ValueError("Semantic.MATRIX needs ovrtx 0.6 or later.")
        if semantic == Semantic.PATH_STRING and not is_array:
            raise ValueError("Paths are written as an array attribute, with a list of them for each prim.")
        self.engine, self.attribute, self.semantic, self.is_array = engine, attribute, semantic, is_array
        self.paths = engine.scene.writable(paths, attribute, mode, any_attribute=not engine.is_strict)

    def write(self, data: Any, element: Element | None, options: Options) -> Operation:
        """Queue a write. With no ``element``, the type is that of the data."""
        if call_log.will_fail():
            return Operation(self.engine)
        if self.is_array and (hasattr(data, "__dlpack__") or not isinstance(data, Sequence)):
            raise TypeError(f"Expected a list with a tensor for each prim, found {type(data).__name__}.")
        tensors = list(data) if self.is_array else [data]
        if not tensors:
            raise ValueError("The list of tensors is empty.")
        if self.semantic in _TEXT.values() or (element is None and isinstance(tensors[0], list)):
            self._commit_text(tensors, options)
            return Operation(self.engine)
        stream, event = options.cuda_stream, options.cuda_event
        rows = [borrow(tensor, stream) for tensor in tensors]
        element = element or self._element_of(rows[0])
        for row in rows:
            element.require_fits(row)
        self._require_count(len(rows) if self.is_array else len(rows[0]))
        if options.data_access == DataAccess.SYNC and any(row.device.is_cuda for row in rows):
            raise RuntimeError("GPU data needs DataAccess.ASYNC.")
        done = self.commit(rows, element.shape, stream, event, options.dirty_bits)
        # If the caller gave a stream, the wait makes that stream wait for the copy, and does not block the host.
        finish = functools.partial(make_wait, stream, done) if stream else functools.partial(host_wait, done)
        return Operation(self.engine, finish, rows)

    def commit(
        self,
        rows: list[wp.array],
        shape: tuple[int, ...],
        stream: int | None,
        event: int | None,
        dirty_bits: bytes | None = None,
    ) -> wp.Event | None:
        """Queue a copy of ``rows`` into the store, after ``stream`` and ``event``. Returns its completion event."""
        engine, paths, rows = self.engine, self._dirty(dirty_bits), [flat(row) for row in rows]
        source = engine.stream_on(rows[0].device.ordinal) if rows[0].device.is_cuda else engine.home
        source.wait_for(stream, event)
        if source is not engine.home:  # the fence belongs to the data's GPU, and the store is elsewhere
            rows = [source.to_host(row) for row in rows]
        with engine.home.current() as in_use:
            engine.store.write(paths, self.attribute, rows, shape, in_use)
        written, shape = [path for path in paths if path], (-1, *shape) if self.is_array else shape
        for path, place in zip(written, engine.store.rows(written, self.attribute), strict=True):
            engine.state.committed[path, self.attribute] = functools.partial(_value, place, shape)
        return source.record_event()

    def _commit_text(self, lists: list[Any], options: Options) -> None:
        if options.data_access == DataAccess.ASYNC:
            raise ValueError("Tokens and paths need DataAccess.SYNC.")
        for texts in lists:
            if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
                raise TypeError(f"Expected a list of strings, found {texts!r:.60}.")
        values = lists if self.is_array else lists[0]
        self._require_count(len(values))
        for path, value in zip(self._dirty(options.dirty_bits), values, strict=True):
            if path:
                self.engine.state.committed[path, self.attribute] = np.array(value, str).copy

    def _element_of(self, array: wp.array) -> Element:
        if self.semantic in _MATRICES:
            return Element.declared(DLDataType(2, 64, math.prod(array.shape[1:])), None, self.semantic)
        return Element(scalar_in(array), array.shape[1:], self.semantic)

    def _require_count(self, count: int) -> None:
        if count != len(self.paths):
            raise RuntimeError(f"Expected data for {len(self.paths)} prims, found data for {count}.")

    def _dirty(self, bits: bytes | None) -> list[str | None]:
        if bits is None:
            return self.paths
        if len(bits) < (size := (len(self.paths) + 7) // 8):
            raise RuntimeError(f"Expected {size} bytes of dirty_bits, a bit for each prim, found {len(bits)}.")
        return [path if bits[i // 8] >> i % 8 & 1 else None for i, path in enumerate(self.paths)]


def _value(place: tuple[wp.array, int, int], shape: tuple[int, ...]) -> NDArray[Any]:
    return peek(*place).reshape(shape)
