"""Contract checks of ovstage. Each check writes an attribute of its own, on the same two prims."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device._device import stream_handle
from ovrtx_device.stage._columns import read_columns
from ovrtx_device.testing.contract._checks import Checks, expect, late_stream, raises, transforms

_PATHS = ["/World/A", "/World/B"]


class StageScene:
    def __init__(self, ovstage: Any, device: wp.Device, stage: Any, paths: Any, query: Any) -> None:
        self.ovstage, self.device, self.stage, self.paths, self.query = ovstage, device, stage, paths, query
        self.ordinal = 1

    def write(self, attribute: str, tensors: Any, **options: Any) -> Any:
        options = {"ordinal": self.ordinal, "is_array": False, **options}
        return self.stage.write_attribute(self.query, attribute, tensors=tensors, **options)

    def seal(self) -> int:
        self.stage.advance_write_floor(self.ordinal).wait()
        self.ordinal += 1
        return self.ordinal - 1

    def read(self, attribute: str, ordinal: int | None = None) -> list[list[float]]:
        """Each prim's values, flat: the shapes that ovstage gives them depend on its release."""
        ordinal = self.seal() if ordinal is None else ordinal
        rows: dict[int, list[float]] = {}
        with read_columns(self.stage, self.query, self.paths.intern_token(attribute), ordinal) as columns:
            for column in columns:
                rows.update(zip(column.prims(), (values.tolist() for values in column.host_values()), strict=True))
        return [rows[index] for index in sorted(rows)]

    def tensor(self, values: Any, dtype: Any, lanes: int) -> Any:
        """Upload ``values``, wait for the upload, and return a ``DLTensor`` that describes them."""
        array = wp.array(values, dtype=dtype, device=self.device)
        wp.synchronize_device(self.device)
        return self.describe(array, lanes)

    def describe(self, array: wp.array, lanes: int) -> Any:
        bits = 8 * wp.types.type_size_in_bytes(array.dtype) // lanes
        return self.ovstage.make_dltensor(array, dtype=self.ovstage.DLDataType(2, bits, lanes))


@contextlib.contextmanager
def _scene(ovstage: Any, device: wp.Device) -> Iterator[StageScene]:
    with ovstage.Stage("contract") as stage, ovstage.PathDictionary(stage) as paths:
        path_list = paths.create_path_list_from_strings(_PATHS)
        query = stage.query_from_path_list(path_list)
        try:
            yield StageScene(ovstage, device, stage, paths, query)
        finally:
            query.release().wait()
            paths.destroy_path_list(path_list)


checks = Checks(_scene)


def _flat(x: float) -> Any:
    return transforms(x).reshape(2, 16).tolist()


@checks.anywhere
def matrices_are_written_as_sixteen_lanes(scene: StageScene) -> None:
    matrix = scene.ovstage.AttributeSemantic.MATRIX
    scene.write("omni:xform", scene.tensor(transforms(1), wp.mat44d, 16), semantic=matrix).wait()
    expect(scene.read("omni:xform"), _flat(1))


@checks.anywhere
def a_warp_array_is_accepted_without_a_descriptor(scene: StageScene) -> None:
    array = wp.array(transforms(2), dtype=wp.mat44d, device=scene.device)
    scene.write("bare", array, cuda_stream=stream_handle(scene.device)).wait()
    expect(scene.read("bare"), _flat(2))


@checks.anywhere
def an_array_attribute_takes_one_tensor_for_each_prim(scene: StageScene) -> None:
    rows = [scene.tensor(np.full((n, 3), n), wp.vec3f, 3) for n in (1, 2)]
    scene.write("points", rows, is_array=True, semantic=scene.ovstage.AttributeSemantic.POINT).wait()
    expect(scene.read("points"), [[1] * 3, [2] * 6])
    with raises(RuntimeError, "INVALID_ARGUMENT"):
        scene.write("points", rows + rows, is_array=True).wait()


@checks.anywhere
def one_tensor_for_an_array_attribute_is_cut_into_equal_rows(scene: StageScene) -> None:
    scene.write("cut", scene.tensor(np.arange(12).reshape(4, 3), wp.vec3f, 3), is_array=True).wait()
    expect(scene.read("cut"), [list(range(6)), list(range(6, 12))])


@checks.anywhere
def a_batch_writes_several_attributes(scene: StageScene) -> None:
    writes = [scene.ovstage.WriteDesc(f"batch{n}", np.array([n, n + 1], np.float32), is_array=False) for n in (1, 5)]
    scene.stage.write_attributes(scene.query, writes, scene.ordinal).wait()
    expect((scene.read("batch1"), scene.read("batch5")), ([[1], [2]], [[5], [6]]))


