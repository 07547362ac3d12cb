"""Implements torch tensors on the simulated GPUs, and checks their operators like kernels.

``wp.to_torch`` returns such a tensor, which shares the array's memory. torch's own CUDA streams are not simulated, so
every operator runs on the GPU's default stream, as torch's do by default.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch
import warp as wp
from torch.utils._pytree import tree_leaves, tree_map_only

from ovrtx_device._core.dlpack_types import CUDA
from ovrtx_device.testing._ordering.accesses import Use, View
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.graphs import Work
from ovrtx_device.testing._simulation.running import running_driver


def to_torch(real_to_torch: Any, array: wp.array, requires_grad: bool | None) -> torch.Tensor:
    on_host = wp.array(ptr=array.ptr or 0, dtype=array.dtype, shape=array.shape, strides=array.strides, device="cpu")
    tensor = SimulatedTensor(real_to_torch(on_host), array)
    tensor.requires_grad = array.requires_grad if requires_grad is None else requires_grad
    if tensor.requires_grad and array.requires_grad:
        tensor.grad = to_torch(real_to_torch, array.grad, False)
    return tensor


class SimulatedTensor(torch.Tensor):  # type: ignore[misc]
    """A CPU tensor to torch's C++, which reports a CUDA device to Python code such as ``wp.from_torch``."""

    plain: torch.Tensor
    owner: wp.array
    is_cuda, is_cpu = True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain: torch.Tensor, owner: wp.array) -> SimulatedTensor:
        tensor: SimulatedTensor = torch.Tensor._make_subclass(cls, plain)
        tensor.plain, tensor.owner = plain, owner
        return tensor

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.owner.device.ordinal)

    def get_device(self) -> int:
        return int(self.owner.device.ordinal)

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return moved(self, None)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        if args and isinstance(args[0], SimulatedTensor):
            device = args[0].device
        if device is not None and device.type == "cpu":
            return self.cpu().to(dtype=dtype)
        if device is not None and (device.index or 0) != self.get_device():
            return moved(self, wp.get_cuda_device(device.index or 0)).to(dtype=dtype)
        return super().to(dtype=dtype, copy=kwargs.get("copy", False))

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.to("cuda" if device is None else device)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(clone, self.requires_grad) if is_parameter else clone)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"A tensor on {self.device} cannot be converted to NumPy. Call .cpu() first.")
        return self.cpu().numpy()

    def __dlpack_device__(self) -> tuple[Any, int]:
        return CUDA, self.get_device()

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """As torch does, make the consumer's ``stream`` wait for torch's stream, unless ``stream`` is -1."""
        driver, gpu = driver_of_tensors(), self.get_device()
        if stream != -1:
            driver.order(driver.stream(0, gpu), driver.stream(stream, gpu))
        return wp.from_torch(self, requires_grad=False).__dlpack__(stream=-1)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"{repr(self.plain)[:-1]}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            driver_of_tensors().tracker.findings.not_modelled(
                f"{_name(operator)}, which changes a tensor's shape in place"
            )
        if operator.is_view:
            views = operator(*_plain(args), **_plain(kwargs or {}))
            return tree_map_only(torch.Tensor, lambda view: cls(view, args[0].owner), views)
        return _run(operator, args, kwargs or {})


def moved(tensor: torch.Tensor, gpu: wp.Device | None) -> torch.Tensor:
    """Move ``tensor`` to a simulated GPU, or to the CPU if ``gpu`` is ``None``.

    Gradients flow back through the move.
    """
    return tensor if gpu_of(tensor) is gpu else _Move.apply(tensor, gpu)


def gpu_of(tensor: object) -> wp.Device | None:
    return tensor.owner.device if isinstance(tensor, SimulatedTensor) else None


class _Move(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, gpu: wp.Device | None) -> torch.Tensor:
        context.source = source = gpu_of(tensor)
        values, driver = tensor.detach(), driver_of_tensors()
        if source is not None:
            values = _run(torch.ops.aten.clone.default, (values,), {}, to_host=True, blocks=gpu is None)
        if source is not None and gpu is not None:
            driver.order(driver.stream(0, source.ordinal), driver.stream(0, gpu.ordinal))
        return values if gpu is None else on_gpu(values, gpu, "torch's to")

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return moved(gradient, context.source), None


