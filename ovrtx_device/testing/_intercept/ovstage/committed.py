"""Records the values written to ovstage, for ``Doubles.committed``.

Only sealed values can be read from a stage, and only until it is destroyed, so each write is also copied.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device._core.dlpack_types import scalar_of
from ovrtx_device.stage._columns import read_columns
from ovrtx_device.testing._intercept import call_log
from ovrtx_device.testing._intercept.dlpack import fields_of, gpu_of, view_of
from ovrtx_device.testing._intercept.ovstage.arguments import attribute_name, handle_of, run_writes, writes_of
from ovrtx_device.testing._intercept.ovstage.gpu_memory import download
from ovrtx_device.testing._intercept.ovstage.history import Stages
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches, wait_unseen
from ovrtx_device.testing._ordering.accesses import View

_FOREVER = 2**64 - 1

CommittedCopies = dict[tuple[str, str], Callable[[], NDArray[Any]]]
"""By prim and attribute, a function that gives a copy of the value that was last written."""


@dataclass
class _Payload:
    """One attribute of a write, as it was described at the call."""

    attribute: str
    write: Any  # the WriteDesc, which keeps the tensors alive
    gpu: int | None
    views: list[View]
    scalar: np.dtype[Any]
    shape: tuple[int, ...]

    def values(self, prims: int) -> dict[int, NDArray[Any]]:
        """The value of each prim that is written, by its place in the query."""
        write, data = self.write, download(self.views, self.gpu)
        rows: Any = [part.view(self.scalar).reshape(-1, *self.shape) for part in data]
        index_map, mask = getattr(write, "index_map", None), getattr(write, "mask", None)
        count = getattr(write, "count", None) or (prims if index_map is None else len(index_map))
        if not write.is_array:
            rows = rows[0]
        elif len(rows) == 1:  # ovstage cuts one tensor into equal rows
            rows = np.split(rows[0], count if index_map is None else max(index_map) + 1) if count else []
        written = [prim for prim in range(count) if mask is None or int(mask[prim // 64]) >> prim % 64 & 1]
        return {prim: rows[prim if index_map is None else index_map[prim]] for prim in written}


@dataclass
class _RunningWrite:
    stage: Any
    operation: Any
    paths: list[str]
    payloads: list[_Payload]


class CommittedValues:
    def __init__(self, ovstage: Any, stages: Stages, copies: CommittedCopies) -> None:
        self._ovstage, self._stages, self._copies = ovstage, stages, copies
        self._paths: weakref.WeakKeyDictionary[Any, dict[int, list[str]]] = weakref.WeakKeyDictionary()  # by query
        self._stage_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by operation
        self._running: list[_RunningWrite] = []
        self._lock = threading.RLock()

    def install(self, patches: Patches) -> None:
        handlers = {
            "query_from_path_list": self._note_paths,
            "release_query": self._forget_paths,
            "write_attribute write_attributes": self._write,
            "advance_write_floor": self._seal,
            "map_attribute delete_attributes": self._change_without_a_copy,
            "wait_op wait_op_raw release_op": self._wait,
            "destroy": self._destroy,
        }
        for names, handler in handlers.items():
            patches.intercept(self._ovstage.Stage, names, Depth.BOOKKEEPING, handler)
        patches.intercept(self._ovstage.Operation, "wait", Depth.BOOKKEEPING, self._wait)
        patches.callback(self.catch_up)

    def catch_up(self, timeout_ns: int = _FOREVER) -> None:
        """Copy the source tensors of the writes that have succeeded.

        This must run before the program's own wait returns, since the program may then overwrite them.
        """
        with self._lock:
            running, self._running = self._running, []
            for write in running:
                code = wait_unseen(write.stage, write.operation, timeout_ns)
                if code == self._ovstage.ErrorCode.TIMEOUT:
                    self._running.append(write)
                elif code == self._ovstage.ErrorCode.OK:
                    self._keep(write)

    def read(self, path: str, attribute: str) -> NDArray[Any] | None:
        """The sealed value in the newest live stage that has one, whether or not a recorded write set it."""
        values = (self._read(stage, path, attribute) for stage in reversed(self._stages.alive()))
        return next((value for value in values if value is not None), None)

    def _note_paths(self, call: Intercepted) -> Any:
        query, stage = call.run(), call.receiver
        with call_log.unrecorded(), self._ovstage.PathDictionary(stage) as dictionary:
            self._paths.setdefault(stage, {})[handle_of(query)] = dictionary.get_path_strings(call["path_list"])
        return query

    def _forget_paths(self, call: Intercepted) -> Any:
        self._paths.get(call.receiver, {}).pop(handle_of(call["query"]), None)
        return call.run()

    def _write(self, call: Intercepted) -> Any:
        stage, writes = call.receiver, writes_of(self._ovstage, call)
        operation = run_writes(call, writes)
        if operation.ok:
            self._stage_of[operation] = stage
            paths = self._paths.get(stage, {}).get(handle_of(call["query"]))
            if paths is None:  # a filter query, whose prim order only the stage knows
                self._forget(stage, [write.attribute for write in writes])
            else:
                payloads = [self._payload(stage, write) for write in writes]
                with self._lock:
                    self._running.append(_RunningWrite(stage, operation.op_id, paths, payloads))
                self.catch_up(0)
        return operation

    def _change_without_a_copy(self, call: Intercepted) -> Any:
        result, stage = call.run(), call.receiver
        attributes = [call["attribute"]] if call.name == "map_attribute" else list(call["attributes"])
        self._forget(stage, attributes, self._paths.get(stage, {}).get(handle_of(call["query"])))
        return result

    def _seal(self, call: Intercepted) -> Any:
        operation = call.run()
        self._stage_of[operation] = call.receiver
        return operation

    def _wait(self, call: Intercepted) -> Any:
        """Copy the sources of the writes that this wait covers, since the program may overwrite them afterwards."""
        if call.name == "wait":
            stage, operation = self._stage_of.get(call.receiver), call.receiver.op_id
        else:
            stage, operation = call.receiver, call["op_id"]
        timeout = 0 if call.name == "release_op" else call["timeout"]
        if any(write.stage is stage for write in self._running) and isinstance(timeout, int):
            wait_unseen(stage, operation, timeout)
            self.catch_up(0)
        return call.run()

    def _destroy(self, call: Intercepted) -> Any:
        self.catch_up()
        return call.run()

    def _payload(self, stage: Any, write: Any) -> _Payload:
        tensors = [fields_of(tensor) for tensor in write.tensors]
        first, name = tensors[0], attribute_name(self._ovstage, stage, write.attribute)
        shape = (*first.shape_tuple[1:], *_lane_shape(first.dtype.lanes))
        return _Payload(name, write, gpu_of(first), list(map(view_of, tensors)), scalar_of(first.dtype), shape)

    def _keep(self, write: _RunningWrite) -> None:
        stage = weakref.ref(write.stage)
        for payload in write.payloads:
            for prim, copy in payload.values(len(write.paths)).items():
                key = write.paths[prim], payload.attribute
                self._copies[key] = functools.partial(self._value, stage, *key, copy, payload.shape)

    def _forget(self, stage: Any, attributes: list[Any], paths: list[str] | None = None) -> None:
        """Drop the copies that a change makes stale. Empty ``attributes`` or ``paths`` means all of them."""
        self.catch_up()
        names, prims = {attribute_name(self._ovstage, stage, each) for each in attributes}, set(paths or ())
        for path, attribute in list(self._copies):
            if (not names or attribute in names) and (not prims or path in prims):
                del self._copies[path, attribute]

    def _value(
        self, stage: weakref.ref[Any], path: str, attribute: str, copy: NDArray[Any], shape: tuple[int, ...]
    ) -> NDArray[Any]:
        """The stage's value if it can be read, and otherwise ``copy``.

        The stage is preferred because, after a race on a real GPU, its value differs from the source's.
        """
        held = self._read(stage(), path, attribute) if stage() in self._stages.alive() else None
        if held is None or held.dtype != copy.dtype:
            return np.array(copy)
        return held.reshape(shape if copy.ndim == len(shape) else (-1, *shape))

    def _read(self, stage: Any, path: str, attribute: str) -> NDArray[Any] | None:
        try:
            with (
                call_log.unrecorded(),
                self._ovstage.PathDictionary(stage) as dictionary,
                dictionary.create_path_list_from_strings([path]) as path_list,
                stage.query_from_path_list(path_list) as query,
                read_columns(stage, query, dictionary.intern_token(attribute)) as columns,
            ):
                for column in columns:
                    held = column.value_type()
                    return np.array(column.host_values()[0]).reshape((-1,) * held.is_array + _lane_shape(held.lanes))
        except RuntimeError:  # the attribute is unsealed, or mapped
            return None
        return None


def _lane_shape(lanes: int) -> tuple[int, ...]:
    return {1: (), 16: (4, 4)}.get(lanes, (lanes,))
