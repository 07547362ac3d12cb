"""Dropped bindings are freed, and the library's calls on one stage are serialized by its lock."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device._core.device import adapt
from ovrtx_device._core.lifetimes import run_postponed_clean_ups
from ovrtx_device.stage import StageWriter, read_attribute
from ovrtx_device.stage._shared import shared_state
from tests.stage.scenes import CAMERAS, CUBES, numbers

pytestmark = pytest.mark.ovstage


@pytest.mark.parametrize("ending", ["commit", "pipelined commit", "nothing"])
def test_a_dropped_binding_publishes_its_write_and_is_freed(ending, stage, room, device):
    buffers = []
    for value in range(8):
        with map_attribute_for_warp_writes(room.bind(CUBES, "size", wp.float64), device) as sizes:
            sizes[:1].fill_(float(value))
        buffers.append(weakref.ref(sizes))
        if ending != "nothing":
            room.commit(wait=ending == "commit")
    del sizes
    wp.synchronize_device(device)
    run_postponed_clean_ups(adapt(device))
    assert sum(buffer() is not None for buffer in buffers) == (0 if ending == "commit" else 1)
    room.commit()
    assert numbers(stage, CUBES, "size") == [[7], [3]]


def test_the_failure_of_a_dropped_bindings_write_is_still_raised(doubles, cpu):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, cpu) as writer:
        doubles.fail_next("Stage.write_attribute", RuntimeError("it failed"), on_wait=True)
        write_attribute_from_warp(writer.bind(["/a"], "mass", float), wp.zeros(1, device=cpu), cpu, wait=False)
        writer.bind(["/b"], "mass", float)
        with pytest.raises(RuntimeError, match="it failed"):
            writer.commit()


def test_the_library_does_not_keep_a_stage_alive(cpu):
    import ovstage

    stage = ovstage.Stage("scene")
    with StageWriter(stage, cpu) as writer:
        write_attribute_from_warp(writer.bind(["/a"], "mass", float), wp.zeros(1, device=cpu), cpu)
    alive = weakref.ref(stage)
    stage.destroy()
    del stage, writer
    gc.collect()
    assert alive() is None


def test_every_call_into_ovstage_is_made_with_the_stages_lock(stage, room, device, monkeypatch):
    lock, unlocked, api = shared_state(stage).lock, [], stage._api

    class Checked:
        def __getattr__(self, name):
            unlocked.extend([] if lock._is_owned() else [name])
            return getattr(api, name)

    def publish(writer):
        for value in range(20):
            writer.set(CAMERAS, "focalLength", value)
            writer.bind_poses(CUBES).write(wp.zeros(2, wp.transform, device))
            writer.commit(wait=bool(value % 2))

    def read():
        return [read_attribute(stage, CUBES, "size", device) for _ in range(40)]

    with monkeypatch.context() as patches, StageWriter(stage, device) as other, ThreadPoolExecutor(3) as pool:
        patches.setattr(stage, "_api", Checked())
        jobs = [pool.submit(read), pool.submit(read), pool.submit(publish, other)]
        first, second, _ = (job.result() for job in jobs)
        assert [sizes.numpy().tolist() for sizes in first + second] == [[2, 3]] * 80
        assert unlocked == []
        stage.advance_write_floor(0).wait()  # the control
        assert unlocked


def test_collecting_a_writer_does_not_block_on_a_lock_that_another_thread_holds(stage, device):
    writer, has_lock, may_go = StageWriter(stage, device), threading.Event(), threading.Event()
    writer.commit(wait=False)
    (seal, *_) = writer._frames.pending_operations()

    def hold():
        with shared_state(stage).lock:
            has_lock.set()
            return may_go.wait(60)

    with ThreadPoolExecutor(1) as pool:
        holding = pool.submit(hold)
        has_lock.wait()
        del writer
        gc.collect()
        may_go.set()
    assert holding.result() and not seal.has_run
    run_postponed_clean_ups(adapt(device))
    assert seal.has_run
