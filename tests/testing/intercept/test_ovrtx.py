"""Tests how the checker models the reads, writes and ordering of each ovrtx call. Whole renderers are in gallery.py."""

import contextlib
import gc
import re

import pytest
import warp as wp

from ovrtx_device import stream_handle
from ovrtx_device.testing import ovrtx_doubles
from tests.gpu_support import non_blocking_stream
from tests.testing.checker.machines import story
from tests.testing.doubles.stages import StageRig
from tests.testing.gallery import PRODUCT, Rig


@pytest.fixture
def checked(machine):
    """A renderer on a non-blocking stream. The block must give one finding, with these words, or else none."""

    @contextlib.contextmanager
    def checked(words=None, kind="race", version="0.5"):
        with ovrtx_doubles(version) as doubles, machine.checked(*[kind] * bool(words)) as report:
            rig = Rig(doubles, machine.device)
            with wp.ScopedStream(non_blocking_stream(machine.device), sync_exit=True):
                yield rig
                wp.synchronize()
        assert not words or re.search(words, story(report), re.DOTALL), story(report)

    return checked


def write_async(rig, **fence):
    return rig.binding.write_async(
        rig.buffer, data_access=rig.ASYNC, **(fence or {"cuda_stream": stream_handle(rig.device)})
    )


@pytest.mark.parametrize("call", ["binding", "write_attribute", "write_array_attribute", "write_attribute_async"])
@pytest.mark.parametrize("fence", ["cuda_stream", "cuda_event", None])
def test_every_kind_of_write_needs_a_fence(checked, call, fence):
    with checked(None if fence else "ovrtx's write of '(omni:xform|weights)'", "default-stream-order") as rig:
        weights = wp.ones(3)
        rig.move(rig.buffer, 1)
        event, mode = rig.device.stream.record_event(), rig.doubles.ovrtx.PrimMode.CREATE_NEW
        handles = {"cuda_stream": stream_handle(rig.device), "cuda_event": event.cuda_event}
        options = {"data_access": rig.ASYNC, **({fence: handles[fence]} if fence else {})}
        if call == "binding":
            rig.binding.write(rig.buffer, **options)
        elif call == "write_array_attribute":
            rig.renderer.write_array_attribute(["/Ball"], "weights", [weights], prim_mode=mode, **options)
        elif operation := getattr(rig.renderer, call)(["/Ball"], "omni:xform", rig.buffer, **options):
            operation.wait()
        rig.move(rig.buffer, 2)
        wp.synchronize()


def test_the_dlpack_export_orders_the_stream_that_is_passed_to_a_write(checked):
    with checked() as rig:
        rig.move(rig.buffer, 1)
        write_async(rig, cuda_stream=rig.side_stream.cuda_stream).wait()


@pytest.mark.parametrize(
    ("wait", "words"),
    [
        ("a step", None),
        ("a later operation", None),
        ("an earlier operation", "Wait for the operation"),
        ("a poll that times out", "Wait for the operation"),
        ("the image of an earlier step", "Wait for the operation"),
    ],
)
def test_a_wait_covers_the_operations_before_it(checked, wait, words):
    with checked(words) as rig:
        color = rig.render()
        earlier, operation = rig.renderer.reset_async(), write_async(rig)
        step = rig.renderer.step_async({PRODUCT}, 0.1)
        if wait == "the image of an earlier step":
            with color.map(device=rig.CUDA, sync_stream=0) as mapped:
                mapped.wait()
            del mapped
        else:
            {
                "a step": rig.render,
                "a later operation": step.wait,
                "an earlier operation": earlier.wait,
                "a poll that times out": lambda: step.wait(0),
            }[wait]()
        rig.move(rig.buffer, 2)
        earlier.wait(), operation.wait(), step.wait().fetch()


@pytest.mark.parametrize(
    ("waits_for_the_image", "words"), [(True, None), (False, "refill on the stream that was given")]
)
def test_another_stream_may_refill_a_writes_source_after_a_wait_for_the_image(checked, waits_for_the_image, words):
    with checked(words) as rig:
        write_async(rig).wait()
        with rig.render().map(device=rig.CUDA, sync_stream=0) as mapped:
            if waits_for_the_image:
                mapped.wait()
        del mapped
        with wp.ScopedStream(rig.side_stream, sync_enter=False):
            rig.move(rig.buffer, 2)


@pytest.mark.parametrize(("fenced", "words"), [(True, None), (False, "ovrtx's read of 'omni:xform'")])
def test_a_read_into_the_callers_array_writes_it(checked, fenced, words):
    with checked(words, "default-stream-order") as rig:
        write_async(rig).wait()
        copy = wp.clone(rig.buffer)
        rig.renderer.read_attribute(
            "omni:xform", ["/Ball"], dest=rig.buffer, cuda_stream=stream_handle(rig.device) if fenced else None
        )
        wp.copy(copy, rig.buffer)
        wp.synchronize()


