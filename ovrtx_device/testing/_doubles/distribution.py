"""The package metadata of the double, for programs that ask which ovrtx is installed."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    """The metadata of a double, and the finder of it."""

    def __init__(self, name: str, version: str) -> None:
        self._name, self._text = name, f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    def find_spec(self, *args: object) -> None:
        """Every finder is asked for modules too."""

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        return [self] if (getattr(context, "name", None) or self._name).lower() == self._name else []


@contextlib.contextmanager
def installed_as(name: str, version: str) -> Iterator[None]:
    """Make ``importlib.metadata`` find this version of a package, whichever is installed."""
    finder = _Distribution(name, version)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
