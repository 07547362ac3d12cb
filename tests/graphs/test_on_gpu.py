"""Graph behaviour that needs a real CUDA driver, and the handling of driver errors."""

import ctypes
import gc
import itertools
from types import SimpleNamespace

import pytest
import warp as wp

from ovrtx_device import DeviceMismatchError
from ovrtx_device.graphs import CapturedFill, CapturedRead, _copy_node
from ovrtx_device.testing import simulated_gpus
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.graphs.test_captured import full, result, scaled
from tests.support import remove_the_fence_between_streams

KINDS = ["pool", "cuMemAlloc", "pinned"]


@pytest.fixture
def gpu():
    with wp.ScopedDevice("cuda:0") as device:
        yield device


def allocate(kind, value):
    if kind == "pinned":
        return wp.full(4096, value, dtype=float, device="cpu", pinned=True)
    with wp.ScopedMempool("cuda:0", kind == "pool"):
        return full(value, 4096)


def values(*arrays):
    wp.synchronize()
    return [set(array.numpy().tolist()) for array in arrays]


def require_allowed_outcome(captured, update, retarget, same_kind):
    """The driver may accept the change or refuse it as an invalid value, and must accept it within one class."""
    counts = captured.counts
    answers = [answer[0].name for answer in update.spy_return_list[-1:]]
    print(answers, counts)
    allowed = {("CUDA_SUCCESS", 1, 0)} | (set() if same_kind else {("CUDA_ERROR_INVALID_VALUE", 0, 1)})
    assert (*answers, counts.retargets, counts.rebuilds) in (allowed if retarget else {(0, 0)})
    assert (counts.captures, counts.replays) == (1, 2)


@pytest.fixture
def update(mocker):
    from cuda.bindings import driver

    return mocker.spy(driver, "cuGraphExecMemcpyNodeSetParams")


@pytest.mark.gpu
@pytest.mark.parametrize("retarget", [True, False])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
def test_a_fill_moves_between_memory_classes(first, second, retarget, gpu, update):
    source, old, new = allocate("pool", 1), allocate(first, -1), allocate(second, -2)
    with CapturedFill(scaled, gpu, retarget=retarget) as fill:
        fill(old, source)
        assert values(old, new) == [{1}, {-2}]
        source.fill_(2)
        fill(new, source)
        assert values(old, new) == [{1}, {2}]
        require_allowed_outcome(fill, update, retarget, first == second)
        source.fill_(3)
        fill(old, source)
        assert values(old, new) == [{3}, {2}]


@pytest.mark.gpu
@pytest.mark.parametrize("retarget", [True, False])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
def test_a_read_moves_between_memory_classes(first, second, retarget, gpu, update):
    out, old, new = allocate("pool", -1), allocate(first, 1), allocate(second, 2)
    with CapturedRead(lambda source: scaled(out, source, 10.0), gpu, retarget=retarget) as read:
        read(old)
        assert values(out) == [{10}]
        read(new)
        assert values(out, old, new) == [{20}, {1}, {2}]
        require_allowed_outcome(read, update, retarget, first == second)


@pytest.mark.gpu
def test_any_other_driver_error_is_raised_and_nothing_is_launched(gpu, mocker):
    from cuda.bindings import driver

    source, old, new = full(1), full(-1), full(-2)
    fill = CapturedFill(scaled, gpu, retarget=True)
    fill(old, source)
    source.fill_(2)
    mocker.patch.object(driver, "cuGraphExecMemcpyNodeSetParams", return_value=(driver.CUresult.CUDA_ERROR_UNKNOWN,))
    with pytest.raises(RuntimeError, match=r"CUDA_ERROR_UNKNOWN \(999\)"):
        fill(new, source)
    assert values(old, new) == [{1}, {-2}]
    mocker.stopall()
    fill(new, source)
    assert values(old, new) == [{1}, {2}]


@pytest.mark.gpu
def test_without_cuda_bindings_the_copy_is_queued_beside_the_graph(gpu, monkeypatch):
    monkeypatch.setattr(_copy_node, "is_available", lambda: False)
    fill, source = CapturedFill(scaled, gpu, retarget=True), full(4)
    assert [result(fill, source), result(fill, source), fill.counts.retargets] == [4, 4, 0]


@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.parametrize("retarget", [True, False])
def test_it_captures_under_torchs_default_stream_and_replays_on_the_current_one(retarget, gpu):
    import torch

    streams = [wp.stream_from_torch(torch.cuda.default_stream()), non_blocking_stream(gpu), non_blocking_stream(gpu)]
    fill, source, outs = CapturedFill(scaled, gpu, retarget=retarget), full(0), [full(-1) for _ in range(12)]
    for frame, out in enumerate(outs):
        wp.synchronize()
        with wp.ScopedStream(streams[frame % 3], sync_enter=False):
            delay(gpu)
            source.fill_(frame)
            fill(out, source)
            assert set(out.numpy()) == {frame}
    with wp.ScopedStream(streams[1], sync_enter=False):  # the control: a replay on another stream is too early
        delay(gpu, 50)
        source.fill_(99)
    with racing_on_purpose(), wp.ScopedStream(streams[2], sync_enter=False):
        fill._recordings.stream = streams[2]
        fill(outs[0], source)
    assert values(outs[0]) == [{11}]


def sum_read_on_two_streams(gpu, retarget):
    out, sources, streams = full(0), [full(1), full(2)], [non_blocking_stream(gpu) for _ in range(2)]

    def add(source):
        delay(gpu, 100)
        wp.map(wp.add, out, source, out=out)

    read = CapturedRead(add, gpu, retarget=retarget)
    wp.synchronize()
    for stream, source in zip(streams, sources, strict=True):
        with wp.ScopedStream(stream, sync_enter=False):
            read(source)
    return values(out)


