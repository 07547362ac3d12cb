"""Every public call is in program order with torch on a real GPU, whichever streams the two libraries are on.

Each case delays one library's stream. Its control is the same program with the ordering with torch disabled, and must
give a wrong result.
"""

import contextlib
import functools
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import (
    BufferedBinding,
    map_attribute_for_warp_writes,
    map_render_var_for_warp_reads,
    poses_to_matrices,
    split_tiles,
    write_attribute_from_warp,
)
from ovrtx_device.graphs import CapturedFill, CapturedRead
from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.support import PATHS, bind_xforms, color_of, make_renderer, xforms_in

pytestmark = [pytest.mark.gpu, pytest.mark.torch, pytest.mark.ovstage]
torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def late_torch():
    torch.cuda._sleep(100_000_000)  # cycles


def late_warp():
    delay(wp.get_device(), 50)


def tensor(*shape, dtype="float64"):
    return torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda:0")


def store(kind, stack, gpu):
    """A binding of three transforms, and a function that gives the x of the first as the store holds it."""
    if kind in ("raw", "buffered"):
        renderer = make_renderer(gpu)
        stack.callback(renderer.destroy)
        stack.callback((raw := bind_xforms(renderer)).unbind)
        binding = raw if kind == "raw" else stack.enter_context(BufferedBinding(raw, gpu, count=3, dtype=wp.mat44d))
        return binding, lambda: xforms_in(renderer)[0, 3, 0]
    import ovstage

    stage = stack.enter_context(ovstage.Stage("scene", stage_config(gpu)))
    writer = stack.enter_context(StageWriter(stage, gpu))
    cubes = "".join(f'def Cube "{name}" {{\n}}\n' for name in "abc")
    ovstage.population.open_usd_from_string(stage, f'#usda 1.0\ndef Xform "World" {{\n{cubes}}}', writer.ordinal)
    writer.commit()
    slots = 0 if kind == "stage with no slots" else 2
    binding = writer.bind_poses(PATHS) if kind == "poses" else writer.bind(PATHS, "omni:xform", wp.mat44d, slots=slots)
    return binding, lambda: writer.commit() and read_attribute(stage, PATHS, "omni:xform", gpu).numpy()[0, 3, 0]


# Calls that read a tensor. Each gives the tensor, the call, and a function that says which value arrived.


def block_that_copies(kind, stack, gpu):
    (binding, arrived), source = store(kind, stack, gpu), tensor(3, 4, 4)

    def call(given):
        with map_attribute_for_warp_writes(binding, gpu, wp.mat44d) as out:
            wp.copy(out, wp.from_torch(source, wp.mat44d))

    return source, call, arrived


def write(kind, wait, stack, gpu):
    binding, arrived = store(kind, stack, gpu)
    return tensor(3, 4, 4), lambda given: write_attribute_from_warp(binding, given, gpu, wait=wait), arrived


def pose_binding(stack, gpu):
    binding, arrived = store("poses", stack, gpu)
    return tensor(3, 7), binding.write, arrived


def poses(stack, gpu):
    out = wp.zeros(3, wp.mat44d)
    return tensor(3, 7), lambda given: poses_to_matrices(given, out), lambda: out.numpy()[0, 3, 0]


def tiles(stack, gpu):
    out = wp.zeros((4, 4, 4), wp.float64)
    return tensor(8, 8), lambda given: split_tiles(given, out), lambda: out.numpy().mean()


def replay(stable, stack, gpu):
    fill, out = (
        CapturedFill(lambda out, given: split_tiles(given, out), gpu, stable=stable),
        wp.zeros((4, 4, 4), wp.float64),
    )
    return tensor(8, 8), functools.partial(stack.enter_context(fill), out), lambda: out.numpy().mean()


def replay_of_a_closure(stack, gpu):
    source, out = tensor(4), wp.zeros(4, wp.float64)
    fill = stack.enter_context(CapturedFill(lambda out: wp.copy(out, wp.from_torch(source)), gpu))
    return source, lambda given: fill(out), lambda: out.numpy().mean()


def direct_call(stack, gpu):
    out, copied = wp.zeros(4, wp.float64), tensor(4)

    def function(out, source):
        late_torch()
        wp.copy(out, wp.from_torch(copied.copy_(source)))

    fill, source = stack.enter_context(CapturedFill(function, gpu)), tensor(4)
    return source, lambda given: fill(out, source), lambda: out.numpy().mean()


