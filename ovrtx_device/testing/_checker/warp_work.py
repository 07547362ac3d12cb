"""Converts Warp's launches and native calls into accesses, with the same model that the simulation uses."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import FrameType, SimpleNamespace
from typing import Any

from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.accesses import Buffer, Use, View
from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._ordering.tracker import RepeatedUses
from ovrtx_device.testing._ordering.warp_calls import NativeCall, contiguous_copy_uses
from ovrtx_device.testing._ordering.warp_geometry import CREATES, address_of, created_geometry
from ovrtx_device.testing._ordering.warp_kernels import KernelPlan, WarpMemory, plan_of

_VALUES_KEPT = 256  # for each parameter of each line, and for copies and fills


class _Parameter:
    """A kernel parameter that can refer to memory, at one launch site. It caches the accesses of each value passed."""

    def __init__(self, name: str, index: int, kinds: list[Any], count: int) -> None:
        """``kinds`` holds its type and, in a backward launch, its adjoint's, which is ``count`` arguments later."""
        self.name, self.index, self._kinds = name, index, kinds
        self.read, *read_adjoint = [(ctypes.c_char * ctypes.sizeof(kind)).from_address for kind in kinds]
        self.adjoint = (index + count, read_adjoint[0]) if read_adjoint else None
        self.known: dict[bytes, RepeatedUses] = {}

    def describe(self, value: bytes, plan: KernelPlan, memory: WarpMemory) -> list[Use]:
        offsets = (0, ctypes.sizeof(self._kinds[0]))
        given = [kind.from_buffer_copy(value, offset) for kind, offset in zip(self._kinds, offsets, strict=False)]
        argument, adjoint, *_ = *(SimpleNamespace(**{self.name: each}) for each in given), None
        uses = plan.uses(memory, argument, adjoint, only=self.name)
        return [use for use in uses if (use.reads or use.writes) and not use.view.is_empty]


class _Function:
    """The forward or the backward half of a compiled kernel. Its launches mostly repeat earlier arguments."""

    def __init__(self, plan: KernelPlan, adjoint: bool) -> None:
        self.plan, self._layouts = plan, [layout._fields_ for layout in plan.layouts[: 1 + adjoint]]
        self.lines: dict[Site, list[_Parameter]] = {}

    def new_parameters(self) -> list[_Parameter]:
        return [
            _Parameter(name, 1 + index, [fields[index][1] for fields in self._layouts], len(self._layouts[0]))
            for index, (name, kind) in enumerate(self._layouts[0])
            if issubclass(kind, ctypes.Structure | ctypes.c_uint64 | ctypes.c_int64)
        ]


