"""Reproduces two image faults that ovrtx has with ``read_gpu_transforms``.

Before 0.7, eco mode freezes the image. In 0.7, GPU camera reads put tiles in the wrong order. A scene avoids each fault
by turning that setting off.
"""

from __future__ import annotations

from typing import Any

import warp as wp

from ovrtx_device._core.ovrtx_api import tile_grid
from ovrtx_device.testing._doubles.usda import Product

_FRAMES_BEFORE_ECO_MODE = 500


class GpuTransformFaults:
    def __init__(self, version: tuple[int, ...]) -> None:
        self._release = version[:2]
        self._frozen: dict[tuple[str, str], wp.array] = {}

    def spoil(self, path: str, product: Product, frame: int, images: dict[str, wp.array], in_use: list[Any]) -> None:
        """Apply the faults to the images of a product's ``frame`` (counted from 1), on the current stream."""
        for source, image in images.items():
            if self._release < (0, 7) and product.eco_mode and frame >= _FRAMES_BEFORE_ECO_MODE:
                last = self._frozen.get((path, source))
                in_use.append(last)
                if frame == _FRAMES_BEFORE_ECO_MODE or last is None or last.shape != image.shape:
                    self._frozen[path, source] = wp.clone(image)
                else:
                    wp.copy(image, last)
            elif self._release == (0, 7) and product.gpu_camera_reads and len(product.cameras) > 1:
                _swap_first_tiles(image, len(product.cameras), in_use)


def _swap_first_tiles(image: wp.array, cameras: int, in_use: list[Any]) -> None:
    columns, rows = tile_grid(cameras)
    height, width = image.shape[0] // rows, image.shape[1] // columns
    if height and width:
        in_use.append(drawn := wp.clone(image))
        wp.copy(image[:height, :width], drawn[:height, width : 2 * width])
        wp.copy(image[:height, width : 2 * width], drawn[:height, :width])
