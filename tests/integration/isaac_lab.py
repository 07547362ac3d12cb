"""Run whole frames of Isaac Lab's OVRTX renderer, or of a subclass, with no simulator and no patch to Isaac Lab.

Use it inside ``ovrtx_doubles(pixels=Pixels())``, on a simulated GPU or a real one::

    with simulated_gpus(2) as gpus, ovrtx_doubles(pixels=Pixels()) as doubles:
        with running(doubles, gpus.devices[1], "ovstage") as lab:
            frames = lab.run(4)
        lab.check(frames)

Isaac Lab keeps the ``ovrtx`` and ``ovstage`` modules that it first imported, and caches ovrtx's version. A process can
therefore use only one version of each.
"""

import collections
import contextlib
import itertools
import math
import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import warp as wp

from tests.gpu_support import delay

wp.set_module_options({"enable_backward": False})

PATHS = ("bindings", "asynchronous", "ovstage")
# The render var behind each output of a camera, and how many of its channels the output has.
OUTPUTS = {
    "rgba": ("LdrColor", 4),
    "rgb": ("LdrColor", 3),
    "rgb_hdr": ("HdrColor", 3),
    "albedo": ("DiffuseAlbedoSD", 4),
    "depth": ("DistanceToImagePlaneSD", 1),
    "distance_to_image_plane": ("DistanceToImagePlaneSD", 1),
    "distance_to_camera": ("DistanceToCameraSD", 1),
    "normals": ("NormalSD", 3),
    "motion_vectors": ("TargetMotionSD", 2),
    "semantic_segmentation": ("SemanticSegmentation", 1),
    "instance_segmentation": ("NonStableInstanceSegmentation", 1),
    "simple_shading_diffuse_mdl": ("LdrColor", 3),
}
SHADED = ("simple_shading_diffuse_mdl",)  # Isaac Lab cannot render this output and "rgba" with the same camera
ALL_OTHERS = tuple(name for name in OUTPUTS if name not in SHADED)
INTRINSICS = ("focalLength", "horizontalAperture", "verticalAperture")
INTRINSICS += ("horizontalApertureOffset", "verticalApertureOffset")
ENVIRONMENTS = 3  # in two columns, so one tile stays empty
BODY_SCALES = {"Arm": (1.0, 1.0, 1.0), "Box": (0.5, 2.0, 3.0)}
POINT_COUNTS = {"Cloth": 4, "Rope": 3}
_WORLD_TO_OPENGL = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])  # each of OpenGL's camera axes, in Isaac Lab's


def each(*names):
    return [f"/World/envs/env_{index}/{name}" for index in range(ENVIRONMENTS) for name in names]


def tiled_image(source, step, shape):
    """Return an image that differs by source, step, tile, pixel and channel. Its values are exact in every format."""
    y, x, channel = np.ogrid[: shape[0], : shape[1], : shape[2]]
    return (sum(source.encode()) + 37 * step + 17 * y + 3 * x + 101 * channel) % 251


class Pixels:
    """The ``pixels`` callback for ``ovrtx_doubles``. It counts each camera's steps, keyed by source and image size."""

    def __init__(self):
        self._steps = collections.Counter()

    def __call__(self, source, shape):
        self._steps[source, shape] += 1
        return tiled_image(source, self._steps[source, shape], shape)


@wp.kernel
def _advance(frame: float, start: wp.array[float], rate: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = start[i] + frame * rate[i]


class Moving:
    """Values that a kernel changes in place each frame, as a simulator's are. The first ``moving`` columns move."""

    def __init__(self, start, moving, dtype, device):
        self._start = np.asarray(start, np.float32)
        self._rate = np.zeros_like(self._start)
        self._rate[:, :moving] = 0.25
        self.array = wp.array(self._start, dtype=dtype, device=device)
        scalars = wp.array(ptr=self.array.ptr, dtype=float, shape=self._start.size, device=device)
        self._arguments = [*(wp.array(part.ravel(), device=device) for part in (self._start, self._rate)), scalars]

    def advance(self, frame):
        wp.launch(_advance, self._start.size, [float(frame), *self._arguments], device=self.array.device)

    def at(self, frame):
        return self._start + np.float32(frame) * self._rate


def _rotations(random, count):
    quaternions = random.normal(size=(count, 4))
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)


