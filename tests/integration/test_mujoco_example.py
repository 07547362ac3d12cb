"""The MuJoCo Warp example, checked against the matrices of MuJoCo itself."""

import re

import numpy as np
import pytest

from ovrtx_device.stage import StageWriter, read_attribute
from tests.processes import ROOT, python, story
from tests.support import needs

pytestmark = [needs("mujoco_warp", "mujoco-warp"), pytest.mark.ovstage, pytest.mark.slow]

SCRIPT = ROOT / "examples" / "mujoco_warp_stage.py"


def usd_matrices(positions, rotations, scales):
    matrices = np.tile(np.eye(4), (len(positions), 1, 1))
    matrices[:, :3, :3], matrices[:, 3, :3] = rotations.reshape(-1, 3, 3).transpose(0, 2, 1) * scales, positions
    return matrices


def test_the_stage_matches_mujocos_state_in_every_frame(stage, device):
    import mujoco

    from examples import mujoco_warp_stage as example

    def held(paths, attribute):
        values = read_attribute(stage, np.ravel(paths).tolist(), attribute, device)
        return np.array([each.numpy() for each in values]) if isinstance(values, list) else values.numpy()

    model, geoms, cameras = example.MODEL, example.GEOMS, np.reshape(example.CAMERAS, (64, -1))
    reference, looks = mujoco.MjData(model), []
    with StageWriter(stage, device) as writer:
        humanoids = example.Humanoids(stage, writer, device)
        humanoids.advance(0)
        humanoids.data.qvel.assign(np.random.default_rng(1).normal(0, 3, humanoids.data.qvel.shape))
        for frame in range(1, 6):
            assert humanoids.advance(frame) == frame + 2
            poses, sizes = humanoids.data.qpos.numpy(), humanoids.model.geom_size.numpy()[:, 1:]
            for world, origin in enumerate(example.ORIGINS):
                reference.qpos = poses[world]
                mujoco.mj_forward(model, reference)
                expected = usd_matrices(
                    reference.geom_xpos[1:] + origin, reference.geom_xmat[1:], sizes[world, :, :1, None]
                )
                np.testing.assert_allclose(held(geoms[world], "omni:fabric:worldMatrix"), expected, atol=1e-5)
                expected = usd_matrices(reference.cam_xpos + origin, reference.cam_xmat, 1)
                np.testing.assert_allclose(held(cameras[world], "omni:fabric:worldMatrix"), expected, atol=1e-5)
            looks.append((sizes.copy(), held(geoms, "primvars:displayColor").reshape(64, -1)))
            for before, after in zip(*looks[-2:], strict=True) if frame > 1 else ():
                assert np.flatnonzero((before != after).reshape(64, -1).any(axis=1)).tolist() == [frame, frame + 40]

    assert np.ptp(poses[:, 3], axis=0) > 1e-3  # the worlds have turned in different ways
    is_capsule = model.geom_type[1:] == mujoco.mjtGeom.mjGEOM_CAPSULE
    heights = held(geoms[-1, is_capsule], "height") * sizes[-1, is_capsule, 0]
    np.testing.assert_allclose(heights, 2 * sizes[-1, is_capsule, 1], rtol=1e-5)
    tangents = held(cameras[-1], "verticalAperture") / held(cameras[-1], "focalLength") / 2
    np.testing.assert_allclose(np.degrees(2 * np.arctan(tangents)), model.cam_fovy, rtol=1e-5)
    assert read_attribute(stage, ["/View"], "camera", device) == [example.CAMERAS]


def test_the_script_shows_the_last_world_resetting_with_a_new_size(device, tmp_path):
    done = python(SCRIPT, "--device", device, "--frames", "24", cwd=tmp_path)
    assert done.returncode == 0, story(done)
    rows = np.array([re.findall(r"-?[\d.]+", line) for line in done.stdout.splitlines() if line[:6] == "frame "], float)
    assert rows[[0, 23], 1:4].tolist() == [[70, 70, 1.282]] * 2
    assert rows[22, 3] < 1.27
    assert rows[0, 4] == rows[22, 4] != rows[23, 4]
