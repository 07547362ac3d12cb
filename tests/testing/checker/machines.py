"""Test machines for the checker: a real GPU, or the simulated driver with stand-ins for CUDA and torch."""

import contextlib
import weakref
from types import FunctionType, SimpleNamespace
from unittest import mock

import warp as wp
from warp._src import context

from ovrtx_device.testing import simulated_gpus
from ovrtx_device.testing._checker.api import watching
from ovrtx_device.testing._checker.cuda import Allocation, Cuda, StreamFacts
from ovrtx_device.testing._checker.cupti import CannotListen
from ovrtx_device.testing._checker.report import Report
from ovrtx_device.testing._checker.summary import summary_of
from ovrtx_device.testing._ordering.reports import text_of_finding
from ovrtx_device.testing._ordering.watcher import running_watcher
from ovrtx_device.testing._simulation.kernels import EntryPoint
from ovrtx_device.testing._simulation.running import running_driver


class CudaWithoutCupti(Cuda):
    def cupti(self):
        raise CannotListen("the test says so")


class SimulatedCuda(CudaWithoutCupti):
    """Answers the checker's queries from the simulation's records, as the real driver was observed to answer them."""

    def __init__(self, driver):
        self.driver, self.others = driver, []

    def current_gpu(self):
        return self.driver.current_gpu()

    def allocation_at(self, address):
        buffer = self.driver.tracker.buffers.find(address)
        if buffer and not (buffer.ended and buffer.ended[0] == "freed"):
            return Allocation(buffer.address, buffer.size, buffer.gpu, id(buffer))
        return next((other for other in self.others if 0 <= address - other.address < other.size), None)

    def stream_facts(self, handle):
        assert not context.runtime.core.wp_cuda_stream_is_capturing(handle), "that would have ended the capture"
        stream = self.driver.stream(handle)
        return StreamFacts(stream.gpu, stream.blocking)


class Machine:
    def __init__(self, cuda=None):
        self.cuda, self.is_real, self.device = cuda, not isinstance(cuda, SimulatedCuda), wp.get_device("cuda:0")

    @contextlib.contextmanager
    def checked(self, *kinds, unseen=0):
        """The block must give findings of exactly these kinds, and all of its work must be seen."""
        report = Report()
        with watching(report, self.cuda):
            yield report
            wp.synchronize()
        assert report.fault is None, report.fault
        assert self.cuda or report.without_driver is None, report.without_driver
        assert report.not_seen.total() == unseen, story(report)
        assert sorted({finding["kind"] for finding in report.as_json()["findings"]}) == sorted(kinds), story(report)


@contextlib.contextmanager
def simulated_machine():
    """Two simulated GPUs, patched where the checker relies on behaviour that only Warp's real native library has."""
    with simulated_gpus(2) as gpus, mock.patch.object(EntryPoint, "__hash__", lambda entry: hash(entry.kernel)):
        driver, core = running_driver(), context.runtime.core
        driver.tracker.findings.listener = lambda finding: None  # ignore the simulation's own findings
        core.wp_cuda_context_get_device_ordinal = driver.gpu_of
        core.wp_cuda_context_get_stream = lambda ctx: driver.current_handles[driver.gpu_of(ctx)]
        core.wp_cuda_stream_query = core.wp_cuda_event_query = lambda handle: 0  # a GPU that is always done
        real_free = core.wp_free_device_async  # for a real GPU's array, which has a context
        core.wp_free_device_async = lambda ctx, at, node: real_free(ctx, at, node) if ctx else driver.memory.free(at)

        def free(address, size):
            (context.runtime.core if running_driver() is driver else core).wp_free_device_async(None, address, None)

        as_warp = globals() | {"__name__": "warp"}  # so that no report blames this line
        for device in gpus.devices:
            device.mempool_allocator.deallocate = FunctionType(free.__code__, as_warp, closure=free.__closure__)
        yield Machine(SimulatedCuda(driver))


def story(report):
    return "\n".join([*map(text_of_finding, report.as_json()["findings"]), summary_of(report.as_json())])


class RealTorch:
    def __init__(self):
        import torch

        self.torch, self.Stream, self.stream = torch, torch.cuda.Stream, torch.cuda.stream
        self.Event, self.Graph, self.synchronize = torch.cuda.Event, torch.cuda.CUDAGraph, torch.cuda.synchronize
        self.as_warp, self.from_warp = wp.from_torch, wp.to_torch
        torch.cuda.empty_cache()

    def zeros(self, count):
        return self.torch.zeros(count, device="cuda:0")

    def pinned(self, count):
        return self.torch.zeros(count).pin_memory()

    def reallocate(self, tensors):
        """Free the only tensor in the list, and put a new one at the same address."""
        address, count = tensors[0].data_ptr(), len(tensors.pop())
        tensors.append(self.torch.empty(count, device="cuda:0"))
        return tensors[0].data_ptr() == address

    def record_stream(self, tensor, stream):
        tensor.record_stream(stream)


