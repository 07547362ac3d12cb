"""``StageWriter``, which binds and writes the attributes of an ovstage stage, and commits the writes as frames."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, TypeVar, overload

import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device._core.errors import BusyError, ClosedError, clean_up_after, close_after, run_all
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.ring_binding import ring_of
from ovrtx_device._core.rows import whole_number
from ovrtx_device._core.versions import imported_versions_problem
from ovrtx_device.stage._binding import StageBinding, make_binding
from ovrtx_device.stage._edits import allow_for_earlier_edits, watch_edits
from ovrtx_device.stage._finishing import finish_frame
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._host_writes import HostWriter
from ovrtx_device.stage._ovstage import LATEST, import_ovstage, require_stage
from ovrtx_device.stage._poses import PoseBinding, make_pose_binding
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._spawning import remove, spawn
from ovrtx_device.typing import _Numbers, _QuaternionOrder, _Sizes, _Stage

_Binding = TypeVar("_Binding", bound=StageBinding)


def stage_config(device: wp.Device) -> Any:
    """The ``ovstage.StageConfig`` that commits fastest from ``device``: on a GPU, world matrices are computed there.

    ovstage keeps one configuration for the whole process, so give every stage the same.

    Raises:
        TypeError: ``device`` is not a resolved Warp device.

    Example:
        >>> import ovstage
        >>> from ovrtx_device import resolve_device
        >>> from ovrtx_device.stage import stage_config
        >>> ovstage.Stage("scene", stage_config(resolve_device("cpu"))).destroy()
    """
    is_cuda, ovstage = adapt(device).is_cuda, import_ovstage()
    if not is_cuda:
        return ovstage.StageConfig()  # the CPU hierarchy model, unless a live stage has already set another
    model = ovstage.HierarchyComputationModel.GPU_INCREMENTAL
    return ovstage.StageConfig(runtime_default_hierarchy_computation_model=model)


class StageWriter:
    """Writes frames from ``device`` into an ``ovstage.Stage``, which it does not own. A context manager.

    Its bindings are updated when the scene is edited, also by your own calls to ovstage. To detect those edits, the
    first writer of a stage wraps the mutating methods of that one stage object.

    Args:
        stage: The stage. Close the writer before you destroy it.
        device: The resolved Warp device.
        ordinal: The ordinal of the first frame, if your application owns the ordinals. It must be above the stage's
            write floor. By default the writer stays above the floor, whoever moves it.

    Raises:
        TypeError: ``stage`` is not an ``ovstage.Stage``, or ``device`` is not resolved.
        RuntimeError: The imported releases of ovrtx and ovstage are known to draw wrong frames together.

    Example:
        >>> import ovstage, warp as wp
        >>> from ovrtx_device import resolve_device, write_attribute_from_warp
        >>> from ovrtx_device.stage import StageWriter, read_attribute
        >>> device = resolve_device("cpu")
        >>> with ovstage.Stage("scene") as stage, StageWriter(stage, device) as writer:
        ...     _ = ovstage.population.open_usd_from_string(stage, '#usda 1.0\\ndef Cube "Box" {}', writer.ordinal)
        ...     box, size = writer.bind_poses(["/Box"]), writer.bind(["/Box"], "size", wp.float64)
        ...     box.write(wp.array([[1, 2, 3, 0, 0, 0, 1]], dtype=wp.transform, device=device))
        ...     write_attribute_from_warp(size, wp.ones(1, wp.float64, device), device)
        ...     writer.set(["/Box"], "primvars:displayColor", (1, 0, 0))
        ...     writer.commit()
        ...     read_attribute(stage, ["/Box"], "omni:fabric:worldMatrix", device).numpy()[0, 3].tolist()
        1
        [1.0, 2.0, 3.0, 1.0]
    """

    def __init__(self, stage: _Stage, device: wp.Device, ordinal: int | None = None) -> None:
        adapter = adapt(device)
        require_stage(stage)
        if problem := imported_versions_problem(on_gpu=adapter.is_cuda):
            raise RuntimeError(problem)
        self._frames = frames = Frames(stage, adapter)
        with frames.lock:
            watch_edits(stage)
        self._host_writer = HostWriter(frames)
        # A ring outlives its dropped binding until its last write is done.
        self._rings: dict[Ring, weakref.ref[StageBinding]] = {}
        self._device, self._lock, self._closed = device, frames.lock, False
        if ordinal is not None:
            self.ordinal = ordinal

    @property
    def ordinal(self) -> int:
        """The ordinal that writes get now, and the one to load or edit the scene at.

        By default the writer stays above the write floor, so reading this queries the floor, which waits for the
        stage's queued work. Set this in each frame if your application owns the ordinals: the writer then stops
        following the floor.
        """
        with self._lock:
            if self._closed or self._frames.adapter.is_capturing:
                return self._frames.ordinal
            return self._frames.open_ordinal()

    @ordinal.setter
    def ordinal(self, ordinal: int) -> None:
        with self._lock:
            self._frames.ordinal = whole_number(ordinal, "the ordinal", most=LATEST - 1)
            self._frames.follows_floor = False

    def bind(
        self,
        paths: Iterable[str],
        attribute: str,
        dtype: type,
        sizes: _Sizes | None = None,
        *,
        semantic: int | str | None = None,
        slots: int = 2,
        must_exist: bool | None = None,
        custom: bool = False,
    ) -> StageBinding:
        """Bind one attribute of some prims, for ``map_attribute_for_warp_writes`` or ``write_attribute_from_warp``.

        Allocates the binding's buffers on the writer's device. They live until the binding is closed or dropped, or the
        writer is closed. The first write creates the attribute if the prims lack it, and no write recreates a prim
        that has been removed. Blocks to compare the attribute with what the stage holds.

        Args:
            paths: Absolute prim paths, each once, in the order of your data.
            attribute: The attribute's name, such as ``"omni:xform"``.
            dtype: The Warp type of one value: ``wp.mat44d`` for transforms, ``wp.vec3f`` for points.
            sizes: For an array attribute, the length of each prim's array. It is mapped as one flat array.
            semantic: An ``ovstage.AttributeSemantic`` or its name. By default it follows from the attribute's name.
            slots: How many buffers to rotate.
            must_exist: ``True`` raises for a prim that the stage lacks, and with ``False`` the first write creates it.
                By default, a missing prim raises if the stage has a USD scene, and is created if not.
            custom: Pass ``True`` to create an attribute whose name looks like a misspelling of a known one.

        Raises:
            TypeError: ovstage cannot store ``dtype``, or the stage or USD has the attribute as another type.
            ValueError: A path is not a prim path, is repeated or is missing. Or writing the attribute would do
                nothing, because it is an ``xformOp`` or looks misspelled.
            ClosedError: The writer is closed.
        """
        return self._bind(paths, make_binding, attribute, dtype, sizes, semantic, slots, must_exist, custom)

    def bind_poses(
        self,
        paths: Iterable[str],
        *,
        indices: _Numbers | None = None,
        scales: _Numbers | float | Literal["physics"] | None = None,
        quaternion_order: _QuaternionOrder = "xyzw",
        origins: _Numbers | None = None,
        offsets: _Numbers | None = None,
    ) -> PoseBinding:
        """Bind the transforms of some prims to a simulator's world poses, which the result's ``write`` publishes.

        The first write also resets the prims' transform stack, so that their parents no longer move them. The arrays
        are copied now, from the host or a GPU, and may have any leading shape, such as ``(worlds, bodies)``. Blocks to
        read the stage.

        Args:
            paths: Absolute paths of prims that the stage has, each once.
            indices: For each prim, the index of its pose, or -1 to leave it out of the binding. By default, the prim's
                own index in ``paths``.
            scales: One number for all, or one or three for each prim. By default, the world scale and shear that
                each has, which are read again after an edit of the scene. ``"physics"`` is the same, and also accepts a
                mirrored prim, as USD's physics parser does: with a negative scale along all three axes.
            quaternion_order: ``"wxyz"`` if the quaternions of the poses and of ``offsets`` have w first. MuJoCo Warp's
                do, although their type is ``wp.quat``.
            origins: A position for each prim, which is added to its pose: for worlds that all lie at the origin.
            offsets: A fixed pose relative to the simulator's pose, as 7 numbers, such as a camera's mount. One for
                all, or one for each prim.

        Raises:
            ValueError: A prim is missing, an index is below -1, or the lengths do not agree. Or there are no
                ``scales``, and a prim is mirrored or its matrix is not finite.
            RuntimeError: The scales cannot be read, because the prims are new in the open frame. Commit first.
            ClosedError: The writer is closed.
        """
        given = {"indices": indices, "scales": scales, "origins": origins, "offsets": offsets}
        return self._bind(paths, make_pose_binding, quaternion_order, given)

    @overload
    def set(self, paths: Iterable[str], attribute: str, value: object, *, custom: bool = False) -> None: ...

    @overload
    def set(
        self, paths: Iterable[str], attribute: str, *, each: Iterable[Any] | _Numbers, custom: bool = False
    ) -> None: ...

    def set(
        self, paths: Iterable[str], attribute: str, value: object = None, *, each: object = None, custom: bool = False
    ) -> None:
        """Write values from the host in the open frame, whatever the device: for set-up and occasional changes.

        The values are copied, and converted to the type that the stage has for the attribute. It does not wait for the
        write. It reads the stage the first time that it sets an attribute of these paths, and after a scene edit.

        Args:
            paths: Absolute paths of prims that the stage has, each once.
            attribute: The attribute's name, such as ``"visibility"`` or ``"focalLength"``.
            value: One value for all the prims: a number, a bool, a tuple, an array, a token, a string, an asset path,
                or the paths of a relationship's targets.
            each: In place of ``value``, a list with one value for each prim.
            custom: Pass ``True`` to create an attribute whose name looks like a misspelling of a known one.

        Raises:
            TypeError: A value is of the wrong kind, such as text for a number. Nothing is written.
            ValueError: A prim is missing, the name looks misspelled, or a value does not fit. Nothing is written.
            ClosedError: The writer is closed.
        """
        if (value is None) == (each is None):
            raise TypeError("set needs either one value for all the prims, or each= with one value for each.")
        with self._lock, HeldInterrupts():
            self._require_open()
            self._host_writer.set(
                paths, attribute, each if value is None else value, is_each=value is None, custom=custom
            )

    def spawn(self, paths: Iterable[str], usd: str | os.PathLike[str]) -> None:
        """Put a copy of the default prim of some USD at each path, in the open frame. Nothing else changes.

        It works under a cloned prim too. Commit before you call ``bind_poses`` on the new prims with no ``scales``.
        Blocks. Like ``apply_usd_changes``, it also applies any pending USD edits of your own.

        Args:
            paths: Absolute paths that have no prim yet, and whose parents exist.
            usd: The path of a USD file, or USDA text.

        Raises:
            ValueError: The file is missing, it is not USD, it has no default prim, a path is taken, or a parent is
                missing. The stage is unchanged.
            ClosedError: The writer is closed.
        """
        with self._lock, HeldInterrupts():
            self._require_open()
            spawn(self._frames, paths, usd)

    def remove(self, paths: Iterable[str]) -> None:
        """Remove these prims, and everything below them, in the open frame. Blocks.

        A binding of a removed prim raises at each write, until the prim is spawned again. Other bindings still work.

        Raises:
            ValueError: A prim is missing. Nothing is removed.
            ClosedError: The writer is closed.
        """
        with self._lock, HeldInterrupts():
            self._require_open()
            remove(self._frames, paths)

    def commit(self, *, wait: bool = True) -> int:
        """Seal the frame, and return its ordinal for ``renderer.step(..., ordinal=)``.

        World matrices and visibility are then current. If someone else has sealed the ordinal, a writer that follows
        the floor seals a higher one.

        Args:
            wait: Block until the stage holds the frame. ``False`` waits only for the previous frame, so that
                ovstage's work overlaps with yours. Call ``flush`` before you render or read such a frame.

        Raises:
            RuntimeError: A write failed, in this frame or in an earlier one that was not waited for. This frame is
                then still open: write again what is missing, and commit again. Or you chose the ordinal, and it is
                sealed already.
            ValueError: A mesh has fewer points than its faces index, or an instancer's arrays differ in length. The
                frame is still open, so you can complete it.
            IndexError: A ``poses_to_matrices`` on this device had an index out of range. The frame is still open.
            BusyError: A binding is still mapped.
        """
        with self._lock:
            self._require_idle()
            finish_frame(self._frames, is_commit=True)
            sealed = self._frames.commit(wait)
            self._free_dropped_bindings()
            return sealed

    def flush(self) -> None:
        """Block until the stage has finished every write and commit so far, and raise if one failed. Seals nothing.

        For an application that seals frames by itself, this brings bounds, normals, world matrices and visibility up
        to date as ``commit`` does. It does not compare the lengths of arrays, since the frame may be incomplete.
        """
        with self._lock:
            self._require_idle()
            finish_frame(self._frames, is_commit=False)
            self._frames.flush()
            self._free_dropped_bindings()

    def close(self) -> None:
        """Wait for everything in flight and close every binding. Seals nothing, and can be repeated.

        Raises:
            RuntimeError: A write or a commit failed and nothing has reported it yet. Everything is released anyway.
        """
        with self._lock:
            if not self._closed:
                self._frames.adapter.begin_hand_off()
            self._closed = True
            waits = [operation.wait for operation in self._frames.pending_operations()]
            run_all([*waits, *(ring.close for ring in self._rings), self._host_writer.close])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def __repr__(self) -> str:
        return f"<StageWriter on {self._device}, {'closed' if self._closed else f'at ordinal {self._frames.ordinal}'}>"

    def _bind(self, paths: Iterable[str], make: Callable[..., _Binding], *arguments: Any) -> _Binding:
        with self._lock, HeldInterrupts():
            self._require_open()
            prims = Prims.open(self._frames.stage, paths)
            try:
                self._free_dropped_bindings(wait=True)
                binding = make(self._frames, prims, *arguments)
            except BaseException as error:
                clean_up_after(error, prims.close)
                raise
            self._rings[ring_of(binding)] = weakref.ref(binding)
            return binding

    def _free_dropped_bindings(self, *, wait: bool = False) -> None:
        """Free the buffers of the bindings that were garbage collected.

        A finalizer cannot do this: it could run in the middle of a call on the stage, or swallow Ctrl-C.
        """
        for ring in [ring for ring, binding in self._rings.items() if ring.is_freed or binding() is None]:
            for operation in ring.pending_operations() if wait else ():
                operation.wait_without_raising()
            ring.free_if_idle()
            if ring.is_freed:
                del self._rings[ring]

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError("This StageWriter is closed. Make a new one.")
        self._frames.adapter.begin_hand_off()
        if self._frames.shared.may_have_earlier_edits:
            with HeldInterrupts():
                allow_for_earlier_edits(self._frames.stage)

    def _require_idle(self) -> None:
        self._require_open()
        for ring in self._rings:
            if ring.is_mapped:
                raise BusyError(
                    f"The binding of {ring} is still mapped, here or in another thread. Leave its `with` block first."
                )
