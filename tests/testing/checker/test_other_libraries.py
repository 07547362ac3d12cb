"""Tests CuPy, Triton, torch.compile, NCCL and JAX on a real GPU, where the checker sees only their driver calls."""

import ctypes
import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing._checker.api import watching
from ovrtx_device.testing._checker.report import Report
from tests.gpu_support import delay, non_blocking_stream
from tests.processes import python, story
from tests.support import needs
from tests.testing import kernels
from tests.testing.checker.machines import CudaWithoutCupti, Machine

pytestmark = [pytest.mark.gpu, pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
both_ways = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "unfenced"])


def with_cupy(how):
    def reader(array):
        import cupy

        stream, view = cupy.cuda.Stream(non_blocking=True), cupy.asarray(array)

        def read():
            with stream:
                return float(how(cupy, stream, view).get()[0])

        return stream.ptr, read

    return reader


def replayed_by_cupy(cupy, stream, view):
    out = cupy.add(view[:1], 0)
    stream.begin_capture()
    cupy.add(view[1:2], 0, out=out)
    stream.end_capture().launch(stream)
    return out


def on_a_thread(reader):
    def moved(array):
        handle, read = reader(array)
        return handle, lambda: ThreadPoolExecutor(1).submit(read).result()

    return moved


def with_torch(prepare):
    def reader(array):
        import torch

        stream, tensor, how = torch.cuda.Stream(), wp.to_torch(array), prepare(torch)

        def read():
            with torch.cuda.stream(stream):
                return how(tensor)[0].item()

        return stream.cuda_stream, read

    return reader


def triton_copy(torch):
    import triton
    import triton.language

    @triton.jit
    def copy_one(source, out):
        tl.store(out, tl.load(source))  # noqa: F821

    globals()["tl"] = triton.language  # Triton looks for names among a kernel's globals
    return lambda tensor: (out := torch.empty(1, device="cuda"), copy_one[(1,)](tensor, out)) and out


def nccl_gather(torch):
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return lambda tensor: (out := torch.empty_like(tensor), dist.all_gather_into_tensor(out, tensor)) and out


@pytest.fixture(autouse=True)
def no_compiled_graph_or_process_group_afterwards():
    import torch
    import torch.distributed as dist

    yield
    torch.compiler.reset()
    if dist.is_initialized():
        dist.destroy_process_group()


READERS = {
    "a CuPy kernel": with_cupy(lambda cupy, stream, view: view + 0),
    "a CuPy copy": with_cupy(lambda cupy, stream, view: view),
    "cuBLAS through CuPy": with_cupy(lambda cupy, stream, view: cupy.eye(8, dtype="f") @ view),
    "a CuPy graph": with_cupy(replayed_by_cupy),
    "CuPy on a thread": on_a_thread(with_cupy(lambda cupy, stream, view: view + 0)),
    "Triton": with_torch(triton_copy),
    "torch.compile": with_torch(lambda torch: torch.compile(lambda x: x.abs() + 0.0)),
    "compiled graphs": with_torch(lambda torch: torch.compile(lambda x: x.relu() + 0.0, mode="reduce-overhead")),
    "NCCL": with_torch(nccl_gather),
}


@needs("cupy")
@needs("triton")
@both_ways
@pytest.mark.parametrize("name", READERS)
def test_another_librarys_read_races_with_a_warp_write_unless_fenced(name, fenced):
    machine, seen = Machine(), []
    with wp.ScopedDevice(machine.device), machine.checked(*["race"] * (not fenced)) as report:
        array, late = wp.zeros(8), non_blocking_stream(machine.device)
        handle, read = READERS[name](array)
        theirs = wp.Stream(machine.device, cuda_stream=handle)
        for frame in range(8):
            wp.synchronize()
            with wp.ScopedStream(late, sync_enter=False):
                delay(machine.device, 50)
                wp.launch(kernels.fill, 8, [array, float(frame)])
            if fenced:
                theirs.wait_stream(late)
            seen.append(read())
    assert (seen[4:] == [4, 5, 6, 7]) == fenced
    assert all(finding.steps[1][1].own.file == __file__ for finding in report.findings if "thread" not in name)


@needs("cupy")
def test_a_foreign_kernel_against_a_read_is_only_a_possible_race():
    import cupy

    machine = Machine()
    with wp.ScopedDevice(machine.device), machine.checked("possible-race") as report:
        array, other = wp.zeros(8), wp.zeros(8)
        view = cupy.asarray(array)
        wp.synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            view += 1
        wp.copy(other, array)
    assert report.watched["CuPy kernels"] == 1


