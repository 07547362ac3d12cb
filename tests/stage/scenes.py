"""A test scene with an attribute of each kind, and helpers that read text values without ``read_attribute``."""

import contextlib

import numpy as np

from ovrtx_device.stage._columns import read_by_path
from tests.support import held

ROOM = """#usda 1.0
def Xform "Room" {
    def Cube "box" {
        color3f[] primvars:displayColor = [(1, 0, 0)]
        rel material:binding = </Room/Paint>
    }
    def Cube "bare" {
        double size = 3
    }
    def Camera "left" {
        float focalLength = 24
    }
    def Camera "right" {
        float focalLength = 35
        token projection = "orthographic"
    }
    def Mesh "flag" {
        point3f[] points = [(0, 0, 0), (1, 2, 3)]
        float2[] primvars:st = [(1, 1)]
    }
    def Points "dust" {
    }
    def PointInstancer "crowd" {
        quath[] orientations = [(1, 0, 0, 0.5)]
    }
    def DomeLight "sky" {
        asset inputs:texture:file = @noon.hdr@
    }
    def Material "Paint" {
    }
}
def RenderProduct "Product" {
    rel camera = </Room/left>
    int2 resolution = (8, 4)
}
def RenderVar "Color" {
    string sourceName = "LdrColor"
}
"""
CUBES, CAMERAS = ["/Room/box", "/Room/bare"], ["/Room/left", "/Room/right"]


def load(stage, writer, usda):
    import ovstage

    ovstage.population.open_usd_from_string(stage, usda, ordinal=writer.ordinal)
    return writer.commit()


def numbers(stage, paths, attribute):
    return [None if row is None else row.tolist() for row in held(stage, paths, attribute)]


def texts(stage, paths, attribute, decode="token_to_string"):
    import ovstage

    with ovstage.PathDictionary(stage) as dictionary:
        rows = numbers(stage, paths, attribute)
        return [[getattr(dictionary, decode)(one) if one else "" for one in row] for row in rows]


def add_ball(stage, writer):
    """Add the prims ``/Ball`` and ``/Ball/Tag``, and return a function that removes them in the open frame."""
    from ovstage import population

    handle = population.add_usd_reference_from_string(
        stage, '#usda 1.0\n(defaultPrim="R")\ndef Sphere "R" {\ndef Cube "Tag" {}\n}', "/Ball"
    )
    population.apply_usd_changes(stage, writer.ordinal)
    writer.commit()

    def remove():
        population.remove_usd(stage, handle)
        population.apply_usd_changes(stage, writer.ordinal)

    return remove


def xform(name, children="", *, kind="Xform", x=0, turn=0, scale=1):
    scales = scale if isinstance(scale, tuple) else (scale,) * 3
    return f"""def {kind} "{name}" {{
        double3 xformOp:translate = ({x}, 0, 0)
        double xformOp:rotateZ = {turn}
        double3 xformOp:scale = {scales}
        uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:rotateZ", "xformOp:scale"]
        {children}
    }}
    """


def asset(text):
    """USDA whose default prim is the ``Asset`` of ``text``."""
    return f'#usda 1.0\n(defaultPrim = "Asset")\n{text}'


def material(path):
    return f"""def Material "{path.rpartition("/")[2]}" {{
        token outputs:surface.connect = <{path}/Surface.outputs:surface>
        def Shader "Surface" {{
            uniform token info:id = "UsdPreviewSurface"
            color3f inputs:diffuseColor = (1, 0, 0)
            token outputs:surface
        }}
    }}
    """


def prims_of(stage):
    return set(read_by_path(stage, None, "usd-path"))


def worlds(stage, paths):
    return np.reshape(held(stage, paths, "omni:fabric:worldMatrix"), (-1, 4, 4))


@contextlib.contextmanager
def query_of(stage, paths):
    """An ovstage query for ``paths``, for tests that call ovstage directly as an application would."""
    import ovstage

    with (
        ovstage.PathDictionary(stage) as names,
        names.create_path_list_from_strings(paths) as path_list,
        stage.query_from_path_list(path_list) as query,
    ):
        yield query
