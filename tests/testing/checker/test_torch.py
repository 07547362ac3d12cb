"""Tests races between Warp and torch. Without a GPU, torch's real dispatcher runs with a stand-in for torch.cuda."""

import contextlib
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import warp as wp

from ovrtx_device import on_torch_stream
from tests.gpu_support import delay
from tests.testing import kernels
from tests.testing.checker.machines import Machine, RealTorch, TorchStandIn

pytestmark = pytest.mark.torch
both_ways = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "unfenced"])


@contextlib.contextmanager
def two_streams(machine, t, *kinds):
    """A stream for torch, one for Warp (in torch's form and in Warp's), and a tensor that both can reach."""
    with machine.checked(*filter(None, kinds)) as machine.report:
        for_torch, for_warp, tensor = t.Stream(), t.Stream(), t.zeros(8)
        t.synchronize()
        yield for_torch, for_warp, wp.Stream(machine.device, cuda_stream=for_warp.cuda_stream), tensor
        t.synchronize()


def poll(thing):
    while not thing.query():
        pass


def event_of(t, stream):
    event = t.Event()
    event.record(stream)
    return event


def item_on(t, stream, tensor):
    with t.stream(stream):
        tensor[0].item()


FENCES = {
    "wait_stream": lambda t, first, second, tensor: second.wait_stream(first),
    "Stream.synchronize": lambda t, first, second, tensor: first.synchronize(),
    "Event.synchronize": lambda t, first, second, tensor: event_of(t, first).synchronize(),
    "synchronize": lambda t, first, second, tensor: t.synchronize(),
    "poll a stream": lambda t, first, second, tensor: poll(first),
    "poll an event": lambda t, first, second, tensor: poll(event_of(t, first)),
    "item": lambda t, first, second, tensor: item_on(t, first, tensor),
}
NON_FENCES = {
    "nothing": lambda t, first, second, tensor: None,
    "the wrong way round": lambda t, first, second, tensor: first.wait_stream(second),
    "one look": lambda t, first, second, tensor: first.query(),
}


@pytest.mark.parametrize("name", [*FENCES, *NON_FENCES])
def test_a_warp_write_races_with_a_torch_write_unless_fenced(machine, torch_on, name):
    with two_streams(machine, torch_on, name in NON_FENCES and "race") as (first, second, warp_stream, tensor):
        with torch_on.stream(first):
            tensor.add_(1)
        (FENCES | NON_FENCES)[name](torch_on, first, second, tensor)
        wp.launch(kernels.fill, 8, [torch_on.as_warp(tensor), 1.0], stream=warp_stream)
    for finding in machine.report.findings:
        assert finding.headline.startswith(
            f"Race on the torch tensor from {finding.steps[0][1].file.rpartition('/')[0]}"
        )
        assert "written by torch's add_ (argument 'self') on non-blocking stream" in str(finding)
        assert [site.source.partition("(")[0] for _, site in finding.steps] == ["tensor.add_", "wp.launch"]
        assert "on_torch_stream" in finding.fix


READS = {
    "a sum": lambda torch, tensor: tensor.sum(),
    "a list": lambda torch, tensor: torch.cat([tensor[4:], tensor[:4]]),
    "a keyword": lambda torch, tensor: torch.add(tensor[4:], 1, out=tensor[:4]),
    "a reshape that copies": lambda torch, tensor: tensor.view(2, 4).t().reshape(8),
}
NO_READS = {
    "views": lambda torch, tensor: tensor.view(2, 4)[0].detach().t_().contiguous(),
    "shapes alone": lambda torch, tensor: (torch.zeros_like(tensor), tensor.new_ones(3), torch.empty_like(tensor)),
    "another slice": lambda torch, tensor: tensor[4:].mul_(2),
}


