"""Warp's public calls work on the simulated GPUs, and Warp is restored afterwards."""

import contextlib
import gc
import threading

import numpy as np
import pytest
import warp as wp
from warp._src import context

from ovrtx_device import resolve_device, stream_handle
from ovrtx_device._core.ring import Ring
from ovrtx_device.graphs import CapturedFill
from ovrtx_device.oom import report_first_oom
from ovrtx_device.testing import NotModelledError, SimulationError, simulated_gpus
from ovrtx_device.testing._simulation.running import running_driver
from tests.testing import kernels


def test_the_devices_are_true_warp_devices():
    with simulated_gpus(2) as gpus:
        assert wp.get_cuda_devices() == list(gpus.devices)
        assert [(type(d), d.alias, d.ordinal) for d in gpus.devices] == [
            (wp.Device, "cuda:0", 0),
            (wp.Device, "cuda:1", 1),
        ]
        assert wp.get_device() is gpus.devices[0]
        assert resolve_device(gpus.devices[1].uuid) is gpus.devices[1]
        assert not gpus.devices[1].is_capturing
        with pytest.raises(ValueError, match="cuda:2"):
            wp.get_device("cuda:2")


def test_the_alias_cuda_resolves_to_the_threads_current_context():
    with simulated_gpus(2):
        with wp.ScopedDevice("cuda:1"):
            assert wp.get_device("cuda").ordinal == 1
        assert wp.get_device("cuda").ordinal == 0
        wp.launch(kernels.fill, 1, [wp.empty(1, dtype=float, device="cuda:1"), 1.0], device="cuda:1")
        assert (wp.get_device("cuda").ordinal, wp.get_device().ordinal) == (1, 0)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(wp.get_device("cuda").ordinal))
        thread.start()
        thread.join()
        assert seen == [0]


def test_blocking_non_blocking_and_default_streams_can_be_created():
    with simulated_gpus(2) as gpus:
        device = gpus.devices[1]
        assert wp.Stream(device, priority=-1).priority == -1
        assert device.stream.is_blocking
        assert not gpus.non_blocking_stream("cuda:1").is_blocking
        with wp.ScopedStream(gpus.default_stream(device)):
            assert (device.stream.cuda_stream, stream_handle(device)) == (0, 1)
        with pytest.raises(ValueError, match="found cpu"):
            gpus.non_blocking_stream("cpu")
    with pytest.raises(RuntimeError, match="has ended"):
        gpus.default_stream("cuda:0")


def test_struct_native_and_generic_kernels_compute_correct_values():
    with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
        pair = kernels.Pair()
        pair.scale, pair.source, pair.out = 2.0, wp.array([1.0, 2.0], dtype=float), wp.zeros(2)
        wp.launch(kernels.scale_pair, 2, [wp.uint8(100), pair, wp.vec3(0.0, 0.0, 10.0)])
        assert pair.out.numpy().tolist() == [112, 114]
        wp.launch(kernels.add_natively, 2, [pair.source, pair.out])
        assert pair.out.numpy().tolist() == [8, 9]
        for dtype in (wp.int32, wp.float32):
            values = wp.full(3, 4, dtype=dtype)
            wp.launch(kernels.double, 3, [values])
            assert values.numpy().tolist() == [8, 8, 8]


def test_a_recorded_launch_takes_new_arguments():
    with simulated_gpus():
        first, second = wp.zeros(2), wp.zeros(3)
        launch = wp.launch(kernels.fill, 2, [first, 1.0], record_cmd=True)
        assert not first.numpy().any()
        launch.launch()
        launch.set_params([second, 5.0])
        launch.set_dim(3)
        launch.launch()
        assert (first.numpy().tolist(), second.numpy().tolist()) == ([1, 1], [5, 5, 5])


