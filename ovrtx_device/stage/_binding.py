"""Stage bindings, which write one attribute of a list of prims from a ring of reused buffers."""

from __future__ import annotations

import functools
from typing import Any

from ovrtx_device._core.arrays import element, name_of
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.published import HostValues, Published
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.ring_binding import RingBinding
from ovrtx_device._core.rows import Location, Rows
from ovrtx_device.stage._attributes import USUAL_TYPES, XFORM, check_binding, require_writable_name, semantic_value
from ovrtx_device.stage._current_values import current_values
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._ledger import UnsealedWrite
from ovrtx_device.stage._materials import load_owning_materials
from ovrtx_device.stage._prims import Prims, has_scene
from ovrtx_device.stage._shapes import SHAPE_ATTRIBUTES, TOPOLOGIES
from ovrtx_device.stage._tensors import TensorTable, ValueType
from ovrtx_device.typing import _Sizes


class StageBinding(RingBinding):
    """One attribute of a list of prims, with reused buffers. Made by ``StageWriter.bind``, which has an example."""


def make_binding(
    frames: Frames,
    prims: Prims,
    attribute: str,
    dtype: Any,
    sizes: _Sizes | None,
    semantic: int | str | None,
    slots: int,
    must_exist: bool | None,
    custom: bool,
) -> StageBinding:
    require_writable_name(attribute)
    rows = Rows(dtype, len(prims), sizes)
    written = ValueType.from_warp(dtype, sizes is not None)
    if attribute == XFORM and (written.storage != USUAL_TYPES[XFORM].storage or element(dtype)[1] != (4, 4)):
        found = name_of(dtype) if sizes is None else "sizes="
        raise TypeError(f"Expected one wp.mat44d a prim for omni:xform, found {found}.")
    chosen = None if semantic is None else semantic_value(semantic)
    missing = [] if must_exist else prims.missing()
    if must_exist or (must_exist is None and missing and has_scene(frames.stage)):
        prims.require_existing("Check the path, and load the scene first. To make the prim, pass must_exist=False.")
    load_owning_materials(frames, prims, attribute)
    usual = semantic_value(check_binding(prims, attribute, written, written.described_as(dtype), custom))
    consumer = StageConsumer(frames, prims, attribute, written, usual if chosen is None else chosen, missing)
    return StageBinding(Ring(frames.adapter, rows, slots, consumer, frames.lock))


class StageConsumer:
    """Submits a ring's buffers to ovstage. Once the ring exists, this owns one reference to ``prims``."""

    waits_for_events = True
    is_in_world = False
    """Whether the next write resets the transform stack, so that the current values are the world matrices."""

    def __init__(
        self, frames: Frames, prims: Prims, attribute: str, written: ValueType, semantic: Any, missing: list[str]
    ) -> None:
        """``missing`` lists the prims that do not exist yet, which the first write creates."""
        self._frames, self._prims, self._attribute, self._written = frames, prims, attribute, written
        self._options = {"is_array": written.is_array, "semantic": semantic}
        self._to_make, self._edits_seen = missing, prims.edits
        # The rows whose lengths were last recorded in the shared Shapes; out of date if published is stale.
        self._noted_rows: Rows | None = None
        self._is_on_gpu = frames.adapter.memory.is_cuda  # a mocked GPU has a stream, but its buffers are on the host
        self.published = Published(frames.adapter.memory)
        self.published.is_stale = True
        self._download = functools.partial(
            self.published.download, frames.adapter, written.scalar.itemsize * written.lanes
        )
        self._ledger = frames.shared.ledgers[attribute]
        self._ledger.add_binding(self.published, prims.path_list)

    def __str__(self) -> str:
        return repr(self._attribute)

    def follow_scene(self) -> None:
        """Check the prims again if the scene was edited. Blocks in that case, and raises if one of them was removed."""
        if self._edits_seen != self._prims.edits:
            with HeldInterrupts():
                self._scene_changed()
            self._edits_seen = self._prims.edits

    def _scene_changed(self) -> None:
        # Check before writing: ovstage has no write mode that skips a missing prim, so a write would recreate it.
        advice = "It was removed after it was bound. Spawn it again, or close the binding and bind the rest."
        if self._to_make:
            with Prims.open(self._prims.stage, sorted({*self._prims.paths} - {*self._to_make})) as others:
                others.require_existing(advice)
        else:
            self._prims.require_existing(advice)

    def read(self, rows: Rows) -> HostValues:
        self.follow_scene()
        self._noted_rows = None
        with HeldInterrupts():
            return current_values(self._prims, self._attribute, self._written, rows, in_world=self.is_in_world)

    def catch_up(self) -> None:
        self._frames.wait_for_earlier_frames()

    def wait_for_writes(self) -> None:
        self._frames.wait_for_open_writes()

    def describe(self, rows: Rows, location: Location, previous: TensorTable | None) -> TensorTable:
        # ovstage cuts one tensor into equal rows by itself, which saves a descriptor and a copy for each prim.
        if rows.sizes is None or (isinstance(location, int) and rows.sizes.min() == rows.sizes.max()):
            runs: tuple[Any, Any] = [location], [rows.total]
        else:
            runs = rows.addresses(location), rows.sizes
        table = previous
        if table is None or table.count != len(runs[0]):
            table = TensorTable(len(runs[0]), rows.dtype, self._written, self._frames.adapter.memory)
        table.update(*runs)
        table.rows = rows
        return table

    def submit(self, description: TensorTable, stream: int | None, event: int | None) -> PendingOperation:
        self.follow_scene()
        fence = {"cuda_event": event} if event else {"cuda_stream": stream} if stream and self._is_on_gpu else {}
        tensors = description.tensors if description.count > 1 else description.tensors[0]
        try:
            operation = self._frames.write(self._prims.query, self._attribute, tensors, self._options | fence)
        except RuntimeError as error:
            if has_code(error, "WRITE_FLOOR_VIOLATION"):
                error.add_note(
                    f"The binding of {self} wrote at ordinal {self._frames.ordinal}, which is sealed. Either set "
                    "writer.ordinal above the stage's write floor, or make the StageWriter with no ordinal=."
                )
            elif has_code(error, "INVALID_ARGUMENT"):
                error.add_note(
                    f"The binding of {self} wrote {self._written.described_as(description.rows.dtype)} for each prim. "
                    "Its dtype, sizes= and semantic= must agree with what the stage holds."
                )
            raise
        write = UnsealedWrite(self._frames.ordinal, self.published, self._download)
        self._ledger.note_write(self._prims.path_list, write)
        self._to_make = []
        self._frames.shared.note_attribute(self._attribute)
        if self._attribute in SHAPE_ATTRIBUTES:
            self._note_shapes(description.rows)
        return operation

    def _note_shapes(self, rows: Rows) -> None:
        if rows is not self._noted_rows or self.published.is_stale or self._attribute in TOPOLOGIES.values():
            self._frames.shared.shapes.note_write(self._prims.paths, self._attribute, rows.sizes)
            self._noted_rows = rows

    def release(self) -> None:
        try:
            self._ledger.remove_binding(self.published, self._prims.path_list)
        finally:
            self.published.forget()
            self._prims.close()