@pytest.mark.parametrize("inference", [True, False], ids=["inference_mode", "plain"])
@pytest.mark.parametrize("name", [*READS, *NO_READS])
def test_a_torch_operator_races_with_a_warp_write_only_if_it_reads_those_bytes(machine, torch_on, name, inference):
    with two_streams(machine, torch_on, name in READS and "race") as (first, _, warp_stream, _):
        array = wp.zeros(8)
        wp.synchronize()
        wp.launch(kernels.fill, 4, [array[:4], 1.0], stream=warp_stream)
        tensor = torch_on.from_warp(array)
        with torch_on.stream(first), torch_on.torch.inference_mode(inference):
            (READS | NO_READS)[name](torch_on.torch, tensor)
        wp.synchronize()


def test_warps_own_stream_and_torchs_default_one_are_ordered_by_cuda(machine, torch_on):
    with two_streams(machine, torch_on) as (_, _, _, tensor):
        for _ in range(3):
            wp.launch(kernels.fill, 8, [torch_on.as_warp(tensor), 1.0])
            tensor.add_(1)
    assert machine.report.watched["torch operators"] >= 4


@both_ways
def test_a_torch_read_races_with_a_warp_graph_unless_fenced(machine, torch_on, fenced):
    with two_streams(machine, torch_on, not fenced and "race") as (first, second, warp_stream, tensor):
        with wp.ScopedStream(warp_stream), wp.ScopedCapture() as capture:
            wp.launch(kernels.fill, 8, [torch_on.as_warp(tensor), 1.0])
        wp.capture_launch(capture.graph, stream=warp_stream)
        if fenced:
            first.wait_stream(second)
        with torch_on.stream(first):
            tensor.sum()
        wp.synchronize()


@both_ways
def test_a_warp_write_races_with_a_torch_graph_unless_fenced(machine, torch_on, fenced):
    with two_streams(machine, torch_on, not fenced and "race") as (first, second, warp_stream, tensor):
        graph, array = torch_on.Graph(), torch_on.as_warp(tensor)
        with torch_on.stream(first):
            graph.capture_begin()
            temporary = [torch_on.zeros(8)]
            tensor.add_(temporary[0])
            torch_on.reallocate(temporary)
            graph.capture_end()
            wp.launch(kernels.fill, 8, [array, 1.0], stream=warp_stream)
            first.wait_stream(second)
            graph.replay()
        if fenced:
            second.wait_stream(first)
        wp.launch(kernels.fill, 8, [array, 1.0], stream=warp_stream)
        torch_on.synchronize()
    assert [finding.steps[0][1].source for finding in machine.report.findings] == ["graph.replay()"] * (not fenced)


@pytest.mark.parametrize("cure", [None, "record_stream", "wait_stream"])
def test_reusing_a_tensors_memory_while_a_warp_kernel_uses_it_is_reported(machine, torch_on, cure):
    with two_streams(machine, torch_on, not cure and "freed-in-use") as (first, second, warp_stream, out):
        source = torch_on.as_warp(out)
        with torch_on.stream(first):
            tensors = [torch_on.zeros(8)]
            second.wait_stream(first)
            wp.launch(kernels.add_one, 8, [source, torch_on.as_warp(tensors[0])], stream=warp_stream)
            if cure == "record_stream":
                torch_on.record_stream(tensors[0], second)
            elif cure:
                first.wait_stream(second)
            assert torch_on.reallocate(tensors) or cure
            tensors[0].fill_(2.0)
    assert all("record_stream" in finding.fix for finding in machine.report.findings)


def test_without_cupti_an_operator_on_another_stream_counts_as_record_stream(two_gpus, monkeypatch):
    """autograd uses a tensor on that stream, and calls record_stream in native code, where no hook sees it."""
    t = TorchStandIn(two_gpus.cuda, monkeypatch)
    with two_streams(two_gpus, t) as (first, second, warp_stream, out), t.stream(first):
        tensors = [t.zeros(8)]
        second.wait_stream(first)
        wp.launch(kernels.add_one, 8, [t.as_warp(out), t.as_warp(tensors[0])], stream=warp_stream)
        with t.stream(second):
            tensors[0].sum()
        t.reallocate(tensors)
        tensors[0].fill_(2.0)


