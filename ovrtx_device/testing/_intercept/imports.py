"""Runs a hook when the program imports a library.

Importing the library ahead of the program could change its behaviour. This module imports nothing from the package,
because ``sitecustomize`` loads it before anything else.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, hook: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Call ``hook`` with module ``name`` now if it is already imported, and whenever it is imported later.

    Returns a function that removes the hook.
    """
    if module := sys.modules.get(name):
        hook(module)
    # Install the finder even if the module is imported: it may be a double, and the real library may follow.
    finder = _Finder(name, hook)
    sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder:
    def __init__(self, name: str, hook: Callable[[ModuleType], object]) -> None:
        self._name, self._hook, self._searching = name, hook, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching or name in sys.modules:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._hook)  # type: ignore[assignment]
        return spec

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, loader: Any, hook: Callable[[ModuleType], object]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