@checks.anywhere
def the_source_can_be_overwritten_once_the_wait_returns(scene: StageScene) -> None:
    array = wp.array(transforms(3), dtype=wp.mat44d, device=scene.device)
    scene.write("copied", scene.describe(array, 16), cuda_stream=stream_handle(scene.device)).wait()
    array.zero_()
    expect(scene.read("copied"), _flat(3))


@checks.anywhere
def a_second_wait_for_an_operation_raises(scene: StageScene) -> None:
    operation = scene.write("once", np.zeros(2, np.float32))
    operation.wait()
    with raises(RuntimeError, "already been waited"):
        operation.wait()


@checks.anywhere
def a_write_at_the_write_floor_is_refused_and_only_its_wait_gives_the_reason(scene: StageScene) -> None:
    operation = scene.write("late", np.zeros(2, np.float32), ordinal=scene.seal())
    expect(operation.ok, False)
    scene.seal()
    with raises(RuntimeError, "WRITE_FLOOR_VIOLATION"):
        operation.wait()


@checks.anywhere
def the_write_floor_never_goes_down(scene: StageScene) -> None:
    first, second = scene.seal(), scene.seal()
    scene.stage.advance_write_floor(first).wait()
    with raises(RuntimeError, "WRITE_FLOOR_VIOLATION"):
        scene.write("low", np.zeros(2, np.float32), ordinal=second).wait()


@checks.anywhere
def a_write_cannot_be_read_until_sealed_and_the_last_write_wins(scene: StageScene) -> None:
    for value in (1, 2):
        scene.write("sealed", np.full(2, value, np.float32)).wait()
    with raises(RuntimeError, "unsealed"):
        scene.read("sealed", scene.ordinal)
    expect(scene.read("sealed"), [[2], [2]])


@checks.anywhere
def a_wrong_row_count_or_a_changed_type_is_refused(scene: StageScene) -> None:
    scene.write("typed", np.ones((2, 3), np.float32)).wait()
    for wrong in (np.zeros((3, 3), np.float32), np.zeros((2, 4), np.float32), np.zeros((2, 3), np.float64)):
        with raises(RuntimeError, "INVALID_ARGUMENT"):
            scene.write("typed", wrong).wait()
    expect(scene.read("typed"), [[1] * 3] * 2)


@checks.anywhere
def a_strided_tensor_is_refused(scene: StageScene) -> None:
    with raises(RuntimeError, "NOT_SUPPORTED"):
        scene.write("strided", wp.zeros((2, 6), dtype=float, device="cpu")[:, ::2]).wait()


@checks.anywhere
def a_released_query_takes_no_writes(scene: StageScene) -> None:
    path_list = scene.paths.create_path_list_from_strings(_PATHS)
    query = scene.stage.query_from_path_list(path_list)
    query.release().wait()
    scene.paths.destroy_path_list(path_list)
    with raises(RuntimeError, "INVALID_HANDLE"):
        scene.stage.write_attribute(query, "gone", scene.ordinal, np.zeros(2, np.float32), is_array=False)


@checks.anywhere
def a_call_on_a_destroyed_stage_raises(scene: StageScene) -> None:
    stage = scene.ovstage.Stage("destroyed")
    stage.destroy()
    stage.destroy()
    with raises(RuntimeError, "destroyed"):
        stage.advance_write_floor(1).wait()


def _late_write(scene: StageScene, attribute: str, fence: Any, *, default: bool = False) -> None:
    fresh, source = (wp.array(transforms(x), dtype=wp.mat44d, device=scene.device) for x in (9, 4))
    # Make the DLTensor before the fill, because making it causes the default stream to wait for the current stream.
    tensor = scene.describe(source, 16)
    scene.write(attribute, tensor, cuda_stream=stream_handle(scene.device)).wait()  # set-up costs would hide a race
    scene.seal()
    with late_stream(scene.device, default=default) as hold_up:
        stream = hold_up()
        wp.copy(source, fresh)
        event = stream.record_event()
        scene.write(attribute, tensor, **fence(stream, event)).wait()
    expect(scene.read(attribute), _flat(9))


@checks.on_a_gpu
def a_write_waits_for_cuda_stream(scene: StageScene) -> None:
    _late_write(scene, "streamed", lambda stream, event: {"cuda_stream": stream.cuda_stream})


@checks.on_a_gpu
def a_write_waits_for_cuda_event(scene: StageScene) -> None:
    _late_write(scene, "evented", lambda stream, event: {"cuda_event": event.cuda_event})


@checks.on_a_gpu
def stream_one_is_the_default_stream(scene: StageScene) -> None:
    _late_write(scene, "defaulted", lambda stream, event: {"cuda_stream": 1}, default=True)
