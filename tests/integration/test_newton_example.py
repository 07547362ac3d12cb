"""The Newton example, checked against Newton's own state."""

import re

import numpy as np
import pytest
import warp as wp

from ovrtx_device.stage import StageWriter, read_attribute
from tests.processes import ROOT, python
from tests.stage.scenes import prims_of, worlds
from tests.support import held, needs

pytestmark = [
    needs("newton"),
    pytest.mark.ovstage,
    pytest.mark.slow,
]

SCALES = np.tile([(1, 1, 1), (1, 1, 1), (0.25, 0.05, 0.1)], (64, 1))


def usd_matrices(poses, scales):
    rows = [wp.transform_to_matrix(wp.transformd(*pose)) for pose in poses.tolist()]
    return np.reshape(rows, (-1, 4, 4)).transpose(0, 2, 1) * np.c_[scales, np.ones(len(scales))][:, :, None]


def test_the_stage_matches_newtons_state_in_every_frame(stage, device):
    from examples import newton_stage

    simulation = newton_stage.Simulation(device)
    links, start = simulation.model.body_label, simulation.state.body_q.numpy().copy()
    assert (len(links), links[-1]) == (192, "/World/env_63/Arm/Forearm/Hand")
    with StageWriter(stage, device) as writer:
        publisher = newton_stage.Publisher(simulation, stage, writer)
        colours = np.array(held(stage, publisher.flags, "primvars:displayColor"))
        assert len(np.unique(colours, axis=0)) == 64
        assert np.reshape(held(stage, ["/World/env_63"], "omni:fabric:worldMatrix"), (4, 4))[3, 0] == 56
        for frame in range(1, 9):
            restarted = simulation.step()
            assert publisher.publish(simulation.state, restarted) == frame + 1

            poses = simulation.state.body_q.numpy()
            world = read_attribute(stage, links, "omni:fabric:worldMatrix", device).numpy()
            np.testing.assert_allclose(world, usd_matrices(poses, SCALES), rtol=0, atol=1e-5)
            shape = held(stage, [f"{links[-2]}/Shape"], "omni:fabric:worldMatrix")[0]
            np.testing.assert_allclose(shape, world[-2].ravel(), rtol=0, atol=1e-5)
            at_rest = (poses == start).reshape(64, -1).all(axis=1)
            assert np.flatnonzero(at_rest).tolist() == restarted == [frame, frame + 40]

            points = np.concatenate(held(stage, publisher.flags, "points"))
            np.testing.assert_array_equal(points, simulation.state.particle_q.numpy().ravel())
            before, colours = colours, np.array(held(stage, publisher.flags, "primvars:displayColor"))
            assert np.flatnonzero((before != colours).any(axis=1)).tolist() == restarted
            tools = [f"/World/env_{number}/Arm/Forearm/Hand/Tool" for number in restarted]
            hands = world[3 * np.array(restarted) + 2]
            np.testing.assert_allclose(worlds(stage, tools)[:, 3], hands[:, 3] + hands[:, 0], rtol=0, atol=1e-5)

        publisher.publish(simulation.state, restarted)  # a second reset removes those two tools
        assert {path for path in prims_of(stage) if path.endswith("/Tool")} == publisher.tools
        assert len(publisher.tools) == 14

    flag = publisher.flags[-1:]
    assert np.array_equal(held(stage, flag, "omni:fabric:worldMatrix")[0], np.eye(4).ravel())
    assert set(held(stage, flag, "faceVertexIndices")[0]) == set(range(25))
    low, high = held(stage, flag, "extent")[0].reshape(2, 3)
    assert ((low < points.reshape(-1, 3)) & (points.reshape(-1, 3) < high)).all()


def test_the_script_shows_the_last_arm_falling_and_resetting(device, tmp_path):
    done = python(ROOT / "examples" / "newton_stage.py", "--device", device, "--frames", "23", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = np.array([re.findall(r"-?[\d.]+", line) for line in done.stdout.splitlines() if line[:6] == "frame "], float)
    assert rows[:, 0].tolist() == [10, 20, 23]
    np.testing.assert_allclose(rows[0, 1:4], [57.25, 56, 2 - 9.81 / 2 / 6**2], atol=0.03)  # at first, a free fall
    assert rows[1, 3] < 1.6 and rows[1, 4] < 1.6
    assert rows[2, 1:].tolist() == [57.25, 56, 2, 2, 46]
