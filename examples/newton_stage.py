"""Simulate 64 robot arms and cloth flags in Newton, and write each frame from device memory to an ovstage stage.

    python examples/newton_stage.py [--device cuda:0] [--frames 60]

ovstage loads one environment and clones it; everything else goes through ovrtx_device. When an environment resets,
a tool is spawned in its arm's hand, or removed if the hand already holds one. The example needs ``newton`` and
``ovstage``. To draw the stage, attach ovrtx and step ``/View`` at each published ordinal. The first run compiles
Newton's kernels, which can take minutes.
"""

import argparse
from typing import Any

import newton
import numpy as np
import ovstage
import warp as wp

from ovrtx_device import render_product_usda, resolve_device, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, read_attribute, stage_config

ENVIRONMENTS = [f"/World/env_{index}" for index in range(64)]
ORIGINS = [(8.0 * (index % 8), 8.0 * (index // 8), 0.0) for index in range(len(ENVIRONMENTS))]
LINKS = ["Arm", "Arm/Forearm", "Arm/Forearm/Hand"]  # each is the child of the one before
LINK_LENGTH, SHOULDER_HEIGHT = 0.5, 2.0
FRAME_TIME, SUBSTEPS, EPISODE_FRAMES = 1 / 60, 10, 40

USDA = """#usda 1.0
(
    upAxis = "Z"
    metersPerUnit = 1
)
def Xform "World" {{
    def DomeLight "Sky" {{
        float inputs:intensity = 1000
    }}
    def Xform "env_0" {{
        def Camera "Eye" {{
            double3 xformOp:translate = (0, -7, 1.5)
            float xformOp:rotateX = 90
            uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:rotateX"]
        }}
        def Xform "Arm" {{
            def Capsule "Shape" {{
                {capsule}
            }}
            def Xform "Forearm" {{
                def Capsule "Shape" {{
                    {capsule}
                }}
                def Cube "Hand" {{
                    float3 xformOp:scale = (0.25, 0.05, 0.1)
                    uniform token[] xformOpOrder = ["xformOp:scale"]
                }}
            }}
        }}
        def Mesh "Flag" {{
            int[] faceVertexCounts = {counts}
            int[] faceVertexIndices = {corners}
        }}
    }}
}}
"""
CAPSULE = 'uniform token axis = "X"\ndouble radius = 0.05\ndouble height = 0.4'
TOOL = """#usda 1.0
(defaultPrim = "Tool")
def Sphere "Tool" {
    double radius = 0.8
    double3 xformOp:translate = (1, 0, 0)
    uniform token[] xformOpOrder = ["xformOp:translate"]
}
"""


def build_environment() -> Any:
    """Build an arm that starts horizontal and swings under gravity, and a flag that is fixed along one edge."""
    builder, joints, parent, half = newton.ModelBuilder(), [], -1, LINK_LENGTH / 2
    for number, name in enumerate(LINKS):
        link = builder.add_link(xform=wp.transform((half + number * LINK_LENGTH, 0, SHOULDER_HEIGHT)), label=name)
        builder.add_shape_box(link, hx=half, hy=0.05, hz=0.05)
        anchor = wp.transform((half, 0, 0) if number else (0, 0, SHOULDER_HEIGHT))
        joints.append(
            builder.add_joint_revolute(
                parent, link, axis=newton.Axis.Y, parent_xform=anchor, child_xform=wp.transform((-half, 0, 0))
            )
        )
        parent = link
    builder.add_articulation(joints)
    builder.add_cloth_grid(
        pos=wp.vec3(0.0, 1.0, 2.0),
        rot=wp.quat_identity(),
        vel=wp.vec3(),
        dim_x=4,
        dim_y=4,
        cell_x=0.2,
        cell_y=0.2,
        mass=0.1,
        fix_left=True,
        add_springs=True,
        spring_ke=1000.0,
        spring_kd=1.0,
        particle_radius=0.02,
    )
    return builder


class Simulation:
    def __init__(self, device: wp.Device) -> None:
        self.environment, builder = build_environment(), newton.ModelBuilder()
        for path, origin in zip(ENVIRONMENTS, ORIGINS, strict=True):
            builder.add_world(self.environment, wp.transform(origin), label_prefix=path)
        self.model = builder.finalize(device)
        self.state, self._next, self._start = (self.model.state() for _ in range(3))
        self._solver = newton.solvers.SolverXPBD(self.model, iterations=5)
        self._frame = 0

    def step(self) -> list[int]:
        """Advance one frame, reset the environments whose episode is over, and return their indices."""
        for _ in range(SUBSTEPS):
            self.state.clear_forces()
            self._solver.step(self.state, self._next, None, None, FRAME_TIME / SUBSTEPS)
            self.state, self._next = self._next, self.state
        self._frame += 1
        finished = list(range(self._frame % EPISODE_FRAMES, len(ENVIRONMENTS), EPISODE_FRAMES))
        for name in ("body_q", "body_qd", "particle_q", "particle_qd"):
            now, start = getattr(self.state, name), getattr(self._start, name)
            count = len(now) // len(ENVIRONMENTS)
            for number in finished:
                wp.copy(now, start, number * count, number * count, count)
        return finished


class Publisher:
    """Loads the environments into a stage, and writes the simulation's states there."""

    def __init__(self, simulation: Simulation, stage: Any, writer: StageWriter) -> None:
        model, one = simulation.model, simulation.environment
        usda = USDA.format(capsule=CAPSULE, counts=[3] * one.tri_count, corners=np.ravel(one.tri_indices).tolist())
        cameras = [f"{path}/Eye" for path in ENVIRONMENTS]
        usda += render_product_usda("View", cameras, model.device, size=(128, 128))
        ovstage.population.open_usd_from_string(stage, usda, ordinal=writer.ordinal)
        stage.clone(ENVIRONMENTS[0], ENVIRONMENTS[1:], writer.ordinal)

        self._device, self._writer, self._random = model.device, writer, np.random.default_rng(0)
        self.flags = [f"{path}/Flag" for path in ENVIRONMENTS]
        self.tools: set[str] = set()
        offsets = np.tile(np.eye(4), (len(ENVIRONMENTS), 1, 1))
        offsets[:, 3, :3] = ORIGINS
        writer.set(ENVIRONMENTS, "omni:xform", each=offsets)
        writer.set(self.flags, "omni:resetXformStack", True)
        writer.set(self.flags, "omni:xform", np.eye(4))
        self._paint(list(range(len(ENVIRONMENTS))))
        writer.commit()

        self._links = writer.bind_poses(model.body_label)  # this preserves the hands' authored scale
        self._points = writer.bind(self.flags, "points", wp.vec3f, [one.particle_count] * len(ENVIRONMENTS), slots=0)

    def publish(self, state: Any, restarted: list[int]) -> int:
        """Write one frame, and return its ordinal. Each environment that was reset gets a new colour."""
        self._paint(restarted)
        self._swap_tools(restarted)
        self._links.write(state.body_q)
        write_attribute_from_warp(self._points, state.particle_q, self._device)
        return self._writer.commit()

    def _swap_tools(self, numbers: list[int]) -> None:
        """Spawn or remove these environments' tools. A tool is a child of its hand, so it needs no pose updates."""
        tools = {f"{ENVIRONMENTS[number]}/{LINKS[-1]}/Tool" for number in numbers}
        self._writer.remove(sorted(tools & self.tools))
        self._writer.spawn(sorted(tools - self.tools), TOOL)
        self.tools ^= tools

    def _paint(self, numbers: list[int]) -> None:
        colours = self._random.random((len(numbers), 3))
        for part in ("Flag", LINKS[-1]):
            paths = [f"{ENVIRONMENTS[number]}/{part}" for number in numbers]
            self._writer.set(paths, "primvars:displayColor", each=colours)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a Newton simulation into an ovstage stage.")
    parser.add_argument("--device", help="such as cpu or cuda:1; by default a GPU, if there is one")
    parser.add_argument("--frames", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.frames < 1:
        parser.error("--frames must be at least 1")
    wp.config.log_level = wp.LOG_WARNING
    try:
        device = resolve_device(arguments.device or wp.get_preferred_device())
    except ValueError as error:
        parser.error(str(error))

    with (
        wp.ScopedDevice(device),
        ovstage.Stage("newton", stage_config(device)) as stage,
        StageWriter(stage, device) as writer,
    ):
        simulation = Simulation(device)
        publisher = Publisher(simulation, stage, writer)
        last = ENVIRONMENTS[-1]
        print(f"{last} in metres, read back from the stage. Simulated on {device}.")
        for frame in range(1, arguments.frames + 1):
            restarted = simulation.step()
            publisher.publish(simulation.state, restarted)
            if frame % 10 == 0 or frame == arguments.frames:
                hand = read_attribute(stage, [f"{last}/{LINKS[-1]}"], "omni:fabric:worldMatrix", device)
                (flag,) = read_attribute(stage, [f"{last}/Flag"], "points", device)
                x, y, z = hand.numpy()[0, 3, :3]
                lowest, tools = flag.numpy()[:, 2].min(), len(publisher.tools)
                print(f"frame {frame:3}  hand {x:.3f} {y:.3f} {z:.3f}  lowest flag point {lowest:.3f}  tools {tools}")


if __name__ == "__main__":
    main()
