"""Pass memory between Warp and ovrtx or ovstage, on one GPU and ordered with the current CUDA stream."""

from ovrtx_device._buffers import BufferedBinding
from ovrtx_device._core.errors import BusyError, ClosedError, DeviceMismatchError
from ovrtx_device._device import resolve_device, stream_handle
from ovrtx_device._mixin import WarpDeviceMixin
from ovrtx_device._poses import poses_to_matrices
from ovrtx_device._reads import map_render_var_for_warp_reads
from ovrtx_device._render_product import render_product_usda
from ovrtx_device._renderer_config import renderer_config
from ovrtx_device._tiles.split import split_tiles
from ovrtx_device._torch import on_torch_stream
from ovrtx_device._writes import map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.gpus._rank import device_for_rank

__version__ = "0.3.0"

__all__ = [
    "BufferedBinding",
    "BusyError",
    "ClosedError",
    "DeviceMismatchError",
    "WarpDeviceMixin",
    "device_for_rank",
    "map_attribute_for_warp_writes",
    "map_render_var_for_warp_reads",
    "on_torch_stream",
    "poses_to_matrices",
    "render_product_usda",
    "renderer_config",
    "resolve_device",
    "split_tiles",
    "stream_handle",
    "write_attribute_from_warp",
]
