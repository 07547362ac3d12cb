"""Tests ``StageWork`` directly on memory layouts that occur on a real GPU, but not on a simulated one."""

from types import SimpleNamespace

import pytest

from ovrtx_device.testing import SimulationError
from ovrtx_device.testing._ordering.accesses import View
from ovrtx_device.testing._ordering.hand_offs import Fence, GpuMemory
from ovrtx_device.testing._ordering.ovstage_calls import Placement, StageWork, Write
from ovrtx_device.testing._ordering.tracker import Tracker


@pytest.fixture
def tracker():
    return Tracker(1)


@pytest.fixture
def work(tracker):
    return StageWork(SimpleNamespace(tracker=tracker, adopt=tracker.allocated))


def reading(*addresses):
    return [Write("v", [GpuMemory(0, View.of_bytes(address, 256)) for address in addresses], Fence(), is_array=True)]


def test_rows_in_adjacent_allocations_are_each_in_bounds(tracker, work):
    buffers = [tracker.allocated(address, 256, 0) for address in (256, 512)]
    work.write(1, 1, reading(256, 512), None)
    assert not any(map(tracker.is_idle, buffers))


def test_a_column_that_two_reads_share_is_valid_until_both_are_released(work):
    memory = reading(256)[0].sources
    for _ in range(2):
        work.lend_read_group("v", memory, Placement(0, False, 0, 0))
    work.release_read_group(memory)
    work.check_sources(reading(256))
    work.release_read_group(memory)
    with pytest.raises(SimulationError, match="Used after it was released"):
        work.check_sources(reading(256))
