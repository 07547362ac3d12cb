"""All that ``ovrtx_doubles`` puts round ovstage. It is the same for the real library and for its double."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.ovstage.committed import CommittedValues
from ovrtx_device.testing._doubles.ovstage.hierarchy_models import compute_on_the_cpu
from ovrtx_device.testing._doubles.ovstage.recording import StageRecording
from ovrtx_device.testing._doubles.ovstage.transport import HostTransport
from ovrtx_device.testing._layer.ovstage import watch_ovstage
from ovrtx_device.testing._layer.patching import Patches
from ovrtx_device.testing._ordering.clocks import Clock, Event, Stream
from ovrtx_device.testing._ordering.tracker import Tracker
from ovrtx_device.testing._ordering.watcher import running_watcher
from ovrtx_device.testing._simulation.api import running_driver
from ovrtx_device.testing._simulation.driver import SimulatedDriver


@dataclass(frozen=True)
class SimulationWatcher:
    """The running simulation, as the description of ovstage's calls needs it."""

    driver: SimulatedDriver

    @property
    def tracker(self) -> Tracker:
        return self.driver.tracker

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        return self.driver.stream(handle, gpu)

    def event(self, handle: int) -> Event:
        return self.driver.event(handle)

    def host_wait(self, clock: Clock) -> None:
        self.driver.finish(Event(0, clock))

    def adopt(self, address: int, size: int, gpu: int | None) -> None:
        """The simulation has allocated it, and knows it already."""

    def library_call(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def guarded(self) -> AbstractContextManager[object]:
        return self.driver.lock


def _simulation_watcher() -> SimulationWatcher | None:
    driver = running_driver()
    return SimulationWatcher(driver) if driver else None


@contextlib.contextmanager
def stage_layer(ovstage: Any, state: record.Record) -> Iterator[CommittedValues]:
    recording, committed = StageRecording(ovstage, state), CommittedValues(ovstage, state)
    with Patches() as patches:
        recording.install(patches)
        committed.install(patches)
        watch_ovstage(patches, ovstage, _simulation_watcher)
        HostTransport(ovstage, lambda: running_driver() or not state.real_ovstage).install(patches)
        if state.real_ovstage:
            compute_on_the_cpu(patches, ovstage, state.stages)
        else:  # the checker finds real ovstage by itself
            watch_ovstage(patches, ovstage, running_watcher)
        yield committed
        recording.warn_of_leaks()