@pytest.mark.parametrize("cure", [None, "record_stream", "wait_stream"])
def test_a_tensor_that_torch_uses_on_another_stream_needs_record_stream(cure):
    import torch

    machine, side = Machine(), torch.cuda.Stream()
    torch.cuda.empty_cache()
    with machine.checked(*["freed-in-use"] * (not cure)):
        tensor, out = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out.copy_(tensor)
        if cure:
            tensor.record_stream(side) if cure == "record_stream" else torch.cuda.current_stream().wait_stream(side)
        del tensor
        torch.full((1 << 20,), 2.0, device="cuda")
        torch.cuda.synchronize()


@pytest.mark.parametrize("cuda", [None, CudaWithoutCupti()], ids=["with CUPTI", "without"])
def test_autograd_across_streams_raises_no_alarm(cuda):
    import torch

    with Machine(cuda).checked():
        first, second = torch.nn.Linear(512, 512).cuda(), torch.nn.Linear(512, 512).cuda()
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        for _ in range(50):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden = first(torch.randn(512, 512, device="cuda")).relu()
            main.wait_stream(side)
            hidden.record_stream(main)
            second(hidden).square().mean().backward()
        torch.cuda.synchronize()


PROGRAMS = {
    "JAX trains": """
        import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax, jax.numpy as jnp, numpy as np
        def loss(weights, x):
            return jnp.mean(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0] ** 2)
        step = jax.jit(lambda weights, x: weights - 0.1 * jax.grad(loss)(weights, x), donate_argnums=0)
        weights, random = jax.random.normal(jax.random.key(0), (4, 256, 256)) / 16, np.random.default_rng(0)
        for index in range(200):
            weights = step(weights, random.random((64, 256), np.float32))
            if index % 50 == 0:
                print(round(float(loss(weights, jnp.ones((1, 256)))), 2))
    """,
    "a compiled model trains under DDP": """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        torch.manual_seed(0)
        nn = torch.nn
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Flatten(), nn.Linear(576, 1)
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda()))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for batch in torch.utils.data.DataLoader(torch.randn(640, 3, 8, 8), 16, num_workers=2, pin_memory=True):
            optimizer.zero_grad()
            (loss := model(batch.cuda(non_blocking=True)).square().mean()).backward()
            optimizer.step()
        print(round(loss.item(), 2))
        dist.destroy_process_group()
    """,
    "compiled graphs train": """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1)).cuda()
        optimizer, model = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, mode="reduce-overhead")
        for _ in range(10):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 32, device="cuda")).square().mean()).backward()
            optimizer.step()
        print(loss.item())
    """,
    "the driver's allocator": """
        import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        import torch
        streams = [torch.cuda.Stream() for _ in range(3)]
        for stream in streams * 100:
            with torch.cuda.stream(stream):
                total = torch.arange(1000, device="cuda").sum()
        torch.cuda.synchronize()
        print(total.item())
    """,
    "expandable segments": """
        import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch, warp as wp
        wp.config.log_level = wp.LOG_WARNING
        wp.init()
        for size in (1 << 20, 1 << 26, 1 << 24):
            tensor = torch.empty(size, device="cuda")
            wp.array(ptr=tensor.data_ptr(), shape=size, dtype=float, device="cuda:0").fill_(1.0)
            print(tensor[-1].item())
            torch.cuda.empty_cache()
    """,
    "the GPUs are chosen after the imports": """
        import os, torch, warp
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(torch.cuda.is_available())
    """,
    "a forked child is the first to use CUDA": """
        import multiprocessing, torch
        child = multiprocessing.get_context("fork").Process(target=lambda: print(torch.ones(3, device="cuda").sum()))
        child.start(); child.join(); print(child.exitcode)
    """,
    "a profiler runs": """
        import torch
        x = torch.ones(8, device="cuda")
        with torch.profiler.profile() as profile:
            (x + 1).sum().item()
        print(sum(event.device_type.name == "CUDA" for event in profile.events()))
    """,
}


@pytest.mark.slow
@needs("jax")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_correct_program_prints_the_same_and_raises_no_alarm(tmp_path, name):
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAMS[name]))
    checked = python("-m", "ovrtx_device", "check", "--json", "report.json", "program.py", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (checked.returncode, report["findings"]) == (0, []), story(checked)
    assert checked.stdout == python("program.py", cwd=tmp_path).stdout != ""
    assert bool(report["warnings"]) == ("profiler" in name), story(checked)


def test_a_check_falls_back_to_its_hooks_if_another_tool_holds_cupti():
    from ovrtx_device.testing._checker.cupti import Cupti

    nothing = ctypes.CFUNCTYPE(None)(lambda: None)
    with Cupti().subscribed(ctypes.cast(nothing, ctypes.c_void_p).value, []), watching(report := Report()):
        array = wp.array(np.zeros(8, np.float32), device="cuda:0")
        wp.synchronize()
        wp.launch(kernels.fill, 8, [array, 1.0], stream=non_blocking_stream(array.device))
        array.zero_()
        wp.synchronize()
    assert report.without_driver == "a profiler was using CUPTI"
    assert [finding.kind for finding in report.findings] == ["race"]
