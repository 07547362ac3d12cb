"""World poses on real ovstage, against the world matrices that it derives."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device import ClosedError, map_attribute_for_warp_writes, poses_to_matrices, write_attribute_from_warp
from tests.stage.scenes import add_ball, load
from tests.support import held

pytestmark = pytest.mark.ovstage


def prim(name, children="", translate=(0, 0, 0), rotate=(0, 0, 0), scale=(1, 1, 1)):
    return f"""def Xform "{name}" {{
        double3 xformOp:translate = {translate}
        double3 xformOp:rotateXYZ = {rotate}
        double3 xformOp:scale = {scale}
        uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:rotateXYZ", "xformOp:scale"]
        {children}
    }}
    """


HAND = prim("hand", prim("ring", translate=(1, 0, 0)), (0, 0, 1), scale=(0.25, 0.5, 1))
ARM = prim("arm", HAND, (1, 0, 0), (10, 20, 30))
USDA = "#usda 1.0\n" + prim("Env", prim("base", ARM), (100, -50, 0), (0, 0, 40), (2, 2, 2))
LINKS = ["/Env/base", "/Env/base/arm", "/Env/base/arm/hand"]
SCALES = [(2, 2, 2), (2, 2, 2), (0.5, 1, 2)]


def random_poses(count, seed=0):
    poses = np.random.default_rng(seed).normal(size=(count, 7)).astype(np.float32)
    poses[:, 3:] /= np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    return poses


def matrices(poses, scales):
    """Each row is where an axis goes, by the quaternion's own formula."""
    out = np.tile(np.eye(4), (len(poses), 1, 1))
    for matrix, pose, scale in zip(out, np.float64(poses), scales, strict=True):
        v, w = pose[3:6], pose[6]
        matrix[:3, :3] = (np.eye(3) + 2 * np.cross(v, np.cross(v, np.eye(3)) + w * np.eye(3))) * np.c_[np.ravel(scale)]
        matrix[3, :3] = pose[:3]
    return out


def world(stage, paths):
    return np.reshape(held(stage, paths, "omni:fabric:worldMatrix"), (-1, 4, 4))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture
def robot(stage, writer):
    load(stage, writer, USDA)
    return writer


@pytest.mark.parametrize("form", ["transforms", "floats", "pair"])
def test_nested_links_land_on_their_world_poses_with_their_authored_scale(form, robot, stage):
    binding = robot.bind_poses(LINKS)
    for seed in range(3):
        poses = random_poses(3, seed)
        given = {
            "transforms": lambda p: wp.array(p, wp.transform),
            "floats": lambda p: wp.array(np.float64(p)),
            "pair": lambda p: (wp.array(p[:, :3], wp.vec3), wp.array(p[:, 3:], wp.quat)),
        }[form](poses)
        binding.write(given)
        robot.commit()
        assert_close(world(stage, LINKS), matrices(poses, SCALES))
    hand, ring = world(stage, [LINKS[2], f"{LINKS[2]}/ring"])
    assert_close(ring[3], hand[3] + hand[0])  # a prim with no pose still follows its parent


def test_prims_stay_where_they_are_until_the_first_write(robot, stage):
    before = world(stage, LINKS)
    robot.bind_poses(LINKS)
    robot.commit()
    assert_close(world(stage, LINKS), before)


@pytest.mark.parametrize("kind", [list, np.uint64, lambda indices: wp.array(indices, wp.int32)])
def test_indices_choose_the_poses_and_are_copied(kind, robot, stage):
    indices, poses = kind([4, 0, 4]), random_poses(5)
    binding = robot.bind_poses(LINKS, indices=indices)
    indices.zero_() if isinstance(indices, wp.array) else indices.__setitem__(0, 1)
    binding.write(wp.array(poses))
    with pytest.raises(ValueError, match=r"at least 5 poses.* found 4"):
        binding.write(wp.array(poses[:4] + 1))
    robot.commit()
    assert_close(world(stage, LINKS), matrices(poses[[4, 0, 4]], SCALES))


@pytest.mark.parametrize(("scales", "expected"), [(1, [1] * 3), ([1, 2, 3], [1, 2, 3]), (-np.ones((3, 3)), [-1] * 3)])
def test_given_scales_replace_the_authored_ones(scales, expected, robot, stage):
    robot.bind_poses(LINKS, scales=scales).write(wp.array(random_poses(3)))
    robot.commit()
    assert_close(world(stage, LINKS), matrices(random_poses(3), expected))


