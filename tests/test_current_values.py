"""A block starts with the attribute's current values, and a block that raises changes nothing."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device._core.device import DeviceAdapter, adapt
from ovrtx_device._core.lifetimes import run_postponed_clean_ups
from ovrtx_device._core.published import published_through
from ovrtx_device._core.warp_internals import SMALLEST_BATCH
from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.gpu_support import STREAMS, delay, non_blocking_stream
from tests.stage.scenes import load
from tests.support import PATHS, bind_xforms, frame, held, make_renderer, xforms_in

ACTIONS = ["block", "block", "block", "raise", "discard", "write", "list", "copy", "set", "resize", "commit", "rebind"]
SIZES = st.lists(st.integers(0, 4), min_size=3, max_size=3)
STEPS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 11), st.integers(0, 11), SIZES), max_size=14)


def stage_scene(device, is_array, stack):
    """Two writers bind prims that overlap, in different orders. The stage has values already."""
    import ovstage

    stage = stack.enter_context(ovstage.Stage("scene", stage_config(device)))
    writers = [stack.enter_context(StageWriter(stage, device)) for _ in range(2)]
    load(stage, writers[0], "#usda 1.0\n" + "".join(f'def Cube "{name}" {{\n}}\n' for name in "abcd"))
    writers[0].set(["/a", "/b", "/c", "/d"], "heat", np.float32([[7], [8]] if is_array else 7))
    writers[0].commit()
    paths = [["/a", "/b", "/c"], ["/d", "/c", "/a"]]

    def found():
        writers[0].commit()
        return dict(zip(["/a", "/b", "/c", "/d"], held(stage, ["/a", "/b", "/c", "/d"], "heat"), strict=True))

    return SimpleNamespace(
        paths=paths,
        model={f"/{name}": [7, 8] if is_array else [7] for name in "abcd"},
        bind=lambda which, sizes, slots: writers[which].bind(paths[which], "heat", float, sizes, slots=slots),
        set=lambda paths, rows: writers[1].set(
            paths, "heat", each=[np.c_[row] for row in rows] if is_array else [row[0] for row in rows]
        ),
        found=lambda: (writers[1].flush(), found())[1],
    )


def ovrtx_scene(device, is_array, stack):
    """A BufferedBinding and its raw binding write one attribute. ovrtx cannot be read, so this starts with a write."""
    renderer = make_renderer(device)
    stack.callback(renderer.destroy)
    raw = (renderer.bind_array_attribute if is_array else renderer.bind_attribute)(PATHS, "heat", dtype="float32")
    stack.callback(raw.unbind)

    def bind(which, sizes, slots):
        if which and not is_array:
            return raw
        return stack.enter_context(BufferedBinding(raw, device, count=3, sizes=sizes, slots=slots))

    def found():
        if is_array:
            return {path: np.from_dlpack(row) for path, row in renderer.read_array_attribute("heat", PATHS).items()}
        return dict(zip(PATHS, np.from_dlpack(renderer.read_attribute("heat", PATHS)).reshape(3, 1), strict=True))

    first = [wp.full(1, 7.0, device=device) for _ in PATHS] if is_array else wp.full(3, 7.0, device=device)
    write_attribute_from_warp(raw, first, device)
    model = {path: [7] for path in PATHS}
    return SimpleNamespace(paths=[PATHS, PATHS], model=model, bind=bind, set=None, found=found, raw=raw)


def play(scene, device, is_array, slots, steps):
    model, sizes = scene.model, [[2, 0, 3] if is_array else [1, 1, 1] for _ in range(2)]
    bindings = [scene.bind(which, sizes[which] if is_array else None, slots) for which in range(2)]
    streams = [device.stream, non_blocking_stream(device)] if device.is_cuda else []
    for number, (action, one, other, new_sizes) in enumerate(steps, 10):
        which = one % 2
        binding, paths, ends = bindings[which], scene.paths[which], np.cumsum(sizes[which])
        is_raw = not hasattr(binding, "discard")
        if streams:
            device.set_stream(streams[other % 2], sync=False)
        values = np.arange(ends[-1], dtype=np.float32) + 100 * number
        if action in ("block", "raise", "discard"):
            current = [(model[path] + [0] * size)[:size] for path, size in zip(paths, sizes[which], strict=True)]
            values, (start, stop) = (
                np.concatenate(current).astype(np.float32),
                sorted([one % (ends[-1] + 1), other % (ends[-1] + 1)]),
            )
            with contextlib.suppress(ZeroDivisionError), map_attribute_for_warp_writes(binding, device, float) as out:
                assert out.numpy().tolist() == values.tolist()
                values[start:stop] = number
                if stop > start:
                    out[int(start) : int(stop)].fill_(float(number))
                if action == "raise" or (action == "discard" and is_raw):
                    raise ZeroDivisionError
                if action == "discard":
                    binding.discard()
        elif action in ("write", "list", "copy"):
            parts = np.split(values, ends[:-1]) if is_array and action == "list" else None
            data = [wp.array(part, device=device) for part in parts] if parts else wp.array(values, device=device)
            write_attribute_from_warp(binding, data, device, wait=action != "copy" or is_raw)
            for array in data if parts else [data]:
                array.fill_(-1.0)
            if streams:
                wp.synchronize_stream(device.stream)  # before the arrays are freed
        elif action == "set" and scene.set:
            chosen = sorted({paths[one % 3], paths[other % 3]})
            rows = [[number + 0.5] * (size if is_array else 1) for size in new_sizes[: len(chosen)]]
            scene.set(chosen, rows)
            model.update(zip(chosen, rows, strict=True))
        elif action == "resize" and is_array:
            binding.resize(new_sizes)
            sizes[which] = new_sizes
        elif action == "rebind" and not is_raw:
            if other % 3:
                binding.close()
            bindings[which] = binding = None
            bindings[which] = scene.bind(which, sizes[which] if is_array else None, slots)
        if action in ("block", "write", "list", "copy"):
            model.update(zip(paths, (part.tolist() for part in np.split(values, ends[:-1])), strict=True))
        if action == "commit" or number == 9 + len(steps):
            assert {path: row.tolist() for path, row in scene.found().items()} == model
    wp.synchronize_device(device)


SCENES = [pytest.param(stage_scene, marks=pytest.mark.ovstage), ovrtx_scene]


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("make", SCENES)
@settings(max_examples=60)
@given(slots=st.integers(1, 3), steps=STEPS)
def test_any_sequence_matches_a_numpy_model(make, is_array, device, slots, steps):
    with contextlib.ExitStack() as stack:
        if device.is_cuda:
            stack.callback(device.set_stream, device.stream)
        play(make(device, is_array, stack), device, is_array, slots, steps)


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("make", SCENES)
@settings(max_examples=15, phases=[Phase.generate])  # shrinking would take minutes
@given(slots=st.integers(1, 3), steps=STEPS)
def test_no_sequence_has_a_race(make, is_array, slots, steps):
    with simulated_gpus(2) as gpus, ovrtx_doubles(), contextlib.ExitStack() as stack:
        play(make(gpus.devices[1], is_array, stack), gpus.devices[1], is_array, slots, steps)


def test_a_failed_first_raw_block_caches_no_values_and_the_cache_is_freed_with_its_binding(device):
    renderer = make_renderer(device)
    raw = bind_xforms(renderer)
    with pytest.raises(ZeroDivisionError), map_attribute_for_warp_writes(raw, device):
        raise ZeroDivisionError
    assert published_through(raw, adapt(device)).values is None
    with map_attribute_for_warp_writes(raw, device) as out:
        out.fill_(1.0)
    assert (xforms_in(renderer) == 1).all()
    copy = weakref.ref(published_through(raw, adapt(device)).values.memory)
    raw.unbind()
    renderer.destroy()
    del raw, out
    gc.collect()
    assert copy() is None


@pytest.mark.parametrize("as_list", [False, True])
def test_a_block_starts_with_what_a_binding_without_slots_wrote(as_list, device):
    with contextlib.ExitStack() as stack:
        scene = ovrtx_scene(device, True, stack)
        mapped, written = scene.bind(0, [2, 0, 1], 2), scene.bind(0, [2, 0, 1], 0)
        rows = [wp.array(row, float, device=device) for row in ([1, 2], [], [3])]
        write_attribute_from_warp(written, rows if as_list else wp.array([1, 2, 3], float, device=device), device)
        with map_attribute_for_warp_writes(mapped, device, float) as out:
            out[:1].fill_(9.0)
        assert [row.tolist() for row in scene.found().values()] == [[9, 2], [], [3]]


def sliced_in_order(library, values, device):
    if library == "warp":
        whole = wp.array(values, float, device=device)
    else:
        import torch

        whole = torch.tensor(values, device=str(device))
    return [whole[start : start + 128] for start in range(0, len(values), 128)]


def adjacent_allocations(values, device):
    """Three arrays that lie back to back but were allocated separately. The CPU's allocator has to be imitated."""
    if device.is_cpu:
        return [
            wp.array(ptr=values.ctypes.data + 512 * index, dtype=float, shape=128, device=device) for index in range(3)
        ]
    with wp.ScopedMempool(device, False):
        by_address = {array.ptr: array for array in [wp.empty(128, float, device) for _ in range(64)]}
    first = next(address for address in by_address if {address + 512, address + 1024} <= by_address.keys())
    arrays = [by_address[first + 512 * index] for index in range(3)]
    for array, row in zip(arrays, values.reshape(3, 128), strict=True):
        array.assign(row)
    return arrays


