"""Guards, which check before each replay that nothing a captured function can use has changed since the capture."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from ovrtx_device.graphs._arguments import key_of

Look = Callable[[], Any]


class Guards:
    """A set of guards. Each has a getter or a container, the value at capture time (kept alive), and a name."""

    def __init__(self) -> None:
        self.microseconds = 0.0
        """About how long ``find_change`` takes. It is estimated, not measured, so that every run decides alike."""
        self._objects: list[tuple[Look, Any, str]] = []
        self._values: list[tuple[Look, Any, str]] = []
        self._items: list[tuple[Any, tuple[Any, ...], str]] = []

    def watch_object(self, look: Look, name: str) -> Any:
        """Watch a place that holds an object, such as a variable, and return the object."""
        self._objects.append((look, found := look(), name))
        self.microseconds += 0.1
        return found

    def watch_value(self, look: Look, name: str, byte_count: int = 0) -> None:
        """Watch something that ``==`` compares exactly."""
        self._values.append((look, look(), name))
        self.microseconds += 0.3 + byte_count / 5000

    def watch_items(self, items: Any, name: str) -> tuple[Any, ...]:
        """Watch a list, a set or the like, and return its items."""
        found = tuple(items)
        if type(items) is list and found and all(type(item) is str for item in found):  # such as a scene's prim paths
            self.watch_value(functools.partial(operator.eq, items, list(found)), name, 20 * len(found))
        else:
            self._items.append((items, found, name))
            self.microseconds += 0.4 + 0.03 * len(found)
        return found

    def find_change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        for look, then, name in self._objects:
            if (now := look()) is not then and key_of(now) != key_of(then):
                return name
        for look, then, name in self._values:
            try:
                if look() != then:
                    return name
            except ValueError:  # it has become something that cannot be compared, such as a NumPy array
                return name
        for items, found, name in self._items:
            if len(items) != len(found) or not (all(map(operator.is_, items, found)) or _are_equal(items, found)):
                return name
        return None


def _are_equal(items: Any, found: tuple[Any, ...]) -> bool:
    return all(now is then or key_of(now) == key_of(then) for now, then in zip(items, found, strict=False))
