"""What one of torch's operators reads and writes, according to its schema."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = (bool, int, float, complex)
_READS_ONLY_SHAPES = re.compile(r"new_\w+|\w+_like|is_(?!nonzero)\w+|sym_\w+|_has_\w+|size|stride|numel|dim")
_LEAVES_CONTENTS = re.compile(r"(new_)?empty\w*|resize_\w*|set_")


class Touch(NamedTuple):
    tensor: Any
    by: str
    reads: bool = False
    writes: bool = False
    is_result: bool = False


class _Parameter(NamedTuple):
    name: str
    by: str
    is_written: bool


class _Schema(NamedTuple):
    parameters: list[_Parameter]
    result: str
    reads: bool
    writes: bool


def call(operator: Any, args: Any, kwargs: Any) -> Any:
    """Pass an operator on from a dispatch mode.

    A tensor that wraps a Python number, as a constant of ``torch.jit.trace`` does, reaches the mode as that number.
    Most operators then refuse it, before they do any work.
    """
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    restored = [
        _wrapped(value) if type(value) in _NUMBERS and str(declared.type) == "Tensor" else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]
    return operator(*restored, **kwargs)


def touches_of(operator: Any, args: Any, kwargs: Any, result: Any) -> list[Touch]:
    """One entry for each tensor that goes in or comes out new, also if the operator does not touch its contents."""
    schema, given = _schema_of(operator), []
    for index, parameter in enumerate(schema.parameters):
        value = args[index] if index < len(args) else kwargs.get(parameter.name)
        given += [(tensor, parameter) for tensor in tensors_in(value)]
    storages = {tensor.untyped_storage().data_ptr() for tensor, _ in given}
    results = list(tensors_in(result))
    new = [tensor for tensor in results if tensor.untyped_storage().data_ptr() not in storages]
    # Whether reshape() or to() makes a view or a copy shows only in its result.
    is_view = bool(results) and not new and not any(parameter.is_written for _, parameter in given)
    reads, writes = schema.reads and not is_view, schema.writes
    inputs = [Touch(tensor, p.by, reads and not p.is_written, writes and p.is_written) for tensor, p in given]
    return inputs + [Touch(tensor, schema.result, writes=writes, is_result=True) for tensor in new]


def tensors_in(value: Any) -> Iterator[Any]:
    """The dense tensors in an argument or a result. Subclasses, such as DTensor, have no memory of their own."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif type(value) in _PLAIN and value.layout is torch.strided and not (value.is_nested or value.is_meta):
        yield value


@functools.cache
def _schema_of(operator: Any) -> _Schema:
    name = operator._schema.name.partition("::")[2]
    parameters = [
        _Parameter(a.name, f"torch's {name} (argument '{a.name}')", bool(a.alias_info and a.alias_info.is_write))
        for a in operator._schema.arguments
    ]
    does_work = not _LEAVES_CONTENTS.fullmatch(name) and torch.Tag.inplace_view not in operator.tags
    return _Schema(parameters, f"torch's {name}", does_work and not _READS_ONLY_SHAPES.fullmatch(name), does_work)


def _wrapped(number: complex) -> Any:
    return torch.tensor(number, dtype=type(number), device="cpu")
