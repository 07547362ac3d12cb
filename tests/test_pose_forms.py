"""``poses_to_matrices`` on arrays as simulators hold them, against SciPy."""

import math

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device import DeviceMismatchError, poses_to_matrices
from ovrtx_device._core import pose_arguments
from ovrtx_device._core.device import adapt
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.support import needs
from tests.tiles.test_split import require_compiles_for_cuda

SHAPES = st.sampled_from([(12,), (3, 4), (4, 1, 3), (2, 3, 2)])
FLOATS = st.sampled_from([np.float32, np.float64])


def by_scipy(poses, scales=1, origins=0, offsets=(0, 0, 0, 0, 0, 0, 1), order="xyzw"):
    from scipy.spatial.transform import Rotation

    poses, offsets = np.float64(poses), np.broadcast_to(np.float64(offsets), poses.shape).copy()
    turns, mounts = (Rotation.from_quat(rows[:, 3:], scalar_first=order == "wxyz") for rows in (poses, offsets))
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3, :3] = (turns * mounts).as_matrix().transpose(0, 2, 1) * np.float64(scales)[..., None]
    matrices[:, 3, :3] = poses[:, :3] + turns.apply(offsets[:, :3]) + origins
    return matrices


def view_with_gaps(values, shape, is_strided):
    """The rows of ``values`` in this leading shape, inside a larger array if ``is_strided``."""
    values = values.reshape(*shape, *values.shape[1:])
    if not is_strided:
        return wp.array(values)
    whole = wp.array(np.pad(values, 1, constant_values=7))
    return whole[(slice(1, -1),) * values.ndim]


@needs("scipy")
@settings(max_examples=30)
@given(data=st.data(), form=st.sampled_from(["rows", "pair", "matrices", "nines"]), seed=st.integers(0, 99))
def test_every_layout_and_option_agrees_with_scipy(data, form, seed, device):
    random, order = np.random.default_rng(seed), data.draw(st.sampled_from(["xyzw", "wxyz"]))

    def on_device(values, shape=None):
        return view_with_gaps(values, shape or data.draw(SHAPES), data.draw(st.booleans()))

    def numbers(*item):
        return random.normal(size=(12, *item)).astype(data.draw(FLOATS))

    poses, shape = numbers(7), data.draw(st.sampled_from([(12,), (3, 4)]) if form == "matrices" else SHAPES)
    identity = np.eye(7)[3 if order == "wxyz" else 6]
    turns = by_scipy(poses, offsets=identity, order=order)[:, :3, :3].transpose(0, 2, 1)
    orientations = {"pair": poses[:, 3:], "matrices": turns, "nines": turns.reshape(12, 9)}.get(form)
    given_poses = (
        on_device(poses, shape) if form == "rows" else (on_device(poses[:, :3], shape), on_device(orientations, shape))
    )
    possible = {
        "scales": numbers(*data.draw(st.sampled_from([(), (3,)]))),
        "indices": random.integers(0, 12, 12).astype(data.draw(st.sampled_from([np.int32, np.int64]))),
        "origins": numbers(3),
        "offsets": numbers(7),
    }
    host = {name: values for name, values in possible.items() if data.draw(st.booleans())}
    out = wp.zeros([length + 1 for length in data.draw(SHAPES)], wp.mat44d)
    inside = out[(slice(1, None),) * out.ndim]
    options = {name: on_device(values) for name, values in host.items()}
    poses_to_matrices(given_poses, inside, quaternion_order=order, **options)

    scales = host.get("scales", np.ones(12)).reshape(12, -1)
    chosen = poses[host.get("indices", slice(None))]
    expected = by_scipy(chosen, scales, host.get("origins", 0), host.get("offsets", identity), order)
    np.testing.assert_allclose(inside.numpy().reshape(12, 4, 4), expected, rtol=0, atol=1e-12)
    assert not out.numpy()[0].any()


@needs("scipy")
@pytest.mark.torch
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3, 2), (2, 2, 1, 3, 2)])
def test_torch_views_with_any_number_of_leading_axes(shape, device):
    import torch

    count = math.prod(shape)
    host = np.random.default_rng(0).normal(size=(count, 13))
    state, expected = torch.tensor(host, device=str(device)).reshape(*shape, 13), by_scipy(host[:, :7])
    frames = torch.tensor(expected, device=str(device)).reshape(*shape, 4, 4).mT
    for poses in (state[..., :7], (frames[..., :3, 3], frames[..., :3, :3])):
        out = torch.zeros((*shape, 4, 4), dtype=torch.float64, device=str(device))
        poses_to_matrices(poses, out)
        np.testing.assert_allclose(out.cpu().reshape(-1, 4, 4), expected, atol=1e-12)


@pytest.mark.torch
def test_one_origin_for_each_world_is_an_expanded_view(device):
    import torch

    origins, out = torch.tensor([[[1.0, 2, 3]], [[4, 5, 6]]], device=str(device)), wp.zeros(6, wp.mat44d)
    poses_to_matrices(wp.zeros((2, 3), wp.transform), out, origins=origins.expand(2, 3, 3))
    assert out.numpy()[:, 3, 0].tolist() == [1, 1, 1, 4, 4, 4]


