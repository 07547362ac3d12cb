"""The ovstage query for a list of prims, and reads of those prims' existence, types and attributes."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ovrtx_device._core.errors import clean_up_after, close_after, run_all
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device._core.prim_paths import as_texts, check_paths
from ovrtx_device.stage._columns import Column, paths_where, read_by_path, read_columns
from ovrtx_device.stage._errors import has_code, unless_destroyed
from ovrtx_device.stage._ledger import PathList
from ovrtx_device.stage._operations import wait_until_idle
from ovrtx_device.stage._ovstage import LATEST, STAGE_INFO, import_ovstage, path_text, raw_id, token_text
from ovrtx_device.stage._paths import make_path_list
from ovrtx_device.stage._shared import shared_state
from ovrtx_device.stage._tensors import ValueType


class Prims:
    """A query for a list of paths. Creating one takes microseconds for each path, so all users of a list share it.

    Hold the stage's lock while you use it. Reads also need ``HeldInterrupts``: a read that Ctrl-C leaves unreleased
    makes later writes fail permanently.
    """

    def __init__(self, stage: Any, paths: tuple[str, ...]) -> None:
        self.stage, self.paths, self.path_list = stage, paths, PathList(paths)
        self.edits = 0
        """The number of edits so far that may have removed or reloaded some of these prims."""
        self._users, self._existed_at = 0, -1
        self._releases: list[Callable[[], object]] = []
        self._list_in_our_order: object = None
        try:
            self.dictionary = dictionary = import_ovstage().PathDictionary(stage)
            self._releases.append(dictionary.destroy)
            self._handle = path_list = make_path_list(dictionary, paths)
            self._releases.append(lambda: dictionary.destroy_path_list(path_list))
            self.query = query = stage.query_from_path_list(path_list)
            self._releases.append(lambda: query.release().wait())
        except BaseException as error:
            clean_up_after(error, self.close)
            raise

    @classmethod
    def open(cls, stage: Any, paths: Iterable[str]) -> Prims:
        """Check ``paths``, and return their query. Call ``close`` once for each call of this."""
        texts, open_prims = as_texts(paths), shared_state(stage).open_prims
        prims: Prims | None = open_prims.get(texts)
        if prims is None:
            check_paths(texts)
            prims = open_prims[texts] = cls(stage, texts)
        prims._users += 1
        return prims

    def close(self) -> None:
        self._users -= 1
        if self._users <= 0:
            with HeldInterrupts():
                shared_state(self.stage).open_prims.pop(self.paths, None)
                releases, self._releases = self._releases[::-1], []
                run_all(functools.partial(unless_destroyed, release) for release in releases)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def __len__(self) -> int:
        return len(self.paths)

    @contextlib.contextmanager
    def read(self, attribute: str, ordinal: int = LATEST, **options: Any) -> Iterator[list[Column]]:
        """Blocks until the stage has run what is queued."""
        if not self.paths:
            yield []
            return
        wait_until_idle(self.stage)
        with read_columns(self.stage, self.query, self.dictionary.intern_token(attribute), ordinal, **options) as found:
            yield found

    def positions(self, column: Column) -> NDArray[Any]:
        """The index in ``paths`` of each prim of a column, which has its own path list, usually a copy of ours."""
        if column.prim_list not in (self._handle, self._list_in_our_order):
            theirs, ours = map(self.dictionary.get_paths, (column.prim_list, self._handle))
            if theirs != ours:
                position = {path: index for index, path in enumerate(ours)}
                return np.array([position[theirs[index]] for index in column.prims()])
            self._list_in_our_order = column.prim_list
        return column.prims()

    def absent_from(self, columns: list[Column]) -> list[str]:
        if len(columns) == 1 and len(columns[0]) == len(self):
            return []
        absent = np.ones(len(self), bool)
        for column in columns:
            absent[self.positions(column)] = False
        return [self.paths[index] for index in np.flatnonzero(absent)]

    def require_existing(self, advice: str = "Check the path, and load the scene first.") -> None:
        """Raise if a prim is missing. After one success, this reads the stage again only if the scene was edited."""
        if self._existed_at != self.edits and (missing := self.missing()):
            raise ValueError(
                f"Expected the stage to have every prim, found {len(missing)} of {len(self)} missing, the first of "
                f"them {missing[0]!r}. {_advice_for(self.stage, missing[0], advice)}"
            )
        self._existed_at = self.edits

    def of_kind(self, kind: str) -> list[str]:
        """The prims of one type, sealed or not."""
        try:
            with self.read("usd-prim-type") as columns:
                token = raw_id(self.dictionary.intern_token(kind))
                found = [self.positions(column)[np.ravel(column.host_values()) == token] for column in columns]
                return [self.paths[position] for positions in found for position in positions.tolist()]
        except RuntimeError as error:
            if not has_code(error, "WRITE_FLOOR_VIOLATION"):
                raise
        return paths_where(self.stage, kind=kind, among=self.paths)

    def lacking(self, attribute: str) -> list[str]:
        """The prims that do not have an attribute, sealed or not."""
        try:
            with self.read(attribute) as columns:
                return self.absent_from(columns)
        except RuntimeError as error:
            if not has_code(error, "WRITE_FLOOR_VIOLATION"):
                raise
        having = set(paths_where(self.stage, has=attribute, among=self.paths))
        return [path for path in self.paths if path not in having]

    def stored_types(self, attribute: str) -> set[ValueType] | None:
        """Each type that these prims hold ``attribute`` as; ``None`` if it is unsealed, and so cannot be read."""
        try:
            with self.read(attribute) as columns:
                return {column.value_type() for column in columns}
        except RuntimeError as error:
            if has_code(error, "WRITE_FLOOR_VIOLATION"):
                return None
            raise

    def near_name(self, attribute: str, usual: Iterable[str]) -> str | None:
        """Return the name that ``attribute`` seems to misspell, among these prims' attributes and ``usual``."""
        # A new query, since a query caches its first attribute list.
        with self.stage.query_from_path_list(self._handle) as query:
            names = {token_text(self.dictionary, raw_id(token)) for token in query.result().attributes}
        names.update(usual)
        likeness, name = max((_likeness(attribute, name), name) for name in names)
        return name if likeness >= 0.8 and attribute not in names else None

    def missing(self) -> list[str]:
        """The prims that the stage lacks, sealed or not.

        If a removed prim was ever written, a query that names it still returns its ``usd-path``. A query of the whole
        stage does not, but is slower. So first read ``purpose``, which every drawable prim has, and query the whole
        stage only if that leaves a prim in doubt.
        """
        try:
            with self.read("purpose") as columns:
                if not self.absent_from(columns):
                    return []
        except RuntimeError as error:
            if not has_code(error, "WRITE_FLOOR_VIOLATION"):  # as for a clone that is not sealed yet
                raise
        with self.stage.query() as everything:
            everything.wait()
            with read_columns(self.stage, everything, self.dictionary.intern_token("usd-path")) as columns:
                present = np.concatenate([np.empty((0, 1), np.uint64), *(column.host_values() for column in columns)])
        ours = np.array([raw_id(path) for path in self.dictionary.get_paths(self._handle)], np.uint64)
        return [self.paths[index] for index in np.flatnonzero(~np.isin(ours, present))]


