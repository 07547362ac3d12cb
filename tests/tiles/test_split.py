import importlib
import math
import weakref

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device import DeviceMismatchError, split_tiles
from ovrtx_device._core.device import adapt
from ovrtx_device._tiles import kernels
from ovrtx_device.testing import simulated_gpus

SAME = [(kind, kind) for kind in (np.uint8, np.uint8, np.uint8, np.float16, np.float32, np.uint32, np.float64)]
SCALARS = [*SAME, (np.float16, np.float32), (np.uint32, np.int32)]


def by_numpy(tiled, shape, columns):
    cameras, height, width, kept = shape
    corners = [(camera // columns * height, camera % columns * width) for camera in range(cameras)]
    return np.stack([tiled[y : y + height, x : x + width, :kept] for y, x in corners])


def window(rng, shape, dtype, device, shift, padding):
    """Random memory, and the same strided window on it for NumPy and for Warp."""
    whole = np.add(shape, padding)
    memory = rng.integers(0, 200, shift + math.prod(whole)).astype(dtype)
    view = memory[shift:].reshape(whole)[tuple(map(slice, shape))]
    owner = wp.array(memory, device=device)
    address = owner.ptr + shift * memory.itemsize
    return (
        memory,
        view,
        owner,
        wp.array(ptr=address, dtype=owner.dtype, shape=shape, strides=view.strides, device=device),
    )


def layouts(axes):
    packed = st.just((0, (0,) * axes))
    return (
        packed | packed | st.tuples(st.sampled_from([0, 1, 2, 4]), st.tuples(*[st.sampled_from([0, 0, 1, 4])] * axes))
    )


@settings(max_examples=400)
@given(
    cameras=st.integers(1, 10),
    columns=st.none() | st.integers(1, 4),
    height=st.integers(1, 10),
    width=st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16]),
    channels=st.sampled_from([(4, 4), (4, 3), (4, 3), (1, 1), (3, 3), (4, 2), (3, 1), (2, 2)]),
    scalars=st.sampled_from(SCALARS),
    source=layouts(3),
    target=layouts(4),
)
def test_a_split_matches_numpy_and_writes_nothing_outside_out(
    device, cameras, columns, height, width, channels, scalars, source, target
):
    rng, across = np.random.default_rng(0), columns or math.ceil(math.sqrt(cameras))
    shape = (cameras, height, width, channels[1])
    tiled_shape = (math.ceil(cameras / across) * height, across * width, channels[0])
    _, image, _keep, tiled = window(rng, tiled_shape, scalars[0], device, *source)
    memory, expected, owner, out = window(rng, shape, scalars[1], device, *target)
    split_tiles(tiled, out, columns=columns)
    expected[...] = by_numpy(image, shape, across)
    assert np.array_equal(owner.numpy(), memory)


@pytest.mark.parametrize(
    ("width", "kept", "kernel"),
    [
        (4, 4, kernels.COPY_ROWS[16]),
        (6, 4, kernels.COPY_ROWS[8]),
        (5, 4, kernels.COPY_ROWS[4]),
        (4, 3, kernels.drop_alpha),
        (5, 3, kernels.COPY_CHANNELS[1]),
    ],
)
def test_the_widest_access_that_fits_is_taken(width, kept, kernel, device, mocker):
    launch = mocker.spy(wp.Launch, "launch")
    image = np.random.default_rng(0).integers(0, 256, (6, 2 * width, 4), np.uint8)
    out = wp.zeros((3, 3, width, kept), wp.uint8)
    split_tiles(wp.array(image), out)
    assert launch.call_args.args[0].kernel is kernel
    assert np.array_equal(out.numpy(), by_numpy(image, out.shape, 2))


def test_channels_may_be_a_vector_dtype_or_have_no_axis(device):
    image = np.arange(64, dtype=np.uint8).reshape(4, 4, 4)
    rgb, depth = wp.zeros((4, 2, 2), wp.vec3ub), wp.zeros((4, 2, 2), float)
    split_tiles(wp.array(image, dtype=wp.vec4ub), rgb)
    assert np.array_equal(rgb.numpy(), by_numpy(image, (4, 2, 2, 3), 2))
    distances = np.where(image[..., 0] % 8, image[..., 0], np.inf).astype(np.float32)
    split_tiles(wp.array(distances), depth)
    assert np.array_equal(depth.numpy(), by_numpy(distances[..., None], (4, 2, 2, 1), 2)[..., 0])


