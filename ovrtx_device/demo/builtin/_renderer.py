"""The renderer object: its scene, its bindings and its steps."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device.demo.builtin._bindings import AttributeBinding
from ovrtx_device.demo.builtin._outputs import Frame, ProductOutput, RenderVarOutput
from ovrtx_device.demo.builtin._store import Store, read_stage
from ovrtx_device.demo.builtin._streams import Lane
from ovrtx_device.demo.builtin._types import BindingFlag, PrimMode, Semantic
from ovrtx_device.demo.builtin._usda import Prim, Product, find_products, parse_prims

# Given a reader of (paths, attribute) and the images by source name, a painter queues the work that fills them.
Painter = Callable[[Callable[[list[str], str], wp.array], dict[str, wp.array]], None]

_FORMATS = {
    "LdrColor": (wp.uint8, 4),
    "HdrColor": (wp.float16, 4),
    "DistanceToImagePlaneSD": (wp.float32, 1),
    "DistanceToCameraSD": (wp.float32, 1),
}


@dataclass(frozen=True)
class RendererConfig:
    active_cuda_gpus: str | None = None  # None works on the CPU, where ovrtx would take every GPU
    suppress_deprecation_warnings: bool = False


class Renderer:
    """Stands where ``ovrtx.Renderer`` does. ``painter`` draws the images; with none they are black."""

    _binding_type, _output_type = AttributeBinding, RenderVarOutput  # the test doubles put their subclasses here

    def __init__(self, config: RendererConfig | None = None, *, painter: Painter | None = None) -> None:
        self.config = config or RendererConfig()
        gpus = self.config.active_cuda_gpus
        if not isinstance(gpus, str | None):
            raise TypeError(f"active_cuda_gpus is a string such as '1', not {gpus!r}.")
        self._painter = painter
        self._lanes: dict[int | None, Lane] = {}
        self._active = [int(gpu) for gpu in gpus.split(",")] if gpus else self._gpus_by_default()
        self._home = self._lane(self._active[0] if self._active else None)
        self._store = Store(self._home.device)
        self._prims: dict[str, Prim] = {}
        self._products: dict[str, Product] = {}
        self._spare: dict[object, list[wp.array]] = collections.defaultdict(list)
        self._stage: Any = None
        self._destroyed = False

    def open_usd_from_string(self, usda: str) -> None:
        self._require_own_scene()
        self._prims = parse_prims(usda)
        self._products = find_products(self._prims)

    def attach_ovstage(self, stage: Any) -> None:
        self._require_own_scene()
        self._stage = stage

    def detach_ovstage(self) -> None:
        self._stage = None

    def bind_attribute(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        semantic: Semantic = Semantic.NONE,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        flags: BindingFlag = BindingFlag.NONE,
    ) -> AttributeBinding:
        if semantic == Semantic.XFORM_MAT4x4:
            if shape is not None:
                raise ValueError("A semantic fixes the shape: give one or the other.")
            dtype, shape = "float64", (4, 4)
        return self._bind(prim_paths, attribute_name, dtype, shape, semantic, prim_mode, is_array=False)

    def bind_array_attribute(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        flags: BindingFlag = BindingFlag.NONE,
    ) -> AttributeBinding:
        return self._bind(prim_paths, attribute_name, dtype, shape, Semantic.NONE, prim_mode, is_array=True)

    def read_attribute(self, attribute_name: str, prim_paths: list[str]) -> NDArray[Any]:
        self._require_own_scene()
        return self._read_on_host(prim_paths, attribute_name).reshape(-1, *self._store.shapes[attribute_name])

    def read_array_attribute(self, attribute_name: str, prim_paths: list[str]) -> dict[str, NDArray[Any]]:
        return {path: self.read_attribute(attribute_name, [path]) for path in prim_paths}

    def step(self, render_products: set[str], delta_time: float, *, ordinal: int | None = None) -> dict[str, Any]:
        """Queue a frame of each product. The pixels may still be in flight when this returns."""
        self._require_alive()
        if (ordinal is None) != (self._stage is None):
            raise RuntimeError("step takes an ordinal if a stage is attached, and only then.")
        if not render_products:
            raise ValueError("step takes at least one render product.")
        if unknown := set(render_products) - set(self._products):
            raise RuntimeError(f"There is no render product {min(unknown)}; the scene has {list(self._products)}.")
        return {path: ProductOutput([self._draw(self._products[path], ordinal)]) for path in sorted(render_products)}

    def destroy(self) -> None:
        self._destroyed = True
        for lane in self._lanes.values():
            lane.finish()

    def _gpus_by_default(self) -> list[int]:
        return []

    def _draw(self, product: Product, ordinal: int | None) -> Frame:
        allowed = [gpu for gpu in product.device_ids if gpu in self._active]
        lane = self._lane(allowed[0]) if allowed else self._home

        def read(paths: list[str], attribute: str) -> wp.array:
            if ordinal is not None:
                scalars = np.concatenate(read_stage(self._stage, paths, attribute, ordinal))
            elif lane is self._home:
                return self._store.read(paths, attribute, in_use)
            else:
                scalars = self._read_on_host(paths, attribute)
            array = wp.array(scalars, device=lane.device)
            in_use.append(array)
            return array

        with lane.current() as in_use:
            images: dict[str, wp.array] = {}
            in_use.append(images)
            for source in product.sources.values():
                dtype, channels = _FORMATS.get(source, (wp.uint32, 1))
                images[source] = wp.zeros((product.height, product.width, channels), dtype, lane.device)
            if self._painter is not None:
                self._painter(read, images)
        render_vars = {}
        for var, name in product.sources.items():
            spare = self._spare[var, name, images[name].shape, lane]  # a path can come back as another image
            render_vars[var] = self._output_type(var, name, images[name], lane, spare)
        return Frame(render_vars)

    def _read_on_host(self, paths: list[str], attribute: str) -> NDArray[Any]:
        with self._home.current() as in_use:
            scalars: NDArray[Any] = self._home.to_host(self._store.read(paths, attribute, in_use)).numpy()
        return scalars

    def _bind(
        self,
        paths: Iterable[str],
        attribute: str,
        dtype: Any,
        shape: tuple[int, ...] | None,
        semantic: Semantic,
        mode: PrimMode,
        *,
        is_array: bool,
    ) -> AttributeBinding:
        self._require_own_scene()
        if dtype is None:
            raise ValueError("A binding needs a dtype or a semantic.")
        paths = list(paths)
        for path in paths:
            if path not in self._prims and mode == PrimMode.MUST_EXIST:
                raise RuntimeError(f"There is no prim {path}.")
            if mode == PrimMode.CREATE_NEW:
                self._prims.setdefault(path, Prim(None))
        existing = [path if path in self._prims else None for path in paths]
        return self._binding_type(self, existing, attribute, np.dtype(dtype), tuple(shape or ()), semantic, is_array)

    def _lane(self, gpu: int | None) -> Lane:
        if gpu not in self._lanes:
            self._lanes[gpu] = Lane(wp.get_device("cpu" if gpu is None else f"cuda:{gpu}"))
        return self._lanes[gpu]

    def _require_alive(self) -> None:
        if self._destroyed:
            raise RuntimeError("The renderer has been destroyed.")

    def _require_own_scene(self) -> None:
        self._require_alive()
        if self._stage is not None:
            raise RuntimeError("The renderer is attached to an ovstage stage: write to the stage instead.")
