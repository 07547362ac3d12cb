"""Tests that torch gives bit-identical results under the checker. The hook works the same on CPU and GPU tensors."""

from unittest import mock

import pytest

from ovrtx_device.testing._checker.report import Report
from tests.support import needs

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def allow_real_cuda():
    """Return a scope that undoes a simulation's refusal to start torch's CUDA.

    Where there is a real GPU, torch's compiler and its samples query it, even for tensors on the CPU.
    """
    import torch

    return mock.patch.object(torch.cuda, "_lazy_init", torch.cuda._lazy_init)


def bits(torch, value):
    """Return a key that is equal only for equal values, types, layouts and version counters."""
    if isinstance(value, list | tuple):
        return [bits(torch, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat = (
        value.detach()
        .to_dense()
        .resolve_conj()
        .resolve_neg()
        .cpu()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
    )
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()
    version = None if value.is_inference() else value._version
    return (
        type(value).__name__,
        value.dtype,
        value.shape,
        value.layout is torch.strided and value.stride(),
        version,
        data,
    )


def outcome(torch, work):
    torch.manual_seed(0)
    try:
        return bits(torch, work())
    except Exception as error:
        return type(error), str(error)


def in_inference_mode(torch, work):
    with torch.inference_mode():
        return work()


def gradient(torch, function, x):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x)


def added_in_place(torch, x):
    torch._foreach_add_([x], 1)
    return x


def subclass(torch):
    return type("Observation", (torch.Tensor,), {})


def under_a_mode(torch, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        return x @ x, counter.get_total_flops()


def with_a_graph_break(torch, x):
    graphs = []

    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return torch.compiler.disable(torch.cos, recursive=False)(y) * 2

    torch._dynamo.reset()
    return torch.compile(function, backend=lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph)(
        x
    ), graphs


PROGRAMS = {
    "a complex pinv": lambda torch, x: torch.linalg.pinv(torch.complex(x, x.T)),
    "hfft in inference mode": lambda torch, x: in_inference_mode(torch, lambda: torch.fft.hfft(torch.complex(x, x))),
    "svdvals": lambda torch, x: torch.linalg.svdvals(x),
    "eigvalsh": lambda torch, x: torch.linalg.eigvalsh(x + x.T),
    "the gradient of prod": lambda torch, x: gradient(torch, lambda x: x.prod(0), x),
    "the version after _foreach_add_": added_in_place,
    "forward differentiation": lambda torch, x: torch.func.jacfwd(lambda v: v * x[0])(x[1]),
    "vmap": lambda torch, x: torch.vmap(torch.dot)(x, x),
    "cond": lambda torch, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "a subclass's constructor": lambda torch, x: (
        subclass(torch)(3).zero_(),
        subclass(torch)([1.0]),
        torch.nn.Parameter(x),
    ),
    "a dispatch mode": under_a_mode,
    "a traced constant": lambda torch, x: torch.jit.trace(lambda v: (v * 2 + 0.1) % 3, x.int())(x.int()),
    "compiling": lambda torch, x: gradient(torch, torch.compile(lambda v: v.sin() @ v, backend="aot_eager"), x),
    "a graph break": with_a_graph_break,
    "autocast": lambda torch, x: torch.autocast(x.device.type, torch.bfloat16)(torch.mm)(x, x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_result(machine, torch_on, allow_real_cuda, name):
    torch = torch_on.torch

    def work():
        return PROGRAMS[name](torch, torch.randn(40, 40, device="cuda" if machine.is_real else "cpu"))

    with allow_real_cuda:
        with machine.checked():
            checked = outcome(torch, work)
        assert checked == outcome(torch, work)
    assert not isinstance(checked[0], type), checked


@pytest.mark.slow
@needs("expecttest")
@pytest.mark.parametrize("part", range(4))
def test_torchs_own_samples_of_its_operators_give_the_same_results(
    two_gpus, monkeypatch, allow_real_cuda, request, part
):
    allow_real_cuda.start()
    request.addfinalizer(allow_real_cuda.stop)
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    from ovrtx_device.testing._checker import torch_work
    from ovrtx_device.testing._checker.api import watching
    from tests.testing.checker.machines import TorchStandIn

    def outcomes(info, dtype):
        torch.manual_seed(0)
        has_gradient = (
            info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype != torch.int64
        )
        for _, sample in zip(range(2), info.sample_inputs("cpu", dtype, requires_grad=has_gradient), strict=False):

            def forward(sample=sample):
                return info.op(sample.input, *sample.args, **sample.kwargs)

            yield outcome(torch, forward)
            yield outcome(torch, lambda: in_inference_mode(torch, forward))
            if has_gradient:
                yield outcome(torch, lambda sample=sample: slope(forward(), sample.input))

    def slope(result, source):
        """A copy, since autograd sums the parts of a gradient in place only while nothing has seen their storage."""
        return torch.autograd.grad(result.abs().sum(), source)[0].clone()

    infos = [info for info in op_db[part::4] if "empty" not in info.name and "resize" not in info.name]
    dtypes = (torch.float32, torch.complex64, torch.int64)
    cases = [(info, dtype) for info in infos for dtype in dtypes if info.supports_dtype(dtype, "cpu")]
    TorchStandIn(two_gpus.cuda, monkeypatch)
    monkeypatch.setattr(torch_work, "gpu_of", lambda tensor: 0)
    plain = [list(outcomes(*case)) for case in cases]
    with watching(report := Report(), two_gpus.cuda):
        checked = [list(outcomes(*case)) for case in cases]
    assert report.fault is None, report.fault
    assert len(cases) > 300
    assert report.watched["torch operators"] > 5000
    # A few operators return memory that they have not set, and so differ from one unchecked run to the next.
    differing = [(case, first) for case, first, second in zip(cases, plain, checked, strict=True) if first != second]
    assert not [(case[0].full_name, case[1]) for case, first in differing if first == list(outcomes(*case))]
