"""Writing to and reading from ovstage, the scene store that replaces ovrtx's own bindings."""

from ovrtx_device.stage._binding import StageBinding
from ovrtx_device.stage._poses import PoseBinding
from ovrtx_device.stage._reader import read_attribute
from ovrtx_device.stage._writer import StageWriter, stage_config

__all__ = ["PoseBinding", "StageBinding", "StageWriter", "read_attribute", "stage_config"]
