"""The render product settings that the ovrtx double reads, from its own scene and from an attached stage."""

import contextlib

import numpy as np
import pytest

from ovrtx_device.testing import ovrtx_doubles
from tests.testing.doubles.ovrtx_support import make_renderer

PRODUCT = "/Products/View"
SCENE = """#usda 1.0
def "Products" {
    def RenderProduct "View" {
        int2 resolution = (8, 4)
        rel orderedVars = [<../../Vars/Color>, <Tinted>, <Own>]
        %s
        def RenderVar "Tinted" {
            string sourceName = "LdrColour"
            opaque omni:rtx:aov.connect = <../Tint.outputs:Image>
        }
        def RenderVar "Own" {
            string sourceName = "MyOwnPass"
        }
        def Shader "Tint" {
            opaque outputs:Image
        }
    }
}
def "Vars" {
    def RenderVar "Color" {
        string sourceName = "LdrColor"
    }
}
"""
HOMES = pytest.mark.parametrize("home", ["renderer", pytest.param("stage", marks=pytest.mark.ovstage)])


@contextlib.contextmanager
def loaded(home, settings="", **options):
    """The doubles, the stage if there is one, and a function that steps and gives the frame and its images by path."""
    with ovrtx_doubles("0.6", **options) as doubles, contextlib.ExitStack() as stack:
        renderer, stage = make_renderer(doubles, SCENE % settings), None
        if home != "renderer":
            renderer.attach_ovstage(stage := stack.enter_context(doubles.ovstage.Stage("test")))
            doubles.ovstage.population.open_usd_from_string(stage, SCENE % settings, ordinal=1)
            stage.advance_write_floor(1).wait()
        stack.callback(renderer.destroy)

        def step(ordinal=1):
            result = renderer.step({PRODUCT}, 0.1, ordinal=None if stage is None else ordinal)
            (frame,) = result[PRODUCT].frames
            return frame, {path: np.from_dlpack(var.map()).copy() for path, var in frame.render_vars.items()}

        yield doubles, stage, step


@HOMES
def test_a_render_var_is_found_through_a_relative_path_with_parent_steps(home):
    with loaded(home) as (_, _, step):
        assert step()[1]["/Vars/Color"].shape == (4, 8, 4)


@HOMES
@pytest.mark.parametrize(("window", "size"), [("0.25, 0, 0.75, 0.75", (3, 4)), ("0.1, 0.1, 0.9, 0.9", (4, 6))])
def test_an_image_has_the_pixels_of_its_crop_window(home, window, size):
    with loaded(home, f"float4 dataWindowNDC = ({window})") as (_, _, step):
        assert step()[1]["/Vars/Color"].shape == (*size, 4)


@pytest.mark.ovstage
def test_a_crop_window_that_is_written_to_the_stage_takes_effect():
    with loaded("stage") as (doubles, stage, step):
        assert step()[1]["/Vars/Color"].shape == (4, 8, 4)
        ovstage, window = doubles.ovstage, np.float32([[0.5, 0.5, 1, 1]])
        float4 = ovstage.numpy_to_dldatatype(window.dtype, lanes=4)
        tensor = ovstage.make_dltensor(window, dtype=float4, shape=[1], ndim=1)
        with (
            ovstage.PathDictionary(stage) as names,
            names.create_path_list_from_strings([PRODUCT]) as paths,
            stage.query_from_path_list(paths) as query,
        ):
            stage.write_attribute(query, "dataWindowNDC", 2, tensor, is_array=False).wait()
        stage.advance_write_floor(2).wait()
        assert step(2)[1]["/Vars/Color"].shape == (2, 4, 4)


@HOMES
@pytest.mark.parametrize(
    ("setting", "converged"),
    [
        ("", False),
        ('token omni:rtx:rendermode = "RealTimePathTracing"', False),
        ('token omni:rtx:rendermode = "PathTracing"', True),
        ('string omni:rtx:rendermode = "PathTracing"', True),
    ],
)
def test_only_a_path_traced_frame_is_converged(home, setting, converged):
    with loaded(home, setting) as (_, _, step):
        assert step()[0].converged is converged


@HOMES
def test_a_graphs_output_is_a_colour_image_whatever_its_name(home):
    with loaded(home) as (_, _, step):
        images = step()[1]
    tinted, own = images[f"{PRODUCT}/Tinted"], images[f"{PRODUCT}/Own"]
    assert (tinted.dtype, tinted.shape, own.dtype, own.shape) == (np.uint8, (4, 8, 4), np.uint32, (4, 8, 1))


def test_pixels_can_give_a_graphs_output_another_format():
    small = np.ones((2, 4, 3), np.float32)
    with loaded("renderer", pixels=lambda source, _: {source: small} if source == "LdrColour" else 0) as (_, _, step):
        np.testing.assert_array_equal(step()[1][f"{PRODUCT}/Tinted"], small, strict=True)
