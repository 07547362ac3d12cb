"""Sets up checking in each process of a checked program, before the program's first line runs.

Checking starts, and this package is imported, only when the program imports Warp, torch, ovstage or a related library.
Any setting that the program makes before that import therefore still takes effect.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

VARIABLE = "OVRTX_DEVICE_CHECK"
"""The environment variable that names the run's folder, which holds the ``SETTINGS`` file and each process's record."""
SETTINGS = "settings"
BLAME_PLUGIN = "ovrtx_device.testing._run.blame"

_HERE = os.path.dirname(os.path.abspath(__file__))
_PREFIXES = {"PYTHONPATH": (os.path.join(_HERE, "site"), os.pathsep), "PYTEST_PLUGINS": (BLAME_PLUGIN, ",")}
_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOPqRsuvx]*[EIS]\w*")


def with_watch(environment: Mapping[Any, Any], folder: str) -> dict[str, str]:
    """Return ``environment`` with the variables that make a Python process check itself.

    A folder that ``environment`` already names is kept, so that a nested check uses its own.
    """
    changed = {VARIABLE: folder} | {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    for name, (first, separator) in _PREFIXES.items():
        others = changed[name].split(separator) if changed.get(name) else []
        changed[name] = separator.join([first, *(other for other in others if other != first)])
    return changed


def write_record(folder: str, name: str, record: dict[str, Any]) -> None:
    """Write a process's record atomically.

    If that fails, rename the previous record to ``.lost``, which needs no disk space.
    """
    path = os.path.join(folder, name)
    try:
        with open(f"{path}.new", "w", encoding="utf-8") as file:
            json.dump(record, file)
        os.replace(f"{path}.new", f"{path}.json")
    except OSError:
        with contextlib.suppress(OSError):  # the run is over, and its folder was deleted
            os.rename(f"{path}.json", f"{path}.lost")


@contextlib.contextmanager
def children_watched(folder: str, when_imported: Callable[..., Callable[[], None]]) -> Iterator[None]:
    """Keep the check's variables in child processes' environments, even if the program changes or removes them."""
    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
            undo.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

        def change_variable(original: Callable[..., None], name: Any, *value: Any) -> None:
            if (text := os.fsdecode(name)) in (VARIABLE, *_PREFIXES):
                putenv(text, with_watch({name: value[0]} if value else {}, folder)[text])
            else:
                original(name, *value)

        def start(original: Callable[..., None], process: Any, args: Any, *rest: Any, **options: Any) -> None:
            if options.get("env") is not None:
                options["env"] = with_watch(options["env"], folder)
            original(process, args, *rest, **options)
            _note_unwatched(folder, process.pid, process.args)

        putenv = os.putenv
        replace(os, "putenv", change_variable)
        replace(os, "unsetenv", change_variable)
        undo.callback(when_imported("subprocess", lambda module: replace(module.Popen, "__init__", start)))
        yield


def _note_unwatched(folder: str, pid: int, args: Any) -> None:
    words = os.fsdecode(args).split() if isinstance(args, str | bytes | os.PathLike) else [*map(os.fsdecode, args)]
    if not words or not os.path.basename(words[0]).startswith("python"):
        return
    for word in words[1:]:
        if _IGNORES_PYTHONPATH.fullmatch(word):
            # This library's own driver probe is exempt.
            if not any(other.endswith(os.path.join("gpus", "_drivers", "_child.py")) for other in words):
                write_record(folder, f"{pid}-unwatched", {"unwatched": " ".join(words)[:200], "option": word})
            return
        if word in ("-c", "-m") or word.endswith(".py"):
            return


class _Starter:
    """Starts checking this process.

    It is also an import finder, so that a simulated run's ovrtx double is found by a program that looks for ovrtx
    before it imports anything else.
    """

    def __init__(self, folder: str, is_simulated: bool) -> None:
        self._folder, self._is_simulated, self._has_started = folder, is_simulated, False
        self.finish: Callable[[], None] = lambda: None

    def start(self, module: ModuleType | None = None) -> None:
        is_inside_ours = "ovrtx_device" in sys.modules and module is not sys.modules["ovrtx_device"]
        if self._has_started or is_inside_ours:  # start() is called again when ovrtx_device has been imported
            return
        self._has_started = True
        try:
            self.finish = importlib.import_module("ovrtx_device.testing._run.process").watch_process(self._folder).close
        except Exception as error:
            fault = f"The process {' '.join(sys.orig_argv)[:200]!r} was not checked: {type(error).__name__}: {error}."
            write_record(self._folder, f"{os.getpid()}-failed", {"fault": fault})

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name == "ovrtx" and self._is_simulated:
            self.start()
            return getattr(sys.modules.get(name), "__spec__", None)
        return None

    def find_distributions(self, context: Any = None) -> list[Any]:
        if not (self._is_simulated and getattr(context, "name", None) == "ovrtx") or self._has_started:
            return []
        self.start()
        return list(sys.modules["importlib.metadata"].distributions(name="ovrtx"))


class _OurPackage:
    """A fallback import finder for ``ovrtx_device``, for a program whose own ``sys.path`` lacks it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        return importlib.machinery.PathFinder.find_spec(name, [root]) if name == "ovrtx_device" else None


def prepare(when_imported: Callable[..., Callable[[], None]]) -> None:
    try:
        with open(os.path.join(folder := os.environ[VARIABLE], SETTINGS), encoding="utf-8") as file:
            is_simulated = json.load(file)["simulate"] is not None
    except (KeyError, FileNotFoundError):  # the run is over
        return
    starter, stack = _Starter(folder, is_simulated), contextlib.ExitStack()
    stack.enter_context(children_watched(folder, when_imported))
    atexit.register(stack.close)
    atexit.register(lambda: starter.finish())  # registered first, so it runs after the program's own handlers
    sys.meta_path[:] = [starter, *sys.meta_path, _OurPackage()]
    for name in ("ovrtx_device", "warp", "torch", "ovstage", *["ovrtx", "cupy", "jax"] * (not is_simulated)):
        when_imported(name, starter.start)