class WarpWork:
    def __init__(self, core: Any, watcher: GpuWatcher) -> None:
        self._core, self._watcher = core, watcher
        self._memory = WarpMemory(watcher.buffers)
        self._functions: dict[Any, _Function | str] = {}  # by CUDA's handle; a string says what cannot be seen
        self._copies: dict[tuple[Site, int, int, int], RepeatedUses] = {}
        self._own: dict[int, Buffer] = {}  # what Warp allocated for each mesh, grid and volume

    def launch(self, stream: Stream, handle: Any, pointers: Any, caller: FrameType) -> None:
        watcher = self._watcher
        if watcher.in_library:
            return
        if (function := self._functions.get(handle)) is None:
            function = self._functions[handle] = _identify(handle, caller)
        if isinstance(function, str):
            watcher.report.not_seen[function] += 1
            return
        watcher.report.watched["Warp launches"] += 1
        site, gpu, parts = user_site(caller), stream.gpu, []
        if (parameters := function.lines.get(site)) is None:
            parameters = function.lines[site] = function.new_parameters()
        for parameter in parameters:
            value = parameter.read(pointers[parameter.index]).raw
            if parameter.adjoint:
                value += parameter.adjoint[1](pointers[parameter.adjoint[0]]).raw
            if (part := parameter.known.get(value)) is None:
                part = self._locate(
                    parameter.known, value, parameter.describe(value, function.plan, self._memory), stream, site
                )
            else:
                for _, buffer in part.located:  # _is_in_place, inlined: a call would double this loop's cost
                    if buffer.gpu != gpu or buffer.ended or not buffer.is_indexed:
                        part = self._locate(parameter.known, value, [use for use, _ in part.located], stream, site)
                        break
            parts.append(part)
        watcher.repeat(stream, parts, site)

    def contiguous(self, stream: Stream, target: int, source: int, size: int) -> None:
        """Record a copy, or a fill if ``source`` is 0. It is cached: solvers copy as often as they launch."""
        watcher = self._watcher
        if watcher.in_library:
            return
        watcher.report.watched["Warp copies and fills"] += 1
        site = user_site()
        key = (site, target, source, size)
        part = self._copies.get(key)
        if part is None or not _is_in_place(part, stream.gpu):
            if source:
                uses = contiguous_copy_uses(target, source, size, anywhere=True)
            else:
                uses = [Use(View.of_bytes(target, size), "a fill", writes=True)]
            part = self._locate(self._copies, key, uses, stream, site)
        watcher.repeat(stream, (part,), site)

    def native(self, call: NativeCall, stream: Stream, args: Sequence[Any], result: Any) -> bool:
        """Record a fill, a sort, a refit or the like. Returns whether it made a mesh, a grid or a volume."""
        what = "Warp copies and fills" if call.by in ("a copy", "a fill") else "other Warp calls"
        self._watcher.work(what, stream, call.uses(self._memory, args))
        if call.name.startswith("mesh_set_"):
            self._memory.geometries[args[0]].replace_array(call.name, args)
            self._forget_launches()
        if not (result and CREATES.fullmatch(call.name)):
            return False
        geometry = self._memory.geometries[result] = created_geometry(call.name, args, result, self._core)
        if geometry.kind != "volume" or result != address_of(args[1]):  # else it lies in an array of the caller's
            buffer = self._own[result] = self._watcher.allocated(result, geometry.own.shape[0], stream.gpu)
            buffer.label = f"the {geometry.kind} made at {buffer.site.location}"
        if geometry.kind == "volume" and not self._watcher.capture_on(stream):
            self._watcher.finish(stream)  # Warp reads the grid's header back
        self._forget_launches()
        return True

    def destroy_geometry(self, geometry_id: int) -> None:
        self._memory.geometries.pop(geometry_id, None)
        if self._own.pop(geometry_id, None):
            self._watcher.freed(geometry_id, pooled=False)

    def forget_kernels(self) -> None:
        """CUDA may give the handles of an unloaded module to other kernels."""
        self._functions.clear()

    def _locate(
        self, known: dict[Any, RepeatedUses], key: object, uses: list[Use], stream: Stream, site: Site
    ) -> RepeatedUses:
        part = RepeatedUses(self._watcher.locate(stream, uses, site))
        if len(known) >= _VALUES_KEPT:
            known.clear()
        if len(part.located) == len(uses):  # memory that is on no GPU is looked up each time
            known[key] = part
        return part

    def _forget_launches(self) -> None:
        for function in self._functions.values():
            if isinstance(function, _Function):
                function.lines.clear()


def _is_in_place(part: RepeatedUses, gpu: int) -> bool:
    return not [buffer for _, buffer in part.located if buffer.gpu != gpu or buffer.ended or not buffer.is_indexed]


def _identify(handle: Any, caller: FrameType) -> _Function | str:
    """The native call gets only a handle. Its caller, ``wp.launch`` or a ``wp.Launch``, knows the kernel."""
    names = caller.f_locals
    names = names if "kernel" in names else getattr(names.get("self"), "__dict__", {})
    if "kernel" not in names or "hooks" not in names:
        return f"launches by Warp's {caller.f_code.co_qualname}"
    kernel = names["kernel"]
    try:
        plan = plan_of(kernel)
    except Exception as error:  # skip the kernel and keep checking: omitted work causes no false alarm
        return f"kernel {kernel.key}, whose source could not be read ({type(error).__name__}: {error})"
    if plan.has_fabric_arrays:
        return f"kernel {kernel.key}, which takes Fabric arrays"
    return _Function(plan, adjoint=handle != names["hooks"].forward)
