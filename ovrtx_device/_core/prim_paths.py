"""Validates USD prim paths, and lists their ancestors."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

_PLAIN_PATHS = re.compile(r"(?:(?:/[A-Za-z_]\w*+)++\n)*+", re.ASCII)


def as_texts(paths: Iterable[str]) -> tuple[str, ...]:
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise TypeError(f"Expected a list of prim paths, found {paths!r}. For one prim, pass [path].")
    if isinstance(paths, set | frozenset):
        raise TypeError("Expected the prim paths in the order of your data, found a set, which has none. Pass a list.")
    return tuple(map(str, paths))  # this also accepts an Sdf.Path


def is_prim_path(text: str) -> bool:
    return text.startswith("/") and all(map(str.isidentifier, text[1:].split("/")))


def lineage(path: str) -> list[str]:
    """A prim's path, and then that of each ancestor up to its root prim."""
    return [path.rsplit("/", up)[0] for up in range(path.count("/"))]


def check_paths(texts: tuple[str, ...]) -> None:
    """Raise ``ValueError`` unless the paths are distinct, absolute prim paths.

    ovstage silently accepts relative and property paths, and its errors for other paths do not name the path.
    """
    lines = "\n".join((*texts, ""))
    if not _PLAIN_PATHS.fullmatch(lines) or lines.count("\n") != len(texts):  # the regex accepts only ASCII
        for index, text in enumerate(texts):
            if not is_prim_path(text):
                raise ValueError(
                    f"Expected an absolute prim path such as '/World/env_0/Cube', found {text!r} at index {index}. "
                    "Each name is made of letters, digits and underscores, and does not start with a digit."
                )
    if len(set(texts)) != len(texts):
        text, times = collections.Counter(texts).most_common(1)[0]
        raise ValueError(
            f"Expected each prim path once, found {text!r} {times} times. Drop the repeats and their data."
        )
