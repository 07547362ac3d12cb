"""Tests the checking of libraries without hooks, by feeding scripted CUDA driver calls to the real callback."""

import contextlib
import ctypes
import gc
import random
import sys
import threading
import time
import types

import pytest
import warp as wp

from ovrtx_device.testing import checked_gpus
from ovrtx_device.testing._checker import api, cupti
from ovrtx_device.testing._checker.api import watching
from ovrtx_device.testing._checker.driver_queue import driver_queue
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._checker.summary import summary_of
from ovrtx_device.testing._checker.watcher import GpuWatcher
from ovrtx_device.testing._ordering.library_calls import library_call
from ovrtx_device.testing._ordering.watcher import running_watcher
from tests.gpu_support import non_blocking_stream
from tests.testing import kernels
from tests.testing.checker.machines import TorchStandIn
from tests.testing.checker.played_driver import PlayedDriver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the driver is watched only on Linux")
both_ways = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "unfenced"])
NOT_READY, PAGEABLE, EVENT = 600, 1 << 33, 4096
KERNEL_NODE, GRAPH_NODE = 0, 4


@pytest.fixture
def driver(two_gpus, monkeypatch):
    played = PlayedDriver(monkeypatch)
    monkeypatch.setattr(two_gpus.cuda, "cupti", lambda: played)
    # Simulated memory is on the heap, which lies below 4 GiB in a Python that is not position-independent.
    monkeypatch.setattr(driver_queue().shared, "lowest_address", 1 << 16)
    played.machine = two_gpus
    with wp.ScopedDevice(two_gpus.device):
        yield played


@contextlib.contextmanager
def scene(driver, *kinds, unseen=0):
    """A Warp stream, the handle of another library's stream, and two arrays with no pending work."""
    with driver.machine.checked(*filter(None, kinds), unseen=unseen) as driver.report:
        a, b, ours, theirs = wp.zeros(8), wp.zeros(8), non_blocking_stream(driver.machine.device), driver.handle()
        driver.cuStreamCreate([theirs], 1)
        wp.synchronize()
        yield ours, theirs, a, b
        driver.cuCtxSynchronize_v2(0)


def fill(array, stream):
    wp.launch(kernels.fill, 8, [array, 1.0], stream=stream)


def after_a_host_function(driver, stream, has_run):
    driver.cuLaunchHostFunc(stream, 0, 0)
    if has_run:
        driver.run_host_functions()


def by(caller, call):
    def make(driver, *streams):
        running_watcher().catch_up()
        driver.caller = caller
        call(driver, *streams)
        running_watcher().catch_up()
        driver.caller = "CuPy"

    return make


def inside_a_library(driver, stream):
    with library_call(running_watcher().tracker):
        driver.cuStreamSynchronize(stream)


FENCES = {
    "an event": lambda d, first, second: (d.cuEventRecord(EVENT, first), d.cuStreamWaitEvent(second, EVENT, 0)),
    "a stream's end": lambda d, first, second: d.cuStreamSynchronize(first),
    "an event's end": lambda d, first, second: (d.cuEventRecord(EVENT, first), d.cuEventSynchronize(EVENT)),
    "the GPU's end": lambda d, first, second: d.cuCtxSynchronize_v2(0),
    "a poll of a stream": lambda d, first, second: d.cuStreamQuery(first),
    "a poll of an event": lambda d, first, second: (d.cuEventRecord(EVENT, first), d.cuEventQuery(EVENT)),
    "a copy to pageable memory": lambda d, first, second: d.cuMemcpyDtoHAsync_v2(PAGEABLE, PAGEABLE, 4, first),
    "a host function that has run": lambda d, first, second: after_a_host_function(d, first, True),
}
NON_FENCES = {
    "nothing": lambda d, first, second: None,
    "the wrong way round": lambda d, first, second: FENCES["an event"](d, second, first),
    "a poll that says no": lambda d, first, second: d.cuStreamQuery(first, result=NOT_READY),
    "a destroyed event's handle": lambda d, first, second: (
        d.cuEventRecord(EVENT, first),
        d.cuEventDestroy_v2(EVENT),
        d.cuStreamWaitEvent(second, EVENT, 0),
    ),
    "a blocking copy on the default stream": lambda d, first, second: d.cuMemcpyDtoH_v2(PAGEABLE, PAGEABLE, 4),
    "a host function that has yet to run": lambda d, first, second: after_a_host_function(d, first, False),
    "ovstage's own wait": by("ovstage", FENCES["a stream's end"]),
    "ovrtx's own host function": lambda d, first, second: (
        by("ovrtx", NON_FENCES["a host function that has yet to run"])(d, first, second),
        d.run_host_functions(),
    ),
    "a poll by torch's allocator": by("torch's allocator", FENCES["a poll of an event"]),
    "a wait inside ovrtx": lambda d, first, second: inside_a_library(d, first),
}


