"""``poses_to_matrices`` against NumPy."""

import weakref

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device import (
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    poses_to_matrices,
    write_attribute_from_warp,
)
from ovrtx_device._core.device import adapt
from ovrtx_device._core.warp_internals import owner_of


def expected(poses, scales):
    """Each row is where an axis goes, by Rodrigues' formula."""
    poses = poses.astype(np.float64)
    turns = poses[:, 3:] / np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    axis, w = turns[:, None, :3], turns[:, None, 3:]
    twice = 2 * np.cross(axis, np.eye(3))
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3, :3] = (np.eye(3) + w * twice + np.cross(axis, twice)) * scales.reshape(len(poses), -1, 1)
    matrices[:, 3, :3] = poses[:, :3]
    return matrices


@settings(max_examples=60)
@given(
    form=st.sampled_from(["transforms", "rows", "pair", "strided"]),
    scalars=st.tuples(*[st.sampled_from([np.float32, np.float64])] * 2),
    scale_shape=st.sampled_from([None, (), (3,)]),
    index_type=st.sampled_from([None, np.int32, np.int64, np.uint32]),
    out_shape=st.sampled_from([(), (4, 4), (16,)]),
    seed=st.integers(0, 99),
)
def test_every_form_agrees_with_numpy(form, scalars, scale_shape, index_type, out_shape, seed, device):
    rng = np.random.default_rng(seed)
    poses = (rng.normal(size=(5, 7)) * [1e4, 1e4, 1e4, 1, 1, 1, 1]).astype(scalars[0])
    indices = np.arange(5) if index_type is None else rng.integers(0, 5, 8).astype(index_type)
    scales = (
        np.ones(len(indices))
        if scale_shape is None
        else rng.normal(size=(len(indices), *scale_shape)).astype(scalars[1])
    )
    table = wp.array(poses)
    given_poses = {
        "transforms": wp.array(poses, dtype=wp.transformf if scalars[0] is np.float32 else wp.transformd),
        "rows": table,
        "pair": (table[:, :3], table[:, 3:]),
        "strided": wp.array(poses.T.copy()).transpose(),
    }[form]
    out = wp.zeros((len(indices), *out_shape), wp.float64 if out_shape else wp.mat44d)
    options = {
        "scales": None if scale_shape is None else wp.array(scales),
        "indices": None if index_type is None else wp.array(indices),
    }
    poses_to_matrices(given_poses, out, **options)
    np.testing.assert_allclose(out.numpy().reshape(-1, 4, 4), expected(poses[indices], scales), rtol=0, atol=1e-12)


@pytest.mark.parametrize("index", [-1, -2, 2, 2**31 - 1, 2**32, 2**32 + 1, 2**32 - 1, -(2**32)])
def test_an_index_out_of_range_leaves_its_matrix_and_the_next_hand_off_raises_once(index, device, raw):
    poses, out = wp.zeros(3, wp.transform)[:2], wp.full(2, 7.0, wp.mat44d)
    indices = wp.array(np.array([1, index], np.int32 if abs(index) < 2**31 else np.int64))
    poses_to_matrices(poses, out, indices=indices)
    assert np.array_equal(out.numpy()[0], np.eye(4))  # a quaternion of zeros is no rotation
    assert (out.numpy()[1] == 7).all()
    if index != -1:
        with pytest.raises(IndexError, match=f"the index {index}, which no pose has"):
            write_attribute_from_warp(raw, out, device)
    write_attribute_from_warp(raw, out, device)
    raw.write.assert_called_once()


def test_an_out_of_range_index_in_a_graph_replay_is_reported(device, raw):
    poses, out, indices = wp.zeros(1, wp.transform), wp.zeros(1, wp.mat44d), wp.zeros(1, int)
    poses_to_matrices(poses, out)
    adapt(device).bad_index, adapt(device).recorded_launches = None, {}  # as in a new process
    with wp.ScopedCapture(device) as capture:
        poses_to_matrices(poses, out, indices=indices)
    indices.fill_(5)
    wp.capture_launch(capture.graph)
    wp.synchronize_device(device)
    with pytest.raises(IndexError, match="the index 5"), map_attribute_for_warp_writes(raw, device):
        pass
    raw.map.assert_not_called()


