"""Random edits of a scene, checked against the world matrices and visibility that usd-core computes."""

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device.stage import StageWriter, stage_config
from tests.stage.scenes import asset, load, numbers, prims_of, worlds, xform
from tests.support import needs

pytestmark = [pytest.mark.ovstage, needs("pxr")]

TOOL = asset(xform("Asset", xform("Tip", kind="Cube", x=1, turn=30), x=2, turn=10, scale=(0.5, 1, 0.5)))
ACTIONS = ["spawn", "remove", "clone", "reload", "pose", "pose", "pose", "hide", "commit", "commit"]
STEPS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 30), st.integers(0, 30)), min_size=4, max_size=20)


def scene_usda(scale):
    arm = xform("Arm", xform("Hand", kind="Cube", x=1, turn=45, scale=scale), x=3, scale=(1, 2, 1))
    return "#usda 1.0\n" + xform("Env", arm + 'def Sphere "Ball" {\n}', x=100, turn=90, scale=2) + xform("Floor")


def layer_of(usda):
    from pxr import Sdf

    layer = Sdf.Layer.CreateAnonymous(".usda")
    layer.ImportFromString(usda)
    return layer


class Model:
    """The same scene in usd-core."""

    def __init__(self, usda):
        from pxr import Usd

        self.layer = layer_of(usda)
        self.stage = Usd.Stage.Open(self.layer)

    def paths(self):
        return sorted(str(prim.GetPath()) for prim in self.stage.Traverse())

    def geom(self, path):
        from pxr import UsdGeom

        return UsdGeom.Xformable(self.stage.GetPrimAtPath(path))

    def world(self, path):
        return np.array(self.geom(path).ComputeLocalToWorldTransform(0))

    def copy(self, usda, source, target):
        from pxr import Sdf

        Sdf.CopySpec(layer_of(usda), source, self.layer, target)

    def reload(self, usda, surviving):
        """ovstage 0.3 keeps the prims that the USD does not have, and 0.2 drops them."""
        before, extra = self.layer.ExportToString(), set(self.paths()) & surviving
        self.layer.ImportFromString(usda)
        for path in sorted(extra):
            if path not in self.paths():
                self.copy(before, path, path)

    def pose(self, path, matrix):
        from pxr import Gf

        self.geom(path).MakeMatrixXform().Set(Gf.Matrix4d(matrix))
        self.geom(path).SetResetXformStack(True)

    def posed_matrix(self, path, x, degrees):
        from pxr import Gf

        _, axes, scale, *_ = Gf.Matrix4d(self.world(path)).Factor()
        stretch = axes * Gf.Matrix4d().SetScale(scale) * axes.GetInverse()
        return stretch * Gf.Matrix4d(Gf.Rotation((1, 0, 0), degrees), Gf.Vec3d(x, 1, 2))


def compare(stage, model):
    paths = model.paths()
    assert prims_of(stage) - {"/", "/TempChangeTracking", "/__Fabric_StageInfo"} == set(paths)
    np.testing.assert_allclose(worlds(stage, paths), [model.world(path) for path in paths], rtol=1e-6, atol=1e-5)
    shown = [[model.geom(path).ComputeVisibility() == "inherited"] for path in paths]
    assert numbers(stage, paths, "_worldVisibility") == shown


@settings(max_examples=60)
@given(steps=STEPS)
def test_every_world_matrix_matches_usd(device, steps):
    import ovstage

    model, bindings = Model(scene_usda(1)), {}
    with ovstage.Stage("scene", stage_config(device)) as stage, StageWriter(stage, device) as writer:

        def pose(paths, x, degrees):
            half = np.radians(degrees) / 2
            bindings[paths] = bindings.get(paths) or writer.bind_poses(paths)
            bindings[paths].write(wp.array(np.tile([x, 1, 2, np.sin(half), 0, 0, np.cos(half)], (len(paths), 1))))

        load(stage, writer, scene_usda(1))
        for number, (action, one, other) in enumerate(steps):
            paths = model.paths()
            first, second = paths[one % len(paths)], paths[other % len(paths)]
            new = f"{second if other % 4 else ''}/New_{one % 2}"
            if action == "spawn" and new not in paths:
                writer.spawn([new], TOOL)
                model.copy(TOOL, "/Asset", new)
            elif action == "clone" and new not in paths and not new.startswith(f"{first}/"):
                stage.clone(first, [new], writer.ordinal)
                model.copy(model.layer.ExportToString(), first, new)
            elif action == "remove" and first != "/Floor":
                writer.remove([first])
                model.stage.RemovePrim(first)
            elif action == "reload":
                ovstage.population.open_usd_from_string(stage, scene_usda(1 + one % 3), writer.ordinal)
                model.reload(scene_usda(1 + one % 3), prims_of(stage))
            elif action == "hide":
                writer.set([first], "visibility", token := ["invisible", "inherited"][other % 2])
                model.geom(first).CreateVisibilityAttr(token)
            elif action == "pose":
                chosen = list(bindings)[one % len(bindings)] if bindings and other % 3 else tuple({first: 0, second: 0})
                if not set(chosen) <= set(paths):
                    with pytest.raises(ValueError, match="removed after it was bound"):
                        pose(chosen, number, 0)
                    continue
                try:
                    pose(chosen, number, 20 * other)
                except RuntimeError as error:
                    assert "Call commit() first" in str(error)
                    writer.commit()
                    pose(chosen, number, 20 * other)
                for path, matrix in [(path, model.posed_matrix(path, number, 20 * other)) for path in chosen]:
                    model.pose(path, matrix)
            if action == "commit" or number == len(steps) - 1:
                writer.commit(wait=one % 2 == 0)
                writer.flush()
                compare(stage, model)
