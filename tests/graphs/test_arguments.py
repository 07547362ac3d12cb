"""A call gives what the function would give, whatever changes in its arguments and however they are accessed."""

import argparse
import array
import collections
import ctypes
import dataclasses
import enum
import gc
import itertools
import math
import operator
import pathlib
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import on_torch_stream, split_tiles
from ovrtx_device.graphs import CapturedFill, CapturedRead
from tests.graphs.test_captured import State, full, result, scale, scaled


def filling(read, device):
    return CapturedFill(lambda out, argument: out.fill_(float(read(argument))), device)


@dataclasses.dataclass(slots=True)
class Settings:
    gain: object


@wp.struct
class Gains:
    gain: wp.vec2


class Plain:
    def __init__(self):
        self._items = [0]

    def __iter__(self):
        return iter(self._items)


class Options(dict):
    pass


def item(key):
    return operator.itemgetter(key), lambda owner, value: owner.__setitem__(key, value)


def attribute(name):
    return operator.attrgetter(name), lambda owner, value: setattr(owner, name, value)


def inside(name):
    """The first item of an attribute, which no code mentions by name."""
    return lambda owner: getattr(owner, name)[0], lambda owner, value: getattr(owner, name).__setitem__(0, value)


CHANGED_IN_PLACE = {
    "numpy": (lambda: np.zeros(1), *item(0)),
    "strided numpy": (lambda: np.zeros(6)[::2], *item(2)),
    "numpy of objects": (lambda: np.array([0, None]), *item(0)),
    "list": (lambda: [0], *item(0)),
    "list of 500": (lambda: [0] * 500, *item(499)),
    "dict": (dict, *item("gain")),
    "deque": (lambda: collections.deque([0]), *item(0)),
    "set": (set, max, lambda owner, value: (owner.clear(), owner.add(value))),
    "bytearray": (lambda: bytearray(1), *item(0)),
    "array.array": (lambda: array.array("d", [0]), *item(0)),
    "ctypes number": (ctypes.c_double, *attribute("value")),
    "vector": (wp.vec3, *item(1)),
    "dataclass": (lambda: Settings(0), *attribute("gain")),
    "numpy in a dataclass": (lambda: Settings(np.zeros(1)), *inside("gain")),
    "numpy in a namespace": (lambda: SimpleNamespace(gain=np.zeros(1)), *inside("gain")),
    "struct": (Gains, lambda owner: owner.gain[0], lambda owner, value: setattr(owner, "gain", wp.vec2(value, 0))),
    "argparse": (argparse.Namespace, *attribute("gain")),
    "attribute of a dict": (Options, *attribute("gain")),
    "own __iter__": (Plain, sum, lambda owner, value: setattr(owner, "_items", [value])),
}


@pytest.mark.parametrize(("make", "read", "change"), CHANGED_IN_PLACE.values(), ids=CHANGED_IN_PLACE)
def test_a_change_in_place_is_captured_and_no_change_is_replayed(make, read, change, device):
    argument, fill = make(), filling(read, device)
    for value in (1, 1, 2, 2, 1):
        change(argument, value)
        assert result(fill, argument) == value
    assert fill.counts.captures == 2


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_torch_tensor_on_the_host_is_compared_by_value(dtype, device):
    import torch

    tensor, fill = torch.zeros(6, dtype=getattr(torch, dtype))[::2], filling(lambda given: given["t"][2], device)
    for tensor[2] in (1, 1, 2, 2):
        assert result(fill, {"t": tensor, "others": (tensor.dtype, tensor.device, tensor.shape, ...)}) == tensor[2]
    assert fill.counts.captures == 2


@pytest.mark.gpu
@pytest.mark.torch
def test_a_torch_tensor_on_the_gpu_is_compared_by_address_and_layout():
    import torch

    with wp.ScopedDevice("cuda:0") as gpu, on_torch_stream(gpu):
        tensor = torch.zeros(8, device="cuda:0")
        fill = CapturedFill(lambda out, given: scaled(out, wp.from_torch(given)), gpu)
        for value in (1, 2):
            assert result(fill, tensor.fill_(value)[:4]) == value
        assert fill.counts.captures == 1
        tensor.data = torch.full((8,), 3.0, device="cuda:0")
        assert result(fill, tensor) == 3
        tensor.data = torch.full((8,), 4.0, device="cuda:0")
        assert result(fill, tensor) == 4


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:.*which it can also read on the host")
def test_tiles_are_split_into_a_torch_tensor_whose_version_rises_at_each_call(device):
    import torch

    out = torch.zeros((4, 3, 4, 4), device=str(device))
    read = CapturedRead(lambda tiled, out: split_tiles(tiled, out, channels_first=True, scale=0.5), device)
    for shade in (2, 4, 6):
        version = out._version
        read(wp.full((8, 8, 4), shade, wp.uint8), out)
        assert (out == shade / 2).all() and out._version > version
    assert (read.counts.replays, read.counts.direct) == ((3, 0) if device.is_cuda else (0, 3))


