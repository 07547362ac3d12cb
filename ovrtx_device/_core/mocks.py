"""Where a unit test's mock of a mapping or of a tensor enters. A mock of a device enters at ``device.adapt``."""

from __future__ import annotations

import sys
from typing import Any

import warp as wp

_WARPS_IMPORT = wp.from_dlpack
_GIVE_IT_MEMORY = (
    'To give a mocked hand-off an array, use mocker.patch("warp.from_dlpack", return_value=array) with a Warp array '
    'on "cpu". Or use ovrtx_device.testing.ovrtx_doubles() in place of the mocks.'
)


def is_mock(thing: object) -> bool:
    """Unlike ``isinstance``, this sees through a mock's ``spec``."""
    return getattr(sys.modules.get("unittest.mock"), "NonCallableMock", None) in type(thing).__mro__


def import_stand_in(source: object, dtype: Any, what: str, *, may_be_mock: bool) -> Any:
    """What a patched ``wp.from_dlpack`` returns for something that is no tensor.

    That must be a Warp array, unless ``may_be_mock`` says that the caller never uses its memory.
    """
    if is_patched := wp.from_dlpack is not _WARPS_IMPORT:
        result = wp.from_dlpack(source) if dtype in (None, ...) else wp.from_dlpack(source, dtype=dtype)
        if may_be_mock or type(result) is wp.array:
            return result
    advice = f" {_GIVE_IT_MEMORY}" if is_patched or is_mock(source) else ""
    raise TypeError(
        f"Expected {what} as a Warp array or a DLPack tensor (torch, NumPy, CuPy), found {type(source).__name__}."
        + advice
    )


def mapping_in(mapped: Any) -> Any:
    """The mapping that a test means, if ``mapped`` is a mock that a ``map()`` returned. Anything else is itself.

    A test sets up either that mock or what ``with`` makes of it. Unless it has done the latter, the two become one.
    """
    if not (is_mock(mapped) and is_mock(enter := getattr(mapped, "__enter__", None))):
        return mapped
    if enter._mock_return_value is sys.modules["unittest.mock"].DEFAULT:  # type: ignore[union-attr]
        enter.return_value = mapped  # type: ignore[union-attr]
    return enter.return_value  # type: ignore[union-attr]


def enter_mapping(mapped: Any) -> tuple[Any, bool]:
    """A render var's mapping, and whether ``mapped`` has to be exited as well as unmapped.

    ovrtx's enters as itself. A stand-in may instead have no ``with``, or enter as something that has no ``unmap``.
    """
    if not hasattr(mapped, "__enter__"):
        return mapped, False
    mapping_in(mapped)
    mapping = mapped.__enter__()
    return mapping, mapping is not mapped or is_mock(mapped)
