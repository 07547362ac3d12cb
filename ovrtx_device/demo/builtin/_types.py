"""ovrtx's enums and type descriptions."""

from __future__ import annotations

import enum
from typing import NamedTuple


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


class BindingFlag(enum.IntFlag):
    NONE = 0
    OPTIMIZE = 1


class DLDataType(NamedTuple):
    code: int
    bits: int
    lanes: int
