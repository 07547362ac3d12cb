"""The hand-offs under the kinds of mock that renderer authors already have."""

import contextlib
import enum
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    write_attribute_from_warp,
)
from tests.stand_ins import HANDLES, gpu


def points(count=2):
    return wp.zeros(count, dtype=wp.vec3f, device="cpu")


class RenderVar:
    def __init__(self):
        self.log = []

    def map(self, *, device, sync_stream):
        self.log.append(("map", device, sync_stream))
        return SimpleNamespace(
            wait=lambda: self.log.append("wait"), unmap=lambda *, stream: self.log.append(("unmap", stream))
        )


@pytest.fixture
def imported(monkeypatch):
    array = object()
    monkeypatch.setattr(wp, "from_dlpack", lambda tensor: array)
    return array


@HANDLES
def test_a_mapping_takes_the_ordinal_and_the_stream_at_exit(handle, sent, mocker):
    binding, device, from_dlpack = MagicMock(), gpu(7), mocker.patch("warp.from_dlpack")
    mapping = binding.map.return_value
    with map_attribute_for_warp_writes(binding, device, wp.mat44d) as array:
        assert array is from_dlpack.return_value
        mapping.unmap.assert_not_called()
        device.stream = SimpleNamespace(cuda_stream=handle)
    binding.map.assert_called_once_with(device=2, device_id=1)
    from_dlpack.assert_called_once_with(mapping.tensor, dtype=wp.mat44d)
    mapping.unmap.assert_called_once_with(stream=sent)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_unmap_is_a_note_on_the_first_error(error, imported):
    binding = MagicMock()
    binding.map.return_value.unmap.side_effect = RuntimeError("device lost")
    with pytest.raises(error) as caught, map_attribute_for_warp_writes(binding, gpu()):
        raise error
    binding.map.return_value.unmap.assert_called_once_with(stream=42)
    assert "device lost" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="device lost"), map_attribute_for_warp_writes(binding, gpu()):
        pass


def test_a_failed_import_still_unmaps():
    binding = MagicMock()
    with pytest.raises(TypeError, match="DLPack"), map_attribute_for_warp_writes(binding, gpu()):
        pass
    binding.map.return_value.unmap.assert_called_once_with(stream=42)


@HANDLES
def test_a_write_is_async_with_the_callers_own_arrays(handle, sent):
    binding, data = MagicMock(), [points(2), points(5)]
    write_attribute_from_warp(binding, data, SimpleNamespace(stream=SimpleNamespace(cuda_stream=handle)))
    binding.write.assert_called_once_with(data, data_access=0, cuda_stream=sent)


def typed_binding(code, bits, lanes, semantic=0):
    dtype = SimpleNamespace(code=SimpleNamespace(value=code), bits=bits, lanes=lanes)
    return MagicMock(dtype=dtype, shape=None, semantic=semantic, is_array=False)


@pytest.mark.parametrize(("lanes", "semantic", "dtype"), [(16, 1, wp.mat44d), (9, 9, wp.mat33d), (4, 9, wp.mat22d)])
def test_a_binding_with_no_shape_is_square_if_its_semantic_is_a_matrix(lanes, semantic, dtype, cpu):
    with (
        BufferedBinding(typed_binding(2, 64, lanes, semantic), cpu, count=1) as buffered,
        map_attribute_for_warp_writes(buffered, cpu) as array,
    ):
        assert wp.types.types_equal(array.dtype, dtype)


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [((2, 64, 16), wp.vec4d), ((2, 64, 4, 9), wp.vec4d), ((6, 8, 1), wp.uint8), ((1, 8, 1), wp.bool)],
)
def test_a_dtype_that_ovrtx_would_not_give_is_refused_before_the_map(declared, dtype, cpu):
    binding = typed_binding(*declared)
    with pytest.raises(TypeError, match="Change the dtype"), map_attribute_for_warp_writes(binding, cpu, dtype):
        pass
    binding.map.assert_not_called()


def test_a_magic_mock_device_supplies_the_stream_handle():
    binding, device = MagicMock(), MagicMock(spec=wp.Device)
    device.stream.cuda_stream = 17
    write_attribute_from_warp(binding, points(), device)
    assert binding.write.call_args.kwargs["cuda_stream"] == 17


