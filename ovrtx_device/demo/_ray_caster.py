"""A ray caster in plain Warp (not RTX) that draws the demo's scene from the transforms and points in a scene store."""

# mypy: disable-error-code="untyped-decorator, call-arg"

from collections.abc import Callable

import numpy as np
import warp as wp

from ovrtx_device.demo.scene import APERTURE, BODIES, COLOR, DEPTH, FOCAL_LENGTH, PARTICLE_COLOR, PARTICLE_RADIUS, Scene

# With its loops unrolled, the NVRTC of Warp 1.17 compiles `_draw` to code that makes an illegal access.
wp.set_module_options({"enable_backward": False, "max_unroll": 1})

_PER_ENVIRONMENT = len(BODIES)
_SUN = wp.normalize(wp.vec3(-0.45, -0.35, 0.82))
_WATER = wp.vec3(*PARTICLE_COLOR)
_FAR = 1.0e9


@wp.struct
class _World:
    to_body: wp.array[wp.mat44]  # from the world into each body's unit shape
    is_cube: wp.array[int]
    colors: wp.array[wp.vec3]
    points: wp.array[wp.vec3]
    starts: wp.array[int]  # of each environment's points
    bounds: wp.array[wp.vec4]  # a ball around each environment's points


@wp.struct
class _Hit:
    distance: float
    normal: wp.vec3
    color: wp.vec3


@wp.func
def _ball(origin: wp.vec3, direction: wp.vec3, radius: float) -> float:
    """How far along ``direction`` the ray enters a ball at zero; negative if it starts inside or past it."""
    along = -wp.dot(origin, direction) / wp.length_sq(direction)
    inside = radius * radius - wp.length_sq(origin + along * direction)
    if inside < 0.0:
        return _FAR
    return along - wp.sqrt(inside / wp.length_sq(direction))  # type: ignore[no-any-return]


@wp.func
def _cube(origin: wp.vec3, direction: wp.vec3) -> float:
    near, far = wp.cw_div(wp.vec3(-1.0) - origin, direction), wp.cw_div(wp.vec3(1.0) - origin, direction)
    enters = wp.max(wp.min(near, far))
    return wp.where(enters <= wp.min(wp.max(near, far)), enters, _FAR)  # type: ignore[no-any-return]


@wp.func
def _trace(world: _World, environment: int, origin: wp.vec3, direction: wp.vec3) -> _Hit:
    hit = _Hit()
    hit.distance = _FAR
    for index in range(environment * _PER_ENVIRONMENT, (environment + 1) * _PER_ENVIRONMENT):
        to_body, body = world.to_body[index], index % _PER_ENVIRONMENT
        start, heading = wp.transform_point(to_body, origin), wp.transform_vector(to_body, direction)
        distance = wp.where(world.is_cube[body] != 0, _cube(start, heading), _ball(start, heading, 1.0))
        if distance > 0.0 and distance < hit.distance:
            normal = start + distance * heading
            if world.is_cube[body] != 0:  # high powers pick the face, and round its edges a little
                normal = wp.vec3(normal[0] ** 31.0, normal[1] ** 31.0, normal[2] ** 31.0)
            hit = _Hit(distance, wp.normalize(wp.transform_vector(wp.transpose(to_body), normal)), world.colors[body])
    bound = world.bounds[environment]
    if _ball(origin - wp.vec3(bound[0], bound[1], bound[2]), direction, bound[3]) < hit.distance:
        for index in range(world.starts[environment], world.starts[environment + 1]):
            offset = origin - world.points[index]
            distance = _ball(offset, direction, PARTICLE_RADIUS)
            if distance > 0.0 and distance < hit.distance:
                hit = _Hit(distance, wp.normalize(offset + distance * direction), _WATER)
    if direction[2] < 0.0 and -origin[2] / direction[2] < hit.distance:
        distance = -origin[2] / direction[2]
        place = origin + distance * direction
        square = (int(wp.floor(place[0])) + int(wp.floor(place[1]))) & 1
        hit = _Hit(distance, wp.vec3(0.0, 0.0, 1.0), wp.vec3(0.50, 0.52, 0.55) + wp.vec3(0.14) * float(square))
    return hit


