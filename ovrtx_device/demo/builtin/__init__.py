"""ovrtx's calling contract in plain Warp, so that a renderer can run where ovrtx cannot. It is not RTX.

It consumes on a non-blocking stream of its own and orders only what ovrtx promises to, so that a missing fence gives
a stale frame. It is written from ovrtx's documented behaviour.
"""

from ovrtx_device.demo.builtin._renderer import Renderer, RendererConfig
from ovrtx_device.demo.builtin._store import read_stage
from ovrtx_device.demo.builtin._types import BindingFlag, DataAccess, Device, PrimMode, Semantic

__all__ = ["BindingFlag", "DataAccess", "Device", "PrimMode", "Renderer", "RendererConfig", "Semantic", "read_stage"]
