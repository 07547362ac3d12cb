"""ovrtx's configuration for one GPU."""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device._core.errors import DeviceMismatchError
from ovrtx_device._core.versions import release_of, warn_about_imported_versions


def renderer_config(device: wp.Device, **options: Any) -> Any:
    """The ``ovrtx.RendererConfig`` that renders on ``device`` alone: the twin of ``stage_config``.

    It also has ovrtx read transforms on the GPU (from 0.5, since 0.4 has faults there), finish loading textures before
    it draws, and leave out the warning that each call on a binding gives. On the CPU it names no GPU, so ovrtx may use
    them all. It warns if the ovstage that has been imported does not go with this ovrtx.

    Transforms on the GPU need two settings in the scene. ``render_product_usda`` has them, and a ``StageWriter`` adds
    them to a scene that lacks them.

    Args:
        device: The resolved Warp device.
        options: Any other fields of ``ovrtx.RendererConfig``. They replace the three defaults above.

    Raises:
        DeviceMismatchError: ``active_cuda_gpus`` is among the options, and names other GPUs.
        ModuleNotFoundError: ovrtx is not installed.

    Example:
        >>> from ovrtx_device import renderer_config, resolve_device
        >>> from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
        >>> with simulated_gpus(2), ovrtx_doubles():
        ...     renderer_config(resolve_device("cuda:1")).active_cuda_gpus
        '1'
    """
    gpus = str(device.ordinal) if adapt(device).is_cuda else None
    asked = options.pop("active_cuda_gpus", None)
    if gpus is not None and asked is not None and str(asked).strip() != gpus:
        raise DeviceMismatchError(
            f"Expected active_cuda_gpus={gpus!r} for {device}, found {asked!r}. Leave that option out."
        )
    import ovrtx

    warn_about_imported_versions()
    defaults: dict[str, Any] = {"active_cuda_gpus": gpus or asked, "suppress_deprecation_warnings": True}
    if release_of(getattr(ovrtx, "__version__", None))[:2] == (0, 4):
        defaults["read_gpu_transforms"] = False  # ovrtx does not state its default
    elif gpus is not None:
        defaults["read_gpu_transforms"] = True
    if hasattr(ovrtx, "TextureStreamingMode"):
        defaults["texture_streaming_mode"] = ovrtx.TextureStreamingMode.SYNCHRONOUS
    return ovrtx.RendererConfig(**defaults | options)