@wp.func
def _shade(world: _World, environment: int, origin: wp.vec3, direction: wp.vec3, hit: _Hit) -> wp.vec3:
    sky = wp.lerp(wp.vec3(0.80, 0.86, 0.95), wp.vec3(0.25, 0.45, 0.85), wp.clamp(4.0 * direction[2], 0.0, 1.0))
    if hit.distance >= _FAR:
        return sky
    surface = origin + hit.distance * direction + 0.002 * hit.normal
    sun = wp.max(wp.dot(hit.normal, _SUN), 0.0)
    if sun > 0.0 and _trace(world, environment, surface, _SUN).distance < _FAR:
        sun = 0.0
    light = wp.vec3(0.27, 0.31, 0.39) * (0.8 + 0.25 * hit.normal[2]) + wp.vec3(0.95, 0.88, 0.76) * sun
    glint = sun * wp.max(wp.dot(hit.normal, wp.normalize(_SUN - direction)), 0.0) ** 90.0
    haze = 1.0 - wp.exp(-0.0016 * hit.distance * hit.distance)
    return wp.lerp(wp.cw_mul(hit.color, light) + wp.vec3(0.6 * glint), sky, haze)


@wp.kernel
def _invert(xforms: wp.array[wp.mat44d], to_body: wp.array[wp.mat44]) -> None:
    to_body[wp.tid()] = wp.mat44(wp.inverse(wp.transpose(xforms[wp.tid()])))


@wp.kernel
def _enclose(points: wp.array[wp.vec3], starts: wp.array[int], bounds: wp.array[wp.vec4]) -> None:
    environment = wp.tid()
    low, high = wp.vec3(_FAR), wp.vec3(-_FAR)
    for index in range(starts[environment], starts[environment + 1]):
        low = wp.min(low, points[index])
        high = wp.max(high, points[index])
    centre = (low + high) / 2.0
    bounds[environment] = wp.vec4(centre[0], centre[1], centre[2], wp.length(high - centre) + PARTICLE_RADIUS)


@wp.kernel
def _draw(
    world: _World, cameras: wp.array[wp.mat44d], tile: wp.vec2i, color: wp.array3d[wp.uint8], depth: wp.array3d[float]
) -> None:
    row, column = wp.tid()
    environment = row // tile[1] * (color.shape[1] // tile[0]) + column // tile[0]
    total, nearest = wp.vec3(), float(wp.inf)
    if environment < cameras.shape[0]:
        to_world = wp.transpose(wp.mat44(cameras[environment]))
        origin = wp.transform_point(to_world, wp.vec3())
        pixel = APERTURE / FOCAL_LENGTH / float(tile[0])
        for sample in range(4):
            x = float(column % tile[0]) + 0.25 + 0.5 * float(sample % 2) - 0.5 * float(tile[0])
            y = float(row % tile[1]) + 0.25 + 0.5 * float(sample // 2) - 0.5 * float(tile[1])
            ray = wp.vec3(x * pixel, -y * pixel, -1.0)  # a USD camera looks down its -z
            direction = wp.normalize(wp.transform_vector(to_world, ray))
            hit = _trace(world, environment, origin, direction)
            total += _shade(world, environment, origin, direction, hit) / 4.0
            if hit.distance < _FAR:
                nearest = wp.min(nearest, hit.distance / wp.length(ray))
    for channel in range(3):
        color[row, column, channel] = wp.uint8(255.0 * wp.clamp(total[channel], 0.0, 1.0) ** (1.0 / 2.2))
    color[row, column, 3] = wp.uint8(255)
    depth[row, column, 0] = nearest


class RayCaster:
    """Draws the images for ``builtin.Renderer``, which makes its own stream current and calls this as its painter."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._world: _World | None = None

    def __call__(self, read: Callable[[list[str], str], wp.array], outputs: dict[str, wp.array]) -> None:
        scene, device = self._scene, outputs[COLOR].device
        world = self._world = self._world or self._make_world(device)
        bodies = read(scene.body_paths, "omni:xform").reshape((-1, 4, 4)).view(wp.mat44d)
        cameras = read(scene.camera_paths, "omni:xform").reshape((-1, 4, 4)).view(wp.mat44d)
        wp.copy(world.points, read(scene.fountain_paths, "points").reshape((-1, 3)).view(wp.vec3))
        wp.launch(_invert, len(bodies), [bodies], [world.to_body], device=device)
        wp.launch(_enclose, scene.environments, [world.points, world.starts], [world.bounds], device=device)
        inputs = [world, cameras, wp.vec2i(scene.width, scene.height)]
        wp.launch(_draw, outputs[COLOR].shape[:2], inputs, [outputs[COLOR], outputs[DEPTH]], device=device)

    def _make_world(self, device: wp.Device) -> _World:
        scene, world = self._scene, _World()
        world.to_body = wp.zeros(len(scene.body_paths), wp.mat44, device)
        world.is_cube = wp.array([body.kind == "Cube" for body in BODIES], int, device=device)
        world.colors = wp.array([body.color for body in BODIES], wp.vec3, device=device)
        world.points = wp.zeros(sum(scene.fountain_sizes), wp.vec3, device)
        world.starts = wp.array(np.cumsum([0, *scene.fountain_sizes]), int, device=device)
        world.bounds = wp.zeros(scene.environments, wp.vec4, device)
        return world
