"""Tests that each wrong renderer is caught and its corrected twin passes, in simulation and on a real GPU."""

import re

import pytest
import warp as wp

from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.gpu_support import non_blocking_stream, racing_on_purpose
from tests.testing import gallery as g

COMMIT = "Race on the mapping of 'omni:xform'.*written by kernel move .* of cuda:1.*read by ovrtx's commit at unmap"
OUTPUT = "the mapping of /Render/Camera/Color"

# The wrong renderer, its twin, and the report: the buffer, both sides with their lines, and the fix.
STREAM_CASES = [
    (
        g.leaves_the_with_block,
        g.unmaps_with_a_fence,
        rf"{COMMIT}\(event=None, stream=None\).*with rig.map\(\).*Fix: .*sends no fence.*does not promise",
    ),
    (g.passes_handle_zero_on, g.turns_handle_zero_into_one, rf"{COMMIT}\(event=None, stream=0\).*Fix: Handle 0"),
    (g.uses_a_cached_stream, g.reads_the_stream_each_time, rf"{COMMIT}.*at_start_up\).*Fix: .*rather than keeping"),
    (g.fills_under_an_inner_stream, g.joins_the_inner_stream, rf"{COMMIT}.*mapping.unmap.*Fix: .*sync_exit=True"),
    (
        g.refills_before_the_wait,
        g.refills_after_the_wait,
        r"Race.*read by ovrtx's write of 'omni:xform'.*write_async.*written by kernel move.*Fix: Wait for the",
    ),
    (
        g.reads_before_the_render_is_done,
        g.waits_for_the_render,
        rf"Race on {OUTPUT}.*written by ovrtx's render.*sync_stream=0\).*read by kernel copy_image.*Fix: .*call wait",
    ),
    (
        g.releases_before_the_read_is_done,
        g.releases_behind_the_read,
        rf"Race on {OUTPUT}.*read by kernel copy_image.*written by ovrtx's reuse.*with rig.render.*Fix: Pass stream=",
    ),
]
OTHER_CASES = [
    (
        g.parses_bare_cuda,
        g.resolves_bare_cuda,
        r"Wrong device: the mapping of 'omni:xform' .*cuda:0\) is used on cuda:1.*partition.*wp.launch.*Fix: Map with",
    ),
    (
        g.drops_the_buffer,
        g.keeps_the_buffer_until_the_stream_is_done,
        r"Freed while in use.*read by ovrtx's write.*binding.write.*freed on the default stream.*del xforms.*Fix: Keep",
    ),
    (
        g.leaves_the_product_unpinned,
        g.waits_for_the_render,
        rf"Wrong device: {OUTPUT} .*cuda:0\) is used on cuda:1.*\.map\(.*wp.launch.*Fix: .*deviceIds",
    ),
    (
        g.keeps_the_mapped_array,
        g.unmaps_with_a_fence,
        r"Used after it was unmapped: the mapping of 'omni:xform'.*mapping.unmap.*wp.launch.*Fix: .*Map again",
    ),
    (g.leaves_a_mapping_open, g.unmaps_with_a_fence, r"Left open.*the mapping of 'omni:xform'.*\.map\(.*Fix: Unmap"),
    (g.leaves_an_operation_open, g.refills_after_the_wait, r"Left open.*the operation of write_async.*Fix: Call wait"),
    (g.leaves_a_render_var_open, g.waits_for_the_render, rf"Left open.*{OUTPUT}.*\.map\(.*Fix: Unmap"),
]


def cases(table):
    return pytest.mark.parametrize(("wrong", "twin", "report"), table, ids=[case[0].__name__ for case in table])


def frames(renderer, rig, count, between=lambda: None):
    arrived = []
    for rig.frame in range(1, count + 1):
        arrived.append(renderer(rig))
        between()
    return arrived


def simulate(renderer, version, blocking):
    with simulated_gpus(2) as gpus, ovrtx_doubles(version) as doubles:
        device = gpus.devices[1]
        with wp.ScopedStream(device.stream if blocking else gpus.non_blocking_stream(device)):
            rig = g.Rig(doubles, device)
            return frames(renderer, rig, 3)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("blocking", [True, False], ids=["warp_stream", "non_blocking"])
@cases(STREAM_CASES + OTHER_CASES)
def test_the_wrong_renderer_is_caught_and_its_twin_passes(wrong, twin, report, version, blocking):
    with pytest.raises(SimulationError) as caught:
        simulate(wrong, version, blocking)
    message = str(caught.value)
    assert re.search(report, message, re.DOTALL), message
    assert message.count(f"    at {g.__file__}:") == (1 if "Left open" in report else 2)
    assert simulate(twin, version, blocking) == [1, 2, 3]


def stale_frames(renderer):
    """Count stale frames out of five, after a warm-up frame: loading kernels or growing the pool may synchronise."""
    device = wp.get_device("cuda:0")
    with ovrtx_doubles() as doubles, wp.ScopedStream(non_blocking_stream(device), sync_exit=True):
        rig = g.Rig(doubles, device)
        arrived = frames(renderer, rig, 6, between=wp.synchronize)
    return sum(value != frame for frame, value in enumerate(arrived[1:], 2))


@pytest.mark.gpu
@cases(STREAM_CASES)
def test_on_a_real_gpu_the_wrong_renderer_goes_stale_and_its_twin_does_not(wrong, twin, report):
    assert stale_frames(twin) == 0
    with racing_on_purpose():
        assert stale_frames(wrong) > 0
