"""Newton drops boxes beside a hanging cloth, and each frame goes into an ovstage stage without leaving its device.

    python examples/newton_stage.py [--device cuda:0] [--frames 60]

It needs ``newton`` and ``ovstage``. To draw the stage, attach ovrtx and step it at each published ordinal.
The first run compiles Newton's kernels, which can take minutes.
"""

# mypy: disable-error-code="untyped-decorator"

import argparse
from typing import Any

import newton
import numpy as np
import ovstage
import warp as wp
from numpy.typing import NDArray

from ovrtx_device import map_attribute_for_warp_writes, resolve_device, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, stage_config

BOXES = ["/World/Box0", "/World/Box1", "/World/Box2"]
CLOTH = "/World/Cloth"
BOX_SIZE = 0.4
FRAME_TIME, SUBSTEPS = 1 / 60, 10


class Simulation:
    def __init__(self, device: wp.Device) -> None:
        builder, half = newton.ModelBuilder(), BOX_SIZE / 2
        builder.add_ground_plane()
        for i in range(len(BOXES)):
            turned = wp.quat_from_axis_angle(wp.vec3(0.0, 0.0, 1.0), 0.3 * (i + 1))
            body = builder.add_body(xform=wp.transform(wp.vec3(i, -1.0, 1.0 + 0.5 * i), turned))
            builder.add_shape_box(body, hx=half, hy=half, hz=half)
        builder.add_cloth_grid(
            pos=wp.vec3(0.0, 0.0, 2.0),
            rot=wp.quat_identity(),
            vel=wp.vec3(),
            dim_x=8,
            dim_y=8,
            cell_x=0.1,
            cell_y=0.1,
            mass=0.1,
            fix_left=True,
            add_springs=True,
            spring_ke=1000.0,
            spring_kd=1.0,
            particle_radius=0.02,
        )
        self.model = builder.finalize(device)
        self.state, self._next = self.model.state(), self.model.state()
        self._solver = newton.solvers.SolverXPBD(self.model, iterations=5)
        self._collisions = newton.CollisionPipeline(self.model)
        self._contacts = self._collisions.contacts()

    def step(self) -> None:
        for _ in range(SUBSTEPS):
            self.state.clear_forces()
            self._collisions.collide(self.state, self._contacts)
            self._solver.step(self.state, self._next, None, self._contacts, FRAME_TIME / SUBSTEPS)
            self.state, self._next = self._next, self.state


@wp.kernel(enable_backward=False)
def place_bodies(poses: wp.array[wp.transform], xforms: wp.array[wp.mat44d]) -> None:
    i = wp.tid()
    xforms[i] = wp.mat44d(wp.transpose(wp.transform_to_matrix(poses[i])))  # USD has the translation in the last row


class Publisher:
    """Loads the model's shapes into a stage, and writes its states there."""

    def __init__(self, model: Any, stage: Any, writer: StageWriter) -> None:
        boxes = "".join(f'def Cube "{path.rpartition("/")[2]}" {{\ndouble size = {BOX_SIZE}\n}}\n' for path in BOXES)
        usda = f"""#usda 1.0
            (
                upAxis = "Z"
                metersPerUnit = 1
            )
            def Xform "World" {{
                {boxes}
                def Mesh "Cloth" {{
                    int[] faceVertexCounts = {[3] * model.tri_count}
                    int[] faceVertexIndices = {model.tri_indices.numpy().ravel().tolist()}
                }}
            }}"""
        ovstage.population.open_usd_from_string(stage, usda, ordinal=writer.ordinal)
        writer.commit()
        self._device, self._writer = model.device, writer
        self._xforms = writer.bind(BOXES, "omni:xform", wp.mat44d)
        self._points = writer.bind([CLOTH], "points", wp.vec3f, sizes=[model.particle_count])

    def publish(self, state: Any) -> int:
        """Poses are converted into the binding's buffer. Particles are already points, so they go as they are."""
        with map_attribute_for_warp_writes(self._xforms, self._device) as xforms:
            wp.launch(place_bodies, len(xforms), [state.body_q, xforms], device=self._device)
        write_attribute_from_warp(self._points, state.particle_q, self._device)
        return self._writer.commit()


def read_back(stage: Any, path: str, attribute: str, ordinal: int) -> NDArray[Any]:
    """A host copy of one prim's value, through ovstage's own API."""
    with (
        ovstage.PathDictionary(stage) as names,
        names.create_path_list_from_strings([path]) as paths,
        stage.query_from_path_list(paths) as query,
        stage.read_attributes(query, [names.intern_token(attribute)], ovstage.OrdinalRange.latest(ordinal)) as read,
    ):
        read.wait()
        group = read.fetch_next()
        column = getattr(group, "columns", [group])[0]  # ovstage 0.4 keeps the data in columns
        row = column.data_row_index(0)
        value = np.array(column.array(row) if column.is_array else np.from_dlpack(column.dlpack(0))[row])
        stage.release_group(group)
    return value.ravel()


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
        publisher = Publisher(simulation.model, stage, writer)
        print(f"Heights in metres, read back from the stage. Simulated on {device}.")
        for frame in range(1, arguments.frames + 1):
            simulation.step()
            ordinal = publisher.publish(simulation.state)
            if frame % 10 == 0 or frame == arguments.frames:
                boxes = [read_back(stage, path, "omni:xform", ordinal).reshape(4, 4)[3, 2] for path in BOXES]
                hem = read_back(stage, CLOTH, "points", ordinal).reshape(-1, 3)[:, 2].min()
                print(f"frame {frame:3}  boxes {' '.join(f'{z:.3f}' for z in boxes)}  lowest cloth point {hem:.3f}")


if __name__ == "__main__":
    main()
