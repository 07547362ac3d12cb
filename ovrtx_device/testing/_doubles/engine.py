"""The state that a renderer shares with its bindings, operations and outputs. ovrtx keeps it in its native library."""

from __future__ import annotations

import collections
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.errors import warn_caller
from ovrtx_device.testing._doubles.scene import Scene
from ovrtx_device.testing._doubles.state import State
from ovrtx_device.testing._doubles.store import Store
from ovrtx_device.testing._doubles.streams import ConsumerStream
from ovrtx_device.testing._doubles.types import HANDLE_TYPES
from ovrtx_device.testing._intercept import call_log
from ovrtx_device.testing._ordering.sites import Site


class DestroyedInUseWarning(ResourceWarning, RuntimeWarning):
    """A renderer was destroyed with a live binding or mapping. ovrtx issues a ``RuntimeWarning`` for this."""


@dataclass
class Work:
    """One queued operation. A wait calls ``finish``. ``step_site`` is the caller's line, and is set only for a step."""

    number: int
    finish: Callable[[], None] | None
    failure: BaseException | None
    step_site: Site | None


class Engine:
    """One renderer's streams, scene and queue. ``home`` is the stream of its first GPU, which holds the store.

    ``is_strict`` is false for the demo's back end, which skips the errors and warnings for misuse that it can tolerate.
    """

    def __init__(self, state: State, config: Any) -> None:
        self.state, self.config, self.version, self.is_strict = state, config, state.version, state.is_strict
        every_gpu = [device.ordinal for device in wp.get_cuda_devices()] if self.is_strict else []
        self.gpus = [int(gpu) for gpu in config.active_cuda_gpus.split(",")] if config.active_cuda_gpus else every_gpu
        self._streams: dict[tuple[int | None, bool], ConsumerStream] = {}
        self.home = self.stream_on(self.gpus[0] if self.gpus else None)
        self.scene, self.store = Scene(), Store(self.home.device)
        self.stage: Any = None
        self.is_destroyed = False
        self.spare_buffers: dict[object, list[wp.array]] = collections.defaultdict(list)
        """The buffers of freed render var mappings, kept for reuse and keyed by layout."""
        self.bindings: dict[object, tuple[str, weakref.ref[Any]]] = {}
        """A description of, and a weak reference to, each binding that is still bound, keyed by handle."""
        self.mapped_outputs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._numbers = itertools.count(1)
        self._queue: collections.deque[Work] = collections.deque()
        self._lock = threading.RLock()

    def stream_on(self, gpu: int | None, *, for_outputs: bool = False) -> ConsumerStream:
        """Outputs are mapped on a separate stream, so that waiting for an output does not wait for later writes."""
        if (gpu, for_outputs) not in self._streams:
            self._streams[gpu, for_outputs] = ConsumerStream(wp.get_device("cpu" if gpu is None else f"cuda:{gpu}"))
        return self._streams[gpu, for_outputs]

    def handle(self, kind: str, number: int | None = None) -> Any:
        number = number or next(self._numbers)
        return HANDLE_TYPES[kind](number) if self.version >= (0, 7) else number

    def enqueue(self, finish: Callable[[], None] | None, step_site: Site | None) -> Work:
        with self._lock:
            self._queue.append(work := Work(next(self._numbers), finish, call_log.take_late_failure(), step_site))
        return work

    def wait_until(self, last: Work) -> list[BaseException]:
        """Complete ``last`` and all work queued before it. Returns the failures that no earlier wait has returned."""
        failures = []
        with self._lock:
            while self._queue and self._queue[0].number <= last.number:
                work = self._queue.popleft()
                if work.finish:
                    work.finish()
                failures += [work.failure] if work.failure else []
        return failures

    def step_in_flight(self) -> Work | None:
        """The oldest step that no wait has completed. With ``sync_mode`` there is none: a step finishes in its call."""
        steps = [work for work in tuple(self._queue) if work.step_site]
        return steps[0] if steps and not self.config.sync_mode else None

    def read_on_host(self, paths: list[str], attribute: str) -> NDArray[Any]:
        with self.home.current() as in_use:
            scalars: NDArray[Any] = self.home.to_host(self.store.read(paths, attribute, in_use)).numpy()
        return scalars

    def clear_scene(self) -> None:
        self.scene, self.store = Scene(), Store(self.home.device)

    def require_alive(self) -> None:
        if self.is_destroyed:
            raise RuntimeError("The renderer has been destroyed.")

    def require_own_scene(self) -> None:
        self.require_alive()
        if self.stage is not None:
            raise RuntimeError("The renderer is attached to an ovstage stage: write to the stage instead.")

    def warn_deprecated(self, call: str) -> None:
        if self.is_strict and not self.config.suppress_deprecation_warnings:
            advice = "Keep the scene in ovstage, or set suppress_deprecation_warnings=True in the RendererConfig."
            _warn(f"{call} is deprecated in ovrtx 0.4. {advice}", DeprecationWarning)

    def begin_scene_call(self, call: str) -> None:
        """Start a call on the renderer's own scene: warn that ovrtx has deprecated it, and check that it is allowed."""
        self.warn_deprecated(call)
        self.require_own_scene()

    def destroy(self) -> None:
        self.is_destroyed, self.stage = True, None
        self._queue.clear()
        if self.mapped_outputs and self.is_strict:
            gc.collect()  # an unreachable mapping that has not been collected yet is not in use
        mappings = sorted(output.render_var_path for output in self.mapped_outputs)
        self.end(by_destroy=True)
        if mappings and self.is_strict:
            advice = "Unmapping does not free one: delete it, and every array made from it, before destroy()."
            _warn(f"The renderer was destroyed with a live mapping of {mappings[0]}. {advice}", DestroyedInUseWarning)

    def end(self, *, by_destroy: bool = False) -> None:
        """Synchronise the streams, and warn of leaked bindings unless an active exception may have caused the leak."""
        for stream in self._streams.values():
            stream.synchronize()
        leaked, self.bindings = list(self.bindings.values()), {}
        if leaked and self.is_strict and sys.exception() is None:
            in_use = by_destroy and any(binding() is not None for _, binding in leaked)
            lines = [f"{len(leaked)} ovrtx binding(s) leaked. Call unbind() on each, before the renderer's destroy()."]
            lines += [f"  {description}" for description, _ in leaked[:5]]
            _warn("\n".join(lines), DestroyedInUseWarning if in_use else ResourceWarning)


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called the double, as ovrtx would."""
    warn_caller(message, category, package="ovrtx_device.testing")
