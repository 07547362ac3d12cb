"""The doubles of ovrtx's render vars and their mappings."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import warp as wp

from ovrtx_device.demo.builtin import _outputs, _streams
from ovrtx_device.demo.builtin._types import Device
from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.bindings import fence_advice
from ovrtx_device.testing._reports import SimulationError, Site, user_site

_WAIT_FOR_THE_RENDER = (
    "Map with sync_stream=stream_handle(device), or with sync_stream=0 and then call wait(). "
    "map_render_var_for_warp_reads does this."
)
_PIN_THE_PRODUCT = (
    "Author `uint[] deviceIds = [ordinal]` on the RenderProduct before the scene is loaded, and create the renderer "
    "with active_cuda_gpus set to that GPU. Without them ovrtx chooses the GPU."
)


class RenderVarOutput(_outputs.RenderVarOutput):
    _result: Callable[[], object]
    _is_old: bool

    @property
    def name(self) -> str:
        if not self._is_old:
            raise AttributeError("From ovrtx 0.5 a render var has render_var_path and source_name, and no name.")
        return self.source_name

    @record.recorded
    def map(self, device: Device = Device.CPU, sync_stream: int | None = None) -> _outputs.MappedRenderVar:
        if self._result() is None:
            raise RuntimeError("The result of this output's step has been collected. Keep it until you have mapped.")
        if device in (Device.DEFAULT, Device.CUDA_ARRAY):
            record.not_modelled(f"a render var mapped on {Device(device)!r}")
        with record.advised(f"ovrtx's render, for map(sync_stream={sync_stream})", None, _WAIT_FOR_THE_RENDER):
            return super().map(device, sync_stream)

    def _mapping(self, buffer: wp.array, ready: wp.Event | None) -> MappedRenderVar:
        return MappedRenderVar(self, buffer, ready)

    def _give_back(self, buffer: wp.array, fence: list[int | None]) -> None:
        """Overwrite the buffer at once, as the next frame is free to, so that one frame is enough to show a fault."""
        if _streams.is_gone(buffer.device):
            return
        stream, event = fence or (None, None)
        call = f"ovrtx's reuse of it after unmap(event={event}, stream={stream})"
        advice = fence_advice("stream", stream, event, "map_render_var_for_warp_reads")
        with contextlib.suppress(SimulationError):  # recorded; this is a finalizer, so the simulation raises it on exit
            super()._give_back(buffer, fence)
            with record.advised(call, advice, None, buffer.unmapped_at), self._lane.current() as in_use:
                in_use.append(buffer)
                buffer.zero_()


class MappedRenderVar(_outputs.MappedRenderVar):
    def __init__(self, output: RenderVarOutput, buffer: wp.array, ready: wp.Event | None) -> None:
        super().__init__(output, buffer, ready)
        self._is_old, self._token = output._is_old, object()
        buffer.unmapped_at = None
        if buffer.device.is_cuda:
            name = f"the mapping of {output.render_var_path}"
            record.describe(buffer, name, _PIN_THE_PRODUCT)
            record.opened(self._token, name, "Unmap it in a `finally`, or use map_render_var_for_warp_reads.")
            weakref.finalize(self._view, record.closed, self._token).atexit = False

    wait = record.recorded(_outputs.MappedRenderVar.wait)
    wait_on = record.recorded(_outputs.MappedRenderVar.wait_on)
    __exit__ = record.recorded(_outputs.MappedRenderVar.__exit__)

    @property
    def tensor(self) -> Any:
        if not self._is_old:
            raise AttributeError("From ovrtx 0.5 a mapped render var has no .tensor: it is one itself.")
        return self

    @record.recorded
    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        site: Site | None = self._view._ref.unmapped_at
        super().unmap(event, stream)
        self._view._ref.unmapped_at = site or user_site()
        record.closed(self._token)