@pytest.mark.parametrize(("own", "parents"), [((-1, 2, 3), (1, 1, 1)), ((1, 2, 3), (-1, -1, -1))])
def test_a_mirrored_prim_needs_scales(own, parents, writer, stage):
    load(stage, writer, "#usda 1.0\n" + prim("Env", prim("a", rotate=(20, -10, 120), scale=own), scale=parents))
    with pytest.raises(ValueError, match=r"'/Env/a' is mirrored.* scales="):
        writer.bind_poses(["/Env/a"])
    writer.bind_poses(["/Env/a"], scales=[(-1, 2, 3)]).write(wp.array(random_poses(1)))
    writer.commit()
    assert_close(world(stage, ["/Env/a"]), matrices(random_poses(1), [(-1, 2, 3)]))


def test_a_flat_prim_is_not_taken_for_a_mirrored_one(writer, stage):
    load(
        stage, writer, "#usda 1.0\n" + prim("Env", prim("a", rotate=(20, -10, 30), scale=(0, 1, 1)), rotate=(90, 0, 9))
    )
    writer.bind_poses(["/Env/a"]).write(wp.array(random_poses(1)))
    writer.commit()
    assert_close(world(stage, ["/Env/a"]), matrices(random_poses(1), [(0, 1, 1)]))


def test_a_sheared_prim_keeps_its_authored_matrix_at_its_rest_pose(writer, stage):
    paths, children = ["/Env/a", "/Env/b"], prim("a", rotate=(0, 0, 45)) + prim("b")
    load(stage, writer, "#usda 1.0\n" + prim("Env", children, scale=(1, 3, 1)))
    before, rest = world(stage, paths), [[0, 0, 0, 0, 0, np.sin(np.pi / 8), np.cos(np.pi / 8)], [0, 0, 0, 0, 0, 0, 1]]
    for poses in (random_poses(2), np.array(rest)):
        writer.bind_poses(paths).write(wp.array(poses))
        writer.commit()
    assert_close(world(stage, paths), before)


def test_after_a_nan_pose_a_binding_keeps_its_scales_and_a_new_binding_is_refused(robot, stage):
    binding, poses = robot.bind_poses(LINKS), random_poses(3)
    binding.write(wp.array(poses * np.nan))
    robot.commit()
    with pytest.raises(ValueError, match=r"'/Env/base' is not finite.* scales="):
        robot.bind_poses(LINKS)
    add_ball(stage, robot)  # an edit, after which the binding reads its scales again
    binding.write(wp.array(poses))
    robot.commit()
    assert_close(world(stage, LINKS), matrices(poses, SCALES))


def test_binding_again_keeps_the_scale(robot, stage):
    for seed in range(2):
        with robot.bind_poses(LINKS) as binding:
            binding.write(wp.array(random_poses(3, seed)))
        robot.commit()
    assert_close(world(stage, LINKS), matrices(random_poses(3, 1), SCALES))
    with pytest.raises(ClosedError):
        binding.write(wp.array(random_poses(3)))


def test_a_prim_that_a_write_made_has_its_scale_composed(robot, stage, device):
    made = robot.bind(["/Env/made"], "omni:xform", wp.mat44d, must_exist=False)
    write_attribute_from_warp(made, wp.array(np.diag([3.0, 4, 5, 1])[None]), device)
    robot.commit()
    robot.bind_poses(["/Env/made"]).write(wp.array(random_poses(1)))
    robot.commit()
    assert_close(held(stage, ["/Env/made"], "omni:xform")[0], matrices(random_poses(1), [(6, 8, 10)]).ravel())


def test_an_unsealed_clone_needs_a_commit_or_scales(robot, stage):
    stage.clone("/Env", ["/Copy"], robot.ordinal)
    with pytest.raises(RuntimeError, match=r"commit\(\) first, or pass scales="):
        robot.bind_poses(["/Copy/base"])
    robot.bind_poses(["/Copy/base"], scales=3).write(wp.array(random_poses(1)))
    robot.commit()
    assert_close(world(stage, ["/Copy/base"]), matrices(random_poses(1), [3]))


@pytest.mark.parametrize(
    ("paths", "options", "error", "said"),
    [
        (["/Env/bass"], {}, ValueError, "'/Env/bass'"),
        (["/Env/bass"], {"scales": 1}, ValueError, "'/Env/bass'"),
        (LINKS, {"indices": [0, -2, 2]}, ValueError, "'/Env/base/arm' is -2"),
        (LINKS, {"indices": [0, 1, 2**32]}, ValueError, "is 4294967296"),
        (LINKS, {"indices": [0, 1]}, ValueError, "3 rows, one for each prim; found 2"),
        (LINKS, {"indices": [0, 1, 2.5]}, TypeError, "integers"),
        (LINKS, {"indices": [True, False, True]}, TypeError, "integers"),
        (LINKS, {"scales": [1, 2]}, ValueError, r"found 2 \(shape \(2,\)\)"),
        (LINKS, {"scales": [1, 2, np.nan]}, ValueError, "not finite"),
        (LINKS, {"scales": "big"}, TypeError, "numbers"),
    ],
)
def test_bad_bindings_are_explained(paths, options, error, said, robot):
    with pytest.raises(error, match=said):
        robot.bind_poses(paths, **options)


