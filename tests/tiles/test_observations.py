"""The types that a policy takes: ids that are widened exactly, and bfloat16."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device import split_tiles
from ovrtx_device._tiles import conversions
from ovrtx_device._tiles.conversions import Conversion
from tests.tiles.test_split import require_compiles_for_cuda

INTEGERS = [np.dtype(f"{sign}{size}") for sign in "ui" for size in (1, 2, 4, 8)]
RESIZED = [(read, written) for read in INTEGERS for written in INTEGERS if read.itemsize != written.itemsize]


def tiles_of(image, width):
    """Split ``image`` with NumPy into the tiles of four cameras, each 2 pixels high."""
    return image.reshape(2, 2, 2, width, -1).transpose(0, 2, 1, 3, 4).reshape(4, 2, width, -1)


@pytest.mark.parametrize(("read", "written"), RESIZED, ids=str)
def test_an_integer_changes_size_only_if_every_value_fits(read, written, device):
    limits = np.iinfo(read)
    image = np.random.default_rng(0).integers(limits.min, limits.max, (4, 8, 1), read, endpoint=True)
    image[0, :2, 0] = limits.min, limits.max
    out = wp.array(np.zeros((4, 2, 4, 1), written))
    if np.can_cast(read, written):
        split_tiles(wp.array(image), out)
        assert out.numpy().tolist() == tiles_of(image, 4).tolist()
    else:
        with pytest.raises(TypeError, match=f"found {written}. Ids stay exact only in an integer type"):
            split_tiles(wp.array(image), out)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("width", "channels"), [(3, 1), (4, 3), (8, 6)])
def test_large_ids_reach_int64_in_every_layout(width, channels, channels_first, device):
    image = np.random.default_rng(0).integers(2**24, 2**32, (4, 2 * width, channels), np.uint32)
    expected = np.moveaxis(tiles_of(image, width), 3, 1 if channels_first else 3)
    out = wp.zeros(expected.shape, wp.int64)
    split_tiles(wp.array(image), out, channels_first=channels_first)
    assert np.array_equal(out.numpy(), expected)


def test_32_bit_ids_are_not_silently_converted_to_floats(cpu):
    with pytest.raises(TypeError, match=r"such as int64.* rounds large integers"):
        split_tiles(wp.zeros((2, 2), wp.uint32, cpu), wp.zeros((4, 1, 1), wp.float32, cpu))


@pytest.mark.torch
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("width", [3, 4])
def test_bfloat16_is_rounded_as_torch_rounds_it(width, channels_first, device):
    import torch

    image = np.random.default_rng(0).normal(size=(4, 2 * width, 3)).astype(np.float32)
    image[0, 0], image[0, 1, :2] = (np.inf, np.nan, 3.4e38), (1 + 2**-8, 1 + 3 * 2**-8)
    tiles = torch.tensor(np.moveaxis(tiles_of(image, width), 3, 1 if channels_first else 3), device=str(device))
    expected = (tiles * 1.0).to(torch.bfloat16).nan_to_num(1e30, 1e30)
    out = torch.zeros(tiles.shape, dtype=torch.bfloat16, device=str(device))
    split_tiles(wp.array(image), out, channels_first=channels_first, scale=1, background=1e30)
    assert torch.equal(out, expected)


@pytest.mark.torch
def test_bfloat16_is_copied_and_widened_and_other_types_are_named(device):
    import torch

    tiled = torch.tensor([[1.5, -2], [3e30, 4]], dtype=torch.bfloat16, device=str(device))
    for dtype in (torch.bfloat16, torch.float32):
        split_tiles(tiled, out := torch.zeros((4, 1, 1), dtype=dtype, device=str(device)))
        assert out.ravel().tolist() == tiled.ravel().tolist()
    with pytest.raises(TypeError, match=r"found bfloat16\. .* pass scale="):
        split_tiles(wp.zeros((2, 2), wp.uint8), torch.zeros_like(out, dtype=torch.bfloat16))
    with pytest.raises(TypeError, match=r"found torch\.complex64"):
        split_tiles(tiled, torch.zeros_like(out, dtype=torch.complex64))


@pytest.mark.parametrize("conversion", [Conversion(wp.uint32, wp.int64), Conversion(wp.uint8, wp.bfloat16, True)])
def test_the_int64_and_bfloat16_kernels_compile_for_cuda(conversion, tmp_path):
    for kernel in (conversions.by_group(conversion, 4, 3, True), conversions.by_value(conversion, 4, 1, 1)):
        assert ".entry " in require_compiles_for_cuda(kernel.module, tmp_path)
