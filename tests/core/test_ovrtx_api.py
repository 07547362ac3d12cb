"""Checks of the data that is written to a raw ovrtx binding, and of ovrtx and ovstage version compatibility."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    DeviceMismatchError,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    renderer_config,
    write_attribute_from_warp,
)
from ovrtx_device._core import ovrtx_api
from ovrtx_device._core import rows as rows_module
from ovrtx_device.stage import StageWriter


@pytest.fixture
def typed(mocker):
    def binding(bits, lanes, shape=None, semantic=0, is_array=False):
        dtype = SimpleNamespace(code=2, bits=bits, lanes=lanes)
        return mocker.Mock(dtype=dtype, shape=shape, semantic=semantic, is_array=is_array)

    return binding


def read_only(values):
    return np.frombuffer(np.array(values, np.float32).tobytes(), np.float32)


def test_a_binding_with_lanes_and_no_shape_can_be_mapped_but_not_written(typed, cpu):
    binding, data = typed(32, 3), wp.zeros(2, wp.vec3f, cpu)
    for call in (lambda: BufferedBinding(binding, cpu, count=2), lambda: write_attribute_from_warp(binding, data, cpu)):
        with pytest.raises(TypeError, match=r"shape=\(3,\)"):
            call()
    binding.write.assert_not_called()
    binding.map.return_value.tensor = data
    with map_attribute_for_warp_writes(binding, cpu, wp.vec3f) as out:
        assert out is data


def test_flat_matrices_are_reshaped_for_a_matrix_binding(typed, cpu):
    binding = typed(64, 16, semantic=1)
    write_attribute_from_warp(binding, np.arange(32.0).reshape(2, 16), cpu)
    assert np.array_equal(binding.write.call_args.args[0].numpy(), np.arange(32.0).reshape(2, 4, 4))


def test_a_read_only_source_is_written_and_a_read_only_mapping_is_refused(typed, cpu):
    binding = typed(32, 1)
    write_attribute_from_warp(binding, read_only([1, 2]), cpu)
    assert wp.from_dlpack(binding.write.call_args.args[0].__dlpack__()).numpy().tolist() == [1, 2]
    with BufferedBinding(binding, cpu, count=2) as buffered:
        write_attribute_from_warp(buffered, source := read_only([3, 4]), cpu)
    assert binding.write_async.call_args.args[0].ptr == source.ctypes.data
    binding.map.return_value.tensor = source
    with pytest.raises(ValueError, match="read-only"), map_attribute_for_warp_writes(binding, cpu):
        pass


@pytest.mark.parametrize("buffered", [False, True], ids=["raw", "buffered"])
@pytest.mark.parametrize(
    ("odd", "error"),
    [
        (lambda: wp.zeros(2, wp.vec3f, "cuda:1"), DeviceMismatchError),
        (lambda: wp.zeros(2, wp.vec3i), TypeError),
        (lambda: wp.zeros(4, wp.vec3f)[::2], ValueError),
        (lambda: None, TypeError),
    ],
)
def test_a_long_list_is_checked_in_bulk_and_one_odd_array_is_still_named(
    buffered, odd, error, simulated, typed, mocker
):
    device, binding, rows = simulated.devices[0], typed(32, 3, (3,), is_array=True), [wp.zeros(2, wp.vec3f)] * 50
    binding = BufferedBinding(binding, device, sizes=[2] * 50) if buffered else binding
    checks = mocker.spy(rows_module if buffered else ovrtx_api, "require_contiguous")
    write_attribute_from_warp(binding, rows, device)
    assert checks.call_count == 1
    rows[37] = odd()
    with pytest.raises(error, match="array 37"):
        write_attribute_from_warp(binding, rows, device)


def test_an_output_whose_strides_would_wrap_in_a_kernel_is_refused(cpu):
    output = wp.array(ptr=64, dtype=wp.uint8, shape=(2, 4), strides=(2**31, 1), device=cpu)
    var = SimpleNamespace(map=lambda device: output)
    with pytest.raises(ValueError, match="2 GiB"), map_render_var_for_warp_reads(var, cpu):
        pass


@pytest.fixture
def installed(monkeypatch):
    def install(ovrtx, ovstage):
        for name, version in (("ovrtx", ovrtx), ("ovstage", ovstage)):
            module = SimpleNamespace(__version__=version, __file__=f"{name}.py", RendererConfig=dict)
            monkeypatch.setitem(sys.modules, name, module)

    return install


def test_the_renderer_is_configured_for_one_gpu(simulated, installed, cpu):
    installed("0.6.0.1234", "0.3.0.17")
    device, quiet = simulated.devices[1], {"suppress_deprecation_warnings": True}
    assert renderer_config(device) == {"active_cuda_gpus": "1", "read_gpu_transforms": True, **quiet}
    options = {"read_gpu_transforms": False, "log_level": "warn", "active_cuda_gpus": "1"}
    assert renderer_config(device, **options) == options | quiet
    assert renderer_config(cpu) == {"active_cuda_gpus": None, **quiet}
    with pytest.raises(DeviceMismatchError, match="'0,1'"):
        renderer_config(device, active_cuda_gpus="0,1")
    with pytest.raises(TypeError, match="resolve_device"):
        renderer_config("cuda:1")
    installed("0.4.1", "0.1.0")
    assert renderer_config(device)["read_gpu_transforms"] is False


@pytest.mark.parametrize(
    ("ovrtx", "ovstage", "said"),
    [
        ("0.5.1", "0.3.0.17", r"ovstage==0\.2\.\*"),
        ("0.7.0.9", "0.3.0", "goes with ovstage 0.4"),
        ("0.5.0", "0.2.0", "grey"),
    ],
)
@pytest.mark.ovstage
def test_a_stage_writer_refuses_incompatible_releases(ovrtx, ovstage, said, installed, simulated):
    with importlib.import_module("ovstage").Stage("test") as stage:
        installed(ovrtx, ovstage)
        with pytest.warns(RuntimeWarning, match=said):  # the renderer may never be given a stage
            renderer_config(simulated.devices[0])
        with pytest.raises(RuntimeError, match=said):
            StageWriter(stage, simulated.devices[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("ovrtx", "ovstage"), [("0.5.1", "0.2.1.5"), ("0.5.0", "0.2.1"), ("0.9.0", "0.3.0"), ("unknown", "0.3.0")]
)
def test_compatible_or_unknown_releases_do_not_warn_on_the_cpu(ovrtx, ovstage, installed, cpu):
    installed(ovrtx, ovstage)
    assert renderer_config(cpu)["active_cuda_gpus"] is None


def test_the_bulk_check_of_a_list_still_checks_the_shape_of_each_array(typed, cpu):
    raw, rows = typed(32, 3, (3,), is_array=True), wp.zeros((2, 3), device=cpu)
    for odd, error in ((wp.zeros((2, 4), device=cpu), TypeError), (rows[:, :2], ValueError)):
        with pytest.raises(error, match="array 1"):
            write_attribute_from_warp(raw, [rows, odd], cpu)
    with BufferedBinding(raw, cpu, sizes=[2, 3]) as binding, pytest.raises(ValueError, match="array 1"):
        write_attribute_from_warp(binding, [wp.zeros(2, wp.vec3f, cpu)] * 2, cpu)
    with BufferedBinding(typed(32, 1, is_array=True), cpu, sizes=[4, 4]) as binding:
        square = wp.zeros((2, 2), device=cpu)
        with pytest.raises(ValueError, match="array 1"):
            write_attribute_from_warp(binding, [wp.zeros(4, device=cpu), square.transpose()], cpu)
        with pytest.raises(ValueError, match="array 1"):
            write_attribute_from_warp(binding, [square, wp.zeros((4, 2), device=cpu)[:, :1]], cpu)
