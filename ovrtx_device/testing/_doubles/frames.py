"""Produces a frame for each render product in a step, and tracks the renderer's simulation time."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device.testing._doubles import formats
from ovrtx_device.testing._doubles.attached import read_stage
from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.faults import GpuTransformFaults
from ovrtx_device.testing._doubles.outputs import (
    FrameOutput,
    ProductOutput,
    Rendered,
    RenderProductSetOutputs,
    RenderVarOutput,
    RenderVarsByPathOrName,
)
from ovrtx_device.testing._doubles.streams import ConsumerStream
from ovrtx_device.testing._doubles.usda import Product


class FrameMaker:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps = engine, 0
        self._faults = GpuTransformFaults(engine.version)
        self.time = 0.0
        self.progression: collections.Counter[str] = collections.Counter()
        """The number of frames of each product since its history was cleared."""

    def step(self, products: dict[str, Product], delta_time: float, ordinal: int | None) -> RenderProductSetOutputs:
        """Queue a frame of each product. The pixels may still be in flight when this returns."""
        engine, start = self._engine, self.time
        self._steps, self.time = self._steps + 1, start + delta_time
        result = RenderProductSetOutputs({path: ProductOutput(path, []) for path in products}, start, self.time)
        for path, product in products.items():
            if (drawn := self._draw(path, product, ordinal)) is None:
                continue
            render_vars = RenderVarsByPathOrName() if engine.version >= (0, 7) else {}
            for rendered in drawn:
                if engine.version >= (0, 7) or not rendered.error:  # earlier releases leave a failed output out
                    key = rendered.source if engine.version < (0, 5) else rendered.path
                    render_vars[key] = RenderVarOutput(engine, rendered, result)
            self.progression[path] += 1
            converged = product.render_mode == "PathTracing"  # no other mode converges, and the double has no noise
            frame = FrameOutput(self.time, self.time, render_vars, self.progression[path], converged)
            result[path].frames.append(frame)
        return result

    def _draw(self, product_path: str, product: Product, ordinal: int | None) -> list[Rendered] | None:
        """Draw a product's render vars. Returns ``None`` if the ``pixels`` callback gives it no frame in this step."""
        engine = self._engine
        allowed = [gpu for gpu in product.device_ids if gpu in engine.gpus]
        stream = engine.stream_on(allowed[0]) if allowed else engine.home
        outputs = engine.stream_on(stream.device.ordinal if stream.device.is_cuda else None, for_outputs=True)
        drawn = [Rendered(path, source, outputs) for path, source in product.sources.items()]

        def read(paths: list[str], attribute: str) -> wp.array:
            if ordinal is not None:
                scalars = np.concatenate(read_stage(engine.stage, paths, attribute, ordinal))
            elif stream is engine.home:
                return engine.store.read(paths, attribute, in_use)
            else:
                scalars = engine.read_on_host(paths, attribute)
            in_use.append(array := wp.array(scalars, device=stream.device))
            return array

        with stream.current() as in_use:
            by_source: dict[str, Rendered] = {}  # render vars with the same source share their tensors
            in_use.append(by_source)
            for rendered in drawn:
                first = by_source.setdefault(rendered.source, rendered)
                if first is rendered and not self._fill(rendered, product, stream):
                    return None
                rendered.tensors, rendered.params, rendered.error = first.tensors, first.params, first.error
            if engine.state.painter:
                engine.state.painter(read, {source: first.tensors[source] for source, first in by_source.items()})
            if engine.config.read_gpu_transforms:
                tensors = {source: first.tensors.get(source) for source, first in by_source.items()}
                images = {source: image for source, image in tensors.items() if image is not None and image.ndim == 3}
                self._faults.spoil(product_path, product, self.progression[product_path] + 1, images, in_use)
        event = stream.record_event()
        for rendered in drawn:
            rendered.drawn = event
        return drawn

    def _fill(self, rendered: Rendered, product: Product, stream: ConsumerStream) -> bool:
        """Set the tensors of ``rendered``, or its error. Returns ``False`` if it has no frame in this step."""
        state, source = self._engine.state, rendered.source
        # A sensor processing graph's scripts choose its output format. The double runs none, and assumes LdrColor's.
        is_from_graph = rendered.path in product.graph_outputs and not formats.is_known(source)
        dtype, channels = formats.image_format("LdrColor" if is_from_graph else source)
        shape = (*product.image_size(), channels)
        if state.painter:
            rendered.tensors[source] = wp.zeros(shape, dtype, stream.device)
            return True
        if not is_from_graph and (meant := formats.misspelt(source)):
            rendered.error = f"{rendered.path} has the unknown sourceName {source!r}. Did you mean {meant!r}?"
            return True
        chosen: Any = state.pixels(source, shape) if state.pixels else self._steps % 256
        if chosen is None:
            return False
        if isinstance(chosen, bytes):
            chosen = {source: np.frombuffer(chosen, np.uint8)}
        resolution = (product.width, product.height)
        named = chosen if isinstance(chosen, Mapping) else formats.empty_table(source, state.version, resolution)
        if named is None and not state.pixels:
            rendered.tensors[source] = wp.full(shape, chosen, dtype=dtype, device=stream.device)
            return True
        if named is None:
            named = {source: np.array(np.broadcast_to(chosen, shape), wp.dtype_to_numpy(dtype))}
        tensors: dict[str, Any] = dict(named)
        rendered.params = {name: np.array(value) for name, value in tensors.pop("params", {}).items()}
        for name, given in tensors.items():
            values = np.array(given, order="C", ndmin=1)
            rendered.tensors[name] = wp.array(values, dtype=wp.dtype_from_numpy(values.dtype), device=stream.device)
        return True
