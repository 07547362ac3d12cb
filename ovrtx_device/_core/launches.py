"""Caches prepared kernel launches, because preparing a launch takes longer than running most kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.torch_order import make_torch_wait, wait_for_torch
from ovrtx_device._core.warp_internals import has_open_capture

_MAX_LAUNCHES = 256


class Prepared(Protocol):
    def launch(self, addresses: list[int]) -> None:
        """Launch on the arrays at these addresses, which must have the layouts that this was prepared for."""


def launch_prepared(
    adapter: DeviceAdapter, key: object, addresses: list[int], prepare: Callable[[bool], Prepared]
) -> None:
    """Run the launch cached under ``key``, or a new one from ``prepare``, on the current stream and ordered with torch.

    ``key`` describes the arrays' layouts. The argument of ``prepare`` says whether the launch should keep its arrays
    alive. A cached launch must not, or it would keep a render output mapped. A captured launch must, because the graph
    may need to identify its arrays.
    """
    kept, is_capturing = adapter.recorded_launches, has_open_capture(adapter.device)
    # Remove the launch from the cache while it is in use, so that no other thread can change its addresses.
    prepared = (None if is_capturing else kept.pop(key, None)) or prepare(is_capturing)
    torch_stream = wait_for_torch(adapter)
    prepared.launch(addresses)
    make_torch_wait(adapter, torch_stream)
    if not is_capturing:
        if len(kept) >= _MAX_LAUNCHES:
            kept.clear()
        kept[key] = prepared