def test_strided_indexed_and_cross_gpu_copies_fills_and_dlpack_work():
    with simulated_gpus(2):
        grid = wp.array(np.arange(6).reshape(2, 3), dtype=float, device="cuda:1")
        grid[:, 1].fill_(9.0)
        assert grid[:, 1:].numpy().tolist() == [[9, 2], [9, 5]]
        picked = grid.flatten()[wp.array([5, 0], dtype=int, device="cuda:1")]
        assert picked.numpy().tolist() == [5, 0]
        assert grid.to("cuda:0").numpy().tolist() == [[0, 9, 2], [3, 9, 5]]
        view = wp.from_dlpack(grid)
        assert (view.ptr, view.device.alias) == (grid.ptr, "cuda:1")


def test_freeing_a_null_pointer_does_nothing():
    with simulated_gpus() as gpus:
        free = gpus.devices[0].free_memory
        gpus.devices[0].get_allocator().deallocate(None, 0)  # as wp.fem does for an empty temporary
        assert gpus.devices[0].free_memory == free


def test_an_oversized_allocation_raises_warps_out_of_memory_error():
    with simulated_gpus() as gpus:
        free = gpus.devices[0].free_memory
        kept = wp.empty(100, dtype=wp.uint8)
        assert gpus.devices[0].free_memory == free - kept.size
        with pytest.raises(RuntimeError, match=r"Failed to allocate \d+ bytes on device 'cuda:0'"):
            wp.empty((1 << 20, 1 << 20), dtype=wp.uint8)


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda: wp.Texture2D(np.zeros((2, 2), np.float32)), r"wp\.Texture(2D)?\."),
        (lambda: wp.timing_begin(), r"wp\.timing_begin\."),
        (lambda: wp.Stream(cuda_stream=0x7F00), "not made in this simulation"),
    ],
)
def test_an_unmodelled_call_raises_once_and_is_named_in_the_error(action, named):
    with simulated_gpus(), pytest.raises(NotModelledError, match=f"do not model.*{named}") as raised:
        action()
    assert isinstance(raised.value, SimulationError)
    assert __file__ in str(raised.value)


def test_writing_an_out_of_memory_report_causes_no_finding(tmp_path, mocker):
    wp.init()
    mocker.patch.object(context.runtime.core, "wp_get_error_string", return_value=b"Warp CUDA error 35: an old one")
    with simulated_gpus(), pytest.raises(RuntimeError, match="Failed to allocate"), report_first_oom(tmp_path):
        wp.empty((5, 1 << 30), wp.uint8)
    assert any(tmp_path.iterdir())


def warp_state():
    wp.init()
    owners = (context, context.runtime, context.runtime.cpu_device, context.Module, wp.array, wp.Stream, wp.Event)
    owners += (wp.Graph, wp.Mesh, wp.Bvh, wp.HashGrid, wp.Volume, Ring, CapturedFill.__base__)
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], wp.get_devices()


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_warp_is_restored_after_the_simulation(error):
    before = warp_state()
    with pytest.raises(error) if error else contextlib.nullcontext(), simulated_gpus(2):
        wp.set_device("cuda:1")
        wp.launch(kernels.fill, 1, [wp.zeros(1), 1.0])
        assert warp_state()[0] != before[0]
        if error:
            raise error
    assert warp_state() == before


def test_objects_that_outlive_the_simulation_never_call_the_real_driver(lost_errors, capfd):
    with simulated_gpus() as gpus:
        array, stream, event = wp.ones(4), gpus.non_blocking_stream(0), wp.Event()
        pinned = wp.ones(4, device="cpu", pinned=True)
        points, indices = wp.zeros(3, dtype=wp.vec3), wp.array([0, 1, 2], dtype=int)
        others = [wp.Mesh(points, indices), wp.Bvh(points, points), wp.HashGrid(2, 2, 2)]
        others.append(wp.Volume.allocate_by_tiles(wp.zeros(1, dtype=wp.vec3i), 1.0))
        with wp.ScopedCapture() as capture:
            wp.zeros(4)
        wp.capture_launch(capture.graph)
    with pytest.raises(RuntimeError, match="simulation has ended"):
        array.numpy()
    assert pinned.numpy().tolist() == [1, 1, 1, 1]
    del array, stream, event, pinned, gpus, points, indices, others, capture
    gc.collect()
    assert lost_errors == []
    assert "error" not in capfd.readouterr().err