def test_the_enums_are_ovrtxs_own_once_it_is_imported(monkeypatch, imported):
    ovrtx = SimpleNamespace(Device=enum.Enum("Device", "CPU CUDA"), DataAccess=enum.Enum("DataAccess", "ASYNC"))
    monkeypatch.setitem(sys.modules, "ovrtx", ovrtx)
    binding = MagicMock()
    write_attribute_from_warp(binding, points(), gpu())
    with map_attribute_for_warp_writes(binding, gpu()):
        pass
    assert binding.write.call_args.kwargs["data_access"] is ovrtx.DataAccess.ASYNC
    assert binding.map.call_args.kwargs["device"] is ovrtx.Device.CUDA


def test_the_cpu_sends_no_id_and_no_stream(cpu, imported):
    binding, var = MagicMock(), MagicMock(spec=["map"])
    var.map.return_value = MagicMock(spec=["unmap"])
    with map_attribute_for_warp_writes(binding, cpu), map_render_var_for_warp_reads(var, cpu):
        write_attribute_from_warp(binding, data := points(), cpu)
    for mapped in (binding, var):
        mapped.map.assert_called_once_with(device=1)
        mapped.map.return_value.unmap.assert_called_once_with()
    binding.write.assert_called_once_with(data, data_access=0)


@HANDLES
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    ("platform", "forced", "on_host"),
    [("linux", None, True), ("win32", None, False), ("linux", False, False), ("win32", True, True)],
)
def test_a_read_waits_on_either_the_host_or_the_stream_and_fences_the_unmap(
    platform, forced, on_host, fails, handle, sent, imported, monkeypatch
):
    var = RenderVar()
    monkeypatch.setattr(sys, "platform", platform)
    with (
        pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext(),
        map_render_var_for_warp_reads(var, gpu(handle), host_wait=forced) as array,
    ):
        var.log.append(array)
        _ = 1 / (not fails)
    ordered = [("map", 2, 0), "wait"] if on_host else [("map", 2, sent)]
    assert var.log == [*ordered, imported, ("unmap", sent)]


def test_a_mapping_without_unmap_is_released_by_its_exit(imported):
    var = MagicMock()
    entered = var.map.return_value.__enter__.return_value = MagicMock(spec=["wait", "wait_on"])
    with map_render_var_for_warp_reads(var, gpu(), host_wait=True):
        var.map.return_value.__exit__.assert_not_called()
    assert [name for name, *_ in entered.mock_calls] == ["wait"]
    var.map.return_value.__exit__.assert_called_once()


def test_unmap_is_called_with_the_stream_before_the_mappings_exit(imported):
    var = MagicMock()
    with map_render_var_for_warp_reads(var, gpu(17), host_wait=False):
        pass
    assert [call[0] for call in var.mock_calls][-2:] == ["map().unmap", "map().__exit__"]
    var.map.return_value.__enter__.return_value.unmap.assert_called_once_with(stream=17)


@HANDLES
def test_each_operation_is_waited_once_and_not_before_its_slot_is_reused(handle, sent):
    binding, device, operations = MagicMock(), gpu(handle), [MagicMock() for _ in range(3)]
    binding.write_async.side_effect = [operations[0], RuntimeError("refused"), *operations[1:]]
    for operation in operations:
        operation.wait.return_value = None
    addresses = []

    def frame():
        with map_attribute_for_warp_writes(buffered, device) as array:
            addresses.append(array.ptr)

    with BufferedBinding(binding, device, count=2, dtype=wp.mat44d) as buffered:
        frame()
        with pytest.raises(RuntimeError, match="refused"):
            frame()
        frame()
        assert [operation.wait.call_count for operation in operations] == [0, 0, 0]
        frame()
        assert [operation.wait.call_count for operation in operations] == [1, 0, 0]
    assert [operation.wait.call_count for operation in operations] == [1, 1, 1]
    assert addresses[0] == addresses[3] != addresses[1] == addresses[2]  # the failed submit kept its slot
    assert [call.kwargs for call in binding.write_async.call_args_list] == [{"data_access": 0, "cuda_stream": sent}] * 4
    binding.unbind.assert_not_called()
