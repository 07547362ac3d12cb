"""Tests the checking of hand-offs to real ovstage, and to the ovrtx double with the gallery's renderers."""

import gc
import re

import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, stream_handle
from ovrtx_device._core.device import adapt
from ovrtx_device._core.warp_internals import SMALLEST_BATCH
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.testing import ovrtx_doubles
from ovrtx_device.testing._ordering.watcher import running_watcher
from tests.gpu_support import delay, non_blocking_stream
from tests.testing import gallery as g
from tests.testing import kernels
from tests.testing.checker.machines import story

# The wrong renderer, its corrected twin, the kind of finding, and words from its report.
STREAM_CASES = [
    (g.leaves_the_with_block, g.unmaps_with_a_fence, "race", "kernel move.*ovrtx's commit.*sends no fence"),
    (g.passes_handle_zero_on, g.turns_handle_zero_into_one, "default-stream-order", "Fix: Handle 0"),
    (g.uses_a_cached_stream, g.reads_the_stream_each_time, "race", "rather than keeping"),
    (g.fills_under_an_inner_stream, g.joins_the_inner_stream, "race", "sync_exit=True"),
    (g.refills_before_the_wait, g.refills_after_the_wait, "race", "ovrtx's write.*kernel move.*Fix: Wait for the"),
    (g.reads_before_the_render_is_done, g.waits_for_the_render, "race", "ovrtx's render.*copy_image.*call wait"),
    (g.releases_before_the_read_is_done, g.releases_behind_the_read, "race", "copy_image.*ovrtx's reuse"),
]
LIFETIME_CASES = [
    (g.drops_the_buffer, g.keeps_the_buffer_until_the_stream_is_done, "freed-in-use", "ovrtx's write.*del xforms"),
    (g.keeps_the_mapped_array, g.unmaps_with_a_fence, "used-after-end", "unmapped.*Map again"),
    (g.leaves_a_mapping_open, g.unmaps_with_a_fence, "left-open", "the mapping of 'omni:xform'"),
    (g.leaves_an_operation_open, g.refills_after_the_wait, "left-open", "Call wait"),
    (g.leaves_a_render_var_open, g.waits_for_the_render, "left-open", "Color"),
]
TWO_GPU_CASES = [
    (g.parses_bare_cuda, g.resolves_bare_cuda, "wrong-device", r"cuda:0\) is used on cuda:1.*Fix: Map with"),
    (g.leaves_the_product_unpinned, g.waits_for_the_render, "wrong-device", "deviceIds"),
]


def cases(table):
    return pytest.mark.parametrize(("wrong", "twin", "kind", "words"), table, ids=[case[0].__name__ for case in table])


def frames(machine, device, renderer, count, *kinds):
    """Run ``count`` frames. Return the frame number that arrived in each, and the text of the report."""
    arrived, stream = [], non_blocking_stream(device)
    with ovrtx_doubles() as doubles, machine.checked(*kinds) as report:
        rig = g.Rig(doubles, device)
        with wp.ScopedStream(stream, sync_exit=True):
            for rig.frame in range(1, count + 1):
                arrived.append(renderer(rig))
                wp.synchronize()
    del rig
    gc.collect()  # an operation that was left open still uses the stream's handle
    return arrived, story(report)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@cases(STREAM_CASES + LIFETIME_CASES)
def test_the_wrong_renderer_is_named_and_its_twin_is_clean(machine, wrong, twin, kind, words):
    count = 1 if kind == "left-open" else 6
    assert frames(machine, machine.device, twin, count)[0] == list(range(1, count + 1))
    arrived, report = frames(machine, machine.device, wrong, count, kind)
    assert re.search(words, report, re.DOTALL), report
    assert f"at {g.__file__}:" in report
    if machine.is_real and any(wrong is case[0] for case in STREAM_CASES):
        assert arrived[1:] != [2, 3, 4, 5, 6]  # the first frame loads kernels, which may synchronise


