"""``Slot``, which holds one buffer of a ring, and ``Consumer``, the interface that submits it to ovrtx or ovstage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import warp as wp

from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.errors import run_all
from ovrtx_device._core.operations import PendingOperation
from ovrtx_device._core.published import HostValues, Published
from ovrtx_device._core.rows import Location, Rows


class Consumer(Protocol):
    """The destination of a ring's writes: one attribute of some prims, in ovrtx or in ovstage."""

    waits_for_events: bool
    """Whether to fence with an event instead of a stream, which may have more work by the time the write runs."""

    published: Published
    """The attribute's known values. The ring updates them at each of its writes."""

    def read(self, rows: Rows) -> HostValues | None:
        """Read the attribute's values. Called when ``published`` is stale. May block."""

    def catch_up(self) -> None:
        """Wait now for the earlier writes that the next ``submit`` would otherwise wait for."""

    def wait_for_writes(self) -> None:
        """Wait, in order and without raising, for the writes that the end of the frame would otherwise wait for."""

    def describe(self, rows: Rows, location: Location, previous: Any) -> Any:
        """Describe this memory for ``submit``. ``previous`` is ``None``, or an earlier result to reuse."""

    def submit(self, description: Any, stream: int | None, event: int | None) -> PendingOperation:
        """Start a write that waits for a stream or an event. On the CPU there is neither."""

    def release(self) -> None:
        """Free the consumer's resources. Called after every write has finished."""


@dataclasses.dataclass
class Slot:
    stream: wp.Stream | None  # waiting for this stream waits for every use of the memory so far
    memory: Any = None  # our buffer, or a caller's arrays while they are being written
    arrays: dict[Any, wp.array] = dataclasses.field(default_factory=dict)  # what a block yields, by dtype
    sources: list[Any] = dataclasses.field(default_factory=list)  # the inputs of the library's last fill
    event: wp.Event | None = None
    description: Any = None
    described: tuple[Rows, Location] | None = None
    operation: PendingOperation | None = None

    def describe(self, consumer: Consumer, rows: Rows, location: Location) -> None:
        """Update ``description`` for this memory, unless it is up to date."""
        if self.described is not None and self.described[0] is rows and type(self.described[1]) is type(location):
            is_same = self.described[1] == location
            if is_same if isinstance(location, int) else np.all(is_same):
                return
        self.described = None  # invalid until describe returns, since it may edit the description in place
        self.description = consumer.describe(rows, location, self.description)
        self.described = (rows, location)

    def reclaim(self) -> None:
        """Wait for the operation of the last write, and raise if that failed."""
        if (operation := self.operation) is not None:
            operation.wait_without_raising()
            self.operation = None
            operation.wait()


def drain(
    adapter: DeviceAdapter, slots: list[Slot], published: Published, then: Callable[[], None] = lambda: None
) -> None:
    """Wait for each write, even if some failed, and for the streams. ``then`` runs only if the streams are done."""

    def wait_for_streams() -> None:
        published.adopt()
        streams = [*(slot.stream for slot in slots), published.stream]  # another binding may be copying from a slot
        for stream in {id(stream): stream for stream in streams}.values():
            adapter.wait_for_stream(stream)
        then()

    run_all([*(slot.reclaim for slot in slots), wait_for_streams])
