"""The renderer's one device."""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._device import is_bare_cuda, is_cuda, require_on, resolve_device


class WarpDeviceMixin:
    """Gives a renderer one Warp device, resolved once. List it before the renderer's base class.

    It has no ``__init__`` and stores only ``_warp_device`` and ``_device``. It never stores a stream.
    """

    _warp_device: wp.Device | None = None
    _device: str

    def create_render_data(self, spec: Any, *args: Any, **kwargs: Any) -> Any:
        """Pin ``spec.device``, then call the next class's method, if there is one, and return its result."""
        if not hasattr(spec, "device"):
            raise TypeError(f"Expected a spec with a .device, such as 'cuda:0'; found {type(spec).__name__} without.")
        self.pin_device(spec.device)
        following = getattr(super(), "create_render_data", None)
        return None if following is None else following(spec, *args, **kwargs)

    def pin_device(self, device: object) -> wp.Device:
        """Resolve ``device`` and keep it. Call this in the constructor if the device is needed that early.

        Pinning the same device again changes nothing, and a bare ``"cuda"`` then means the pinned GPU.

        Raises:
            DeviceMismatchError: Another device is pinned already. It stays pinned.
        """
        pinned = self._warp_device
        if pinned is None:
            pinned = resolve_device(device)
            self._warp_device, self._device = pinned, str(pinned)
        elif not (is_bare_cuda(device) and is_cuda(pinned)):
            fix = "A renderer keeps its first device: give every camera that one, or make a second renderer."
            require_on(pinned, resolve_device(device), "the render data", fix)
        return pinned

    @property
    def warp_device(self) -> wp.Device:
        """The pinned device: pass it to every hand-off, allocation and launch."""
        if self._warp_device is None:
            raise RuntimeError(
                f"{type(self).__name__} has no device yet. Call self.pin_device(device) or "
                "super().create_render_data(spec) first, with WarpDeviceMixin listed before the other base classes."
            )
        return self._warp_device

    @property
    def device_ids(self) -> list[int]:
        """The value for a RenderProduct's ``deviceIds``: ``[1]`` on ``cuda:1``, ``[]`` on the CPU."""
        return [self.warp_device.ordinal] if is_cuda(self.warp_device) else []

    @property
    def active_cuda_gpus(self) -> str | None:
        """The value for ``ovrtx.RendererConfig``: ``"1"`` on ``cuda:1``, ``None`` on the CPU."""
        return str(self.device_ids[0]) if self.device_ids else None
