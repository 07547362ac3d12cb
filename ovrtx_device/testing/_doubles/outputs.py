"""What a step returns: products, frames, render vars and their mappings."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field
from types import GenericAlias
from typing import Any

import warp as wp
from numpy.typing import NDArray

from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.formats import is_light_path_expression
from ovrtx_device.testing._doubles.streams import ConsumerStream, host_wait, make_wait
from ovrtx_device.testing._doubles.tensors import Memory, Tensor, check_release_fence
from ovrtx_device.testing._doubles.types import Device, EventStatus
from ovrtx_device.testing._doubles.unmodelled import not_modelled
from ovrtx_device.testing._intercept.call_log import recorded
from ovrtx_device.testing._ordering.reports import SimulationError
from ovrtx_device.testing._simulation.running import has_ended


@dataclass
class FrameOutput:
    start_time: float
    end_time: float
    render_vars: dict[str, RenderVarOutput]
    progression: int = 0
    converged: bool = False


@dataclass
class ProductOutput:
    name: str
    frames: list[FrameOutput]


class RenderVarsByPathOrName(dict[str, "RenderVarOutput"]):
    """From ovrtx 0.7 a render var can also be looked up by the name of its prim, if no other has that name."""

    def __missing__(self, name: str) -> RenderVarOutput:
        paths = [path for path in self if path.rpartition("/")[2] == name]
        if len(paths) != 1:
            raise KeyError(f"{name!r} could be any of {paths}: use the path." if paths else name)
        return self[paths[0]]

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None


class RenderProductSetOutputs:
    """A step's products by path. Their outputs can be mapped only while this object is alive."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, products: dict[str, ProductOutput], start_time: float, end_time: float) -> None:
        self._products = products
        self.simulation_start_time, self.simulation_end_time = start_time, end_time
        self.keys, self.values, self.items = products.keys, products.values, products.items

    def __getitem__(self, path: str) -> ProductOutput:
        return self._products[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._products)

    def __len__(self) -> int:
        return len(self._products)


@dataclass
class Rendered:
    """One render var of one frame: its tensors on the product's GPU, and its params. ``error`` says why it has none."""

    path: str
    source: str
    stream: ConsumerStream
    """The stream that copies the tensors into a mapping's buffers, after waiting for the event ``drawn``."""
    drawn: wp.Event | None = None
    tensors: dict[str, wp.array] = field(default_factory=dict)
    params: dict[str, NDArray[Any]] = field(default_factory=dict)
    error: str = ""
    is_mapped: bool = False


class RenderVarOutput:
    """One render var of a frame. ``map`` copies its tensors into buffers that later frames reuse."""

    def __init__(self, engine: Engine, rendered: Rendered, result: RenderProductSetOutputs) -> None:
        self._engine, self._rendered, self._result = engine, rendered, weakref.ref(result)
        self.render_var_path, self.source_name = rendered.path, rendered.source
        self.source_type = "lpe" if is_light_path_expression(rendered.source) else "raw"
        self.handle = engine.handle("RenderVarOutputHandle")
        if engine.version < (0, 5):
            self.name = rendered.source
        if engine.version >= (0, 7):
            self.status = EventStatus.FAILURE if rendered.error else EventStatus.COMPLETED
            self.error_message = rendered.error

    @recorded
    def map(self, device: Device = Device.CPU, sync_stream: int | None = None) -> MappedRenderVar:
        engine, rendered, stream = self._engine, self._rendered, self._rendered.stream
        if engine.is_strict:
            engine.require_alive()
            if self._result() is None:
                raise RuntimeError(
                    "The result of this output's step has been collected. Keep it until you have mapped."
                )
        if device in (Device.DEFAULT, Device.CUDA_ARRAY):
            not_modelled(f"a render var mapped on {Device(device)!r}")
        if rendered.error or rendered.is_mapped:
            raise RuntimeError(rendered.error or "The render var is mapped already.")
        if device != Device.CPU and (device != Device.CUDA or not stream.device.is_cuda):
            raise RuntimeError(f"An image on {stream.device} cannot be mapped on {device!r}.")
        buffers: dict[str, Memory] = {}
        stream.wait_for(None, rendered.drawn.cuda_event if rendered.drawn else None)
        if device == Device.CPU:
            buffers = {name: stream.to_host(tensor).numpy() for name, tensor in rendered.tensors.items()}
            return MappedRenderVar(engine, rendered, buffers, None)
        with stream.current() as in_use:
            for name, tensor in rendered.tensors.items():
                spare = _spare_buffers(engine, rendered, name)
                buffers[name] = spare.pop() if spare else wp.empty_like(tensor)
                in_use += [buffers[name], tensor]
                wp.copy(buffers[name], tensor)
        ready = stream.record_event()
        if sync_stream != 0:
            make_wait(sync_stream or 1, ready)
        return MappedRenderVar(engine, rendered, buffers, ready)


