"""The double's ``Renderer``: creating and destroying it, attaching a stage and stepping. See also ``scene_calls``."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ovrtx_device.stage._ovstage import require_stage
from ovrtx_device.testing._doubles import attached, scene_calls, types
from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.frames import FrameMaker
from ovrtx_device.testing._doubles.operations import Operation, blocking
from ovrtx_device.testing._doubles.state import State, current_state
from ovrtx_device.testing._doubles.unmodelled import not_modelled, unmodelled_call
from ovrtx_device.testing._doubles.usda import Product
from ovrtx_device.testing._intercept.call_log import recorded
from ovrtx_device.testing._ordering.sites import user_site

_attached: weakref.WeakSet[Renderer] = weakref.WeakSet()  # ovrtx detaches a garbage-collected renderer from its stage


class Renderer(scene_calls.Renderer):
    """The double of ``ovrtx.Renderer``. ``state`` defaults to the state of the open ``ovrtx_doubles`` block."""

    Semantic, PrimMode, DataAccess, Device = types.Semantic, types.PrimMode, types.DataAccess, types.Device

    @recorded
    def __init__(self, config: Any = None, *, state: State | None = None) -> None:
        self._engine = engine = Engine(state or current_state(), types.checked_config(config))
        self._frames = FrameMaker(engine)
        self._attachment: attached.Attachment | None = None
        self.config, self.version = engine.config, engine.version
        if engine.is_strict:
            engine.state.on_exit.append(engine.end)

    @recorded
    def attach_ovstage(self, stage: Any) -> None:
        engine = self._engine
        require_stage(stage)
        engine.require_alive()
        if engine.stage is not None:
            raise RuntimeError("The renderer is attached to a stage already. Call detach_ovstage() first.")
        if engine.is_strict:
            if self.version >= (0, 5) and self._is_taken(stage):
                raise RuntimeError("The stage is attached to another renderer. Detach it from that one first.")
            self._attachment = attached.Attachment(engine, stage)
        engine.stage = stage
        _attached.add(self)

    @recorded
    def detach_ovstage(self) -> None:
        engine = self._engine
        if engine.is_strict:
            engine.require_alive()
            if engine.stage is None:
                raise RuntimeError("The renderer has no stage attached.")
            engine.clear_scene()
        self._detach()
        attached.report_step_in_flight(engine, "Renderer.detach_ovstage")

    @recorded
    def destroy(self) -> None:
        if not self._engine.is_destroyed:
            self._detach()
            try:
                attached.report_step_in_flight(self._engine, "Renderer.destroy")
            finally:
                self._engine.destroy()

    @recorded
    def step_async(self, render_products: Iterable[str], delta_time: float, *, ordinal: int | None = None) -> Operation:
        """Draw the scene as it is now. The step counts as in flight until a wait for it or for a later operation."""
        self._engine.require_alive()
        if (ordinal is None) != (self._engine.stage is None):
            raise RuntimeError("step takes an ordinal if a stage is attached, and only then.")
        _require_time("delta_time", delta_time)
        products = self._products(ordinal)
        if not (paths := sorted(render_products)):
            raise ValueError("step takes at least one render product.")
        if "ovrtx_debug_dump_stage" in paths:
            not_modelled("ovrtx's dump of its scene")
        if unknown := set(paths) - set(products):
            raise RuntimeError(f"There is no render product {min(unknown)}; the scene has {list(products)}.")
        for path in paths:
            attached.report_missing_cameras(self._engine, path, products[path])
        result = self._frames.step({path: products[path] for path in paths}, delta_time, ordinal)
        return Operation(self._engine, result=result, is_fetched=True, step_site=user_site())

    @recorded
    def update_from_stage_async(self, ordinal: int) -> Operation:
        self._engine.require_alive()
        if self._engine.stage is None:
            raise RuntimeError("The renderer has no stage attached.")
        self._products(ordinal)
        return Operation(self._engine)

    @recorded
    def reset_async(self, time: float = 0.0) -> Operation:
        self._engine.require_alive()
        _require_time("time", time)
        self._frames.time = time
        self._frames.progression.clear()
        return Operation(self._engine)

    @recorded
    def clear_history_async(
        self,
        render_products: Iterable[str] | None = None,
        *,
        first_frame_quality: bool = False,
        quality: types.RenderQuality | None = None,
        tiles: Any = None,
    ) -> Operation:
        if self.version < (0, 7):
            raise AttributeError("Renderer.clear_history needs ovrtx 0.7 or later.")
        self._engine.require_alive()
        for path in list(render_products or self._frames.progression):
            del self._frames.progression[path]
        return Operation(self._engine)

    # Selection and pickability do not affect the double's images. These calls are only validated and recorded.

    @recorded
    def set_selection_group_styles_async(self, styles: Mapping[int, types.SelectionGroupStyle]) -> Operation:
        return self._set_for_each(list(styles), list(styles), "group")

    @recorded
    def set_selection_outline_group_strings_async(self, prim_paths: list[str], group_ids: Any) -> Operation:
        return self._set_for_each(prim_paths, group_ids, "group")

    @recorded
    def set_pickable_strings_async(self, prim_paths: list[str], pickable: Any) -> Operation:
        return self._set_for_each(prim_paths, pickable, "flag")

    step = blocking(step_async)
    update_from_stage = blocking(update_from_stage_async)
    reset = blocking(reset_async)
    clear_history = blocking(clear_history_async)
    set_selection_group_styles = blocking(set_selection_group_styles_async)
    set_selection_outline_group_strings = blocking(set_selection_outline_group_strings_async)
    set_pickable_strings = blocking(set_pickable_strings_async)

    query_prims = query_prims_async = unmodelled_call("Renderer.query_prims")
    enqueue_pick_query = enqueue_pick_query_async = unmodelled_call("Renderer.enqueue_pick_query")
    set_pickable = set_pickable_async = unmodelled_call("Renderer.set_pickable, which takes the ids that picking gives")
    set_selection_outline_group = set_selection_outline_group_async = unmodelled_call(
        "Renderer.set_selection_outline_group, which takes the ids that picking gives"
    )
    resolve_prim_path_id = unmodelled_call("Renderer.resolve_prim_path_id")

    def _is_taken(self, stage: Any) -> bool:
        if any(other._engine.stage is stage for other in _attached):
            gc.collect()  # an unreachable renderer that has not been collected yet does not count
        return any(other._engine.stage is stage for other in _attached)

    def _detach(self) -> None:
        if self._attachment:
            self._attachment.close()
        self._engine.stage = self._attachment = None

    def _products(self, ordinal: int | None) -> dict[str, Product]:
        engine = self._engine
        if ordinal is None:
            return engine.scene.products
        if self._attachment:
            self._attachment.require_drawable(ordinal)
            return attached.products_of(engine.stage, ordinal)
        # Only the demo's back end gets here. Its steps are timed and it needs no product settings, so skip those reads.
        return engine.scene.products or attached.products_of(engine.stage, ordinal, with_settings=False)

    def _set_for_each(self, prims: Sequence[object], values: Any, kind: str) -> Operation:
        self._engine.require_alive()
        values = list(values) if isinstance(values, Iterable) else [values] * len(prims)
        if len(values) != len(prims):
            raise ValueError(f"Expected one {kind}, or one for each of the {len(prims)} prims, found {len(values)}.")
        if wrong := [value for value in values if not 0 <= value <= 255]:
            raise ValueError(f"Expected a {kind} from 0 to 255, found {wrong[0]}.")
        return Operation(self._engine)


def _require_time(name: str, seconds: float) -> None:
    if not math.isfinite(seconds) or seconds < 0:
        raise ValueError(f"Expected {name} to be finite and not negative, found {seconds}.")