def _matrix(position, quaternion, local=None):
    """USD's matrix, in which each row is where an axis goes. ``local`` is applied first."""
    axis, w = np.float64(quaternion[:3]), float(quaternion[3])
    turn, matrix = 2 * np.cross(axis, np.eye(3)), np.eye(4)
    matrix[:3, :3] = (np.eye(3) if local is None else local) @ (np.eye(3) + w * turn + np.cross(axis, turn))
    matrix[3, :3] = position
    return matrix


def _usd_stage():
    from pxr import Sdf, Usd, UsdGeom, UsdShade

    stage = Usd.Stage.CreateInMemory()
    for path in ("/World", "/World/envs", *(f"/World/envs/env_{index}" for index in range(ENVIRONMENTS))):
        UsdGeom.Xform.Define(stage, path)
    source = "/World/envs/env_0"
    for name, scale in BODY_SCALES.items():
        UsdGeom.Cube.Define(stage, f"{source}/{name}").AddScaleOp().Set(scale)
    for name, count in POINT_COUNTS.items():
        UsdGeom.Points.Define(stage, f"{source}/{name}").CreatePointsAttr([(0, 0, 0)] * count)
    for name in ("Front", "Wrist"):
        camera = UsdGeom.Camera.Define(stage, f"{source}/{name}").GetPrim()
        for attribute in INTRINSICS:
            camera.GetAttribute(attribute).Set(1.0)
    UsdShade.Material.Define(stage, f"{source}/Paint")
    shader = UsdShade.Shader.Define(stage, f"{source}/Paint/Shader")
    shader.CreateInput("diffuseColor", Sdf.ValueTypeNames.Color3f).Set((0, 0, 0))
    return stage


class Camera:
    """A stand-in for Isaac Lab's camera sensor: a pose for each environment, the render data and the outputs."""

    def __init__(self, renderer, device, name, outputs, width, random):
        from isaaclab.renderers.camera_render_spec import CameraRenderSpec
        from isaaclab.sensors.camera import CameraCfg
        from isaaclab.sensors.camera.camera_data import CameraData
        from isaaclab.utils.warp import ProxyArray

        self.name, self.paths, self.width, self.height = name, each(name), width, 2
        self.positions = Moving(random.uniform(-1, 1, (ENVIRONMENTS, 3)), 3, wp.vec3f, device)
        self.orientations = Moving(_rotations(random, ENVIRONMENTS), 0, wp.quatf, device)
        self.intrinsics = Moving(random.uniform(1, 2, (len(INTRINSICS), ENVIRONMENTS)), ENVIRONMENTS, float, device)
        self.frame_numbers = ProxyArray(wp.zeros(ENVIRONMENTS, dtype=wp.int64, device=device))
        config = CameraCfg(prim_path=self.paths[0], width=width, height=2, data_types=list(outputs), spawn=None)
        spec = CameraRenderSpec(config, str(device), ENVIRONMENTS, (self.paths[0],), ENVIRONMENTS)
        self.render_data = renderer.create_render_data(spec)
        formats = renderer.supported_output_types()
        self.data = CameraData.allocate(list(outputs), self.height, width, ENVIRONMENTS, str(device), formats)
        self.data.create_buffers(ENVIRONMENTS, str(device))
        self.pose = [ProxyArray(moving.array) for moving in (self.positions, self.orientations)]
        renderer.set_outputs(self.render_data, self.data.output)

    def expected_image(self, output, step):
        source, channels = OUTPUTS[output]
        columns = math.ceil(math.sqrt(ENVIRONMENTS))
        tiled = tiled_image(source, step, (columns * self.height, columns * self.width, channels))
        tiles = tiled.reshape(columns, self.height, columns, self.width, channels).swapaxes(1, 2)
        return tiles.reshape(-1, self.height, self.width, channels)[:ENVIRONMENTS]


@dataclass
class Frame:
    number: int
    scene: dict  # the values committed to ovrtx or ovstage, by path and attribute
    images: dict  # the images returned to the caller, by camera and output


