"""The order in which a writer waits for its operations, and where a late failure surfaces."""

import contextlib
from unittest import mock

import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes
from ovrtx_device.stage import StageWriter, _frames, read_attribute
from ovrtx_device.testing import ovrtx_doubles
from tests.stage.scenes import CUBES, ROOM, load, numbers
from tests.stand_ins import gpu

pytestmark = pytest.mark.ovstage


@pytest.fixture
def doubles():
    with ovrtx_doubles() as doubles:
        yield doubles


@pytest.fixture
def stage(doubles):
    with doubles.ovstage.Stage("test") as stage:
        yield stage


@pytest.fixture
def device(cpu):
    return cpu


@contextlib.contextmanager
def steps_of(ovstage):
    """Lists each write and seal, and each wait for one."""
    steps, names = [], {}

    def start(method, verb):
        def call(stage, *arguments, **options):
            operation = method(stage, *arguments, **options)
            if ordinal := options["ordinal"]:  # 0 is the writer's marker
                steps.append(names.setdefault(operation, f"{verb} {ordinal}"))
            return operation

        return call

    def wait(operation, *arguments, real=ovstage.Operation.wait):
        steps.extend([f"wait for {names[operation]}"] if operation in names else [])
        return real(operation, *arguments)

    with (
        mock.patch.object(ovstage.Stage, "write_attribute", start(ovstage.Stage.write_attribute, "write")),
        mock.patch.object(ovstage.Stage, "advance_write_floor", start(ovstage.Stage.advance_write_floor, "seal")),
        mock.patch.object(ovstage.Operation, "wait", wait),
    ):
        yield steps


def publish(binding, device):
    with map_attribute_for_warp_writes(binding, device) as values:
        values.zero_()


@pytest.mark.parametrize("source", ["a binding", "the host"])
def test_a_frames_first_write_waits_for_the_last_frames_writes_but_not_for_its_seal(source, doubles, room, cpu):
    binding = room.bind(CUBES, "size", wp.float64, slots=4)
    with steps_of(doubles.ovstage) as steps:
        for _ in range(2):
            publish(binding, cpu) if source == "a binding" else room.set(CUBES, "size", 1.0)
            room.commit(wait=False)
    assert steps == ["write 2", "seal 2", "wait for write 2", "write 3", "wait for seal 2", "seal 3"]


@pytest.mark.parametrize("failing", ["Stage.write_attribute", "Stage.advance_write_floor"])
@pytest.mark.parametrize("surfaces_at", ["commit", "flush", "close"])
def test_a_pipelined_failure_is_raised_once(failing, surfaces_at, doubles, writer, cpu):
    doubles.fail_next(failing, RuntimeError("late"), on_wait=True)
    publish(writer.bind(["/a"], "omni:xform", wp.mat44d), cpu)
    assert writer.commit(wait=False) == 1
    released = len(doubles.calls("Query.release"))
    with pytest.raises(RuntimeError, match="late"):
        getattr(writer, surfaces_at)()
    assert writer.ordinal == 2
    writer.close()
    assert len(doubles.calls("Query.release")) == released + 1


def test_a_write_that_fails_late_leaves_its_frame_open(doubles, writer, cpu):
    doubles.fail_next("Stage.write_attribute", RuntimeError("late"), on_wait=True)
    publish(writer.bind(["/a"], "omni:xform", wp.mat44d), cpu)
    with pytest.raises(RuntimeError, match="late"):
        writer.commit()
    assert doubles.calls("Stage.advance_write_floor") == []
    assert writer.commit() == 1


def test_a_reset_of_the_transform_stack_that_failed_is_sent_again(doubles, room):
    binding, poses = room.bind_poses(CUBES), wp.zeros(2, wp.transform, "cpu")
    before = len(doubles.calls("Stage.write_attribute"))
    doubles.fail_next("Stage.write_attribute", RuntimeError("late"), on_wait=True)
    with pytest.raises(RuntimeError, match="late"):
        binding.write(poses)
    binding.write(poses)
    written = [call.arguments["attribute"] for call in doubles.calls("Stage.write_attribute")[before:]]
    assert written == [*["omni:resetXformStack"] * 2, "omni:xform"]


def test_a_refresh_of_visibility_that_failed_is_sent_again(doubles, room, stage):
    room.set(["/Room"], "visibility", "invisible")
    doubles.fail_next("Stage.write_attribute", RuntimeError("lost"))
    with pytest.raises(RuntimeError, match="lost"):
        room.commit()
    assert room.commit() == 2
    assert numbers(stage, CUBES, "_worldVisibility") == [[False], [False]]


def test_an_evicted_query_is_released_only_after_its_write_finishes(doubles, stage, writer, monkeypatch):
    load(stage, writer, ROOM)
    monkeypatch.setattr("ovrtx_device.stage._host_writes._MOST_SELECTIONS", 1)
    release = doubles.ovstage.Query.release
    with steps_of(doubles.ovstage) as steps:
        writer.set(CUBES[:1], "size", 1.0)
        with mock.patch.object(doubles.ovstage.Query, "release", lambda q: steps.append("release") or release(q)):
            writer.set(CUBES[1:], "size", 1.0)
    assert steps[:3] == ["write 2", "wait for write 2", "release"]


def test_closing_releases_the_query_and_then_its_paths(doubles, writer, cpu):
    publish(binding := writer.bind(["/a"], "omni:xform", wp.mat44d), cpu)
    writer.commit()
    before = len(doubles.calls())
    binding.close()
    closing = [call.name for call in doubles.calls()[before:]]
    assert closing == ["Query.release", "Operation.wait", "PathDictionary.destroy_path_list", "PathDictionary.destroy"]


def test_a_frame_that_is_never_committed_keeps_few_operations(writer, cpu, monkeypatch):
    monkeypatch.setattr(_frames, "_MOST_OPEN_WRITES", 4)
    binding = writer.bind(["/a"], "mass", float)
    for _ in range(20):
        publish(binding, cpu)
    assert len(writer._frames.pending_operations()) <= 4


@pytest.mark.parametrize("has_spec", [False, True])
def test_a_mocked_stage_is_refused_with_advice_to_use_a_real_one(has_spec, doubles, cpu):
    mocked = mock.MagicMock(spec=doubles.ovstage.Stage if has_spec else None)
    for use in (
        lambda: StageWriter(mocked, cpu),
        lambda: read_attribute(mocked, ["/a"], "size", cpu),
        lambda: doubles.ovrtx.Renderer().attach_ovstage(mocked),
    ):
        with pytest.raises(TypeError, match=r"found MagicMock\. In a test, use a real stage"):
            use()


def test_a_mocked_device_writes_to_a_real_stage(doubles, stage):
    device = gpu()
    with StageWriter(stage, device) as writer:
        with map_attribute_for_warp_writes(writer.bind(["/a"], "mass", float), device) as masses:
            masses.fill_(3.0)
        writer.commit()
    assert doubles.committed("/a", "mass") == 3
