"""Lays out the demo's images and encodes them as a PNG, without an imaging library."""

from __future__ import annotations

import math
import struct
import zlib

import numpy as np
from numpy.typing import NDArray

_GAP = 2
_NEAR_TO_FAR = np.array([(253, 231, 140), (240, 130, 70), (150, 50, 120), (40, 30, 90), (12, 12, 32)])


def compose(color: NDArray[np.uint8], depth: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Arrange the cameras' colour images in a grid, with a grid of their depth images beside it."""
    far = np.clip((np.log(np.clip(depth[..., 0], 1e-3, 1e3)) - math.log(3.5)) / math.log(5), 0, 1)
    stops = np.linspace(0, 1, len(_NEAR_TO_FAR))
    shaded = np.stack([np.interp(far, stops, channel) for channel in _NEAR_TO_FAR.T], -1).astype(np.uint8)
    return np.hstack([_grid(color), _grid(shaded)])


def encode_png(rgb: NDArray[np.uint8]) -> bytes:
    height, width, _ = rgb.shape
    rows = np.pad(rgb.reshape(height, -1), ((0, 0), (1, 0)))  # each row starts with its filter type, 0
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows.tobytes())]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (*chunks, b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _grid(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    columns = math.ceil(math.sqrt(len(images)))
    padded = np.pad(images, ((0, -len(images) % columns), (_GAP, _GAP), (_GAP, _GAP), (0, 0)), constant_values=255)
    return np.vstack([np.hstack(list(padded[i : i + columns])) for i in range(0, len(padded), columns)])