@pytest.mark.gpu
@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("made", ["empty", "zeros"])
@pytest.mark.parametrize(
    "lend",
    [lambda tensor: wp.from_torch(tensor), wp.from_dlpack, lambda tensor: tensor],
    ids=["torch", "DLPack", "as is"],
)
def test_replaying_a_warp_graph_whose_tensor_was_freed_is_reported(lend, made, kept):
    machine, torch = Machine(), RealTorch().torch
    with wp.ScopedDevice(machine.device), machine.checked(*["used-after-end"] * (not kept)):
        neighbour, tensors = torch.zeros(8, device="cuda"), [getattr(torch, made)(8, device="cuda")]
        torch.cuda.synchronize()
        wp.launch(kernels.fill, 8, [lend(neighbour), 1.0])
        arrays = [lend(tensors[0])]
        with wp.ScopedCapture() as capture:
            wp.launch(kernels.fill, 8, [arrays[0], 1.0])
        if not kept:
            del arrays[:], tensors[:]
        wp.capture_launch(capture.graph)


@both_ways
def test_a_host_read_of_a_pinned_tensor_races_with_an_unfinished_copy(machine, torch_on, fenced):
    with two_streams(machine, torch_on, not fenced and "race") as (first, _, _, tensor):
        host = torch_on.pinned(8)
        with torch_on.stream(first):
            host.copy_(tensor, non_blocking=True)
        if fenced:
            first.synchronize()
        host.sum()


@both_ways
def test_the_work_inside_a_custom_operator_is_seen(machine, torch_on, fenced):
    def negate(x):
        x.neg_()

    torch = torch_on.torch
    with (
        two_streams(machine, torch_on, not fenced and "race") as (first, second, warp_stream, tensor),
        torch.library._scoped_library("mine", "DEF") as library,
    ):
        library.define("negate(Tensor(a!) x) -> ()")
        library.impl("negate", negate, "CompositeExplicitAutograd")
        with torch_on.stream(first):
            torch.ops.mine.negate(tensor)
        if fenced:
            second.wait_stream(first)
        wp.launch(kernels.fill, 8, [torch_on.as_warp(tensor), 1.0], stream=warp_stream)


@both_ways
@pytest.mark.parametrize("how", ["on another thread", "through a subclass"])
def test_a_torch_read_on_another_thread_or_through_a_subclass_is_seen(machine, torch_on, how, fenced):
    class Observation(torch_on.torch.Tensor):
        pass

    def read(tensor):
        with torch_on.stream(first):
            tensor.sum()

    with two_streams(machine, torch_on, not fenced and "race") as (first, second, warp_stream, tensor):
        wp.launch(kernels.fill, 8, [torch_on.as_warp(tensor), 1.0], stream=warp_stream)
        if fenced:
            first.wait_stream(second)
        if how == "through a subclass":
            read(tensor.as_subclass(Observation))
        else:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(read, tensor).result()
    assert [finding.steps[1][1].source for finding in machine.report.findings] == ["tensor.sum()"] * (not fenced)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_sparse_tensor_is_named_as_unseen_and_forward_differentiation_goes_on(machine, torch_on):
    torch, tensor = torch_on.torch, torch_on.zeros(8)
    with machine.checked(unseen=1 if machine.is_real else 0):
        slopes = torch.func.jacfwd(lambda x: x * (tensor + 2))(tensor)
        tensor.to_sparse()
    assert slopes.diagonal().tolist() == [2] * 8


def test_a_thread_that_outlives_the_check_goes_on_unhooked(machine, torch_on):
    torch = torch_on.torch

    def keys_after_an_operator():
        assert (torch.ones(1) + 1).item() == 2
        return torch._C._dispatch_tls_local_include_set().raw_repr()

    with ThreadPoolExecutor(1) as pool:
        with machine.checked():
            hooked = pool.submit(keys_after_an_operator).result()
        assert hooked != pool.submit(keys_after_an_operator).result() == keys_after_an_operator()


