"""``simulated_gpus``: the public face of the simulation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import warp as wp

from ovrtx_device._device import resolve_device
from ovrtx_device.testing._driver import Driver
from ovrtx_device.testing._reports import SimulationError

_MOST_GPUS = 64
_running: list[Driver] = []


class SimulatedGpus:
    """What ``simulated_gpus`` yields: the devices, and the two kinds of stream that Warp cannot make by itself."""

    def __init__(self, driver: Driver, devices: list[wp.Device]) -> None:
        self._driver = driver
        self.devices: tuple[wp.Device, ...] = tuple(devices)
        """``cuda:0``, ``cuda:1`` and so on."""

    def non_blocking_stream(self, device: object) -> wp.Stream:
        """A new stream that the default stream does not wait for, like a wrapped ``torch.cuda.Stream()``."""
        gpu = self._gpu(device)
        return wp.Stream(gpu, cuda_stream=self._driver.create_stream(gpu.ordinal, blocking=False))

    def default_stream(self, device: object) -> wp.Stream:
        """The default stream with handle 0, as ``wp.stream_from_torch`` gives it for torch's default stream."""
        return wp.Stream(self._gpu(device), cuda_stream=0)

    def _device_of(self, stream: int) -> wp.Device:
        return self.devices[self._driver.stream(stream).gpu]

    def _gpu(self, device: object) -> wp.Device:
        if self._driver not in _running:
            raise RuntimeError("This simulation has ended. Make streams inside the simulated_gpus() block.")
        gpu = resolve_device(device)
        if not any(gpu is own for own in self.devices):
            raise ValueError(f"Expected one of the simulated GPUs {list(self.devices)}, found {gpu}.")
        return gpu


def running_driver() -> Driver | None:
    return _running[0] if _running else None


@contextlib.contextmanager
def simulated_gpus(count: int = 1) -> Iterator[SimulatedGpus]:
    """Give Warp ``count`` simulated GPUs in place of any real ones, and check the work that is done on them.

    Kernels run on the CPU, at once. ``cuda:0`` starts as the default device. On exit Warp is as it was, and the
    arrays and streams of the simulated GPUs can no longer be used.

    Raises:
        SimulationError: Work was on the wrong device, out of order, or on memory that was gone; a double's mapping
            or operation was left open; or something is not modelled. It is raised by the call at fault where that
            is possible, and again on exit if it was caught.
    """
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"Expected the number of GPUs as an int, found {count!r}.")
    if not 1 <= count <= _MOST_GPUS:
        raise ValueError(f"Expected from 1 to {_MOST_GPUS} GPUs, found {count}.")
    if _running:
        raise RuntimeError("Expected one simulation at a time, found one running. Use it, or leave its block first.")
    from ovrtx_device.testing import _warp  # here, so that a change in Warp's internals cannot break the import

    driver = Driver(count)
    tracker = driver.tracker
    _running.append(driver)
    try:
        with _warp.installed(driver) as devices:
            gpus = SimulatedGpus(driver, devices)
            for device in devices:
                device.simulation = gpus  # how the demo's back end gets a non-blocking stream without a driver
            yield gpus
            with contextlib.suppress(SimulationError):  # it is recorded, and raised below in its turn
                tracker.check_pinned_memory()
            tracker.report_left_open()
    except BaseException as error:
        tracker.findings.conclude(error)
        raise
    finally:
        _running.clear()
    tracker.findings.conclude(None)
