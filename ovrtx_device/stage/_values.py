"""Converting Python, NumPy, Warp and USD values to a stage's stored types. A value that does not fit is an error."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.arrays import SCALARS, element
from ovrtx_device._core.dlpack_types import CPU, PINNED, numpy_type
from ovrtx_device._core.prim_paths import is_prim_path
from ovrtx_device._core.torch_order import to_numpy
from ovrtx_device.stage._attributes import ASSET_PATH, RELATIONSHIP, STRING, TOKEN
from ovrtx_device.stage._ovstage import raw_id
from ovrtx_device.stage._tensors import MOST_LANES, NOT_STORED, ValueType

_VISIBILITIES = ("inherited", "invisible")
_GUESSES = [np.dtype(name) for name in ("float32", "float64", "float16", "int32", "uint32", "int64", "uint8", "bool")]


class _OneValue(np.ndarray):  # type: ignore[type-arg,unused-ignore]
    """The numbers of a Warp vector, quaternion or matrix, which is one value whatever its shape."""


def on_host(value: Any) -> Any:
    """Return ``value`` with its iterators turned into lists, and its tensors and Warp values into NumPy's types."""
    if isinstance(value, Iterator | list | tuple):
        return [item if type(item) in (int, float, str) else on_host(item) for item in value]
    kind: Any = type(value)
    if wp.types.type_is_composite(kind):  # np.asarray would read the bits of float16 components as integers
        scalar, shape = element(kind)
        return np.frombuffer(value, numpy_type(scalar)).reshape(shape).view(_OneValue)
    if kind in SCALARS.values():
        return numpy_type(kind)(value.value)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    if value.__dlpack_device__()[0] not in (CPU, PINNED):
        raise TypeError("set takes values on the host, and this one is on a GPU. Write it through writer.bind(...).")
    if isinstance(value, wp.array):
        return to_numpy(value)
    return value.detach().numpy() if hasattr(value, "detach") else np.asarray(value)


