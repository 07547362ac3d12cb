"""Lets torch create tensors on the simulated GPUs, and move tensors there. A CPU-only build of torch is enough."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import warp as wp
from torch.overrides import TorchFunctionMode

from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._simulation.torch_tensors import (
    SimulatedTensor,
    called_with,
    driver_of_tensors,
    gpu_of,
    moved,
    on_gpu,
)

_SET_DATA = torch._C.TensorBase.data.__set__
_modes: list[_Devices] = []


@contextlib.contextmanager
def simulated_devices() -> Iterator[None]:
    """Redirect torch's CUDA devices to the simulated GPUs, on this thread.

    A torch function mode is thread-local, so asking for a GPU on any other thread raises ``NotModelledError``.
    """
    if _modes:  # a checked run's patches also apply to the simulations nested in it
        yield
        return

    def refuse() -> None:
        wp.init()  # in a checked run, this starts the run's own simulation
        driver_of_tensors().tracker.findings.not_modelled("torch's own CUDA calls, such as its streams and events")

    def synchronize(device: Any = None) -> None:
        gpu = _gpu(device).ordinal
        driver_of_tensors().finish(gpu)

    def current_stream(device: Any = None) -> Any:
        gpu, driver = _gpu(device).ordinal, driver_of_tensors()
        wait = lambda: driver.finish(driver.stream(0, gpu))  # noqa: E731
        return SimpleNamespace(cuda_stream=0, device=torch.device("cuda", gpu), synchronize=wait)

    with Patches() as patches, called_with((), {}):  # TorchScript's operators bypass function modes
        replacements = {"_lazy_init": refuse, "synchronize": synchronize, "current_stream": current_stream}
        for name, function in replacements.items():
            patches.replace(torch.cuda, name, lambda _, function=function: function)  # type: ignore[misc]
        mode, thread = _Devices().__enter__(), threading.current_thread()
        _modes.append(mode)
        try:
            yield
        finally:
            _modes.clear()
            if threading.current_thread() is thread:
                mode.__exit__(None, None, None)


def _gpu(device: Any) -> wp.Device:
    """The simulated GPU for a torch device. With no index it is ``cuda:0``, which is always torch's current GPU."""
    index = device if isinstance(device, int) else None if device is None else torch.device(device).index
    if not 0 <= (index or 0) < wp.get_cuda_device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal. There is no simulated GPU cuda:{index}.")
    return wp.get_cuda_device(index or 0)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _Devices(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self not in _modes or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function is torch.Tensor.new_tensor:
            kwargs = {"device": args[0].device} | kwargs
        if function is torch.Tensor.cuda:
            return moved(args[0], _gpu(args[1] if args[1:] else kwargs.get("device")))
        if function is torch.Tensor.to and not isinstance(args[0], SimulatedTensor):
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **{k: v for k, v in kwargs.items() if k != "copy"})
            if _is_gpu(device := args[1].device if args[1:] and isinstance(args[1], torch.Tensor) else device):
                return moved(args[0].to(dtype=dtype), _gpu(device))
        elif (device := kwargs.get("device")) is not None and (_is_gpu(device) or any(map(gpu_of, args))):
            return _made_on(_gpu(device) if _is_gpu(device) else None, function, args, kwargs)
        elif function == _SET_DATA and any(isinstance(tensor, SimulatedTensor) for tensor in args):
            return _assign_data(*args)
        with called_with(args, kwargs):
            return function(*args, **kwargs)


def _made_on(gpu: wp.Device | None, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with called_with((), {}):
        made = function(*args, **{**kwargs, "device": None})
    if not isinstance(made, torch.Tensor):
        return made
    # A function such as zeros_like can return a SimulatedTensor.
    if gpu is None or isinstance(made, SimulatedTensor) or made.grad_fn is not None:
        return moved(made, gpu)
    return on_gpu(made.detach(), gpu, f"torch.{function.__name__}").requires_grad_(made.requires_grad)


def _assign_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """``tensor.data = data``, as ``Module.to`` does for each parameter. The tensor may have to change its class too."""
    gradient = tensor.grad
    if isinstance(tensor, SimulatedTensor) and isinstance(data, SimulatedTensor):
        _SET_DATA(tensor, data)
        tensor.plain, tensor.owner = data.plain, data.owner
        return
    replacement = data.detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, torch.nn.Parameter):
        replacement = torch.nn.Parameter(replacement, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, replacement)
    tensor.grad = None if gradient is None else moved(gradient, gpu_of(data))
