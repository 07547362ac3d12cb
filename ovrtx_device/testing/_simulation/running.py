"""Which simulation is running, and what is left of a simulated GPU once its simulation is over."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import warp as wp

if TYPE_CHECKING:  # it uses Warp's internals, which importing the package must not
    from ovrtx_device.testing._simulation.driver import SimulatedDriver

drivers: list[SimulatedDriver] = []
"""The driver of each ``simulated_gpus`` block that is open: that of a checked run, and then the program's own."""


def running_driver() -> SimulatedDriver | None:
    return drivers[-1] if drivers else None


class EndedDevice(wp.Device):  # type: ignore[misc]
    """What a simulated device becomes afterwards, so that its handles never reach the real driver."""

    def _refuse(self) -> NoReturn:
        raise RuntimeError(f"The simulation has ended. Use {self} and its arrays inside the simulated_gpus() block.")

    context = runtime = property(_refuse)
    __hash__ = _refuse  # wp.get_device looks up what is not exactly a Device


def has_ended(device: wp.Device) -> bool:
    """Whether ``device`` was a GPU of a simulation that is over."""
    return isinstance(device, EndedDevice)
