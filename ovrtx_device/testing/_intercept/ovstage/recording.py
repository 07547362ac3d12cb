"""Logs ovstage's calls and injects failures, for ``Doubles.calls`` and ``Doubles.fail_next``.

It also updates each stage's history, and warns about leaked queries.
"""

from __future__ import annotations

import functools
import gc
import warnings
import weakref
from typing import Any

from ovrtx_device.testing._intercept import call_log
from ovrtx_device.testing._intercept.ovstage.arguments import handle_of
from ovrtx_device.testing._intercept.ovstage.history import StageHistory, Stages
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches
from ovrtx_device.testing._ordering.sites import Site, user_site

_RECORDED = {
    "Stage": "__init__ destroy query query_from_path_list write_attribute write_attributes read_attributes "
    "advance_write_floor get_attribute_write_floor clone compute_hierarchy delete_attributes map_attribute "
    "unmap_group unmap_attribute",
    "PathDictionary": "create_path_list_from_strings destroy_path_list destroy",
    "Operation": "wait",
    "population": "open_usd open_usd_from_string add_usd_reference add_usd_reference_from_string remove_usd "
    "reset_usd apply_usd_changes update_from_usd_time",
}
_SKIPPED_IF_THEY_FAIL = ("write_attribute", "write_attributes", "advance_write_floor", "delete_attributes")
_CHANGES = {
    "Stage": "write_attribute write_attributes delete_attributes map_attribute clone",
    "population": "open_usd open_usd_from_string open_usd_with_desc open_usd_from_string_with_desc "
    "repopulate_usd_with_desc apply_usd_changes update_from_usd_time",
}


def _call_name(owner: str, function: str) -> str:
    return f"{owner}.{function}".removeprefix("population.").removesuffix(".__init__")


call_log.CALL_NAMES.update(_call_name(owner, name) for owner, names in _RECORDED.items() for name in names.split())
call_log.CALL_NAMES.add("Query.release")


class StageRecording:
    def __init__(self, ovstage: Any, stages: Stages) -> None:
        self._ovstage, self._stages = ovstage, stages
        self._failures: weakref.WeakKeyDictionary[Any, BaseException] = weakref.WeakKeyDictionary()  # by operation
        self._queries: dict[tuple[StageHistory, int], Site] = {}  # by stage and handle, until they are released

    def install(self, patches: Patches) -> None:
        ovstage, stage = self._ovstage, self._ovstage.Stage
        # Wrap the finalizers first, since the garbage collector may run one while the other wrappers are installed.
        for kind in (stage, ovstage.PathDictionary, ovstage.PathList, ovstage.Query, ovstage.Read):
            patches.intercept(kind, "__del__", Depth.RECORDING, _unrecorded)
        for owner, names in _RECORDED.items():
            for name in names.split():
                handler = functools.partial(self._record, _call_name(owner, name))
                patches.intercept(getattr(ovstage, owner), name, Depth.RECORDING, handler)
        patches.intercept(stage, "release_query", Depth.RECORDING, functools.partial(self._record, "Query.release"))
        for owner, names in _CHANGES.items():
            for name in names.split():  # ovstage implements each blocking call with its _async version
                twin = f"{name}_async" if hasattr(getattr(ovstage, owner), f"{name}_async") else name
                handler = functools.partial(self._change, _call_name(owner, name))
                patches.intercept(getattr(ovstage, owner), twin, Depth.BOOKKEEPING, handler)
        patches.intercept(ovstage.Operation, "wait", Depth.BOOKKEEPING, self._wait)
        patches.intercept(stage, "__init__", Depth.BOOKKEEPING, self._create)
        patches.intercept(stage, "destroy", Depth.BOOKKEEPING, self._destroy)
        patches.intercept(stage, "query query_from_path_list", Depth.BOOKKEEPING, self._open_query)
        patches.intercept(stage, "release_query", Depth.BOOKKEEPING, self._release_query)

    def warn_of_leaks(self) -> None:
        """Warn about queries that were never released.

        ovstage warns when such a query is collected, but that may never happen, because the call log keeps queries
        alive.
        """
        if self._queries:
            gc.collect()  # an unreachable owner may release its queries when it is collected
        # The queries of a stage that has not been destroyed can still be released.
        sites = [site for (stage, _), site in self._queries.items() if stage.destroyed]
        if sites:
            others = f", nor were {len(sites) - 1} more" if len(sites) > 1 else ""
            message = (
                f"The ovstage query made here was never released{others}. "
                "Call query.release().wait(), or make the query in a `with` statement."
            )
            warnings.warn_explicit(message, ResourceWarning, sites[0].file, sites[0].line)

    def _record(self, name: str, call: Intercepted) -> Any:
        if not call_log.is_recording():
            return call.run()
        arguments = {} if name == "Query.release" else call.arguments()
        # StageWriter uses ordinal 0 as a marker, which seals nothing.
        if name == "Stage.advance_write_floor" and arguments["ordinal"] == 0:
            return call.run()
        return call_log.run_recorded(name, arguments, functools.partial(self._run_or_fail, call))

    def _run_or_fail(self, call: Intercepted) -> Any:
        failure = call_log.take_late_failure()
        if failure is None:
            return call.run()
        # Sealing ordinal 0 gives an operation that changes nothing.
        result = call.receiver.advance_write_floor(0) if call.name in _SKIPPED_IF_THEY_FAIL else call.run()
        operation = getattr(result, "op", result)
        if not isinstance(operation, self._ovstage.Operation):
            raise failure
        self._failures[operation] = failure
        return result

    def _wait(self, call: Intercepted) -> Any:
        result = call.run()
        if failure := self._failures.pop(call.receiver, None):
            raise failure
        return result

    def _change(self, name: str, call: Intercepted) -> Any:
        history = self._stages.history(call.receiver)
        history.announce(name)
        result = call.run()
        if getattr(getattr(result, "op", result), "ok", True):
            history.last_written = max(history.last_written, call["ordinal"])
        return result

    def _create(self, call: Intercepted) -> None:
        call.run()
        self._stages.history(call.receiver)

    def _destroy(self, call: Intercepted) -> None:
        history = self._stages.history(call.receiver)
        try:
            if not history.destroyed:
                history.announce("Stage.destroy")
        finally:
            call.run()
            history.destroyed = True

    def _open_query(self, call: Intercepted) -> Any:
        query = call.run()
        if handle := handle_of(query):
            self._queries[self._stages.history(call.receiver), handle] = user_site()
        return query

    def _release_query(self, call: Intercepted) -> Any:
        self._queries.pop((self._stages.history(call.receiver), handle_of(call["query"])), None)
        return call.run()


def _unrecorded(call: Intercepted) -> None:
    with call_log.unrecorded():
        call.run()
