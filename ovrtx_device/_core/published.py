"""Tracks the values last written to an attribute.

A mapped array starts with these values, so the elements that the caller does not write stay unchanged.
"""

# mypy: disable-error-code="untyped-decorator"

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.arrays import size_of, view_of
from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.lifetimes import keep_alive_until_done
from ovrtx_device._core.rows import Rows

wp.set_module_options({"enable_backward": False})


class Values(NamedTuple):
    """All the prims' values, back to back at the start of ``memory``. ``sizes`` are an array attribute's lengths."""

    memory: wp.array
    byte_count: int
    sizes: NDArray[np.int64] | None


class HostValues(NamedTuple):
    """Like ``Values``, but in host memory, with one row of bytes for each value."""

    rows: NDArray[np.uint8]
    sizes: NDArray[np.int64] | None
    require_filled: Callable[[NDArray[Any]], None] | None = None
    """If some values could not be read, a check that raises unless the caller has overwritten them all."""


class Published:
    """The known values of one attribute of some prims. They are stored in a ring's buffer or in a private copy."""

    def __init__(self, device: wp.Device, *, is_needed: bool = False) -> None:
        self.device = device
        self.values: Values | None = None
        self.is_stale = False
        """Whether something else may have changed the attribute, so that it has to be read again."""
        self.is_needed = is_needed
        """Whether the attribute may be mapped later, in which case every write has to keep a copy of its values."""
        self.stream: wp.Stream | None = None
        """Waiting for this stream waits for every use of the values so far."""
        self._copy: wp.array | None = None
        self._adopted: Callable[[], object] = lambda: None

    def follow(self, adapter: DeviceAdapter) -> None:
        """Make the current stream wait for every earlier use of the values. Call this before using them."""
        self.stream = adapter.current_stream_after(self.stream)

    def copy_to(self, adapter: DeviceAdapter, target: wp.array, rows: Rows) -> None:
        """Fill ``target``, which is laid out as ``rows``. Each prim keeps the values that fit, and the rest is zero."""
        values = self.values
        if values is not None and (values.sizes is rows.sizes or np.array_equal(values.sizes, rows.sizes)):  # type: ignore[arg-type]
            adapter.copy(target, 0, values.memory.ptr or 0, min(rows.byte_count, values.byte_count))
        elif rows.total:
            with adapter.made_current():
                if values is None:
                    target.zero_()
                else:
                    _copy_resized(adapter, values, target, rows)
        self._keep_adopted_alive(adapter)

    def keep_copy(self, adapter: DeviceAdapter, runs: Sequence[tuple[int, int]], sizes: Any = None) -> None:
        """Copy ``runs``, each a device address and a byte count, into the private copy, and make that the values."""
        byte_count = runs[0][1] if len(runs) == 1 else sum(length for _, length in runs)
        if self._copy is None or self._copy.capacity < byte_count:
            keep_alive_until_done(adapter, self.stream, self._copy)
            with adapter.made_current():
                self._copy = wp.empty((-(-byte_count // 16), 16), wp.uint8, self.device)
        adapter.gather(runs, self._copy)
        self.values = Values(self._copy, byte_count, sizes)

    def restore(self, adapter: DeviceAdapter, mapped: wp.array) -> None:
        """Copy the values into a raw ovrtx mapping, if any have been published and the sizes match."""
        values = self.values
        if values is not None and values.byte_count == mapped.size * size_of(mapped.dtype):
            adapter.copy(mapped, 0, values.memory.ptr or 0, values.byte_count)
            self._keep_adopted_alive(adapter)

    def adopt(self) -> None:
        """Note that this may be the last owner of the values' memory, so keep it alive until each copy from it ends."""
        if self.values is not None:
            self._adopted = weakref.ref(self.values.memory)

    def upload(self, adapter: DeviceAdapter, host: HostValues) -> None:
        with adapter.made_current():
            memory = wp.array(host.rows, wp.uint8, device=self.device)
        self.values = Values(memory, host.rows.size, host.sizes)
        self.adopt()
        self.is_stale = host.require_filled is not None

    def download(self, adapter: DeviceAdapter, value_size: int) -> HostValues | None:
        """Copy the values to the host. Blocks until the work that writes them is done."""
        if (values := self.values) is None:
            return None
        adapter.wait_for_stream(self.stream)
        rows = view_of(values.memory, wp.uint8, (values.byte_count // value_size, value_size))
        return HostValues(np.array(rows.numpy()), values.sizes)

    def forget(self) -> None:
        self.values = self._copy = None

    def _keep_adopted_alive(self, adapter: DeviceAdapter) -> None:
        if self.values is not None and self.values.memory is self._adopted():
            keep_alive_until_done(adapter, self.stream, self.values.memory)


_by_binding: dict[int, tuple[object, Published]] = {}


def published_through(binding: object, adapter: DeviceAdapter) -> Published | None:
    """The values last written to an ovrtx binding, directly or by a ``BufferedBinding``. Freed with the binding."""
    key = id(binding)
    if (found := _by_binding.get(key)) is not None and found[1].device is adapter.memory:
        return found[1]
    if not type(binding).__weakrefoffset__:  # no weak references, as with a test's SimpleNamespace
        return None
    published = Published(adapter.memory, is_needed=True)  # an ovrtx binding cannot be read
    _by_binding[key] = weakref.ref(binding, functools.partial(_by_binding.pop, key)), published
    return published


@wp.kernel
def _resize(layout: wp.array2d[wp.int32], old: wp.array2d[wp.uint8], out: wp.array2d[wp.uint8]) -> None:
    """For each prim, the rows of ``layout`` have the end of its new values, their start, and its old start and end."""
    value = wp.tid()
    prim = wp.lower_bound(layout[0], value + 1)
    source = layout[2, prim] + value - layout[1, prim]
    for byte in range(out.shape[1]):
        if source < layout[3, prim]:
            out[value, byte] = old[source, byte]
        else:
            out[value, byte] = wp.uint8(0)


def _copy_resized(adapter: DeviceAdapter, values: Values, target: wp.array, rows: Rows) -> None:
    assert values.sizes is not None and rows.sizes is not None
    size, old_ends, ends = size_of(rows.dtype), np.cumsum(values.sizes), np.cumsum(rows.sizes)
    table = np.stack([ends, ends - rows.sizes, old_ends - values.sizes, old_ends]).astype(np.int32)
    layout = wp.array(table, wp.int32, device=target.device)
    old = view_of(values.memory, wp.uint8, (values.byte_count // size, size))
    wp.launch(_resize, rows.total, [layout, old], [view_of(target, wp.uint8, (rows.total, size))], device=target.device)
    keep_alive_until_done(adapter, adapter.current_stream(), layout)
