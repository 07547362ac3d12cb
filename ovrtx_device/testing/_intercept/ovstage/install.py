"""Installs all of the ovstage wrappers for ``ovrtx_doubles``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ovrtx_device.testing._intercept.ovstage.committed import CommittedCopies, CommittedValues
from ovrtx_device.testing._intercept.ovstage.hierarchy_models import compute_on_the_cpu
from ovrtx_device.testing._intercept.ovstage.history import Stages
from ovrtx_device.testing._intercept.ovstage.recording import StageRecording
from ovrtx_device.testing._intercept.ovstage.transport import HostTransport
from ovrtx_device.testing._intercept.ovstage.watching import watch_ovstage
from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._simulation.running import running_driver


@contextlib.contextmanager
def intercept_ovstage(ovstage: Any, stages: Stages, copies: CommittedCopies) -> Iterator[CommittedValues]:
    """Log ovstage's calls, and let it work with simulated GPUs. On real GPUs, the checker installs its own watcher."""
    recording, committed = StageRecording(ovstage, stages), CommittedValues(ovstage, stages, copies)
    with Patches() as patches:
        recording.install(patches)
        committed.install(patches)
        watch_ovstage(patches, ovstage, running_driver)
        HostTransport(ovstage).install(patches)
        compute_on_the_cpu(patches, ovstage, stages)
        yield committed
        recording.warn_of_leaks()
