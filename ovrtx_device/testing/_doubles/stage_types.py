"""ovstage's small types: enums, errors, descriptions, the path dictionary and operations."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ovrtx_device.testing._doubles import record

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
    """Waited for once. It keeps its inputs until then, and no longer."""

    def __init__(
        self,
        finish: Callable[[], object] | None = None,
        *,
        inputs: object = None,
        refusal: OvstageError | None = None,
        failure: BaseException | None = None,
    ) -> None:
        self.ok = refusal is None
        self._finish, self._inputs, self._refusal = finish, inputs, refusal
        self._failure = failure or record.take_late_failure()
        self._waited = False
        self._token = object()
        if finish or refusal or self._failure:
            fix = "Call wait() on it. Only that reports a failure, and its inputs must live until then."
            record.opened(self._token, "an ovstage operation that nobody waited for", fix)

    @record.recorded
    def wait(self, timeout: int | None = None) -> Self:
        record.closed(self._token)
        if self._refusal:
            raise self._refusal
        if self._waited:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this operation has already been waited for")
        self._waited = True
        if self._finish:
            self._finish()
        self._inputs = self._finish = None
        if self._failure:
            raise self._failure
        return self


class PathList(int):
    dictionary: PathDictionary

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dictionary.destroy_path_list(self)


class PathDictionary:
    def __init__(self, stage: Any) -> None:
        if not hasattr(stage, "_path_lists"):
            raise TypeError(f"Expected a Stage of the ovstage double, found {type(stage).__name__}.")
        self._stage = stage

    def intern_token(self, string: str) -> int:
        tokens: list[str] = self._stage._tokens
        if string not in tokens:
            tokens.append(string)
        return tokens.index(string)

    def token_to_string(self, token: int) -> str:
        return str(self._stage._tokens[token])

    @record.recorded
    def create_path_list_from_strings(self, paths: Sequence[str]) -> PathList:
        for path in paths:
            if not all(name.isidentifier() for name in path.removeprefix("/").split("/")):
                raise OvxError(f"Expected a prim path, found {path!r}.")
        lists: list[list[str] | None] = self._stage._path_lists
        lists.append(list(paths))
        path_list = PathList(len(lists) - 1)
        path_list.dictionary = self
        return path_list

    def get_path_strings(self, path_list: int) -> list[str]:
        return list(self._stage._path_lists[path_list])

    @record.recorded
    def destroy_path_list(self, path_list: int) -> None:
        if self._stage._path_lists[path_list] is None:
            raise OvxError(f"Expected a live path list, found {path_list}, which is gone.")
        self._stage._path_lists[path_list] = None

    @record.recorded
    def destroy(self) -> None:
        self._stage = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()
