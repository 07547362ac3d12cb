"""The double of ``ovstage.Stage``. It works on the host, at once. The layer round it sees to GPUs and to recording."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np

from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.ovstage.handles import OrdinalQuery, Query, Read, ReadGroup
from ovrtx_device.testing._doubles.ovstage.types import (
    ErrorCode,
    Names,
    Operation,
    OrdinalRange,
    OvstageError,
    Placement,
    StageConfig,
    WriteDesc,
)
from ovrtx_device.testing._doubles.ovstage.values import WORLD_MATRIX, Cell, cells_of, replaced, world_matrix
from ovrtx_device.testing._doubles.usda import Layers, Prim


class Stage:
    def __init__(self, name: str | None = None, config: StageConfig | None = None) -> None:
        record.current()
        self.config = config or StageConfig()
        self.write_floor = 0
        self.names, self.layers = Names(), Layers()
        self.loaded_prims: dict[str, Prim] = {}  # those of the layers when they were last loaded, and the clones
        self._clones: dict[str, Prim] = {}
        self._cells: dict[tuple[str, str], Cell] = {}
        self._operations, self._handles = itertools.count(1), itertools.count(1)
        self._failed: set[int] = set()  # operations
        self._queries: dict[int, tuple[int, list[str]]] = {}  # the path list, and its paths
        self._reads: dict[int, Iterator[ReadGroup]] = {}
        self._held: weakref.WeakKeyDictionary[ReadGroup, set[tuple[str, str]]] = weakref.WeakKeyDictionary()
        self._destroyed = False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(("clone", "compute_", "delete_", "fetch_", "get_", "map_", "unmap_")) or name == "query":
            record.not_modelled(f"Stage.{name}")
        raise AttributeError(f"The ovstage double's Stage has no attribute {name!r}.")

    def query_from_path_list(self, path_list: int) -> Query:
        self.require_alive()
        if path_list not in self.names.path_lists:
            raise OvstageError(ErrorCode.INVALID_HANDLE, f"path list {path_list} is gone")
        query = Query(self, next(self._handles), None)
        self._queries[query.handle] = path_list, self.names.path_lists[path_list]
        return query

    def fetch_query_result(self, query: Query) -> SimpleNamespace:
        paths = set(self._paths_of(query))
        tokens = {self.names.tokens.intern(attribute) for path, attribute in self._cells if path in paths}
        return SimpleNamespace(attributes=sorted(tokens), total_prim_count=len(paths), all_handle=query.handle)

    def release_query(self, query: Query) -> Operation:
        self._paths_of(query)
        del self._queries[query.handle]
        return self._release(query)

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
        return self._write(query, [write], ordinal, others)

    def write_attributes(
        self,
        query: Query,
        writes: Sequence[WriteDesc],
        ordinal: int,
        *,
        placement: Placement | None = None,
        **others: Any,
    ) -> Operation:
        return self._write(query, writes, ordinal, others)

    def clone(self, source_path: str, target_paths: Sequence[str], ordinal: int) -> None:
        """Copies the prims below ``source_path`` and the values that were written to them. Relationships stay."""
        self.require_alive()
        self._require_above_floor(ordinal)
        known = self._known_prims()
        if source_path not in known:
            raise OvstageError(ErrorCode.OP_FAILED, f"there is no prim {source_path} to clone")
        if len(set(target_paths) - known) != len(target_paths):
            raise OvstageError(ErrorCode.OP_FAILED, "each target of a clone must be new, and given once")
        below = {path: path.removeprefix(source_path) for path in known if f"{path}/".startswith(f"{source_path}/")}
        cells = [(below[path], name, cell) for (path, name), cell in self._cells.items() if path in below]
        for target in target_paths:
            self._clones |= {target + rest: self.loaded_prims.get(path, Prim(None)) for path, rest in below.items()}
            self._cells |= {(target + rest, name): dataclasses.replace(c, ordinal=ordinal) for rest, name, c in cells}
        self.loaded_prims = self.loaded_prims | self._clones

    def advance_write_floor(self, ordinal: int, scope: int = 0) -> Operation:
        self.require_alive()
        if scope:
            record.not_modelled("a write floor for only some attributes")
        self.write_floor = max(self.write_floor, ordinal)
        return self._operation()

    def get_attribute_write_floor(self, attribute: int | str | None = None) -> OrdinalQuery:
        self.require_alive()
        return OrdinalQuery(self, next(self._handles), self._operation())

    def fetch_ordinal(self, ordinal_query: OrdinalQuery) -> int:
        return ordinal_query.fetch()

    def release_ordinal_query(self, ordinal_query: OrdinalQuery) -> Operation:
        return self._release(ordinal_query)

    def read_attributes(
        self, query: Query, attrs: Sequence[int], ordinal_range: OrdinalRange, *, placement: Placement | None = None
    ) -> Read:
        groups = [group for token in attrs for group in self._groups(query, token, ordinal_range.end_ordinal)]
        read = Read(self, next(self._handles), self._operation())
        self._reads[read.handle] = iter(groups)
        return read

    def fetch_read_next(self, read: Read) -> ReadGroup | None:
        if read.handle not in self._reads:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this read was refused, or has been released")
        group = next(self._reads[read.handle], None)
        if group is not None:
            paths, attribute = self.names.path_lists.get(group.prim_list, []), self.names.tokens[group.attribute]
            self._held[group] = {(paths[group.prim_index(i)], attribute) for i in range(group.prim_count) if paths}
        return group

    def release_group(self, group: ReadGroup) -> None:
        group.released = True
        self._held.pop(group, None)

    def release_read(self, read: Read) -> Operation:
        self._reads.pop(read.handle, None)
        return self._release(read)

    def wait_op_raw(self, op_id: int, timeout: int = 0) -> int:
        return ErrorCode.OP_FAILED if op_id in self._failed else ErrorCode.OK

    def release_op(self, op_id: int) -> int:
        self._failed.discard(op_id)
        return ErrorCode.OK

    def destroy(self) -> None:
        self._destroyed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def require_alive(self) -> None:
        if self._destroyed:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this stage has been destroyed")

    def load_layers(self, *, drop_removed: bool) -> None:
        before, self.loaded_prims = self.loaded_prims, self.layers.prims() | self._clones
        if drop_removed:
            gone = before.keys() - self.loaded_prims.keys()
            self._cells = {key: cell for key, cell in self._cells.items() if key[0] not in gone}

    def _write(self, query: Query, writes: Sequence[WriteDesc], ordinal: int, others: dict[str, Any]) -> Operation:
        record.current()  # outside the block no layer describes the tensors
        for name in (name for name, value in others.items() if value):  # prim_mode=UPSERT is 0
            record.not_modelled(f"{name}= on an ovstage write")
        paths, changes = self._paths_of(query), {}
        if not all(write.tensors for write in writes):
            raise ValueError("A write needs at least one tensor, and this list is empty.")
        try:
            self._require_above_floor(ordinal)
            for write in writes:
                name = write.attribute if isinstance(write.attribute, str) else self.names.tokens[write.attribute]
                for path, cell in zip(paths, cells_of(write, len(paths), ordinal), strict=True):
                    changes[path, name] = replaced(self._cells.get((path, name)), cell, f"{name!r} of {path}")
        except OvstageError as error:
            if error.code != ErrorCode.OP_FAILED:
                return Operation(self, error.code, 0, error.message)
            operation = Operation(self, ErrorCode.OK, next(self._operations), error.message, writes)
            self._failed.add(operation.op_id)
            return operation
        if any(not held.isdisjoint(changes) for held in self._held.values()):
            return Operation(self, ErrorCode.OP_FAILED, 0, "a read group of these values is held: release it first")
        self._cells |= changes
        return Operation(self, ErrorCode.OK, next(self._operations), inputs=writes)

    def _groups(self, query: Query, token: int, end: int) -> list[ReadGroup]:
        """One group for each type that the prims hold the attribute in."""
        paths, attribute = self._paths_of(query), self.names.tokens[token]
        known = self._known_prims() if attribute == "usd-path" else set()
        by_type: dict[object, dict[int, Cell]] = {}
        for index, path in enumerate(paths):
            cell = self._cells.get((path, attribute))
            if attribute == WORLD_MATRIX:
                cell = world_matrix(path, self._cells, self.loaded_prims)
            elif path in known:
                cell = Cell(np.array(self.names.paths.intern(path), np.uint64), False, 0, 0)
            if cell:
                by_type.setdefault((cell.value.shape[cell.is_array :], cell.schema, cell.semantic), {})[index] = cell
        newest = max((cell.ordinal for cells in by_type.values() for cell in cells.values()), default=0)
        if newest > end:
            raise OvstageError(ErrorCode.OUT_OF_RANGE, f"only the latest value is kept, that of ordinal {newest}")
        if newest > self.write_floor:
            raise OvstageError(ErrorCode.WRITE_FLOOR_VIOLATION, f"ordinal {newest} is unsealed")
        groups = []
        for cells in by_type.values():
            first, values = next(iter(cells.values())), [cell.value.copy() for cell in cells.values()]
            tensors, path_list = values if first.is_array else [np.stack(values)], self._queries[query.handle][0]
            groups.append(ReadGroup(token, path_list, list(cells), tensors, first.is_array, first.semantic))
        return groups

    def _known_prims(self) -> set[str]:
        return {*self.loaded_prims, *(path for path, _ in self._cells)}

    def _paths_of(self, query: Query) -> list[str]:
        self.require_alive()
        if query.handle not in self._queries:
            raise OvstageError(ErrorCode.INVALID_HANDLE, "this query has been released")
        return self._queries[query.handle][1]

    def _require_above_floor(self, ordinal: int) -> None:
        if ordinal <= self.write_floor:
            message = f"ordinal {ordinal} is not above the floor, {self.write_floor}"
            raise OvstageError(ErrorCode.WRITE_FLOOR_VIOLATION, message)

    def _release(self, handle: Query | Read | OrdinalQuery) -> Operation:
        handle.released = True
        return self._operation()

    def _operation(self) -> Operation:
        return Operation(self, ErrorCode.OK, next(self._operations))
