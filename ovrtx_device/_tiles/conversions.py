"""The kernels of ``split_tiles`` that convert values or rearrange channels.

There are too many pairs of formats to compile them all, so each kernel is made at first use, in a module of its own.
"""

# mypy: disable-error-code="untyped-decorator, empty-body, valid-type, index, no-any-return"

import functools
import math
from typing import Any, NamedTuple

import warp as wp

from ovrtx_device._core.arrays import size_of
from ovrtx_device._tiles.kernels import row_of

GROUP = 4  # pixels that are moved together
ROWS_BY_VALUE = 8  # rows that each thread of `by_value` handles
MOST_CHANNELS = 4  # the most channels that one launch converts

# With no fused multiply-add, every device rounds as NumPy and torch do.
_kernel = functools.partial(wp.kernel, module="unique", module_options={"enable_backward": False, "fuse_fp": False})

# Warp's vectors are aligned to their scalars, so Warp's own code would load and store them one scalar at a time.
_WORDS = "struct alignas({alignment}) Words {{ unsigned word[{size} / 4]; }};"
_LOAD = """
auto values = wp::index(image, y, x);
#if defined(__CUDA_ARCH__)
const Words words = *reinterpret_cast<const Words*>(&wp::index(image, y, x));
memcpy(&values, &words, sizeof(words));  // which leaves the compiler no use for the narrow loads above
#endif
return values;
"""
_STORE_ON_GPU = """
#if defined(__CUDA_ARCH__)
Words words;
memcpy(&words, &values, sizeof(words));
*reinterpret_cast<Words*>(&wp::index(out, camera, y, x, part)) = words;
return true;
#else
return false;
#endif
"""


@wp.struct
class Arithmetic:
    """``value * scale + offset`` for each channel, and what replaces a result that is not finite."""

    scale: wp.vec4
    offset: wp.vec4
    background: wp.vec4


class Conversion(NamedTuple):
    """The scalar types read and written. Floats are computed in float32; integers are widened or copied as bits."""

    read: Any
    written: Any
    has_background: bool = False


def alignment_of(dtype: Any) -> int:
    """The alignment in bytes that the address and the strides of an array of ``dtype`` vectors must have."""
    return math.gcd(16, size_of(dtype))


def rows_by_group(conversion: Conversion, channels: int, kept: int) -> int:
    """Rows for each thread of ``by_group``, which is fastest when a thread moves about 64 bytes."""
    return -(-64 // (GROUP * (channels * size_of(conversion.read) + kept * size_of(conversion.written))))


@functools.cache
def by_group(conversion: Conversion, channels: int, kept: int, planar: bool) -> Any:
    """Build a kernel whose threads each load ``GROUP`` packed pixels at once, and store their first ``kept`` channels.

    The channels are stored interleaved, or in separate planes if ``planar``.
    """
    planes, together = (kept, 1) if planar else (1, kept)
    count, rows = GROUP * together, rows_by_group(conversion, channels, kept)
    loaded, stored = wp.types.vector(GROUP * channels, conversion.read), wp.types.vector(count, conversion.written)
    convert, store = _converter(conversion), _storer(stored)

    @wp.func_native(_words_of(loaded) + _LOAD)
    def load(image: wp.array2d[loaded], y: int, x: int) -> loaded: ...

    @_kernel
    def convert_groups(image: wp.array2d[loaded], columns: int, out: wp.array4d[stored], how: Arithmetic) -> None:
        camera, band, x = wp.tid()
        top, column = camera // columns * out.shape[1], camera % columns * out.shape[2] + x
        for turn in range(rows):
            y = row_of(band, turn, rows, out.shape[1])
            pixels = load(image, top + y, column)
            for plane in range(planes):
                values = stored()
                for i in range(count):
                    channel = plane + i % together
                    values[i] = convert(pixels[i // together * channels + channel], channel, how)
                store(out, camera, y, x, plane, values)

    return convert_groups


@functools.cache
def by_value(conversion: Conversion, count: int, kept: int, threads: int) -> Any:
    """Build a kernel whose threads each load ``count`` values one by one, at any strides, and store them together.

    The last axis of ``out`` has the ``kept`` stores that make up ``count`` pixels. ``threads`` is 1 if one thread makes
    them all, or ``kept`` if each has its own.
    """
    read, stored, stores = conversion.read, wp.types.vector(count, conversion.written), kept // threads
    convert, store = _converter(conversion), _storer(stored)

    @_kernel
    def convert_values(image: wp.array3d[read], columns: int, out: wp.array4d[stored], how: Arithmetic) -> None:
        camera, band, index = wp.tid()
        x = index // threads
        top, column = camera // columns * out.shape[1], (camera % columns * out.shape[2] + x) * count
        for turn in range(ROWS_BY_VALUE):
            y = wp.min(band * ROWS_BY_VALUE + turn, out.shape[1] - 1)  # storing a row twice is quicker than a branch
            for step in range(stores):
                part, values = index % threads + step, stored()
                for i in range(count):
                    pixel, channel = (part * count + i) // kept, (part * count + i) % kept
                    values[i] = convert(image[top + y, column + pixel, channel], channel, how)
                store(out, camera, y, x, part, values)

    return convert_values


def _words_of(dtype: Any) -> str:
    return _WORDS.format(alignment=alignment_of(dtype), size=size_of(dtype))


def _storer(stored: Any) -> Any:
    @wp.func_native(_words_of(stored) + _STORE_ON_GPU if size_of(stored) >= 4 else "return false;")
    def store_on_gpu(out: wp.array4d[stored], camera: int, y: int, x: int, part: int, values: stored) -> bool: ...

    @wp.func
    def store(out: wp.array4d[stored], camera: int, y: int, x: int, part: int, values: stored) -> None:
        if not store_on_gpu(out, camera, y, x, part, values):
            out[camera, y, x, part] = values  # in Warp's own code, where tools that read a kernel can see it

    return store


@wp.func
def _pick(values: wp.vec4, index: int) -> float:
    """Return ``values[index]`` without dynamic indexing, which would use the GPU's slow local memory."""
    return wp.where(index < 2, wp.where(index == 0, values[0], values[1]), wp.where(index == 2, values[2], values[3]))


def _converter(conversion: Conversion) -> Any:
    read, written, has_background = conversion

    @wp.func
    def keep(value: read, channel: int, how: Arithmetic) -> written:
        return written(value)

    @wp.func
    def compute(value: read, channel: int, how: Arithmetic) -> written:
        result = written(float(value) * _pick(how.scale, channel) + _pick(how.offset, channel))
        is_background = has_background and not wp.isfinite(float(result))
        return wp.where(is_background, written(_pick(how.background, channel)), result)

    return keep if wp.types.type_is_int(written) else compute
