"""Reports ovstage's calls to a watcher, and forwards them unchanged."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from ovrtx_device.stage._ovstage import raw_id
from ovrtx_device.testing._intercept.dlpack import gpu_memory
from ovrtx_device.testing._intercept.ovstage.arguments import (
    attribute_name,
    handle_of,
    placement_of,
    run_writes,
    tensors_of,
    writes_of,
)
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory
from ovrtx_device.testing._ordering.ovstage_calls import Placement, StageWork, Write
from ovrtx_device.testing._ordering.watcher import Watcher

_ONLY_THESE, _ALL_BUT_THESE = 1, 2  # of ovstage.Scope


@dataclasses.dataclass
class _Map:
    attribute: str
    ordinal: int
    placement: Placement | None
    groups: dict[weakref.ref[Any], list[GpuMemory]] = dataclasses.field(default_factory=dict)  # not yet committed


@dataclasses.dataclass
class _Watched:
    """The tracked state of one stage. Reads and maps are keyed by their handles."""

    work: StageWork
    reads: dict[int, Placement] = dataclasses.field(default_factory=dict)
    # Keyed by id, since a group's finalizer may release the group.
    read_groups: dict[int, list[GpuMemory]] = dataclasses.field(default_factory=dict)
    maps: dict[int, _Map] = dataclasses.field(default_factory=dict)


def watch_ovstage(patches: Patches, ovstage: Any, current_watcher: Callable[[], Watcher | None]) -> None:
    """Report calls to whatever ``current_watcher`` returns at the time, until ``patches`` are undone."""
    _StageCalls(ovstage, current_watcher).install(patches)


class _StageCalls:
    def __init__(self, ovstage: Any, current_watcher: Callable[[], Watcher | None]) -> None:
        self._ovstage, self._current_watcher = ovstage, current_watcher
        self._stages: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._operations: weakref.WeakKeyDictionary[Any, StageWork] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        handlers = {
            "write_attribute write_attributes": self._write,
            "advance_write_floor": self._seal,
            "wait_op wait_op_raw": self._wait_by_id,
            "release_op": self._release_by_id,
            "read_attributes": self._read,
            "fetch_read_next": self._fetch_read_group,
            "release_group": self._release_group,
            "release_read": self._release_read,
            "map_attribute": self._map,
            "fetch_map_next": self._fetch_map_group,
            "unmap_group unmap_attribute": self._unmap,
            "destroy": self._destroy,
        }
        for names, handler in handlers.items():
            patches.intercept(self._ovstage.Stage, names, Depth.WATCHING, functools.partial(self._if_watched, handler))
        patches.intercept(self._ovstage.Operation, "wait", Depth.WATCHING, self._wait)

    def _if_watched(self, handler: Callable[[Intercepted, _Watched], Any], call: Intercepted) -> Any:
        watcher, stage = self._current_watcher(), call.receiver
        if watcher is None:
            return call.run()
        if stage not in self._stages or self._stages[stage].work.watcher != watcher:
            self._stages[stage] = _Watched(StageWork(watcher))
        return handler(call, self._stages[stage])

    def _expect_wait(self, operation: Any, work: StageWork) -> None:
        self._operations[operation] = work
        work.expect_wait(_id_of(operation))

    def _write(self, call: Intercepted, stage: _Watched) -> Any:
        descriptions, writes, work = writes_of(self._ovstage, call), [], stage.work
        with work.watcher.guarded():
            for each in descriptions:
                fence = Fence(each.cuda_stream, each.cuda_event)
                writes.append(Write(self._name(call, each.attribute), gpu_memory(each.tensors), fence, each.is_array))
            work.check_sources(writes)
        operation = run_writes(call, descriptions)
        with work.watcher.guarded():
            if operation.ok:
                work.write(_id_of(operation), call["ordinal"], writes, placement_of(call["placement"]))
            self._expect_wait(operation, work)
        return operation

    def _seal(self, call: Intercepted, stage: _Watched) -> Any:
        operation = call.run()
        with stage.work.watcher.guarded():
            if operation.ok:
                listed = (call["attributes"] or ()) if call["scope"] in (_ONLY_THESE, _ALL_BUT_THESE) else ()
                names = {self._name(call, token) for token in listed}
                stage.work.seal(_id_of(operation), call["ordinal"], names, only_these=call["scope"] == _ONLY_THESE)
            self._expect_wait(operation, stage.work)
        return operation

    def _wait(self, call: Intercepted) -> Any:
        operation = call.receiver
        work = self._operations.get(operation)
        if work is None or work.watcher != self._current_watcher():
            return call.run()
        # The wait drops the operation's inputs. Hold them, so that their free is recorded after their use.
        held = dict(vars(operation))
        try:
            result = call.run()
        except self._ovstage.OvstageError as error:
            if error.code != self._ovstage.ErrorCode.TIMEOUT:
                self._finish(operation, work)
            raise
        except (KeyboardInterrupt, SystemExit):  # a signal is handled once the native wait has returned
            self._finish(operation, work)
            raise
        else:
            self._finish(operation, work)
        finally:
            held.clear()
        return result

    def _finish(self, operation: Any, work: StageWork) -> None:
        with work.watcher.guarded():
            try:
                work.finish(_id_of(operation))
            finally:
                work.release(_id_of(operation))

    def _wait_by_id(self, call: Intercepted, stage: _Watched) -> Any:
        result = call.run()
        if (result[0] if call.name == "wait_op" else result) != self._ovstage.ErrorCode.TIMEOUT:
            with stage.work.watcher.guarded():
                stage.work.finish(raw_id(call["op_id"]))
        return result

    def _release_by_id(self, call: Intercepted, stage: _Watched) -> Any:
        try:
            return call.run()
        finally:  # a destroyed stage raises, and has no operation left to wait for
            with stage.work.watcher.guarded():
                stage.work.release(raw_id(call["op_id"]))

    def _read(self, call: Intercepted, stage: _Watched) -> Any:
        read = call.run()
        with stage.work.watcher.guarded():
            if placement := placement_of(call["placement"]):
                stage.reads[handle_of(read)] = placement
        return read

    def _fetch_read_group(self, call: Intercepted, stage: _Watched) -> Any:
        group = call.run()
        if group is not None and (placement := stage.reads.get(handle_of(call["read"]))):
            with stage.work.watcher.guarded():
                memory = stage.read_groups[id(group)] = gpu_memory(tensors_of(group))
                token = getattr(group, "columns", [group])[0].attribute
                stage.work.lend_read_group(self._name(call, token), memory, placement)
        return group

    def _release_group(self, call: Intercepted, stage: _Watched) -> Any:
        try:
            if memory := stage.read_groups.pop(id(call["group"]), None):
                with stage.work.watcher.guarded():
                    stage.work.release_read_group(memory)
        finally:
            result = call.run()
        return result

    def _release_read(self, call: Intercepted, stage: _Watched) -> Any:
        operation = call.run()
        stage.reads.pop(handle_of(call["read"]), None)
        return operation

    def _map(self, call: Intercepted, stage: _Watched) -> Any:
        mapping = call.run()
        with stage.work.watcher.guarded():
            if handle := handle_of(mapping):
                name = self._name(call, call["attribute"])
                stage.maps[handle] = _Map(name, call["ordinal"], placement_of(call["placement"]))
        return mapping

    def _fetch_map_group(self, call: Intercepted, stage: _Watched) -> Any:
        group = call.run()
        if group is not None and (mapped := stage.maps.get(handle_of(call["mapping"]))):
            with stage.work.watcher.guarded():
                memory = mapped.groups[weakref.ref(group)] = gpu_memory(tensors_of(group))
                stage.work.lend_map_group(mapped.attribute, memory)
        return group

    def _unmap(self, call: Intercepted, stage: _Watched) -> Any:
        operation, handle = call.run(), handle_of(call["mapping"])
        if operation.ok and (mapped := stage.maps.get(handle)):
            with stage.work.watcher.guarded():
                groups = (
                    [weakref.ref(call["group"])] if call.name == "unmap_group" else list(stage.maps.pop(handle).groups)
                )
                memory = [part for group in groups for part in mapped.groups.pop(group, [])]
                write = Write(mapped.attribute, memory, Fence(call["cuda_stream"], call["cuda_event"]), is_array=False)
                stage.work.unmap(_id_of(operation), mapped.ordinal, write, mapped.placement)
                self._operations[operation] = stage.work
        return operation

    def _destroy(self, call: Intercepted, stage: _Watched) -> Any:
        result = call.run()
        with stage.work.watcher.guarded():
            stage.work.finish_all()
        return result

    def _name(self, call: Intercepted, attribute: Any) -> str:
        return attribute_name(self._ovstage, call.receiver, attribute)


def _id_of(operation: Any) -> int:
    """A unique id for ``operation``. ovstage gives every rejected operation the id 0, so those use Python's ``id``."""
    return int(raw_id(operation.op_id)) or -id(operation)
