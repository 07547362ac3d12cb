"""Which arrays a kernel loads from and stores to, read from its source.

``inputs`` and ``outputs`` say nothing about that, and comparing memory misses a store of the value already there.
An array that escapes the analysis, into native code say, counts as read; what changed in it is found by comparing.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Path = tuple[str, ...]
"""A kernel argument's name, followed by field names if the array lies inside a struct."""

_Reference = tuple[Path, int]  # the path, and the axes not yet indexed; 0 for a struct


@dataclass(frozen=True)
class Source:
    """A kernel or a ``wp.func``."""

    tree: ast.FunctionDef
    resolve: Callable[[ast.expr], Sequence[Source] | str]
    """What a call calls: the overloads of a ``wp.func``, a built-in's name, or "" if that is not known."""


@dataclass
class Usage:
    loads: set[Path] = field(default_factory=set)
    stores: set[Path] = field(default_factory=set)
    atomics: set[Path] = field(default_factory=set)
    cooperates: bool = False
    """Whether the threads of a block work together, on tiles."""


def usage_of(kernel: Source, axes: Mapping[Path, int]) -> Usage:
    """``axes`` gives the number of dimensions of each array that the kernel receives."""
    usage = Usage()
    names = {path[0]: {(path[:1], axes.get(path[:1], 0))} for path in axes}
    _Reader(kernel, names, axes, usage, ()).read()
    return usage


@dataclass
class _Reader:
    source: Source
    names: dict[str, set[_Reference]]
    axes: Mapping[Path, int]
    usage: Usage
    callers: tuple[ast.FunctionDef, ...]
    returned: set[_Reference] = field(default_factory=set)

    def read(self) -> set[_Reference]:
        for statement in self.source.tree.body:
            self._visit(statement)
        return self.returned

    def _visit(self, node: ast.AST, marks: set[Path] | None = None) -> set[_Reference]:
        """The arrays and structs that ``node`` may stand for. Indexing down to an element adds to ``marks``."""
        marks = self.usage.loads if marks is None else marks
        match node:
            case ast.Name():
                return set(self.names.get(node.id, ()))
            case ast.Attribute():
                return self._attribute(self._visit(node.value, marks), node.attr)
            case ast.Subscript():
                self._visit(node.slice)
                indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                used = sum(not isinstance(index, ast.Slice) for index in indices)
                arrays = self._visit(node.value, marks)
                marks.update(path for path, left in arrays if left <= used)
                return {(path, left - used) for path, left in arrays if left > used}
            case ast.Call():
                return self._call(node)
            case ast.IfExp():
                self._visit(node.test)
                return self._visit(node.body) | self._visit(node.orelse)
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, node.value)
            case ast.AnnAssign(value=ast.expr() as value):
                self._assign(node.target, value)
            case ast.AugAssign():
                self._visit(node.value)
                if isinstance(node.op, ast.Add | ast.Sub):  # Warp makes these atomic
                    self._visit(node.target, self.usage.atomics)
                else:
                    self._visit(node.target)
                    self._visit(node.target, self.usage.stores)
            case ast.Return(value=ast.expr() as value):
                self.returned |= self._visit(value)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._escape(self._visit(child))
        return set()

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self.names.setdefault(target.id, set()).update(self._visit(value))
        elif isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for one_target, one_value in zip(target.elts, values, strict=False):
                self._assign(one_target, one_value)
        else:
            self._escape(self._visit(value))
            self._visit(target, self.usage.stores)

    def _attribute(self, owners: set[_Reference], name: str) -> set[_Reference]:
        if name not in ("shape", "ndim", "dtype"):
            self._escape({(path, left) for path, left in owners if left})
        return {((*path, name), self.axes.get((*path, name), 0)) for path, left in owners if not left}

    def _call(self, node: ast.Call) -> set[_Reference]:
        positional = [self._visit(argument) for argument in node.args]
        named = {keyword.arg or "": self._visit(keyword.value) for keyword in node.keywords}
        callee = self.source.resolve(node.func)
        if not isinstance(callee, str):
            returned: set[_Reference] = set()
            for overload in callee:
                parameters = [parameter.arg for parameter in overload.tree.args.args]
                if overload.tree not in self.callers and len(positional) <= len(parameters):
                    bound = dict(zip(parameters, positional, strict=False)) | named
                    names = {name: set(references) for name, references in bound.items()}
                    returned |= _Reader(overload, names, self.axes, self.usage, (*self.callers, overload.tree)).read()
            return returned
        arguments = set[_Reference]().union(*positional, *named.values())
        if callee.startswith("tile") or callee in ("untile", "block_dim"):
            self.usage.cooperates = True
        elif callee.startswith("atomic_"):
            self.usage.atomics.update(path for path, _ in arguments)
        elif callee in ("where", "select"):
            return arguments
        elif callee != "len":
            self._escape(arguments)
        return set()

    def _escape(self, references: set[_Reference]) -> None:
        for path, _ in references:
            self.usage.loads.update(array for array in self.axes if array[: len(path)] == path)
