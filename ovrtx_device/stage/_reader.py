"""Reading an attribute back from a stage."""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Iterable
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from ovrtx_device._core.arrays import import_tensor, size_of, view_of
from ovrtx_device._core.device import DeviceAdapter, adapt
from ovrtx_device._core.dlpack_types import CUDA
from ovrtx_device._core.interrupts import HeldInterrupts
from ovrtx_device._core.rows import whole_number
from ovrtx_device._core.torch_order import make_torch_wait, unordered_torch_stream
from ovrtx_device.stage._attributes import WORLD_MATRIX, require_name
from ovrtx_device.stage._columns import Column
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import LATEST, has_placement, import_ovstage, path_text, require_stage, token_text
from ovrtx_device.stage._prims import Prims
from ovrtx_device.stage._shared import shared_state
from ovrtx_device.stage._tensors import ValueType
from ovrtx_device.typing import _Stage

wp.set_module_options({"enable_backward": False})

_BUILT_IN_TEXT = {  # ovstage returns these attributes as plain integers, with no text semantic
    **dict.fromkeys(["usd-prim-type", "usd-schemas", "usd-ancestor-types"], "TOKEN_ID"),
    **dict.fromkeys(["usd-path", "usd-parent", "usd-children"], "RELATIONSHIP_PATH_ID"),
}


def read_attribute(
    stage: _Stage, paths: Iterable[str], attribute: str, device: wp.Device, *, ordinal: int | None = None
) -> Any:
    """Copy the latest sealed values of one attribute out of a stage, in the order of ``paths``.

    The result is a new copy on ``device``, ready to use on Warp's and torch's current streams. The call blocks until
    the stage has run what is queued, and on a GPU it may wait for Warp's stream too. From ovstage 0.3, fixed-size
    values stay on the GPU; array attributes, and everything on 0.2, go through the host.

    Args:
        stage: An ``ovstage.Stage``.
        paths: Absolute prim paths, each once.
        attribute: The attribute's name. World matrices are ``"omni:fabric:worldMatrix"``: ovstage derives them from
            every write so far, sealed or not.
        device: The resolved Warp device.
        ordinal: Raise if the values are newer than this ordinal. ovstage keeps no older values to return instead.

    Returns:
        A Warp array with one value for each prim, or for an array attribute a list with one Warp array for each. Text
        comes as a list too: a string for each prim, or a list of strings, as for a relationship's targets. With no
        paths the type is unknown, and the result is an empty list.

    Raises:
        ValueError: A prim or its attribute is missing. The message names it.
        TypeError: The prims hold the attribute in different types.
        RuntimeError: A value has changed since it was sealed, or since ``ordinal``.

    Example:
        >>> import ovstage
        >>> from ovrtx_device import resolve_device
        >>> from ovrtx_device.stage import read_attribute
        >>> with ovstage.Stage("scene") as stage:
        ...     _ = ovstage.population.open_usd_from_string(stage, '#usda 1.0\\ndef Cube "Box" {}', ordinal=1)
        ...     _ = stage.advance_write_floor(1).wait()
        ...     read_attribute(stage, ["/Box"], "size", resolve_device("cpu")).numpy().tolist()
        [2.0]
    """
    require_stage(stage)
    adapter = adapt(device)
    adapter.begin_hand_off()
    require_name(attribute)
    end = LATEST if ordinal is None else whole_number(ordinal, "the ordinal", most=LATEST)
    with shared_state(stage).lock, HeldInterrupts(), Prims.open(stage, paths) as prims, adapter.made_current():
        values = _read(prims, attribute, end, adapter) if len(prims) else []
    make_torch_wait(adapter, unordered_torch_stream(adapter))
    return values


def _read(prims: Prims, attribute: str, ordinal: int, adapter: DeviceAdapter) -> Any:
    try:
        if ordinal < LATEST:
            _require_unchanged_since(prims, attribute, ordinal)
        if adapter.memory.is_cuda and has_placement():
            values = _read_on_gpu(prims, attribute, ordinal, adapter)
            if values is not None:
                return values
        return _read_through_host(prims, attribute, ordinal, adapter)
    except RuntimeError as error:
        if has_code(error, "WRITE_FLOOR_VIOLATION"):
            error.add_note(f"{attribute!r} has been written since the last commit. Commit, and then read it.")
        elif has_code(error, "OUT_OF_RANGE"):
            error.add_note(_only_latest(attribute, ordinal))
        raise


def _only_latest(attribute: str, ordinal: int) -> str:
    return f"{attribute!r} is newer than ordinal {ordinal}, and ovstage keeps only the latest values. Read it sooner."


def _require_unchanged_since(prims: Prims, attribute: str, ordinal: int) -> None:
    """Raise if the values changed after ``ordinal``, in the cases where ovstage would silently return the newer ones.

    Those are world matrices, which have no history, and every attribute before ovstage 0.3.
    """
    if ordinal <= shared_state(prims.stage).usd_applied_above:  # values that come from USD have no history either
        changed = True
    elif attribute == WORLD_MATRIX:
        changed = write_floor(prims.stage) > ordinal
    elif has_placement():
        return
    else:
        with prims.read(attribute, since=ordinal + 1) as columns:
            changed = bool(columns)
    if changed:
        raise RuntimeError(_only_latest(attribute, ordinal))


