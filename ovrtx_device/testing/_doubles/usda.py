"""A minimal USDA parser that finds prims and render products. It does no USD composition."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ovrtx_device._core.ovrtx_api import ECO_MODE, GPU_CAMERA_READS

_FALSE = frozenset(["false", "0"])
_PIECES = re.compile(
    r"""\b(?:def|over|class)\s+(?:(?P<kind>\w+)\s+)?"(?P<name>[^"\n]+)"|"(?:\\.|[^"\\])*"|@[^@\n]*@|\#.*|[{}()]"""
)
_ARCS = re.compile(r"\b(?:subLayers|references|payload|inherits|specializes|variantSets)\s*=")


@dataclass
class Prim:
    kind: str | None
    text: str = ""  # its own attributes, without its children
    is_composed: bool = False  # other layers may give it more attributes

    def value(self, attribute: str) -> str:
        found = re.search(rf"\b{attribute}\s*=\s*(\[[^\]]*\]|\([^)]*\)|\S+)", self.text)
        return found[1] if found else ""


@dataclass
class Product:
    width: int
    height: int
    device_ids: list[int]
    sources: dict[str, str] = field(default_factory=dict)  # each render var's path, and its sourceName
    window: Sequence[float] = ()  # dataWindowNDC: left, bottom, right and top, as fractions of the resolution
    render_mode: str = ""
    cameras: list[str] = field(default_factory=list)
    eco_mode: bool = True
    gpu_camera_reads: bool = True  # a setting of the whole scene
    graph_outputs: set[str] = field(default_factory=set)  # the render vars that a sensor processing graph fills

    def image_size(self) -> tuple[int, int]:
        """The image's height and width. By USD's rule, it has the pixels whose centres are in the crop window."""
        left, bottom, right, top = self.window or (0, 0, 1, 1)
        rows, columns = (
            max(0, math.ceil(high * pixels - 0.5) - math.ceil(low * pixels - 0.5))
            for low, high, pixels in ((bottom, top, self.height), (left, right, self.width))
        )
        return rows, columns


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
        elif token == "(" and declared and declared[1] == len(nesting):  # the metadata of the prim being declared
            nesting.append(declared[0])
        elif token in ("{", "("):
            nesting.append(here)
        elif token in ("}", ")") and len(nesting) > 1:
            nesting.pop()
    for path, prim in prims.items():  # a parent comes before its children
        prim.is_composed = bool(_ARCS.search(prim.text)) or prims[path.rpartition("/")[0]].is_composed
    del prims[""]
    return prims


def find_products(prims: dict[str, Prim]) -> dict[str, Product]:
    products = {}
    settings = [prim.value(GPU_CAMERA_READS) for prim in prims.values() if prim.kind == "RenderSettings"]
    for path, prim in prims.items():
        if prim.kind == "RenderProduct":
            width, height = _integers(prim.value("resolution")) or (2048, 1080)  # USD's default
            products[path] = product = Product(width, height, _integers(prim.value("deviceIds")))
            product.window = [float(edge) for edge in re.findall(r"-?[0-9.][0-9.e+-]*", prim.value("dataWindowNDC"))]
            product.render_mode = prim.value("omni:rtx:rendermode").strip('"')
            product.cameras = [
                posixpath.normpath(posixpath.join(path, target))
                for target in re.findall("<(.*?)>", prim.value("camera"))
            ]
            product.eco_mode = prim.value(ECO_MODE) not in _FALSE
            product.gpu_camera_reads = _FALSE.isdisjoint(settings)
            for target in re.findall(r"<([^>]+)>", prim.value("orderedVars")):
                if (var := posixpath.normpath(posixpath.join(path, target))) in prims:
                    product.sources[var] = prims[var].value("sourceName").strip('"')
                    if prims[var].value("omni:rtx:aov.connect"):
                        product.graph_outputs.add(var)
    return products


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", text)]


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
    """The layer's default prim and its descendants, moved to ``target``. Relationships to other prims are dropped."""
    default = re.search(r'\bdefaultPrim\s*=\s*"/?([^"]+)"', usda)
    if default is None:
        return {target: Prim(None, is_composed=True)}
    source = f"/{default[1]}"

    def moved(path: str) -> str:
        return target + path.removeprefix(source) if f"{path}/".startswith(f"{source}/") else ""

    return {
        moved(path): replace(prim, text=re.sub(r"<(/[^>]*)>", lambda found: f"<{moved(found[1])}>", prim.text))
        for path, prim in prims.items()
        if moved(path)
    }
