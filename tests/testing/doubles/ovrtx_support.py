"""A small scene for the tests of the ovrtx double."""

import contextlib

import numpy as np
import warp as wp

from ovrtx_device.testing import ovrtx_doubles, simulated_gpus

PRODUCT, BALLS = "/Render", ["/World/A", "/World/B"]


def scene(*sources, extra=""):
    names = [f"Var{index}" for index in range(len(sources))]
    render_vars = "".join(
        f'def RenderVar "{name}" {{\nstring sourceName = "{source}"\n}}\n'
        for name, source in zip(names, sources, strict=True)
    )
    return f"""#usda 1.0
def Xform "World" {{
    def Sphere "A" {{
        custom float mass = 1
    }}
    def Sphere "B" {{
    }}
    {extra}
}}
def RenderProduct "Render" {{
    int2 resolution = (3, 2)
    rel orderedVars = [{", ".join(f"<{PRODUCT}/{name}>" for name in names)}]
    {render_vars}
}}
"""


def make_renderer(doubles, usda=None, **settings):
    """Make a renderer with a scene loaded: on cuda:1 in a simulation, and otherwise on the CPU or the first GPU."""
    gpus = "1" if wp.get_cuda_device_count() > 1 else None
    config = doubles.ovrtx.RendererConfig(active_cuda_gpus=gpus, **{"suppress_deprecation_warnings": True} | settings)
    renderer = doubles.ovrtx.Renderer(config)
    renderer.open_usd_from_string(usda or scene("LdrColor"))
    return renderer


@contextlib.contextmanager
def simulated_renderer(version="0.6", usda=None, **options):
    """The doubles and a renderer, with a non-blocking stream of cuda:1 current."""
    with (
        simulated_gpus(2) as gpus,
        ovrtx_doubles(version, **options) as doubles,
        wp.ScopedStream(gpus.non_blocking_stream("cuda:1")),
    ):
        yield doubles, make_renderer(doubles, usda)


def matrices(x):
    return np.full((2, 4, 4), float(x))


def render_vars(result):
    return result[PRODUCT].frames[0].render_vars
