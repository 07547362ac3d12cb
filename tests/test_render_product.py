"""A render product's USD, and the two settings without which ovrtx draws wrong frames."""

import contextlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_render_var_for_warp_reads, render_product_usda, renderer_config, split_tiles
from ovrtx_device._core.ovrtx_api import ECO_MODE, GPU_CAMERA_READS
from ovrtx_device.stage import StageWriter, read_attribute
from ovrtx_device.testing import SimulationError, ovrtx_doubles
from tests.support import needs

CAMERAS = [f"/Eye_{index}" for index in range(5)]
SCENE = "#usda 1.0\n" + "".join(f'def Camera "{camera[1:]}" {{\n}}\n' for camera in CAMERAS)
PLAIN = """
def RenderProduct "View" {
    rel camera = [</Eye_0>, </Eye_1>, </Eye_2>, </Eye_3>, </Eye_4>]
    uniform int2 resolution = (12, 4)
    rel orderedVars = [</View/LdrColor>]
    def RenderVar "LdrColor" {
        uniform string sourceName = "LdrColor"
    }
}
"""


@needs("pxr")
def test_usd_reads_what_was_asked_for(gpu):
    from pxr import Sdf

    layer, outputs = Sdf.Layer.CreateAnonymous(".usda"), ["LdrColor", "DistanceToImagePlaneSD"]
    layer.ImportFromString("#usda 1.0" + render_product_usda("Vü", CAMERAS, gpu, size=(64, 48), outputs=outputs))
    values = {spec.name: spec.default for spec in layer.GetPrimAtPath("/Vü").attributes}
    assert values == {"resolution": (192, 96), "deviceIds": [gpu.ordinal], ECO_MODE: False}
    targets = {spec.name: spec.targetPathList.explicitItems for spec in layer.GetPrimAtPath("/Vü").relationships}
    assert targets["camera"] == CAMERAS
    assert [layer.GetAttributeAtPath(f"{path}.sourceName").default for path in targets["orderedVars"]] == outputs


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"name": 'a" {}'}, "Expected a name"),
        ({"name": "/View"}, "no slash"),
        ({"cameras": ["/a>, </b"]}, "absolute prim path"),
        ({"cameras": "/Eye"}, "list of prim paths"),
        ({"cameras": []}, "at least one camera"),
        ({"outputs": ["LdrColor"] * 2}, "each output once"),
        ({"outputs": ['x"']}, "Expected a name"),
        ({"size": 64}, r"\(width, height\)"),
        ({"size": (64, 0)}, "the height to be from 1"),
        ({"size": (64.5, 4)}, "the width to be an integer"),
        ({"device": "cuda:0"}, "resolve"),
    ],
)
def test_bad_arguments_are_explained(changes, said, cpu):
    with pytest.raises((TypeError, ValueError), match=said):
        render_product_usda(**{"name": "View", "cameras": CAMERAS, "device": cpu, "size": (4, 2)} | changes)


@contextlib.contextmanager
def stepping(version, device, product, load, pixels=None):
    """Yields a function that draws a frame, and returns one value from each tile."""
    with ovrtx_doubles(version=version, pixels=pixels) as doubles, contextlib.ExitStack() as stack:
        renderer, options = doubles.ovrtx.Renderer(renderer_config(device, read_gpu_transforms=True)), {}
        stack.callback(renderer.destroy)
        if load == "renderer":
            renderer.open_usd_from_string(SCENE + product)
        else:
            stage = stack.enter_context(doubles.ovstage.Stage("scene"))
            renderer.attach_ovstage(stage)
            stack.callback(renderer.detach_ovstage)
            doubles.ovstage.population.open_usd_from_string(stage, SCENE + product, 1)
            if load == "writer":
                stack.enter_context(StageWriter(stage, device)).commit()
            stage.advance_write_floor(1).wait()
            options = {"ordinal": 1}

        def draw():
            products, tiles = renderer.step({"/View"}, 0.1, **options), wp.zeros((5, 2, 4, 4), wp.uint8, device)
            with map_render_var_for_warp_reads(
                products["/View"].frames[-1].render_vars["/View/LdrColor"], device
            ) as it:
                split_tiles(it, tiles)
            return tiles.numpy()[:, 0, 0, 0].tolist()

        yield draw


