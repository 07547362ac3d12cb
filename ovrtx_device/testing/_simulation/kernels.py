"""Runs the CPU build of a kernel in place of its CUDA build."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import warp as wp
from warp._src import context, types

from ovrtx_device.testing._ordering.clocks import Stream
from ovrtx_device.testing._ordering.reports import Findings
from ovrtx_device.testing._ordering.warp_kernels import KernelPlan, plan_of
from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.graphs import Work
from ovrtx_device.testing._simulation.snippets import build_for_cpu, can_run_in_a_block

_RUNS_BLOCKS = hasattr(context, "invoke_cpu_blocks")  # whether this Warp's CPU build runs a block's threads together
_MOST_THREADS = 1024


@dataclass(frozen=True)
class EntryPoint:
    """Stands in for the handle of a CUDA function."""

    kernel: Any
    function: Callable[..., None]
    is_adjoint: bool


class CpuBuild:
    """Stands in for a module that is loaded on a GPU.

    Only tile kernels are built with more than one thread per block.
    """

    def __init__(self, module: Any, block_dim: int | None, load: Callable[..., Any], findings: Findings) -> None:
        self._load = functools.partial(build_for_cpu, module, load=load, findings=findings)
        self._block_dim = min(block_dim or module.options["block_dim"], _MOST_THREADS) if _RUNS_BLOCKS else 1
        self._builds = [self._load(self._block_dim if all(map(_cooperates, module._get_live_kernels())) else 1)]

    def __bool__(self) -> bool:
        return bool(self._builds[0])

    def get_kernel_hooks(self, kernel: Any) -> Any:
        self._builds.append(self._load(self._block_dim if _cooperates(kernel) else 1))
        hooks = self._builds[-1].get_kernel_hooks(kernel)
        entries = zip((hooks.forward, hooks.backward), (False, True), strict=True)
        return context.KernelHooks(*(function and EntryPoint(kernel, function, flag) for function, flag in entries))


def most_threads(kernel: Any) -> int:
    """The largest block with which CUDA would launch ``kernel``."""
    bounds = kernel.options.get("launch_bounds") or _MOST_THREADS
    return bounds if isinstance(bounds, int) else int(bounds[0])


def _cooperates(kernel: Any) -> bool:
    return plan_of(kernel).cooperates


def launch(
    driver: SimulatedDriver, core: Any, stream: Stream, entry: EntryPoint, block_dim: int, pointers: Any
) -> None:
    plan = plan_of(entry.kernel)
    if plan.has_fabric_arrays:
        driver.tracker.findings.not_modelled(f"Fabric arrays (in kernel {plan.name})")
    layout = type(types.launch_bounds_t((0,) * entry.kernel.adj.kernel_dim))
    bounds = layout.from_buffer_copy(ctypes.string_at(pointers[0], ctypes.sizeof(layout)))
    if plan.cooperates and not _RUNS_BLOCKS and not _keep_one_thread_a_block(plan, bounds, block_dim):
        driver.tracker.findings.not_modelled(
            f"tile kernels that need more than one thread a block (such as {plan.name}) on Warp {wp.__version__}. "
            "Such kernels are modelled on Warp 1.20"
        )
    if (
        plan.cooperates
        and block_dim > 1
        and not all(can_run_in_a_block(text, block_dim) for text in plan.usage.snippets)
    ):
        driver.tracker.findings.not_modelled(
            f"how the native code of kernel {plan.name} exchanges values between threads"
        )
    structs = plan.unpack(pointers, entry.is_adjoint)

    def run() -> None:
        entry.function(ctypes.byref(bounds), *map(ctypes.byref, structs))
        if _RUNS_BLOCKS and plan.cooperates and (error := core.wp_take_cpu_block_error()):
            driver.tracker.findings.not_modelled(f"how the threads of kernel {plan.name} cooperate ({error.decode()})")

    def frozen() -> dict[str, object]:
        values: dict[str, object] = {"the launch's dimensions": bytes(bounds), "the kernel itself": entry.kernel}
        for struct, word in zip(structs, ("argument", "the adjoint of argument"), strict=False):
            for name, _ in struct._fields_:
                member = getattr(type(struct), name)
                values[f"{word} '{name}'"] = bytes(struct)[member.offset : member.offset + member.size]
        return values

    driver.submit(stream, Work(f"kernel {plan.name}", lambda: plan.uses(driver.warp_memory, *structs), run, frozen))


def _keep_one_thread_a_block(plan: KernelPlan, bounds: Any, block_dim: int) -> bool:
    """Shrink a launch to one thread per block, as Warp does for the CPU, and return whether that was possible.

    The result is correct only if the kernel ignores its thread index, or reads the block size with ``wp.block_dim``.
    """
    if bounds.coord_mult % block_dim == 0 and not plan.usage.builtins & {"tile", "untile"}:
        bounds.coord_mult //= block_dim
    elif bounds.shape[-1] == block_dim and "block_dim" in plan.usage.builtins:
        bounds.shape[-1] = 1
    else:
        return False
    bounds.size //= block_dim
    return True


def invoke_on_host(driver: SimulatedDriver, invoke: Any, kernel: Any, hooks: Any, params: Any, adjoint: bool) -> None:
    """Run and check a launch on the CPU device, whose arguments may still be in the memory of a simulated GPU."""
    names = [arg.label for arg in kernel.adj.args]
    starts = (1, 1 + len(names))[: 1 + adjoint]
    structs = [SimpleNamespace(**dict(zip(names, params[start:], strict=False))) for start in starts]
    uses = plan_of(kernel).uses(driver.warp_memory, *structs)
    driver.captures.note_uncaptured(None)
    driver.memory.run(None, uses, lambda: invoke(kernel, hooks, params, adjoint))
