"""Running Warp on torch's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import warp as wp

from ovrtx_device._core.device import adapt, is_warp_device
from ovrtx_device._core.torch_order import stream_for


@contextlib.contextmanager
def on_torch_stream(device: wp.Device) -> Iterator[None]:
    """Make torch's current stream on ``device`` Warp's too, so that both libraries' work runs in program order.

    This is for your own kernels: this library's calls are in program order with torch without it. The block comes
    after what Warp's stream had queued, and before what it gets next. Does not block. On the CPU it does nothing. Put
    it outside the hand-offs.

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
    theirs = stream_for(adapter, handle)
    try:
        with wp.ScopedStream(theirs, sync_enter=False):  # its own sync skips the default stream
            adapter.current_stream_after(before)
            yield
    finally:
        adapter.current_stream_after(theirs)
