"""ovstage's small types: enums, errors, descriptions, the path dictionary and operations."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

Scope = enum.IntEnum("Scope", "ALL INCLUDE EXCLUDE", start=0)
PrimMode = enum.IntEnum("PrimMode", "UPSERT INSERT", start=0)
PopulationDomain = enum.IntFlag("PopulationDomain", "RENDERING PHYSICS")
HierarchyComputationModel = enum.IntEnum(
    "HierarchyComputationModel", "INVALID CPU_INCREMENTAL GPU_INCREMENTAL GPU_GLOBAL RUNTIME_DEFAULT", start=0
)
AttributeSemantic = enum.IntEnum(
    "AttributeSemantic",
    "NONE ASSET_PATH_ID TOKEN_ID PATH_EXPRESSION_STRING RELATIONSHIP_PATH_ID POINT VECTOR NORMAL COLOR QUATERNION "
    "MATRIX TEXTURE_COORDINATE CONNECTION_PATH_ID STRING TIME_CODE FRAME",
    start=0,
)


class ErrorCode(enum.IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_HANDLE = 2
    WRITE_FLOOR_VIOLATION = 5
    NOT_SUPPORTED = 6
    TIMEOUT = 11
    OP_FAILED = 12
    OUT_OF_RANGE = 13


class OvstageError(RuntimeError):
    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(f"{ErrorCode(code).name}: {message}")
        self.code, self.message = code, message


class OvxError(RuntimeError):
    pass


@dataclass
class StageConfig:
    runtime_default_hierarchy_computation_model: int | None = None


@dataclass(frozen=True)
class Placement:
    device_type: int = 0
    device_id: int = 0
    stream: int = 0
    availability_event: int = 0


@dataclass
class WriteDesc:
    attribute: int | str
    tensors: Any
    is_array: bool
    cuda_event: int | None = None
    cuda_stream: int | None = None
    semantic: int = 0


@dataclass
class OrdinalRange:
    end_ordinal: int

    @classmethod
    def latest(cls, end_ordinal: int) -> Self:
        return cls(end_ordinal)


class Operation:
    """The double's work is over when its call returns. Only the wait tells of a refusal or a failure, and only once."""

    def __init__(self, stage: Any, status: int, op_id: int, message: str = "", inputs: object = None) -> None:
        self._inputs = inputs  # kept until the wait, and no longer
        self._stage, self.status, self.op_id, self._message = stage, status, op_id, message
        self.ok = status == ErrorCode.OK
        self._waited = False

    def error_message(self) -> str:
        return self._message

    def wait(self, timeout: int | None = None) -> Self:
        if not self.ok:
            raise OvstageError(self.status, self.error_message())
        if self._waited:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this operation has already been waited for")
        self._waited, self._inputs = True, None
        if self._message:
            raise OvstageError(ErrorCode.OP_FAILED, self._message)
        return self


class Interned(list[str]):
    """Strings, each known by its index. Index 0 is the empty one."""

    def __init__(self) -> None:
        super().__init__([""])
        self._indices = {"": 0}

    def intern(self, string: str) -> int:
        if string not in self._indices:
            self._indices[string] = len(self)
            self.append(string)
        return self._indices[string]


class Names:
    """What all the path dictionaries of one stage share."""

    def __init__(self) -> None:
        self.tokens, self.paths = Interned(), Interned()
        self.path_lists: dict[int, list[str]] = {}
        self.path_list_handles = itertools.count(1)


class PathList(int):
    dictionary: PathDictionary

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dictionary.destroy_path_list(self)


class PathDictionary:
    def __init__(self, stage: Any) -> None:
        if not isinstance(getattr(stage, "names", None), Names):
            raise TypeError(f"Expected a Stage of the ovstage double, found {type(stage).__name__}.")
        self._names: Names = stage.names

    def intern_token(self, string: str) -> int:
        return self._names.tokens.intern(string)

    def token_to_string(self, token: int) -> str:
        return self._names.tokens[token]

    def intern_path(self, path: str) -> int:
        return self._names.paths.intern(path)

    def path_to_string(self, primpath: int) -> str:
        return self._names.paths[primpath]

    def create_path_list_from_strings(self, paths: Sequence[str]) -> PathList:
        for path in paths:
            if not all(name.isidentifier() for name in path.removeprefix("/").split("/")):
                raise OvxError(f"Expected a prim path, found {path!r}.")
        path_list = PathList(next(self._names.path_list_handles))
        self._names.path_lists[int(path_list)], path_list.dictionary = list(paths), self
        return path_list

    def get_path_strings(self, path_list: int) -> list[str]:
        if path_list not in self._names.path_lists:
            raise OvxError(f"Path list {path_list} has been destroyed.")
        return list(self._names.path_lists[path_list])

    def get_paths(self, path_list: int) -> list[int]:
        return [self.intern_path(path) for path in self.get_path_strings(path_list)]

    def destroy_path_list(self, path_list: int) -> None:
        self.get_path_strings(path_list)
        del self._names.path_lists[path_list]

    def destroy(self) -> None:
        """The names belong to the stage."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()
