"""The demo's built-in back end, for machines where ovrtx cannot run: the ovrtx double plus a drawing callback.

It is not RTX. It reads its inputs on its own non-blocking stream, and synchronises only where ovrtx promises to, so
that a missing fence gives a stale frame.
"""

from ovrtx_device.testing._doubles import renderer
from ovrtx_device.testing._doubles.state import Painter, State
from ovrtx_device.testing._doubles.types import BindingFlag, DataAccess, Device, PrimMode, RendererConfig, Semantic

__all__ = ["BindingFlag", "DataAccess", "Device", "PrimMode", "Renderer", "RendererConfig", "Semantic"]


class Renderer(renderer.Renderer):
    """A replacement for ``ovrtx.Renderer``. ``painter`` draws the images, which are black if it is not given.

    With no ``active_cuda_gpus`` it works on the CPU, where ovrtx would take every GPU.
    """

    def __init__(self, config: RendererConfig | None = None, *, painter: Painter | None = None) -> None:
        super().__init__(config, state=State((0, 5, 0), painter=painter or (lambda *_: None), is_strict=False))