class TorchStandIn:
    """torch's real dispatcher on CPU tensors, which pass for CUDA ones. It fires the GPU trace as CUDA torch does."""

    def __init__(self, cuda, monkeypatch):
        import torch
        from torch.cuda import _gpu_trace as trace

        from ovrtx_device.testing._checker import torch_hooks, torch_waits, torch_work
        from ovrtx_device.testing._checker.torch_operators import Operator

        self.torch, self._cuda, self._trace, self._current, self._kept = torch, cuda, trace, 0, []
        driver, call = cuda.driver, Operator.call

        class Stream:
            device_index = 0

            def __init__(self):
                self.cuda_stream = driver.create_stream(0, blocking=False)

            def wait_stream(self, other):
                event = Event()
                event.record(other)
                trace.EventWaitCallbacks.fire_callbacks(event.cuda_event, self.cuda_stream)
                trace.EventDeletionCallbacks.fire_callbacks(event.cuda_event)

            def synchronize(self):
                trace.StreamSynchronizationCallbacks.fire_callbacks(self.cuda_stream)

            def query(self):
                return True

        class Event:
            def record(self, stream):
                self.cuda_event = driver.create_event(0)
                trace.EventRecordCallbacks.fire_callbacks(self.cuda_event, stream.cuda_stream)

            def synchronize(self):
                trace.EventSynchronizationCallbacks.fire_callbacks(self.cuda_event)

            def query(self):
                return True

        class Graph:
            capture_begin = capture_end = replay = lambda self: None

        def call_as_on_a_gpu(operator, args, kwargs):
            if operator.name == "_local_scalar_dense":
                self.wait_in_operator(self._current)
            return None if operator.name == "record_stream" else call(operator, args, kwargs)

        self.Stream, self.Event, self.Graph = Stream, Event, Graph
        self.wait_in_operator = trace.StreamSynchronizationCallbacks.fire_callbacks
        monkeypatch.setattr(Operator, "call", call_as_on_a_gpu)
        monkeypatch.setattr(torch_waits, "start_trace", lambda: None)
        for name, kind in (("Stream", Stream), ("Event", Event), ("CUDAGraph", Graph)):
            monkeypatch.setattr(torch.cuda, name, kind)
        monkeypatch.setattr(torch_hooks, "has_cuda", lambda: True)
        monkeypatch.setattr(torch_hooks, "current_stream", lambda gpu: self._current)
        monkeypatch.setattr(torch_work, "gpu_of", self._gpu_of)
        monkeypatch.setattr(torch_hooks, "cuda_stream", lambda stream: self._recorded)

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self._current = self._current, stream.cuda_stream
        yield
        self._current = outer

    def synchronize(self):
        self._trace.DeviceSynchronizationCallbacks.fire_callbacks()

    def zeros(self, count, gpu=0):
        self._kept.append(tensor := self.torch.empty(count))
        self._cuda.others.append(Allocation(tensor.data_ptr(), tensor.nbytes, gpu, id(tensor)))
        return tensor.zero_()

    def pinned(self, count):
        return self.zeros(count, gpu=None)

    def as_warp(self, tensor):
        return wp.array(ptr=tensor.data_ptr(), shape=len(tensor), dtype=float, device="cuda:0")

    def from_warp(self, array):
        return wp.to_torch(wp.array(ptr=array.ptr, shape=array.shape, dtype=array.dtype, device="cpu"))

    def reallocate(self, tensors):
        running_watcher().tell(lambda: None)  # flushes the backlog, which registers the tensor's free callback
        for reference in weakref.getweakrefs(tensors[0].untyped_storage()):
            if reference.__callback__:
                reference.__callback__(reference)
        return True

    def record_stream(self, tensor, stream):
        self._recorded = SimpleNamespace(cuda_stream=stream.cuda_stream, device_index=0)
        tensor.record_stream(self.torch.Stream(device="cpu"))

    def _gpu_of(self, tensor):
        has_memory = tensor.layout is self.torch.strided and not tensor._is_zerotensor()
        allocation = self._cuda.allocation_at(tensor.data_ptr()) if has_memory else None
        return -1 if allocation is None or allocation.gpu is None else allocation.gpu