def sizes(stack, gpu):
    binding = stack.enter_context(BufferedBinding(SimpleNamespace(write_async=None), gpu, sizes=[0], dtype=float))

    def arrived():
        with map_attribute_for_warp_writes(binding, gpu) as out:
            binding.discard()
            return len(out)

    return tensor(1, dtype="int32"), binding.resize, arrived


partial = functools.partial
BLOCKING_READERS = {
    "raw block": partial(block_that_copies, "raw"),
    "resize": sizes,
    **{f"{kind} write": partial(write, kind, True) for kind in ("raw", "buffered", "stage", "stage with no slots")},
}
QUEUED_READERS = {
    **{f"{kind} block": partial(block_that_copies, kind) for kind in ("buffered", "stage")},
    **{f"{kind} write, not waited for": partial(write, kind, False) for kind in ("buffered", "stage")},
    "PoseBinding.write": pose_binding,
    "poses_to_matrices": poses,
    "split_tiles": tiles,
    "stable replay": partial(replay, True),
    "moving replay": partial(replay, False),
    "replay of a closure": replay_of_a_closure,
}


def after_torch_has_made_it(make, wrap, stack, gpu):
    source, call, arrived = make(stack, gpu)

    def frame(value):
        late_torch()
        source.fill_(value)
        call(wrap(source))
        return arrived()

    return frame


def before_torch_reuses_it(make, wrap, stack, gpu):
    source, call, arrived = make(stack, gpu)

    def frame(value):
        source.fill_(value)
        torch.cuda.synchronize()
        late_warp()
        call(wrap(source))
        source.fill_(0)
        return arrived()

    return frame


# Calls whose results torch uses, and blocks with torch's operators inside. Each gives a frame, as the two above do.


def tiles_into_a_tensor(captured, wrap, stack, gpu):
    tiled, out = wp.zeros((8, 8), wp.float64), tensor(4, 4, 4)
    split = stack.enter_context(CapturedRead(split_tiles, gpu)) if captured else split_tiles
    return lambda value: (late_warp(), tiled.fill_(value), split(tiled, wrap(out)), out.mean().item())[-1]


def tiles_into_an_array_that_torch_views(wrap, stack, gpu):
    tiled, out = wp.zeros((8, 8), wp.float64), wp.zeros((4, 4, 4), wp.float64)
    view = wp.to_torch(out)
    return lambda value: (late_warp(), tiled.fill_(value), split_tiles(tiled, out), view.mean().item())[-1]


def matrices_into_a_tensor(wrap, stack, gpu):
    given, out = wp.zeros((3, 7), wp.float64), tensor(3, 4, 4)
    return lambda value: (late_warp(), given.fill_(value), poses_to_matrices(given, wrap(out)), out[0, 3, 0].item())[-1]


def torch_fills_a_block(kind, wrap, stack, gpu):
    (binding, arrived), views = store(kind, stack, gpu), []

    def frame(value):
        with map_attribute_for_warp_writes(binding, gpu, wp.mat44d) as out:
            views.append(out)  # so that the control's late fill does not write freed memory
            late_torch()
            wp.to_torch(out).fill_(value)
        return arrived()

    return frame


def torch_reads_the_current_values(kind, wrap, stack, gpu):
    (binding, _), given = store(kind, stack, gpu), wp.zeros(3, wp.mat44d)

    def frame(value):
        late_warp()
        given.fill_(float(value))
        write_attribute_from_warp(binding, given, gpu, wait=False)
        with map_attribute_for_warp_writes(binding, gpu, wp.mat44d) as out:
            binding.discard()
            return wp.to_torch(out).mean().item()

    return frame


def a_render_output(is_read_inside, wrap, stack, gpu):
    shade, copied = [0], tensor(8, 8, 4, dtype="uint8")
    renderer = make_renderer(gpu, lambda _, images: (late_warp(), images["LdrColor"].fill_(shade[0])))
    stack.callback(renderer.destroy)

    def frame(value):
        shade[0] = value
        products = renderer.step({"/Product"}, 0.1)
        with map_render_var_for_warp_reads(color_of(products), gpu, host_wait=False) as image:
            if is_read_inside:
                return wp.to_torch(image).max().item()
            late_warp()
            wp.copy(wp.from_torch(copied), image)
        return copied.max().item()

    return frame