@pytest.mark.parametrize("name", [*FENCES, *NON_FENCES])
def test_only_a_real_fence_orders_another_librarys_kernel_after_warp(driver, name):
    with scene(driver, name in NON_FENCES and "race") as (ours, theirs, a, _):
        fill(a, ours)
        (FENCES | NON_FENCES)[name](driver, ours.cuda_stream, theirs)
        driver.launch(theirs, 7, a.ptr)
    driver.run_host_functions()


def test_the_report_names_the_library_the_kernel_and_what_is_unknown(driver):
    with scene(driver, "race") as (ours, theirs, a, _):
        fill(a, ours)
        driver.launch(theirs, a.ptr)
    (finding,) = driver.report.findings
    assert finding.steps[1][0] == "read or written by CuPy's kernel saxpy on non-blocking stream #3 of cuda:0"
    assert finding.steps[1][1].source.startswith("self.callback(")  # the very line, with no hook to find it
    assert "whether CuPy's kernels read or write an argument" in summary_of(driver.report.as_json())


def launch_ex(driver, stream, address):
    kernel, arguments = driver.kernel(address)
    driver.cuLaunchKernelEx([1, 1, 1, 1, stream], kernel, arguments, 0)


UNKNOWN = "possible-race"
WORK = {
    "a pointer": (lambda d, stream, at: d.launch(stream, at), UNKNOWN),
    "a pointer in a struct": (lambda d, stream, at: d.launch(stream, 1, [3, PAGEABLE, at + 4]), UNKNOWN),
    "cuLaunchKernelEx": (launch_ex, UNKNOWN),
    "packed arguments": (lambda d, s, at: d.cuLaunchKernel(9, 1, 1, 1, 1, s, 0, [1, [0, at], 2, [16], 0]), UNKNOWN),
    "a copy from it": (lambda d, stream, at: d.cuMemcpyAsync(d.spare.ptr, at, 32, stream), None),
    "a copy into it": (lambda d, stream, at: d.cuMemcpyAsync(at, PAGEABLE, 32, stream), "race"),
    "a fill": (lambda d, stream, at: d.cuMemsetD32Async(at, 0, 8, stream), "race"),
}


@pytest.mark.parametrize("warp_writes", [True, False], ids=["warp writes", "warp reads"])
@pytest.mark.parametrize("name", WORK)
def test_a_race_needs_one_side_that_is_known_to_write(driver, name, warp_writes):
    work, against_a_read = WORK[name]
    with scene(driver, "race" if warp_writes else against_a_read) as (ours, theirs, a, b):
        driver.spare = wp.zeros(8)
        wp.synchronize()
        work(driver, theirs, a.ptr)
        wp.copy(*((a, b) if warp_writes else (b, a)), stream=ours)


