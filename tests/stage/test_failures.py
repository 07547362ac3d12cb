"""Arguments that the stage functions refuse, and errors of ovstage's that they must not swallow."""

import gc

import numpy as np
import pytest
import warp as wp

from ovrtx_device import write_attribute_from_warp
from ovrtx_device.stage import StageWriter, read_attribute
from ovrtx_device.stage._errors import unless_destroyed
from ovrtx_device.stage._operations import Marker
from tests.stage.scenes import CUBES, ROOM, load


@pytest.mark.parametrize("call", [StageWriter, lambda stage, device: read_attribute(stage, CUBES, "size", device)])
def test_an_argument_that_is_not_a_stage_is_refused(call, cpu):
    with pytest.raises(TypeError, match=r"an ovstage\.Stage.*found str"):
        call("scene.usda", cpu)


@pytest.mark.ovstage
@pytest.mark.parametrize("name", ["", None, "size\0"])
def test_an_invalid_attribute_name_is_refused(name, room, stage, device):
    with pytest.raises(ValueError, match="an attribute name"):
        room.set(CUBES, name, 1.0)
    with pytest.raises(ValueError, match="an attribute name"):
        read_attribute(stage, CUBES, name, device)


@pytest.mark.ovstage
def test_a_new_attribute_with_too_many_components_is_refused(room):
    with pytest.raises(ValueError, match="at most 255 components"):
        room.set(CUBES, "table", np.zeros((2, 256), np.float32))


@pytest.mark.ovstage
def test_a_floor_violation_is_raised_if_the_floor_has_not_moved(writer, stage, device, mocker):
    import ovstage

    binding, refused = writer.bind(CUBES, "mine", float), mocker.Mock(ok=False)
    refused.wait.side_effect = ovstage.OvstageError(ovstage.ErrorCode.WRITE_FLOOR_VIOLATION, "sealed")
    mocker.patch.object(stage, "write_attribute", side_effect=[refused])
    with pytest.raises(RuntimeError, match="sealed"):
        write_attribute_from_warp(binding, wp.zeros(2), device)


@pytest.mark.ovstage
def test_a_read_that_fails_while_prims_are_looked_for_is_raised(room, mocker):
    mocker.patch("ovrtx_device.stage._prims.Prims.read", side_effect=RuntimeError("the read failed"))
    with pytest.raises(RuntimeError, match="the read failed"):
        room.bind_poses(CUBES, scales=1)


@pytest.mark.ovstage
def test_a_failed_release_is_ignored_only_for_a_destroyed_stage(mocker):
    unless_destroyed(mocker.Mock(side_effect=RuntimeError("the stage was destroyed")))
    with pytest.raises(RuntimeError, match="busy"):
        unless_destroyed(mocker.Mock(side_effect=RuntimeError("busy")))


@pytest.mark.ovstage
@pytest.mark.parametrize("has_run", [True, False])
def test_a_marker_is_waited_for_only_if_it_cannot_be_released(has_run, stage, mocker):
    import ovstage

    mocker.patch.object(stage, "release_op", return_value=0 if has_run else 1)
    wait = mocker.spy(ovstage.Operation, "wait")
    (marker := Marker(stage)).wait()
    assert wait.called != has_run
    if has_run:
        marker._operation.wait()  # the mock released nothing


def test_a_writer_that_is_dropped_waits_for_its_seal(cpu, doubles, mocker):
    with doubles.ovstage.Stage("scene") as stage:
        marker, seal = mocker.MagicMock(), mocker.MagicMock()
        mocker.patch.object(stage, "advance_write_floor", side_effect=[marker, seal])
        StageWriter(stage, cpu).commit(wait=False)
        gc.collect()
        seal.wait.assert_called_once()


def test_a_read_makes_its_gpu_current_and_restores_the_previous_one(gpu, doubles, mocker):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        load(stage, writer, ROOM)
        writer.set(CUBES, "size", 2.0)
        writer.commit()
        read, current = stage.read_attributes, set()

        def note_the_gpu(*arguments, **options):
            current.add(wp.get_device("cuda").ordinal)
            return read(*arguments, **options)

        mocker.patch.object(stage, "read_attributes", note_the_gpu)
        read_attribute(stage, CUBES, "size", gpu)
        assert (current, wp.get_device("cuda").ordinal) == ({1}, 0)


def test_an_array_attribute_that_was_read_may_be_dropped_at_once(gpu, doubles):
    """The simulation would report an array that is freed while its upload is still running."""
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        load(stage, writer, ROOM)
        assert len(read_attribute(stage, ["/Room/flag"], "points", gpu)[0]) == 2
