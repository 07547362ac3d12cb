"""The examples, checked against NumPy and against what the scene store holds."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ovrtx_device import DeviceMismatchError
from ovrtx_device.stage import StageWriter
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus

from .gpu_support import delay
from .support import held

needs_newton = pytest.mark.skipif(importlib.util.find_spec("newton") is None, reason="newton is not installed")
on_each_store = pytest.mark.parametrize(
    "store", ["bindings", "stage double", pytest.param("real stage", marks=pytest.mark.ovstage)]
)

BODIES, CLOTHS = ["/World/Env/a", "/World/Env/b"], {"/World/flag": 4, "/World/sail": 3}
USDA = """#usda 1.0
def Xform "World" {
    def Xform "Env" {
        double3 xformOp:translate = (100, 0, 0)
        uniform token[] xformOpOrder = ["xformOp:translate"]
        def Cube "a" {}
        def Cube "b" {}
    }
    def Mesh "flag" {}
    def Mesh "sail" {}
}
"""
# Instances, width and height, and the columns of tiles that they make. Both leave the last row part-filled.
CAMERAS = [(3, 4, 2, 2), (5, 2, 3, 3)]


def usd_matrices(poses):
    """Row i is where the pose's rotation takes axis i, and the last row is its position."""
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    for matrix, pose in zip(matrices, np.asarray(poses, float), strict=True):
        twice = 2 * np.cross(pose[3:6], np.eye(3))
        matrix[:3, :3] += pose[6] * twice + np.cross(pose[3:6], twice)
        matrix[3, :3] = pose[:3]
    return matrices.reshape(-1, 16)


def random_poses(random, count):
    poses = random.normal(size=(count, 7))
    poses[:, 3:] /= np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    return poses.astype(np.float32)


class Lab:
    """The example's renderer with two cameras, and tensors that change in place as a simulation's do."""

    def __init__(self, store, device, stack):
        import torch

        from examples import lab_renderer

        def zeros(*shape, dtype=torch.float32):
            return torch.zeros(shape, dtype=dtype, device=str(device))

        self.store, self.device, self.random, self.images = store, device, np.random.default_rng(0), {}
        self.doubles = stack.enter_context(ovrtx_doubles(pixels=self.paint, real_ovstage=store == "real stage"))
        self.scene = lab_renderer.Scene(USDA, BODIES, zeros(2, 7), CLOTHS, zeros(7, 3))
        kind = lab_renderer.BindingsRenderer if store == "bindings" else lab_renderer.StageRenderer
        self.renderer = stack.enter_context(contextlib.closing(kind(self.scene)))
        self.cameras, self.inputs = [], [self.scene.body_poses, self.scene.cloth_points]
        for count, width, height, _ in CAMERAS:
            data = self.renderer.create_render_data(lab_renderer.CameraSpec(str(device), count, width, height))
            rgb = zeros(count, height, width, 4, dtype=torch.uint8)[..., :3]
            self.renderer.set_outputs(data, {"rgb": rgb, "depth": zeros(count, height, width, 1)})
            self.cameras.append(data)
            self.inputs += [zeros(count, 7), zeros(count, 3, 3)]

    def paint(self, source, shape):
        self.images[source, shape[:2]] = image = self.random.integers(1, 256, shape)
        return image

    def next_values(self):
        """New values for the inputs: on the host, and as tensors."""
        values = [random_poses(self.random, 2), self.random.normal(size=(7, 3))]
        for count, *_ in CAMERAS:
            values += [random_poses(self.random, count), self.random.uniform(1, 9, (count, 3, 3))]
        return values, [tensor.new_tensor(value) for tensor, value in zip(self.inputs, values, strict=True)]

    def simulate(self, tensors):
        for target, source in zip(self.inputs, tensors, strict=True):
            target.copy_(source)

    def update(self, before_each=lambda: None):
        for update in (self.renderer.update_transforms, self.renderer.update_geometries):
            before_each()
            update()
        for data, poses, intrinsics in zip(self.cameras, self.inputs[2::2], self.inputs[3::2], strict=False):
            before_each()
            self.renderer.update_camera(data, poses[:, :3], poses[:, 3:], intrinsics)

    def held(self, paths, attribute):
        if self.store == "real stage":
            return held(self.renderer.stage, paths, attribute)
        return [self.doubles.committed(path, attribute).ravel() for path in paths]

    def check_scene(self, values):
        np.testing.assert_allclose(self.held(BODIES, "omni:xform"), usd_matrices(values[0]), atol=1e-5)
        flag, sail = self.held(CLOTHS, "points")
        np.testing.assert_allclose(flag, values[1][:4].ravel(), rtol=1e-6)
        np.testing.assert_allclose(sail, values[1][4:].ravel(), rtol=1e-6)
        for data, poses, intrinsics in zip(self.cameras, values[2::2], values[3::2], strict=False):
            paths = [f"{data.root}/Camera{i}" for i in range(len(poses))]
            np.testing.assert_allclose(self.held(paths, "omni:xform"), usd_matrices(poses), atol=1e-5)
            in_pixels = np.ravel(self.held(paths, "focalLength")) / 20.955 * data.spec.width
            np.testing.assert_allclose(in_pixels, intrinsics[:, 0, 0], rtol=1e-5)
            assert np.all(self.held(BODIES + paths, "omni:resetXformStack"))

    def check_images(self, outputs):
        for tensors, (count, width, height, columns) in zip(outputs, CAMERAS, strict=False):
            for name, source, channels in [("rgb", "LdrColor", 3), ("depth", "DistanceToImagePlaneSD", 1)]:
                image = self.images[source, (2 * height, columns * width)]
                tiles = [tile for row in np.split(image, 2) for tile in np.split(row, columns, axis=1)]
                np.testing.assert_array_equal(tensors[name].cpu(), np.array(tiles)[:count, ..., :channels])

    def read(self):
        """Copies that torch makes on its stream, straight after each read."""
        copies = []
        for data in self.cameras:
            self.renderer.read_output(data)
            copies.append({name: tensor.clone() for name, tensor in data.outputs.items()})
        return copies

    def check_a_frame(self):
        values, tensors = self.next_values()
        self.simulate(tensors)
        self.update()
        self.renderer.render(*self.cameras)
        self.check_images(self.read())
        self.check_scene(values)