@pytest.mark.gpu
def test_replays_on_two_streams_do_not_race_on_the_staging_buffer(gpu, monkeypatch):
    assert sum_read_on_two_streams(gpu, retarget=True) == sum_read_on_two_streams(gpu, retarget=False) == [{3}]
    remove_the_fence_between_streams(monkeypatch)  # CUDA still orders one graph's launches, but not a copy beside it
    with racing_on_purpose():
        assert sum_read_on_two_streams(gpu, retarget=False) != [{3}]


def filled_by_a_graph_that_is_dropped(gpu):
    out, block, streams = full(-1), full(7), [non_blocking_stream(gpu) for _ in range(2)]

    def give_to_the_next_customer(address, size):
        with wp.ScopedStream(streams[1], sync_enter=False):
            block.zero_()

    wp.synchronize()
    with wp.ScopedStream(streams[0]):
        fill = CapturedFill(lambda out, source: (delay(gpu, 200), scaled(out, source)), gpu)
        fill(out, wp.array(ptr=block.ptr, dtype=float, shape=block.shape, deleter=give_to_the_next_customer))
        del fill
    gc.collect(0)
    return values(out, block)


@pytest.mark.gpu
def test_an_input_outlives_a_replay_whose_graph_is_dropped(gpu, monkeypatch):
    assert filled_by_a_graph_that_is_dropped(gpu) == [{7}, {0}]
    monkeypatch.setattr("ovrtx_device._core.device.DeviceAdapter.wait_for_stream", lambda *_: None)
    with racing_on_purpose():
        assert filled_by_a_graph_that_is_dropped(gpu) == [{0}, {0}]


@pytest.mark.gpu
def test_a_function_that_synchronises_fails_and_leaves_the_device_usable(gpu):
    source = full(5)
    with pytest.raises(RuntimeError):
        result(CapturedFill(lambda out: (scaled(out, source), wp.synchronize_device(gpu)), gpu))
    assert result(CapturedFill(scaled, gpu), source) == 5


def test_arrays_of_another_gpu_are_refused():
    with simulated_gpus(2) as gpus:
        fill = CapturedFill(scaled, gpus.devices[1])
        here, there = wp.zeros(4, device="cuda:1"), wp.zeros(4, device="cuda:0")
        for arguments in ((there, here), (here, there)):
            with pytest.raises(DeviceMismatchError, match="on cuda:1, found it on cuda:0"):
                fill(*arguments)


@pytest.mark.parametrize(
    ("update", "define", "outcome", "still_instantiated"),
    [
        ("SUCCESS", "SUCCESS", "retargets", True),
        ("ERROR_INVALID_VALUE", "SUCCESS", "rebuilds", False),
        ("ERROR_INVALID_VALUE", "ERROR_INVALID_VALUE", RuntimeError, False),
        ("ERROR_OUT_OF_MEMORY", "SUCCESS", RuntimeError, True),
    ],
)
def test_only_an_invalid_value_leads_to_a_rebuild(update, define, outcome, still_instantiated, cpu, mocker):
    from cuda.bindings.driver import CUresult

    node = _copy_node.CopyNodes(wp.zeros(4, device=cpu), fills=True)
    node._driver = driver = mocker.Mock(CUresult=CUresult)
    driver.cuGraphExecMemcpyNodeSetParams.return_value = (getattr(CUresult, f"CUDA_{update}"),)
    driver.cuGraphMemcpyNodeSetParams.return_value = (getattr(CUresult, f"CUDA_{define}"),)
    driver.cuGraphExecDestroy.return_value = (CUresult.CUDA_SUCCESS,)
    node._nodes, node._context = [("node", parameters := SimpleNamespace(), "dstDevice")], "context"
    node.graph = SimpleNamespace(graph_exec=ctypes.c_void_p(5), device=cpu)
    if outcome is RuntimeError:
        with pytest.raises(RuntimeError, match="CUDA_ERROR"):
            node.point_at(SimpleNamespace(ptr=64))
    else:
        assert node.point_at(SimpleNamespace(ptr=64)) == outcome
    assert parameters.dstDevice == 64
    assert (node.graph.graph_exec is not None) == still_instantiated == (not driver.cuGraphExecDestroy.called)


def test_closing_during_a_capture_is_refused_and_can_be_repeated_afterwards(device):
    fill, source = CapturedFill(scaled, device), full(4)
    assert result(fill, source) == 4
    with wp.ScopedCapture(device), pytest.raises(RuntimeError, match="outside a graph capture"):
        fill.close()
    assert result(fill, source) == 4
    fill.close()


@pytest.mark.parametrize("failing", ["cuStreamGetCaptureInfo", "cuGraphMemcpyNodeGetParams"])
def test_a_driver_error_while_the_copy_is_captured_is_raised(failing, cpu, mocker):
    from cuda.bindings.driver import CUresult

    node, fine = _copy_node.CopyNodes(wp.zeros(4, device=cpu), fills=True), CUresult.CUDA_SUCCESS
    node._driver = driver = mocker.Mock(CUresult=CUresult)
    driver.cuMemcpyAsync.return_value = (fine,)
    driver.cuStreamGetCaptureInfo.return_value = (fine, None, None, None, ["node"], 1)
    driver.cuGraphMemcpyNodeGetParams.return_value = (fine, mocker.Mock())
    answer = getattr(driver, failing)
    answer.return_value = (CUresult.CUDA_ERROR_UNKNOWN, *answer.return_value[1:])
    mocker.patch.object(wp, "copy")
    with pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"):
        node.capture_copy_in(mocker.Mock())
