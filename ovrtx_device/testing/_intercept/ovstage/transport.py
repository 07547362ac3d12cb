"""Lets real ovstage read and write simulated GPU tensors, by copying them through the host.

ovstage itself receives only host tensors. Calls that it would reject on a real GPU are rejected here too. This module
does not order any work.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import warp as wp

from ovrtx_device.testing._intercept.dlpack import DLDevice, DLDeviceType, fields_of, gpu_of, is_compact, view_of
from ovrtx_device.testing._intercept.ovstage.arguments import (
    attribute_name,
    handle_of,
    placement_of,
    run_writes,
    writes_of,
)
from ovrtx_device.testing._intercept.ovstage.gpu_memory import host_bytes
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches, wait_unseen
from ovrtx_device.testing._ordering.accesses import View
from ovrtx_device.testing._ordering.ovstage_calls import Placement
from ovrtx_device.testing._simulation.memory import Memory
from ovrtx_device.testing._simulation.running import running_driver

_BUILT_IN = "usd-"  # the prefix of the built-in attributes: a prim's path, type and schemas


class _Refusal(Exception):
    """Holds the name of an ``ErrorCode``, and a message."""


@dataclasses.dataclass
class _GpuCopy:
    """A copy of a read group's or map group's only tensor, on the simulated GPU that the caller requested."""

    memory: Memory
    host: View
    tensor: Any

    def copy_back(self) -> None:
        data = host_bytes(view_of(fields_of(self.tensor)))
        ctypes.memmove(self.host.address, data.ctypes.data, data.size)

    def free(self) -> None:
        self.memory.free(self.tensor.data)


class HostTransport:
    def __init__(self, ovstage: Any) -> None:
        self._ovstage = ovstage
        self._reads: dict[tuple[int, int], Placement] = {}  # by the stage's id and the read's handle
        self._maps: dict[tuple[int, int], tuple[Placement, dict[weakref.ref[Any], _GpuCopy]]] = {}
        self._copies: dict[int, _GpuCopy] = {}  # by id, since a group's finalizer may release the group

    def install(self, patches: Patches) -> None:
        handlers = {
            "write_attribute write_attributes": self._write,
            "read_attributes": self._read,
            "fetch_read_next": self._fetch_read_group,
            "release_group": self._release_group,
            "release_read": self._release_read,
            "map_attribute": self._map,
            "fetch_map_next": self._fetch_map_group,
            "unmap_group unmap_attribute": self._unmap,
        }
        for names, handler in handlers.items():
            patches.intercept(
                self._ovstage.Stage, names, Depth.TRANSPORT, functools.partial(self._if_simulated, handler)
            )
        for kind in ("ReadGroup", "MapGroup"):
            patches.intercept(getattr(self._ovstage, kind, None), "tensor", Depth.TRANSPORT, self._tensor)

    def _if_simulated(self, handler: Callable[[Intercepted], Any], call: Intercepted) -> Any:
        if not running_driver():
            return call.run()
        try:
            return handler(call)
        except _Refusal as refusal:
            code, message = refusal.args
        stage, message = call.receiver, f"{call.name}: {message}"
        operation = self._ovstage.Operation(stage, self._ovstage.ErrorCode[code], 0)
        operation.error_message = lambda: message
        kind = {"read_attributes": "Read", "map_attribute": "Map"}.get(call.name)
        return getattr(self._ovstage, kind)(stage, 0, operation) if kind else operation

    def _write(self, call: Intercepted) -> Any:
        stage = call.receiver
        _checked_placement(call)
        on_host = [self._on_host(stage, write) for write in writes_of(self._ovstage, call)]
        operation = run_writes(call, on_host, placement=None)
        if operation.ok:
            # Wait now, so that the host copies can be freed, even if the caller drops the operation.
            wait_unseen(stage, operation.op_id)
        return operation

    def _on_host(self, stage: Any, write: Any) -> Any:
        tensors = [fields_of(tensor) for tensor in write.tensors]
        gpus = {gpu_of(tensor) for tensor in tensors}
        if gpus <= {None}:
            return write
        if None in gpus:
            _not_supported("the tensors of one attribute must be all on the host or all on a GPU")
        if not all(map(is_compact, tensors)):
            _not_supported("a tensor on a GPU is not contiguous")
        if (name := attribute_name(self._ovstage, stage, write.attribute)).startswith(_BUILT_IN):
            _not_supported(f"the built-in attribute {name!r} must be written from the host")
        copies = [host_bytes(view_of(tensor)) for tensor in tensors]
        moved = [self._moved(*each, DLDevice(DLDeviceType.kDLCPU)) for each in zip(write.tensors, copies, strict=True)]
        return dataclasses.replace(write, tensors=moved, cuda_stream=None, cuda_event=None)

    def _moved(self, tensor: Any, data: Any, device: DLDevice) -> Any:
        """A descriptor like ``tensor`` for ``data``, which is a NumPy array or an address."""
        moved = self._ovstage.DLTensor.from_buffer_copy(tensor)
        moved.kept_alive = tensor, data
        fields = fields_of(moved)
        fields.data, fields.byte_offset, fields.device = data if isinstance(data, int) else data.ctypes.data, 0, device
        return moved

    def _read(self, call: Intercepted) -> Any:
        stage, placement = call.receiver, _checked_placement(call)
        if placement and placement.gpu is not None:
            if any(attribute_name(self._ovstage, stage, token).startswith(_BUILT_IN) for token in call["attrs"]):
                _not_supported("built-in attributes cannot be read on a GPU")
            if self._finds_arrays(stage, call.run(placement=None)):
                _not_supported("array attributes cannot be read on a GPU")
        read = call.run(placement=None)
        if placement:
            self._reads[id(stage), handle_of(read)] = placement
        return read

    def _finds_arrays(self, stage: Any, read: Any) -> bool:
        found = False
        try:
            with read:
                read.wait()
                for group in read.groups():
                    found |= group.is_array
                    stage.release_group(group)
        except self._ovstage.OvstageError:
            return False  # the caller's own read will raise the same error
        return found

    def _fetch_read_group(self, call: Intercepted) -> Any:
        group = call.run()
        placement = self._reads.get((id(call.receiver), handle_of(call["read"])))
        if group is not None and placement and placement.gpu is not None and group.tensor_count:
            self._copy_to_gpu(group, placement.gpu)
        return group

    def _release_group(self, call: Intercepted) -> Any:
        result = call.run()
        if copy := self._copies.pop(id(call["group"]), None):
            copy.free()
        return result

    def _release_read(self, call: Intercepted) -> Any:
        self._reads.pop((id(call.receiver), handle_of(call["read"])), None)
        return call.run()

    def _map(self, call: Intercepted) -> Any:
        placement = _checked_placement(call)
        if placement and placement.gpu is not None and call["element_sizes"] is not None:
            _not_supported("array attributes cannot be mapped on a GPU")
        mapping = call.run(placement=None)
        if placement and placement.gpu is not None:
            self._maps[id(call.receiver), handle_of(mapping)] = placement, {}
        return mapping

    def _fetch_map_group(self, call: Intercepted) -> Any:
        group = call.run()
        if group is not None and (mapped := self._maps.get((id(call.receiver), handle_of(call["mapping"])))):
            placement, copies = mapped
            copies[weakref.ref(group)] = self._copy_to_gpu(group, placement.gpu or 0)
        return group

    def _unmap(self, call: Intercepted) -> Any:
        key = id(call.receiver), handle_of(call["mapping"])
        if key not in self._maps:
            return call.run()
        copies = self._maps[key][1]
        groups = [group for group in copies if call.name == "unmap_attribute" or group() is call["group"]]
        for group in groups:
            copies[group].copy_back()
        operation = call.run(cuda_stream=None, cuda_event=None)
        if operation.ok:
            wait_unseen(call.receiver, operation.op_id)
            # Freed later, because the commit's read of these copies has not been reported to the watcher yet.
            for group in groups:
                weakref.finalize(operation, copies.pop(group).free).atexit = False
            if call.name == "unmap_attribute":
                del self._maps[key]
        return operation

    def _copy_to_gpu(self, group: Any, gpu: int) -> _GpuCopy:
        tensor, driver = group.tensor(0), running_driver()
        assert driver is not None
        host, memory = view_of(fields_of(tensor)), driver.memory
        data = host_bytes(host)
        if (address := memory.allocate(max(data.size, 1), gpu)) is None:
            raise MemoryError(f"The simulated cuda:{gpu} has no room for {data.size} more bytes.")
        ctypes.memmove(address, data.ctypes.data, data.size)
        on_gpu = self._moved(tensor, address, DLDevice(DLDeviceType.kDLCUDA, gpu))
        on_gpu.strides = None
        copy = self._copies[id(group)] = _GpuCopy(memory, host, on_gpu)
        weakref.finalize(group, self._copies.pop, id(group), None).atexit = False
        return copy

    def _tensor(self, call: Intercepted) -> Any:
        tensor, copy = call.run(), self._copies.get(id(call.receiver))
        return copy.tensor if copy else tensor


def _checked_placement(call: Intercepted) -> Placement | None:
    placement = placement_of(call["placement"])
    if placement and placement.gpu is not None and placement.gpu >= (count := wp.get_cuda_device_count()):
        raise _Refusal(
            "INVALID_ARGUMENT", f"the placement names GPU {placement.gpu}, but the number of GPUs is {count}"
        )
    return placement


def _not_supported(message: str) -> NoReturn:
    raise _Refusal("NOT_SUPPORTED", message)