@pytest.mark.parametrize("way", ["raw", "buffered", "stage", "stage, not waited for"])
@pytest.mark.parametrize("source", ["warp", pytest.param("torch", marks=pytest.mark.torch), "adjacent allocations"])
def test_a_list_is_kept_with_one_copy_only_if_it_is_sliced_from_one_array(source, way, device, mocker):
    values, is_sliced = np.arange(384, dtype=np.float32), source != "adjacent allocations"
    rows = sliced_in_order(source, values, device) if is_sliced else adjacent_allocations(values, device)
    with contextlib.ExitStack() as stack:
        scene = (stage_scene if "stage" in way else ovrtx_scene)(device, True, stack)
        mapped = scene.bind(0, [128] * 3, 2)
        copies = mocker.spy(DeviceAdapter, "gather")
        write_attribute_from_warp(scene.raw if way == "raw" else mapped, rows, device, wait="not" not in way)
        assert [size for call in copies.call_args_list for _, size in call.args[1]] == (
            [1536] if is_sliced else [512] * 3
        )
        assert np.array_equal(np.concatenate(list(scene.found().values())[:3]).ravel(), values)
        with map_attribute_for_warp_writes(mapped, device, float) as out:
            assert np.array_equal(out.numpy(), values)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    with simulated_gpus() if request.param == "simulated" else contextlib.nullcontext(), wp.ScopedDevice("cuda:0"):
        yield wp.get_device()


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("sizes", [[3, 1, 2], [0, 5, 0], [0, 0, 0], [7_000, 0, 1]], ids=str)
@pytest.mark.parametrize("repeats", [1, SMALLEST_BATCH], ids=["few", "many"])
def test_separate_arrays_are_gathered_in_stream_order_even_if_some_are_empty(repeats, sizes, kind, any_gpu):
    sizes = sizes * repeats
    arrays, target = [wp.zeros(size, int) for size in sizes], wp.full(sum(sizes) + 1, -1, int)
    with wp.ScopedStream(STREAMS[kind](any_gpu), sync_exit=True):
        delay(any_gpu)
        for number, array in enumerate(arrays, 1):
            array.fill_(number)
        adapt(any_gpu).gather([(array.ptr or 0, 4 * array.size) for array in arrays], target)
        for array in arrays:
            array.zero_()
    assert target.numpy().tolist() == [*np.repeat(1 + np.arange(len(sizes)), sizes), -1]