def _common_type(prims: Prims, attribute: str, columns: list[Column]) -> ValueType:
    """The type that every prim holds the attribute as."""
    if lacking := prims.absent_from(columns):
        prims.require_existing()
        near = prims.near_name(attribute, [WORLD_MATRIX])
        advice = f" Did you mean {near!r}?" if near else ""
        if attribute == WORLD_MATRIX:
            advice = " Only transformable prims that were loaded from USD, or cloned from those, have one."
        raise ValueError(
            f"{len(lacking)} of the {len(prims)} prims have no {attribute!r}, the first of them {lacking[0]!r}.{advice}"
        )
    types = [column.value_type() for column in columns]
    for column, other in zip(columns, types, strict=True):
        if (other.storage, other.is_text and other.semantic) != (
            types[0].storage,
            types[0].is_text and types[0].semantic,
        ):
            first, second = (prims.paths[prims.positions(one)[0]] for one in (columns[0], column))
            raise TypeError(
                f"{first!r} holds {attribute!r} as {types[0]}, and {second!r} as {other}. "
                "Read the prims of each type in a call of their own."
            )
    return types[0]._replace(semantic=_BUILT_IN_TEXT.get(attribute, types[0].semantic))


@wp.kernel
def _gather(rows: wp.array2d[wp.int32], table: wp.array2d[wp.uint8], out: wp.array2d[wp.uint8]) -> None:
    i, byte = wp.tid()
    out[rows[0, i], byte] = table[rows[1, i], byte]


def _read_on_gpu(prims: Prims, attribute: str, ordinal: int, adapter: DeviceAdapter) -> wp.array | None:
    """Read the values into GPU memory, or return ``None`` if they have to go through the host.

    A read that has a ``placement`` and no event is complete when it returns.
    """
    device = adapter.memory
    stream = device.stream  # read once, since another thread's array.numpy() changes it for a moment
    try:
        with prims.read(attribute, ordinal, placement=import_ovstage().Placement(CUDA, device.ordinal)) as columns:
            stored = _common_type(prims, attribute, columns)
            if stored.is_array or stored.is_text or not all(column.is_on_gpu() for column in columns):
                return None
            out = wp.empty(len(prims), stored.warp_dtype(), device)
            size, inputs = size_of(out.dtype), []
            try:
                for column in columns:
                    table = import_tensor(column.tensor(), adapter, None, "the stage's values")
                    rows = wp.array(np.stack([prims.positions(column), column.rows()]), wp.int32, device=device)
                    inputs.append([rows, *(view_of(array, wp.uint8, (len(array), size)) for array in (table, out))])
                    wp.launch(_gather, (len(column), size), inputs[-1], stream=stream)
            finally:
                adapt(device).wait_for_stream(stream)  # the stage's memory is valid only until the read ends
            return out
    except RuntimeError as error:
        # These mean an array attribute before 0.4, and a stage that cannot place its values on a GPU.
        if has_code(error, "NOT_SUPPORTED", "NOT_FOUND"):
            return None
        raise


def _read_through_host(prims: Prims, attribute: str, ordinal: int, adapter: DeviceAdapter) -> Any:
    with prims.read(attribute, ordinal) as columns:
        stored = _common_type(prims, attribute, columns)
        values = (
            np.empty(len(prims), object) if stored.is_array else np.empty((len(prims), stored.lanes), stored.scalar)
        )
        for column in columns:
            found = column.host_values()
            values[prims.positions(column)] = np.fromiter(found, object) if stored.is_array else found
    if stored.is_text:
        return [_decode(value, attribute, stored, prims.dictionary) for value in values]
    if not stored.is_array:
        return _upload(values, stored, adapter)
    whole, lengths = _upload(np.concatenate(list(values)), stored, adapter), [v.size // stored.lanes for v in values]
    starts = (np.cumsum(lengths) - lengths) * size_of(whole.dtype)
    return [view_of(whole, whole.dtype, (n,), None, start) for n, start in zip(lengths, starts.tolist(), strict=True)]


def _upload(values: NDArray[Any], stored: ValueType, adapter: DeviceAdapter) -> wp.array:
    scalars = wp.array(values.ravel(), wp.dtype_from_numpy(stored.scalar), device=adapter.memory)
    adapter.wait_for_stream(adapter.current_stream())  # so that the caller may drop the result at once
    return view_of(scalars, stored.warp_dtype(), (values.size // stored.lanes,))


def _decode(value: NDArray[Any], attribute: str, stored: ValueType, dictionary: Any) -> str | list[str]:
    if stored.semantic == "STRING":
        return value.tobytes().decode()
    text = path_text if stored.semantic == "RELATIONSHIP_PATH_ID" else token_text
    # An asset has an authored and a resolved path; use the authored one.
    texts = [text(dictionary, one) for one in value[:: stored.lanes]]
    if any(one and not found for one, found in zip(value[:: stored.lanes], texts, strict=True)):
        raise RuntimeError(
            f"ovstage has no text for the ids that it holds in {attribute!r}, as happens when it loads a token[] "
            "primvar. Read it from the USD file, or give it its values with writer.set."
        )
    return texts if stored.is_array else texts[0]
