"""Where the doubles find prims and render products: in USDA layers, or in a real ovstage stage."""

from __future__ import annotations

import itertools
import re
from typing import Any

from numpy.typing import NDArray

from ovrtx_device.demo.builtin._store import values_of
from ovrtx_device.demo.builtin._usda import Prim, Product, parse_prims


class Layers:
    """A root layer and the references that were added to it. Where two have the same prim, the earlier one wins."""

    def __init__(self) -> None:
        self._root: dict[str, Prim] = {}
        self._references: dict[int, dict[str, Prim]] = {}
        self._handles = itertools.count(1)

    def open(self, usda: str) -> None:
        self._root, self._references = parse_prims(usda), {}

    def add(self, usda: str, target: str) -> int:
        if target != "/" and not (target.startswith("/") and all(map(str.isidentifier, target[1:].split("/")))):
            raise RuntimeError(f"Expected an absolute prim path for the reference, found {target!r}.")
        prims, handle = parse_prims(usda), next(self._handles)
        self._references[handle] = prims if target == "/" else _referenced(usda, prims, target)
        return handle

    def remove(self, handle: int) -> None:
        if self._references.pop(handle, None) is None:
            raise RuntimeError(f"Expected the handle of a reference that is in the scene, found {handle!r}.")

    def prims(self) -> dict[str, Prim]:
        layers = [self._root, *self._references.values()]
        return {path: prim for layer in reversed(layers) for path, prim in layer.items()}


def _referenced(usda: str, prims: dict[str, Prim], target: str) -> dict[str, Prim]:
    """The layer's default prim and what is below it, moved to ``target``. Relationships that leave it are dropped."""
    default = re.search(r'\bdefaultPrim\s*=\s*"/?([^"]+)"', usda)
    if default is None:
        return {target: Prim(None)}
    source = f"/{default[1]}"

    def moved(path: str) -> str:
        return target + path.removeprefix(source) if f"{path}/".startswith(f"{source}/") else ""

    return {
        moved(path): Prim(prim.kind, re.sub(r"<(/[^>]*)>", lambda found: f"<{moved(found[1])}>", prim.text))
        for path, prim in prims.items()
        if moved(path)
    }


def floor_of(stage: Any) -> int:
    """The write floor of a real stage."""
    with stage.get_attribute_write_floor() as query:
        query.wait()
        return int(query.fetch())


def products_of(stage: Any, ordinal: int) -> dict[str, Product]:
    """The render products that a real stage holds at ``ordinal``."""
    import ovstage

    with ovstage.PathDictionary(stage) as dictionary:

        def read(kind: str, attribute: str) -> dict[str, NDArray[Any]]:
            values: dict[str, NDArray[Any]] = {}
            of_kind = ovstage.Filter([ovstage.Predicate("usd-prim-type", ovstage.FilterOp.IN, [kind])])
            tokens, latest = [dictionary.intern_token(attribute)], ovstage.OrdinalRange.latest(ordinal)
            with stage.query(of_kind) as query:
                query.wait()
                with stage.read_attributes(query, tokens, latest) as reading:
                    reading.wait()
                    for group in reading.groups():
                        paths = dictionary.get_path_strings(group.prim_list)
                        values |= {paths[index]: value for index, value in values_of(group)}
                        stage.release_group(group)
            return values

        names = {path: name.tobytes().decode() for path, name in read("RenderVar", "sourceName").items()}
        gpus, ordered = read("RenderProduct", "deviceIds"), read("RenderProduct", "orderedVars")
        products = {}
        for path, (width, height) in read("RenderProduct", "resolution").items():
            targets = [dictionary.path_to_string(int(target)) for target in ordered.get(path, ())]
            sources = {target: names[target] for target in targets if target in names}
            products[path] = Product(int(width), int(height), [int(gpu) for gpu in gpus.get(path, ())], sources)
        return products