PROGRAMS = {
    **{
        f"{name}, after torch has made its input": partial(after_torch_has_made_it, make)
        for name, make in {**BLOCKING_READERS, **QUEUED_READERS, "direct call": direct_call}.items()
    },
    **{
        f"{name}, before torch reuses its input": partial(before_torch_reuses_it, make)
        for name, make in QUEUED_READERS.items()
    },
    "split_tiles into a tensor": partial(tiles_into_a_tensor, False),
    "a replay into a tensor": partial(tiles_into_a_tensor, True),
    "split_tiles into an array that torch views": tiles_into_an_array_that_torch_views,
    "poses_to_matrices into a tensor": matrices_into_a_tensor,
    **{f"torch fills a {kind} block": partial(torch_fills_a_block, kind) for kind in ("raw", "buffered", "stage")},
    **{f"torch reads a {kind} block": partial(torch_reads_the_current_values, kind) for kind in ("buffered", "stage")},
    "torch reads a render output": partial(a_render_output, True),
    "torch reads a copy of a render output": partial(a_render_output, False),
}
WITH_A_CONTROL = [name for name in PROGRAMS if name != "torch fills a raw block"]  # it would write freed memory


def arrivals(program, torchs, warps, wrap, before_frames=contextlib.nullcontext):
    with contextlib.ExitStack() as stack:
        gpu = stack.enter_context(wp.ScopedDevice("cuda:0"))
        stack.enter_context(wp.ScopedStream(gpu.stream if warps == "Warp's" else non_blocking_stream(gpu)))
        stack.enter_context(torch.cuda.stream(torch.cuda.Stream() if torchs == "side" else torch.cuda.default_stream()))
        stack.callback(torch.cuda.synchronize)
        stack.enter_context(pytest.warns(RuntimeWarning) if "direct" in program else contextlib.nullcontext())
        frame, found = PROGRAMS[program](wrap, stack, gpu), []
        for value in (1, 2):  # these load the kernels, which can wait for the whole GPU
            frame(value)
            torch.cuda.synchronize()
        with before_frames():
            for value in (3, 4):
                found.append(frame(value))
                torch.cuda.synchronize()
        return np.array(found).tolist()


@pytest.mark.parametrize(
    ("torchs", "warps", "form"),
    [
        ("side", "Warp's", "tensor"),
        ("side", "non-blocking", "wp.from_torch"),
        ("default", "Warp's", "wp.from_torch"),
        ("default", "non-blocking", "tensor"),
    ],
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_frame_gets_its_own_values_on_any_pair_of_streams(program, torchs, warps, form):
    assert arrivals(program, torchs, warps, wp.from_torch if form == "wp.from_torch" else lambda given: given) == [3, 4]


@pytest.mark.parametrize("program", WITH_A_CONTROL)
def test_control_a_frame_gets_wrong_values_without_the_ordering_with_torch(program):
    assert arrivals(program, "side", "Warp's", wp.from_torch, racing_on_purpose) != [3, 4]


@pytest.mark.parametrize("torchs", ["side", "default", "Warp's"])
def test_a_call_does_not_block_and_waits_only_where_it_has_to(torchs, mocker):
    gpu = wp.get_device("cuda:0")
    streams = {"side": torch.cuda.Stream(), "default": torch.cuda.default_stream(), "Warp's": wp.stream_to_torch(gpu)}
    with torch.cuda.stream(streams[torchs]):
        tiled, out = tensor(8, 8), tensor(4, 4, 4)
        split_tiles(tiled, out)
        waits, export = mocker.spy(wp.Stream, "wait_stream"), mocker.spy(torch.Tensor, "__dlpack__")
        torch.cuda._sleep(2_000_000_000)
        split_tiles(tiled, out)
        assert not streams[torchs].query()
    torch.cuda.synchronize()
    assert (waits.call_count, export.call_args.kwargs) == (2 if torchs == "side" else 0, {"stream": -1})


def test_a_hand_off_is_refused_while_torch_captures_and_the_capture_survives(raw):
    gpu, graph, values = wp.get_device("cuda:0"), torch.cuda.CUDAGraph(), tensor(4)
    with torch.cuda.graph(graph):
        values += 1
        with pytest.raises(RuntimeError, match="outside a graph capture"):
            write_attribute_from_warp(raw, values, gpu)
    graph.replay()
    assert values.tolist() == [1] * 4
