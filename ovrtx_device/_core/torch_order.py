"""Program order with torch, which has a current stream of its own. Nothing here imports torch.

A call joins torch's stream whichever arrays it is given, since a Warp array does not show that torch has a view of it.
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
    """One of torch's streams as Warp's. It is never dropped: collecting a wrapper makes Warp forget the stream."""
    if handle not in adapter.torch_streams:
        adapter.torch_streams[handle] = wp.Stream(adapter.device, cuda_stream=handle)
    return adapter.torch_streams[handle]


def unordered_torch_stream(adapter: DeviceAdapter, *, for_fence: bool = False) -> wp.Stream | None:
    """Torch's current stream, unless CUDA runs it in program order with Warp's already.

    A blocking stream waits for the default stream only when it is given new work. Pass ``for_fence`` if its handle is
    about to be used as a fence with no such work: an event is then recorded on it.
    """
    if not adapter.has_real_streams or (handle := current_handle(adapter.device.ordinal)) is None:
        return None
    ours = adapter.device.stream
    if handle == (ours.cuda_stream or 0) or has_open_capture(adapter.device):
        return None
    if handle == 0 and ours.is_blocking:
        if for_fence:
            ours.record_event(ours.cached_event)
        return None
    return stream_for(adapter, handle)


def begin_ordered_call(adapter: DeviceAdapter) -> tuple[wp.Stream | None, wp.Stream | None]:
    """Check that a hand-off may happen now. Returns Warp's current stream, and torch's if it has to be joined."""
    stream = adapter.begin_hand_off()
    if (theirs := unordered_torch_stream(adapter)) is not None:
        require_no_capture(adapter, theirs)
    adapter.raise_bad_index()
    return stream, theirs


def require_no_capture(adapter: DeviceAdapter, theirs: wp.Stream) -> None:
    """Waiting for a stream that torch is capturing would draw Warp's stream into that capture."""
    if theirs.cuda_stream and theirs.is_capturing:
        adapter.refuse_during_capture()


def wait_for_torch(adapter: DeviceAdapter, *, for_fence: bool = False) -> wp.Stream | None:
    """Order Warp's current stream behind torch's. Give the result to ``make_torch_wait`` once the work is queued."""
    theirs = unordered_torch_stream(adapter, for_fence=for_fence)
    if theirs is not None:
        adapter.make_wait(adapter.device.stream, theirs)
    return theirs


def make_torch_wait(adapter: DeviceAdapter, theirs: wp.Stream | None) -> None:
    if theirs is not None:
        adapter.make_wait(theirs, adapter.device.stream)


def join_torch(adapter: DeviceAdapter, theirs: wp.Stream | None) -> None:
    """At the start of a block: order Warp's current stream and torch's both ways."""
    if theirs is not None:
        ours = adapter.device.stream
        adapter.make_wait(theirs, ours)
        adapter.make_wait(ours, theirs)


def rejoin_torch(adapter: DeviceAdapter, entered: wp.Stream | None, *, for_fence: bool) -> None:
    """At the end of a block: likewise, and also with the stream that torch had at its start."""
    theirs = unordered_torch_stream(adapter, for_fence=for_fence)
    if entered is not None and entered is not theirs and not has_open_capture(adapter.device):
        join_torch(adapter, entered)
    if theirs is not None:
        join_torch(adapter, theirs)


def torch_on_warps_stream(adapter: DeviceAdapter) -> contextlib.AbstractContextManager[Any]:
    """A scope for code that mixes torch's operators with Warp's launches. The caller joins the streams around it."""
    if unordered_torch_stream(adapter) is None:
        return contextlib.nullcontext()
    cuda, ordinal, handle = sys.modules["torch"].cuda, adapter.device.ordinal, adapter.device.stream.cuda_stream
    return cuda.stream(cuda.ExternalStream(handle, ordinal) if handle else cuda.default_stream(ordinal))  # type: ignore[no-any-return]


def is_tensor(value: object) -> bool:
    return getattr(sys.modules.get("torch"), "Tensor", None) in type(value).__mro__


def note_write(adapter: DeviceAdapter, written: Any) -> None:
    """If this is a torch tensor or a Warp view of one, raise its version, so that autograd refuses its old values."""
    while isinstance(written, wp.array):
        written = owner_of(written) if (tensor := tensor_of(written)) is None else tensor
    if written is not None and is_tensor(written) and not written.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(written)
        if adapter.tensors_written is not None:
            adapter.tensors_written.append(written)


def to_numpy(array: wp.array) -> Any:
    """The values of a caller's array on the host. Blocks until Warp's and torch's current streams have got there."""
    numpy_type(scalar_type_of(array.dtype) or array.dtype)  # raises for a type that NumPy lacks
    wait_for_torch(adapter := adapt(array.device))
    adapter.wait_for_stream(adapter.current_stream())
    return array.numpy()
