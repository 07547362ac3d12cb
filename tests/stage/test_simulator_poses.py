"""A pose binding's options for simulators: offsets, origins, wxyz order, per-frame scales and mirrored prims."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError
from ovrtx_device.stage import StageWriter
from tests.stage.scenes import add_ball, load
from tests.stage.test_poses import LINKS, SCALES, USDA, assert_close, matrices, prim, random_poses, world
from tests.support import needs

pytestmark = pytest.mark.ovstage

MOUNT = random_poses(1, seed=7)[0]


@pytest.fixture
def robot(stage, writer):
    load(stage, writer, USDA)
    return writer


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda mount: wp.transform(*mount),
        lambda mount: [mount] * 3,
        lambda mount: wp.array([mount], wp.transform),
    ],
)
def test_a_mount_for_all_or_for_each_keeps_the_authored_scale(form, robot, stage):
    poses = random_poses(3)
    robot.bind_poses(LINKS, offsets=form(MOUNT.tolist())).write(wp.array(poses))
    robot.commit()
    assert_close(world(stage, LINKS), matrices([MOUNT] * 3, SCALES) @ matrices(poses, [1] * 3))


def test_wxyz_order_origins_offsets_and_an_index_of_minus_one_work_together(robot, stage):
    poses, mounts, origins = random_poses(4), random_poses(3, 1), np.arange(9).reshape(1, 3, 3)
    w_first = [0, 1, 2, 6, 3, 4, 5]
    binding = robot.bind_poses(
        LINKS, indices=[[3, -1, 0]], quaternion_order="wxyz", origins=origins, offsets=mounts[:, w_first]
    )
    state, scales = wp.array(poses[:, w_first].reshape(2, 2, 7)), [(1, 2, 3), (9, 9, 9), (4, 5, -6)]
    for given, used in ((None, SCALES), (wp.array([scales], wp.vec3), scales)):
        binding.write(state, scales=given)
        robot.commit()
        expected = matrices(mounts, used) @ matrices(poses[[3, 0, 0]], [1] * 3)
        expected[:, 3, :3] += origins[0]
        assert_close(world(stage, LINKS[::2]), expected[::2])
    with pytest.raises(ValueError, match="scales to have 3 rows, one for each prim"):
        binding.write(state, scales=wp.ones(2))
    with pytest.raises(ValueError, match=r"at least 4 poses.* found 2"):
        binding.write(state[:, :1])


@pytest.mark.parametrize("edits", [0, 1, 2])
@pytest.mark.parametrize("own", [None, "physics", 3])
def test_a_frames_scales_last_for_that_frame_even_across_an_edit(own, edits, robot, stage):
    binding, poses = robot.bind_poses(LINKS, scales=own), random_poses(3)
    for edit in range(max(edits, 1)):
        binding.write(wp.array(poses), scales=wp.array([5, -6, 0], float))
        robot.commit()
        assert_close(world(stage, LINKS), matrices(poses, [5, -6, 0]))
        if edits:
            add_ball(stage, robot) if edit == 0 else robot.remove([f"{LINKS[2]}/ring"])
            robot.commit()
    binding.write(wp.array(poses))
    robot.commit()
    assert_close(world(stage, LINKS), matrices(poses, [3] * 3 if own == 3 else SCALES))


def test_a_frames_scales_replace_shear_too(writer, stage):
    load(stage, writer, "#usda 1.0\n" + prim("Env", prim("a", rotate=(0, 0, 45)), scale=(1, 3, 1)))
    writer.bind_poses(["/Env/a"]).write(wp.array(random_poses(1)), scales=wp.array([(1, 2, 3)], wp.vec3))
    writer.commit()
    assert_close(world(stage, ["/Env/a"]), matrices(random_poses(1), [(1, 2, 3)]))


def test_a_frames_scales_may_be_dropped_at_once_and_must_be_on_the_device(gpu, doubles):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        load(stage, writer, USDA)
        binding, poses = writer.bind_poses(LINKS), wp.array(random_poses(3), device=gpu)
        for scale in (2.0, 3.0, 4.0):
            with wp.ScopedStream(wp.Stream(gpu)):
                scales = wp.full(3, scale, device=gpu)
                binding.write(poses, scales=scales)
            del scales
            writer.commit()
        assert_close(doubles.committed(LINKS[0], "omni:xform"), matrices(random_poses(1), [4])[0])
        with pytest.raises(DeviceMismatchError, match="scales on cuda:1"):
            binding.write(poses, scales=wp.ones(3, device="cuda:0"))


@needs("newton")
@needs("pxr", "usd-core")
@pytest.mark.parametrize("parents", [(1, 1, 1), (-2, 2, 2), (1, 3, 2), (1, -3, 2)])
def test_physics_scales_leave_bodies_as_authored_at_newtons_rest_poses(parents, writer, stage):
    import newton
    from pxr import Usd

    owns = [(1, 2, 3), (-1, 2, 3), (1, -1, 1), (2, 1, -1), (-1, -2, 3), (-1, -2, -3)]
    bodies = "".join(
        prim(f"b{i}", translate=(i, 0, 1), rotate=(20 * i, 30, -50), scale=own) for i, own in enumerate(owns)
    )
    bodies = bodies.replace('" {', '" (prepend apiSchemas = ["PhysicsRigidBodyAPI"]) {')
    usda = '#usda 1.0\n(\nupAxis = "Z"\nmetersPerUnit = 1\n)\n' + prim("Env", bodies, rotate=(0, 10, 0), scale=parents)
    usd, builder = Usd.Stage.CreateInMemory(), newton.ModelBuilder()
    usd.GetRootLayer().ImportFromString(usda)
    index_of = builder.add_usd(usd)["path_body_map"]
    load(stage, writer, usda)
    paths = list(index_of)
    authored = world(stage, paths)
    assert sorted(np.sign(np.linalg.det(authored)).tolist()) in ([-1] * 4 + [1] * 2, [-1] * 2 + [1] * 4)

    with pytest.raises(ValueError, match="scales='physics'"):
        writer.bind_poses(paths)
    binding = writer.bind_poses(paths, indices=list(index_of.values()), scales="physics")
    binding.write(wp.array(random_poses(6)))
    add_ball(stage, writer)
    binding.write(wp.array(builder.body_q, wp.transform))
    writer.commit()
    np.testing.assert_allclose(world(stage, paths), authored, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"quaternion_order": "w"}, ValueError, "'wxyz'"),
        ({"scales": "Physics"}, TypeError, "'physics', found Physics"),
        ({"origins": (1, 2, 3)}, ValueError, "origins to have 3 rows"),
        ({"origins": [(1, 2)] * 3}, TypeError, "rows of 3"),
        ({"origins": [(1, 2, 3), (1, 2), (3,)]}, ValueError, "one length"),
        ({"origins": [(1, 2, 3), (1, 2, np.inf), (0, 0, 0)]}, ValueError, "not finite, for '/Env/base/arm'"),
        ({"offsets": [MOUNT] * 2}, ValueError, "offsets to have 3 rows"),
        ({"offsets": np.eye(4)}, TypeError, "rows of 7"),
    ],
)
def test_bad_options_are_explained(options, error, said, robot):
    with pytest.raises(error, match=said):
        robot.bind_poses(LINKS, **options)


def test_a_binding_of_no_prims_accepts_empty_lists(robot):
    robot.bind_poses([], indices=[], scales=[], origins=[], offsets=[]).write(wp.zeros(2, wp.transform))
    assert robot.commit() == 2


def test_bfloat16_is_never_taken_for_its_bits(robot):
    with pytest.raises(TypeError, match="bfloat16"):
        robot.bind_poses(LINKS, scales=wp.ones(3, wp.bfloat16))
    for value in (wp.bfloat16(1.5), wp.ones(1, wp.bfloat16, "cpu")):
        with pytest.raises(TypeError, match="bfloat16"):
            robot.set(LINKS, "weight", value)
    with pytest.raises(TypeError, match="cannot store bfloat16"):
        robot.bind(LINKS, "weight", wp.bfloat16)


@pytest.mark.parametrize(("dtype", "name"), [(wp.quatf, "quatf"), (wp.mat22, "mat22f"), (wp.transform, "transformf")])
def test_a_type_error_names_the_dtype_that_the_caller_passed(dtype, name, robot):
    with pytest.raises(TypeError, match=f"found an array of {name}s"):
        robot.bind(LINKS, "orientations", dtype, sizes=[1] * 3)