class Lab:
    """A renderer and stand-in simulation data. Its work runs on the current stream of ``device``."""

    def __init__(self, doubles, device, path):
        self.doubles, self.device, self.path = doubles, device, path
        self._random = random = np.random.default_rng(0)
        self.bodies, self.clouds = each(*BODY_SCALES), each(*POINT_COUNTS)
        poses = np.hstack([random.uniform(-1, 1, (len(self.bodies), 3)), _rotations(random, len(self.bodies))])
        self.poses = Moving(poses, 3, wp.transformf, device)
        counts = list(POINT_COUNTS.values()) * ENVIRONMENTS
        self.ranges = dict(zip(self.clouds, zip(itertools.accumulate([0, *counts]), counts, strict=False), strict=True))
        self.points = Moving(random.uniform(-1, 1, (sum(counts), 3)), 3, wp.vec3f, device)
        self.colors = Moving(random.uniform(0, 1, (ENVIRONMENTS, 3)), 3, wp.vec3f, device)
        self.physics, self.renderer, self.materials, self.cameras = self._physics(), None, None, []
        # Changing intrinsics makes Isaac Lab wait for pending steps, so change them in one frame only.
        self.frame, self.calibrated_at = 0, 2

    def add_camera(self, name, outputs):
        self.cameras.append(Camera(self.renderer, self.device, name, outputs, 3 + len(self.cameras), self._random))

    def add_materials(self):
        """Randomised colours, which Isaac Lab takes only as a torch tensor."""
        from isaaclab.renderers.base_renderer import VisualMaterialBatch

        paths = [tuple(each(name)) for name in ("Paint", "Paint/Shader")]
        batch = VisualMaterialBatch("color", *paths, ("diffuseColor",) * ENVIRONMENTS, wp.to_torch(self.colors.array))
        self.materials = self.renderer.visual_material_writer((batch,))

    def step(self, late=False):
        """One frame, in the order in which Isaac Lab's render context and cameras make the calls."""
        renderer, cameras = self.renderer, self.cameras
        self.frame += 1
        if late:
            delay(self.device)
        moving = [self.poses, self.points, self.colors]
        for values in moving + [part for camera in cameras for part in (camera.positions, camera.intrinsics)]:
            values.advance(self.frame)
        self.physics.transforms_timestamp = self.physics.geometry_timestamp = self.frame
        if self.materials:
            self.materials()
        renderer.update_transforms()
        renderer.update_geometries()
        for camera in cameras:
            if self.frame == self.calibrated_at:
                matrices = camera.data.intrinsic_matrices.warp
                renderer.update_camera_intrinsics(camera.render_data, matrices, camera.intrinsics.array)
            renderer.update_camera(camera.render_data, *camera.pose, camera.data.intrinsic_matrices)
            renderer.prepare_capture(camera.render_data, camera.data, camera.frame_numbers)
        renderer.render_batch([camera.render_data for camera in cameras])
        for camera in cameras:
            renderer.read_output(camera.render_data, camera.data)

    def run(self, count, *, late=False, look=True):
        """Run ``count`` frames and return them. ``late`` delays a real GPU before each, to expose a missing fence.

        On a simulated GPU, nothing here synchronizes until after the last frame. On a real GPU, reading the scene store
        synchronizes after each frame. ``look=False`` skips that read and keeps only the images.
        """
        frames = []
        for _ in range(count):
            self.step(late)
            scene = {key: self.doubles.committed(*key) for key in self.expected_scene(self.frame)} if look else {}
            images = {(c.name, name): wp.clone(out.warp) for c in self.cameras for name, out in c.data.output.items()}
            frames.append(Frame(self.frame, scene, images))
        wp.synchronize_stream(self.device)
        for frame in frames:
            frame.images = {key: image.numpy() for key, image in frame.images.items()}
        return frames

    def expected_scene(self, frame):
        scene, scales = {}, itertools.cycle(BODY_SCALES.values())
        for path, pose, scale in zip(self.bodies, self.poses.at(frame), scales, strict=False):
            scene[path, "omni:xform"] = _matrix(pose[:3], pose[3:], np.diag(scale))
        for path, (start, count) in self.ranges.items():
            scene[path, "points"] = self.points.at(frame)[start : start + count]
        for camera in self.cameras:
            for index, path in enumerate(camera.paths):
                pose = camera.positions.at(frame)[index], camera.orientations.at(frame)[index]
                scene[path, "omni:xform"] = _matrix(*pose, _WORLD_TO_OPENGL)
                for name, values in zip(INTRINSICS, camera.intrinsics.at(self.calibrated_at), strict=True):
                    scene |= {(path, name): values[index]} if frame >= self.calibrated_at else {}
        if self.materials:
            shaders = zip(each("Paint/Shader"), self.colors.at(frame), strict=True)
            scene |= {(path, "inputs:diffuseColor"): color for path, color in shaders}
        return scene

    def expected_images(self, frame):
        step = max(frame - 1, 1) if self.path == "asynchronous" else frame  # that path shows the step before
        return {(c.name, name): c.expected_image(name, step) for c in self.cameras for name in c.data.output}

    def check(self, frames):
        """Assert that the scene store and the caller got each frame's values."""
        for frame in frames:
            scene, images = self.expected_scene(frame.number), self.expected_images(frame.number)
            for key, found in frame.scene.items():
                said = f"{key} in frame {frame.number}"
                np.testing.assert_allclose(np.ravel(found), np.ravel(scene[key]), atol=1e-5, err_msg=said)
            for key, found in frame.images.items():
                np.testing.assert_array_equal(found, images[key], err_msg=f"{key} in frame {frame.number}")

    def _physics(self):
        from isaaclab.scene_data import SceneDataBackend, SceneDataFormat

        poses, points = SceneDataFormat.Transform(), SceneDataFormat.Points()
        poses.transforms, points.points = self.poses.array, self.points.array
        batches, bodies = [(points, self.ranges)], self.bodies

        class Physics(SceneDataBackend):
            transforms, transform_paths, transform_count, transforms_timestamp = poses, bodies, len(bodies), 0

            def get_geometry_batches(self, output_format=None):
                return batches

        return Physics()


