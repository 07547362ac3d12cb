"""The modules that stand in ``sys.modules``. They hold no state, so one that a test imported serves the next."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn


def make_module(name: str, sources: dict[Any, str], **others: Any) -> ModuleType:
    def missing(key: str) -> NoReturn:
        way_out = "Leave that part out of this test" + ", or pass real_ovstage=True" * name.startswith("ovstage")
        raise AttributeError(f"The double of {name} has no {key!r}. It may be unmodelled. {way_out}.")

    module = ModuleType(name, f"A test double of {name}, from ovrtx_device.testing.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(
        {key: getattr(source, key) for source, keys in sources.items() for key in keys.split()},
        __getattr__=missing,
        **others,
    )
    return module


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
