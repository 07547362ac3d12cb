"""Intercepts torch's operators, and reads from their schemas which arguments they read and write.

A ``TorchDispatchMode`` would change results: under one, torch picks other algorithms and skips some of its own steps.
So each operator that does work gets a kernel for the dispatch key ``Fake``, which torch reserves and does not use.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

_KEY = torch._C._dispatch_key_parse("Fake")
_OUR_KEY = torch._C.DispatchKeySet(_KEY)
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded
_NUMBERS = (bool, int, float, complex)
_NEEDS_NO_HOOK = re.compile(
    r"_?new_\w+|\w+_like|is_(?!nonzero)\w+|sym_\w+|_has_\w+|_?unsafe_(view|split|chunk)\w*|lift"
)
"""Operators that access no tensor data, or do so only through other operators."""


class Parameter(NamedTuple):
    position: int
    name: str
    by: str
    is_written: bool


class Operator:
    """One overload, such as ``aten::add.Tensor``."""

    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        self.name, self._schema, self._function = schema.name.partition("::")[2], schema, function
        self.by = f"torch's {self.name}"

    @functools.cached_property
    def tensor_parameters(self) -> list[Parameter]:
        return [
            Parameter(index, each.name, f"{self.by} (argument '{each.name}')", each.is_write)
            for index, each in enumerate(self._schema.arguments)
            if "Tensor" in str(each.type)
        ]

    def call(self, args: Any, kwargs: Any) -> Any:
        """Run the operator, without hooking the operators that it calls.

        A tensor that wraps a Python number, as a constant of ``torch.jit.trace`` does, reaches a hook as that number.
        Most operators reject the number before they do any work, so it is wrapped again and the call is retried.
        """
        _exclude(_KEY, True)
        try:
            return self._function(*args, **kwargs)
        except RuntimeError as error:
            if "Expected a value of type 'Tensor'" not in str(error):
                raise
            restored = [
                _wrapped(value) if type(value) in _NUMBERS and str(declared.type) == "Tensor" else value
                for value, declared in zip(args, self._schema.arguments, strict=False)
            ]
            return self._function(*restored, **kwargs)
        finally:
            _exclude(_KEY, False)


hooks: list[Callable[[Operator, Any, Any], Any]] = []
"""The last hook, if any, runs every operator on the threads that have called ``hook_this_thread``."""


def hook_this_thread(is_hooked: bool = True) -> None:
    """Turn the hook on or off for this thread, and for the backward passes that it starts."""
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, is_hooked)


@functools.cache
def register_kernels() -> list[Any] | None:
    """Register the hook's kernels, or return ``None`` if the dispatch key is already in use.

    The kernels are never removed, since a thread that outlives a check still has the key enabled.
    """
    if torch._C._dispatch_has_backend_fallback(_KEY):
        return None
    every, aten = (torch._C._dispatch_library("IMPL", name, "", __file__, 0) for name in ("_", "aten"))
    every.fallback_fallthrough("Fake")
    for name, operator in _operators_that_do_work():
        aten.impl(name, _KEY, functools.partial(_kernel, operator), False)
    hide_from_compiler(_kernel.__code__)
    # torch.cond and its like are dispatched in Python, which has no way to skip a key.
    keys_of = torch._ops.key_extractor
    torch._ops.key_extractor = lambda tensors, mask: keys_of(tensors, mask) - _OUR_KEY
    return [every, aten]


def hide_from_compiler(code: CodeType) -> None:
    """Keep ``torch.compile`` from tracing a function that runs in the middle of a compiled one, and all it calls."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))


def _kernel(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if hooks:
        return hooks[-1](operator, args, kwargs)
    hook_this_thread(False)
    return operator.call(args, kwargs)


def _operators_that_do_work() -> Iterator[tuple[str, Operator]]:
    """Yield the operators to hook. Composite operators and factories are seen through the operators that they call."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.partition(".")
        if not base.startswith("aten::") or _NEEDS_NO_HOOK.fullmatch(base.removeprefix("aten::")):
            continue
        if has_kernel(name, "CompositeImplicitAutograd") or has_kernel(name, "BackendSelect"):
            continue
        schema = torch._C._get_schema(base, overload)
        function, _, tags = torch._C._get_operation_overload(base, overload)
        is_view = any(result.alias_info and not result.is_write for result in schema.returns)
        if not is_view and torch.Tag.inplace_view not in tags and base not in ("aten::set_", "aten::resize_as_"):
            yield name, Operator(schema, function)


def _wrapped(number: complex) -> Any:
    return torch.tensor(number, dtype=type(number), device="cpu")
