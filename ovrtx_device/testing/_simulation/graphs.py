"""Stores the work that a simulated CUDA graph captured, branch by branch, and replays it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ovrtx_device.testing._ordering.accesses import Use
from ovrtx_device.testing._ordering.clocks import Event, Ordering, Stream
from ovrtx_device.testing._ordering.sites import Site, user_site
from ovrtx_device.testing._simulation.memory import Memory


@dataclass(eq=False)
class Work:
    """One piece of work for a stream. It may run at once, or each time that a graph is replayed."""

    name: str
    uses: Callable[[], Sequence[Use]]
    run: Callable[[], object]
    frozen: Callable[[], Mapping[str, object]] = dict
    """The values that a capture fixes, such as pointers and numbers, keyed by their description in a report."""


@dataclass(eq=False)
class Node:
    work: Work
    site: Site
    bodies: Sequence[Graph] = ()


@dataclass(eq=False)
class Graph:
    """A captured graph, with one branch per stream that joined the capture.

    Branch 0 replays on the launching stream.
    """

    gpu: int
    handle: int
    ordering: Ordering
    memory: Memory
    nodes: list[Node] = field(default_factory=list)
    allocations: list[tuple[Site, int, int]] = field(default_factory=list)
    """The call site, size and address of each captured allocation. They are freed when the graph is destroyed."""
    allows_conditions: bool = True
    """False once it has a node that CUDA does not allow in the body of a conditional node."""
    missed: tuple[tuple[str, Site], ...] = ()
    """Where the capture began, and where its thread first ran work outside the capture."""
    _steps: list[tuple[int, Callable[[Stream], object]]] = field(default_factory=list)
    _branches: list[Stream] = field(default_factory=list)

    def add_branch(self, gpu: int) -> int:
        self._branches.append(Stream(gpu, f"graph branch #{len(self._branches) + 1}", blocking=False))
        return len(self._branches)

    def add_step(self, branch: int, step: Callable[[Stream], object]) -> None:
        self._steps.append((branch, step))

    def add_work(self, branch: int, work: Work) -> Node:
        node = Node(work, user_site())
        self.nodes.append(node)
        self.add_step(branch, functools.partial(self._run, node))
        return node

    def add_bodies(self, branch: int, test: Work, bodies: Sequence[Graph], chosen: Callable[[], Graph | None]) -> None:
        """Add a conditional node. After ``test`` has run, ``chosen`` gives each body to replay, and then ``None``."""
        self.add_work(branch, test).bodies = bodies

        def replay_bodies(stream: Stream) -> None:
            while body := chosen():
                body.replay(stream)

        self.add_step(branch, replay_bodies)

    def add_record(self, branch: int, event: Event) -> None:
        self.add_step(branch, functools.partial(self.ordering.record, event))

    def add_wait(self, branch: int, event: Event) -> None:
        self.add_step(branch, lambda stream: self.ordering.wait(stream, event))

    def replay(self, stream: Stream) -> None:
        streams = [stream, *self._branches]
        for branch, step in self._steps:
            step(streams[branch])

    def walk(self) -> Iterator[Node]:
        """Every node in the order of capture, with those of conditional bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def _run(self, node: Node, stream: Stream) -> None:
        uses = [use.in_replay(node.site) for use in node.work.uses()]
        self.memory.run(stream, uses, node.work.run)
