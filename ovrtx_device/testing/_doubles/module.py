"""Builds the module object that ``import ovrtx`` returns inside ``ovrtx_doubles``.

The module has no ``__file__``, since nothing is installed. It holds no state, so one test's import works in the next.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import os
from types import ModuleType
from typing import NoReturn

from ovrtx_device.testing._doubles import bindings, operations, outputs, renderer, types
from ovrtx_device.testing._doubles.state import current_state
from ovrtx_device.testing._doubles.unmodelled import unmodelled_call
from ovrtx_device.testing._intercept.call_log import recorded


@recorded
def register_schema_paths(binary_package_root: str | os.PathLike[str] | None = None) -> None:
    """Does nothing: the double has no USD schemas, so the environment is left unchanged."""


def usd_plugin_paths(binary_package_root: str | os.PathLike[str] | None = None) -> tuple[str, ...]:
    return ()


def get_build_info() -> types.BuildInfo:
    """The release with the suffix ``+double``. The other fields are empty, since the double has no build."""
    release = ".".join(map(str, current_state().version))
    return types.BuildInfo(0, 0, f"{release}+double", "", "", "")


def _missing(name: str) -> NoReturn:
    raise AttributeError(
        f"The double of ovrtx has no {name!r}. It may be unmodelled. Leave that part out of this test."
    )


class _Loader(importlib.abc.Loader):
    """Loads the double when ``ovrtx-device check`` installs it in the middle of the program's ``import ovrtx``."""

    def create_module(self, spec: object) -> ModuleType:
        return ovrtx

    def exec_module(self, module: ModuleType) -> None:
        """Does nothing: the module is already populated."""


_EXPORTS = {
    types: "AftermathMode AttributeFilterMode BindingFlag DataAccess Device DLDataType EventStatus FilterKind "
    "MotionBvh OperationCounter OperationStatus PrimMode RendererConfig SelectionFillMode SelectionGroupStyle "
    "Semantic TextureStreamingMode",
    bindings: "AttributeBinding AttributeMapping",
    operations: "Operation PendingFetch",
    outputs: "FrameOutput MappedRenderVar ProductOutput RenderProductSetOutputs RenderVarOutput RenderVarParam "
    "RenderVarTensor",
    renderer: "Renderer",
}
ovrtx = ModuleType("ovrtx", "A test double of ovrtx, from ovrtx_device.testing.")
ovrtx.__spec__ = importlib.machinery.ModuleSpec("ovrtx", _Loader())
vars(ovrtx).update(
    {name: getattr(source, name) for source, names in _EXPORTS.items() for name in names.split()},
    __getattr__=_missing,
    register_schema_paths=register_schema_paths,
    usd_plugin_paths=usd_plugin_paths,
)
_FROM_0_6 = {"BuildInfo": types.BuildInfo, "get_build_info": get_build_info}
_FROM_0_7 = {
    **types.HANDLE_TYPES,
    **{name: getattr(types, name) for name in ("DLDevice", "DLDeviceType", "RenderQuality")},
    **{
        name: unmodelled_call(f"ovrtx.{name}")
        for name in ("register_data_provider", "start_profiling", "stop_profiling")
    },
}


def set_release(version: tuple[int, ...], text: str) -> None:
    """Set the module's ``__version__``, and add or remove the names that depend on the release."""
    names = vars(ovrtx)
    names["__version__"] = text
    for name in (*_FROM_0_6, *_FROM_0_7):
        names.pop(name, None)
    names.update(_FROM_0_6 if version >= (0, 6) else {})
    names.update(_FROM_0_7 if version >= (0, 7) else {})
