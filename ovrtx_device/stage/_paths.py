"""Creating an ovstage path list quickly from many prim paths."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np


def make_path_list(dictionary: Any, paths: Sequence[str]) -> Any:
    """``create_path_list_from_strings`` for paths that are already validated, several times faster.

    ovstage spends most of that call packing the strings for C, one at a time. If its packer returns the struct layout
    of ovstage 0.2 and 0.3, this patches our own dictionary object, for one call, to use strings that NumPy has packed.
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
