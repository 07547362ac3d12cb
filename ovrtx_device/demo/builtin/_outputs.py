"""What a step returns: products, frames, render vars and their mappings."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import warp as wp

from ovrtx_device.demo.builtin._bindings import check_release_fence, export
from ovrtx_device.demo.builtin._streams import Lane, host_wait, make_wait
from ovrtx_device.demo.builtin._types import Device


@dataclass(frozen=True)
class Frame:
    render_vars: dict[str, RenderVarOutput]


@dataclass(frozen=True)
class ProductOutput:
    frames: list[Frame]


class RenderVarOutput:
    """One image of one frame, on its product's GPU. Mapping copies it into a buffer that later frames use again."""

    def __init__(self, path: str, source_name: str, image: wp.array, lane: Lane, spare: list[wp.array]) -> None:
        self.render_var_path, self.source_name = path, source_name
        self._image, self._lane, self._spare = image, lane, spare
        self._mapped = False

    def map(self, device: Device = Device.CPU, sync_stream: int | None = None) -> MappedRenderVar:
        if self._mapped:
            raise RuntimeError("The render var is mapped already.")
        lane, image = self._lane, self._image
        if device != Device.CPU and (device != Device.CUDA or not image.device.is_cuda):
            raise RuntimeError(f"An image on {image.device} cannot be mapped on {device!r}.")
        self._mapped = True
        if device == Device.CPU:
            return self._mapping(lane.to_host(image), None)
        with lane.current() as in_use:
            buffer = self._spare.pop() if self._spare else wp.empty_like(image)
            in_use += [buffer, image]
            wp.copy(buffer, image)
        ready = lane.mark()
        if sync_stream != 0:
            make_wait(sync_stream or 1, ready)
        return self._mapping(buffer, ready)

    def _mapping(self, buffer: wp.array, ready: wp.Event | None) -> MappedRenderVar:
        return MappedRenderVar(self, buffer, ready)

    def _give_back(self, buffer: wp.array, fence: list[int | None]) -> None:
        self._lane.wait_for(*(fence or (None, None)))
        self._spare.append(buffer)


class MappedRenderVar:
    """``unmap`` only records a fence. The buffer goes back, behind it, when this and every view of it are gone."""

    def __init__(self, output: RenderVarOutput, buffer: wp.array, ready: wp.Event | None) -> None:
        self._output, self._ready = output, ready
        self._view = wp.array(ptr=buffer.ptr, dtype=buffer.dtype, shape=buffer.shape, device=buffer.device)
        self._view._ref = buffer
        self._fence: list[int | None] = []
        self.wait_event = ready.cuda_event if ready else None
        if buffer.device.is_cuda:
            weakref.finalize(self._view, output._give_back, buffer, self._fence).atexit = False

    def wait(self) -> None:
        host_wait(self._ready)

    def wait_on(self, stream: int) -> None:
        make_wait(stream, self._ready)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self._fence:
            raise RuntimeError("The render var has been unmapped.")
        return export(self._view, options)  # the stream is ignored, as ovrtx ignores it

    def __dlpack_device__(self) -> Any:
        return self._view.__dlpack_device__()

    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        if not self._fence:  # the first call wins
            check_release_fence(self._view.device, event, stream)
            self._fence += [stream, event]
            self._output._mapped = False

    def __enter__(self) -> MappedRenderVar:
        return self

    def __exit__(self, *error: object) -> None:
        self.unmap()
