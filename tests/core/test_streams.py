"""How every entry point handles the default stream, graph captures and wrong devices."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    resolve_device,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.graphs import CapturedFill
from ovrtx_device.stage import StageWriter
from ovrtx_device.testing import SimulationError, simulated_gpus
from tests.support import buffered, frame, nothing, remove_the_join_with_torch


def test_the_default_stream_is_passed_on_with_its_own_gpu_current(simulated, gpu, raw, graphs, mocker):
    gpu.set_stream(simulated.default_stream(gpu), sync=False)
    data, seen = wp.zeros(3, wp.mat44d, gpu), []
    ring, replay = buffered(raw, gpu), CapturedFill(nothing, gpu, stable=True)
    tensor = SimpleNamespace(__dlpack_device__=data.__dlpack_device__, __dlpack__=mocker.Mock())
    tensor.__dlpack__.return_value = wp.to_dlpack(data)
    raw.map.return_value = SimpleNamespace(tensor=data, unmap=mocker.Mock())
    var = mocker.Mock(**{"map.return_value": mocker.Mock(spec=["wait"])})
    mocker.patch("ovrtx_device._reads._select", return_value=[data])

    def enter(manager):
        with manager:
            simulated.devices[0].make_current()

    replay(data)
    for spy, call in [
        (raw.write, lambda: write_attribute_from_warp(raw, data, gpu)),
        (raw.write_async, lambda: enter(map_attribute_for_warp_writes(ring, gpu))),
        (raw.map.return_value.unmap, lambda: enter(map_attribute_for_warp_writes(raw, gpu))),
        (var.map, lambda: enter(map_render_var_for_warp_reads(var, gpu))),
        (tensor.__dlpack__, lambda: write_attribute_from_warp(ring, tensor, gpu)),
        (graphs, lambda: replay(data)),
        (mocker.patch.object(wp, "synchronize_stream"), ring.close),
    ]:
        spy.side_effect = lambda *arguments, **options: seen.append(wp.get_device("cuda").alias) or mocker.DEFAULT
        simulated.devices[0].make_current()
        call()
        spy.side_effect = None
        assert (set(seen), wp.get_device("cuda").alias) == ({"cuda:1"}, "cuda:0"), spy
        seen.clear()
    tensor.__dlpack__.assert_called_once_with(stream=1)


def test_switching_from_the_default_stream_waits_for_the_default_stream_of_the_right_gpu(simulated, gpu, raw):
    other = gpu.stream
    gpu.set_stream(simulated.default_stream(gpu), sync=False)
    with buffered(raw, gpu) as ring:
        gpu.set_stream(other, sync=False)
        simulated.devices[0].make_current()
        frame(ring, gpu)  # races with the zeroing of its buffer, unless it is ordered behind it
    assert raw.write_async.call_args.kwargs["cuda_stream"] == other.cuda_stream


def test_each_entry_point_raises_during_a_capture(device, raw):
    data, ring = wp.zeros(3, wp.mat44d), buffered(raw, device)
    calls = [lambda: buffered(raw, device), lambda: CapturedFill(nothing, device)(data)]
    with wp.ScopedCapture(device):
        for call in (*calls, map_render_var_for_warp_reads(raw, device).__enter__):
            with pytest.raises(RuntimeError, match="outside a graph capture"):
                call()
    with (
        contextlib.ExitStack() as later,
        pytest.raises(RuntimeError, match="outside a graph capture"),
        map_attribute_for_warp_writes(ring, device),
    ):
        later.enter_context(wp.ScopedCapture(device))
    ring.close()
    assert raw.mock_calls == []


def test_a_stage_writers_device_an_imported_array_and_a_context_are_checked_too(simulated, gpu, raw, mocker):
    with pytest.raises(TypeError, match="resolve_device"):
        StageWriter(mocker.Mock(), "cuda:1")
    mocker.patch.object(wp, "from_dlpack", return_value=wp.zeros(3, wp.mat44d, "cuda:0"))
    with pytest.raises(DeviceMismatchError):
        write_attribute_from_warp(raw, np.zeros(3), gpu)
    mocker.patch.object(gpu, "is_primary", False)
    with pytest.raises(ValueError, match="primary"):
        resolve_device(gpu)


@pytest.mark.torch
@pytest.mark.parametrize("is_joined", [True, False])
def test_a_block_and_a_split_are_in_order_with_simulated_tensors(is_joined, raw, monkeypatch):
    expectation = contextlib.nullcontext() if is_joined else pytest.raises(SimulationError, match="Race")
    with expectation, simulated_gpus(1) as gpus, monkeypatch.context() as patches:
        (gpu,), tiled, out = gpus.devices, wp.to_torch(wp.ones((2, 2))), wp.to_torch(wp.zeros((4, 1, 1)))
        gpu.set_stream(gpus.non_blocking_stream(gpu))
        if not is_joined:
            remove_the_join_with_torch(patches)
        split_tiles(tiled.fill_(2), out)
        assert out.sum().item() == 8
        with BufferedBinding(raw, gpu, count=4, dtype=float) as binding:
            for value in (2, 4):
                with map_attribute_for_warp_writes(binding, gpu) as values:
                    assert wp.to_torch(values).add_(out.flatten()).max().item() == value
