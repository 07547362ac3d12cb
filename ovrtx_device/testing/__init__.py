"""Test a renderer without a GPU: simulated GPUs, and doubles for ovrtx and ovstage. None of it needs pytest."""

from ovrtx_device.testing._doubles_api import Doubles, ovrtx_doubles
from ovrtx_device.testing._reports import SimulationError
from ovrtx_device.testing._simulation import SimulatedGpus, simulated_gpus

__all__ = ["Doubles", "SimulatedGpus", "SimulationError", "ovrtx_doubles", "simulated_gpus"]
