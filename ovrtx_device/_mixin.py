"""``WarpDeviceMixin``, which resolves a renderer's Warp device once and stores it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import warp as wp

from ovrtx_device._core.device import adapt, is_warp_device
from ovrtx_device._device import is_bare_cuda, resolve_device
from ovrtx_device.typing import DeviceLike


class _NoDeviceError(AttributeError, RuntimeError):
    """Also an ``AttributeError``, the only error that ``hasattr``, ``inspect`` and ``create_autospec`` tolerate."""


class WarpDeviceMixin:
    """Gives a renderer one Warp device, resolved once. List it before the renderer's base class.

    It has no ``__init__``, and never stores a stream. It keeps the device in ``_warp_device``. It also sets ``_device``
    to the device's name, such as ``"cuda:1"``, as Isaac Lab expects, unless your class keeps something other than a
    string there, such as a torch or Warp device. A copy or a pickle of the renderer resolves that name again.

    Example:
        >>> from types import SimpleNamespace
        >>> from ovrtx_device import WarpDeviceMixin
        >>> class Renderer(WarpDeviceMixin):
        ...     def create_render_data(self, spec):
        ...         super().create_render_data(spec)
        ...         print("rendering on", self.warp_device)
        >>> Renderer().create_render_data(SimpleNamespace(device="cpu"))
        rendering on cpu
    """

    _warp_device: wp.Device | None = None
    _device: Any

    def create_render_data(self, spec: Any, *args: Any, **kwargs: Any) -> Any:
        """Pin ``spec.device``, then call the base class's ``create_render_data``, if any, and return its result.

        Raises:
            DeviceMismatchError: Another device is pinned already.
            ValueError: There is no such device.
        """
        if not hasattr(spec, "device"):
            raise TypeError(f"Expected a spec with a .device, such as 'cuda:0'; found {type(spec).__name__} without.")
        self.pin_device(spec.device)
        following = getattr(super(), "create_render_data", None)
        return None if following is None else following(spec, *args, **kwargs)

    def pin_device(self, device: DeviceLike) -> wp.Device:
        """Resolve ``device`` and make it this renderer's device. Call this in the constructor if you need it early.

        Pinning the same device again changes nothing, and a bare ``"cuda"`` then means the pinned GPU.

        Raises:
            DeviceMismatchError: Another device is pinned already. It stays pinned.
        """
        pinned = self._warp_device
        if pinned is None:
            pinned = self._warp_device = resolve_device(device)
            if isinstance(getattr(self, "_device", None), str | None):
                self._device = str(pinned)
        elif not (is_bare_cuda(device) and adapt(pinned).is_cuda):
            fix = "A renderer keeps its first device: give every camera that one, or make a second renderer."
            adapt(pinned).require_same(resolve_device(device), "the render data", fix)
        return pinned

    @property
    def warp_device(self) -> wp.Device:
        """The pinned device. Pass it to every hand-off, allocation and launch. Raises if none is pinned yet.

        A test may assign or patch a stand-in here. Assigning a real device pins it.
        """
        device = self.__dict__.get("warp_device", self._warp_device)
        if device is None:
            raise _NoDeviceError(
                f"{type(self).__name__} has no device yet. Call self.pin_device(device) or "
                "super().create_render_data(spec) first, with WarpDeviceMixin listed before the other base classes."
            )
        return device

    @warp_device.setter
    def warp_device(self, device: wp.Device) -> None:
        if is_warp_device(device) or isinstance(device, str):
            self.pin_device(device)
            del self.warp_device
        else:
            self.__dict__["warp_device"] = device

    @warp_device.deleter
    def warp_device(self) -> None:
        self.__dict__.pop("warp_device", None)

    @property
    def device_ids(self) -> list[int]:
        """The value for a RenderProduct's ``deviceIds``: ``[1]`` on ``cuda:1``, ``[]`` on the CPU."""
        return [self.warp_device.ordinal] if adapt(self.warp_device).is_cuda else []

    @property
    def active_cuda_gpus(self) -> str | None:
        """The value for ``ovrtx.RendererConfig``: ``"1"`` on ``cuda:1``, ``None`` on the CPU."""
        return str(self.device_ids[0]) if self.device_ids else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Copy or pickle the device by name, because a Warp device holds native handles that cannot be copied."""
        reduced: Any = super().__reduce_ex__(protocol)
        state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
        has_slots = isinstance(state, tuple) and len(state) == 2
        attributes = state[0] if has_slots else state  # type: ignore[index]
        if not isinstance(attributes, dict) or not is_warp_device(attributes.get("_warp_device")):
            return reduced
        names = [name for name, value in attributes.items() if value is self._warp_device]
        others = {name: value for name, value in attributes.items() if name not in names}
        state = (others, state[1]) if has_slots else others  # type: ignore[index]
        return _make_pinned, (*reduced[:2], str(self._warp_device), *names), state, *reduced[3:]


def _make_pinned(make: Callable[..., Any], arguments: tuple[Any, ...], device: str, *names: str) -> Any:
    renderer = make(*arguments)
    vars(renderer).update(dict.fromkeys(["_warp_device", *names], resolve_device(device)))
    return renderer
