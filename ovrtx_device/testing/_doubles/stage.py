"""The double of ``ovstage.Stage``: it keeps the latest value of each attribute, and copies on a stream of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.demo.builtin._store import gather
from ovrtx_device.demo.builtin._streams import Lane, host_wait, make_wait
from ovrtx_device.demo.builtin._usda import Prim
from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.scenes import Layers
from ovrtx_device.testing._doubles.stage_types import (
    ErrorCode,
    Operation,
    OrdinalRange,
    OvstageError,
    Placement,
    StageConfig,
    WriteDesc,
)
from ovrtx_device.testing._doubles.tensors import bytes_of, is_compact, make_dltensor, scalar_of

_FENCE_IT = (
    "Pass cuda_stream=stream_handle(device), read after the fill and while the fill's stream is current; "
    "0 and None mean no fence. Or write through ovrtx_device.stage.StageWriter."
)
_WAIT_FIRST = (
    "Call wait() on the write's operation before you refill its tensors, and with an availability_event wait for "
    "that event too. Or let a StageWriter rotate the buffers."
)


@dataclass(frozen=True)
class _Cell:
    """One attribute of one prim: some bytes of what a write copied."""

    copy: wp.array
    start: int
    end: int
    scalar: np.dtype[Any]
    shape: tuple[int, ...]
    is_array: bool
    ordinal: int

    @property
    def schema(self) -> tuple[Any, int, bool]:
        return self.scalar, math.prod(self.shape[self.is_array :]), self.is_array

    def value(self) -> NDArray[Any]:
        return record.peek(self.copy, self.start, self.end).view(self.scalar).reshape(self.shape)


class Query:
    def __init__(self, path_list: int, paths: list[str]) -> None:
        self._path_list = path_list
        self._paths: list[str] | None = paths

    def wait(self) -> Self:
        return self

    @record.recorded
    def release(self) -> Operation:
        self._live_paths()
        self._paths = None
        return Operation()

    def _live_paths(self) -> list[str]:
        if self._paths is None:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this query has been released")
        return self._paths

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._paths is not None:
            self.release().wait()


class ReadGroup:
    def __init__(self, attribute: int, prim_list: int, cells: dict[int, _Cell]) -> None:
        self.prim_list = prim_list
        values = [cell.value() for cell in cells.values()]
        self.attribute, self.is_array = attribute, next(iter(cells.values())).is_array
        self._tensors, self._prims = values if self.is_array else [np.stack(values)], list(cells)
        self.tensor_count, self.prim_count, self.data_count = len(self._tensors), len(cells), len(cells)

    def array(self, index: int) -> NDArray[Any]:
        return self._tensors[index]

    dlpack = array

    def prim_index(self, index: int) -> int:
        return self._prims[index]

    def data_row_index(self, index: int) -> int:
        return index


class Read:
    def __init__(self, groups: list[ReadGroup]) -> None:
        self._groups = iter(groups)

    def wait(self) -> Self:
        return self

    def groups(self) -> Iterator[ReadGroup]:
        return self._groups

    def fetch_next(self) -> ReadGroup | None:
        return next(self._groups, None)

    def release(self) -> Operation:
        return Operation()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Stage:
    @record.recorded
    def __init__(self, name: str | None = None, config: StageConfig | None = None) -> None:
        self.config = config or StageConfig()
        self._record = record.current()
        self._record.owners.append(self)
        self._tokens = [""]
        self._path_lists: list[list[str] | None] = [None]
        self._cells: dict[tuple[str, str], _Cell] = {}
        self._layers = Layers()
        self._prims: dict[str, Prim] = {}  # those of the layers, when they were last loaded
        self._floor = 0
        self._lanes: dict[str, Lane] = {}
        self._unsealed: list[tuple[int, wp.Event]] = []
        self._destroyed = False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(("clone", "compute_", "delete_", "fetch_", "get_", "map_", "unmap_")) or name == "query":
            record.not_modelled(f"Stage.{name}")
        raise AttributeError(f"The ovstage double's Stage has no attribute {name!r}.")

    @record.recorded
    def query_from_path_list(self, path_list: int) -> Query:
        self._require_alive()
        if (paths := self._path_lists[path_list]) is None:
            raise OvstageError(ErrorCode.INVALID_HANDLE, f"path list {path_list} is gone")
        return Query(path_list, paths)

    def release_query(self, query: Query) -> Operation:
        return query.release()

    @record.recorded
    def write_attribute(
        self,
        query: Query,
        attribute: int | str,
        ordinal: int,
        tensors: Any,
        *,
        is_array: bool,
        semantic: int = 0,
        cuda_event: int | None = None,
        cuda_stream: int | None = None,
        placement: Placement | None = None,
        **others: Any,
    ) -> Operation:
        write = WriteDesc(attribute, tensors, is_array, cuda_event, cuda_stream, semantic)
        return self.write_attributes(query, [write], ordinal, placement=placement, **others)

    @record.recorded
    def write_attributes(
        self,
        query: Query,
        writes: Sequence[WriteDesc],
        ordinal: int,
        *,
        placement: Placement | None = None,
        **others: Any,
    ) -> Operation:
        self._require_alive()
        for name in (name for name, value in others.items() if value):  # prim_mode=UPSERT is 0
            record.not_modelled(f"{name}= on an ovstage write")
        paths = query._live_paths()
        if failure := record.take_late_failure():
            return Operation(failure=failure)
        described = [[_described(item) for item in _listed(write.tensors)] for write in writes]
        try:
            used = [
                self._write(paths, w, tensors, ordinal, placement) for w, tensors in zip(writes, described, strict=True)
            ]
        except OvstageError as error:
            return Operation(failure=error) if error.code == ErrorCode.OP_FAILED else Operation(refusal=error)
        done = [event for lane in used if (event := lane.mark())]

        def finish() -> None:
            for event in done:
                if placement and placement.availability_event:
                    _signal(event, placement)
                else:
                    host_wait(event)

        if not (placement and placement.availability_event):
            self._unsealed += [(ordinal, event) for event in done]
        return Operation(finish, inputs=described)

    @record.recorded
    def advance_write_floor(self, ordinal: int, scope: int = 0) -> Operation:
        self._require_alive()
        if scope:
            record.not_modelled("a write floor for only some attributes")
        if failure := record.take_late_failure():
            return Operation(failure=failure)
        self._floor = max(self._floor, ordinal)
        sealed = [event for written_at, event in self._unsealed if written_at <= ordinal]
        self._unsealed = [entry for entry in self._unsealed if entry[0] > ordinal]
        return Operation(lambda: list(map(host_wait, sealed)))

    @record.recorded
    def read_attributes(self, query: Query, attrs: Sequence[int], ordinal_range: OrdinalRange) -> Read:
        self._require_alive()
        groups: list[Any] = []
        for token in attrs:
            if self._tokens[token] == "usd-path":  # which prims exist; the value itself is not modelled
                known = {*self._prims, *(path for path, _ in self._cells)}
                found = [index for index, path in enumerate(query._live_paths()) if path in known]
                groups.append(
                    SimpleNamespace(prim_list=query._path_list, prim_count=len(found), prim_index=found.__getitem__)
                )
                continue
            keys = [(path, self._tokens[token]) for path in query._live_paths()]
            cells = {index: self._cells[key] for index, key in enumerate(keys) if key in self._cells}
            newest = max((cell.ordinal for cell in cells.values()), default=0)
            if newest > ordinal_range.end_ordinal:
                raise OvstageError(ErrorCode.OUT_OF_RANGE, f"only the latest value is kept, that of ordinal {newest}")
            if newest > self._floor:
                raise OvstageError(ErrorCode.WRITE_FLOOR_VIOLATION, f"ordinal {newest} is unsealed")
            groups += [ReadGroup(token, query._path_list, cells)] if cells else []
        return Read(groups)

    def release_group(self, group: ReadGroup) -> None:
        group._tensors = []

    @record.recorded
    def destroy(self) -> None:
        self._drain()
        self._destroyed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _drain(self) -> None:
        for lane in self._lanes.values():
            lane.finish()

    def _require_alive(self) -> None:
        if self._destroyed:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this stage has been destroyed")

    def _write(
        self, paths: list[str], write: WriteDesc, tensors: list[Any], ordinal: int, placement: Placement | None
    ) -> Lane:
        name = write.attribute if isinstance(write.attribute, str) else self._tokens[write.attribute]
        if ordinal <= self._floor:
            raise OvstageError(
                ErrorCode.WRITE_FLOOR_VIOLATION, f"ordinal {ordinal} is not above the floor, {self._floor}"
            )
        scalar, shapes = scalar_of(tensors[0].dtype), _value_shapes(tensors, len(paths), write.is_array)
        for path, shape in zip(paths, shapes, strict=True):
            schema = (scalar, math.prod(shape[write.is_array :]), write.is_array)
            if (old := self._cells.get((path, name))) and old.schema != schema:
                raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"{path} holds {name!r} with another type")
            if old and old.ordinal > ordinal:
                raise OvstageError(ErrorCode.OP_FAILED, f"{path} holds {name!r} from a later ordinal, {old.ordinal}")

        sources = [bytes_of(tensor) for tensor in tensors]
        device = sources[0].device
        lane = self._lanes.get(device.alias) or self._lanes.setdefault(device.alias, Lane(device))
        call = f"ovstage's write of {name!r} (cuda_stream={write.cuda_stream}, cuda_event={write.cuda_event})"
        with record.advised(call, _FENCE_IT, _WAIT_FIRST):
            if placement and not write.is_array:
                lane.wait_for(placement.stream or 1, None)
            lane.wait_for(write.cuda_stream, write.cuda_event)
            with lane.current() as in_use:
                copy = gather(sources, device, in_use)
        start = 0
        for path, shape in zip(paths, shapes, strict=True):
            end = start + math.prod(shape) * scalar.itemsize
            cell = self._cells[path, name] = _Cell(copy, start, end, scalar, shape, write.is_array, ordinal)
            self._record.committed[path, name] = functools.partial(_Cell.value, cell)
            start = end
        return lane


def _signal(done: wp.Event, placement: Placement) -> None:
    """Record the caller's availability event on the placement's stream, once the copy is done."""
    make_wait(placement.stream or 1, done)
    with wp.ScopedDevice(done.device):
        stream = SimpleNamespace(cuda_stream=placement.stream or 1, device=done.device)
        wp.Stream.record_event(stream, wp.Event(done.device, cuda_event=placement.availability_event))


def _listed(tensors: Any) -> list[Any]:
    items = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not items:
        raise ValueError("Expected at least one tensor, found an empty list.")
    return items


def _described(item: Any) -> Any:
    return item if hasattr(item, "byte_offset") else make_dltensor(item)


def _value_shapes(tensors: list[Any], prims: int, is_array: bool) -> list[tuple[int, ...]]:
    """The shape of each prim's value."""
    if not all(map(is_compact, tensors)):
        raise OvstageError(ErrorCode.NOT_SUPPORTED, "a tensor is not contiguous")
    lanes = tensors[0].dtype.lanes
    inner = {1: (), 16: (4, 4)}.get(lanes, (lanes,))
    rows, *rest = tensors[0].shape_tuple
    if not is_array:
        if len(tensors) != 1 or rows != prims:
            raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"expected one tensor of {prims} rows, one for each prim")
        return [(*rest, *inner)] * prims
    if len(tensors) not in (1, prims) or (len(tensors) == 1 and rows % prims):
        raise OvstageError(ErrorCode.INVALID_ARGUMENT, f"expected {prims} tensors, or one of {prims} equal parts")
    if rest:
        raise OvstageError(ErrorCode.OP_FAILED, "an array's components must be lanes: see make_dltensor(dtype=)")
    return [(tensor.shape_tuple[0] * len(tensors) // prims, *inner) for tensor in tensors] * (prims // len(tensors))