def test_variants_that_differ_only_in_strides_or_quaternion_order_get_different_kernels(device):
    """Warp names a kernel by a hash, which has to cover what each variant leaves out."""
    state, out = wp.array(np.arange(42.0).reshape(2, 3, 7)), wp.zeros(4, wp.mat44d)
    seen = []
    for poses in (state[:, 1:], state[:, 1:].contiguous()):
        for order in ("xyzw", "wxyz"):
            poses_to_matrices(poses, out, quaternion_order=order)
            seen.append(out.numpy().tolist())
    assert seen[0] == seen[2] != seen[1] == seen[3]


def test_out_needs_only_8_byte_alignment(device):
    numbers = wp.zeros((2, 17), wp.float64)
    poses_to_matrices(wp.zeros(2, wp.transform), numbers[:, 1:])
    assert numbers.numpy().tolist() == [[0, *np.eye(4).ravel()]] * 2


def test_arrays_at_new_addresses_reuse_the_launch(device, mocker):
    def call(value):
        arrays = [
            wp.full(2, value, wp.vec3),
            wp.zeros(2, wp.quat),
            wp.full(2, 10 * value, wp.vec3),
            wp.zeros(2, wp.mat44d),
        ]
        poses_to_matrices(tuple(arrays[:2]), arrays[3], origins=arrays[2])
        return arrays

    first, launch = call(1.0), mocker.spy(wp, "launch")
    second = call(2.0)
    launch.assert_not_called()
    assert [arrays[3].numpy()[1, 3, 0] for arrays in (first, second)] == [11, 22]


@pytest.mark.parametrize("name", ["poses", "scales", "origins", "offsets"])
def test_the_simulation_sees_the_kernel_read_each_array(name):
    with pytest.raises(SimulationError, match="poses_to_matrices"), simulated_gpus(1) as gpus:
        arrays = {"poses": wp.zeros((2, 7)), "scales": wp.zeros(2), "origins": wp.zeros((2, 3))}
        arrays |= {"offsets": wp.zeros((2, 7)), "out": wp.zeros(2, wp.mat44d)}
        wp.synchronize()
        with wp.ScopedStream(gpus.non_blocking_stream("cuda:0"), sync_enter=False):
            arrays[name].fill_(1.0)
        poses_to_matrices(**arrays)


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        (lambda: {"quaternion_order": "wzyx"}, ValueError, "'xyzw', as in Warp, or 'wxyz'"),
        (lambda: {"quaternion_order": ["w"]}, ValueError, r"found \['w'\]"),
        (lambda: {"origins": wp.zeros(6, wp.vec3, "cuda:1")}, DeviceMismatchError, "origins on cuda:0"),
        (lambda: {"offsets": np.zeros((6, 7))}, DeviceMismatchError, "offsets on cuda:0"),
        (lambda: {"origins": wp.zeros(2, wp.vec3)}, ValueError, "origins to have 6 rows.* repeat"),
        (lambda: {"origins": wp.zeros(6, wp.quat)}, TypeError, "found quatf in shape"),
        (lambda: {"offsets": wp.zeros(1, wp.transform)}, ValueError, "offsets to have 6 rows"),
        (lambda: {"offsets": wp.zeros(6, wp.spatial_vector)}, TypeError, "found spatial_vectorf in shape"),
        (lambda: {"scales": wp.zeros(2, wp.vec3)}, ValueError, "scales to have 6 rows"),
        (lambda: {"scales": wp.zeros(6, wp.float16)}, TypeError, "found float16"),
        (lambda: {"poses": wp.zeros((2, 3, 13))}, TypeError, "Slice"),
        (lambda: {"poses": (wp.zeros(6, wp.quat), wp.zeros(6, wp.vec3))}, TypeError, "the positions"),
        (lambda: {"poses": (wp.zeros(6, wp.vec3), wp.zeros(6, wp.mat44))}, TypeError, "found mat44f"),
        (lambda: {"poses": (wp.zeros(6, wp.vec3), wp.zeros(6, wp.mat22))}, TypeError, "found mat22f"),
        (lambda: {"poses": (wp.zeros((2, 3), wp.vec3), wp.zeros((3, 2), wp.quat))}, ValueError, "Transpose"),
        (lambda: {"poses": wp.zeros((3, 3, 3, 3), wp.transform)[1:, 1:, 1:, 1:]}, ValueError, "at most 3 leading"),
        (lambda: {"out": wp.zeros((6, 4, 4), wp.float64).transpose((0, 2, 1))}, ValueError, "side by side"),
    ],
)
def test_bad_arguments_are_refused_before_the_launch(change, error, said, simulated, mocker):
    arguments = {"poses": wp.zeros((2, 3), wp.transform), "out": wp.zeros(6, wp.mat44d)} | change()
    launch = mocker.spy(wp.Launch, "launch")
    with pytest.raises(error, match=said):
        poses_to_matrices(**arguments)
    launch.assert_not_called()


@pytest.mark.parametrize("orientation", [wp.quat, wp.mat33])
def test_the_kernel_compiles_for_cuda(orientation, cpu, mocker, tmp_path):
    adapt(cpu).recorded_launches.clear()
    made = mocker.spy(pose_arguments, "pose_kernel")
    with wp.ScopedDevice(cpu):
        poses = wp.zeros((2, 3), wp.vec3)[:, 1:], wp.zeros((2, 2), orientation)
        options = {"scales": wp.zeros(4), "origins": wp.zeros((4, 3)), "offsets": wp.zeros((4, 7))}
        poses_to_matrices(poses, wp.zeros(4, wp.mat44d), indices=wp.zeros(4, wp.int64), **options)
    assert ".entry " in require_compiles_for_cuda(made.spy_return.module, tmp_path)