@pytest.mark.parametrize("version", ["0.4", "0.7"])
@pytest.mark.parametrize("end", ["unmap_attribute", "unmap_async", "event", "no fence"])
def test_every_way_to_unmap_an_attribute_needs_a_fence(checked, version, end):
    with checked("the mapping of 'omni:xform'.*ovrtx's commit" * (end == "no fence"), version=version) as rig:
        mapping = rig.renderer.map_attribute(["/Ball"], "omni:xform", "float64", (4, 4), device=rig.CUDA)
        rig.fill(mapping)
        event, stream = rig.device.stream.record_event(), stream_handle(rig.device)
        with pytest.raises(ValueError, match="not both"):
            mapping.unmap(event.cuda_event, stream)
        rig.fill(mapping)
        event = rig.device.stream.record_event()
        {
            "unmap_attribute": lambda: rig.renderer.unmap_attribute(mapping, stream=stream),
            "unmap_async": lambda: mapping.unmap_async(stream=stream).wait(),
            "event": lambda: mapping.unmap(event.cuda_event),
            "no fence": lambda: rig.renderer.unmap_attribute(mapping),
        }[end]()
        wp.synchronize()


def test_a_mapping_that_is_dropped_is_committed_with_no_fence(machine):
    with ovrtx_doubles() as doubles, machine.checked("race", "left-open") as report:
        rig = Rig(doubles, machine.device)
        with wp.ScopedStream(rig.side_stream, sync_exit=True):
            rig.fill(rig.map())
            rig.view = None
            gc.collect()
    assert "ovrtx's commit at unmap(event=None, stream=None)" in story(report)


@pytest.mark.parametrize(
    ("wait", "words"),
    [
        ("wait_on", None),
        ("wait_event", None),
        ("wait_on the default stream", "ovrtx's render"),
        ("no sync_stream", r"map\(sync_stream=None\)"),
    ],
)
@pytest.mark.parametrize("version", ["0.4", "0.7"])
def test_reading_an_image_needs_a_wait_on_the_reading_stream(checked, wait, words, version):
    with checked(words, version=version) as rig:
        mapped = rig.render().map(device=rig.CUDA, sync_stream=None if wait == "no sync_stream" else 0)
        if wait == "wait_event":
            rig.device.stream.wait_event(wp.Event(rig.device, cuda_event=mapped.wait_event))
        elif wait != "no sync_stream":
            mapped.wait_on(stream_handle(rig.device) if wait == "wait_on" else 0)
        rig.read(mapped)
        mapped.unmap(stream=stream_handle(rig.device))
        del mapped


@pytest.mark.parametrize(("sync_stream", "words"), [(None, None), (0, r"map\(sync_stream=0\)")])
def test_the_default_stream_waits_for_the_image_unless_sync_stream_is_zero(checked, sync_stream, words):
    with checked(words) as rig, wp.ScopedStream(rig.default_stream):
        mapped = rig.render().map(device=rig.CUDA, sync_stream=sync_stream)
        rig.read(mapped)
        mapped.unmap(stream=1)
        del mapped


def test_using_a_released_image_through_its_raw_address_is_reported(checked):
    with checked("Used after it was released: the mapping of /Render", "used-after-end") as rig:
        with rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device)) as mapped:
            bare = wp.array(ptr=wp.from_dlpack(mapped).ptr, shape=rig.image.shape, dtype=wp.uint8)
        del mapped
        wp.synchronize()
        wp.copy(rig.image, bare)


@pytest.mark.parametrize(("fence", "words"), [("stream", None), ("event", "ovrtx's reuse.*record it after the work")])
def test_an_image_is_released_when_its_last_view_is_collected(checked, fence, words):
    with checked(words) as rig:
        mapped = rig.render().map(device=rig.CUDA, sync_stream=stream_handle(rig.device))
        view, event = wp.from_dlpack(mapped), rig.device.stream.record_event()
        mapped.unmap(**{fence: stream_handle(rig.device) if fence == "stream" else event.cuda_event})
        mapped.unmap()  # the first call wins
        del mapped
        wp.copy(rig.image, view)
        del view


def test_a_hand_off_is_counted_once_whatever_the_double_does_inside(machine):
    with ovrtx_doubles() as doubles:
        rig = Rig(doubles, machine.device)
        with machine.checked() as report:
            rig.binding.write(rig.buffer, data_access=rig.ASYNC, cuda_stream=stream_handle(rig.device))
            rig.renderer.step({PRODUCT}, 0.1)
    assert report.watched["ovstage and ovrtx accesses"] == 1
    assert not [what for what, count in report.watched.items() if count and re.search("launch|cop|fill", what)]


@pytest.mark.parametrize(("fenced", "kinds"), [(True, ()), (False, ("default-stream-order",))])
def test_ovstage_writes_are_checked_inside_ovrtx_doubles(machine, fenced, kinds):
    with machine.checked(*kinds), ovrtx_doubles() as doubles, StageRig(doubles.ovstage, machine.device) as rig:
        rig.buffer.fill_(1)
        (rig.fenced_write if fenced else rig.write)(rig.buffer).wait()
