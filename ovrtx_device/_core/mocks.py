"""Supports mocks of mappings and tensors in users' unit tests. ``device.adapt`` handles mocks of devices."""

from __future__ import annotations

import sys
from typing import Any

import warp as wp

_ORIGINAL_FROM_DLPACK = wp.from_dlpack
_MOCK_ADVICE = (
    'To give a mocked hand-off an array, use mocker.patch("warp.from_dlpack", return_value=array) with a Warp array '
    'on "cpu". Or use ovrtx_device.testing.ovrtx_doubles() in place of the mocks.'
)


def is_mock(thing: object) -> bool:
    """Whether ``thing`` is a ``unittest.mock`` mock, even one whose ``spec`` makes it pass for another class."""
    return getattr(sys.modules.get("unittest.mock"), "NonCallableMock", None) in type(thing).__mro__


def import_stand_in(source: object, dtype: Any, what: str, *, may_be_mock: bool) -> Any:
    """What a patched ``wp.from_dlpack`` returns for an object that is not a tensor.

    That must be a Warp array, unless ``may_be_mock`` says that the caller never uses its memory.
    """
    if is_patched := wp.from_dlpack is not _ORIGINAL_FROM_DLPACK:
        result = wp.from_dlpack(source) if dtype in (None, ...) else wp.from_dlpack(source, dtype=dtype)
        if may_be_mock or type(result) is wp.array:
            return result
    advice = f" {_MOCK_ADVICE}" if is_patched or is_mock(source) else ""
    raise TypeError(
        f"Expected {what} as a Warp array or a DLPack tensor (torch, NumPy, CuPy), found {type(source).__name__}."
        + advice
    )


def mapping_in(mapped: Any) -> Any:
    """If ``mapped`` is a mock that ``map()`` returned, the mapping that the test configured. Otherwise ``mapped``.

    A test configures either that mock or the result of its ``__enter__``. If it has not set that result, ``__enter__``
    is made to return the mock itself.
    """
    if not (is_mock(mapped) and is_mock(enter := getattr(mapped, "__enter__", None))):
        return mapped
    if enter._mock_return_value is sys.modules["unittest.mock"].DEFAULT:  # type: ignore[union-attr]
        enter.return_value = mapped  # type: ignore[union-attr]
    return enter.return_value  # type: ignore[union-attr]


def enter_mapping(mapped: Any) -> tuple[Any, bool]:
    """A render var's mapping, and whether ``mapped`` has to be exited as well as unmapped.

    The ``__enter__`` of an ovrtx mapping returns the mapping itself. A stand-in may have no ``__enter__``, or one that
    returns an object without ``unmap``.
    """
    if not hasattr(mapped, "__enter__"):
        return mapped, False
    mapping_in(mapped)
    mapping = mapped.__enter__()
    return mapping, mapping is not mapped or is_mock(mapped)
