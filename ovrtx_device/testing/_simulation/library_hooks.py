"""Patches ovrtx_device to detect stale graph replays, and writes to a binding's array after its block has ended.

The checks are patched in from here because the library itself does not depend on the simulation.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

from ovrtx_device._core import torch_order
from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.ring import Ring
from ovrtx_device.graphs._captured import _Captured
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.graphs import Graph, Node
from ovrtx_device.testing._simulation.running import running_driver

_FIX_STALE = (
    "Pass what changes as an argument of the call, or keep it in an array that you refill. A graph keeps every "
    "pointer and number that it was captured with, and the changed value is stored where changes are not detected."
)


def wrap_library(driver: SimulatedDriver, patch: Callable[..., None]) -> None:
    end_fill, replay = Ring._end_fill, _Captured._replay

    def end_fill_and_lock(ring: Ring, slot: Any, torch_stream: wp.Stream | None) -> None:
        end_fill(ring, slot, torch_stream)
        ring_ref, slot_id = weakref.ref(ring), id(slot)

        def may_write() -> bool:
            owner = ring_ref()
            if owner is None or not owner._slots:  # the binding was collected or closed, so writes are allowed
                return True
            return owner.is_mapped and id(owner._slots[owner._turn]) == slot_id

        driver.memory.allow_writes_only_while(slot.memory.ptr or 0, may_write)

    def check_and_replay(captured: Any, recording: Any, array: wp.array, arguments: tuple[Any, ...]) -> None:
        # A test may have mocked the capture.
        is_ours = running_driver() is driver and captured._device.is_cuda
        if is_ours and isinstance(recording.graph, wp.Graph) and recording.graph.graph_exec:
            target = array if recording.staging is None else recording.staging
            graph = driver.graphs[recording.graph.graph.value]
            _require_fresh(driver, graph, lambda: captured._function(target, *arguments))
        replay(captured, recording, array, arguments)

    patch(torch_order, current_handle=lambda ordinal: 0 if driver.has_torch_tensors else None)
    patch(torch_order, torch_on_warps_stream=_on_torchs_stream)
    patch(Ring, _end_fill=end_fill_and_lock)
    patch(_Captured, _replay=check_and_replay)


@contextlib.contextmanager
def _on_torchs_stream(adapter: DeviceAdapter) -> Iterator[None]:
    """Run Warp on torch's stream, not the reverse, because simulated tensors can use only the default stream."""
    torchs_stream = torch_order.unordered_torch_stream(adapter)
    torch_order.make_torch_wait(adapter, torchs_stream)
    with wp.ScopedStream(torchs_stream, sync_enter=False):
        yield
    adapter.current_stream_after(torchs_stream)


def _require_fresh(driver: SimulatedDriver, graph: Graph, function: Callable[[], object]) -> None:
    """Capture ``function`` again, and report where that differs from ``graph``."""
    device = wp.get_cuda_device(graph.gpu)
    with (
        driver.reusing_memory_of(graph),
        wp.ScopedDevice(device),
        wp.ScopedStream(wp.Stream(device), sync_enter=False),
        wp.ScopedCapture(device) as capture,
    ):
        function()
    fresh = driver.graphs[capture.graph.graph.value]
    captured = (node for node in graph.walk() if node not in driver.retargeted)
    for old, new in itertools.zip_longest(captured, fresh.walk()):
        if difference := _difference(old, new):
            steps = [(what, node.site) for what, node in (("captured", old), ("would now come from", new)) if node]
            headline = f"Stale replay: {difference}."
            driver.tracker.findings.found(headline, *steps, ("replayed", user_site()), fix=_FIX_STALE)
            return


def _difference(old: Node | None, new: Node | None) -> str | None:
    if old is None or new is None or old.work.name != new.work.name:
        had, has = (node.work.name if node else "nothing more" for node in (old, new))
        return f"the graph has {had} where its function would now queue {has}"
    before, now = old.work.frozen(), new.work.frozen()
    changed = next((what for what in before if before[what] != now.get(what)), None)
    return changed and f"in {old.work.name}, {changed} has changed since the capture"