def test_the_torch_hooks_are_removed_after_a_check(machine, torch_on):
    torch, gpu_trace = torch_on.torch, importlib.import_module("torch.cuda._gpu_trace")

    def state():
        trace = {name: list(r.callback_list) for name, r in vars(gpu_trace).items() if "Callbacks" in name}
        classes = [
            dict(vars(kind))
            for kind in (torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph, torch.Tensor, threading.Thread)
        ]
        return trace, classes, wp.from_torch, torch._C._dispatch_tls_local_include_set().raw_repr()

    before = state()
    with machine.checked():
        assert state() != before
    assert state() == before


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("replayed", [True, False], ids=["replayed", "launched"])
@pytest.mark.parametrize("writer", ["warp", "torch"])
def test_a_reported_race_between_warp_and_torch_really_gives_stale_frames(writer, replayed, fenced):
    machine, t, arrived = Machine(), RealTorch(), []
    with wp.ScopedDevice(machine.device), two_streams(machine, t, not fenced and "race") as streams:
        for_torch, for_warp, warp_stream, shared = streams
        frame, out = t.zeros(8), t.zeros(8)
        source, target = (frame, shared) if writer == "warp" else (shared, out)
        arrays, late = [wp.from_torch(source), wp.from_torch(target)], wp.stream_from_torch(for_torch)
        t.synchronize()

        def warp_work():
            with wp.ScopedStream(warp_stream, sync_enter=False):
                if writer == "warp":
                    delay(machine.device)
                wp.launch(kernels.add_one, 8, arrays)

        def torch_work():
            with t.stream(for_torch), wp.ScopedStream(late, sync_enter=False):
                if writer == "torch":
                    delay(machine.device)
                shared.copy_(frame) if writer == "torch" else out.copy_(shared)

        steps = {"warp": warp_work, "torch": torch_work}
        for step in steps.values():  # loads the kernels
            step()
            t.synchronize()
        if replayed:
            with wp.ScopedCapture(stream=warp_stream) as capture:
                warp_work()
            graph = t.Graph()
            with t.torch.cuda.graph(graph, stream=for_torch):
                torch_work()
            steps = {"warp": lambda: wp.capture_launch(capture.graph, stream=warp_stream), "torch": graph.replay}
        for number in range(1, 6):
            frame.fill_(number)
            t.synchronize()
            with t.stream(for_torch):
                steps[writer]()
                if fenced:
                    for_torch.wait_stream(for_warp) if writer == "warp" else for_warp.wait_stream(for_torch)
                steps["torch" if writer == "warp" else "warp"]()
            t.synchronize()
            arrived.append(out[0].item() - 1)
    assert (arrived == [1, 2, 3, 4, 5]) == fenced, arrived


@wp.kernel
def square(source: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = source[wp.tid()] * source[wp.tid()]


def train(torch, device, side_stream):
    """A network whose loss goes through a Warp kernel and its adjoint, fed from pinned memory on a copy stream."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            y = torch.empty_like(x)
            with on_torch_stream(device):
                wp.launch(square, len(x), [wp.from_torch(v, requires_grad=False) for v in (x, y)], device=device)
            return y

        @staticmethod
        def backward(ctx, dy):
            (x,), dy = ctx.saved_tensors, dy.contiguous()
            dx = torch.zeros_like(x)
            x, dx_array, dy = (wp.from_torch(v, requires_grad=False) for v in (x, dx, dy))
            with on_torch_stream(device):
                wp.launch(square, len(x), [x, None], adj_inputs=[dx_array, dy], adjoint=True, device=device)
            return dx

    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    model, losses = torch.nn.Sequential(*layers).cuda(), []
    optimizer, copies = torch.optim.Adam(model.parameters(), 1e-2), torch.cuda.Stream()
    work = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    work.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(work):
        for _ in range(30):
            with torch.cuda.stream(copies):
                batch = torch.randn(32, 16).pin_memory().to("cuda", non_blocking=True)
            work.wait_stream(copies)
            batch.record_stream(work)
            loss = Square.apply(model(batch).flatten() - batch[:, 0]).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("side_stream", [True, False])
def test_a_training_loop_raises_no_alarm_and_computes_the_same(side_stream):
    machine, torch = Machine(), RealTorch().torch
    with machine.checked() as report:
        losses = train(torch, machine.device, side_stream)
    assert losses == train(torch, machine.device, side_stream)
    assert losses[-1] < losses[0]
    assert report.watched["Warp launches"] == 60
    assert report.watched["torch operators"] > 1000
