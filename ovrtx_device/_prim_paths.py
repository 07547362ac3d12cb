"""Checking the prim paths of a stage binding."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any


def checked_paths(paths: Iterable[str]) -> list[str]:
    """ovstage takes relative and property paths without a word, and its refusals do not name the path."""
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise TypeError(f"Expected a list of prim paths, found {paths!r}. For one prim, pass [path].")
    if isinstance(paths, set | frozenset):
        raise TypeError("Expected the prim paths in the order of your data, found a set, which has none. Pass a list.")
    texts = [str(path) for path in paths]  # an Sdf.Path will do
    for index, text in enumerate(texts):
        if not text.startswith("/") or not all(map(str.isidentifier, text[1:].split("/"))):
            raise ValueError(
                f"Expected an absolute prim path such as '/World/env_0/Cube', found {text!r} at index {index}. Each "
                "name is made of letters, digits and underscores, and does not start with a digit."
            )
    if len(set(texts)) != len(texts):
        text, times = collections.Counter(texts).most_common(1)[0]
        raise ValueError(
            f"Expected each prim path once, found {text!r} {times} times. Drop the repeats and their data."
        )
    return texts


def require_existing(ovstage: Any, stage: Any, dictionary: Any, query: Any, paths: list[str]) -> None:
    """Every prim that a stage has, sealed or not, has the derived attribute ``usd-path``."""
    found: set[str] = set()
    latest = ovstage.OrdinalRange.latest(2**64 - 1)
    with stage.read_attributes(query, [dictionary.intern_token("usd-path")], latest) as read:
        read.wait()
        for group in read.groups():
            names = dictionary.get_path_strings(group.prim_list)
            found.update(names[group.prim_index(index)] for index in range(group.prim_count))
            stage.release_group(group)
    if missing := [path for path in paths if path not in found]:
        raise ValueError(
            f"Expected the stage to have every prim, found {len(missing)} of {len(paths)} missing, the first of them "
            f"{missing[0]!r}. Check the path, and load the scene before you bind."
        )
