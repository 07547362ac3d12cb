from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError, WarpDeviceMixin, resolve_device, stream_handle


def spec(device):
    return SimpleNamespace(device=device)


@pytest.mark.parametrize("typed", ["cuda:1", " CUDA:1 ", "cuda: 1", "1", 1, np.int64(1), "cuda:01"])
def test_each_spelling_of_a_gpu_index_resolves(typed, simulated):
    assert resolve_device(typed) is simulated.devices[1]


def test_a_uuid_resolves_in_either_case_and_without_its_gpu_prefix(simulated):
    second = simulated.devices[1]
    for typed in (second.uuid, second.uuid.upper(), second.uuid[4:], second):
        assert resolve_device(typed) is second
    with pytest.raises(ValueError, match="found 0"):
        resolve_device("GPU-fedcba9876")


@pytest.mark.torch
def test_torch_devices_resolve(simulated):
    import torch

    assert resolve_device(torch.device("cuda", 1)) is simulated.devices[1]
    assert resolve_device(torch.device("cpu")).is_cpu
    with wp.ScopedDevice("cuda:1"):
        assert resolve_device(torch.device("cuda")) is simulated.devices[1]


@pytest.mark.parametrize("typed", ["cuda:2", -1, "gpu", "", "cuda:x", "mps"])
def test_an_unknown_device_error_lists_the_devices_and_cuda_visible_devices(typed, simulated, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    with pytest.raises(ValueError, match=r"Warp has: cpu, cuda:0 .*cuda:1 .*CUDA_VISIBLE_DEVICES='5,6'"):
        resolve_device(typed)


@pytest.mark.parametrize("typed", [None, True, 1.0, ["cuda:0"]])
def test_a_value_of_the_wrong_type_is_refused(typed):
    with pytest.raises(TypeError, match="Expected"):
        resolve_device(typed)


@pytest.mark.parametrize(
    ("driver", "said"),
    [(None, "No working NVIDIA driver"), ((12, 4), "needs a CUDA 13 driver"), ((13, 0), "shows this process no GPU")],
)
def test_the_error_says_why_cuda_is_unavailable(driver, said, mocker):
    mocker.patch("warp.get_cuda_devices", return_value=[])
    mocker.patch("warp.get_cuda_driver_version", return_value=driver)
    mocker.patch("warp.get_cuda_toolkit_version", return_value=(13, 0))
    with pytest.raises(ValueError, match=said):
        resolve_device("cuda:99")


def test_stream_handle_follows_the_current_stream_and_is_1_for_the_default_stream(simulated, cpu):
    gpu = simulated.devices[1]
    assert stream_handle(gpu) == gpu.stream.cuda_stream > 1
    for stream in (simulated.non_blocking_stream(gpu), simulated.default_stream(gpu), gpu.null_stream):
        with wp.ScopedStream(stream):
            assert stream_handle(gpu) == (stream.cuda_stream or 1)
    assert stream_handle(cpu) is None
    with pytest.raises(TypeError, match="resolve_device"):
        stream_handle("cuda:1")


def test_a_bare_cuda_is_resolved_once_and_then_means_the_pinned_gpu(simulated, mocker):
    renderer, resolutions = WarpDeviceMixin(), mocker.spy(wp, "get_device")
    wp.set_device("cuda:1")
    renderer.create_render_data(spec("cuda"))
    wp.set_device("cuda:0")
    renderer.create_render_data(spec("cuda"))
    assert [call.args for call in resolutions.call_args_list] == [("cuda",)]
    renderer.create_render_data(spec("cuda:1"))
    for other in ("cuda:0", "cpu"):
        with pytest.raises(DeviceMismatchError, match=f"on cuda:1, found it on {other}"):
            renderer.create_render_data(spec(other))
    assert renderer.warp_device is simulated.devices[1]
    assert (renderer._device, renderer.active_cuda_gpus, renderer.device_ids) == ("cuda:1", "1", [1])


def test_the_cpu_pins_no_gpu_and_is_not_a_bare_cuda(simulated):
    renderer = WarpDeviceMixin()
    assert renderer.pin_device("cpu").is_cpu
    assert (renderer.active_cuda_gpus, renderer.device_ids) == (None, [])
    with pytest.raises(DeviceMismatchError):
        renderer.pin_device("cuda")


def test_the_base_class_method_runs_after_pinning_and_not_after_a_mismatch(simulated):
    class Base:
        calls = 0

        def create_render_data(self, spec, scope=None):
            self.calls += 1
            return self.warp_device, scope

    class Renderer(WarpDeviceMixin, Base):
        pass

    renderer = Renderer()
    assert renderer.create_render_data(spec(1), scope="s") == (simulated.devices[1], "s")
    with pytest.raises(DeviceMismatchError):
        renderer.create_render_data(spec(0))
    assert renderer.calls == 1


@pytest.mark.parametrize("name", ["warp_device", "active_cuda_gpus", "device_ids"])
def test_the_properties_raise_until_a_device_is_pinned(name):
    renderer = WarpDeviceMixin()
    with pytest.raises(ValueError, match="no device"):
        renderer.pin_device("cuda:99")
    with pytest.raises(RuntimeError, match="pin_device"):
        getattr(renderer, name)


def test_create_render_data_refuses_a_device_in_place_of_a_spec():
    with pytest.raises(TypeError, match=r"a spec with a \.device"):
        WarpDeviceMixin().create_render_data("cpu")
