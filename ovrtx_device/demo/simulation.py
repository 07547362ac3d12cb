"""The demo's stand-in for a physics engine: bodies that hop in a circle around a fountain."""

# mypy: disable-error-code="untyped-decorator"

import numpy as np
import warp as wp

from ovrtx_device.demo.scene import BODIES, SPACING, Scene

wp.set_module_options({"enable_backward": False})

STEP = 1 / 30
_GRAVITY = 9.81


@wp.kernel
def _move_bodies(poses: wp.array[wp.transform], velocities: wp.array[wp.vec3], sizes: wp.array[float]) -> None:
    i = wp.tid()
    position = wp.transform_get_translation(poses[i])
    outward = wp.vec3(position[0] - SPACING * wp.round(position[0] / SPACING), position[1], 0.0)
    velocity = velocities[i] - (0.6 * outward + wp.vec3(0.0, 0.0, _GRAVITY)) * STEP
    position += velocity * STEP
    if position[2] < 1.5 * sizes[i]:
        velocity[2] = 2.4 + 0.3 * float(i % 5)
    spin = wp.quat_from_axis_angle(wp.normalize(wp.vec3(1.0, float(i % 3), 2.0)), 1.5 * STEP)
    poses[i] = wp.transform(position, wp.normalize(spin * wp.transform_get_rotation(poses[i])))
    velocities[i] = velocity


@wp.kernel
def _move_particles(points: wp.array[wp.vec3], velocities: wp.array[wp.vec3], seed: int) -> None:
    i = wp.tid()
    velocity = velocities[i] - wp.vec3(0.0, 0.0, _GRAVITY * STEP)
    point = points[i] + velocity * STEP
    if point[2] < 0.0:
        state = wp.rand_init(seed, i)
        angle, spread = wp.randf(state, 0.0, wp.tau), wp.randf(state, 0.2, 0.7)
        point = wp.vec3(SPACING * wp.round(point[0] / SPACING), 0.0, 0.05)
        velocity = wp.vec3(spread * wp.cos(angle), spread * wp.sin(angle), wp.randf(state, 4.8, 6.2))
    points[i] = point
    velocities[i] = velocity


@wp.kernel
def _move_cameras(poses: wp.array[wp.transform], time: float) -> None:
    i = wp.tid()
    angle, tilt = 1.7 * float(i) + 0.2 * time, 1.36 - 0.09 * float(i % 4)
    rotation = wp.quat_from_axis_angle(wp.vec3(0.0, 0.0, 1.0), angle) * wp.quat_rpy(tilt, 0.0, 0.0)
    target = wp.vec3(SPACING * float(i), 0.0, 0.75)
    poses[i] = wp.transform(target + wp.quat_rotate(rotation, wp.vec3(0.0, 0.0, 6.6)), rotation)


class Simulation:
    """World-space state on ``device``, in the order of the scene's path lists."""

    def __init__(self, scene: Scene, device: wp.Device) -> None:
        self.device = device
        self._steps = 0
        rng = np.random.default_rng(1)
        environment, body = np.divmod(np.arange(len(scene.body_paths)), len(BODIES))
        angle = 2 * np.pi * body / len(BODIES) + environment
        x, y, zero = 1.75 * np.cos(angle), 1.75 * np.sin(angle), np.zeros(len(angle))
        poses = [x + SPACING * environment, y, rng.uniform(0.8, 1.3, len(angle)), zero, zero, zero, zero + 1]
        self.body_poses = wp.array(np.stack(poses, 1), dtype=wp.transform, device=device)
        self.body_sizes = wp.array(scene.body_sizes, dtype=float, device=device)
        self._body_velocities = wp.array(np.stack([-y, x, zero], 1) * 0.6**0.5, dtype=wp.vec3, device=device)

        points = np.zeros((sum(scene.fountain_sizes), 3))
        points[:, 0] = SPACING * np.repeat(np.arange(scene.environments), scene.fountain_sizes)
        self.points = wp.array(points, dtype=wp.vec3, device=device)
        velocities = rng.uniform((-0.4, -0.4, 0), (0.4, 0.4, 6), points.shape)
        self._point_velocities = wp.array(velocities, dtype=wp.vec3, device=device)

        self.camera_poses = wp.zeros(scene.environments, dtype=wp.transform, device=device)
        self.step()

    def step(self) -> None:
        """Advance by one frame, on the device's current stream."""
        self._steps += 1
        for kernel, moved, others in (
            (_move_bodies, self.body_poses, [self._body_velocities, self.body_sizes]),
            (_move_particles, self.points, [self._point_velocities, self._steps]),
            (_move_cameras, self.camera_poses, [self._steps * STEP]),
        ):
            wp.launch(kernel, len(moved), [moved, *others], device=self.device)