def has_opened_usd(stage: Any) -> bool:
    with Prims.open(stage, [STAGE_INFO]) as info:
        return not info.lacking("upAxis")


def has_scene(stage: Any) -> bool:
    """Whether any prim came from USD. A prim created by a write has no type, and ovstage adds one typed prim itself."""
    ovstage = import_ovstage()
    with stage.query(ovstage.Filter([ovstage.Predicate("usd-prim-type", ovstage.FilterOp.HAS)])) as typed:
        typed.wait()
        return bool(typed.result().total_prim_count > 1)


def _advice_for(stage: Any, path: str, advice: str) -> str:
    """``advice``, unless the missing prim is in a prototype of a PointInstancer, which ovstage renames."""
    attribute = "_originalUsdPath"
    try:
        originals = read_by_path(stage, paths_where(stage, has=attribute), attribute)
    except RuntimeError as error:
        if has_code(error, "WRITE_FLOOR_VIOLATION"):
            return f"{advice} If it is a prototype of a PointInstancer, ovstage has renamed it to proto0, proto1, etc."
        raise
    with import_ovstage().PathDictionary(stage) as dictionary:
        found = [new for new, old in originals.items() if f"{path_text(dictionary, old[0])}/".startswith(f"{path}/")]
    if not found:
        return advice
    return (
        f"ovstage renames the prototypes of a PointInstancer, and has this one's geometry at {min(found)!r}. Use that."
    )


def _likeness(typed: str, name: str) -> float:
    """Score two names' similarity from 0 to 1. A different trailing number or namespace counts as deliberate."""
    if re.sub(r"[\d_]+$", "", typed) == re.sub(r"[\d_]+$", "", name):
        return 0.0
    (typed_space, _, typed_end), (space, _, end) = (text.strip().casefold().rpartition(":") for text in (typed, name))
    if typed_end == end and not typed_space:
        return 0.9 if space else 1.0
    spaces = difflib.SequenceMatcher(None, typed_space, space).quick_ratio()  # which ignores the order of letters
    return min(spaces, difflib.SequenceMatcher(None, typed_end, end).ratio())
