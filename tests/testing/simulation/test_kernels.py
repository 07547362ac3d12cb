"""The simulation runs and checks kernels that use tiles, adjoints, atomics, raw pointers and arrays of structs."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import NotModelledError, simulated_gpus
from tests.testing import kernels
from tests.testing.simulation.streams import on, raises, two_streams

HAS_CPU_BLOCKS = hasattr(wp.config, "enable_cpu_blocks")


def sum_rows(a, b, stream=None):
    wp.launch_tiled(kernels.sum_rows, dim=[2], inputs=[a.reshape((2, 4)), b], block_dim=32, stream=stream)


def test_tile_kernels_compute():
    with simulated_gpus():
        values, out, total = wp.array(np.arange(8), dtype=float), wp.zeros(2), wp.zeros(1)
        sum_rows(values, out)
        wp.launch_tiled(kernels.sum_strided, dim=[1], inputs=[values, total], block_dim=4)
        assert (out.numpy().tolist(), total.numpy()[0]) == ([6, 22], 28)


def test_the_threads_of_a_block_cooperate_or_the_launch_is_refused():
    with simulated_gpus():
        arguments = [wp.array(np.arange(8), dtype=float), wp.zeros(1)]
        if HAS_CPU_BLOCKS:
            wp.launch(kernels.sum_threads, 8, arguments, block_dim=4)
            assert arguments[1].numpy()[0] == 28
        else:
            with pytest.raises(NotModelledError, match="more than one thread a block"):
                wp.launch(kernels.sum_threads, 8, arguments, block_dim=4)


@pytest.mark.parametrize(("kernel", "most"), [(kernels.count, 1024), (kernels.count_in_small_blocks, 64)])
def test_a_block_that_is_too_large_fails_as_in_cuda(kernel, most):
    with simulated_gpus():
        wp.launch(kernel, 4, [wp.zeros(1)], block_dim=most)
        with pytest.raises(RuntimeError, match=f"at most {most} threads"):
            wp.launch(kernel, 4, [wp.zeros(1)], block_dim=most + 1)


@pytest.mark.parametrize(("touch", "fault"), [("write a", "Race"), ("read b", "Race"), ("read a", None)])
def test_tile_loads_and_stores_are_checked(touch, fault):
    with two_streams(fault) as (first, second, a, b):
        sum_rows(a, b, first)  # stores zeros over zeros, so the write is visible only in the kernel's source code
        with on(second):
            a.zero_() if touch == "write a" else wp.copy(wp.empty(8, device="cpu"), b if touch == "read b" else a)
        wp.synchronize()


def test_a_tape_gives_gradients():
    with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
        x, y = wp.array([1.0, 3.0], dtype=float, requires_grad=True), wp.zeros(2, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(kernels.square, 2, [x], [y])
        tape.backward(grads={y: wp.ones(2)})
        assert x.grad.numpy().tolist() == [2, 6]


@pytest.mark.parametrize("given", [True, False], ids=["adjoint arguments", "grad attributes"])
@pytest.mark.parametrize(
    ("touch", "fault"),
    [
        (lambda x, y, dx, dy: x.zero_(), r"read by the adjoint of kernel square \(argument 'x'\)"),
        (lambda x, y, dx, dy: wp.clone(dx), r"updated atomically by the adjoint .*'x'\), as its gradient"),
        (lambda x, y, dx, dy: wp.clone(dy), r"written by the adjoint .*'y'\), as its gradient"),
        (lambda x, y, dx, dy: wp.launch(kernels.count, 1, [dx]), None),
        (lambda x, y, dx, dy: y.zero_(), None),
    ],
)
def test_an_adjoint_reads_its_inputs_and_changes_gradients(given, touch, fault):
    with two_streams(fault) as (first, second, dx, dy):
        x, y = wp.zeros(8), wp.zeros(8)
        if not given:
            x.grad, y.grad = dx, dy
        wp.synchronize()
        adjoints = [dx, dy] if given else [None, None]
        wp.launch(kernels.square, 8, [x, y], adj_inputs=adjoints, adjoint=True, stream=first)
        with on(second):
            touch(x, y, dx, dy)
        wp.synchronize()


@pytest.mark.parametrize(
    ("one", "other", "fault"),
    [
        ((kernels.count,), (kernels.subtract,), None),
        ((kernels.raise_to, 1.0), (kernels.raise_to, 2.0), None),
        ((kernels.count,), (kernels.raise_to, 2.0), "Race"),
        ((kernels.count,), (kernels.exchange,), "Race"),
        ((kernels.exchange,), (kernels.exchange,), "Race"),
        ((kernels.add_and_raise,), (kernels.add_and_raise,), "Race"),
    ],
)
def test_atomics_on_two_streams_must_commute(one, other, fault):
    with two_streams(fault) as (first, second, a, _):
        for (kernel, *rest), stream in ((one, first), (other, second)):
            wp.launch(kernel, 1, [a, *rest], stream=stream)
        wp.synchronize()


@pytest.mark.parametrize(("length", "fault"), [(1, None), (2, "Race")])
def test_reading_an_atomically_updated_array_races_unless_it_is_a_single_counter(length, fault):
    with two_streams(fault) as (first, second, a, _):
        wp.launch(kernels.count_up_to, 4, [a[:length], 3.0], stream=first)
        wp.launch(kernels.count, 1, [a[length - 1 :]], stream=second)
        wp.synchronize()


@pytest.mark.parametrize("value", [1.0, -1.0], ids=["both append", "one has nothing to append"])
@pytest.mark.parametrize("fault", [None, "Race"])
def test_two_streams_may_append_to_one_array_but_not_read_it_meanwhile(value, fault):
    with two_streams(fault) as (first, second, a, b):
        length = wp.zeros(1, dtype=int)
        wp.synchronize()
        wp.launch(kernels.append_positive, 1, [value, length, a], stream=first)
        wp.launch(kernels.append_positive, 1, [2.0, length, a], stream=second)
        if fault:
            wp.copy(b, a, stream=second)
        wp.synchronize()
        assert a.numpy().sum() == (6 if value > 0 else 4)


@pytest.mark.parametrize("launch", [(kernels.fill_at_pointer, 3.0), (kernels.fill_past_pointer, 16)])
@pytest.mark.parametrize(("device", "fault"), [("cuda:0", None), ("cuda:1", "Wrong device"), ("cpu", "Wrong device")])
def test_a_pointer_is_checked_for_its_device(launch, device, fault):
    with two_streams(fault) as (_, _, a, _):
        wp.launch(launch[0], 4, [a.ptr, launch[1]], device=device)
        assert a.numpy().sum() == 12


def test_a_pointer_to_the_cpu_or_to_freed_memory_is_a_fault():
    host = np.zeros(4, np.float32)
    with two_streams("on no simulated GPU"):
        wp.launch(kernels.fill_at_pointer, 4, [host.ctypes.data, 1.0])
    with two_streams("Used after it was freed"):
        wp.launch(kernels.fill_at_pointer, 4, [wp.zeros(4).ptr, 1.0])


@pytest.mark.parametrize(
    ("launch", "touched", "fault"),
    [
        (lambda a, b: (kernels.fill_at_pointer, [a.ptr, 1.0]), slice(3, 4), "Race"),
        (lambda a, b: (kernels.fill_at_pointer, [a.ptr, 0.0]), slice(0, 4), "Race"),
        (lambda a, b: (kernels.fill_at_pointer, [a.ptr, 1.0]), slice(4, 8), None),
        (lambda a, b: (kernels.fill_past_pointer, [a.ptr, 16]), slice(4, 8), "Race"),
        (lambda a, b: (kernels.fill_past_pointer, [a.ptr, 16]), slice(0, 4), None),
        (lambda a, b: (kernels.load_at_pointer, [a.ptr, b]), slice(0, 4), "Race"),
        (lambda a, b: (kernels.load_at_pointer, [a.ptr, b]), slice(4, 8), None),
    ],
)
def test_memory_accessed_through_a_raw_pointer_is_checked_for_races(launch, touched, fault):
    with two_streams(fault) as (first, second, a, b):
        kernel, arguments = launch(a, b)
        wp.launch(kernel, 4, arguments, stream=first)
        with on(second):
            a[touched].zero_()
        wp.synchronize()


def test_an_address_that_is_stored_but_not_dereferenced_is_not_checked():
    with simulated_gpus(2):
        elsewhere, out = wp.zeros(4, device="cuda:1"), wp.zeros(1, dtype=wp.uint64)
        wp.launch(kernels.keep_number, 1, [elsewhere.ptr, out])
        assert out.numpy()[0] == elsewhere.ptr


@pytest.mark.parametrize("fault", [None, "Race.*\n.*\n.*\n.*through a struct", "Wrong device"])
def test_arrays_inside_an_array_of_structs_are_checked(fault):
    with two_streams(fault) as (first, second, a, b):
        pair = kernels.Pair()
        pair.source = wp.zeros(8, device="cuda:1") if fault == "Wrong device" else a
        pairs = wp.array([pair], dtype=kernels.Pair)
        wp.synchronize()
        wp.launch(kernels.fill, 8, [a, 4.0], stream=first)
        wp.launch(kernels.sum_pairs, 1, [pairs, b], stream=second if fault else first)
        wp.synchronize()
        assert b.numpy()[0] == 4


@pytest.mark.parametrize("waits", [True, False])
def test_pinned_memory_read_through_dlpack_is_checked(waits):
    with raises(None if waits else "read by a DLPack consumer"), simulated_gpus():
        host = wp.zeros(4, device="cpu", pinned=True)
        wp.copy(host, wp.ones(4))
        if waits:
            wp.synchronize()
        assert np.from_dlpack(host).sum() == 4