@pytest.mark.torch
def test_matrices_in_a_torch_tensor_get_a_new_version(device):
    import torch

    out = torch.zeros((1, 4, 4), dtype=torch.float64, device=str(device))
    poses_to_matrices(wp.zeros(1, wp.transform), out)
    assert out._version == 1


def test_poses_to_matrices_can_be_captured_before_it_has_run_on_these_arrays(device):
    poses, out = wp.zeros(1, wp.transformd), wp.zeros(1, wp.mat44d)
    poses_to_matrices(wp.zeros(1, wp.transform), out)
    with wp.ScopedCapture(device) as capture:
        poses_to_matrices(poses, out)
    poses.assign([[4, 5, 6, 0, 0, 0, 1]])
    wp.capture_launch(capture.graph)
    assert out.numpy()[0, 3].tolist() == [4, 5, 6, 1]


def test_a_steady_frame_prepares_no_launch_and_keeps_no_array(device, mocker):
    poses, out = wp.zeros(2, wp.transform), wp.zeros(2, wp.mat44d)
    poses_to_matrices(poses, out)
    launch = mocker.spy(wp, "launch")
    poses_to_matrices(poses, out)
    launch.assert_not_called()
    alive = weakref.ref(out)
    del out
    assert alive() is None
    poses_to_matrices(wp.zeros(0, wp.transform), wp.zeros(0, wp.mat44d))


@pytest.mark.torch
def test_torch_tensors_are_accepted(device):
    import torch

    state = torch.tensor([[1.0, 2, 3, 0, 0, 1, 0, 9, 9], [4, 5, 6, 0, 0, 0, 1, 9, 9]], device=str(device))
    out, indices = (
        torch.zeros(2, 4, 4, dtype=torch.float64, device=str(device)),
        torch.tensor([1, 0], device=str(device)),
    )
    poses_to_matrices(state[:, :7], out, indices=indices)
    wp.synchronize_device()
    np.testing.assert_allclose(out.cpu(), expected(state.cpu().numpy()[::-1, :7], np.ones(2)), atol=1e-12)


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        (lambda: {"poses": wp.zeros(2, wp.transform, "cuda:1")}, DeviceMismatchError, "the poses on cuda:0"),
        (lambda: {"indices": np.zeros(2, np.int32)}, DeviceMismatchError, "indices on cuda:0"),
        (lambda: {"poses": wp.zeros(3, wp.transform)}, ValueError, "2 matrices of out, found 3"),
        (lambda: {"poses": wp.zeros((2, 6))}, TypeError, "rows of 7"),
        (lambda: {"poses": (wp.zeros(2, wp.vec3f), wp.zeros(1, wp.quatf))}, ValueError, "one for each position"),
        (lambda: {"poses": wp.array(ptr=64, dtype=wp.transform, shape=2, strides=(2**31,))}, ValueError, "2 GiB"),
        (lambda: {"out": wp.array(ptr=64, dtype=wp.mat44d, shape=2, strides=(2**31,))}, ValueError, "2 GiB"),
        (lambda: {"out": wp.zeros(2, wp.mat44f)}, TypeError, "mat44d"),
        (lambda: {"scales": wp.zeros(1)}, ValueError, "scales to have 2 rows"),
        (lambda: {"scales": [1.0, 2.0]}, TypeError, "found list"),
        (lambda: {"indices": wp.zeros(2)}, TypeError, "int32"),
        (lambda: {"indices": wp.zeros(1, int)}, ValueError, "indices to have 2 rows"),
    ],
)
def test_bad_arguments_are_refused(change, error, said, simulated):
    with pytest.raises(error, match=said):
        poses_to_matrices(**{"poses": wp.zeros(2, wp.transform), "out": wp.zeros(2, wp.mat44d)} | change())


def test_a_read_only_out_is_refused():
    out = np.broadcast_to(np.eye(4), (1, 4, 4))
    with pytest.raises(ValueError, match="read-only"):
        poses_to_matrices(np.zeros((1, 7)), out)


def test_a_captured_launch_references_the_callers_arrays(device, mocker):
    poses, out = wp.zeros(2, wp.transform), wp.zeros(2, wp.mat44d)
    poses_to_matrices(poses, out)
    launch = mocker.spy(wp, "launch")
    with wp.ScopedCapture(device):
        poses_to_matrices(poses, out)
    assert owner_of(launch.call_args.args[2][0]) is poses
