"""Running Warp on torch's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import warp as wp

from ovrtx_device._device import current_stream, is_real, require_resolved, state_of, stream_after


@contextlib.contextmanager
def on_torch_stream(device: wp.Device) -> Iterator[None]:
    """Make torch's current stream on ``device`` Warp's too, so that both libraries' work runs in program order.

    The block comes after what Warp's stream had queued, and before what it gets next. Does not block. On the CPU it
    does nothing. Put it outside the hand-offs.
    """
    require_resolved(device)
    if not is_real(device) or (before := current_stream(device)) is None:
        yield
        return
    import torch

    handle = torch.cuda.current_stream(device.ordinal).cuda_stream
    if handle == (before.cuda_stream or 0):
        yield
        return
    # Never dropped: collecting a wrapper makes Warp forget the stream. Torch has a fixed pool of them.
    wrappers: dict[int, wp.Stream] = state_of(device, "_torch_streams", dict)
    if handle not in wrappers:
        wrappers[handle] = wp.Stream(device, cuda_stream=handle)
    try:
        with wp.ScopedStream(wrappers[handle], sync_enter=False):  # its own sync skips the default stream
            stream_after(device, before)
            yield
    finally:
        stream_after(device, wrappers[handle])
