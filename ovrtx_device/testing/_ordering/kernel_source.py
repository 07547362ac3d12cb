"""Analyses a kernel's source to find which arrays it loads from and stores to.

A launch's ``inputs`` and ``outputs`` do not say that, and comparing memory misses a store of an unchanged value. An
array that escapes the analysis, for example into native code, counts as read. Writes to it are found by comparing
memory.
"""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Path = tuple[str, ...]
"""A kernel argument's name, followed by field names if the array lies inside a struct."""

NATIVE = "native code"
"""The name under which a ``wp.func_native`` snippet is called. Its text follows, after a colon."""

_Reference = tuple[Path, int]  # the path, and the axes not yet indexed; 0 for a struct or an integer
_SLOT: _Reference = (("an index that wp.atomic_add reserved",), 0)

_COMMUTING = {"add": "add", "sub": "add", "min": "min", "max": "max", "and": "and", "or": "or", "xor": "xor"}
_OPERATORS = {ast.Add: "add", ast.Sub: "add", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}  # Warp's atomics
_TAKES_AN_ID = re.compile(r"(tile_)?(mesh|bvh|hash_grid|volume)_(?!.*query_(next|valid))")
_COOPERATES = re.compile(r"tile|block_dim")


@dataclass(frozen=True)
class Source:
    """A kernel or a ``wp.func``."""

    tree: ast.FunctionDef
    resolve: Callable[[ast.expr], Sequence[Source] | str]
    """Resolves a callee to the overloads of a ``wp.func``, to a built-in's name, or to "" if it is unknown."""


@dataclass
class Usage:
    loads: set[Path] = field(default_factory=set)
    stores: set[Path] = field(default_factory=set)
    atomics: dict[str, set[Path]] = field(default_factory=lambda: collections.defaultdict(set))
    """The atomically updated arrays, by operation. Two updates with the same operation commute.

    A store at an index that ``wp.atomic_add`` reserved is an "append". Two appends never write the same element.
    """
    addresses: set[Path] = field(default_factory=set)
    """The integers that are used as a pointer, or as the id of a mesh, BVH, hash grid or volume."""
    builtins: set[str] = field(default_factory=set)
    snippets: set[str] = field(default_factory=set)

    @property
    def cooperates(self) -> bool:
        """Whether the threads of a block work together, on tiles."""
        return any(map(_COOPERATES.search, self.builtins))

    @property
    def follows_integers(self) -> bool:
        """Whether any integer at all may be used as an address."""
        return any(name in ("array", NATIVE) or _TAKES_AN_ID.match(name) for name in self.builtins)


def usage_of(kernel: Source, axes: Mapping[Path, int]) -> Usage:
    """``axes`` gives the number of dimensions of each array that the kernel receives, and 0 for a 64-bit integer."""
    usage = Usage()
    names = {path[0]: {(path[:1], axes.get(path[:1], 0))} for path in axes}
    _Reader(kernel, names, axes, usage, {}).read()
    return usage


@dataclass
class _Reader:
    source: Source
    names: dict[str, set[_Reference]]
    axes: Mapping[Path, int]
    usage: Usage
    results: dict[object, set[_Reference]]  # what each analysed function returns, by its arguments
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
                if _SLOT in self._visit(node.slice) and marks is self.usage.stores:
                    marks = self.usage.atomics["append"]
                indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                used = sum(not isinstance(index, ast.Slice) for index in indices)
                arrays = self._visit(node.value, marks)
                marks.update(path for path, left in arrays if left <= used)
                return {(path, left - used) for path, left in arrays if left > used} | arrays & {_SLOT}
            case ast.Call():
                return self._call(node)
            case ast.If(test=ast.Constant(value=is_taken)):  # what wp.static(...) has decided
                for statement in node.body if is_taken else node.orelse:
                    self._visit(statement)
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
                if operation := _OPERATORS.get(type(node.op)):
                    self._visit(node.target, self.usage.atomics[operation])
                else:
                    self._visit(node.target)
                    self._visit(node.target, self.usage.stores)
            case ast.Return(value=ast.expr() as value):
                self.returned |= self._visit(value)
            case _:
                return self._escape(set[_Reference]().union(*map(self._visit, ast.iter_child_nodes(node))))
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
        if isinstance(callee, str):
            return self._builtin(callee, node, [*positional, *named.values()])
        returned: set[_Reference] = set()
        for overload in callee:
            parameters = [parameter.arg for parameter in overload.tree.args.args]
            if len(positional) <= len(parameters):
                bound = dict(zip(parameters, positional, strict=False)) | named
                key = (overload.tree, *((name, frozenset(given)) for name, given in bound.items() if given))
                if key not in self.results:
                    self.results[key] = set()  # ends a cycle of overloads
                    names = {name: set(given) for name, given in bound.items()}
                    self.results[key] = _Reader(overload, names, self.axes, self.usage, self.results).read()
                returned |= self.results[key]
        return returned

    def _builtin(self, name: str, node: ast.Call, arguments: list[set[_Reference]]) -> set[_Reference]:
        usage = self.usage
        name, _, snippet = name.partition(":")
        usage.builtins.add(name)
        usage.snippets.update(filter(None, [snippet]))
        keywords = [None] * len(node.args) + [keyword.arg for keyword in node.keywords]
        subject = next((i for i, word in enumerate(keywords) if word in (None, "a", "arr", "id", "ptr")), None)
        paths = set() if subject is None else {path for path, _ in arguments[subject]}
        if name in ("where", "select", "uint64", "int64"):
            return set[_Reference]().union(*arguments)
        if name == "array":
            usage.addresses |= paths
            shape = [*node.args[1:2], *(keyword.value for keyword in node.keywords if keyword.arg == "shape")]
            return {(path, len(shape[0].elts) if shape and isinstance(shape[0], ast.Tuple) else 1) for path in paths}
        if atomic := re.match(r"(?:tile_)?atomic_([a-z]+)", name):
            (usage.atomics[_COMMUTING[atomic[1]]] if atomic[1] in _COMMUTING else usage.stores).update(paths)
            return {_SLOT} if name == "atomic_add" else set()
        if _TAKES_AN_ID.match(name):
            usage.addresses |= paths
        if name.startswith(("tile_store", "volume_store", "array_store")):
            usage.stores |= paths
        elif name != "len":
            return self._escape(set[_Reference]().union(*arguments))
        return set()

    def _escape(self, references: set[_Reference]) -> set[_Reference]:
        """Count the arrays as read. A value computed from a reserved index counts as reserved too."""
        for path, left in references:
            inside = (array for array, axes in self.axes.items() if axes and array[: len(path)] == path)
            self.usage.loads.update([path] if left else inside)
        return references & {_SLOT}
