"""One test for each thing that the library assumes about Warp and that Warp does not document."""

import ast
import gc
import weakref

import numpy as np
import pytest
import warp as wp

from ovrtx_device._core import warp_internals
from tests.processes import ROOT


def test_a_devices_context_guard_makes_it_current_and_leaves_the_default_device_alone(simulated):
    simulated.devices[0].make_current()
    with warp_internals.context_guard(simulated.devices[1]):
        assert (wp.get_device("cuda").alias, wp.get_device().alias) == ("cuda:1", "cuda:0")
    assert wp.get_device("cuda").alias == "cuda:0"


@pytest.mark.parametrize(
    ("dtype", "scalar", "shape"),
    [
        (wp.mat44d, wp.float64, (4, 4)),
        (wp.vec3f, wp.float32, (3,)),
        (wp.transform, wp.float32, (7,)),
        (wp.int32, None, ()),
    ],
)
def test_a_dtype_states_its_scalar_type_and_shape(dtype, scalar, shape):
    assert (warp_internals.scalar_type_of(dtype), warp_internals.shape_of(dtype)) == (scalar, shape)


def test_a_device_lists_the_captures_that_warp_has_begun(device):
    with wp.ScopedCapture(device):
        assert warp_internals.has_open_capture(device)
    assert not warp_internals.has_open_capture(device)


def test_the_runtimes_native_copy_takes_a_context_two_addresses_a_size_and_a_stream(device):
    source, target = wp.array([1, 2, 3], wp.uint8), wp.zeros(4, wp.uint8)
    warp_internals.copy_bytes(target, 1, source.ptr + 1, 2)
    assert target.numpy().tolist() == [0, 2, 3, 0]


def test_an_arrays_ref_lives_as_long_as_its_slices(cpu):
    owner = np.zeros(4, np.float32)
    view, alive = wp.array(ptr=owner.ctypes.data, dtype=float, shape=4, device=cpu), weakref.ref(owner)
    warp_internals.set_owner(view, owner)
    assert warp_internals.owner_of(view) is owner
    part = view[1:]
    del owner, view
    gc.collect()
    assert alive() is not None
    del part
    assert alive() is None


def test_an_array_made_from_a_pointer_holds_its_address_in_ptr_alone(device):
    memory = wp.zeros(2, wp.vec3f)
    template, made = (wp.array(ptr=address, dtype=wp.vec3f, shape=2, device=device) for address in (0, memory.ptr))
    copy = warp_internals.copy_at(template, memory.ptr, None)
    assert vars(copy) == vars(made)
    copy.fill_(7.0)
    assert (memory.numpy() == 7).all()


@wp.kernel(enable_backward=False)
def _set(value: float, out: wp.array[float]):
    out[0] = value


def test_a_recorded_launch_reads_an_arrays_address_from_its_params_each_time(device):
    memory = wp.zeros(2, float)
    launch = wp.launch(_set, 1, [7.0, memory[:1]], record_cmd=True)
    launch.launch()
    warp_internals.point_launch_at(launch, 1, memory.ptr + 4)
    launch.launch()
    assert memory.numpy().tolist() == [7, 7]


def test_a_recorded_launch_keeps_its_arguments_in_one_list(cpu):
    out = wp.zeros(1, float, cpu)
    launch = wp.launch(_set, 1, [7.0, out], device=cpu, record_cmd=True)
    arguments = warp_internals.arguments_of(launch)
    launch.set_param_at_index(0, 8.0)
    assert arguments[0] == 8.0 and arguments[1] is out


def test_an_instance_of_a_struct_names_its_fields(cpu):
    @wp.struct
    class Pair:
        first: float
        second: wp.array[int]

    assert warp_internals.struct_fields(Pair()) == ["first", "second"]
    assert [warp_internals.struct_fields(other) for other in (Pair, wp.zeros(1, device=cpu), wp.vec3())] == [None] * 3


@pytest.mark.gpu
def test_a_graph_is_instantiated_at_a_launch_that_finds_no_executable():
    from cuda.bindings import driver

    out = wp.zeros(1, device="cuda:0")
    with wp.ScopedCapture("cuda:0") as capture:
        out.fill_(7.0)
    for _ in range(2):
        assert warp_internals.executable_of(capture.graph) is None
        out.zero_()
        wp.capture_launch(capture.graph)
        assert out.numpy()[0] == 7
        assert driver.cuGraphExecDestroy(warp_internals.executable_of(capture.graph)) == (driver.CUresult.CUDA_SUCCESS,)
        warp_internals.forget_executable(capture.graph)


@pytest.mark.torch
def test_an_array_from_torch_keeps_its_tensor(cpu):
    import torch

    tensor = torch.zeros(1)
    assert warp_internals.tensor_of(wp.from_torch(tensor)) is tensor
    assert warp_internals.tensor_of(wp.zeros(1, device=cpu)) is None


def test_the_runtime_names_the_tape_that_is_recording(cpu):
    with wp.Tape():
        assert warp_internals.is_taping(cpu)
    assert not warp_internals.is_taping(cpu)


def test_a_graph_on_the_cpu_lists_its_operations_and_its_memory(cpu):
    values = wp.zeros(4, device=cpu)
    with wp.ScopedCapture(cpu) as capture:
        values.fill_(1.0)
        values.zero_()
    assert warp_internals.host_operation_count(capture.graph) == 2
    assert warp_internals.host_spans_of(capture.graph) == [(values.ptr, values.ptr + 16)]


def test_copies_go_through_the_runtimes_core_with_the_target_second_and_the_source_third(gpu):
    there, here, calls = wp.zeros(1, device=gpu), wp.zeros(1, device="cpu"), {}

    def noting(name, function):
        return lambda *arguments: function(*calls.setdefault(name, arguments))

    with warp_internals.native_calls_through(gpu, lambda name, call: noting(name, call) if "memcpy" in name else call):
        wp.copy(there, here)
        wp.copy(here, there)
    assert calls["wp_memcpy_h2d"][2] == calls["wp_memcpy_d2h"][1] == here.ptr


def test_no_other_module_outside_testing_reaches_into_warp():
    internals = {
        "_ref",
        "_src",
        "_wp_scalar_type_",
        "_shape_",
        "_cls",
        "context_guard",
        "graph_exec",
        "fwd_args",
    }
    package, users = ROOT / "ovrtx_device", set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = getattr(node, "attr", None) or (node.value if isinstance(node, ast.Constant) else None)
            is_ours = getattr(getattr(node, "value", None), "id", None) == "warp_internals"
            if (name in internals and not is_ours) or "warp._src" in (getattr(node, "module", None) or ""):
                users.add(path.relative_to(package).as_posix())
    assert {user for user in users if not user.startswith("testing/")} == {"_core/warp_internals.py"}


def test_a_native_copy_that_fails_is_raised(mocker):
    target = mocker.Mock(ptr=64, **{"device.runtime.core.wp_memcpy_d2d.return_value": False})
    target.device.runtime.get_error_string.return_value = "invalid value"
    with pytest.raises(RuntimeError, match="invalid value"):
        warp_internals.copy_bytes(target, 0, 128, 4)


def test_a_batch_of_copies_that_fails_is_raised(mocker):
    target = mocker.Mock(ptr=64, **{"device.runtime.core.wp_memcpy_batch.return_value": False})
    target.device.runtime.get_error_string.return_value = "invalid value"
    with pytest.raises(RuntimeError, match="invalid value"):
        warp_internals.gather_bytes(target, [(128, 4)] * warp_internals.SMALLEST_BATCH)
