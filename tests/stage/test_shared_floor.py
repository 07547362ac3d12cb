"""A writer on a real stage whose write floor someone else moves."""

import pytest
import warp as wp

from ovrtx_device import write_attribute_from_warp
from ovrtx_device.stage import StageWriter
from tests.processes import python, story
from tests.stage.scenes import CUBES, ROOM, numbers
from tests.support import PATHS, needs

pytestmark = pytest.mark.ovstage


def write(binding, value):
    write_attribute_from_warp(binding, wp.full(3, float(value)), wp.get_device(), wait=False)


def test_the_writer_moves_above_a_scene_that_the_application_loaded_and_sealed(writer, stage):
    import ovstage

    for ordinal in (4, 9):
        ovstage.population.open_usd_from_string(stage, ROOM, ordinal=ordinal)
        stage.advance_write_floor(ordinal).wait()
        writer.set(CUBES, "size", ordinal)
        assert writer.commit() == ordinal + 1
        assert numbers(stage, CUBES, "size") == [[ordinal]] * 2
    stage.advance_write_floor(20).wait()
    assert writer.ordinal == 21


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("when", ["before the write", "after the write", "with no write"])
def test_commit_returns_an_ordinal_above_the_floor(when, wait, writer, stage):
    binding = writer.bind(PATHS, "mine", float)
    write(binding, 1)
    writer.commit()
    if when == "after the write":
        write(binding, 2)
    stage.advance_write_floor(10).wait()
    if when == "before the write":
        write(binding, 2)
    assert writer.commit(wait=wait) == 11
    writer.flush()
    assert numbers(stage, PATHS, "mine") == [[1 if when == "with no write" else 2]] * 3


def test_commit_skips_the_writers_ordinal_if_the_application_sealed_it(writer, stage):
    binding = writer.bind(PATHS, "mine", float)
    for frame in range(3):
        write(binding, frame)
        theirs = writer.ordinal
        stage.advance_write_floor(theirs).wait()
        assert writer.commit() == theirs + 1


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("they_wait", [True, False])
@pytest.mark.parametrize("written", [True, False])
def test_commit_detects_the_first_outside_seal_of_the_open_ordinal(written, they_wait, wait, writer, stage):
    binding = writer.bind(PATHS, "mine", float)
    write(binding, 1)
    assert writer.commit(wait=wait) == 1
    if written:
        write(binding, 2)
    theirs = stage.advance_write_floor(2)
    if they_wait:
        theirs.wait()
    assert writer.commit(wait=wait) == 3
    writer.flush()
    assert numbers(stage, PATHS, "mine") == [[1 + written]] * 3
    if not they_wait:
        theirs.wait()


def test_commit_stays_above_repeated_outside_seals_in_the_middle_of_frames(writer, stage):
    binding, ordinal = writer.bind(PATHS, "mine", float), 0
    for ahead in (5, 1, 1, 1):
        write(binding, ahead)
        stage.advance_write_floor(theirs := ordinal + ahead).wait()
        ordinal = writer.commit()
        assert ordinal == theirs + 1


def test_a_write_that_fails_behind_a_queued_seal_raises_and_the_next_commit_recovers(writer, stage, mocker):
    """ovstage accepts such a write while the seal is still queued, and fails it later."""
    import ovstage

    binding, late = writer.bind(PATHS, "mine", float), mocker.Mock(op_id=None)
    late.wait.side_effect = ovstage.OvstageError(ovstage.ErrorCode.OP_FAILED, "write floor violation")
    stage.advance_write_floor(1).wait()
    mocker.patch.object(stage, "write_attribute", return_value=late)
    write(binding, 1)
    with pytest.raises(RuntimeError, match="write floor"):
        writer.commit()
    assert writer.commit() == 2


def test_a_later_set_may_raise_the_failure_of_a_write_behind_a_queued_seal(writer, stage, mocker):
    import ovstage

    write(writer.bind(PATHS, "mine", float), 1)
    writer.commit()
    writer.set(PATHS, "mine", 2.0)
    theirs = stage.advance_write_floor(2)
    late = mocker.Mock(op_id=theirs.op_id)  # the same id, so that no gap in operation numbers reveals the seal
    late.wait.side_effect = ovstage.OvstageError(ovstage.ErrorCode.OP_FAILED, "write floor violation")
    mocker.patch.object(stage, "write_attribute", return_value=late)
    mocker.patch("ovrtx_device.stage._frames._MOST_OPEN_WRITES", 2)
    writer.set(PATHS, "mine", 3.0)
    with pytest.raises(RuntimeError, match="write floor"):
        writer.set(PATHS, "mine", 4.0)
    assert writer.commit() == 3
    theirs.wait()


def test_a_subclass_of_the_stage_may_take_the_ordinal_only_by_keyword(device):
    import ovstage

    class KeywordStage(ovstage.Stage):
        def advance_write_floor(self, *, ordinal):
            return super().advance_write_floor(ordinal)

    with KeywordStage("scene") as stage, StageWriter(stage, device) as writer:
        assert [writer.commit(), writer.commit()] == [1, 2]


def test_the_writer_moves_above_the_floor_of_a_single_attribute(writer, stage):
    import ovstage

    binding = writer.bind(PATHS, "mine", float)
    with ovstage.PathDictionary(stage) as dictionary:
        stage.advance_write_floor(7, ovstage.Scope.INCLUDE, [dictionary.intern_token("mine")]).wait()
    write(binding, 1)
    assert writer.commit() == 8


