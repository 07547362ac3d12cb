"""Strides, offsets and counts past 32 bits. On the CPU the memory is only reserved, and few pages are touched."""

import itertools
import mmap

import numpy as np
import pytest
import warp as wp

from ovrtx_device import split_tiles
from ovrtx_device._tiles import conversions, kernels
from ovrtx_device._tiles.plan import Options, plan_split
from ovrtx_device._tiles.views import View
from tests.tiles.test_split import by_numpy

GIB = 2**30
PAGE = 4096
COLOUR = conversions.Conversion(wp.uint8, wp.float32)


class Sparse:
    """An array with one long stride, and a page at each address that the true or the overflowed stride reaches."""

    def __init__(self, values, axis, stride, device):
        near = np.moveaxis(values, axis, 0)
        strides = list(np.ascontiguousarray(near[0]).strides)
        strides.insert(axis, stride)
        self.starts = [2 * GIB + max(-stride, 0) * (len(near) - 1) + index * stride for index in range(len(near))]
        size = max(self.starts) + PAGE
        if device.is_cuda:
            self._memory = wp.zeros((size // PAGE + 1, PAGE), wp.uint8)
            self._address = self._memory.ptr
        else:
            self._memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
            self._address = self._memory.ctypes.data
        self._device, self._axis, self._like = device, axis, near[0]
        for start, part in zip(self.starts, near, strict=True):
            wp.copy(self._page(start), wp.array(np.frombuffer(part.tobytes(), np.uint8), device=device))
        dtype, first = wp.dtype_from_numpy(values.dtype), self._address + self.starts[0]
        self.array = wp.array(ptr=first, dtype=dtype, shape=values.shape, strides=strides, device=device)

    def _page(self, start):
        return wp.array(ptr=self._address + start, dtype=wp.uint8, shape=PAGE, device=self._device)

    def values(self):
        pages, size = [self._page(start).numpy() for start in self.starts], self._like.nbytes
        assert not any(page[size:].any() for page in pages), "bytes outside the array were written"
        return np.stack([page[:size].view(self._like.dtype).reshape(self._like.shape) for page in pages], self._axis)


def split_and_compare(device, image, shape, dtype, side, axis, stride, **options):
    """``shape`` is that of out with its channels last."""
    columns = options.setdefault("columns", image.shape[1] // shape[2])
    expected = by_numpy(image, shape, columns).astype(dtype) * np.asarray(options.get("scale", 1), dtype)
    if options.get("channels_first"):
        expected = expected.transpose(0, 3, 1, 2)
    if side == "tiled":
        sparse, out = Sparse(image, axis, stride, device), wp.array(np.zeros(expected.shape, dtype))
        split_tiles(sparse.array, out, **options)
        assert np.array_equal(out.numpy(), expected)
    else:
        sparse = Sparse(np.zeros(expected.shape, dtype), axis, stride, device)
        split_tiles(wp.array(image), sparse.array, **options)
        assert np.array_equal(sparse.values(), expected)


def pixels(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, np.uint8)


@pytest.mark.parametrize("stride", [2 * GIB - 1024, 2 * GIB, 4 * GIB + 1024, -2 * GIB - 1024])
@pytest.mark.parametrize(
    ("width", "channels", "kept", "dtype", "options", "kernel"),
    [
        (4, 4, 4, np.uint8, {}, lambda: kernels.COPY_ROWS[16]),
        (2, 4, 4, np.uint8, {}, lambda: kernels.COPY_ROWS[8]),
        (3, 4, 4, np.uint8, {}, lambda: kernels.COPY_ROWS[4]),
        (3, 2, 2, np.uint8, {}, lambda: kernels.COPY_ROWS[2]),
        (3, 1, 1, np.uint8, {}, lambda: kernels.COPY_ROWS[1]),
        (4, 4, 3, np.uint8, {}, lambda: kernels.drop_alpha),
        (3, 4, 3, np.uint8, {}, lambda: kernels.COPY_CHANNELS[1]),
        (3, 4, 3, np.float32, {"scale": 2}, lambda: conversions.by_value(COLOUR, 1, 3, 3)),
        (4, 4, 3, np.float32, {"scale": 2}, lambda: conversions.by_value(COLOUR, 4, 3, 3)),
        (4, 4, 3, np.float32, {"scale": 2, "channels_first": True}, lambda: conversions.by_group(COLOUR, 4, 3, True)),
    ],
)
def test_every_kernel_handles_a_camera_stride_around_or_over_2_gib(
    device, width, channels, kept, dtype, options, kernel, stride, mocker
):
    launch = mocker.spy(wp.Launch, "launch")
    image = pixels(4, 2 * width, channels)
    split_and_compare(device, image, (3, 2, width, kept), dtype, "out", 0, stride, **options)
    assert {call.args[0].kernel for call in launch.call_args_list} == {kernel()}


@pytest.mark.parametrize("options", [{}, {"scale": [1, 2, 3]}], ids=["copy", "convert"])
@pytest.mark.parametrize(
    ("side", "axis"), [*itertools.product(["tiled"], range(3)), *itertools.product(["out"], range(4))]
)
def test_any_axis_may_have_the_long_stride(device, side, axis, options):
    dtype = np.float32 if options else np.uint8
    split_and_compare(device, pixels(4, 4, 4), (3, 2, 2, 3), dtype, side, axis, 2 * GIB + 1024, **options)


@pytest.mark.parametrize(("dtype", "scale"), [(wp.uint8, None), (wp.float32, np.ones(1).tobytes())])
def test_a_row_of_more_values_than_warp_can_count_gets_a_thread_for_each_pixel(dtype, scale):
    width, size = 2**30 + 1, wp.types.type_size_in_bytes(dtype)
    tiled, out = View(wp.uint8, (1, width, 3), (3 * width, 3, 1)), View(dtype, (1, 1, width, 3), (0, 0, 3 * size, size))
    (step,) = plan_split(tiled, out, Options(None, False, scale, None, None), 16).steps
    assert max(*step.source.shape, *step.target.shape, *step.threads) == width


@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.parametrize(
    ("tiled_shape", "out_shape", "dtype", "options"),
    [
        ((256, 256 * 33001), (256 * 256, 1, 33001), "uint8", {}),  # over 2**31 threads
        ((256, 256 * 33001), (256 * 256, 1, 33001), "float16", {"scale": 1}),
        ((1, 2**29 + 1, 4), (1, 1, 2**29 + 1, 4), "uint8", {}),  # a row of over 2 GiB
        ((1, 2**30 + 1, 3), (1, 1, 2**30 + 1, 3), "uint8", {}),  # and of over 2**31 words
        ((2**31 - 1, 1), (1, 2**31 - 1, 1), "uint8", {}),  # the last row that Warp can count
        ((128 * 256, 128 * 256, 4), (128 * 128, 256, 256, 3), "uint8", {}),  # offsets past 4 GiB
        ((128 * 256, 128 * 256, 4), (128 * 128, 3, 256, 256), "float16", {"scale": 1, "channels_first": True}),
    ],
)
def test_an_image_of_about_2_to_the_31_values_or_more_is_split(tiled_shape, out_shape, dtype, options):
    import torch

    tiled = torch.randint(1, 256, tiled_shape, dtype=torch.uint8, device="cuda:0")
    out = torch.zeros(out_shape, dtype=getattr(torch, dtype), device="cuda:0")
    split_tiles(tiled, out, **options)
    wp.synchronize_device("cuda:0")
    found = out.permute(0, 2, 3, 1) if options.get("channels_first") else out.reshape(*out_shape[:3], -1)
    _, height, width, kept = found.shape
    grid = tiled.view(-1, height, tiled_shape[1] // width, width, tiled.numel() // (tiled_shape[0] * tiled_shape[1]))
    for row, cameras in zip(grid, found.split(grid.shape[2]), strict=True):
        assert torch.equal(cameras, row.transpose(0, 1)[..., :kept].to(out.dtype))
    del tiled, out, found, grid, row, cameras
    torch.cuda.empty_cache()
