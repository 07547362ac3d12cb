"""The package metadata of the double, for programs that ask which ovrtx is installed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    """A double's package metadata. It is also the ``sys.meta_path`` finder that returns that metadata."""

    def __init__(self, name: str, version: str) -> None:
        self._name, self._text = name, f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    def find_spec(self, *args: object) -> None:
        """Find no module. The import system calls this on every finder in ``sys.meta_path``."""

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        return [self] if (getattr(context, "name", None) or self._name).lower() == self._name else []


@contextlib.contextmanager
def installed_as(name: str, version: str) -> Iterator[None]:
    """Make ``importlib.metadata`` find this version of a package, whatever version is really installed."""
    finder = _Distribution(name, version)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