@contextlib.contextmanager
def running(doubles, device, path, renderer_type=None, *, outputs=(ALL_OTHERS, SHADED), materials=False, **settings):
    """Yield a ``Lab`` on one of the ``PATHS``, and close it in the way that Isaac Lab closes a simulation.

    ``renderer_type`` is ``OVRTXRenderer`` or a subclass. ``outputs`` has the output names for one or two cameras.
    ``settings`` go to ``OVRTXRendererCfg``; segmentation is not coloured unless they say so.
    """
    from isaaclab.assets import AssetBaseCfg
    from isaaclab.cloner import make_clone_plan
    from isaaclab.scene_data import SceneDataProvider
    from isaaclab.sim import SimulationContext
    from isaaclab_ov.renderers import OVRTXRendererCfg
    from isaaclab_ov.renderers.ovrtx_renderer import OVRTXBackend, OVRTXRenderer

    lab = Lab(doubles, device, path)
    origins = np.float32([(10 * index, 0, 0) for index in range(ENVIRONMENTS)])
    plan = make_clone_plan([AssetBaseCfg(prim_path="/World/envs/env_[^/]+")], [(0,)], ENVIRONMENTS, positions=origins)
    provider = SceneDataProvider(lab.physics)
    with contextlib.ExitStack() as stack:
        simulation = SimpleNamespace(
            device=str(device),
            get_scene_data_provider=lambda: provider,
            get_clone_plan=lambda: plan,
            get_or_create_backend=lambda config: stack.enter_context(contextlib.closing(OVRTXBackend(config))),
        )
        stack.enter_context(mock.patch.object(SimulationContext, "_instance", simulation))
        stack.enter_context(mock.patch.dict(os.environ, ISAAC_LAB_OVRTX_USE_OVSTAGE=str(int(path == "ovstage"))))
        settings = {"colorize_semantic_segmentation": False, "colorize_instance_segmentation": False} | settings
        lab.renderer = (renderer_type or OVRTXRenderer)(
            OVRTXRendererCfg(async_rendering=path == "asynchronous", **settings)
        )
        stack.callback(lab.renderer.close)
        lab.renderer.prepare_stage(_usd_stage(), ENVIRONMENTS)
        for name, names in zip(("Front", "Wrist"), outputs, strict=False):
            lab.add_camera(name, names)
        if materials:
            lab.add_materials()
            stack.callback(lab.materials.close)
        yield lab
