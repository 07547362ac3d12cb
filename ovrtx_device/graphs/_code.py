"""Finding the globals, attributes and imports that a function can use, by reading its bytecode."""

from __future__ import annotations

import dis
import functools
import re
import types
from typing import NamedTuple

_GLOBAL_USES = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_USES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_CONSTANT_NAME = re.compile(r"LOAD_(FAST\w*|DEREF|GLOBAL)( LOAD_ATTR)*( LOAD_CONST){1,2} (PRE)?CALL\b")

FORMATTING = frozenset({"__repr__", "__str__", "__format__"})
MAKING = frozenset({"__new__", "__init__", "__post_init__"})
ENTERING = frozenset({"__enter__", "__exit__"})
_IMPLIED_BY_OPERATION = {
    **dict.fromkeys(["FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"], FORMATTING),
    **dict.fromkeys(["BEFORE_WITH", "LOAD_SPECIAL"], ENTERING),
    "CONTAINS_OP": frozenset({"__eq__"}),
    "MATCH_CLASS": frozenset({"__dict__"}),
}
_IMPLIED_BY_NAME = {**dict.fromkeys(["repr", "str", "format", "print"], FORMATTING), "enter_context": ENTERING}


class Mentions(NamedTuple):
    """The names that a code object, and the functions that are defined inside it, can use."""

    globals: frozenset[str]
    attributes: frozenset[str]
    """Attribute names, including implicitly called special methods, except those that ``Reach`` always follows."""
    imports: frozenset[str]
    """Module names, with their leading dots if they are relative."""


@functools.lru_cache(4096)
def mentions_of(code: types.CodeType) -> Mentions:
    global_names: set[str] = set()
    attributes: set[str] = set()
    imports: set[str] = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        operation, name = step.opname, step.argval
        attributes |= _IMPLIED_BY_OPERATION.get(operation, set())
        if operation in _ATTRIBUTE_USES:
            attributes.add(name)
        # Pytest's rewritten assertions use names that are not identifiers.
        elif operation in _GLOBAL_USES and name.isidentifier():
            following = steps[index + 1 : index + 12]
            if name in _BY_NAME and _CONSTANT_NAME.match(" ".join(each.opname for each in following)):
                attributes.add(str(next(each.argval for each in following if each.opname == "LOAD_CONST")))
            else:
                global_names.add(name)
        elif operation == "IMPORT_NAME":
            imports.add("." * steps[index - 2].argval + name)
        elif operation == "COMPARE_OP" and name in ("==", "!=") and steps[index - 1].opname != "LOAD_CONST":
            attributes.add("__eq__")
    for name in _IMPLIED_BY_NAME.keys() & (global_names | attributes):
        attributes |= _IMPLIED_BY_NAME[name]
    if "format" in attributes:  # as in "{0.gain}".format(settings)
        attributes.update(*(re.findall(r"\.(\w+)", text) for text in code.co_consts if isinstance(text, str)))
    if ("type" in global_names or "__class__" in attributes) and "__name__" not in attributes:  # as in type(self)()
        attributes |= MAKING
    for inner in (mentions_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        global_names |= inner.globals
        attributes |= inner.attributes
        imports |= inner.imports
    return Mentions(frozenset(global_names), frozenset(attributes), frozenset(imports))
