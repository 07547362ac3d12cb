"""Tracks the running simulation, and disables simulated devices after their simulation ends."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import warp as wp

if TYPE_CHECKING:  # the driver uses Warp's internals, which importing the package must not load
    from ovrtx_device.testing._simulation.driver import SimulatedDriver

drivers: list[SimulatedDriver] = []
"""The driver of each open ``simulated_gpus`` block: first that of a checked run, if any, and then the program's own."""


def running_driver() -> SimulatedDriver | None:
    return drivers[-1] if drivers else None


class EndedDevice(wp.Device):  # type: ignore[misc]
    """The class of a simulated device after its simulation ends. It raises, so its handles never reach real CUDA."""

    def _refuse(self) -> NoReturn:
        raise RuntimeError(f"The simulation has ended. Use {self} and its arrays inside the simulated_gpus() block.")

    context = runtime = property(_refuse)
    __hash__ = _refuse  # wp.get_device hashes any argument whose type is not exactly Device


def has_ended(device: wp.Device) -> bool:
    """Whether ``device`` was a GPU of a simulation that is over."""
    return isinstance(device, EndedDevice)