@pytest.mark.parametrize(("count", "kind"), [(4, None), (5, "race")])
def test_a_memset_covers_exactly_its_element_count(driver, count, kind):
    with scene(driver, kind) as (ours, theirs, a, _):
        driver.cuMemsetD32Async(a.ptr, 0, count, theirs)
        wp.launch(kernels.fill, 4, [a[4:], 1.0], stream=ours)


def test_a_possible_race_is_printed_fails_nothing_and_hides_no_race(driver, monkeypatch, capsys):
    monkeypatch.setattr(api, "running_tracker", lambda: None)
    monkeypatch.setattr(api, "Cuda", lambda: driver.machine.cuda)
    a = wp.zeros(8)
    with checked_gpus() as report:
        for _ in range(2):
            driver.launch(driver.handle(), a.ptr)
    assert [finding["kind"] for finding in report["findings"]] == ["possible-race"]
    assert summary_of(report).startswith("0 findings, and 1 possible race.")
    assert "Possible race on" in capsys.readouterr().err
    with scene(driver, "possible-race", "race") as (ours, theirs, a, b):
        driver.launch(theirs, a.ptr, b.ptr)
        wp.copy(b, a, stream=ours)


@pytest.mark.parametrize(("caller", "kind"), [("JAX", None), ("NCCL", None), ("CuPy", "race")])
def test_only_jax_and_nccl_are_trusted_to_order_their_own_streams(driver, caller, kind):
    driver.caller = caller
    with scene(driver, kind) as (_, theirs, a, _):
        driver.launch(theirs, a.ptr)
        driver.cuMemsetD32Async(a.ptr, 0, 8, driver.handle())


@pytest.mark.parametrize(("inside_a_struct", "kind"), [(True, None), (False, "used-after-end")])
def test_a_dangling_address_is_reported_unless_it_is_inside_a_struct(driver, inside_a_struct, kind):
    with scene(driver, kind) as (_, theirs, _, _):
        address = wp.zeros(8).ptr
        driver.launch(theirs, [0, address] if inside_a_struct else address)


@both_ways
def test_each_thread_has_a_default_stream_of_its_own(driver, fenced):
    def on_a_thread():
        kernel, arguments = driver.kernel(a.ptr)
        driver.cuLaunchKernel_ptsz(kernel, 1, 1, 1, 1, 0, arguments, 0)
        if fenced:
            driver.cuStreamSynchronize_ptsz(0)

    with scene(driver, not fenced and "race") as (ours, _, a, _):
        (thread := threading.Thread(target=on_a_thread)).start()
        thread.join()
        driver.cuStreamSynchronize_ptsz(0)
        fill(a, ours)


def test_a_threads_calls_are_read_while_the_main_thread_is_blocked(driver):
    def on_a_thread():
        driver.launch(theirs, a.ptr)
        while not driver.report.findings and time.monotonic() < deadline:
            time.sleep(0.001)
        found.extend(driver.report.findings)

    with scene(driver, "race") as (ours, theirs, a, _):
        found, deadline = [], time.monotonic() + 60
        fill(a, ours)
        (thread := threading.Thread(target=on_a_thread)).start()
        thread.join()
    assert len(found) == 1


def test_the_callback_needs_neither_the_gil_nor_the_checkers_lock(driver):
    """This thread holds both locks while it waits for a native thread that reports a host function."""
    libc, thread = ctypes.PyDLL(None), ctypes.c_uint64()
    with scene(driver) as (ours, theirs, a, _):
        fill(a, ours)
        driver.cuLaunchHostFunc(ours.cuda_stream, 0, 0)
        with running_watcher().guarded():
            assert not libc.pthread_create(ctypes.byref(thread), None, *map(ctypes.c_void_p, driver.host_functions[0]))
            assert not libc.pthread_join(thread, None)
        driver.launch(theirs, a.ptr)


