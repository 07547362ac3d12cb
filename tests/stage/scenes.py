"""A scene with an attribute of each kind, and ways to see text that do not go through the library."""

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
