"""Launching kernels that were prepared earlier, since preparing one takes the host longer than most take the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.torch_order import make_torch_wait, wait_for_torch
from ovrtx_device._core.warp_internals import has_open_capture

_MOST_LAUNCHES = 256


class Prepared(Protocol):
    def launch(self, addresses: list[int]) -> None:
        """Run on arrays that have the layouts that this was prepared for, and lie at these addresses."""


def launch_prepared(
    adapter: DeviceAdapter, key: object, addresses: list[int], prepare: Callable[[bool], Prepared]
) -> None:
    """Launch what ``prepare`` gave for the layouts in ``key``, on the current stream and in program order with torch.

    ``prepare`` is told whether its launch may keep its arrays alive. One that is remembered must not, or it would keep
    a render output mapped. One that is captured must, because the graph may want to know them.
    """
    kept, is_capturing = adapter.recorded_launches, has_open_capture(adapter.device)
    # It is taken out while it is in use, so that no other thread can point it elsewhere.
    prepared = (None if is_capturing else kept.pop(key, None)) or prepare(is_capturing)
    torch_stream = wait_for_torch(adapter)
    prepared.launch(addresses)
    make_torch_wait(adapter, torch_stream)
    if not is_capturing:
        if len(kept) >= _MOST_LAUNCHES:
            kept.clear()
        kept[key] = prepared