@pytest.mark.parametrize("wait", [True, False])
def test_two_alternating_writers_never_query_the_floor(wait, writer, stage, device, mocker):
    ask, writes = mocker.spy(stage, "get_attribute_write_floor"), mocker.spy(stage, "write_attribute")
    with StageWriter(stage, device) as other:
        pairs = [(one, one.bind(PATHS, name, float)) for one, name in ((writer, "a"), (other, "b"))]
        for frame in range(1, 41):
            one, binding = pairs[frame % 2]
            write(binding, frame)
            assert one.commit(wait=wait) == frame
    writer.flush()
    assert (ask.call_count, writes.call_count) == (0, 40)
    assert numbers(stage, PATHS, "a") + numbers(stage, PATHS, "b") == [[40]] * 3 + [[39]] * 3


@pytest.mark.parametrize("wait", [True, False])
def test_the_floor_is_not_queried_if_nobody_else_sealed(wait, room, stage, mocker):
    binding, ask = room.bind(PATHS, "mine", float, must_exist=False), mocker.spy(stage, "get_attribute_write_floor")
    for frame in range(5):
        write(binding, frame)
        room.set(CUBES, "size", frame)
        room.commit(wait=wait)
        room.flush()
        numbers(stage, CUBES, "size")  # as a renderer does between frames
    assert ask.call_count == 0


@pytest.mark.parametrize("written", [True, False])
def test_a_commit_waits_for_its_writes_and_its_seal_and_nothing_else(written, writer, stage, mocker):
    binding = writer.bind(PATHS, "mine", float)
    writer.commit()
    waits = mocker.spy(stage, "_wait_and_release")
    for frame in range(5):
        if written:
            write(binding, frame)
        writer.commit()
    assert waits.call_count == 5 * (written + 1)


@pytest.mark.parametrize("wait", [True, False])
def test_ovstage_is_left_with_no_record_of_a_frames_operations(wait, writer, stage):
    import ovstage

    def still_recorded():
        return sum(stage.wait_op_raw(number) == ovstage.ErrorCode.OK for number in range(1, 100))

    binding = writer.bind(PATHS, "mine", float)
    for frame in range(10):
        write(binding, frame)
        writer.commit(wait=wait)
    assert still_recorded() == (0 if wait else 3)  # the write, the marker and the seal that are in flight
    writer.close()
    assert still_recorded() == 0


@pytest.mark.parametrize("floor", [2, 10])
@pytest.mark.parametrize("written", [True, False])
@pytest.mark.parametrize("given", ["at first", "later"])
def test_an_explicit_ordinal_keeps_its_meaning_and_is_refused_once_it_is_sealed(given, written, floor, stage, device):
    with StageWriter(stage, device, 2 if given == "at first" else None) as writer:
        if given == "later":
            writer.ordinal = 2
        binding = writer.bind(PATHS, "mine", float)
        if written:
            write(binding, 1)
        stage.advance_write_floor(floor).wait()
        with pytest.raises(RuntimeError, match=f"Ordinal 2 is sealed already: the write floor is {floor}"):
            writer.commit()
        with pytest.raises(RuntimeError, match="WRITE_FLOOR"):
            write(binding, 2)
        writer.ordinal = floor + 1
        assert writer.commit() == floor + 1


WITH_OVPHYSX = '''
import ovphysx, ovstage, warp as wp
from ovphysx.samples.python_samples.schema_support import physx_schema_paths
from ovphysx.utils import step_and_write_to_ovstage
from ovrtx_device import resolve_device
from ovrtx_device.stage import StageWriter, read_attribute

USDA = """#usda 1.0
(
    upAxis = "Z"
    metersPerUnit = 1
)
def PhysicsScene "Physics" {
}
def Cube "Box" (prepend apiSchemas = ["PhysicsRigidBodyAPI", "PhysicsCollisionAPI"]) {
}
def Camera "Camera" {
}
"""
ovphysx.PhysX.set_cpu_mode(True)
ovstage.population.register_usd_schemas([*map(str, physx_schema_paths()), str(ovphysx.newton_schema_root())])
cpu, physx = resolve_device("cpu"), ovphysx.PhysX()
with ovstage.Stage("shared") as stage, StageWriter(stage, cpu) as writer:
    ovstage.population.open_usd_from_string(stage, USDA, writer.ordinal, domains=ovstage.PopulationDomain.ALL)
    physx.attach_ovstage(stage, read_ordinal=writer.commit())
    camera, ordinal = writer.bind_poses(["/Camera"]), 1
    for frame in range(1, 13):
        pose = wp.array([[frame, 0, 0, 0, 0, 0, 1]], dtype=wp.transform, device=cpu)
        if frame % 2:
            camera.write(pose)
        theirs = writer.ordinal if frame % 3 else ordinal + 5
        step_and_write_to_ovstage(physx, dt=1 / 60, output_ordinal=theirs)
        if not frame % 2:
            camera.write(pose)
        ordinal = writer.commit()
        assert ordinal == theirs + 1, (frame, ordinal, theirs)
        box, seen = read_attribute(stage, ["/Box", "/Camera"], "omni:fabric:worldMatrix", cpu).numpy()[:, 3]
        assert seen[0] == frame and abs(box[2] / (-9.81 / 2 * (frame / 60) ** 2) - 1) < 0.1, (box, seen)
    physx.detach_ovstage()
physx.destroy()
print("twelve frames")
'''


@pytest.mark.slow
@needs("ovphysx")
def test_real_ovphysx_seals_its_own_ordinals_on_the_same_stage():
    done = python("-c", WITH_OVPHYSX)
    assert done.returncode == 0 and "twelve frames" in done.stdout, story(done)
