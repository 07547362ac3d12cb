"""Test the threading rule: any thread may write, each binding allows one open block, and a rejection loses no data."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.stage import StageWriter
from tests.support import PATHS, bind_xforms, fill, frame, held, make_renderer, xforms_in

HUNG = 60  # seconds, after which a deadlock fails the test


def start(call, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@pytest.mark.ovstage
def test_another_thread_is_refused_while_a_block_is_open_and_nothing_is_lost(stage, device):
    with StageWriter(stage, device) as writer:
        binding, data = writer.bind(PATHS, "omni:xform", wp.mat44d), wp.zeros(3, wp.mat44d)
        with map_attribute_for_warp_writes(binding, device) as out:
            fill(out, 1)
            calls = [(frame, binding, device, 2), (write_attribute_from_warp, binding, data, device)]
            for call in (*calls, (writer.commit,), (writer.flush,)):
                with pytest.raises(RuntimeError, match="another thread"):
                    start(*call).result(HUNG)
        assert start(writer.commit).result(HUNG) == 1
    assert (np.array(held(stage, PATHS, "omni:xform")) == 1).all()


def test_another_thread_may_write_and_may_close_a_binding_whose_block_is_open(device):
    renderer = make_renderer(device)
    binding = BufferedBinding(bind_xforms(renderer), device, count=3)
    start(frame, binding, device, 1).result(HUNG)
    with pytest.raises(RuntimeError, match="closed"), map_attribute_for_warp_writes(binding, device) as out:
        start(binding.close).result(HUNG)
        fill(out, 2)
    assert (xforms_in(renderer) == 1).all()
    renderer.destroy()


@pytest.mark.ovstage
@pytest.mark.parametrize("shared", [False, True], ids=["a binding each", "one binding"])
def test_threads_that_race_to_write_and_commit_lose_no_frame(shared, stage, device):
    names, ordinals, written = ["a", "a", "a"] if shared else ["a", "b", "c"], [], {}
    fill(wp.zeros(1, wp.mat44d), 0)  # Warp loads the kernel before the race

    def work(name, first):
        for value in range(first, first + 200):
            try:
                with map_attribute_for_warp_writes(bindings[name], device) as out:
                    fill(out, value)
                    written[name] = value
                ordinals.append(writer.commit(wait=value % 3 == 0))
            except RuntimeError as error:
                assert "another thread" in str(error)

    with StageWriter(stage, device) as writer:
        bindings = {name: writer.bind(PATHS, name, wp.mat44d) for name in set(names)}
        for future in [start(work, name, 1000 * index) for index, name in enumerate(names)]:
            future.result(HUNG)
        ordinals.append(writer.commit())
    assert sorted(ordinals) == list(range(1, len(ordinals) + 1))
    assert {name: set(np.ravel(held(stage, PATHS, name))) for name in written} == {n: {v} for n, v in written.items()}


def test_one_thread_per_gpu_can_write_and_commit_concurrently(simulated, doubles):
    def work(binding, writer, device):
        for value in range(1, 21):
            frame(binding, device, value + device.ordinal)
            writer.commit(wait=False)
        writer.close()

    stages, jobs = [doubles.ovstage.Stage(device.alias) for device in simulated.devices], []
    for stage, device in zip(stages, simulated.devices, strict=True):
        fill(wp.zeros(1, wp.mat44d, device), 0)
        writer = StageWriter(stage, device)
        jobs.append((work, writer.bind(PATHS, "omni:xform", wp.mat44d), writer, device))
    for future in [start(*job) for job in jobs]:
        future.result(HUNG)
    assert [set(np.ravel(held(stage, PATHS, "omni:xform"))) for stage in stages] == [{20}, {21}]
