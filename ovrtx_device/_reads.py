"""Maps an ovrtx render output as a Warp array for reading."""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, overload

import warp as wp

from ovrtx_device._core import ovrtx_api
from ovrtx_device._core.arrays import Lease, element, import_tensor, require_32_bit_strides
from ovrtx_device._core.device import adapt, handle_of
from ovrtx_device._core.errors import clean_up_after, require_method, run_all
from ovrtx_device._core.interrupts import with_block
from ovrtx_device._core.mocks import enter_mapping
from ovrtx_device._core.torch_order import begin_ordered_call, join_torch, rejoin_torch
from ovrtx_device._core.warp_internals import owner_of
from ovrtx_device.typing import RenderVar

_DRAWN_ELSEWHERE = (
    "Author `uint[] deviceIds` on the RenderProduct from self.device_ids before the scene is loaded, "
    "and create the renderer with renderer_config(self.warp_device)."
)


@overload
def map_render_var_for_warp_reads(
    render_var: RenderVar,
    device: wp.Device,
    dtype: type | None = None,
    *,
    tensor: str | None = None,
    host_wait: bool | None = None,
) -> AbstractContextManager[wp.array, None]: ...


@overload
def map_render_var_for_warp_reads(
    render_var: RenderVar,
    device: wp.Device,
    dtype: type | None = None,
    *,
    tensor: Sequence[str],
    host_wait: bool | None = None,
) -> AbstractContextManager[tuple[wp.array, ...], None]: ...


@with_block
def map_render_var_for_warp_reads(
    render_var: RenderVar,
    device: wp.Device,
    dtype: type | None = None,
    *,
    tensor: str | Sequence[str] | None = None,
    host_wait: bool | None = None,
) -> Generator[Any, None, None]:
    """Yield a render output as an array on ``device``, ready for the current stream, and release it afterwards.

    The release waits for the streams that are current at the start and at the end of the block, also if the block
    raises. At both points, Warp's current stream and torch's also wait for each other. Queue every read inside the
    block. Do not write to the array, because the renderer owns its memory.

    Args:
        render_var: One of ``frame.render_vars``. Keep the step's result alive until the block has begun.
        device: The resolved Warp device.
        dtype: The Warp type of the array, such as ``wp.vec4ub``. By default, the output's own scalars.
        tensor: For an output with several tensors, the name of one; or a list of names, for a tuple of arrays.
        host_wait: ``True`` blocks the host until the render is done; ``False`` makes the stream wait instead. The
            default is ``True`` on Linux, where a waiting CUDA stream slows the renderer's Vulkan work.

    Raises:
        DeviceMismatchError: The output was drawn on another GPU.
        TypeError: ``dtype`` does not fit the output.
        ValueError: The output has several tensors, and ``tensor`` names none of them.
        IndexError: An earlier ``poses_to_matrices`` on this device was given an out-of-range index.
        RuntimeError: The device is capturing a graph.

    Example:
        >>> from ovrtx_device import map_render_var_for_warp_reads, split_tiles
        >>> def read_color(frame, out, device):
        ...     with map_render_var_for_warp_reads(frame.render_vars["/Render/Tiles/LdrColor"], device) as tiled:
        ...         split_tiles(tiled, out)
    """
    adapter = adapt(device)
    entered, torch_stream = begin_ordered_call(adapter)
    require_method(render_var, "map", "one of frame.render_vars")
    if dtype is not None:
        element(dtype)
    if host_wait is None:
        host_wait = sys.platform.startswith("linux")
    if entered is None:
        mapped = render_var.map(device=ovrtx_api.memory_kind(cuda=False))
    else:
        sync_stream = 0 if host_wait else handle_of(entered)  # this 0 does mean "no fence": the host waits instead
        with adapter.made_current():
            mapped = render_var.map(device=ovrtx_api.memory_kind(cuda=True), sync_stream=sync_stream)

    mapping, needs_exit = enter_mapping(mapped)
    arrays: list[wp.array] = []

    def release() -> None:
        adapter.current_stream_after(entered)
        rejoin_torch(adapter, torch_stream, for_fence=True)
        stream = ovrtx_api.unmap(mapping, adapter) if hasattr(mapping, "unmap") else None
        for array in arrays:  # ovrtx uses the stream only when the last view is freed, so keep the stream alive
            if isinstance(lease := owner_of(array), Lease):
                lease.stream = stream

    steps = [release, lambda: mapped.__exit__(None, None, None)] if needs_exit else [release]
    try:
        if host_wait and entered is not None:
            mapping.wait()
        for source in _select(mapping, tensor):
            arrays.append(
                import_tensor(source, adapter, dtype, "the render output", _DRAWN_ELSEWHERE, may_be_mock=True)
            )
            require_32_bit_strides(arrays[-1], "the render output")
        join_torch(adapter, torch_stream)
        yield arrays[0] if tensor is None or isinstance(tensor, str) else tuple(arrays)
    except BaseException as error:
        clean_up_after(error, *steps)
        raise
    else:
        run_all(steps)
    finally:
        mapped = mapping = source = None  # so that the yielded arrays decide when the mapping is freed


def _select(mapping: Any, tensor: str | Sequence[str] | None) -> list[Any]:
    held = list(mapping.keys()) if hasattr(type(mapping), "keys") else []
    if tensor is None:
        if len(held) > 1:
            raise ValueError(f"This output has several tensors, {held}. Choose with tensor=.")
        return [mapping]
    names = [tensor] if isinstance(tensor, str) else list(tensor)
    if held and (unknown := [name for name in names if name not in held]):
        raise ValueError(f"Expected tensor= to name some of {held}, found {unknown}.")
    return [mapping[name] for name in names]
