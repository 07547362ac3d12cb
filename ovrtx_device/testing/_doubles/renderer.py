"""The ovrtx doubles: the demo's built-in renderer, which keeps the contract, with recording and plainer reports."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import warp as wp

from ovrtx_device.demo.builtin import _renderer
from ovrtx_device.demo.builtin._outputs import ProductOutput
from ovrtx_device.demo.builtin._usda import find_products
from ovrtx_device.testing._doubles import record, scenes
from ovrtx_device.testing._doubles.bindings import AttributeBinding, Operation
from ovrtx_device.testing._doubles.outputs import RenderVarOutput
from ovrtx_device.testing._doubles.stage import Stage

_OTHER_CALLS = re.compile(r"(add|bind|clone|enqueue|map|open|query|read|remove|reset|unmap|update|write)_")


class RendererConfig(SimpleNamespace):
    """Takes any setting. Only ``active_cuda_gpus`` has an effect."""

    def __init__(self, active_cuda_gpus: str | None = None, **others: Any) -> None:
        super().__init__(active_cuda_gpus=active_cuda_gpus, **others)


class RenderProductSetOutputs:
    """A step's products by path. Their outputs can be mapped only while this lives."""

    def __init__(self, products: dict[str, ProductOutput]) -> None:
        self._products = products
        self.keys, self.values, self.items = products.keys, products.values, products.items

    def __getitem__(self, path: str) -> ProductOutput:
        return self._products[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._products)

    def __len__(self) -> int:
        return len(self._products)


class Renderer(_renderer.Renderer):
    _binding_type, _output_type = AttributeBinding, RenderVarOutput

    @record.recorded
    def __init__(self, config: Any = None) -> None:
        self._record = record.current()
        self.version = self._record.version
        self._steps, self._layers = 0, scenes.Layers()
        super().__init__(config, painter=self._paint)
        self._record.owners.append(self)

    def __getattr__(self, name: str) -> NoReturn:
        if _OTHER_CALLS.match(name):
            record.not_modelled(f"Renderer.{name}")
        raise AttributeError(f"The ovrtx double's Renderer has no attribute {name!r}.")

    detach_ovstage = record.recorded(_renderer.Renderer.detach_ovstage)
    bind_attribute = record.recorded(_renderer.Renderer.bind_attribute)
    bind_array_attribute = record.recorded(_renderer.Renderer.bind_array_attribute)
    read_attribute = record.recorded(_renderer.Renderer.read_attribute)
    read_array_attribute = record.recorded(_renderer.Renderer.read_array_attribute)
    destroy = record.recorded(_renderer.Renderer.destroy)

    @record.recorded
    def attach_ovstage(self, stage: Any) -> None:
        if not isinstance(stage, Stage) and not self._record.real_ovstage:
            raise TypeError(
                f"Expected a Stage of the ovstage double, found {type(stage).__module__}.{type(stage).__name__}. "
                "Import ovstage inside the block, or keep the real one with ovrtx_doubles(real_ovstage=True)."
            )
        super().attach_ovstage(stage)

    @record.recorded
    def open_usd_from_string(self, usda: str) -> None:
        super().open_usd_from_string(usda)
        self._layers.open(usda)

    @record.recorded
    def add_usd_reference_from_string(self, layer_content: str, prefix_path: str) -> int:
        self._require_own_scene()
        if not layer_content:
            raise ValueError("Expected USDA text, found an empty string.")
        handle = self._layers.add(layer_content, prefix_path)
        self._prims |= self._layers.prims()
        self._products = find_products(self._prims)
        return handle

    @record.recorded
    def remove_usd(self, usd_handle: int) -> None:
        self._require_own_scene()
        before = self._layers.prims()
        self._layers.remove(usd_handle)
        after = self._layers.prims()
        self._prims = {path: prim for path, prim in self._prims.items() if path not in before} | after
        self._products = find_products(self._prims)

    @record.recorded
    def open_usd(self, path: str | os.PathLike[str]) -> None:
        self.open_usd_from_string(Path(path).read_text(encoding="utf-8", errors="replace"))

    @record.recorded
    def reset(self, time: float = 0.0) -> None:
        self._require_alive()

    @record.recorded
    def step(self, render_products: set[str], delta_time: float, *, ordinal: int | None = None) -> Any:
        if self._stage is not None and ordinal is not None:
            stage, is_double = self._stage, isinstance(self._stage, Stage)
            if ordinal > (floor := stage._floor if is_double else scenes.floor_of(stage)):
                raise RuntimeError(f"Ordinal {ordinal} is above the write floor, {floor}: seal it first.")
            self._products = find_products(stage._prims) if is_double else scenes.products_of(stage, ordinal)
        self._steps += 1
        result = RenderProductSetOutputs(super().step(render_products, delta_time, ordinal=ordinal))
        for frame in (frame for product in result.values() for frame in product.frames):
            outputs: list[Any] = list(frame.render_vars.values())
            for output in outputs:
                output._result, output._is_old = weakref.ref(result), self.version < (0, 5)
            if self.version < (0, 5):
                frame.render_vars.clear()
                frame.render_vars.update({output.source_name: output for output in outputs})
        return result

    @record.recorded
    def step_async(self, render_products: set[str], delta_time: float, *, ordinal: int | None = None) -> Operation:
        result = self.step(render_products, delta_time, ordinal=ordinal)
        return Operation("Renderer.step_async", None, SimpleNamespace(fetch=lambda timeout_ns=None: result))

    def _gpus_by_default(self) -> list[int]:
        return [device.ordinal for device in wp.get_cuda_devices()]

    def _paint(self, read: Callable[..., wp.array], images: dict[str, wp.array]) -> None:
        for source, image in images.items():
            if self._record.pixels is None:
                image.fill_(self._steps % 256)
            else:
                pixels = np.broadcast_to(self._record.pixels(source, image.shape), image.shape)
                image.assign(np.array(pixels, wp.dtype_to_numpy(image.dtype), order="C"))

    def _drain(self) -> None:
        for lane in self._lanes.values():
            lane.finish()
