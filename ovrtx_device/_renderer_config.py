"""Builds the ``ovrtx.RendererConfig`` that renders on one GPU."""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device._core.errors import DeviceMismatchError, warn_caller
from ovrtx_device._core.versions import imported_versions_problem, release_of


def renderer_config(device: wp.Device, **options: Any) -> Any:
    """Return the ``ovrtx.RendererConfig`` that renders on ``device`` alone. On the CPU, ovrtx may use every GPU.

    It also has ovrtx read transforms on the GPU (from 0.5, since 0.4 has faults there), finish loading textures before
    it draws, and leave out the deprecation warning that each call on a binding gives. It warns if the imported ovstage
    does not go with this ovrtx; a ``StageWriter`` refuses such a pair.

    Transforms on the GPU need two settings in the scene. ``render_product_usda`` has them, and a ``StageWriter`` adds
    them to a scene that lacks them. Before ovrtx 0.7 they can also stop a PointInstancer's instances from moving, so a
    ``StageWriter`` refuses to publish instances unless ``options`` has ``read_gpu_transforms``.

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
    adapter = adapt(device)
    gpus = str(device.ordinal) if adapter.is_cuda else None
    asked = options.pop("active_cuda_gpus", None)
    if gpus is not None and asked is not None and str(asked).strip() != gpus:
        raise DeviceMismatchError(
            f"Expected active_cuda_gpus={gpus!r} for {device}, found {asked!r}. Leave that option out."
        )
    import ovrtx

    if problem := imported_versions_problem(on_gpu=adapter.is_cuda):
        warn_caller(problem)
    release = release_of(getattr(ovrtx, "__version__", None))[:2]
    defaults: dict[str, Any] = {"active_cuda_gpus": gpus or asked, "suppress_deprecation_warnings": True}
    if release == (0, 4):
        defaults["read_gpu_transforms"] = False  # ovrtx does not state its default
    elif gpus is not None:
        defaults["read_gpu_transforms"] = True
    adapter.may_stall_instances = (
        release in ((0, 5), (0, 6)) and adapter.is_cuda and "read_gpu_transforms" not in options
    )
    if hasattr(ovrtx, "TextureStreamingMode"):
        defaults["texture_streaming_mode"] = ovrtx.TextureStreamingMode.SYNCHRONOUS
    return ovrtx.RendererConfig(**defaults | options)