@pytest.mark.torch
def test_a_split_into_the_rgb_view_of_a_torch_tensor_leaves_alpha_unchanged(device):
    import torch

    image = np.arange(64, dtype=np.uint8).reshape(4, 4, 4)
    rgba = torch.full((4, 2, 2, 4), 255, dtype=torch.uint8, device=str(device))
    split_tiles(wp.array(image), rgba[..., :3])
    assert np.array_equal(rgba[..., :3].cpu(), by_numpy(image, (4, 2, 2, 3), 2))
    assert (rgba[..., 3] == 255).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "said"),
    [
        ((5, 4, 4, 4), wp.uint8, {}, ValueError, "8 high and 12 wide"),
        ((4, 5, 4, 4), wp.uint8, {}, ValueError, "found 8 by 8"),
        ((4, 3, 4, 4), wp.uint8, {}, ValueError, "found 8 by 8"),
        ((4, 4, 3, 4), wp.uint8, {}, ValueError, "found 8 by 8"),
        ((5, 4, 4, 4), wp.uint8, {"columns": 2}, ValueError, "12 high"),
        ((4, 4, 4, 5), wp.uint8, {}, ValueError, "4 channels, found 5"),
        ((4, 4, 4, 4), wp.float32, {}, TypeError, "found float32"),
        ((4, 4), wp.uint8, {}, ValueError, "cameras, height, width"),
        ((4, 4, 4, 4), wp.uint8, {"columns": 0}, ValueError, "columns"),
    ],
)
def test_nothing_is_launched_for_bad_arguments(shape, dtype, options, error, said, cpu, mocker):
    launch = mocker.spy(wp.Launch, "launch")
    with pytest.raises(error, match=said):
        split_tiles(wp.zeros((8, 8, 4), wp.uint8, cpu), wp.zeros(shape, dtype, cpu), **options)
    launch.assert_not_called()


def test_a_repeated_split_sees_new_pixels_and_keeps_no_array_alive(device):
    tiled, out = wp.zeros((8, 8, 4), wp.uint8), wp.zeros((4, 4, 4, 4), wp.uint8)
    for shade in (1, 2):
        tiled.fill_(shade)
        split_tiles(tiled, out)
        assert (out.numpy() == shade).all()
    alive = weakref.ref(tiled)
    del tiled
    assert alive() is None


def test_overlapping_memory_is_refused_and_zero_cameras_is_a_no_op(cpu):
    tiled = wp.zeros((8, 8, 4), wp.uint8, cpu)
    with pytest.raises(ValueError, match="share memory"):
        split_tiles(tiled, tiled.reshape((4, 4, 4, 4)))
    with pytest.raises(ValueError, match="memory for each value"):
        split_tiles(
            tiled, wp.array(ptr=tiled.ptr + 4096, dtype=wp.uint8, shape=(4,) * 4, strides=(0, 16, 4, 1), device=cpu)
        )
    assert split_tiles(tiled, wp.zeros((0, 4, 4, 4), wp.uint8, cpu)) is None


def test_a_split_runs_on_the_device_of_its_arrays_and_refuses_two_devices():
    with simulated_gpus(2):
        tiled, out = wp.ones((8, 8, 4), wp.uint8, "cuda:1"), wp.zeros((4, 4, 4, 4), wp.uint8, "cuda:1")
        split_tiles(tiled, out)
        assert out.numpy().all()
        with pytest.raises(DeviceMismatchError, match="on cuda:1, found it on cuda:0"):
            split_tiles(tiled, wp.zeros((4, 4, 4, 4), wp.uint8, "cuda:0"))


