"""``WarpDeviceMixin`` on renderers that skip ``__init__``, have stand-in devices, or are copied."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import (
    DeviceMismatchError,
    WarpDeviceMixin,
)


def test_pinning_works_without_init_and_with_a_patched_get_device(monkeypatch):
    class Fake(SimpleNamespace):
        def __str__(self):
            return f"cuda:{self.ordinal}"

    class Renderer(WarpDeviceMixin):
        def __init__(self):
            raise AssertionError

    monkeypatch.setattr(wp, "get_device", lambda name: Fake(ordinal=1 if name == "cuda" else int(name[-1])))
    renderer = Renderer.__new__(Renderer)
    for name in ("cuda", "cuda:1"):
        renderer.create_render_data(SimpleNamespace(device=name))
    with pytest.raises(DeviceMismatchError):
        renderer.create_render_data(SimpleNamespace(device="cuda:0"))
    assert (renderer._device, renderer.active_cuda_gpus, renderer.device_ids) == ("cuda:1", "1", [1])


def test_an_assigned_device_is_used():
    renderer = WarpDeviceMixin()
    renderer._warp_device, renderer._device = SimpleNamespace(ordinal=3), "cpu"
    assert renderer.device_ids == [3]


class Plain(WarpDeviceMixin):
    pass


class WithSlots(WarpDeviceMixin):
    __slots__ = ("cameras",)


class WithItsOwnState(WarpDeviceMixin):
    def __getstate__(self):
        return {**vars(self), "saved": True}


@pytest.mark.parametrize("kind", [Plain, WithSlots, WithItsOwnState])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_of_a_renderer_is_pinned_to_the_same_device(kind, duplicate, simulated):
    renderer = kind()
    renderer.cameras = ["front"]
    assert duplicate(renderer)._warp_device is None
    renderer.pin_device("cuda:1")
    twin = duplicate(renderer)
    assert twin.warp_device is renderer.warp_device is simulated.devices[1]
    assert (type(twin), twin.cameras, hasattr(twin, "saved")) == (kind, ["front"], kind is WithItsOwnState)