class _Thread(threading.local):
    given: set[int] | None = None


_thread = _Thread()


@contextlib.contextmanager
def called_with(args: Any, kwargs: Any) -> Iterator[None]:
    """Record which tensors the caller passed, so that only those are checked for their device.

    Tensors that torch's C++ creates internally are on the CPU, which is not a fault.
    """
    # Tensors alone, because torch 2.11 cannot trace id() of the functions that torch.cond is given.
    given = {id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
    outer, _thread.given = _thread.given, given
    try:
        yield
    finally:
        _thread.given = outer


def _run(operator: Any, args: Any, kwargs: dict[str, Any], to_host: bool = False, blocks: bool = False) -> Any:
    driver, name = driver_of_tensors(), _name(operator)
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    changes = [given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    written = {id(tensor): tensor for tensor in tree_leaves(changes) if isinstance(tensor, torch.Tensor)}
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    simulated = [tensor for tensor in tensors if isinstance(tensor, SimulatedTensor)]
    device, is_copy = simulated[0].owner.device, operator is torch.ops.aten.copy_.default
    stream = driver.stream(0, device.ordinal)
    on_cpu = [t for t in tensors if gpu_of(t) is None and (_thread.given is None or id(t) in _thread.given)]
    subscripts = given["indices"] if isinstance(given.get("indices"), list | tuple) else ()  # these may be on the CPU
    if not is_copy and any(t.dim() and id(t) not in map(id, subscripts) for t in on_cpu):
        fix = "Keep all tensors of one operator on one device: pass device=, or call .to(device)."
        headline = f"Wrong device: {name} on {device} was given a tensor on the cpu."
        driver.tracker.findings.found(headline, ("called", user_site()), fix=fix, kind="wrong-device")
    results: list[Any] = []
    uses = [
        Use(_view_of(t), name, reads=id(t) not in written, writes=id(t) in written, exact=False, anywhere=is_copy)
        for t in simulated
    ]
    driver.submit(stream, Work(name, lambda: uses, lambda: results.append(operator(*_plain(args), **_plain(kwargs)))))
    is_returned = blocks or any(not isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(results))
    fills_host = any(not isinstance(tensor, SimulatedTensor) for tensor in written.values())
    if is_returned or fills_host or torch.Tag.dynamic_output_shape in operator.tags:
        driver.finish(stream)
    originals = {id(_plain(tensor)): tensor for tensor in written.values()}

    def place(result: torch.Tensor) -> torch.Tensor:
        return originals[id(result)] if id(result) in originals else on_gpu(result, device, name)

    return results[0] if to_host else tree_map_only(torch.Tensor, place, results[0])


def on_gpu(result: torch.Tensor, device: wp.Device, name: str) -> SimulatedTensor:
    """Copy an operator's result to the simulated GPU. It is not pooled, so its free is never reported as a fault."""
    driver = driver_of_tensors()
    driver.has_torch_tensors = True
    with wp.ScopedMempool(device, False):
        owner = wp.empty(max(result.nbytes, result.element_size()), wp.uint8, device)
    memory = torch.frombuffer((ctypes.c_uint8 * owner.size).from_address(owner.ptr), dtype=result.dtype)
    tensor = SimulatedTensor(memory[: result.numel()].view(result.shape), owner)
    use = Use(_view_of(tensor), name, writes=True)
    driver.memory.run(driver.stream(0, device.ordinal), [use], lambda: tensor.plain.copy_(result))
    return tensor


def _plain(tree: Any) -> Any:
    return tree_map_only(SimulatedTensor, lambda tensor: tensor.plain, tree)


def _view_of(tensor: SimulatedTensor) -> View:
    plain, size = tensor.plain, tensor.plain.element_size()
    strides = tuple(stride * size for stride in plain.stride())
    return View(plain.data_ptr(), tuple(plain.shape) or (1,), strides or (size,), size)


def _name(operator: Any) -> str:
    return f"torch's {operator.overloadpacket.__name__}"


def driver_of_tensors() -> SimulatedDriver:
    if (driver := running_driver()) is None:
        raise RuntimeError("The simulation has ended. Use its tensors inside the simulated_gpus() block.")
    return driver
