"""The device adapter: proxies around a device, and which GPU is current when a tensor is exported."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    DeviceMismatchError,
    WarpDeviceMixin,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    poses_to_matrices,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device._core import device as device_module
from ovrtx_device.testing import simulated_gpus
from tests.support import buffered, frame


class Proxy:
    def __init__(self, device, **replaced):
        vars(self).update(_device=device, **replaced)

    def __getattr__(self, name):
        return getattr(self._device, name)


class LikeTorch:
    """Exports a tensor only while its GPU is the thread's current one."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        if wp.get_device("cuda") is not self.array.device:
            raise BufferError("another GPU is current")
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("replaced", [{}, {"stream": SimpleNamespace(cuda_stream=99)}], ids=["whole", "but its stream"])
def test_a_proxy_around_a_device_keeps_the_device_check(replaced, gpu, raw):
    proxy = Proxy(gpu, **replaced)
    with pytest.raises(DeviceMismatchError):
        write_attribute_from_warp(raw, wp.zeros(3, device="cuda:0"), proxy)
    write_attribute_from_warp(raw, wp.zeros(3, device=gpu), proxy)
    assert raw.write.call_args.kwargs["cuda_stream"] == proxy.stream.cuda_stream
    wp.synchronize()


def test_a_proxy_around_a_device_keeps_the_fences_and_the_memory(simulated, gpu, raw):
    with buffered(raw, Proxy(gpu)) as binding:
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
        frame(binding, Proxy(gpu))  # races with the zeroing of its buffer, unless it is ordered behind it
    assert raw.write_async.call_args.args[0].device is gpu
    assert WarpDeviceMixin().pin_device(Proxy(gpu)) is gpu


def test_pinning_a_gpu_creates_no_context_on_it(simulated):
    renderer = WarpDeviceMixin()
    renderer.pin_device("cuda:1")
    assert (renderer.device_ids, renderer.warp_device.has_context) == ([1], False)


def test_a_real_tensor_never_goes_through_a_patched_import(cpu, raw, mocker):
    patched = mocker.patch.object(wp, "from_dlpack")
    raw.map.return_value.tensor = np.arange(3.0)
    with map_attribute_for_warp_writes(raw, cpu) as array:
        assert array.numpy().tolist() == [0, 1, 2]
    patched.assert_not_called()


def test_nothing_is_stored_on_warps_objects(gpu, raw):
    plain = wp.zeros(3, wp.mat44d, gpu)
    before = set(vars(gpu))
    with buffered(raw, gpu) as binding:
        with map_attribute_for_warp_writes(binding, gpu) as out:
            assert set(vars(out)) == set(vars(plain))
        write_attribute_from_warp(binding, LikeTorch(plain), gpu)
    assert set(vars(gpu)) == before


@pytest.mark.parametrize("call", ["raw write", "buffered write", "copy", "map", "read", "tiles", "poses"])
def test_our_gpu_is_current_whenever_a_tensor_is_exported(call, simulated, gpu):
    def export(data, **options):
        tensor.__dlpack__()
        return SimpleNamespace(wait=lambda: None)

    def map_output(**options):
        export(None)
        return output

    tensor, output = (LikeTorch(wp.zeros((3, 4, 4), wp.float64, gpu)) for _ in range(2))
    output.wait = lambda: None
    mapping = SimpleNamespace(tensor=tensor, unmap=lambda stream: None)
    raw = SimpleNamespace(write=export, write_async=export, map=lambda **options: mapping)
    out, poses = wp.zeros((1, 3, 4, 4), wp.float64, gpu), wp.zeros(3, wp.transform, gpu)
    with buffered(raw, gpu) as binding, contextlib.ExitStack() as stack:
        simulated.devices[0].make_current()
        with pytest.raises(BufferError):
            tensor.__dlpack__()
        {
            "raw write": lambda: write_attribute_from_warp(raw, tensor, gpu),
            "buffered write": lambda: write_attribute_from_warp(binding, tensor, gpu),
            "copy": lambda: write_attribute_from_warp(binding, tensor, gpu, wait=False),
            "map": lambda: stack.enter_context(map_attribute_for_warp_writes(raw, gpu)),
            "read": lambda: stack.enter_context(map_render_var_for_warp_reads(SimpleNamespace(map=map_output), gpu)),
            "tiles": lambda: split_tiles(tensor, out),
            "poses": lambda: poses_to_matrices(poses, tensor),
        }[call]()


def test_an_export_during_a_capture_asks_for_no_ordering(gpu, mocker):
    tensor, poses = LikeTorch(wp.zeros(3, wp.mat44d, gpu)), wp.zeros(3, wp.transform, gpu)
    export = mocker.spy(tensor, "__dlpack__")
    poses_to_matrices(poses, tensor)
    with mock.patch.dict(gpu.captures, {"a stream": "its graph"}):
        poses_to_matrices(poses, tensor)
    assert [call.kwargs["stream"] for call in export.call_args_list] == [gpu.stream.cuda_stream, -1]
    wp.synchronize()


def test_the_default_stream_needs_its_gpu_current_even_if_there_is_only_one(raw, mocker):
    with simulated_gpus(1) as gpus:
        (device,) = gpus.devices
        device.set_stream(gpus.default_stream(device))
        data, guard = wp.zeros(3), mocker.spy(device_module, "context_guard")
        raw.write.side_effect = lambda *_, **__: guard.assert_called_once_with(device)
        write_attribute_from_warp(raw, data, device)
    raw.write.assert_called_once()
