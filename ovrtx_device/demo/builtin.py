"""The demo's own back end: the ovrtx double with a painter, so that a renderer runs where ovrtx cannot. It is not RTX.

It consumes on a non-blocking stream of its own and orders only what ovrtx promises to, so that a missing fence gives
a stale frame.
"""

from ovrtx_device.testing._doubles import renderer
from ovrtx_device.testing._doubles.state import Painter, State
from ovrtx_device.testing._doubles.types import BindingFlag, DataAccess, Device, PrimMode, RendererConfig, Semantic

__all__ = ["BindingFlag", "DataAccess", "Device", "PrimMode", "Renderer", "RendererConfig", "Semantic"]


class Renderer(renderer.Renderer):
    """Stands where ``ovrtx.Renderer`` does. ``painter`` draws the images; with none they are black.

    With no ``active_cuda_gpus`` it works on the CPU, where ovrtx would take every GPU.
    """

    def __init__(self, config: RendererConfig | None = None, *, painter: Painter | None = None) -> None:
        super().__init__(config, state=State((0, 5, 0), painter=painter or (lambda *_: None), is_strict=False))