class RenderVarTensor(Tensor):
    """One named tensor of a mapping. It keeps the mapping alive, and stays valid after ``unmap``."""

    _is_rendered = True

    def __init__(self, mapping: MappedRenderVar, name: str, memory: Memory) -> None:
        self._mapping, self._lent = mapping, memory
        self.name, self.doc = name, ""

    def _memory(self) -> Memory:
        return self._lent


class RenderVarParam(RenderVarTensor):
    """One named value of a mapping, always on the CPU."""


class MappedRenderVar(Tensor):
    """A mapped render var. ``unmap`` only stores the stream or event that it is given.

    When this object and all of its views have been freed, the renderer waits for that fence and reuses the buffers.
    """

    _is_rendered = True

    def __init__(self, engine: Engine, rendered: Rendered, buffers: dict[str, Memory], ready: wp.Event | None) -> None:
        self._engine, self._rendered, self._buffers, self._ready = engine, rendered, buffers, ready
        self._release_fence: tuple[int | None, int | None] | None = None  # the stream and event that unmap was given
        self.render_var_path, self.type, self.doc, self.version = rendered.path, rendered.source, "", 0
        self.wait_event = ready.cuda_event if ready else None
        if engine.version >= (0, 7):
            self.producer_stream = None  # only zero-copy outputs have one
        rendered.is_mapped = True
        engine.mapped_outputs.add(self)

    @property
    def tensor(self) -> Any:
        if self._engine.version >= (0, 5):
            raise AttributeError("From ovrtx 0.5 a mapped render var has no .tensor: pass the mapping itself.")
        return self

    @property
    def params(self) -> dict[str, RenderVarParam]:
        self._require_mapped()
        return {name: RenderVarParam(self, name, value) for name, value in self._rendered.params.items()}

    def __getitem__(self, name: str) -> RenderVarTensor:
        self._require_mapped()
        if name not in self._buffers:
            raise KeyError(f"{self.render_var_path} has no tensor {name!r}. It has {list(self)}.")
        return RenderVarTensor(self, name, self._buffers[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def keys(self) -> KeysView[str]:
        return self._buffers.keys()

    def values(self) -> Iterator[RenderVarTensor]:
        return (self[name] for name in self)

    def items(self) -> Iterator[tuple[str, RenderVarTensor]]:
        return ((name, self[name]) for name in self)

    @recorded
    def wait(self) -> None:
        host_wait(self._ready)

    @recorded
    def wait_on(self, stream: int) -> None:
        make_wait(stream, self._ready)

    @recorded
    def unmap(self, event: int | None = None, stream: int | None = None) -> None:
        if self._release_fence is None:  # the first call wins
            check_release_fence(self._ready is not None, event, stream)
            self._release_fence, self._rendered.is_mapped = (stream, event), False

    def __enter__(self) -> MappedRenderVar:
        return self

    @recorded
    def __exit__(self, *error: object) -> None:
        self.unmap()

    def __del__(self) -> None:
        """Overwrite the buffers at once, as the next frame may, so that a missing fence shows on a real GPU."""
        rendered, stream = self._rendered, self._rendered.stream
        if self._release_fence is None:
            rendered.is_mapped = False
        if self._ready is None or has_ended(stream.device) or sys.is_finalizing():
            return
        with contextlib.suppress(SimulationError):  # the error is recorded, and raised when the simulation ends
            stream.wait_for(*self._release_fence or (None, None))
            with stream.current() as in_use:
                for name, buffer in self._buffers.items():
                    _spare_buffers(self._engine, rendered, name).append(buffer)
                    in_use.append(buffer)
                    buffer.zero_()

    def _memory(self) -> Memory:
        self._require_mapped()
        if len(self) != 1:
            raise RuntimeError(f"{self.render_var_path} has the tensors {list(self)}: take one by name, or its params.")
        return next(iter(self._buffers.values()))

    def _require_mapped(self) -> None:
        if self._release_fence is not None:
            raise RuntimeError("The render var has been unmapped.")


def _spare_buffers(engine: Engine, rendered: Rendered, name: str) -> list[wp.array]:
    tensor = rendered.tensors[name]  # a later render var at the same path may have another dtype or shape
    return engine.spare_buffers[rendered.path, name, tensor.dtype, tensor.shape, rendered.stream]
