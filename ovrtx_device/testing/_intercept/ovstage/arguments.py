"""Normalizes the arguments of ovstage's calls, each of which can be given in several forms."""

from __future__ import annotations

import dataclasses
from typing import Any

from ovrtx_device.stage._ovstage import raw_id
from ovrtx_device.testing._intercept.dlpack import GPU_DEVICE_TYPES, DLDeviceType
from ovrtx_device.testing._intercept.patching import Intercepted
from ovrtx_device.testing._ordering.ovstage_calls import Placement


def described_tensors(ovstage: Any, tensors: Any) -> list[Any]:
    """Convert a write's tensors to ``DLTensor``s as ovstage would.

    These are passed on to ovstage, so each ``__dlpack__`` still runs only once.
    """
    items = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [item if isinstance(item, ovstage.DLTensor) else ovstage.make_dltensor(item) for item in items]


def writes_of(ovstage: Any, call: Intercepted) -> list[Any]:
    """The ``WriteDesc``s of ``write_attributes``, or the one that ``write_attribute`` amounts to."""
    if call.name == "write_attribute":
        writes = [ovstage.WriteDesc(**{part.name: call[part.name] for part in dataclasses.fields(ovstage.WriteDesc)})]
    else:
        writes = list(call["writes"])
        if not all(isinstance(write, ovstage.WriteDesc) for write in writes):
            raise TypeError("write_attributes takes a list of ovstage.WriteDesc.")
    return [dataclasses.replace(write, tensors=described_tensors(ovstage, write.tensors)) for write in writes]


def run_writes(call: Intercepted, writes: list[Any], **changes: Any) -> Any:
    """Forward a ``write_attribute`` or ``write_attributes`` call with these ``WriteDesc``s."""
    return call.run(**(vars(writes[0]) if call.name == "write_attribute" else {"writes": writes}), **changes)


def attribute_name(ovstage: Any, stage: Any, attribute: Any) -> str:
    """The name of an attribute that is given either as a string or as a token."""
    if isinstance(attribute, str):
        return attribute
    try:
        with ovstage.PathDictionary(stage) as dictionary:
            return str(dictionary.token_to_string(attribute))
    except (RuntimeError, TypeError, ValueError):  # not a token of this stage: the call itself will be refused
        return repr(attribute)


def placement_of(placement: Any) -> Placement | None:
    if placement is None:
        return None
    on_gpu = placement.device_type in GPU_DEVICE_TYPES
    on_host = placement.device_type == DLDeviceType.kDLCPU
    return Placement(placement.device_id if on_gpu else None, on_host, placement.stream, placement.availability_event)


def handle_of(thing: Any) -> int:
    """The handle of a query, a read or a map, which may be given as an object or as a bare handle."""
    return int(raw_id(getattr(thing, "handle", thing)))


def tensors_of(group: Any) -> list[Any]:
    return [part.tensor(index) for part in getattr(group, "columns", [group]) for index in range(part.tensor_count)]
