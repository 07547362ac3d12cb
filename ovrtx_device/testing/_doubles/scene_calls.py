"""The renderer's calls on its own scene: loading, cloning, writing, binding and reading. ovrtx deprecates them all."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import warp as wp
from numpy.typing import NDArray

from ovrtx_device.stage._ovstage import raw_id
from ovrtx_device.testing._doubles.bindings import AttributeBinding, AttributeMapping
from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.operations import Operation, blocking
from ovrtx_device.testing._doubles.streams import host_wait, make_wait
from ovrtx_device.testing._doubles.tensors import borrow, flat
from ovrtx_device.testing._doubles.types import BindingFlag, DataAccess, Device, PrimMode, Semantic
from ovrtx_device.testing._doubles.writes import Element, Options, Target
from ovrtx_device.testing._intercept import call_log
from ovrtx_device.testing._intercept.call_log import recorded


class Renderer:
    """The base of the double's ``Renderer``. It has that name because calls are recorded by the name of their class."""

    _engine: Engine

    @recorded
    def open_usd_from_string_async(self, root_layer_content: str) -> Operation:
        self._engine.begin_scene_call("Renderer.open_usd_from_string")
        return self._open(root_layer_content)

    @recorded
    def open_usd_async(self, usd_file_path: str | os.PathLike[str]) -> Operation:
        self._engine.begin_scene_call("Renderer.open_usd")
        return self._open(_text_of(usd_file_path))

    @recorded
    def add_usd_reference_from_string_async(self, layer_content: str, prefix_path: str) -> Operation:
        self._engine.begin_scene_call("Renderer.add_usd_reference_from_string")
        return self._add_reference(layer_content, prefix_path)

    @recorded
    def add_usd_reference_async(self, layer_file: str | os.PathLike[str], prefix_path: str) -> Operation:
        self._engine.begin_scene_call("Renderer.add_usd_reference")
        return self._add_reference(_text_of(layer_file), prefix_path)

    @recorded
    def remove_usd_async(self, usd_handle: Any) -> Operation:
        self._engine.begin_scene_call("Renderer.remove_usd")
        self._engine.scene.remove_reference(raw_id(usd_handle))
        self._engine.store.keep_only(self._engine.scene.prims)
        return Operation(self._engine)

    @recorded
    def clone_usd_async(self, source_path: str, target_paths: Sequence[str]) -> Operation:
        self._engine.begin_scene_call("Renderer.clone_usd")
        if not target_paths:
            raise ValueError("clone_usd takes at least one target path.")
        self._engine.store.clone(self._engine.scene.clone(source_path, list(target_paths)))
        return Operation(self._engine)

    @recorded
    def reset_stage_async(self) -> Operation:
        self._engine.begin_scene_call("Renderer.reset_stage")
        self._engine.clear_scene()
        return Operation(self._engine)

    @recorded
    def update_from_usd_time_async(self, usd_time: float) -> Operation:
        """Changes nothing, since the double loads no attribute values from USD."""
        self._engine.begin_scene_call("Renderer.update_from_usd_time")
        return Operation(self._engine)

    @recorded
    def bind_attribute_async(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        semantic: Semantic = Semantic.NONE,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        flags: BindingFlag = BindingFlag.NONE,
    ) -> Operation:
        self._engine.begin_scene_call("Renderer.bind_attribute")
        return self._bind(prim_paths, attribute_name, prim_mode, Element.declared(dtype, shape, semantic), False)

    @recorded
    def bind_array_attribute_async(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        flags: BindingFlag = BindingFlag.NONE,
    ) -> Operation:
        self._engine.begin_scene_call("Renderer.bind_array_attribute")
        return self._bind(prim_paths, attribute_name, prim_mode, Element.declared(dtype, shape), True)

    @recorded
    def write_attribute_async(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        tensor: Any,
        semantic: Semantic = Semantic.NONE,
        dirty_bits: bytes | None = None,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Operation:
        self._engine.begin_scene_call("Renderer.write_attribute")
        target = Target(self._engine, prim_paths, attribute_name, prim_mode, semantic, False)
        return target.write(tensor, None, Options(dirty_bits, data_access, cuda_stream, cuda_event))

    @recorded
    def write_array_attribute_async(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        tensors: Sequence[Any],
        semantic: Semantic = Semantic.NONE,
        is_token: bool = False,
        dirty_bits: bytes | None = None,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        data_access: DataAccess = DataAccess.SYNC,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Operation:
        self._engine.begin_scene_call("Renderer.write_array_attribute")
        target = Target(self._engine, prim_paths, attribute_name, prim_mode, semantic, True)
        return target.write(tensors, None, Options(dirty_bits, data_access, cuda_stream, cuda_event))

    @recorded
    def map_attribute(
        self,
        prim_paths: Iterable[str],
        attribute_name: str,
        dtype: Any = None,
        shape: tuple[int, ...] | None = None,
        semantic: Semantic = Semantic.NONE,
        device: Device = Device.CPU,
        device_id: int = 0,
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
    ) -> AttributeMapping:
        self._engine.begin_scene_call("Renderer.map_attribute")
        element = Element.declared(dtype, shape, semantic)
        target = Target(self._engine, prim_paths, attribute_name, prim_mode, element.semantic, False)
        return AttributeMapping(target, element, device, device_id)

    @recorded
    def unmap_attribute_async(
        self, mapping: AttributeMapping, event: int | None = None, stream: int | None = None
    ) -> Operation:
        return mapping.unmap_async(event, stream)

    @recorded
    def read_attribute_async(
        self,
        attribute_name: str,
        prim_paths: list[str],
        prim_mode: PrimMode = PrimMode.EXISTING_ONLY,
        dest: Any = None,
        cuda_stream: int | None = None,
        cuda_event: int | None = None,
    ) -> Operation:
        """The result is ``dest`` if that is given. Otherwise it is a NumPy array, where ovrtx promises only DLPack."""
        engine = self._engine
        engine.begin_scene_call("Renderer.read_attribute")
        values = self._read(prim_paths, attribute_name)
        if dest is None:
            return Operation(engine, result=values, is_fetched=True)
        out, source = flat(borrow(dest, cuda_stream)), wp.array(values.ravel(), device="cpu")
        if (out.dtype, out.size) != (source.dtype, source.size):
            raise RuntimeError(
                f"Expected dest to hold {values.dtype} of shape {values.shape}, found {out.size} values."
            )
        stream = engine.stream_on(out.device.ordinal if out.device.is_cuda else None)
        stream.wait_for(cuda_stream, cuda_event)
        with stream.current():
            wp.copy(out, source)
        done = stream.record_event()
        finish = functools.partial(make_wait, cuda_stream, done) if cuda_stream else functools.partial(host_wait, done)
        return Operation(engine, finish, (out, source), result=dest, is_fetched=True)

    @recorded
    def read_array_attribute_async(
        self, attribute_name: str, prim_paths: list[str], prim_mode: PrimMode = PrimMode.EXISTING_ONLY
    ) -> Operation:
        self._engine.begin_scene_call("Renderer.read_array_attribute")
        values = {path: self._read([path], attribute_name) for path in prim_paths}
        return Operation(self._engine, result=values, is_fetched=True)

    open_usd_from_string = blocking(open_usd_from_string_async)
    open_usd = blocking(open_usd_async)
    add_usd_reference_from_string = blocking(add_usd_reference_from_string_async)
    add_usd_reference = blocking(add_usd_reference_async)
    remove_usd = blocking(remove_usd_async)
    clone_usd = blocking(clone_usd_async)
    reset_stage = blocking(reset_stage_async)
    update_from_usd_time = blocking(update_from_usd_time_async)
    bind_attribute = blocking(bind_attribute_async)
    bind_array_attribute = blocking(bind_array_attribute_async)
    write_attribute = blocking(write_attribute_async)
    write_array_attribute = blocking(write_array_attribute_async)
    unmap_attribute = blocking(unmap_attribute_async)
    read_attribute = blocking(read_attribute_async)
    read_array_attribute = blocking(read_array_attribute_async)

    def _open(self, usda: str) -> Operation:
        self._engine.scene.open(_not_empty(usda))
        self._engine.store.clear()
        return Operation(self._engine)

    def _add_reference(self, usda: str, target: str) -> Operation:
        handle = self._engine.handle("UsdHandle", self._engine.scene.add_reference(_not_empty(usda), target))
        return Operation(self._engine, result=handle)

    def _bind(
        self, paths: Iterable[str], attribute: str, mode: PrimMode, element: Element, is_array: bool
    ) -> Operation:
        target = Target(self._engine, paths, attribute, mode, element.semantic, is_array)
        binding = None if call_log.will_fail() else AttributeBinding(target, element)
        return Operation(self._engine, result=binding)

    def _read(self, paths: list[str], attribute: str) -> NDArray[Any]:
        return self._engine.read_on_host(paths, attribute).reshape(
            -1, *self._engine.store.shape_of(paths[0], attribute)
        )


def _text_of(path: str | os.PathLike[str]) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


def _not_empty(usda: str) -> str:
    if not usda.strip():
        raise ValueError("Expected USDA text, found an empty string.")
    return usda
