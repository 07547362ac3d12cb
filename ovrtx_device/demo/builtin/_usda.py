"""Just enough of USDA to find the prims and the render products. It composes nothing."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_PIECES = re.compile(
    r"""\b(?:def|over|class)\s+(?:(?P<kind>\w+)\s+)?"(?P<name>[^"\n]+)"|"(?:\\.|[^"\\])*"|@[^@\n]*@|\#.*|[{}()]"""
)


@dataclass
class Prim:
    kind: str | None
    text: str = ""  # its own attributes, without its children

    def value(self, attribute: str) -> str:
        found = re.search(rf"\b{attribute}\s*=\s*(\[[^\]]*\]|\([^)]*\)|\S+)", self.text)
        return found[1] if found else ""


@dataclass
class Product:
    width: int
    height: int
    device_ids: list[int]
    sources: dict[str, str] = field(default_factory=dict)  # each render var's path, and its sourceName


def parse_prims(usda: str) -> dict[str, Prim]:
    if not usda.lstrip().startswith("#usda"):
        raise RuntimeError(f"Expected USDA text, which starts with '#usda 1.0'; found {usda[:20]!r}.")
    prims = {"": Prim(None)}
    nesting, declared, position = [""], None, 0
    for piece in _PIECES.finditer(usda):
        here, token = nesting[-1], piece[0]
        prims[here].text += usda[position : piece.start()] + ("" if token[0] == "#" else token)
        position = piece.end()
        if piece["name"]:
            declared = (f"{here}/{piece['name']}", len(nesting))
            prims.setdefault(declared[0], Prim(piece["kind"]))
        elif token == "{" and declared and declared[1] == len(nesting):
            nesting.append(declared[0])
            declared = None
        elif token in ("{", "("):
            nesting.append(here)
        elif token in ("}", ")") and len(nesting) > 1:
            nesting.pop()
    del prims[""]
    return prims


def find_products(prims: dict[str, Prim]) -> dict[str, Product]:
    products = {}
    for path, prim in prims.items():
        if prim.kind == "RenderProduct":
            width, height = _integers(prim.value("resolution")) or (2048, 1080)  # USD's default
            products[path] = product = Product(width, height, _integers(prim.value("deviceIds")))
            for target in re.findall(r"<([^>]+)>", prim.value("orderedVars")):
                var = target if target.startswith("/") else f"{path}/{target}"
                if var in prims:
                    product.sources[var] = prims[var].value("sourceName").strip('"')
    return products


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", text)]
