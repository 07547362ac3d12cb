"""Adding prims to a scene, and removing them."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path

from ovrtx_device.stage._columns import paths_where
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._materials import load_into_clones
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._templates import clone, delete_subtrees, template

_ROOT = "/_OvrtxDeviceTemplate"


def spawn(frames: Frames, paths: Iterable[str], usd: str | os.PathLike[str]) -> None:
    source = _text_or_file(usd)
    with Prims.open(frames.stage, paths) as prims:
        targets = list(prims.paths)
        if taken := set(targets) - set(prims.missing()):
            raise ValueError(
                f"The stage has a prim at {min(taken)!r} already. Remove it first, or choose another path."
            )
    with Prims.open(frames.stage, sorted({path.rpartition("/")[0] for path in targets} - {""})) as parents:
        parents.require_existing("It would be the parent of a new prim. Check the path, or spawn the parent first.")
    if not targets:
        return
    frames.require_open_ordinal()
    with template(frames, _ROOT, source), Prims.open(frames.stage, [_ROOT]) as root:
        if root.lacking("usd-prim-type") and not paths_where(frames.stage, below=[_ROOT]):
            raise ValueError(
                f"Expected {'the text' if isinstance(source, str) else repr(str(source))} to have a default prim, "
                'found none. Put (defaultPrim = "Name") after its first line, with the name of one of its root prims.'
            )
        clone(frames, _ROOT, targets)
        load_into_clones(frames, _ROOT, targets)


def remove(frames: Frames, paths: Iterable[str]) -> None:
    with Prims.open(frames.stage, paths) as prims:
        prims.require_existing("Check the path. It may have been removed already.")
        if len(prims):
            frames.require_open_ordinal()
            delete_subtrees(frames, list(prims.paths))


def _text_or_file(usd: str | os.PathLike[str]) -> str | Path:
    if not isinstance(usd, str | os.PathLike):
        raise TypeError(f"Expected the path of a USD file, or USDA text; found {type(usd).__name__}.")
    if isinstance(usd, str) and (text := usd.lstrip("\ufeff \t\r\n")).startswith("#usda"):
        return text
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(usd))):
        found = reprlib.repr(usd) if "\n" in path else repr(os.fspath(usd))
        raise ValueError(
            f"Expected the path of a USD file, or USDA text that starts with '#usda 1.0'; found {found}, and there is "
            "no such file. For a URL, spawn USDA text that references it."
        )
    return Path(path)
