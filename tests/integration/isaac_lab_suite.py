"""Runs the tests that Isaac Lab ships for its OVRTX renderer, from its installed package, on simulated GPUs.

Their skip conditions are evaluated on import, so the doubles are installed first. Arguments are passed to pytest.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from ovrtx_device.testing import ovrtx_doubles, simulated_gpus

if __name__ == "__main__":
    folder = Path(importlib.util.find_spec("isaaclab").origin).parent / "source" / "isaaclab_ov" / "test"
    alone = ["-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}", "-p", "no:cacheprovider"]
    sys.modules["ovphysx"] = None  # with it, two tests would simulate physics and look at real pixels
    with simulated_gpus(2), ovrtx_doubles("0.5.1"):  # the release that Isaac Lab 3.0 pins
        sys.exit(pytest.main([*alone, *map(str, sorted(folder.glob("test_ovrtx_*.py"))), *sys.argv[1:]]))
