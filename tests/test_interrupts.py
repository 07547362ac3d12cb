"""Ctrl-C at any line leaves the stage and the device usable, and a program that dies in a capture exits."""

import contextlib
import itertools
import signal
import sys

import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, map_render_var_for_warp_reads
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device.graphs import CapturedFill
from ovrtx_device.stage import StageWriter, read_attribute
from tests.processes import python, story
from tests.stage.scenes import load

FINALIZERS = ("__del__", "remove", "_remove", "<genexpr>", "_dlpack_capsule_deleter")


@pytest.fixture(autouse=True)
def usual_handler():
    """A test that runs in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interruptions(action, stride=1):
    """Run ``action`` repeatedly, sending Ctrl-C at a later function call each time. Yields each error."""
    for moment in itertools.count(0, stride):
        calls = itertools.count()

        def count(frame, event, argument, calls=calls, moment=moment):
            is_finalizer = any(each.f_code.co_name in FINALIZERS for each in frames_from(frame))
            if not is_finalizer and next(calls) == moment:  # Python drops a finalizer's exceptions
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

        try:
            sys.settrace(count)
            action()
        except KeyboardInterrupt as error:
            sys.settrace(None)
            yield error
        else:
            sys.settrace(None)
            assert next(calls) <= moment, "Ctrl-C was lost."
            assert moment > 2
            return
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, signal.default_int_handler)


def frames_from(frame):
    while frame is not None and frame.f_code.co_name != "interruptions":
        yield frame
        frame = frame.f_back


def block(binding, device):
    with map_attribute_for_warp_writes(binding, device) as values:
        values.fill_(1.0)


ACTIONS = {
    "bind": lambda stage, writer, kept, cpu: writer.bind(["/a", "/b"], "size", wp.float64),
    "bind_poses": lambda stage, writer, kept, cpu: writer.bind_poses(["/a"]),
    "read_attribute": lambda stage, writer, kept, cpu: read_attribute(stage, ["/a", "/b"], "size", cpu),
    "set": lambda stage, writer, kept, cpu: writer.set(["/b", "/a"], "size", 2.0),
    "a block that reads the stage": lambda stage, writer, kept, cpu: block(kept, cpu),
}


@pytest.mark.ovstage
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # an interrupted write may lose its operation
@pytest.mark.parametrize("action", ACTIONS)
def test_the_stage_can_be_written_after_ctrl_c_even_while_the_error_is_kept(action, cpu):
    import ovstage

    with ovstage.Stage("scene") as stage, StageWriter(stage, cpu) as writer:
        load(stage, writer, '#usda 1.0\ndef Cube "a" {\n}\ndef Cube "b" {\n}')
        kept, errors = writer.bind(["/a"], "size", wp.float64), []
        for error in interruptions(lambda: ACTIONS[action](stage, writer, kept, cpu), 1 if "block" in action else 5):
            errors.append(error)
            writer.set(["/a", "/b"], "size", float(len(errors)))
            writer.set(["/a"], "omni:xform", wp.mat44d())
            writer.commit()
        writer.commit()
        assert read_attribute(stage, ["/b"], "size", cpu).numpy()[0] in (2, len(errors))


@pytest.mark.parametrize("kind", ["attribute", "render output"])
def test_a_raw_mapping_is_unmapped_when_ctrl_c_arrives_as_its_block_ends(kind, cpu, mocker):
    mapping = mocker.Mock(spec=["tensor", "unmap"], tensor=wp.zeros(2, device=cpu))
    mocker.patch("ovrtx_device._reads._select", return_value=[mapping.tensor])
    enter = map_attribute_for_warp_writes if kind == "attribute" else map_render_var_for_warp_reads

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept, enter(mocker.Mock(spec=["map"], map=lambda **_: mapping), cpu):
        sys.settrace(interrupt)  # which Python calls as __exit__ starts, and then removes
    mapping.unmap.assert_called_once_with()
    assert kept.traceback


def test_a_block_can_be_entered_manually_or_with_an_exit_stack(cpu, mocker):
    mapping = mocker.Mock(spec=["tensor", "unmap"], tensor=wp.zeros(2, device=cpu))
    binding = mocker.Mock(spec=["map"], map=lambda **_: mapping)
    by_hand = map_attribute_for_warp_writes(binding, cpu)
    assert hasattr(by_hand, "__exit__") and by_hand.__enter__() is mapping.tensor and hasattr(by_hand, "__exit__")
    with contextlib.ExitStack() as stack:
        stack.enter_context(map_attribute_for_warp_writes(binding, cpu))
        mapping.unmap.assert_not_called()
    by_hand.__exit__(None, None, None)
    assert mapping.unmap.call_count == 2


@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_ctrl_c_does_not_leave_the_device_capturing(device):
    out, values, numpy = wp.zeros(4), itertools.count(1.0), wp.array.numpy
    stream = device.stream if device.is_cuda else None

    def capture():
        with CapturedFill(lambda out, value: out.fill_(value), device, stable=True) as fill:
            fill(out, next(values))

    capture()
    for _ in interruptions(capture, 3):
        assert not device.is_capturing and wp.array.numpy is numpy
        assert (device.stream if device.is_cuda else None) is stream
    assert out.numpy()[0] == next(values) - 1


def test_signals_are_deferred_to_the_end_of_the_block_except_in_the_users_code():
    steps = []
    with pytest.raises(KeyboardInterrupt), HeldInterrupts():
        signal.raise_signal(signal.SIGINT)
        steps.append("the rest of the block")
    with pytest.raises(KeyboardInterrupt), HeldInterrupts() as interrupts:
        try:
            interrupts.call_interruptibly(lambda: (signal.raise_signal(signal.SIGINT), steps.append("too late")))
        finally:
            signal.raise_signal(signal.SIGINT)
            steps.append("the clean-up")
    assert steps == ["the rest of the block", "the clean-up"]


def test_a_native_signal_handler_stays_installed():
    program = """
import faulthandler, signal
from ovrtx_device._core.interrupts import HeldInterrupts
signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
faulthandler.register(signal.SIGUSR1, chain=True)
with HeldInterrupts():
    pass
signal.raise_signal(signal.SIGUSR1)
"""
    done = python("-c", program)
    assert "Python's" in done.stdout and "most recent call first" in done.stderr, story(done)


@pytest.mark.ovstage
def test_a_program_that_dies_in_a_capture_exits(device):
    program = f"""
import faulthandler, ovstage, warp as wp
from ovrtx_device import resolve_device, write_attribute_from_warp
from ovrtx_device.stage import StageWriter
faulthandler.dump_traceback_later(120, exit=True)
device = resolve_device("{device}")
stage = ovstage.Stage("scene")
writer = StageWriter(stage, device)
write_attribute_from_warp(kept := writer.bind(["/a"], "mass", float), wp.zeros(1, device=device), device)
wp.capture_begin(device)
raise KeyError("a mistake")
"""
    done = python("-c", program)
    assert done.returncode == 1 and done.stderr.strip().endswith("KeyError: 'a mistake'"), story(done)