def is_list(value: Any) -> bool:
    """Whether ``value`` is an ordered collection, other than a string or bytes."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Set | Mapping)


def possible_types(values: Any) -> list[ValueType]:
    """The types that a stage might hold these values as. The first is what a new attribute gets."""
    first = next((value for value in values if not is_list(value) or np.size(np.asarray(value, object))), values[0])
    several = is_list(first)
    item = next(iter(first), None) if several else first
    if _is_text(item):
        lists = [TOKEN._replace(is_array=True), ASSET_PATH._replace(is_array=True), RELATIONSHIP]
        texts = lists if several else [TOKEN, ASSET_PATH, STRING, *lists]
        if hasattr(item, "pathString"):
            return [RELATIONSHIP, *texts]
        return texts if isinstance(item, str) else [ASSET_PATH._replace(is_array=several), *texts]

    rows = [_numbers(value, "an attribute that is not text") for value in values]
    shape, scalar = np.shape(first), np.result_type(*{row.dtype for row in rows})
    if type(_first_number(first)) in (bool, int, float):  # Python's numbers have no bit width
        scalar = np.dtype(np.float64 if shape == (4, 4) else {"b": bool, "f": np.float32}.get(scalar.kind, np.int32))
    elif scalar in NOT_STORED:
        scalar = np.dtype(np.int32)
    one, array = (max(math.prod(shape), 1), False), (max(math.prod(shape[1:]), 1), True)
    if isinstance(first, _OneValue):
        is_one = True
    elif type(first).__name__.endswith("Array") or (isinstance(first, list) and isinstance(item, _OneValue)):
        is_one = False  # one of USD's Vt arrays, or a list of Warp's values
    else:
        is_one = len({row.shape for row in rows}) == 1 and shape in ((), (2,), (3,), (4,), (4, 4))
    forms = [one, array, (one[0], True)] if is_one else [array, one]
    if rows[0].size == 0:
        forms += [(lanes, True) for lanes in (2, 3, 4, 9, 16)]
    role = "MATRIX" if is_one and shape in ((2, 2), (3, 3), (4, 4)) else "NONE"
    found = [ValueType(kind, *form) for kind in (scalar, *_GUESSES) for form in forms if form[0] <= MOST_LANES]
    if not found:
        raise ValueError(f"An ovstage value has at most {MOST_LANES} components, and these have the shape {shape}.")
    return [found[0]._replace(semantic=role), *found[1:], *[RELATIONSHIP] * (rows[0].size == 0)]


def is_untyped_integer(values: Any) -> bool:
    """Whether the values are plain Python integers, which users also write where they mean floats."""
    return type(_first_number(values)) is int and possible_types(values)[0].scalar.kind == "i"


def targets_in(values: Any) -> list[str]:
    """The prim paths among the values of a relationship. Other values are skipped here, and checked by ``encode``."""
    items = [item for value in values for item in (value if is_list(value) else [value])]
    return [str(item) for item in items if _is_text(item) and is_prim_path(str(item))]


def _first_number(value: Any) -> Any:
    """The first thing in nested lists that is not a list itself."""
    while isinstance(value, list | range):
        value = value[0] if value else 0.0
    return value


def encode(values: Any, attribute: str, stored: ValueType, dictionary: Any) -> NDArray[Any] | list[NDArray[Any]]:
    """Convert each of ``values`` to a new ``(length, lanes)`` array. Arrays of equal length may come stacked in one."""
    if stored.is_text:
        return [_encode_text(value, attribute, stored, dictionary) for value in values]
    what = f"{attribute!r}, which is {stored}"
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return _fit(values, what, stored)
    try:
        return _fit(_numbers(values, what), what, stored)  # convert all at once, if the values have the same shape
    except (TypeError, ValueError):
        return [_fit(_numbers(value, what)[None], what, stored)[0] for value in values]


def _numbers(value: Any, what: str) -> NDArray[Any]:
    try:
        numbers = np.asarray(value)
    except ValueError:  # rows of unequal lengths
        numbers = np.asarray(None)
    if numbers.dtype.kind not in "biuf":
        raise TypeError(f"Expected numbers or bools for {what}; found {reprlib.repr(value)}.")
    return numbers


def _fit(values: NDArray[Any], what: str, stored: ValueType) -> NDArray[Any]:
    """Check values that have one row for each prim, and convert them."""
    shape, side = values.shape[1:], math.isqrt(stored.lanes)
    one = [(stored.lanes,), *[()] * (stored.lanes == 1), *[(2, 3)] * (stored.lanes == 6)]
    one += [(side, side)] * (side**2 == stored.lanes)
    if shape not in one and not (stored.is_array and (shape[1:] in one or shape == (0,))):
        raise ValueError(
            f"Expected a value that fits {what}; found one of shape {shape}. To give each prim its own, pass each=."
        )
    if values.dtype.kind == "b" and stored.scalar.kind != "b":
        raise TypeError(f"Expected numbers for {what}; found bools.")
    with np.errstate(all="ignore"):
        fitted = values.astype(stored.scalar, order="C")
    if fitted.dtype != values.dtype:
        changed = np.isinf(fitted) != np.isinf(values) if stored.scalar.kind == "f" else fitted != values
        if changed.any():
            raise ValueError(f"Expected a value that fits {what}; found {values[changed][0]}.")
    return fitted.reshape(len(values), math.prod(shape) // stored.lanes, stored.lanes)


def _is_text(value: Any) -> bool:
    """A string, a file's path, an ``Sdf.Path`` or an ``Sdf.AssetPath``."""
    return isinstance(value, str | os.PathLike) or hasattr(value, "pathString") or hasattr(value, "resolvedPath")


def _encode_text(value: Any, attribute: str, stored: ValueType, dictionary: Any) -> NDArray[Any]:
    items = list(value) if stored.is_array and stored.semantic != "STRING" and is_list(value) else [value]
    if not all(map(_is_text, items)):
        advice = " To give each prim its own, pass each=." if is_list(value) and not stored.is_array else ""
        raise TypeError(f"Expected text for {attribute!r}, which is {stored}; found {reprlib.repr(value)}.{advice}")
    texts = [str(item.path if hasattr(item, "resolvedPath") else item) for item in items]
    if stored.semantic == "STRING":
        return np.frombuffer(texts[0].encode(), np.uint8)[:, None]

    ids = []
    for text in texts:
        if "\0" in text:
            raise ValueError(f"ovstage cannot store the NUL character in {text!r}, the value for {attribute!r}.")
        if attribute == "visibility" and text not in _VISIBILITIES:
            raise ValueError(f"Expected 'inherited' (shown) or 'invisible' for visibility, found {text!r}.")
        if stored.semantic == "RELATIONSHIP_PATH_ID":
            prim, dot, name = text.partition(".")
            if not is_prim_path(prim) or (dot and not all(map(str.isidentifier, name.split(":")))):
                raise ValueError(f"Expected an absolute path as a target of {attribute!r}, found {text!r}.")
            ids.append(int(raw_id(dictionary.intern_path(text))))
        else:
            ids.append(int(raw_id(dictionary.intern_token(text))) if text else 0)
    # An asset's path is repeated as its resolved path.
    return np.repeat(np.array(ids, np.uint64)[:, None], stored.lanes, axis=1)
