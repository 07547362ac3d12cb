"""ovrtx's enums, settings, handles and type descriptions."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovrtx_device._core.dlpack_types import code_and_bits


class Device(enum.IntEnum):
    DEFAULT = 0
    CPU = 1
    CUDA = 2
    CUDA_ARRAY = 3


class DataAccess(enum.IntEnum):
    ASYNC = 0
    SYNC = 1


class PrimMode(enum.IntEnum):
    EXISTING_ONLY = 0
    MUST_EXIST = 1
    CREATE_NEW = 2


class Semantic(enum.IntEnum):
    NONE = 0
    XFORM_MAT4x4 = 1
    PATH_STRING = 4
    TOKEN_STRING = 5
    TOKEN_ID = 6
    PATH_ID = 7
    TAG = 8
    MATRIX = 9


class BindingFlag(enum.IntFlag):
    NONE = 0
    OPTIMIZE = 1


EventStatus = enum.IntEnum("EventStatus", "PENDING COMPLETED FAILURE", start=0)
TextureStreamingMode = enum.IntEnum("TextureStreamingMode", "DISABLE SYNCHRONOUS ASYNCHRONOUS", start=0)
MotionBvh = enum.IntEnum("MotionBvh", "DISABLE ENABLE AUTO", start=0)
AftermathMode = enum.IntEnum("AftermathMode", "DISABLE ENABLE AUTO", start=0)
SelectionFillMode = enum.IntEnum("SelectionFillMode", "EDGE_ONLY GLOBAL GROUP_OUTLINE_COLOR GROUP_FILL_COLOR", start=0)
FilterKind = enum.IntEnum("FilterKind", "PRIM_TYPE HAS_ATTRIBUTE", start=0)
AttributeFilterMode = enum.IntEnum("AttributeFilterMode", "NONE ALL SPECIFIC", start=0)
DLDeviceType = enum.IntEnum("DLDeviceType", "kDLCPU kDLCUDA")
DLDataTypeCode = enum.IntEnum("DLDataTypeCode", {"kDLInt": 0, "kDLUInt": 1, "kDLFloat": 2, "kDLBool": 6})


@dataclass(unsafe_hash=True)
class DLDataType:
    code: Any
    """A number that also has ``.value``, as ovrtx's ctypes field has."""
    bits: int
    lanes: int = 1

    def __post_init__(self) -> None:
        self.code = DLDataTypeCode(getattr(self.code, "value", self.code))


def dldatatype_of(scalar: np.dtype[Any], lanes: int = 1) -> DLDataType:
    return DLDataType(*code_and_bits(scalar), lanes)


@dataclass(frozen=True)
class DLDevice:
    device_type: DLDeviceType
    device_id: int


@dataclass(frozen=True)
class Handle:
    """From ovrtx 0.7 each kind of handle has a type of its own, and none is an integer."""

    raw_id: int


HANDLE_TYPES: dict[str, type[Handle]] = {
    name: type(name, (Handle,), {})
    for name in ("AttributeBindingHandle", "MapHandle", "OpId", "RenderVarOutputHandle", "UsdHandle")
}


@dataclass(frozen=True)
class BuildInfo:
    struct_size: int
    build_number: int
    build_string: str
    git_branch: str
    git_hash: str
    build_location: str


@dataclass
class OperationCounter:
    name: str
    current: int
    total: int


@dataclass
class OperationStatus:
    state: EventStatus
    progress: float
    counters: list[OperationCounter]


@dataclass
class SelectionGroupStyle:
    outline_color: tuple[float, float, float, float]
    fill_color: tuple[float, float, float, float]
    outline_width: float = 0.0


@dataclass
class RenderQuality:
    wait_for_streaming: bool = False
    quality: int = 0


# Every setting of releases 0.4 to 0.7, with its type. Those of type object take an enum, its number or its name.
_SETTINGS: dict[str, type] = {
    "sync_mode": bool,
    "log_file_path": str,
    "log_level": str,
    "enable_profiling": bool,
    "read_gpu_transforms": bool,
    "keep_system_alive": bool,
    "active_cuda_gpus": str,
    **dict.fromkeys(("datastore_cache", "cache_root_path", "sensors_allowed_deprecation_base"), str),
    **dict.fromkeys(("selection_outline_width", "selection_fill_mode"), object),
    **dict.fromkeys(("motion_bvh", "aftermath_mode", "texture_streaming_mode"), object),
    **dict.fromkeys(("selection_outline_enabled", "suppress_deprecation_warnings", "use_vulkan"), bool),
    **dict.fromkeys(("enable_geometry_streaming", "enable_geometry_streaming_lod", "enable_global_cache_root"), bool),
    **dict.fromkeys(("enable_minimal", "enable_pathtracing", "enable_realtimepathtracing", "enable_spg"), bool),
    **dict.fromkeys(("enable_mdl_displacement", "enable_spectral_rendering", "enable_crash_reporter"), bool),
    **dict.fromkeys(("enable_debug_validation", "enable_history_presentation"), bool),
}
RendererConfig: Any = dataclasses.make_dataclass("RendererConfig", [(name, Any, None) for name in _SETTINGS])
RendererConfig.__module__ = __name__


def checked_config(config: Any) -> Any:
    """The renderer's own copy of the settings in ``config``, which may be ``None``."""
    settings = {name: getattr(config, name, None) for name in _SETTINGS}
    for name, value in settings.items():
        if value is not None and not isinstance(value, _SETTINGS[name]):
            wanted = "a string such as '1'" if name == "active_cuda_gpus" else f"a {_SETTINGS[name].__name__}"
            raise TypeError(f"Expected RendererConfig's {name} to be {wanted}, found {value!r}.")
    return RendererConfig(**settings)
