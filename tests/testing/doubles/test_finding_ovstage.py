"""``ovrtx_doubles`` with the installed ovstage, and with none."""

import importlib.metadata
import sys

import numpy as np
import pytest
import warp as wp

from ovrtx_device._core.versions import describe_mismatch, ovrtx_release_for
from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from ovrtx_device.testing import ovrtx_doubles
from tests.testing.doubles.ovrtx_support import BALLS, make_renderer, matrices

SCALED_BOX = """#usda 1.0
def Cube "Box" {
    float3 xformOp:scale = (2, 3, 4)
    uniform token[] xformOpOrder = ["xformOp:scale"]
}
"""


@pytest.fixture
def no_ovstage(monkeypatch):
    monkeypatch.setitem(sys.modules, "ovstage", None)


@pytest.mark.ovstage
def test_the_fixture_loads_an_assets_values_so_that_poses_keep_its_scale(doubles, gpu):
    with doubles.ovstage.Stage("scene", stage_config(gpu)) as stage, StageWriter(stage, gpu) as writer:
        doubles.ovstage.population.open_usd_from_string(stage, SCALED_BOX, writer.ordinal)
        writer.commit()
        writer.bind_poses(["/Box"]).write(wp.array([[1, 0, 0, 0, 0, 0, 1]], dtype=wp.transform, device=gpu))
        writer.commit()
        [world] = read_attribute(stage, ["/Box"], "omni:fabric:worldMatrix", gpu).numpy()
    assert (np.diag(world).tolist(), world[3, 0]) == ([2, 3, 4, 1], 1)


@pytest.mark.ovstage
def test_the_default_release_goes_with_the_installed_ovstage():
    with ovrtx_doubles() as doubles:
        assert describe_mismatch(doubles.ovrtx.__version__, importlib.metadata.version("ovstage")) is None


@pytest.mark.parametrize(
    ("ovstage", "ovrtx"),
    [
        ("0.1.1.3", "0.4.1"),
        ("0.2.1.3", "0.5.1"),
        ("0.3.0", "0.6.0"),
        ("0.4", "0.7.0"),
        ("1.0", "0.7.0"),
        (None, "0.5.1"),
    ],
)
def test_each_ovstage_version_selects_the_matching_ovrtx_release(ovstage, ovrtx):
    assert ovrtx_release_for(ovstage) == ovrtx


def test_without_ovstage_the_renderers_own_scene_works(no_ovstage):
    with ovrtx_doubles() as doubles:
        make_renderer(doubles).write_attribute(BALLS, "omni:xform", matrices(3))
        assert (doubles.ovrtx.__version__, doubles.committed(BALLS[0], "omni:xform")[0, 0]) == ("0.5.1", 3)
        with pytest.raises(KeyError, match="Expected a committed radius"):
            doubles.committed(BALLS[0], "radius")
        with pytest.raises(ModuleNotFoundError, match="pip install ovstage"):
            _ = doubles.ovstage


def test_real_ovstage_option_raises_without_ovstage_and_installs_no_double(no_ovstage):
    before = sys.modules.get("ovrtx")
    with pytest.raises(ModuleNotFoundError, match="pip install ovstage"), ovrtx_doubles(real_ovstage=True):
        pass
    assert sys.modules.get("ovrtx") is before


def test_an_ovstage_that_is_installed_and_broken_is_not_taken_for_absent(tmp_path, monkeypatch):
    (tmp_path / "ovstage.py").write_text("import a_part_of_ovstage")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ovstage", raising=False)
    with pytest.raises(ModuleNotFoundError, match="a_part_of_ovstage"), ovrtx_doubles():
        pass