@pytest.mark.parametrize("wait", [True, False], ids=["waited for", "not waited for"])
def test_a_block_starts_with_a_long_list_that_was_copied_in_one_batch(wait, gpu, mocker):
    import ovstage

    sizes = [3, 0, 1] * SMALLEST_BATCH
    paths, expected = [f"/p{index}" for index in range(len(sizes))], np.repeat(np.arange(len(sizes)), sizes).tolist()
    with ovrtx_doubles(), ovstage.Stage("scene", stage_config(gpu)) as stage, StageWriter(stage, gpu) as writer:
        binding = writer.bind(paths, "heat", float, sizes=sizes)
        arrays = [wp.full(size, float(index), device=gpu) for index, size in enumerate(sizes)]
        batches = mocker.spy(gpu.runtime.core, "wp_memcpy_batch")
        write_attribute_from_warp(binding, arrays, gpu, wait=wait)
        assert batches.call_count == 1
        for array in arrays:
            array.zero_()
        with map_attribute_for_warp_writes(binding, gpu) as out:
            wp.synchronize_device(gpu)
            assert out.numpy().tolist() == expected


@pytest.mark.parametrize(("kind", "size", "is_done"), [("warp", 4, True), ("warp", 0, False), ("default", 4, False)])
def test_cuda_refuses_a_batch_that_has_an_empty_copy_or_is_on_the_default_stream(kind, size, is_done, any_gpu):
    source, target = wp.ones(2), wp.zeros(2)
    columns = np.array([[target.ptr, target.ptr + 4], [source.ptr, source.ptr + 4], [4, size]], np.int64)
    addresses, stream = [column.ctypes.data for column in columns], STREAMS[kind](any_gpu)
    assert any_gpu.runtime.core.wp_memcpy_batch(any_gpu.context, *addresses, 2, stream.cuda_stream) == is_done
    assert target.numpy()[1] == is_done  # CUDA makes the copies before the empty one


