"""``poses_to_matrices`` against kernels written for one layout: as a call, and in a graph, where only kernels count."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import warp as wp

from benchmarks.harness import Effort, Row, race, require_same
from ovrtx_device import poses_to_matrices

wp.set_module_options({"enable_backward": False})

_BODIES, _LAUNCHES = 16, 10


@wp.func
def _matrix(position: wp.vec3d, rotation: wp.quatd, scale: wp.vec3d) -> wp.mat44d:
    return wp.transpose(wp.transform_compose(position, wp.normalize(rotation), scale))


@wp.func
def _w_first(row: wp.array[float]) -> wp.quatd:
    return wp.quatd(wp.quat(row[4], row[5], row[6], row[3]))


@wp.kernel
def plain_by_hand(poses: wp.array[wp.transform], out: wp.array[wp.mat44d]) -> None:
    pose = poses[wp.tid()]
    out[wp.tid()] = _matrix(wp.vec3d(pose.p), wp.quatd(pose.q), wp.vec3d(wp.float64(1.0)))


@wp.kernel
def full_by_hand(
    state: wp.array3d[float],
    indices: wp.array[int],
    scales: wp.array[wp.vec3],
    origins: wp.array[wp.vec3],
    offsets: wp.array2d[float],
    out: wp.array[wp.mat44d],
) -> None:
    i = wp.tid()
    pose, offset = state[indices[i] // _BODIES, indices[i] % _BODIES], offsets[i]
    rotation = wp.normalize(_w_first(pose))
    mount = wp.quat_rotate(rotation, wp.vec3d(wp.vec3(offset[0], offset[1], offset[2])))
    position = wp.vec3d(wp.vec3(pose[0], pose[1], pose[2])) + mount + wp.vec3d(origins[i])
    out[i] = _matrix(position, rotation * _w_first(offset), wp.vec3d(scales[i]))


def kernel(device: wp.Device, effort: Effort) -> Iterator[Row]:
    for worlds in (effort.size(64), effort.size(4096), effort.size(65536)):
        yield from _rows(device, effort, worlds)


def _rows(device: wp.Device, effort: Effort, worlds: int) -> Iterator[Row]:
    random, count = np.random.default_rng(0), worlds * _BODIES

    def numbers(*shape: int, dtype: type = float) -> wp.array:
        return wp.array(random.normal(size=shape), dtype=dtype, device=device)

    poses, state = numbers(count, 7, dtype=wp.transform), numbers(worlds, _BODIES + 1, 13)[:, 1:, :7]
    arrays = {
        "indices": wp.array(np.arange(count)[::-1].copy(), dtype=int, device=device),
        "scales": numbers(count, 3, dtype=wp.vec3),
        "origins": numbers(count, 3, dtype=wp.vec3),
        "offsets": numbers(count, 7),
    }
    theirs, ours = (wp.zeros(count, wp.mat44d, device) for _ in range(2))
    cases = {
        "plain": (plain_by_hand, [poses], {}),
        "every option": (full_by_hand, [state, *arrays.values()], {**arrays, "quaternion_order": "wxyz"}),
    }
    for name, (by_hand, inputs, options) in cases.items():
        calls = {
            "theirs": functools.partial(wp.launch, by_hand, count, inputs, [theirs], device=device),
            "ours": functools.partial(poses_to_matrices, inputs[0], ours, **options),
        }
        us, work = race(device, effort, calls), f"{count:,} poses to matrices, {name}"
        difference = np.abs(ours.numpy() - theirs.numpy())
        require_same(work, np.zeros_like(difference), ours=difference.round(9))
        yield Row(work, "a kernel written for it", us["theirs"], us["ours"], 1 / 1.2)
        us = race(device, effort, {way: _in_a_graph(device, call) for way, call in calls.items()})
        yield Row(f"{work}, in a graph", "the same", us["theirs"] / _LAUNCHES, us["ours"] / _LAUNCHES, 1 / 1.2)


def _in_a_graph(device: wp.Device, call: Callable[[], object]) -> Callable[[], object]:
    with wp.ScopedCapture(device) as capture:
        for _ in range(_LAUNCHES):
            call()
    return functools.partial(wp.capture_launch, capture.graph)
