"""Writing to ovstage, the scene store that replaces ovrtx's own bindings."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterable
from typing import Any, Self

import warp as wp

from ovrtx_device._arrays import SCALARS, element, name_of
from ovrtx_device._device import begin_hand_off, is_cuda, require_resolved
from ovrtx_device._errors import clean_up_after, run_all
from ovrtx_device._in_flight import StageTicket, Ticket, enrol, wait_for_all, when_dropped
from ovrtx_device._prim_paths import checked_paths, require_existing
from ovrtx_device._ring import Ring, close_after
from ovrtx_device._rows import Row, Rows, whole_number

__all__ = ["StageBinding", "StageWriter", "stage_config"]

# The roles that ovstage gives these attributes when it loads USD. A column's role cannot change, and NONE matches
# any, so the rest (`normals` too, which is loaded with none) are left without.
_SEMANTICS = {
    "omni:xform": "MATRIX",
    "points": "POINT",
    "positions": "POINT",
    "orientations": "QUATERNION",
    "primvars:displayColor": "COLOR",
    "primvars:st": "TEXTURE_COORDINATE",
}
_CODES = {scalar: code for code, scalar in SCALARS.items()}
_LAST_ORDINAL = 2**63 - 2


def stage_config(device: wp.Device) -> Any:
    """The ``ovstage.StageConfig`` that commits fastest from ``device``: on a GPU, world matrices are computed there.

    ovstage keeps one configuration for the whole process, so give every stage the same.
    """
    require_resolved(device)
    ovstage = _ovstage()
    if not is_cuda(device):
        return ovstage.StageConfig()  # the CPU model, unless a live stage has chosen already
    model = ovstage.HierarchyComputationModel.GPU_INCREMENTAL
    return ovstage.StageConfig(runtime_default_hierarchy_computation_model=model)


class StageWriter:
    """Writes frames from ``device`` into an ``ovstage.Stage``, which stays yours. A context manager.

    Args:
        stage: The stage. Close the writer before you destroy it.
        device: The resolved Warp device.
        ordinal: The ordinal of the first frame. It must be above the stage's write floor: 2, if you loaded the scene
            at 1.
    """

    def __init__(self, stage: Any, device: wp.Device, ordinal: int = 1) -> None:
        require_resolved(device)
        if not hasattr(stage, "write_attribute"):
            raise TypeError(f"Expected an ovstage.Stage, found {type(stage).__name__}.")
        self._stage, self._device = stage, device
        self._lock = threading.RLock()
        self._closed = False
        self._bindings: list[StageBinding] = []
        self._sealing: list[Ticket] = []  # the writes and the seal of a commit that was not waited for
        self._written_at: int | None = None
        self.ordinal = ordinal
        enrol(device, self)
        when_dropped(self, device, functools.partial(wait_for_all, self._sealing))

    @property
    def ordinal(self) -> int:
        """The ordinal that writes get now. Set it each frame if your application owns the ordinals."""
        return self._ordinal

    @ordinal.setter
    def ordinal(self, ordinal: int) -> None:
        with self._lock:
            self._ordinal = whole_number(ordinal, "the ordinal", most=_LAST_ORDINAL)

    def bind(
        self,
        paths: Iterable[str],
        attribute: str,
        dtype: Any,
        sizes: Iterable[int] | None = None,
        *,
        semantic: int | str | None = None,
        slots: int = 2,
        must_exist: bool = False,
    ) -> StageBinding:
        """Bind one attribute of some prims, for ``map_attribute_for_warp_writes`` or ``write_attribute_from_warp``.

        Allocates the binding's buffers on the writer's device. They live until the binding or the writer is closed.
        The first write creates any prim or attribute that the stage lacks.

        Args:
            paths: Absolute prim paths, each once, in the order of your data.
            attribute: Its name, such as ``"omni:xform"``.
            dtype: The Warp type of one value: ``wp.mat44d`` for transforms, ``wp.vec3f`` for points.
            sizes: For an array attribute, the length of each prim's array. It is mapped as one flat array.
            semantic: An ``ovstage.AttributeSemantic`` or its name. By default it follows from the attribute's name.
            slots: How many buffers to rotate.
            must_exist: Refuse a path that the stage does not have now, which catches a mistyped one.
        """
        with self._lock:
            self._require_open()
            binding = StageBinding(self, checked_paths(paths), attribute, dtype, sizes, semantic, slots, must_exist)
            self._bindings.append(binding)
            return binding

    def commit(self, *, wait: bool = True) -> int:
        """Seal the frame, and return its ordinal for ``renderer.step(..., ordinal=)``.

        Args:
            wait: Block until the stage holds the frame. ``False`` waits only for the frame before, so that ovstage
                works while you do. Call ``flush`` before you render or read such a frame.

        Raises:
            RuntimeError: A write failed, in this frame or in an earlier one that was not waited for. This frame is
                then still open: write again what is missing, and commit again.
        """
        with self._lock:
            self._require_idle()
            earlier, writes = self._sealing, self._writes()
            wait_for_all(earlier + writes if wait else earlier)
            sealed = self._ordinal
            self._ordinal += 1  # first, so that no interruption leaves it at or below the floor
            seal = StageTicket(self._stage.advance_write_floor(sealed), self._stage)
            self._sealing[:] = [*writes, seal]
            if wait:
                seal.wait()
            return sealed

    def flush(self) -> None:
        """Block until the stage has taken every write and commit so far, and raise if one failed. Seals nothing."""
        with self._lock:
            self._require_idle()
            wait_for_all(self._sealing + self._writes())

    def close(self) -> None:
        """Wait for everything in flight and close every binding. Seals nothing, and can be repeated.

        Raises:
            RuntimeError: A write or a commit failed and nothing has reported it yet. Everything is released anyway.
        """
        with self._lock:
            if not self._closed:
                begin_hand_off(self._device)
            self._closed = True
            run_all([*(ticket.wait for ticket in self._sealing), *(binding.close for binding in self._bindings)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def __repr__(self) -> str:
        return f"<StageWriter on {self._device}, {'closed' if self._closed else f'at ordinal {self._ordinal}'}>"

    def _tickets(self) -> list[Ticket]:
        return self._sealing.copy()

    def _writes(self) -> list[Ticket]:
        return [ticket for binding in self._bindings for ticket in binding._tickets()]

    def _ordinal_to_write(self) -> int:
        """ovstage may run writes of different ordinals in any order, so a frame's first waits for the last frame's."""
        if self._written_at != self._ordinal:
            for ticket in self._writes():
                ticket.finish()
            self._written_at = self._ordinal
        return self._ordinal

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("Expected an open StageWriter, found it closed. Make a new one.")
        begin_hand_off(self._device)

    def _require_idle(self) -> None:
        self._require_open()
        for binding in self._bindings:
            if binding._filling:
                raise RuntimeError(
                    f"Expected the frame's writes to be over, found {binding!r} still mapped, here or in another "
                    "thread. Leave its `with` block first."
                )


class StageBinding(Ring):
    """One attribute of some prims, with kept buffers. ``StageWriter.bind`` makes it."""

    def __init__(
        self,
        writer: StageWriter,
        paths: list[str],
        attribute: str,
        dtype: Any,
        sizes: Iterable[int] | None,
        semantic: int | str | None,
        slots: int,
        must_exist: bool,
    ) -> None:
        if not isinstance(attribute, str) or not attribute or "\0" in attribute:
            raise ValueError(f"Expected an attribute name such as 'omni:xform', found {attribute!r}.")
        rows = Rows(dtype, len(paths), sizes)
        scalar, inner = element(dtype)
        if attribute == "omni:xform" and ((scalar, inner) != (wp.float64, (4, 4)) or sizes is not None):
            found = name_of(dtype) if sizes is None else "sizes="
            raise TypeError(f"Expected one wp.mat44d a prim for omni:xform, found {found}.")
        if attribute == "points" and sizes is None:
            raise TypeError("Expected sizes= for points, an array attribute: the number of points of each prim.")
        if math.prod(inner) > 255:
            raise ValueError(f"Expected at most 255 components in a value, ovstage's limit; found {name_of(dtype)}.")
        ovstage = _ovstage()
        self._writer, self._attribute = writer, attribute
        self._options = {"is_array": sizes is not None, "semantic": _semantic(attribute, semantic)}
        self._value_type = ovstage.DLDataType(*_CODES[scalar], math.prod(inner))
        self._make_dltensor = ovstage.make_dltensor
        self._releases: list[Any] = []
        super().__init__(writer._device, rows, slots, writer._lock)
        try:
            dictionary = ovstage.PathDictionary(writer._stage)
            self._releases.append(dictionary.destroy)
            path_list = dictionary.create_path_list_from_strings(paths)
            self._releases.append(lambda: dictionary.destroy_path_list(path_list))
            self._query = query = writer._stage.query_from_path_list(path_list)
            self._releases.append(lambda: query.release().wait())
            if must_exist and paths:
                require_existing(ovstage, writer._stage, dictionary, query, paths)
        except BaseException as error:
            clean_up_after(error, self._release)
            raise

    def __repr__(self) -> str:
        return f"<StageBinding of {self._attribute!r} on {self._rows.count} prims, on {self._device}>"

    def _describe(self, rows: list[Row], whole: Row | None) -> Any:
        # ovstage cuts one tensor into equal rows by itself, which saves a descriptor and a copy for each prim.
        if whole is not None and len(set(self._rows.sizes or ())) <= 1:
            return self._tensor(whole)
        return [self._tensor(row) for row in (rows if whole is None else self._rows.split(whole[0]))]

    def _tensor(self, row: Row) -> Any:
        return self._make_dltensor(self._rows.view(row, self._device), dtype=self._value_type)

    def _submit(self, described: Any, stream: int | None) -> Ticket:
        writer = self._writer
        options = self._options if stream is None else {**self._options, "cuda_stream": stream}
        operation = writer._stage.write_attribute(
            self._query, self._attribute, ordinal=writer._ordinal_to_write(), tensors=described, **options
        )
        if getattr(operation, "ok", True) is False:  # refused at the door, though only a wait says why
            try:
                operation.wait()
            except RuntimeError as error:
                error.add_note(
                    f"{self!r} wrote {name_of(self._rows.dtype)} at ordinal {writer._ordinal}. The ordinal must be "
                    "above the stage's write floor (set writer.ordinal), and dtype, sizes= and semantic= must agree "
                    "with what the stage holds."
                )
                raise
        return StageTicket(operation, writer._stage)

    def _release(self) -> None:
        with contextlib.suppress(ValueError):
            self._writer._bindings.remove(self)
        run_all(lambda: _unless_destroyed(self._releases.pop()) for _ in range(len(self._releases)))


def _ovstage() -> Any:
    try:
        import ovstage
    except ModuleNotFoundError as error:
        if error.name == "ovstage":
            error.add_note("ovrtx_device.stage needs it: pip install ovstage")
        raise
    return ovstage


def _unless_destroyed(release: Any) -> None:
    try:
        release()
    except RuntimeError as error:
        if "destroyed" not in str(error):  # a stage takes its handles with it
            raise


def _semantic(attribute: str, semantic: int | str | None) -> Any:
    known = _ovstage().AttributeSemantic
    if semantic is None:
        return getattr(known, _SEMANTICS.get(attribute, "NONE"))
    if not isinstance(semantic, str):
        whole_number(semantic, "semantic")
        return semantic
    if not hasattr(known, name := semantic.strip().upper()):
        raise ValueError(f"Expected a semantic out of {', '.join(known.__members__)}; found {semantic!r}.")
    return getattr(known, name)
