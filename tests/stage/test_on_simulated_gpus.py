"""A whole scene from the second of two simulated GPUs, on a non-blocking stream. A race fails the test."""

import contextlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError, map_attribute_for_warp_writes, renderer_config, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from ovrtx_device.testing._ordering.tracker import running_tracker
from tests.stage.scenes import CUBES, ROOM, load

pytestmark = pytest.mark.ovstage

WORLD = "omni:fabric:worldMatrix"


@pytest.fixture
def scene(gpu):
    with (
        ovrtx_doubles() as doubles,
        doubles.ovstage.Stage("scene", stage_config(gpu)) as stage,
        StageWriter(stage, gpu) as writer,
    ):
        load(stage, writer, ROOM)
        yield stage, writer


def poses_at(x, device):
    return wp.full(2, wp.transform((x, 0, 0), wp.quat_identity()), device=device)


def test_pipelined_poses_points_and_host_values_are_read_back_for_each_frame(scene, gpu):
    stage, writer = scene
    bodies, cloth = writer.bind_poses(CUBES, indices=[1, 0]), writer.bind(["/Room/flag"], "points", wp.vec3f, [2])
    found = []
    for frame in range(1, 5):
        writer.set(CUBES, "visibility", each=["inherited", "invisible"])
        bodies.write(poses_at(frame, gpu))  # the poses array is dropped at once
        cloth.resize([frame])
        write_attribute_from_warp(cloth, wp.ones(frame, wp.vec3f, gpu), gpu, wait=False)
        writer.commit(wait=False)
        found.append((read_attribute(stage, CUBES, WORLD, gpu), *read_attribute(stage, ["/Room/flag"], "points", gpu)))
    for frame, (world, points) in enumerate(found, 1):
        assert world.device is points.device is gpu
        assert (world.numpy()[:, 3, 0].tolist(), points.numpy().sum()) == ([frame] * 2, 3 * frame)
    assert read_attribute(stage, CUBES, "visibility", gpu) == ["inherited", "invisible"]


def test_poses_may_be_dropped_and_the_stream_may_change_before_any_commit(scene, gpu, simulated):
    stage, writer = scene
    bodies = writer.bind_poses(CUBES, indices=[1, 0], scales=[2, 3])
    for frame in range(4):
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
        bodies.write(poses_at(frame, gpu))
    del bodies
    writer.commit()
    assert read_attribute(stage, CUBES, WORLD, gpu).numpy()[:, [0, 3], 0].tolist() == [[2, 3], [3, 3]]


def test_fixed_size_values_do_not_pass_through_the_host(scene, gpu, mocker):
    import ovstage

    stage, writer = scene
    writer.set(CUBES, "size", each=np.float64([4, 5]))
    writer.commit()
    read = mocker.spy(stage, "read_attributes")
    assert read_attribute(stage, CUBES[::-1], "size", gpu).numpy().tolist() == [5, 4]
    placements = [call.kwargs.get("placement") for call in read.call_args_list]
    assert placements == [ovstage.Placement(2, 1) if hasattr(ovstage, "Placement") else None]


def test_poses_on_the_other_gpu_are_refused(scene, simulated):
    with pytest.raises(DeviceMismatchError, match="cuda:0"):
        scene[1].bind_poses(CUBES).write(wp.empty(2, wp.transform, simulated.devices[0]))


@pytest.mark.parametrize("ending", ["flush", "a failed commit", "destroy, then close"])
def test_a_writer_leaves_no_operation_open(ending):
    with simulated_gpus(1) as gpus, ovrtx_doubles() as doubles:
        stage = doubles.ovstage.Stage("scene")
        writer = StageWriter(stage, gpus.devices[0])
        writer.commit(wait=False)
        if ending == "flush":
            writer.flush()
        elif ending == "a failed commit":
            doubles.fail_next("Stage.write_attribute", RuntimeError("lost"), on_wait=True)
            with map_attribute_for_warp_writes(writer.bind(CUBES, "mass", float), gpus.devices[0]):
                pass
            with pytest.raises(RuntimeError, match="lost"):
                writer.commit()
        else:
            stage.destroy()
            with contextlib.suppress(RuntimeError):  # the real stage says that the seal can no longer be waited for
                writer.close()
        assert not running_tracker().left_open
        writer.close()
        stage.destroy()


def test_writing_during_an_asynchronous_step_is_reported():
    """The control for the manual's recipe, which finishes a step before it writes."""
    with pytest.raises(SimulationError, match="Step in flight"), simulated_gpus(1) as gpus, ovrtx_doubles() as doubles:
        gpu, renderer = gpus.devices[0], doubles.ovrtx.Renderer(renderer_config(gpus.devices[0]))
        with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
            renderer.attach_ovstage(stage)
            step = renderer.step_async({"/Product"}, 0.1, ordinal=load(stage, writer, ROOM))
            try:
                writer.bind_poses(CUBES).write(poses_at(1, gpu))
            finally:
                step.wait().fetch()
                renderer.destroy()
