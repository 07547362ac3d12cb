"""Checking a list of prim paths, and giving it to ovstage."""

from __future__ import annotations

import collections
import ctypes
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_PLAIN_PATHS = re.compile(r"(?:(?:/[A-Za-z_]\w*+)++\n)*+", re.ASCII)


def as_texts(paths: Iterable[str]) -> tuple[str, ...]:
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise TypeError(f"Expected a list of prim paths, found {paths!r}. For one prim, pass [path].")
    if isinstance(paths, set | frozenset):
        raise TypeError("Expected the prim paths in the order of your data, found a set, which has none. Pass a list.")
    return tuple(map(str, paths))  # an Sdf.Path will do


def is_prim_path(text: str) -> bool:
    return text.startswith("/") and all(map(str.isidentifier, text[1:].split("/")))


def check_paths(texts: tuple[str, ...]) -> None:
    """ovstage takes relative and property paths without a word, and its refusals do not name the path."""
    lines = "\n".join((*texts, ""))
    if not _PLAIN_PATHS.fullmatch(lines) or lines.count("\n") != len(texts):  # the quick check knows only ASCII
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


def make_path_list(dictionary: Any, paths: Sequence[str]) -> Any:
    """``create_path_list_from_strings`` for checked paths, several times faster.

    ovstage spends most of that call packing the strings for C, one at a time. Where its packer gives what it gives in
    0.2 and 0.3, our own dictionary object gets one that packs all at once.
    """
    packer = getattr(type(dictionary), "_string_array", None)
    kind = packer([])[0]._type_ if packer and len(paths) > 16 else None
    if kind is None or kind._fields_ != [("ptr", ctypes.c_char_p), ("length", ctypes.c_size_t)]:
        return dictionary.create_path_list_from_strings(list(paths))
    text = np.frombuffer("\0".join((*paths, "")).encode(), np.uint8)
    ends = np.flatnonzero(text == 0)
    starts = np.r_[0, ends[:-1] + 1]
    table = (kind * len(paths)).from_buffer(np.stack([text.ctypes.data + starts, ends - starts], axis=1))
    dictionary._string_array = lambda _: (table, text)
    try:
        return dictionary.create_path_list_from_strings(paths)
    finally:
        del dictionary._string_array
