"""Small test scenes, and helpers that read ovrtx's or ovstage's values without using the library."""

import importlib.util

import numpy as np
import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes
from ovrtx_device.demo import builtin

wp.set_module_options({"enable_backward": False})

PATHS = ["/World/a", "/World/b", "/World/c"]


def needs(module, package=None):
    """Skips a test where ``module`` is absent. ``package`` is what to install, if that has another name."""
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"{package or module} is not installed")


@wp.kernel
def _fill(value: float, out: wp.array[wp.mat44d]):
    out[wp.tid()] = wp.mat44d(wp.float64(value))


def fill(out, value):
    wp.launch(_fill, len(out), [float(value)], [out], device=out.device)


def make_renderer(device, painter=None, gpus=None, pin=None):
    gpus = gpus or (str(device.ordinal) if device.is_cuda else None)
    renderer = builtin.Renderer(builtin.RendererConfig(active_cuda_gpus=gpus), painter=painter)
    prims = "".join(f'def Mesh "{path.rpartition("/")[2]}" {{\n}}\n' for path in PATHS)
    renderer.open_usd_from_string(
        f"""#usda 1.0
def Xform "World" {{
{prims}
}}
def RenderProduct "Product" {{
    int2 resolution = (8, 8)
    uint[] deviceIds = [{max(device.ordinal, 0) if pin is None else pin}]
    rel orderedVars = [</Product/LdrColor>]
    def RenderVar "LdrColor" {{
        string sourceName = "LdrColor"
    }}
}}
"""
    )
    return renderer


def bind_xforms(renderer):
    return renderer.bind_attribute(PATHS, "omni:xform", dtype="float64", shape=(4, 4))


def bind_points(renderer):
    return renderer.bind_array_attribute(PATHS, "points", dtype="float32", shape=(3,))


def xforms_in(renderer):
    return np.from_dlpack(renderer.read_attribute("omni:xform", PATHS))


def points_in(renderer):
    return [np.from_dlpack(tensor) for tensor in renderer.read_array_attribute("points", PATHS).values()]


def color_of(products):
    return products["/Product"].frames[-1].render_vars["/Product/LdrColor"]


def held(stage, paths, attribute):
    """The latest sealed value of each prim as flat scalars, or None, asked of ovstage one prim at a time."""
    import ovstage

    values = []
    with ovstage.PathDictionary(stage) as dictionary:
        for path in paths:
            with (
                dictionary.create_path_list_from_strings([path]) as one,
                stage.query_from_path_list(one) as query,
                stage.read_attributes(
                    query, [dictionary.intern_token(attribute)], ovstage.OrdinalRange.latest(2**64 - 1)
                ) as read,
            ):
                read.wait()
                values.append(None)
                for group in read.groups():
                    column = getattr(group, "columns", [group])[0]  # ovstage 0.4 has columns
                    row = column.data_row_index(0)
                    value = column.array(row) if column.is_array else np.from_dlpack(column.dlpack(0))[row]
                    values[-1] = np.array(value).ravel()
                    stage.release_group(group)
    return values


def buffered(raw, device, **options):
    return BufferedBinding(raw, device, count=3, dtype=wp.mat44d, **options)


def frame(binding, device, value=1):
    with map_attribute_for_warp_writes(binding, device) as out:
        fill(out, value)


def remove_the_consumers_fence(monkeypatch):
    """For a control: our bindings give ovrtx and ovstage neither a stream nor an event to wait for."""
    monkeypatch.setattr("ovrtx_device._core.ring.handle_of", lambda stream: None)
    monkeypatch.setattr("ovrtx_device._core.device.DeviceAdapter.record_event", lambda *_: None)


def remove_the_fence_between_streams(monkeypatch):
    """For a control: after a change of stream, the library does not make the new one wait for the old."""
    monkeypatch.setattr(
        "ovrtx_device._core.device.DeviceAdapter.current_stream_after", lambda self, earlier: self.device.stream
    )


def remove_the_join_with_torch(monkeypatch):
    """For a control: the library ignores torch. Two streams that both synchronize with torch's would not race."""
    monkeypatch.setattr("ovrtx_device._core.torch_order.current_handle", lambda ordinal: None)


def nothing(*arrays):
    pass
