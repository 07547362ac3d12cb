"""Tracking writes to geometry arrays, such as points and topology, for ``_geometry`` to check at each commit."""

from __future__ import annotations

import collections
from collections.abc import Sequence, Set
from typing import Any

from numpy.typing import NDArray

TOPOLOGIES = {"Mesh": "faceVertexIndices", "BasisCurves": "curveVertexCounts"}
INSTANCE_ARRAYS = ("protoIndices", "orientations", "orientationsf", "scales", "ids", "velocities")
MOVING = ("points", "positions")
DERIVED = ("extent", "normals", "primvars:normals")
SHAPE_ATTRIBUTES = frozenset([*TOPOLOGIES.values(), *INSTANCE_ARRAYS, *MOVING, *DERIVED])


class Shapes:
    def __init__(self) -> None:
        self.classified: set[str] = set()
        self.kinds: dict[str, set[str]] = collections.defaultdict(set)
        """Which of the ``classified`` prims have each type that matters here."""
        self.lengths: dict[str, dict[str, int]] = collections.defaultdict(dict)
        """By attribute and path, how many values there are, or for a topology how many points it needs."""
        self.published: dict[str, set[str]] = collections.defaultdict(set)
        """For ``DERIVED`` attributes, the prims for which the application has given its own values."""
        self.unchecked: set[str] = set()
        """The prims whose lengths may have changed since the last commit."""
        self.moved: set[str] = set()
        """The prims whose points or instance positions have been written since the last commit or flush."""
        self.prepared: set[str] = set()
        """The prims whose bounds have already been widened, and whose stale normals have been deleted."""

    def note_write(self, paths: Sequence[str], attribute: str, sizes: NDArray[Any] | None) -> None:
        if attribute in DERIVED:
            self.published[attribute].update(paths)
        elif sizes is not None:
            self.unchecked.update(paths)
            if attribute in MOVING:
                self.moved.update(paths)
            if attribute in TOPOLOGIES.values():
                for path in paths:
                    self.lengths[attribute].pop(path, None)
            else:
                self.lengths[attribute].update(zip(paths, sizes.tolist(), strict=True))

    def forget(self, paths: Set[str] | None) -> None:
        """Discard the cached state of these prims, or with ``None`` of all prims."""
        for table in self.lengths.values():
            for path in list(table) if paths is None else paths:
                table.pop(path, None)
        for known in (self.classified, self.prepared, *self.kinds.values(), *self.published.values()):
            known -= set(known) if paths is None else paths
        if paths is not None:
            self.unchecked -= paths
            self.moved -= paths