def captured(driver, stream, work):
    graph, executable = driver.handle(), driver.handle()
    driver.capturing.add(stream)
    driver.cuStreamBeginCapture_v2(stream, 0)
    work()
    driver.capturing.clear()
    driver.cuStreamEndCapture(stream, [graph])
    driver.cuGraphInstantiateWithFlags([executable], graph, 0)
    driver.cuGraphDestroy(graph)
    return executable


@pytest.mark.parametrize("replayed", [True, False])
def test_captured_work_accesses_memory_only_when_replayed(driver, replayed):
    with scene(driver, replayed and "race") as (ours, theirs, a, _):
        fill(a, ours)
        graph = captured(driver, theirs, lambda: driver.launch(theirs, a.ptr))
        if replayed:
            driver.cuGraphLaunch(graph, theirs)


@pytest.mark.parametrize("external", [True, False])
def test_only_an_external_event_is_recorded_by_a_replay(driver, external):
    def work():
        driver.launch(theirs, a.ptr)
        driver.cuEventRecordWithFlags(EVENT, theirs, external)

    with scene(driver, not external and "race") as (ours, theirs, a, _):
        driver.cuGraphLaunch(captured(driver, theirs, work), theirs)
        driver.cuStreamWaitEvent(ours.cuda_stream, EVENT, 0)
        fill(a, ours)


def test_work_after_a_failed_capture_is_checked_as_uncaptured(driver):
    with scene(driver, "race") as (ours, theirs, a, _):
        driver.cuStreamBeginCapture_v2(theirs, 0)
        driver.cuStreamEndCapture(theirs, [0], result=901)
        fill(a, ours)
        driver.launch(theirs, a.ptr)


@pytest.mark.parametrize("repointed", [True, False])
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("calls", ["for each type of node", "for any node"])
def test_a_graph_built_node_by_node_is_checked_with_its_current_arguments(driver, calls, nested, repointed):
    def kernel_node(array):
        kernel, arguments = driver.kernel(array.ptr)
        return [kernel, 1, 1, 1, 1, arguments, 0, 0]

    with scene(driver, not repointed and "race") as (ours, theirs, a, b):
        graph, outer, node, executable = (driver.handle() for _ in range(4))
        driver.cuGraphCreate([graph], 0)
        driver.cuGraphCreate([outer], 0)
        if calls == "for any node":
            driver.cuGraphAddNode_v2([node], graph, 0, 0, 0, [KERNEL_NODE, 0, *kernel_node(a)])
            driver.cuGraphAddNode_v2([driver.handle()], outer, 0, 0, 0, [GRAPH_NODE, 0, graph, *[0xBAD] * 7])
        else:
            driver.cuGraphAddKernelNode_v2([node], graph, 0, 0, kernel_node(a))
            driver.cuGraphAddChildGraphNode([driver.handle()], outer, 0, 0, graph)
        driver.cuGraphInstantiateWithFlags([executable], outer if nested else graph, 0)
        if repointed and calls == "for any node":
            driver.cuGraphExecNodeSetParams(executable, node, [KERNEL_NODE, 0, *kernel_node(b)])
        elif repointed:
            driver.cuGraphExecKernelNodeSetParams_v2(executable, node, kernel_node(b))
        fill(a, ours)
        driver.cuGraphLaunch(executable, theirs)


def test_unsupported_calls_are_listed_and_a_wait_for_a_value_gives_no_false_alarm(driver):
    with scene(driver, unseen=4) as (ours, theirs, a, _):
        fill(a, ours)
        driver.cuStreamWaitValue32_v2(theirs, a.ptr, 1, 0)
        driver.launch(theirs, a.ptr)
        driver.cuMemcpy2DAsync_v2([0], theirs)
        driver.cuLaunchKernel(9, 1, 1, 1, 1, theirs, [[a.ptr]], 0)
        driver.cuGraphLaunch(9, theirs)
    assert sorted(driver.report.not_seen) == [
        "CuPy's calls of cuMemcpy2DAsync",
        "CuPy's calls of cuStreamWaitValue32",
        "graphs that were loaded, edited, or captured before the check began",
        "the arguments of some of CuPy's kernels",
    ]


