"""Defines ``simulated_gpus``, the context manager that starts and ends a simulation."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

import warp as wp

from ovrtx_device._core.device import release_device
from ovrtx_device._device import resolve_device
from ovrtx_device.testing._doubles.module import ovrtx as ovrtx_double
from ovrtx_device.testing._intercept.ovrtx import watch_ovrtx
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.tracker import running
from ovrtx_device.testing._simulation.running import drivers, running_driver
from ovrtx_device.typing import DeviceLike

if TYPE_CHECKING:
    from ovrtx_device.testing._simulation.driver import SimulatedDriver

_MOST_GPUS = 64


class SimulatedGpus:
    """What ``simulated_gpus`` yields: the devices, and the two kinds of stream that Warp cannot make by itself."""

    def __init__(self, driver: SimulatedDriver, devices: list[wp.Device]) -> None:
        self._driver = driver
        self.devices: tuple[wp.Device, ...] = tuple(devices)
        """``cuda:0``, ``cuda:1`` and so on."""

    def non_blocking_stream(self, device: DeviceLike) -> wp.Stream:
        """A new stream that the default stream does not wait for, like a wrapped ``torch.cuda.Stream()``."""
        gpu = self._gpu(device)
        return wp.Stream(gpu, cuda_stream=self._driver.create_stream(gpu.ordinal, blocking=False))

    def default_stream(self, device: DeviceLike) -> wp.Stream:
        """The default stream with handle 0, as ``wp.stream_from_torch`` gives it for torch's default stream."""
        return wp.Stream(self._gpu(device), cuda_stream=0)

    def _gpu(self, device: DeviceLike) -> wp.Device:
        if self._driver not in drivers:
            raise RuntimeError("This simulation has ended. Make streams inside the simulated_gpus() block.")
        gpu = resolve_device(device)
        if not any(gpu is own for own in self.devices):
            raise ValueError(f"Expected one of the simulated GPUs {list(self.devices)}, found {gpu}.")
        return gpu


@contextlib.contextmanager
def _real_garbage_frozen() -> Iterator[None]:
    """Stop the garbage collector from finalizing a real GPU's objects during the simulation.

    Their finalizers may synchronize, and those calls would reach the simulated driver. A full collection beforehand
    would also prevent that, but takes a good part of a second once torch has been imported.
    """
    if not any(gpu.has_context for gpu in wp.get_cuda_devices()):
        yield
        return
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def gpu_count(given: int | str) -> int:
    if not 1 <= (count := int(given)) <= _MOST_GPUS:
        raise ValueError(f"Expected from 1 to {_MOST_GPUS} GPUs, found {count}.")
    return count


@contextlib.contextmanager
def simulated_gpus(count: int = 1) -> Iterator[SimulatedGpus]:
    """Give Warp ``count`` simulated GPUs in place of any real ones, and check the work that is done on them.

    Kernels run immediately, on the CPU. ``cuda:0`` starts as the default device. On exit Warp is restored, and the
    arrays and streams of the simulated GPUs can no longer be used.

    Raises:
        SimulationError: Work was on the wrong device, raced with other work, used freed or released memory, or was
            forbidden during a graph capture; or a double's mapping or operation was left open. The faulty call raises
            it where that is possible. If the program catches it, it is raised again on exit.
        NotModelledError: The program did something that cannot be simulated.
        RuntimeError: Another ``simulated_gpus`` block is open. Nesting is allowed only inside the simulation of
            ``ovrtx-device check --simulate`` or ``pytest --simulate-gpus``, which is suspended until this block ends.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device.testing import simulated_gpus
        >>> with simulated_gpus(2) as gpus:
        ...     values = wp.full(3, 7, device="cuda:1")
        ...     print(values.device, values.numpy())
        cuda:1 [7 7 7]
    """
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"Expected the number of GPUs as an int, found {count!r}.")
    gpu_count(count)
    wp.init()  # in a checked run, this starts the run's own simulation
    if (outer := running_driver()) and not outer.serves_a_run:
        raise RuntimeError(
            "There can be one simulation at a time, and one is running. Use it, or leave its block first."
        )
    # Imported here, so that a change in Warp's internals cannot break the import of the package.
    from ovrtx_device.testing._simulation import warp_patches
    from ovrtx_device.testing._simulation.driver import SimulatedDriver

    driver = SimulatedDriver(count)
    tracker = driver.tracker
    drivers.append(driver)
    running.append(tracker)
    try:
        with _real_garbage_frozen(), warp_patches.installed(driver) as devices, Patches() as patches:
            if outer is None:
                watch_ovrtx(patches, ovrtx_double, running_driver)  # the demo uses the double outside ovrtx_doubles()
            else:
                tracker.findings.on_refusal = outer.tracker.findings.on_refusal
            try:
                yield SimulatedGpus(driver, devices)
                driver.last_checks()
            finally:
                # Release the adapters before the devices end, since the garbage collector may run a binding's finalizer
                # at any moment.
                # Keep them referenced until the findings have been raised: freeing the arrays that they keep alive for
                # hand-offs would be reported as a fault.
                _adapters = [release_device(device) for device in devices]
    except BaseException as error:
        tracker.findings.conclude(error)
        raise
    finally:
        drivers.remove(driver)
        if outer is not None:
            outer.tracker.operations += tracker.operations
        running.remove(tracker)
    tracker.findings.conclude(None)
