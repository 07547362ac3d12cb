"""A writer on a stage that is a MagicMock."""

import sys
from unittest.mock import MagicMock

import pytest
import warp as wp

from ovrtx_device import (
    map_attribute_for_warp_writes,
)
from ovrtx_device.stage import StageWriter
from tests.stand_ins import HANDLES, gpu


@pytest.fixture
def mock_stage(monkeypatch):
    both = MagicMock()
    monkeypatch.setitem(sys.modules, "ovstage", both.ovstage)
    return both


@HANDLES
def test_a_mocked_stage_sees_the_ordinal_the_stream_and_the_order_of_closing(handle, sent, mock_stage):
    device = gpu(handle)
    with StageWriter(mock_stage.stage, device, ordinal=5) as writer:
        with map_attribute_for_warp_writes(writer.bind(["/a"], "omni:xform", wp.mat44d), device):
            pass
        assert writer.commit() == 5
        written = mock_stage.stage.write_attribute.call_args.kwargs
        assert (written["ordinal"], written["cuda_stream"], written["is_array"]) == (5, sent, False)
        mock_stage.reset_mock()
    writer.close()
    closing = [call[0].rpartition(".")[2] for call in mock_stage.mock_calls]
    assert closing == ["release", "wait", "destroy_path_list", "destroy"]


def test_a_frames_first_write_waits_for_the_last_frames_but_not_for_its_seal(mock_stage):
    device = gpu()
    with StageWriter(mock_stage.stage, device) as writer:
        binding = writer.bind(["/a"], "omni:xform", wp.mat44d, slots=4)
        mock_stage.reset_mock()
        for _ in range(2):
            with map_attribute_for_warp_writes(binding, device):
                pass
            writer.commit(wait=False)
        assert [call[0].removeprefix("stage.") for call in mock_stage.mock_calls if call[0].startswith("stage")] == [
            "write_attribute",
            "advance_write_floor",
            "write_attribute().wait",
            "write_attribute",
            "advance_write_floor().wait",
            "advance_write_floor",
        ]


@pytest.mark.parametrize("failing", ["write_attribute", "advance_write_floor"])
@pytest.mark.parametrize("surfaces_at", ["commit", "flush", "close"])
def test_a_pipelined_failure_surfaces_once(failing, surfaces_at, mock_stage):
    device = gpu()
    getattr(mock_stage.stage, failing).return_value.wait.side_effect = [RuntimeError("late"), None, None]
    writer = StageWriter(mock_stage.stage, device)
    with map_attribute_for_warp_writes(writer.bind(["/a"], "omni:xform", wp.mat44d), device):
        pass
    assert writer.commit(wait=False) == 1
    with pytest.raises(RuntimeError, match="late"):
        getattr(writer, surfaces_at)()
    assert writer.ordinal == 2
    writer.close()
    mock_stage.ovstage.PathDictionary.return_value.destroy.assert_called_once()


def test_a_mocked_stage_takes_poses_and_host_values_and_is_asked_nothing(mock_stage):
    device = gpu()
    mock_stage.stage.advance_write_floor = lambda *, ordinal: MagicMock()
    with StageWriter(mock_stage.stage, device) as writer:
        writer.set(["/a"], "visibility", "invisible")
        writer.bind_poses(["/a"]).write(wp.zeros(1, wp.transform, "cpu"))
        assert (writer.commit(), writer.commit(), writer.ordinal) == (1, 2, 3)
    written = [call.args[1] for call in mock_stage.stage.write_attribute.call_args_list]
    assert written == ["visibility", "omni:resetXformStack", "omni:xform"]
    assert {call[0] for call in mock_stage.stage.method_calls} == {"query_from_path_list", "write_attribute"}


def test_a_frames_first_write_waits_for_the_last_frames_host_values(mock_stage):
    with StageWriter(mock_stage.stage, gpu()) as writer:
        writer.set(["/a"], "size", 1.0)
        writer.commit(wait=False)
        mock_stage.reset_mock()
        writer.set(["/a"], "size", 2.0)
        assert [call[0] for call in mock_stage.stage.mock_calls] == ["write_attribute().wait", "write_attribute"]


def test_a_reset_of_the_transform_stack_that_failed_is_sent_again(mock_stage):
    write, poses = mock_stage.stage.write_attribute, wp.zeros(1, wp.transform, "cpu")
    write.return_value.wait.side_effect = [RuntimeError("late"), None, None]
    with StageWriter(mock_stage.stage, gpu()) as writer:
        binding = writer.bind_poses(["/a"])
        with pytest.raises(RuntimeError, match="late"):
            binding.write(poses)
        binding.write(poses)
    assert [call.args[1] for call in write.call_args_list] == [*["omni:resetXformStack"] * 2, "omni:xform"]


def test_the_query_of_an_old_list_of_paths_goes_only_after_its_write(mock_stage):
    with StageWriter(mock_stage.stage, gpu()) as writer:
        for index in range(33):
            writer.set([f"/a{index}"], "size", 1.0)
        calls = [call[0] for call in mock_stage.stage.mock_calls]
        assert "write_attribute().wait" in calls[: calls.index("query_from_path_list().release")]


def test_a_write_that_fails_late_leaves_its_frame_open(mock_stage):
    device = gpu()
    mock_stage.stage.write_attribute.return_value.wait.side_effect = RuntimeError("late")
    with StageWriter(mock_stage.stage, device) as writer:
        with map_attribute_for_warp_writes(writer.bind(["/a"], "omni:xform", wp.mat44d), device):
            pass
        with pytest.raises(RuntimeError, match="late"):
            writer.commit()
        mock_stage.stage.advance_write_floor.assert_not_called()
        assert writer.commit() == 1