@pytest.mark.parametrize("then", ["raw", "buffered"])
def test_the_values_outlive_the_buffered_binding_that_published_them(then, device):
    with contextlib.ExitStack() as stack:
        renderer = make_renderer(device)
        stack.callback(renderer.destroy)
        raw = bind_xforms(renderer)
        stack.callback(raw.unbind)
        with BufferedBinding(raw, device, count=3) as first:
            frame(first, device, 1.0)
        second = raw if then == "raw" else stack.enter_context(BufferedBinding(raw, device, count=3))
        with map_attribute_for_warp_writes(second, device, wp.mat44d) as out:
            out[:1].zero_()
        assert xforms_in(renderer).sum(axis=(1, 2)).tolist() == [0, 16, 16]


@pytest.mark.parametrize("goes", ["closed before", "dropped before", "closed after", "dropped after"])
@pytest.mark.parametrize("then", ["raw", "buffered"])
def test_a_buffer_is_not_freed_while_another_bindings_block_copies_from_it(then, goes, gpu, simulated):
    with ovrtx_doubles(), contextlib.ExitStack() as stack:
        renderer = make_renderer(gpu)
        stack.callback(renderer.destroy)
        raw = bind_xforms(renderer)
        stack.callback(raw.unbind)
        first = [BufferedBinding(raw, gpu, count=3)]
        second = raw if then == "raw" else stack.enter_context(BufferedBinding(raw, gpu, count=3))
        with map_attribute_for_warp_writes(first[0], gpu) as out:
            buffer = weakref.ref(out)
        del out

        def close_or_drop(when):
            if goes == f"closed {when}":
                first[0].close()
            if goes.endswith(when):
                first.clear()
                gc.collect()

        close_or_drop("before")
        gpu.set_stream(simulated.non_blocking_stream(gpu), sync=False)
        with map_attribute_for_warp_writes(second, gpu):
            pass
        close_or_drop("after")
        gc.collect()  # the simulation reports a buffer that is freed while it is being read
        wp.synchronize_device(gpu)
        run_postponed_clean_ups(adapt(gpu))
        assert buffer() is None


