"""Launching a kernel that was prepared earlier, since preparing one takes the host longer than most take the GPU."""

from __future__ import annotations

from collections.abc import Callable

import warp as wp

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.warp_internals import has_open_capture

_MOST_LAUNCHES = 256


def launch_recorded(adapter: DeviceAdapter, key: object, record: Callable[[bool], wp.Launch | None]) -> None:
    """Launch, on the current stream, what ``record`` gave for this ``key``. ``None`` stands for no work.

    ``record`` is told whether its launch may keep its arrays alive. One that is remembered must not, or it would keep
    a render output mapped. One that is captured must, because the graph may want to know them.
    """
    if has_open_capture(adapter.device):
        launch = record(True)
    else:
        launches = adapter.recorded_launches
        launch = launches.get(key)
        if launch is None:
            if len(launches) >= _MOST_LAUNCHES:
                launches.clear()
            launch = launches[key] = record(False)
    if launch is not None:
        launch.launch()