@pytest.fixture
def lab(store, device):
    with contextlib.ExitStack() as stack:
        yield Lab(store, device, stack)


@pytest.mark.torch
@on_each_store
def test_each_frame_reaches_the_scene_and_comes_back_in_tiles(lab):
    for _ in range(4):
        lab.check_a_frame()


@pytest.mark.torch
@on_each_store
def test_a_camera_can_be_removed_in_the_middle_of_a_frame(lab):
    lab.check_a_frame()
    lab.update()
    removed = lab.cameras.pop()
    lab.renderer.cleanup(removed)
    lab.check_a_frame()
    with pytest.raises(RuntimeError, match="no render product /Rig1/Product"):
        lab.renderer.render(removed)
    with pytest.raises(RuntimeError, match="Call render first"):
        lab.renderer.read_output(removed)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("store", "last"),
    [
        ("bindings", ["AttributeBinding.unbind", "Renderer.destroy"]),
        ("stage double", ["Renderer.detach_ovstage", "Stage.destroy", "Renderer.destroy"]),
    ],
)
def test_close_releases_everything_in_order_and_once(lab, last):
    lab.check_a_frame()
    lab.renderer.close()
    lab.renderer.close()
    names = [call.name.removeprefix("Renderer.") for call in lab.doubles.calls()]
    assert [call.name for call in lab.doubles.calls()[-len(last) :]] == last
    assert (names.count("remove_usd"), names.count("destroy")) == (2, 1)
    made = sum(map(names.count, ["bind_attribute", "bind_array_attribute", "Stage.query_from_path_list"]))
    assert names.count("AttributeBinding.unbind") + names.count("Query.release") == made


@pytest.mark.torch
@pytest.mark.gpu
@pytest.mark.parametrize(("store", "device"), [("bindings", "cuda:0")], indirect=["device"])
def test_a_camera_on_another_device_is_refused(lab):
    from examples.lab_renderer import CameraSpec

    with pytest.raises(DeviceMismatchError):
        lab.renderer.create_render_data(CameraSpec("cpu", 1, 2, 2))