@pytest.mark.slow
def test_arrays_that_warp_caches_do_not_reach_the_next_simulation():
    from warp import fem

    for _ in range(2):
        with simulated_gpus():
            cells = fem.Cells(fem.Grid2D(res=wp.vec2i(1)))
            weights = fem.RegularQuadrature(cells, order=0).arg_value("cuda:0").weights
            assert weights.numpy().tolist() == [1]


def test_a_native_call_waits_for_the_lock_that_the_wrappers_of_ovstage_hold():
    with simulated_gpus():
        values, guard = wp.zeros(1), running_driver().guarded()
        thread = threading.Thread(target=values.fill_, args=[1.0])
        with guard:
            thread.start()
            thread.join(0.05)  # enough for a fill that takes no lock
            assert values.numpy()[0] == 0
        thread.join()
        assert values.numpy()[0] == 1


@pytest.mark.gpu
def test_real_objects_survive_a_simulation_and_can_be_collected_in_it(capfd):
    real = wp.get_device("cuda:0")
    kept = wp.ones(4, device=real)
    dropped = [wp.ones(4, device=real), wp.Stream(real), wp.Event(real), wp.ones(4, device="cpu", pinned=True)]
    wp.synchronize_device(real)
    used = wp.get_mempool_used_mem_current(real)
    with simulated_gpus(2) as gpus:
        assert wp.get_device("cuda:0") is gpus.devices[0] is not real
        dropped.clear()
    wp.synchronize_device(real)
    assert wp.get_mempool_used_mem_current(real) < used
    with pytest.raises(SimulationError, match="a real GPU"), simulated_gpus():
        kept.zero_()
    wp.launch(kernels.double, 4, [kept], device=real)
    assert kept.numpy().tolist() == [2, 2, 2, 2]
    assert "error" not in capfd.readouterr().err


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1000, ValueError), ("2", TypeError), (True, TypeError)])
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match=f"found {count!r}"), simulated_gpus(count):
        pass


def test_simulations_do_not_nest():
    with simulated_gpus(2):
        with pytest.raises(RuntimeError, match="one simulation at a time"), simulated_gpus():
            pass
        assert wp.get_cuda_device_count() == 2


def test_peer_access_mempool_and_block_size_queries_are_simulated():
    with simulated_gpus(2):
        assert [wp.is_peer_access_supported("cuda:0", peer) for peer in ("cuda:0", "cuda:1")] == [True, False]
        with wp.ScopedMempoolAccess("cuda:0", "cuda:0", True):
            wp.set_mempool_release_threshold("cuda:1", 4096)
        assert [wp.get_mempool_release_threshold(gpu) for gpu in ("cuda:0", "cuda:1")] == [0, 4096]
        wp.zeros(25)
        assert (wp.get_mempool_used_mem_current(), wp.get_mempool_used_mem_high()) == (0, 100)
        assert (
            wp.get_suggested_block_size(kernels.count_in_small_blocks)[0] < wp.get_suggested_block_size(kernels.fill)[0]
        )


def test_an_apic_graph_replays_but_saving_it_is_not_modelled(tmp_path):
    with simulated_gpus():
        values = wp.zeros(4)
        with wp.ScopedCapture(apic=True) as capture:
            values.fill_(2.0)
        wp.capture_launch(capture.graph)
        assert values.numpy()[0] == 2
        with pytest.raises(NotModelledError, match="capture_save"):
            wp.capture_save(capture.graph, str(tmp_path / "graph"))
