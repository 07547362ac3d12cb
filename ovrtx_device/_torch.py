"""``on_torch_stream``, which runs Warp's work on torch's current CUDA stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import warp as wp

from ovrtx_device._core.device import adapt, is_warp_device
from ovrtx_device._core.torch_order import stream_for


@contextlib.contextmanager
def on_torch_stream(device: wp.Device) -> Iterator[None]:
    """Use torch's current stream on ``device`` as Warp's, so that the work of both libraries runs in program order.

    Use this for your own kernels. This library's calls are ordered with torch without it. Work in the block runs after
    the work already queued on Warp's previous stream, and before any that is queued there later. Does not block, and
    does nothing on the CPU. Put this ``with`` block around the hand-offs, not inside them.

    Raises:
        TypeError: ``device`` has not been resolved.

    Example:
        >>> import torch, warp as wp
        >>> from ovrtx_device import on_torch_stream, resolve_device
        >>> device = resolve_device("cpu")
        >>> with on_torch_stream(device):
        ...     values = torch.zeros(3, device=str(device))
        ...     wp.from_torch(values).fill_(2.0)
        ...     values.sum().item()
        6.0
    """
    adapter = adapt(device)
    if not is_warp_device(adapter.device) or (before := adapter.current_stream()) is None:
        yield
        return
    import torch

    handle = torch.cuda.current_stream(device.ordinal).cuda_stream
    if handle == (before.cuda_stream or 0):
        yield
        return
    torch_stream = stream_for(adapter, handle)
    try:
        with wp.ScopedStream(torch_stream, sync_enter=False):  # sync_enter=True would skip the default stream
            adapter.current_stream_after(before)
            yield
    finally:
        adapter.current_stream_after(torch_stream)
