"""Types for annotating code that uses this library. They have no behaviour, and need neither ovrtx nor torch."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

import warp as wp

__all__ = ["AttributeBinding", "DeviceLike", "RenderVar", "SupportsDLPack"]


class SupportsDLPack(Protocol):
    """A Warp array, or a tensor of torch, NumPy, CuPy or JAX."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class RenderVar(Protocol):
    """One of a frame's ``render_vars`` in ovrtx."""

    def map(self, *args: Any, **kwargs: Any) -> Any: ...


class _OvrtxBinding(Protocol):
    """What ovrtx's ``bind_attribute`` and ``bind_array_attribute`` return."""

    def map(self, *args: Any, **kwargs: Any) -> Any: ...

    def write(self, *args: Any, **kwargs: Any) -> Any: ...


class _BindingWithBuffers(Protocol):
    """A ``BufferedBinding``, a ``StageBinding`` or a ``PoseBinding``."""

    def discard(self) -> None: ...

    def resize(self, sizes: Any) -> None: ...


class _Stage(Protocol):
    """An ``ovstage.Stage``, which ships no types."""

    def advance_write_floor(self, *args: Any, **kwargs: Any) -> Any: ...


class _Rows(Protocol):
    """A list, a tuple or a range. A string does not match, because its ``__contains__`` takes only strings."""

    def __getitem__(self, index: int, /) -> Any: ...

    def __contains__(self, value: object, /) -> bool: ...


class _TorchDevice(Protocol):
    """A ``torch.device``."""

    @property
    def type(self) -> str: ...

    @property
    def index(self) -> int | None: ...


AttributeBinding: TypeAlias = _OvrtxBinding | _BindingWithBuffers
"""What the hand-offs write to: an ovrtx binding, a ``BufferedBinding``, or a binding from a ``StageWriter``."""

DeviceLike: TypeAlias = wp.Device | str | SupportsIndex | _TorchDevice
"""What ``resolve_device`` takes. Everything else takes its result, a ``wp.Device``."""

_Poses: TypeAlias = SupportsDLPack | tuple[SupportsDLPack, SupportsDLPack] | list[Any]
_QuaternionOrder: TypeAlias = Literal["xyzw", "wxyz"]
_Numbers: TypeAlias = SupportsDLPack | _Rows | wp.transformf | wp.transformd
_Sizes: TypeAlias = SupportsDLPack | Iterable[SupportsIndex]
