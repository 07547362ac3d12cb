"""Simulate 64 humanoids in MuJoCo Warp, and write each frame from device memory to ovstage, with no custom kernels.

    python examples/mujoco_warp_stage.py [--device cuda:0] [--frames 60]

It needs ``mujoco-warp`` and ``ovstage``. To draw the stage, attach ovrtx and step ``/View`` at each committed ordinal.
"""

import argparse
from importlib.resources import files
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import ovstage
import warp as wp

from ovrtx_device import render_product_usda, resolve_device
from ovrtx_device.stage import StageWriter, read_attribute, stage_config

MODEL = mujoco.MjModel.from_xml_path(str(files("mujoco_warp") / "test_data/humanoid/humanoid.xml"))
WORLDS, EPISODE_FRAMES = [f"/World_{index}" for index in range(64)], 40
ORIGINS = np.array([(10.0 * (index % 8), 10.0 * (index // 8), 0.0) for index in range(len(WORLDS))])
GEOMS = np.array([[f"{world}/Geom_{geom}" for geom in range(1, MODEL.ngeom)] for world in WORLDS])  # 0 is the floor
CAMERAS = [f"{world}/Camera_{camera}" for world in WORLDS for camera in range(MODEL.ncam)]


def first_world_usda() -> str:
    """Return the first world as USDA text.

    Each shape has a radius of 1, so its scale equals its radius in MuJoCo. Capsules lie along z in both USD and MuJoCo.
    """
    text = 'def DomeLight "Sky" {\n}\ndef Plane "Floor" {\ndouble width = 200\ndouble length = 200\n}\n'
    text += 'def Xform "World_0" {\n'
    for geom, (radius, half_length, _) in enumerate(MODEL.geom_size[1:], start=1):
        kind, height = ("Capsule", f"double height = {2 * half_length / radius}") if half_length else ("Sphere", "")
        text += f'def {kind} "Geom_{geom}" {{\ndouble radius = 1\n{height}\n}}\n'
    for camera, focal_length in enumerate(10 / np.tan(np.radians(MODEL.cam_fovy) / 2)):
        text += f'def Camera "Camera_{camera}" {{\nfloat focalLength = {focal_length}\nfloat horizontalAperture = 20\n'
        text += "float verticalAperture = 20\nfloat2 clippingRange = (0.01, 100)\n}\n"
    return f'#usda 1.0\n(\nupAxis = "Z"\nmetersPerUnit = 1\n)\n{text}}}\n'


class Humanoids:
    def __init__(self, stage: Any, writer: StageWriter, device: wp.Device) -> None:
        self.model = mjw.put_model(MODEL, dict.fromkeys(["geom_size", "geom_rbound", "geom_aabb"], len(WORLDS)))
        self.data = mjw.make_data(MODEL, nworld=len(WORLDS))
        self.sizes, self.writer, self.random = self.model.geom_size.numpy().copy(), writer, np.random.default_rng(0)
        usda = first_world_usda() + render_product_usda("View", CAMERAS, device, size=(64, 64))
        ovstage.population.open_usd_from_string(stage, usda, ordinal=writer.ordinal)
        stage.clone(WORLDS[0], WORLDS[1:], writer.ordinal)
        writer.commit()
        # Every MuJoCo world lies at the origin, and its quaternions have w first.
        self.geoms = writer.bind_poses(GEOMS.flat, quaternion_order="wxyz", origins=ORIGINS.repeat(GEOMS.shape[1], 0))
        self.cameras = writer.bind_poses(CAMERAS, origins=ORIGINS.repeat(MODEL.ncam, 0))

    def advance(self, frame: int) -> int:
        """Simulate and publish a frame, and return its ordinal. A world that restarts gets new sizes and colours."""
        model, data = self.model, self.data
        for _ in range(4):
            mjw.step(model, data)
        restarts = (np.arange(len(WORLDS)) % EPISODE_FRAMES == frame % EPISODE_FRAMES) | (frame == 0)
        self.sizes[restarts] = MODEL.geom_size * self.random.uniform(0.8, 1.2, (restarts.sum(), MODEL.ngeom, 1))
        model.geom_size.assign(self.sizes)
        mjw.set_const(model, data, mjw.SetConstGroup.FIXED)
        mjw.reset_data(model, data, wp.array(restarts))
        mjw.forward(model, data)
        repainted = GEOMS[restarts].ravel()
        self.writer.set(repainted, "primvars:displayColor", each=self.random.random((len(repainted), 3)))
        radii = model.geom_size.view(wp.float32)[:, 1:, 0]
        self.geoms.write((data.geom_xpos[:, 1:], data.geom_xquat[:, 1:]), scales=radii)
        self.cameras.write((data.cam_xpos, data.cam_xmat))
        return self.writer.commit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a MuJoCo Warp simulation into an ovstage stage.")
    parser.add_argument("--device", help="such as cpu or cuda:1; by default a GPU, if there is one")
    parser.add_argument("--frames", type=int, default=60)
    arguments = parser.parse_args()
    wp.set_device(device := resolve_device(arguments.device or wp.get_preferred_device()))  # MuJoCo Warp's device
    with ovstage.Stage("mujoco", stage_config(device)) as stage, StageWriter(stage, device) as writer:
        humanoids = Humanoids(stage, writer, device)
        for frame in range(arguments.frames):
            humanoids.advance(frame)
            torso = read_attribute(stage, GEOMS[-1, :1], "omni:fabric:worldMatrix", device).numpy()[0]
            print(f"frame {frame:3}  last torso at {torso[3, :3].round(3)}, radius {np.linalg.norm(torso[0]):.4f}")
