"""``BufferedBinding``, which writes to an ovrtx binding from a ring of preallocated buffers."""

from __future__ import annotations

import functools
from typing import Any

import warp as wp

from ovrtx_device._core import ovrtx_api
from ovrtx_device._core.arrays import name_of, size_of
from ovrtx_device._core.device import DeviceAdapter, adapt
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.published import Published, published_through
from ovrtx_device._core.ring import Ring
from ovrtx_device._core.ring_binding import RingBinding
from ovrtx_device._core.rows import Location, Rows
from ovrtx_device._core.warp_internals import copy_at
from ovrtx_device.typing import _OvrtxBinding, _Sizes

_MAX_DESCRIPTIONS = 4  # enough for a simulation that cycles through several state buffers


class BufferedBinding(RingBinding):
    """Wraps an ovrtx binding with a ring of reusable buffers. Pass it to the hand-offs in place of that binding.

    A frame allocates nothing, and array attributes can be mapped. The buffers are allocated on ``device`` now and live
    until ``close``, which leaves ``binding`` bound. A ``map_attribute_for_warp_writes`` block starts with the values
    that were last published through ``binding``, so the buffer that holds them lives as long as ``binding`` does. An
    ovrtx binding cannot be read, so blocks start with zeros until something has been published.

    Mapping blocks the host only if ovrtx has not yet processed the write from ``slots`` frames ago. ovrtx reports a
    failed write at the next wait of any kind. That is usually the wait in ``step``, and otherwise the wait in mapping.

    Args:
        binding: From ovrtx's ``bind_attribute`` or ``bind_array_attribute``.
        device: The resolved Warp device.
        count: The number of prims, which ovrtx bindings do not expose.
        sizes: For an array attribute, the length of each prim's array. It is mapped as one flat array.
        dtype: The Warp type of one value. By default, the type that the binding declares.
        slots: How many buffers to rotate. With 0, the binding cannot be mapped and only publishes your own arrays.

    Raises:
        TypeError: ``count``, ``sizes`` or ``dtype`` is missing or does not fit the binding.
        ValueError: A number is out of range.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, renderer_config, resolve_device
        >>> from ovrtx_device.testing import ovrtx_doubles
        >>> device = resolve_device("cpu")
        >>> with ovrtx_doubles() as doubles:
        ...     renderer = doubles.ovrtx.Renderer(renderer_config(device))
        ...     renderer.open_usd_from_string('#usda 1.0\\ndef Points "Rain" {\\npoint3f[] points = []\\n}')
        ...     raw = renderer.bind_array_attribute(["/Rain"], "points", dtype="float32", shape=(3,))
        ...     with BufferedBinding(raw, device, sizes=[100]) as rain:
        ...         with map_attribute_for_warp_writes(rain, device) as points:
        ...             points.fill_(wp.vec3f(0.0, 0.0, 5.0))
        ...     raw.unbind()
        ...     doubles.committed("/Rain", "points").shape
        (100, 3)
    """

    def __init__(
        self,
        binding: _OvrtxBinding,
        device: wp.Device,
        *,
        count: int | None = None,
        sizes: _Sizes | None = None,
        dtype: type | None = None,
        slots: int = 2,
    ) -> None:
        adapter = adapt(device)
        if not hasattr(binding, "write_async"):
            raise TypeError(
                f"Expected an ovrtx binding, found {type(binding).__name__}. "
                "A BufferedBinding or a StageWriter's binding has its buffers already: use it as it is."
            )
        is_array = ovrtx_api.is_array(binding)
        if sizes is None and (is_array or count is None):
            needed = "sizes=, the length of each prim's array" if is_array else "count=, the number of prims"
            raise TypeError(f"BufferedBinding needs {needed}. ovrtx bindings do not expose their size.")
        if sizes is not None and is_array is False:
            raise TypeError("Expected count= for a fixed-size attribute, found sizes=. See bind_array_attribute.")
        ovrtx_api.require_writable_from_warp(binding)
        rows = Rows(_value_type(binding, dtype), count, sizes)
        super().__init__(Ring(adapter, rows, slots, _OvrtxConsumer(binding, adapter, rows.dtype)))


class _OvrtxConsumer:
    """Submits a ring's buffers to an ovrtx binding, as Warp arrays that do not own their memory."""

    waits_for_events = False  # if ovrtx is given a stream, it also makes that stream wait for its copy

    def __init__(self, binding: Any, adapter: DeviceAdapter, dtype: Any) -> None:
        self._binding, self._dtype, device = binding, dtype, adapter.memory
        self.published = published_through(binding, adapter) or Published(device)
        self._template = functools.lru_cache(4096)(lambda size: wp.array(ptr=0, dtype=dtype, shape=size, device=device))
        self._descriptions: dict[tuple[Rows, int | bytes], list[wp.array]] = {}  # the oldest first

    def __str__(self) -> str:
        return name_of(self._dtype)

    def read(self, rows: Rows) -> None:
        """Return ``None``, because an ovrtx binding cannot be read."""

    def catch_up(self) -> None:
        """Do nothing, because ``submit`` never waits for earlier writes."""

    def wait_for_writes(self) -> None:
        """Do nothing, because ovrtx's own step waits for them."""

    def describe(self, rows: Rows, location: Location, previous: Any) -> Any:
        if rows.sizes is None:
            return copy_at(self._template(rows.count), int(location), None)
        key = (rows, location if isinstance(location, int) else location.tobytes())
        if key not in self._descriptions:
            if len(self._descriptions) == _MAX_DESCRIPTIONS:
                del self._descriptions[next(iter(self._descriptions))]
            places = zip(rows.sizes.tolist(), rows.addresses(location).tolist(), strict=True)
            self._descriptions[key] = [copy_at(self._template(size), address, None) for size, address in places]
        return self._descriptions[key]

    def submit(self, description: Any, stream: int | None, event: int | None) -> PendingOperation:
        return PendingOperation(self._binding.write_async(description, **ovrtx_api.write_options(stream)))

    def release(self) -> None:
        self._descriptions.clear()


def _value_type(binding: object, dtype: Any) -> Any:
    declared = ovrtx_api.declared_type(binding)
    if declared is None:
        if dtype is None:
            raise TypeError("This binding does not state its type, so BufferedBinding needs dtype=, such as wp.mat44d.")
        return dtype
    scalar, shape = declared
    whole = scalar
    if shape:
        whole = wp.types.matrix(shape, scalar) if len(shape) == 2 else wp.types.vector(shape[0], scalar)
    if dtype is None:
        return whole
    ovrtx_api.require_fits(binding, dtype)
    if size_of(dtype) != size_of(whole):
        raise TypeError(f"Expected the type of a whole value, {name_of(whole)}; found {name_of(dtype)}.")
    return dtype
