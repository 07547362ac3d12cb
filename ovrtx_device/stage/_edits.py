"""Detecting the edits that the application makes to a stage by calling ovstage directly.

ovstage cannot report what has changed: a read of a range of ordinals shows neither a reload nor every removal, and
reading each binding's prims back would cost more than a small frame does. This module therefore wraps the mutating
methods of one stage object. The wrappers record each edit in the stage's shared state, and forward the call unchanged.
Other stages, and ovstage's classes, are not patched.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ovrtx_device.stage._errors import unless_destroyed
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import import_ovstage, raw_id, token_text
from ovrtx_device.stage._prims import has_opened_usd
from ovrtx_device.stage._shared import shared_state

_LISTS = {"clone_async": (1, "target_paths"), "delete_attributes": (1, "attributes"), "write_attributes": (1, "writes")}
_ONE_ATTRIBUTE = {"write_attribute": (1, "attribute"), "map_attribute": (1, "attribute")}
_OPENS = "ovstage_population_open_usd"
_APPLIES = ("ovstage_population_apply_usd", "ovstage_population_repopulate_usd", _OPENS)
_EDITS_USD = ("ovstage_population_add_usd", "ovstage_population_remove_usd", "ovstage_population_reset_usd")


def watch_edits(stage: Any) -> None:
    """Wrap the stage's mutating calls for the rest of its life, so that they update its shared state. Idempotent."""
    if not isinstance(stage._lib, _WatchedLibrary):
        reference = weakref.ref(stage)  # a reference cycle would delay the stage's finalizer
        stage._lib = _WatchedLibrary(stage._lib, reference)
        for name in (*_LISTS, *_ONE_ATTRIBUTE):
            setattr(stage, name, functools.partial(_call_method, reference, name, vars(stage).get(name)))


def allow_for_earlier_edits(stage: Any) -> None:
    """If a scene was loaded before ``watch_edits`` ran, assume that it has been edited. Blocks to read the stage."""
    shared = shared_state(stage)
    if has_opened_usd(stage):
        shared.has_unapplied_usd = shared.needs_hierarchy = shared.needs_render_settings = True
    shared.may_have_earlier_edits = False


def _call_method(reference: Callable[[], Any], name: str, replaced: Any, /, *args: Any, **kwargs: Any) -> Any:
    stage = reference()
    method, shared = replaced or getattr(type(stage), name), shared_state(stage)
    if not replaced and hasattr(method, "__get__"):  # a test's mock on the class is not bound
        method = method.__get__(stage)
    with shared.lock:
        if shared.is_our_call:
            return method(*args, **kwargs)
        position, keyword = _LISTS.get(name) or _ONE_ATTRIBUTE[name]
        subject: Any = args[position] if len(args) > position else kwargs.get(keyword)
        if hasattr(subject, "__next__"):  # an iterator, which can be read only once
            subject = list(subject)
            if keyword in kwargs:
                kwargs[keyword] = subject
            else:
                args = (*args[:position], subject, *args[position + 1 :])
        result = method(*args, **kwargs)
        if name == "clone_async":
            shared.clone_sources.update(dict.fromkeys(subject, args[0] if args else kwargs["source_path"]))
            shared.needs_hierarchy = True
        elif name == "write_attributes":
            _note_writes(stage, [write.attribute for write in subject])
        elif name == "delete_attributes":
            shared.note_edit()
            shared.needs_hierarchy = True
        else:
            _note_writes(stage, [subject])
        return result


def _note_writes(stage: Any, attributes: list[Any]) -> None:
    shared = shared_state(stage)
    for attribute in attributes:
        if not isinstance(attribute, str):
            with import_ovstage().PathDictionary(stage) as dictionary:
                attribute = token_text(dictionary, raw_id(attribute))
        shared.note_attribute(attribute)
        shared.shapes.lengths.pop(attribute, None)
        if attribute in shared.ledgers:
            shared.ledgers[attribute].outdate(None)


class _WatchedLibrary:
    """Wraps a stage's handle to ovstage's C library, which every function of ``ovstage.population`` calls through."""

    def __init__(self, library: Any, reference: Callable[[], Any]) -> None:
        self._library, self._reference = library, reference

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)
        if name.startswith((*_APPLIES, *_EDITS_USD)):
            return functools.partial(_call_population, self._reference(), name, function)
        return function


def _call_population(stage: Any, name: str, function: Any, *args: Any) -> Any:
    shared = shared_state(stage)
    with shared.lock:
        if shared.is_our_call:
            return function(*args)
        if name.startswith(_APPLIES):
            # Population runs on its own thread, so the queued writes must finish first. write_floor waits for them.
            unless_destroyed(lambda: shared.raise_floor(write_floor(stage)))
            shared.note_edit()
            shared.usd_applied_above = shared.floor
            shared.usd_opened_above = shared.floor if name.startswith(_OPENS) else shared.usd_opened_above
            shared.needs_hierarchy = shared.needs_render_settings = True
            shared.may_have_earlier_edits = False
        if not name.endswith("usd_time"):
            shared.has_unapplied_usd = name.startswith(_EDITS_USD)
        result = function(*args)
        if not result.status:
            shared.usd_operation = result.op_index
        return result
