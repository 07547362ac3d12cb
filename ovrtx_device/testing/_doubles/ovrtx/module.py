"""What ``import ovrtx`` gives inside ``ovrtx_doubles``. It has no ``__file__``, since nothing is installed."""

from __future__ import annotations

import os

from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.modules import make_module
from ovrtx_device.testing._doubles.ovrtx import bindings, operations, outputs, renderer, types


@record.recorded
def register_schema_paths(binary_package_root: str | os.PathLike[str] | None = None) -> None:
    """The double brings no USD schemas, so the environment stays as it is."""


def usd_plugin_paths(binary_package_root: str | os.PathLike[str] | None = None) -> tuple[str, ...]:
    return ()


def get_build_info() -> types.BuildInfo:
    """The release, marked as the double's. There is no build for the other fields to describe."""
    release = ".".join(map(str, record.current().version))
    return types.BuildInfo(0, 0, f"{release}+double", "", "", "")


ovrtx = make_module(
    "ovrtx",
    {
        types: "AftermathMode AttributeFilterMode BindingFlag DataAccess Device DLDataType EventStatus FilterKind "
        "MotionBvh OperationCounter OperationStatus PrimMode RendererConfig SelectionFillMode SelectionGroupStyle "
        "Semantic TextureStreamingMode",
        bindings: "AttributeBinding AttributeMapping",
        operations: "Operation PendingFetch",
        outputs: "FrameOutput MappedRenderVar ProductOutput RenderProductSetOutputs RenderVarOutput RenderVarParam "
        "RenderVarTensor",
        renderer: "Renderer",
    },
    register_schema_paths=register_schema_paths,
    usd_plugin_paths=usd_plugin_paths,
)
_FROM_0_6 = {"BuildInfo": types.BuildInfo, "get_build_info": get_build_info}
_FROM_0_7 = {
    **types.HANDLE_TYPES,
    **{name: getattr(types, name) for name in ("DLDevice", "DLDeviceType", "RenderQuality")},
    **{
        name: record.unmodelled_call(f"ovrtx.{name}")
        for name in ("register_data_provider", "start_profiling", "stop_profiling")
    },
}


def set_release(version: tuple[int, ...], text: str) -> None:
    """Give the module the names of one release."""
    names = vars(ovrtx)
    names["__version__"] = text
    for name in (*_FROM_0_6, *_FROM_0_7):
        names.pop(name, None)
    names.update(_FROM_0_6 if version >= (0, 6) else {})
    names.update(_FROM_0_7 if version >= (0, 7) else {})
