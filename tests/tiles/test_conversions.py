"""From a tiled image to a policy's tensor in one pass: channels_first, scale, offset and background."""

import math

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device import split_tiles
from ovrtx_device._core.device import adapt
from ovrtx_device._tiles import conversions
from ovrtx_device._tiles.conversions import Conversion
from tests.tiles.test_split import by_numpy, layouts, require_compiles_for_cuda, window

SPECIALS = [np.inf, -np.inf, np.nan, -0.0, 60_000.0]
NUMBERS = st.sampled_from([1 / 255, -0.5, 0.0, 3, 1000.25])


def computed(values, dtype, scale=None, offset=None, background=None):
    """What split_tiles promises for channels-last values."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(np.float32)
        if scale is not None:
            result = result * np.float32(scale)
        if offset is not None:
            result = result + np.float32(offset)
        result = result.astype(dtype)
    return result if background is None else np.where(np.isfinite(result), result, np.float32(background).astype(dtype))


def require_same_floats(found, expected):
    np.testing.assert_array_equal(found, expected)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("read", "channels", "written", "kept"),
    [
        (np.uint8, 4, np.float32, 3),
        (np.uint8, 4, np.float16, 3),
        (np.float32, 1, np.float32, 1),
        (np.float32, 1, np.float16, 1),
        (np.float16, 4, np.float32, 4),
        (np.float32, 4, np.float32, 2),
        (np.float32, 7, np.float32, 6),
        (np.int16, 3, np.float32, 3),
    ],
)
@settings(max_examples=40)
@given(
    data=st.data(),
    cameras=st.integers(1, 7),
    size=st.tuples(st.integers(1, 11), st.sampled_from([1, 3, 4, 4, 8, 12])),
    channels_first=st.booleans(),
    source=layouts(3),
    target=layouts(4),
)
def test_a_conversion_matches_numpy_and_writes_nothing_outside_out(
    device, read, channels, written, kept, data, cameras, size, channels_first, source, target
):
    numbers = st.none() | NUMBERS | st.lists(NUMBERS, min_size=kept, max_size=kept)
    options = {name: data.draw(numbers, label=name) for name in ("scale", "offset", "background")}
    if all(value is None for value in options.values()):
        options["scale"] = 1
    rng, columns = np.random.default_rng(0), math.ceil(math.sqrt(cameras))
    tiled_shape = (math.ceil(cameras / columns) * size[0], columns * size[1], channels)
    pixels, image, pixels_owner, tiled = window(rng, tiled_shape, read, device, *source)
    if np.issubdtype(read, np.floating):
        pixels[::3] = rng.choice(SPECIALS, len(pixels[::3]))
    elif np.issubdtype(read, np.signedinteger):
        pixels[::3] *= -1
    pixels_owner.assign(pixels)
    shape = (cameras, kept, *size) if channels_first else (cameras, *size, kept)
    memory, expected, owner, out = window(rng, shape, written, device, *target)
    split_tiles(tiled, out, channels_first=channels_first, **options)
    values = computed(by_numpy(image, (cameras, *size, kept), columns), written, **options)
    expected[...] = values.transpose(0, 3, 1, 2) if channels_first else values
    require_same_floats(owner.numpy(), memory)


@pytest.mark.parametrize(("dtype", "channels", "kept"), [(np.uint8, 4, 3), (np.float32, 4, 4), (np.float64, 5, 5)])
@settings(max_examples=30)
@given(width=st.sampled_from([3, 4, 8]), source=layouts(3), target=layouts(4))
def test_channels_first_alone_keeps_the_bits(device, dtype, channels, kept, width, source, target):
    rng = np.random.default_rng(0)
    _, image, _keep, tiled = window(rng, (10, 2 * width, channels), dtype, device, *source)
    memory, expected, owner, out = window(rng, (3, kept, 5, width), dtype, device, *target)
    split_tiles(tiled, out, channels_first=True)
    expected[...] = by_numpy(image, (3, 5, width, kept), 2).transpose(0, 3, 1, 2)
    assert np.array_equal(owner.numpy(), memory)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.uint32, np.uint64, np.float64])
def test_any_scalar_is_converted(dtype, device):
    image = np.array([[0, 1, -1]]).astype(dtype)
    out = wp.zeros((1, 1, 3), float)
    split_tiles(wp.array(image), out, scale=2)
    assert np.array_equal(out.numpy()[0], computed(image, np.float32, scale=2))


def test_background_is_not_scaled_and_covers_what_overflows_float16(device):
    depth, out = wp.array([[2.0, np.inf, np.nan, 1e6]], dtype=float), wp.zeros((1, 1, 4), wp.float16)
    split_tiles(depth, out, scale=0.5, offset=1, background=7)
    assert out.numpy().ravel().tolist() == [2, 7, 7, 7]
    split_tiles(depth, out, background=math.nan)
    assert np.isnan(out.numpy().ravel()).tolist() == [False, True, True, True]


def test_a_scale_that_was_changed_in_place_takes_effect(device):
    tiled, out, scale = wp.ones((1, 4, 2), float), wp.zeros((1, 1, 4, 2), float), np.zeros(2)
    for scale[:] in ([1, 2], [3, 4], [0.0, 0.0], [-0.0, 0.0]):
        split_tiles(tiled, out, scale=scale)
        require_same_floats(out.numpy()[0, 0, 3], scale)


@pytest.mark.parametrize("scale", [(1, 2, 3), np.array([1, 2, 3]).reshape(1, 3, 1, 1), wp.vec3(1, 2, 3), range(1, 4)])
def test_scale_accepts_tuples_arrays_vectors_and_ranges(scale, cpu):
    out = np.zeros((1, 3, 1, 1), np.float32)
    split_tiles(np.ones((1, 1, 4), np.uint8), out, channels_first=True, scale=scale, offset=np.float16(1))
    assert out.ravel().tolist() == [2, 3, 4]


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_frame_stack_takes_the_wide_kernel_and_is_planned_once(dtype, device, mocker):
    import torch

    stack = torch.zeros((4, 5, 3, 8, 8), dtype=getattr(torch, dtype), device=str(device))
    images = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 4), np.uint8)
    frames, scale = torch.tensor(images, device=str(device)), torch.tensor([0.5, 0.25, 0.125])
    adapt(device).recorded_launches.clear()
    record = mocker.spy(wp, "launch")
    for index, frame in enumerate(frames):
        split_tiles(frame, stack[:, index], channels_first=True, scale=scale)
    wp.synchronize_device(device)
    expected = [computed(by_numpy(image, (4, 8, 8, 3), 2), dtype, scale=scale.numpy()) for image in images]
    assert np.array_equal(stack.cpu(), np.transpose(expected, (1, 0, 4, 2, 3)))
    record.assert_called_once()
    assert record.call_args.args[0] is conversions.by_group(Conversion(wp.uint8, getattr(wp, dtype)), 4, 3, True)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "said"),
    [
        (wp.uint8, {"scale": 2}, TypeError, "float32, float16 or bfloat16 for scale=.* found uint8"),
        (wp.float64, {"background": 0}, TypeError, "found float64"),
        (wp.float32, {}, TypeError, "pass scale="),
        (wp.float32, {"scale": [1, 2, 3, 4]}, ValueError, "each of 3 channels; found 4"),
        (wp.float32, {"offset": []}, ValueError, "offset= as one number.* found 0"),
        (wp.float32, {"scale": "0.5"}, TypeError, "scale= as a number.* found '0.5'"),
        (wp.float32, {"scale": [1, [2, 3]]}, TypeError, "scale= as a number"),
        (wp.float32, {"background": True}, TypeError, "background= as a number"),
        (wp.float32, {"scale": math.nan}, ValueError, "finite float32, found nan"),
        (wp.float32, {"offset": 1e39}, ValueError, "finite float32, found 1e"),
        (wp.float16, {"background": 1e5}, ValueError, "finite float16, found 100000"),
        (wp.float32, {"scale": 1, "channels_first": True}, ValueError, "channels_first="),
        (wp.uint8, {"channels_first": "no"}, TypeError, "True or False"),
    ],
)
def test_nothing_is_launched_for_bad_options(dtype, options, error, said, cpu, mocker):
    launch = mocker.spy(wp.Launch, "launch")
    with pytest.raises(error, match=said):
        split_tiles(wp.zeros((8, 8, 4), wp.uint8, cpu), wp.zeros((4, 4, 4, 3), dtype, cpu), **options)
    launch.assert_not_called()


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(("source_shift", "target_shift"), [(0, 0), (4, 0), (0, 1)])
def test_wide_accesses_are_made_only_where_they_are_aligned(source_shift, target_shift, channels_first, cpu, mocker):
    """A CPU tolerates a misaligned access, but on a GPU it makes the process's CUDA context unusable."""
    adapt(cpu).recorded_launches.clear()
    record, rng = mocker.spy(wp, "launch"), np.random.default_rng(0)
    *_source, tiled = window(rng, (13, 4, 4), np.uint8, cpu, source_shift, (0, 0, 0))
    *_target, out = window(rng, (1, 3, 13, 4) if channels_first else (1, 13, 4, 3), "f4", cpu, target_shift, (0,) * 4)
    split_tiles(tiled, out, channels_first=channels_first, scale=1)
    image, _, written, _ = record.call_args.args[2]
    widths = [wp.types.type_size_in_bytes(array.dtype) for array in (image, written)]
    assert all(array.ptr % width == 0 for array, width in zip((image, written), widths, strict=True))
    assert source_shift or target_shift or widths[1] == 16


def test_the_kernels_compile_for_cuda_with_wide_accesses(tmp_path):
    colour = Conversion(wp.uint8, wp.float32)
    kernels = [
        conversions.by_group(colour, 4, 3, True),
        conversions.by_value(colour, 4, 3, 3),
        conversions.by_value(Conversion(wp.float32, wp.float16, has_background=True), 1, 3, 1),
    ]
    planar, packed, general = (require_compiles_for_cuda(kernel.module, tmp_path) for kernel in kernels)
    assert planar.count("ld.global") == planar.count("ld.global.v4") > 0
    for ptx in (planar, packed):
        assert ptx.count("st.global") == ptx.count("st.global.v4") > 0
    assert not any(word in planar + packed + general for word in ("__local_depot", "fma."))