@pytest.mark.torch
@pytest.mark.gpu
@on_each_store
@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize(("stream", "shared"), [("default", True), ("side", True), ("side", False)])
def test_a_late_producer_on_torchs_stream_is_waited_for(lab, stream, shared, monkeypatch):
    """The control leaves Warp on its own stream, and hands over the poses of the frame before."""
    import torch

    from examples import lab_renderer

    if not shared:
        monkeypatch.setattr(lab_renderer, "on_torch_stream", lambda device: contextlib.nullcontext())
    for _ in range(3):  # loading a kernel or growing a pool can wait for the whole GPU
        lab.check_a_frame()
    (before, old), (values, new) = lab.next_values(), lab.next_values()
    lab.simulate(old)
    torch.cuda.synchronize()

    def produce_late():
        lab.simulate(old)
        torch.cuda._sleep(200_000_000)  # cycles
        lab.simulate(new)

    with torch.cuda.stream(torch.cuda.Stream() if stream == "side" else torch.cuda.default_stream()):
        lab.update(before_each=produce_late)
        lab.simulate(old)  # the next step of the simulation must not overtake the hand-offs
        lab.renderer.render(*lab.cameras)
    torch.cuda.synchronize()
    if shared:
        lab.check_scene(values)
    else:
        np.testing.assert_allclose(lab.held(BODIES, "omni:xform"), usd_matrices(before[0]), atol=1e-5)


@pytest.mark.torch
@pytest.mark.gpu
@on_each_store
@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
@pytest.mark.parametrize("shared", [True, False])
def test_torch_can_use_the_outputs_at_once(lab, shared, monkeypatch):
    """The control leaves Warp on its own stream, and torch copies the images of the frame before."""
    import torch

    from examples import lab_renderer

    def split_late(tiled, out, split=lab_renderer.split_tiles):
        delay(lab.device, 100)
        split(tiled, out)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        monkeypatch.setattr(lab_renderer, "split_tiles", split_late)
        for _ in range(2):
            lab.check_a_frame()
        before = lab.cameras[0].outputs["depth"].cpu()
        if not shared:
            monkeypatch.setattr(lab_renderer, "on_torch_stream", lambda device: contextlib.nullcontext())
        lab.renderer.render(*lab.cameras)
        copies = lab.read()
    torch.cuda.synchronize()
    if shared:
        lab.check_images(copies)
    else:
        assert torch.equal(copies[0]["depth"].cpu(), before)


@pytest.mark.ovstage
def test_a_real_stage_has_to_be_asked_for_and_needs_real_devices(stage):
    with ovrtx_doubles() as doubles, pytest.raises(TypeError, match="real_ovstage=True"):
        doubles.ovrtx.Renderer().attach_ovstage(stage)
    with ovrtx_doubles(real_ovstage=True) as doubles, pytest.raises(RuntimeError, match="seal it first"):
        renderer = doubles.ovrtx.Renderer()
        renderer.attach_ovstage(stage)
        renderer.step(set(), 0.1, ordinal=1)
    with simulated_gpus(), pytest.raises(RuntimeError, match="simulated GPUs"), ovrtx_doubles(real_ovstage=True):
        pass


@needs_newton
@pytest.mark.ovstage
def test_the_stage_follows_newton(stage, device):
    from examples import newton_stage

    simulation = newton_stage.Simulation(device)
    with StageWriter(stage, device) as writer:
        publisher = newton_stage.Publisher(simulation.model, stage, writer)
        for frame in range(1, 6):
            simulation.step()
            assert publisher.publish(simulation.state) == frame + 1
            xforms = np.array(held(stage, newton_stage.BOXES, "omni:xform"))
            np.testing.assert_allclose(xforms, usd_matrices(simulation.state.body_q.numpy()), atol=1e-5)
            np.testing.assert_allclose(xforms[:, 14], np.array([1, 1.5, 2]) - 9.81 / 2 * (frame / 60) ** 2, atol=2e-3)
            [points] = held(stage, [newton_stage.CLOTH], "points")
            np.testing.assert_array_equal(points, simulation.state.particle_q.numpy().ravel())
    [corners] = held(stage, [newton_stage.CLOTH], "faceVertexIndices")
    assert set(corners) == set(range(len(points) // 3))


@needs_newton
@pytest.mark.ovstage
def test_the_newton_script_shows_the_boxes_landing(device, tmp_path):
    command = [sys.executable, Path(__file__).parent.parent / "examples" / "newton_stage.py", "--device", str(device)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = np.array([re.findall(r"-?[\d.]+", line) for line in done.stdout.splitlines() if line[:6] == "frame "], float)
    assert rows[:, 0].tolist() == [10, 20, 30, 40, 50, 60]
    np.testing.assert_allclose(rows[0, 1:4], np.array([1, 1.5, 2]) - 9.81 / 2 / 6**2, atol=5e-3)
    np.testing.assert_allclose(rows[-1, 1:4], 0.2, atol=0.01)  # resting on the ground
    assert 1.0 < rows[:, 4].min() < 1.4  # 0.8 m of cloth swings down from a height of 2 m