WAYS = [
    ("ours", "renderer", True),
    ("plain", "renderer", False),
    pytest.param("ours", "ovstage", True, marks=pytest.mark.ovstage),
    pytest.param("plain", "ovstage", False, marks=pytest.mark.ovstage),
    pytest.param("plain", "writer", True, marks=pytest.mark.ovstage),
]


@pytest.mark.parametrize(("product", "load", "is_right"), WAYS)
def test_the_picture_does_not_freeze_before_0_7(product, load, is_right, cpu):
    text = PLAIN if product == "plain" else render_product_usda("View", CAMERAS, cpu, size=(4, 2))
    with stepping("0.6", cpu, text, load) as draw:
        last = [draw()[0] for _ in range(502)][-3:]
    assert last == ([244, 245, 246] if is_right else [244] * 3)  # the double paints the number of its step


@pytest.mark.parametrize(("product", "load", "is_right"), WAYS)
def test_tiles_are_not_mixed_up_on_0_7(product, load, is_right, gpu):
    text = PLAIN if product == "plain" else render_product_usda("View", CAMERAS, gpu, size=(4, 2))
    numbered = np.kron(np.arange(6).reshape(2, 3), np.ones((2, 4)))[..., None]
    with stepping("0.7", gpu, text, load, lambda source, shape: numbered) as draw:
        assert draw() == ([0, 1, 2, 3, 4] if is_right else [1, 0, 2, 3, 4])


@pytest.mark.ovstage
@pytest.mark.parametrize(
    ("version", "path", "setting"), [("0.6", "/View", ECO_MODE), ("0.7", "/Mine", GPU_CAMERA_READS)]
)
def test_an_authored_value_is_never_changed(version, path, setting, cpu):
    header = '#usda 1.0\n(renderSettingsPrimPath = "/Mine")\n'
    prims = f'def RenderProduct "View" {{\nbool {ECO_MODE} = true\n}}\n'
    prims += f'def RenderSettings "Mine" {{\nbool {GPU_CAMERA_READS} = true\n}}\n'
    with ovrtx_doubles(version=version) as doubles, doubles.ovstage.Stage() as stage, StageWriter(stage, cpu) as writer:
        doubles.ovstage.population.open_usd_from_string(stage, header + prims, writer.ordinal)
        writer.commit()
        assert read_attribute(stage, [path], setting, cpu).numpy().tolist() == [True]


@pytest.mark.ovstage
@pytest.mark.parametrize("named", ["", "/Mine"])
def test_the_camera_setting_lands_on_the_scenes_active_settings(named, cpu):
    header = f'#usda 1.0\n(renderSettingsPrimPath = "{named}")\ndef RenderSettings "Mine" {{\n}}'
    with ovrtx_doubles(version="0.7") as doubles, doubles.ovstage.Stage() as stage, StageWriter(stage, cpu) as writer:
        usda = header + render_product_usda("View", CAMERAS, cpu, size=(4, 2))
        doubles.ovstage.population.open_usd_from_string(stage, usda, writer.ordinal)
        writer.commit()
        active = read_attribute(stage, ["/__Fabric_StageInfo"], "renderSettingsPrimPath", cpu)
        assert active == [named or "/View/Settings"]
        assert read_attribute(stage, active, GPU_CAMERA_READS, cpu).numpy().tolist() == [False]


@pytest.mark.ovstage
def test_a_tiled_scene_that_was_sealed_without_the_camera_setting_is_refused(cpu):
    with ovrtx_doubles(version="0.7") as doubles, doubles.ovstage.Stage() as stage, StageWriter(stage, cpu) as writer:
        doubles.ovstage.population.open_usd_from_string(stage, "#usda 1.0" + PLAIN, 1)
        stage.advance_write_floor(1).wait()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"cameras of '/View'.* Add `bool {GPU_CAMERA_READS} = false`"):
                writer.commit()
        doubles.ovstage.population.open_usd_from_string(stage, "#usda 1.0" + PLAIN, writer.ordinal)
        assert writer.commit() == 2


@pytest.mark.parametrize("load", ["renderer", pytest.param("writer", marks=pytest.mark.ovstage)])
def test_a_camera_that_does_not_exist_is_reported(load, cpu):
    reported = pytest.raises(SimulationError, match="No such camera: the render product /View draws from /Eye_9")
    with stepping("0.6", cpu, PLAIN.replace("Eye_3", "Eye_9"), load) as draw, reported:
        draw()