@pytest.mark.parametrize(("addresses", "unseen"), [(100, 0), (200, 1)])
def test_a_kernel_with_too_many_addresses_is_listed_as_not_seen(driver, addresses, unseen):
    with scene(driver, unseen=unseen) as (_, theirs, a, _):
        driver.launch(theirs, [a.ptr] * addresses)
    assert list(driver.report.not_seen) == ["the arguments of some of CuPy's kernels"] * unseen


@pytest.mark.torch
@pytest.mark.parametrize("recorded", [True, False])
def test_torch_may_reuse_memory_once_its_allocator_has_seen_the_work_end(driver, monkeypatch, recorded):
    """The allocator's event query is the only visible effect of the record_stream that autograd and NCCL call."""
    t = TorchStandIn(driver.machine.cuda, monkeypatch)
    with scene(driver, not recorded and "freed-in-use"):
        tensors, side = [t.zeros(8)], t.Stream()
        driver.cuCtxSynchronize_v2(0)
        with t.stream(side):
            tensors[0].sum()
        t.reallocate(tensors)
        if recorded:
            by("torch's allocator", FENCES["a poll of an event"])(driver, side.cuda_stream, None)
        tensors[0].fill_(1.0)


@pytest.mark.torch
@both_ways
def test_an_operators_work_is_recorded_once_and_before_its_wait(driver, monkeypatch, fenced):
    def in_item(stream):
        driver.launch(driver.handle(), tensor.data_ptr())
        if fenced:
            driver.cuStreamSynchronize(stream)
        (other := threading.Thread(target=running_watcher().catch_up)).start()
        other.join()

    t = TorchStandIn(driver.machine.cuda, monkeypatch)
    t.wait_in_operator = in_item
    with scene(driver, not fenced and "race") as (ours, _, _, _):
        tensor = t.zeros(8)
        driver.cuCtxSynchronize_v2(0)
        with t.stream(t.Stream()):
            tensor[0].item()
        fill(t.as_warp(tensor), ours)
    assert "CuPy kernels" not in driver.report.watched


@pytest.mark.torch
@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_whose_operators_were_skipped_is_still_known(driver, monkeypatch, offset):
    t = TorchStandIn(driver.machine.cuda, monkeypatch)
    with scene(driver, "race") as (ours, theirs, _, _):
        tensor = t.zeros(16)
        driver.cuCtxSynchronize_v2(0)
        fill(t.as_warp(tensor[offset:]), ours)
        driver.launch(theirs, tensor[offset:].data_ptr())
    assert driver.report.findings[0].headline.startswith("Race on the torch tensor from")


@pytest.mark.torch
def test_skipping_the_operators_that_cannot_race_loses_no_finding(driver, monkeypatch):
    def findings_of(seed):
        choose = random.Random(seed).choice
        with watching(report := Report(), driver.machine.cuda):
            tensors, streams = (
                [t.zeros(8) for _ in range(3)],
                [t.Stream(), t.Stream(), types.SimpleNamespace(cuda_stream=0)],
            )
            stream = streams[0]
            for _ in range(25):
                one, other, handle = choose(tensors), choose(tensors), choose(streams).cuda_stream
                stream = choose([stream] * 6 + streams)
                with t.stream(stream):
                    match choose(range(9)):
                        case 0 | 1 | 2:
                            one.copy_(other) if one is not other else one.neg_()
                        case 3 | 4:
                            one[0].item()
                        case 5:
                            driver.launch(handle, one.data_ptr())
                        case 6:
                            FENCES["an event"](driver, handle, stream.cuda_stream)
                        case 7:
                            driver.cuCtxSynchronize_v2(0)
                        case 8:
                            driver.cuStreamSynchronize(handle)
        assert report.fault is None, report.fault
        return [
            (each["kind"], each["count"], [step["line"] for step in each["steps"]])
            for each in report.as_json()["findings"]
        ]

    t, dropped = TorchStandIn(driver.machine.cuda, monkeypatch), []
    t.wait_in_operator, finish = driver.cuStreamSynchronize, GpuWatcher.finish
    monkeypatch.setattr(GpuWatcher, "finish", lambda self, what: (dropped.append(self._backlog), finish(self, what)))
    with_a_backlog = [findings_of(seed) for seed in range(150)]
    assert sum(map(bool, dropped)) > 150
    assert sum(map(len, with_a_backlog)) > 150
    monkeypatch.setattr(GpuWatcher, "begin_backlog", lambda *_: False)
    assert with_a_backlog == [findings_of(seed) for seed in range(150)]


