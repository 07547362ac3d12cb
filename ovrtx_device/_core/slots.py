"""One buffer of a ring, and the consumer that it is handed to."""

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
    """Where a ring's buffers go: one attribute of some prims, in ovrtx or in ovstage."""

    waits_for_events: bool
    """Whether to fence a buffer with an event. A stream may have later work on it by the time that the write runs."""

    published: Published
    """What the attribute holds. The ring keeps it up to date with its own writes."""

    def read(self, rows: Rows) -> HostValues | None:
        """What the attribute holds, when ``published`` is stale. May block."""

    def catch_up(self) -> None:
        """Do now any waiting for earlier writes that the next ``submit`` would do."""

    def describe(self, rows: Rows, location: Location, previous: Any) -> Any:
        """What ``submit`` takes for this memory. ``previous`` is ``None``, or an earlier result to reuse."""

    def submit(self, description: Any, stream: int | None, event: int | None) -> PendingOperation:
        """Start a write behind a stream or an event. On the CPU there is neither."""

    def release(self) -> None:
        """Give back whatever the consumer owns. Every write has finished."""


@dataclasses.dataclass
class Slot:
    stream: wp.Stream | None  # all use of the memory so far is ordered before the end of this stream
    memory: Any = None  # our buffer, or a caller's arrays while they are being written
    arrays: dict[Any, wp.array] = dataclasses.field(default_factory=dict)  # what a block yields, by dtype
    sources: list[Any] = dataclasses.field(default_factory=list)  # what our own last fill of the buffer read
    event: wp.Event | None = None
    description: Any = None
    described: tuple[Rows, Location] | None = None
    operation: PendingOperation | None = None

    def describe(self, consumer: Consumer, rows: Rows, location: Location) -> None:
        """Make ``description`` fit this memory, unless it does already."""
        if self.described is not None and self.described[0] is rows and type(self.described[1]) is type(location):
            is_same = self.described[1] == location
            if is_same if isinstance(location, int) else np.all(is_same):
                return
        self.described = None  # until the description, which may be changed in place, is whole again
        self.description = consumer.describe(rows, location, self.description)
        self.described = (rows, location)

    def reclaim(self) -> None:
        """Wait until the consumer has taken the last write, and raise if that failed."""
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
