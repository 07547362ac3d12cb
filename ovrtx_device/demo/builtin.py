"""The demo's own back end: the ovrtx double with a painter, so that a renderer runs where ovrtx cannot. It is not RTX.

It consumes on a non-blocking stream of its own and orders only what ovrtx promises to, so that a missing fence gives
a stale frame.
"""

from ovrtx_device.testing._doubles.ovrtx import renderer, types
from ovrtx_device.testing._doubles.ovrtx.attached import read_stage
from ovrtx_device.testing._doubles.ovrtx.types import BindingFlag, DataAccess, Device, PrimMode, Semantic
from ovrtx_device.testing._doubles.record import Painter, Record

__all__ = ["BindingFlag", "DataAccess", "Device", "PrimMode", "Renderer", "RendererConfig", "Semantic", "read_stage"]


class RendererConfig(types.RendererConfig):  # type: ignore[misc]
    """ovrtx's settings, with ``active_cuda_gpus`` first. No other changes the picture."""

    def __init__(
        self, active_cuda_gpus: str | None = None, suppress_deprecation_warnings: bool = False, **others: object
    ) -> None:
        super().__init__(active_cuda_gpus=active_cuda_gpus, **others)
        self.suppress_deprecation_warnings = suppress_deprecation_warnings


class Renderer(renderer.Renderer):
    """Stands where ``ovrtx.Renderer`` does. ``painter`` draws the images; with none they are black.

    With no ``active_cuda_gpus`` it works on the CPU, where ovrtx would take every GPU.
    """

    def __init__(self, config: RendererConfig | None = None, *, painter: Painter | None = None) -> None:
        super().__init__(config, state=Record((0, 5, 0), painter=painter or (lambda *_: None), is_strict=False))
