"""The kernels of ``split_tiles`` that only copy. Each thread copies one x position in a few rows of a tile."""

# mypy: disable-error-code="untyped-decorator, empty-body"

from typing import Any

import warp as wp

wp.set_module_options({"enable_backward": False})

_ROWS = 4  # rows per thread: computing a thread's position costs more than moving 16 bytes

# Warp's vectors are aligned to their scalars, so Warp's own code would move a vec4ui as four separate words.
_LOAD = """
const auto* from = &wp::index(image, y, x);
#if defined(__CUDA_ARCH__)
wp::vec_t<4, wp::uint32> v;
asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(from));
return v;
#else
return *from;
#endif
"""
_STORE_ON_GPU = """
#if defined(__CUDA_ARCH__)
auto* to = &wp::index(out, camera, y, x);
asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" :: "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "l"(to));
return true;
#else
return false;
#endif
"""


@wp.func
def row_of(band: int, turn: int, turns: int, height: int) -> int:
    """A thread's rows lie far apart, so that in each turn its neighbours write the next bytes, even across a row's end.

    If ``turns`` does not divide ``height``, some threads write the last row again, with the same values.
    """
    return band + wp.min(turn * ((height - 1) // turns + 1), height - 1 - band)  # type: ignore[no-any-return]


@wp.func_native(_LOAD)
def _load(image: wp.array2d[wp.vec4ui], y: int, x: int) -> wp.vec4ui: ...


@wp.func_native(_STORE_ON_GPU)
def _store_on_gpu(out: wp.array3d[wp.vec4ui], camera: int, y: int, x: int, v: wp.vec4ui) -> bool: ...


@wp.kernel
def _copy_wide_rows(image: wp.array2d[wp.vec4ui], columns: int, out: wp.array3d[wp.vec4ui]) -> None:
    camera, band, x = wp.tid()
    top, column = camera // columns * out.shape[1], camera % columns * out.shape[2] + x
    for turn in range(_ROWS):
        y = row_of(band, turn, _ROWS, out.shape[1])
        words = _load(image, top + y, column)
        if not _store_on_gpu(out, camera, y, x, words):
            out[camera, y, x] = words  # in Warp's own code, where tools that read a kernel can see what it writes


@wp.kernel
def _copy_rows(image: wp.array2d[Any], columns: int, out: wp.array3d[Any]) -> None:
    camera, band, x = wp.tid()
    top, column = camera // columns * out.shape[1], camera % columns * out.shape[2] + x
    for turn in range(_ROWS):
        y = row_of(band, turn, _ROWS, out.shape[1])
        out[camera, y, x] = image[top + y, column]


@wp.kernel
def drop_alpha(image: wp.array2d[wp.vec4ui], columns: int, out: wp.array3d[wp.vec3ui]) -> None:
    """Four RGBA8 pixels in, twelve bytes of RGB out."""
    camera, band, x = wp.tid()
    top, column = camera // columns * out.shape[1], camera % columns * out.shape[2] + x
    rgb = wp.uint32(0xFFFFFF)
    for turn in range(_ROWS):
        y = row_of(band, turn, _ROWS, out.shape[1])
        p = _load(image, top + y, column)
        out[camera, y, x] = wp.vec3ui(
            (p[0] & rgb) | (p[1] << wp.uint32(24)),
            ((p[1] & rgb) >> wp.uint32(8)) | (p[2] << wp.uint32(16)),
            ((p[2] & rgb) >> wp.uint32(16)) | (p[3] << wp.uint32(8)),
        )


@wp.kernel
def _copy_channels(image: wp.array3d[Any], columns: int, out: wp.array4d[Any]) -> None:
    camera, band, x = wp.tid()
    top, column = camera // columns * out.shape[1], camera % columns * out.shape[2] + x
    for turn in range(_ROWS):
        y = row_of(band, turn, _ROWS, out.shape[1])
        for channel in range(out.shape[3]):
            out[camera, y, x, channel] = image[top + y, column, channel]


def threads_for(target: tuple[int, ...], rows: int = _ROWS) -> tuple[int, int, int]:
    return target[0], -(-target[1] // rows), target[2]


def _rows_of(word: Any) -> Any:
    return wp.overload(_copy_rows, [wp.array2d[word], int, wp.array3d[word]])


def _channels_of(word: Any) -> Any:
    return wp.overload(_copy_channels, [wp.array3d[word], int, wp.array4d[word]])


_SCALARS = {1: wp.uint8, 2: wp.uint16, 4: wp.uint32, 8: wp.uint64}
WORDS = {**_SCALARS, 16: wp.vec4ui}  # by size in bytes
COPY_ROWS = {16: _copy_wide_rows} | {size: _rows_of(word) for size, word in _SCALARS.items()}
COPY_CHANNELS = {size: _channels_of(word) for size, word in _SCALARS.items()}