def test_a_profiler_that_starts_gets_cupti_and_the_check_goes_on(driver, monkeypatch):
    profiler = types.SimpleNamespace(start_trace=lambda: driver.callback)
    monkeypatch.setitem(sys.modules, "jax.profiler", profiler)
    a, ours = wp.zeros(8), non_blocking_stream(driver.machine.device)
    with watching(report := Report(), driver.machine.cuda):
        fill(a, ours)
        assert driver.callback is not None
        assert profiler.start_trace() is None
        a.zero_()
    assert [finding.kind for finding in report.findings] == ["race"]
    assert "the program started a profiler" in summary_of(report.as_json())
    assert "code that calls CUDA itself" in summary_of(report.as_json())


def test_calls_that_were_lost_end_the_check(driver):
    with watching(report := Report(), driver.machine.cuda), running_watcher().guarded():
        driver.cuCtxSynchronize_v2(0)
        driver_queue().shared.length = 10**6
        driver.cuCtxSynchronize_v2(0)
    assert "faster than they could be read" in report.fault


def test_the_checkers_memory_does_not_grow_with_driver_calls(driver):
    def objects_after(frames):
        for _ in range(frames):
            stream, event = driver.handle(), driver.handle()
            driver.cuStreamCreate([stream], 1)
            driver.launch(stream, a.ptr)
            driver.cuEventRecord(event, stream)
            after_a_host_function(driver, stream, True)
            driver.cuEventDestroy_v2(event)
            driver.cuStreamDestroy_v2(stream)
        running_watcher().catch_up()
        driver._sizes.clear()
        gc.collect()
        return len(gc.get_objects())

    with scene(driver) as (_, _, a, _):
        assert objects_after(200) + 300 > objects_after(1000)


@pytest.mark.parametrize(
    ("path", "library"),
    [
        ("/env/site-packages/ovstage/bin/plugins/libgpu.so", "ovstage"),
        ("/work/ovrtx/env/site-packages/cupy_backends/cuda/api/driver.cpython-312-x86_64-linux-gnu.so", "CuPy"),
        ("/env/site-packages/torch/lib/libc10_cuda.so", "torch's allocator"),
        ("/env/site-packages/torch/lib/../../nvidia/nccl/lib/libnccl.so.2", "NCCL"),
        ("/env/site-packages/jax_plugins/xla_cuda13/xla_cuda_plugin.so", "JAX"),
        ("/home/me/.triton/cache/ABC/__triton_launcher.cpython-312-x86_64-linux-gnu.so", "Triton"),
        ("/work/ovrtx/build/libmine.so.1", "libmine"),
    ],
)
def test_a_library_is_identified_by_its_file_path(path, library):
    assert cupti.library_at(path) == library


def test_the_callback_finds_the_library_that_called(driver, monkeypatch):
    monkeypatch.setattr("ovrtx_device.testing._checker.driver_calls.caller_in", cupti.caller_in)
    with scene(driver) as (_, theirs, a, _):
        driver.launch(theirs, a.ptr)
    assert any(what.startswith(("libffi", "_ctypes", "python")) for what in driver.report.watched)
