"""One GPU, the right stream: hand-offs between Warp, ovrtx and ovstage."""

from ovrtx_device._device import resolve_device, stream_handle
from ovrtx_device._errors import DeviceMismatchError

__all__ = ["DeviceMismatchError", "resolve_device", "stream_handle"]