def test_a_write_during_a_capture_is_refused_before_its_kernel_is_captured(robot, device, mocker):
    binding, poses = robot.bind_poses(LINKS), wp.array(random_poses(3))
    launch = mocker.spy(wp.Launch, "launch")
    with wp.ScopedCapture(device), pytest.raises(RuntimeError, match="capture"):
        binding.write(poses)
    launch.assert_not_called()


def test_a_reset_flag_and_an_identity_transform_give_an_identity_world_matrix(robot, stage):
    robot.set(LINKS[1:], "omni:resetXformStack", True)
    robot.set(LINKS[1:], "omni:xform", np.eye(4))
    robot.commit()
    assert_close(world(stage, LINKS[1:]), [np.eye(4)] * 2)


def test_the_wrong_number_of_poses_writes_nothing(robot, stage):
    before = world(stage, LINKS)
    with pytest.raises(ValueError, match="found 4"):
        robot.bind_poses(LINKS).write(wp.array(random_poses(4)))
    robot.bind_poses([], indices=[]).write(wp.array(random_poses(4)))
    robot.commit()
    assert_close(world(stage, LINKS), before)


def test_a_steady_frame_makes_one_write_and_one_seal_and_reuses_its_recorded_launch(robot, stage, mocker):
    binding, poses = robot.bind_poses(LINKS), wp.array(random_poses(3))
    calls = ["write_attribute", "advance_write_floor", "get_attribute_write_floor", "read_attributes"]
    spies = [*(mocker.spy(stage, name) for name in calls), mocker.spy(wp, "launch")]
    for _ in range(3):
        mocker.resetall()
        binding.write(poses)
        robot.commit()
    assert [spy.call_count for spy in spies] == [1, 2, 0, 0, 0]  # the marker is a seal of ordinal 0


def test_poses_at_one_address_in_another_layout_get_a_launch_of_their_own(robot, stage):
    host, bodies = random_poses(12), robot.bind_poses(LINKS, scales=1)
    whole = wp.array(host, dtype=wp.transform)
    for poses, expected in [(whole[:3], host[:3]), (whole[3:6], host[3:6]), (whole[:6:2], host[:6:2])]:
        for _ in range(2):  # once for each buffer
            bodies.write(poses)
            robot.commit()
            assert_close(world(stage, LINKS), matrices(expected, [1] * 3))
    with pytest.raises(ValueError, match="found 4"):
        bodies.write(whole[:4])
    with pytest.raises(TypeError, match="rows of 7"):
        bodies.write(wp.array(ptr=whole.ptr, dtype=wp.vec3f, shape=3, strides=whole.strides))


def test_a_binding_that_reuses_another_bindings_buffer_address_has_its_own_scales(robot, stage, mocker):
    host, buffer = random_poses(3), wp.zeros(3, wp.mat44d)
    poses = wp.array(host, dtype=wp.transform)
    mocker.patch.object(wp, "zeros", return_value=buffer)
    for scale in (2, 3):
        robot.bind_poses(LINKS, scales=scale).write(poses)
        robot.commit()
        assert_close(world(stage, LINKS), matrices(host, [scale] * 3))


def test_a_prim_whose_index_is_minus_one_stays_and_follows_its_parent(stage, writer, device):
    load(stage, writer, USDA)
    poses, local = random_poses(2), held(stage, LINKS[1:2], "omni:xform")[0].reshape(4, 4)
    writer.bind_poses(LINKS, indices=[1, -1, 0], scales=[1, 2, 3]).write(wp.array(poses, wp.transform))
    writer.commit()
    base, hand = matrices(poses[::-1], [1, 3])
    np.testing.assert_allclose(world(stage, LINKS), [base, local @ base, hand], atol=1e-5)


def test_commit_raises_for_an_index_out_of_range_and_the_frame_stays_open(stage, writer, device):
    load(stage, writer, USDA)
    authored, poses, ordinal = held(stage, LINKS, "omni:xform"), random_poses(1), writer.ordinal
    with map_attribute_for_warp_writes(writer.bind(LINKS, "omni:xform", wp.mat44d), device) as xforms:
        poses_to_matrices(wp.array(poses, wp.transform), xforms, indices=wp.array([0, 1, -1], int))
    with pytest.raises(IndexError, match="the index 1,"):
        writer.commit()
    assert writer.commit() == ordinal
    expected = [matrices(poses, [1]).ravel(), *authored[1:]]
    np.testing.assert_allclose(held(stage, LINKS, "omni:xform"), expected, atol=1e-6)
