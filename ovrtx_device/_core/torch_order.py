"""Orders Warp's current stream with torch's, so that their work runs in program order. Never imports torch.

Every call is ordered with torch's stream, even if it is given only Warp arrays, because a Warp array does not show
whether torch has a view of it.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import warp as wp

from ovrtx_device._core.device import DeviceAdapter, adapt
from ovrtx_device._core.dlpack_types import numpy_type
from ovrtx_device._core.warp_internals import has_open_capture, owner_of, scalar_type_of, tensor_of


def current_handle(ordinal: int) -> int | None:
    """The handle of torch's current stream on a GPU, or ``None`` until torch has started CUDA."""
    try:
        torch: Any = sys.modules["torch"]
        has_started = torch.cuda.is_initialized() is True
    except (KeyError, AttributeError):  # torch is absent, or another thread is still importing it
        return None
    # This is what Triton calls. torch.cuda.current_stream takes twenty times as long.
    return torch._C._cuda_getCurrentRawStream(ordinal) if has_started else None


def stream_for(adapter: DeviceAdapter, handle: int) -> wp.Stream:
    """Wrap a torch stream as a ``wp.Stream``, cached forever: freeing a wrapper unregisters the stream from Warp."""
    if handle not in adapter.torch_streams:
        adapter.torch_streams[handle] = wp.Stream(adapter.device, cuda_stream=handle)
    return adapter.torch_streams[handle]


def unordered_torch_stream(adapter: DeviceAdapter, *, for_fence: bool = False) -> wp.Stream | None:
    """Torch's current stream, or ``None`` if it needs no explicit ordering with Warp's.

    A blocking stream waits for the default stream only when it is given new work. Pass ``for_fence`` if the handle of
    Warp's stream is about to be used as a fence without new work. An event is then recorded on that stream, which makes
    it wait.
    """
    if not adapter.has_real_streams or (handle := current_handle(adapter.device.ordinal)) is None:
        return None
    warp_stream = adapter.device.stream
    if handle == (warp_stream.cuda_stream or 0) or has_open_capture(adapter.device):
        return None
    if handle == 0 and warp_stream.is_blocking:
        if for_fence:
            warp_stream.record_event(warp_stream.cached_event)
        return None
    return stream_for(adapter, handle)


def begin_ordered_call(adapter: DeviceAdapter) -> tuple[wp.Stream | None, wp.Stream | None]:
    """Check that a hand-off may happen now. Returns Warp's current stream, and torch's if it has to be joined."""
    stream = adapter.begin_hand_off()
    if (torch_stream := unordered_torch_stream(adapter)) is not None:
        require_no_capture(adapter, torch_stream)
    adapter.raise_bad_index()
    return stream, torch_stream


def require_no_capture(adapter: DeviceAdapter, torch_stream: wp.Stream) -> None:
    """Raise if torch is capturing on its stream, because waiting for it would add Warp's stream to the capture."""
    if torch_stream.cuda_stream and torch_stream.is_capturing:
        adapter.refuse_during_capture()


def wait_for_torch(adapter: DeviceAdapter, *, for_fence: bool = False) -> wp.Stream | None:
    """Make Warp's current stream wait for torch's. Pass the result to ``make_torch_wait`` after queueing the work."""
    torch_stream = unordered_torch_stream(adapter, for_fence=for_fence)
    if torch_stream is not None:
        adapter.make_wait(adapter.device.stream, torch_stream)
    return torch_stream


def make_torch_wait(adapter: DeviceAdapter, torch_stream: wp.Stream | None) -> None:
    if torch_stream is not None:
        adapter.make_wait(torch_stream, adapter.device.stream)


def join_torch(adapter: DeviceAdapter, torch_stream: wp.Stream | None) -> None:
    """At the start of a block: make Warp's current stream and torch's wait for each other."""
    if torch_stream is not None:
        warp_stream = adapter.device.stream
        adapter.make_wait(torch_stream, warp_stream)
        adapter.make_wait(warp_stream, torch_stream)


def rejoin_torch(adapter: DeviceAdapter, entered: wp.Stream | None, *, for_fence: bool) -> None:
    """At the end of a block: ``join_torch`` with torch's current stream, and with the one from the block's start."""
    torch_stream = unordered_torch_stream(adapter, for_fence=for_fence)
    if entered is not None and entered is not torch_stream and not has_open_capture(adapter.device):
        join_torch(adapter, entered)
    if torch_stream is not None:
        join_torch(adapter, torch_stream)


def torch_on_warps_stream(adapter: DeviceAdapter) -> contextlib.AbstractContextManager[Any]:
    """A scope in which torch uses Warp's current stream. The caller orders the two streams before and after it."""
    if unordered_torch_stream(adapter) is None:
        return contextlib.nullcontext()
    cuda, ordinal, handle = sys.modules["torch"].cuda, adapter.device.ordinal, adapter.device.stream.cuda_stream
    return cuda.stream(cuda.ExternalStream(handle, ordinal) if handle else cuda.default_stream(ordinal))  # type: ignore[no-any-return]


def is_tensor(value: object) -> bool:
    return getattr(sys.modules.get("torch"), "Tensor", None) in type(value).__mro__


def note_write(adapter: DeviceAdapter, written: Any) -> None:
    """If ``written`` is a torch tensor or a Warp view of one, increment its version so that autograd sees the write."""
    while isinstance(written, wp.array):
        written = owner_of(written) if (tensor := tensor_of(written)) is None else tensor
    if written is not None and is_tensor(written) and not written.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(written)
        if adapter.tensors_written is not None:
            adapter.tensors_written.append(written)


def to_numpy(array: wp.array) -> Any:
    """Copy a caller's array to the host. Blocks until the work on Warp's and torch's current streams is done."""
    numpy_type(scalar_type_of(array.dtype) or array.dtype)  # raises for a type that NumPy lacks
    wait_for_torch(adapter := adapt(array.device))
    adapter.wait_for_stream(adapter.current_stream())
    return array.numpy()