def test_a_buffered_binding_starts_with_zeros_until_something_is_published(device, raw):
    with BufferedBinding(raw, device, count=2, dtype=float, slots=1) as binding:
        for _ in range(2):
            with map_attribute_for_warp_writes(binding, device) as out:
                assert out.numpy().tolist() == [0, 0]
                out.fill_(5.0)
                binding.discard()


@pytest.fixture
def writer(stage, device):
    with StageWriter(stage, device) as writer:
        moved = 'double3 xformOp:translate = (7, 0, 0)\nuniform token[] xformOpOrder = ["xformOp:translate"]'
        cube = f'def Cube "a" {{\n{moved}\n}}'
        load(stage, writer, f'#usda 1.0\ndef Xform "e0" {{\n{moved}\n{cube}\n}}')
        writer.set(["/e0/a"], "count", 3)
        writer.set(["/e0/a"], "heat", np.float32([[1], [2]]))
        writer.commit()
        yield writer


@pytest.mark.ovstage
@pytest.mark.parametrize(("how", "x"), [("bind", 7), ("bind_poses", 14)])
def test_a_first_block_that_writes_nothing_moves_nothing(how, x, stage, writer, device):
    arguments = ("omni:xform", wp.mat44d) if how == "bind" else ()
    with map_attribute_for_warp_writes(getattr(writer, how)(["/e0/a"], *arguments), device) as xforms:
        assert xforms.numpy()[0, 3, 0] == x
    writer.commit()
    assert read_attribute(stage, ["/e0/a"], "omni:fabric:worldMatrix", device).numpy()[0, 3, 0] == 14


@pytest.mark.ovstage
def test_a_prim_with_no_value_starts_at_zero_or_with_the_identity(writer, device):
    for attribute, dtype, expected in [("omni:xform", wp.mat44d, np.eye(4)), ("mass", float, 0)]:
        with map_attribute_for_warp_writes(writer.bind(["/new"], attribute, dtype, must_exist=False), device) as values:
            assert np.array_equal(values.numpy()[0], expected)


@pytest.mark.ovstage
@pytest.mark.parametrize(
    ("attribute", "dtype", "sizes"), [("size", wp.float64, None), ("count", int, None), ("heat", float, [2, 2])]
)
def test_an_uncommitted_clone_must_be_written_in_full_since_it_cannot_be_read(
    attribute, dtype, sizes, stage, writer, device
):
    stage.clone("/e0", ["/e1", "/e2"], writer.ordinal)
    binding = writer.bind(["/e1/a", "/e2/a"], attribute, dtype, sizes)
    with (
        pytest.raises(RuntimeError, match=rf"left '{attribute}' of '/e2/a' unwritten.* Call commit\(\)"),
        map_attribute_for_warp_writes(binding, device) as values,
    ):
        values[: len(values) - 1].fill_(5)
    for rows in (len(values), 1):
        with map_attribute_for_warp_writes(binding, device) as values:
            values[:rows].fill_(rows + 10)
    writer.commit()
    assert np.concatenate(held(stage, ["/e1/a", "/e2/a"], attribute)).tolist() == [
        11,
        *[len(values) + 10] * (len(values) - 1),
    ]


@pytest.mark.ovstage
def test_bindings_of_other_prims_do_not_make_a_block_read_the_stage_again(stage, writer, device, mocker):
    bindings = [writer.bind([path], "omni:xform", wp.mat44d) for path in ("/e0", "/e0/a")]
    reads = mocker.spy(stage, "read_attributes")
    for value in range(3):
        for binding in bindings:
            frame(binding, device, value)
        writer.commit()
    assert reads.call_count == 2