@pytest.mark.torch
@pytest.mark.parametrize("stable", [True, False])
def test_a_replay_raises_the_version_of_the_tensors_that_it_writes_and_no_other(stable, device):
    import torch

    source, first, tiles = (torch.ones(shape, device=str(device)) for shape in ((2, 2), (2, 2), (4, 1, 1)))
    fill = CapturedFill(lambda out, a, b: (wp.copy(out, a), split_tiles(a, b)), device, stable=stable)
    for calls in (1, 2, 3):
        fill(*map(wp.from_torch, (first, source, tiles)))
        assert (source._version, first._version, tiles._version) == (0, calls, calls)
    assert fill.counts.captures == 1


def test_equal_numpy_arrays_are_told_apart_by_their_addresses(cpu):
    fill, arrays = filling(lambda given: given.ctypes.data % 2**16, cpu), list(np.zeros((2, 1)))
    with wp.ScopedDevice(cpu):
        assert [result(fill, each) for each in arrays] == [each.ctypes.data % 2**16 for each in arrays]


def test_an_interface_to_gpu_memory_is_compared_by_address(cpu):
    class Foreign:
        __slots__ = ()
        __cuda_array_interface__ = property(lambda _: {"data": (next(addresses), False), "shape": (), "typestr": "<f4"})

    fill, argument, captures = filling(lambda _: 0, cpu), Foreign(), []
    for address in (64, 64, 128):
        addresses = itertools.repeat(address)
        fill(wp.zeros(1, device=cpu), argument)
        captures.append(fill.counts.captures)
    assert captures == [1, 1, 2]


@pytest.mark.parametrize("kind", [float, np.float32, wp.float32, wp.float16, lambda value: complex(value)])
def test_nan_equals_itself_and_the_two_zeros_differ(kind, device):
    fill = filling(lambda value: math.copysign(1, value.real if type(value) is complex else float(value)), device)
    assert [result(fill, kind(float(text))) for text in ("0", "-0", "nan", "nan", "0")] == [1, -1, 1, 1, 1]
    assert fill.counts.captures == 3


def test_equal_numbers_of_different_types_differ(device):
    fill = filling(lambda value: len(repr(value)), device)
    assert [result(fill, value) for value in (1, 1.0, True, "1", (1,), [1])] == [1, 3, 4, 3, 4, 3]
    assert fill.counts.captures == 6


Mode = enum.Enum("Mode", "FAST EXACT")


def test_equal_data_in_new_objects_is_replayed(device):
    source, holder = full(3), Plain()
    fill = CapturedFill(lambda out, settings, *_: scaled(out, settings.gain["source"], 2.0), device)
    for _ in range(3):
        others = (range(3), slice(1, 2), pathlib.Path("a"), np.dtype("f4"), Mode.FAST, holder.__iter__, wp.bool(True))
        assert result(fill, Settings({"source": source[:]}), wp.vec2(1, 2), device, fill, *others) == 6
    assert fill.counts.captures == 1


def test_a_change_in_a_cyclic_argument_is_captured_again(device):
    argument = {"gain": 1}
    argument["self"] = argument
    fill = filling(lambda given: given["self"]["gain"], device)
    assert [result(fill, argument) for argument["gain"] in (1, 1, 2)] == [1, 1, 2]
    assert fill.counts.captures == 2


def test_a_recorded_launch_or_a_mesh_is_compared_by_its_arrays(device):
    seen = full(0)
    launch = wp.launch(scale, 4, [full(1), 1.0], [seen], record_cmd=True)
    fill = CapturedFill(lambda out, given: (given.launch(), wp.copy(out, seen)), device)
    assert result(fill, launch) == 1
    launch.set_param_at_index(1, 5.0)
    assert result(fill, launch) == 5
    mesh = wp.Mesh(wp.ones(4, wp.vec3), wp.array([0, 1, 2], dtype=int))
    fill = CapturedFill(lambda out, given: scaled(out, given.points.view(float)[:, 0]), device)
    assert result(fill, mesh) == 1
    mesh.points = wp.full(4, 2, wp.vec3)
    assert result(fill, mesh) == 2


def test_state_that_a_callable_argument_reaches_is_watched(device):
    hidden = SimpleNamespace(gain=1)

    class Reader:
        def __call__(self):
            return hidden.gain

    for argument in (Reader(), Reader().__call__, lambda: hidden.gain):
        fill = filling(operator.call, device)
        assert [result(fill, argument) for hidden.gain in (1, 2)] == [1, 2]


def test_only_the_attributes_that_are_mentioned_count_in_a_large_object(device):
    model, shared = Plain(), [1.0]
    model.source, model.rest, model.paths = full(1), np.zeros(10**7), [f"/World/p{index}" for index in range(4000)]
    fill = CapturedFill(lambda out, model, factors: scaled(out, model.source, factors[0] + len(model.paths)), device)
    assert [result(fill, model, shared) for model.frame in range(1, 3)] == [4001, 4001]
    model.source = full(2)
    assert result(fill, model, shared) == 8002
    shared[0], model.paths[7] = 3.0, "/Other"
    assert [result(fill, model, shared) for _ in range(2)] == [8006, 8006]
    assert (fill.counts.captures, fill.counts.direct) == (3, 0)


def test_a_graph_keeps_the_arrays_that_were_in_an_argument(device):
    state = State()
    state.values = full(1)
    alive = weakref.ref(state.values)
    with CapturedFill(lambda out, holder: scaled(out, holder.state.values), device) as fill:
        assert result(fill, SimpleNamespace(state=state)) == 1
        state.values = None
        gc.collect()
        assert alive() is not None