def test_one_plan_serves_every_address_and_each_call_is_checked(device, mocker):
    images, memory = [wp.full((6, 8, 4), shade, wp.uint8) for shade in (1, 2, 3)], wp.zeros((12, 3, 4, 4), wp.uint8)
    split_tiles(images[0], memory[:4])
    record = mocker.spy(wp, "launch")
    for index, image in enumerate(images):
        split_tiles(image, memory[4 * index : 4 * index + 4])
    assert [set(part.ravel()) for part in np.split(memory.numpy(), 3)] == [{1}, {2}, {3}]
    with pytest.raises(ValueError, match="share memory"):
        split_tiles(memory.reshape((18, 8, 4))[1:7], memory[4:8])
    record.assert_not_called()


def test_an_address_that_is_less_aligned_gets_a_plan_of_its_own(device, mocker):
    tiled, memory = wp.ones((1, 16), wp.uint8), wp.zeros(32, wp.uint8)
    launch = mocker.spy(wp.Launch, "launch")
    for start in (0, 4):
        split_tiles(tiled, memory[start : start + 16].reshape((1, 1, 16)))
    assert [call.args[0].kernel for call in launch.call_args_list] == [kernels.COPY_ROWS[16], kernels.COPY_ROWS[4]]


def test_a_concurrent_split_does_not_change_the_addresses_of_another_splits_launch(cpu, monkeypatch):
    """Imitates a second thread that splits after the first has set its launch's addresses and before it launches."""
    one, two = (np.full((2, 2), shade, np.uint8) for shade in (1, 2))
    outs = [np.zeros((1, 2, 2), np.uint8) for _ in range(2)]
    split_tiles(one, np.zeros_like(outs[0]), columns=1)

    def overtaken(launch):
        monkeypatch.undo()
        split_tiles(two, outs[1], columns=1)
        launch.launch()

    monkeypatch.setattr(wp.Launch, "launch", overtaken)
    split_tiles(one, outs[0], columns=1)
    assert [set(out.ravel()) for out in outs] == [{1}, {2}]


def test_the_cache_of_plans_is_bounded(cpu):
    for width in range(1, 300):
        split_tiles(np.zeros((1, width), np.uint8), np.zeros((1, 1, width), np.uint8))
    assert len(adapt(cpu).recorded_launches) <= 256


@pytest.mark.filterwarnings("error")
def test_rows_of_tiles_that_the_default_grid_leaves_unread_are_refused(cpu):
    tiled = np.kron(np.arange(4, dtype=np.uint8).reshape(2, 2), np.ones((4, 4), np.uint8))
    too_low = np.zeros((4, 2, 4), np.uint8)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"only 2 of 4 rows of tiles.* pass columns=2"):
            split_tiles(tiled, too_low)
    assert not too_low.any()
    split_tiles(tiled, too_low, columns=2)
    assert too_low[:, 0, 0].tolist() == [0, 1, 0, 1]
    split_tiles(tiled, np.zeros((3, 4, 4), np.uint8))  # the last row of a grid may be short of cameras


def test_a_read_only_image_is_read_and_a_read_only_out_is_refused():
    tiled, out = np.frombuffer(bytes(range(4)), np.uint8).reshape(2, 2), np.zeros((4, 1, 1), np.uint8)
    split_tiles(tiled, out)
    assert out.ravel().tolist() == [0, 1, 2, 3]
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        split_tiles(np.ones((2, 2), np.uint8), out)
    assert out.ravel().tolist() == [0, 1, 2, 3]


def require_compiles_for_cuda(module, folder):
    """Returns the PTX."""
    (cubin,) = wp.compile_aot_module(module, arch=90, module_dir=folder, use_ptx=False)
    assert cubin.read_bytes().startswith(b"\x7fELF")
    (ptx,) = wp.compile_aot_module(module, arch=75, module_dir=folder, use_ptx=True)
    for kernel in ptx.read_text().split(".entry ")[1:]:
        # NVRTC 12.9 can take a struct argument for local memory, which is an illegal access on a GPU.
        assert "ld.local" not in kernel or "__local_depot" in kernel, kernel.partition("(")[0]
    return ptx.read_text()


@pytest.mark.parametrize("module", ["_tiles.kernels", "demo.simulation", "demo._ray_caster"])
def test_our_kernels_compile_for_cuda(module, tmp_path):
    assert ".entry " in require_compiles_for_cuda(importlib.import_module(f"ovrtx_device.{module}"), tmp_path)