def test_reading_images_does_not_grow_the_gpus_clock(two_gpus):
    with ovrtx_doubles() as doubles, two_gpus.checked():
        rig = g.Rig(doubles, two_gpus.device)
        for _ in range(30):
            g.waits_for_the_render(rig)
        assert len(running_watcher().tracker.ordering.queued_on_gpu(0)) < 5


@cases(TWO_GPU_CASES)
def test_a_hand_off_on_the_wrong_gpu_is_reported(two_gpus, wrong, twin, kind, words):
    device = wp.get_device("cuda:1")
    assert frames(two_gpus, device, twin, 2)[0] == [1, 2]
    assert re.search(words, frames(two_gpus, device, wrong, 2, kind)[1], re.DOTALL)


@pytest.fixture
def ovstage(machine):
    """Real ovstage. On simulated GPUs the doubles copy its data through host memory."""
    with ovrtx_doubles() as doubles:
        yield doubles.ovstage


@pytest.mark.ovstage
@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("fenced", None),
        ("unfenced", "race"),
        ("unfenced, on Warp's own stream", "default-stream-order"),
        ("unfenced, exported afresh", "default-stream-order"),
    ],
)
def test_a_write_to_ovstage_is_reported_unless_fenced(machine, ovstage, how, kind):
    device, arrived = machine.device, []
    stream = device.stream if "own" in how else non_blocking_stream(device)
    with (
        machine.checked(*filter(None, [kind])) as report,
        ovstage.Stage("checked", stage_config(device)) as stage,
        ovstage.PathDictionary(stage) as names,
        names.create_path_list_from_strings(["/a"]) as paths,
        stage.query_from_path_list(paths) as query,
        wp.ScopedStream(stream, sync_exit=True),
    ):
        values = wp.zeros(1)
        tensor = values if "afresh" in how else ovstage.make_dltensor(values)
        fence = {"cuda_stream": stream_handle(device)} if kind is None else {}
        for frame in range(1, 7):
            delay(device)
            wp.launch(kernels.fill, 1, [values, float(frame)])
            stage.write_attribute(query, "v", frame, tensor, is_array=False, **fence).wait()
            stage.advance_write_floor(frame).wait()
            wp.synchronize()
            with stage.read_attributes(query, [names.intern_token("v")], ovstage.OrdinalRange.latest(frame)) as read:
                read.wait()
                group = read.fetch_next()
                arrived.append(float(group.array(0)[0]))
                stage.release_group(group)
    assert [finding.count for finding in report.findings] == [6] * bool(kind)
    assert (arrived[1:] != [2, 3, 4, 5, 6]) == (machine.is_real and kind == "race")


@pytest.mark.ovstage
@pytest.mark.parametrize("wait", [True, False])
def test_a_stage_writer_raises_no_alarm(machine, ovstage, wait):
    device = machine.device
    with (
        machine.checked() as report,
        ovstage.Stage("checked", stage_config(device)) as stage,
        wp.ScopedStream(non_blocking_stream(device), sync_exit=True),
        StageWriter(stage, device) as writer,
    ):
        binding = writer.bind(["/a"], "v", float)
        for frame in range(8):
            with map_attribute_for_warp_writes(binding, device) as values:
                wp.launch(kernels.fill, 1, [values, float(frame)])
            writer.commit(wait=wait)
    assert report.watched["ovstage and ovrtx accesses"] == 8


@pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "unfenced"])
def test_each_copy_of_a_list_of_separate_arrays_is_seen(machine, fenced):
    with machine.checked(*[] if fenced else ["race"]) as report:
        first, second = non_blocking_stream(machine.device), non_blocking_stream(machine.device)
        arrays, target = [wp.zeros(8) for _ in range(SMALLEST_BATCH)], wp.zeros(8 * SMALLEST_BATCH)
        wp.synchronize()
        wp.launch(kernels.fill, 8, [arrays[-1], 1.0], stream=first)
        if fenced:
            second.wait_stream(first)
        with wp.ScopedStream(second, sync_enter=False):
            adapt(machine.device).gather([(array.ptr, array.capacity) for array in arrays], target)
        wp.synchronize()
    assert fenced or re.search("kernel fill.*read by a copy", story(report), re.DOTALL)
