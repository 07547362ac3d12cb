"""Test a renderer without a GPU: simulated GPUs, and a double of ovrtx. None of it needs pytest."""

from ovrtx_device.testing._checker.api import checked_gpus
from ovrtx_device.testing._doubles.api import Doubles, ovrtx_doubles
from ovrtx_device.testing._ordering.reports import NotModelledError, SimulationError
from ovrtx_device.testing._simulation.api import SimulatedGpus, simulated_gpus

__all__ = [
    "Doubles",
    "NotModelledError",
    "SimulatedGpus",
    "SimulationError",
    "checked_gpus",
    "ovrtx_doubles",
    "simulated_gpus",
]
