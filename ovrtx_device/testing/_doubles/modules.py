"""The two modules that stand in ``sys.modules``. They hold no state, so one that a test imported serves the next."""

from __future__ import annotations

import importlib.machinery
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from ovrtx_device.demo.builtin import _types
from ovrtx_device.demo.builtin._usda import parse_prims
from ovrtx_device.testing._doubles import bindings, outputs, record, renderer, stage, stage_types, tensors


@record.recorded
def open_usd_from_string(stage: Any, usda: str, ordinal: int = 1, **options: Any) -> None:
    """An attached renderer finds its render products in the text. No attribute is loaded."""
    stage._require_alive()
    parse_prims(usda)
    stage._usda = usda


@record.recorded
def open_usd(stage: Any, path: str | os.PathLike[str], ordinal: int = 1, **options: Any) -> None:
    open_usd_from_string(stage, Path(path).read_text(encoding="utf-8", errors="replace"), ordinal)


def _module(name: str, sources: dict[Any, str], **others: Any) -> ModuleType:
    module = ModuleType(name, f"A test double of {name}, from ovrtx_device.testing.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(
        {key: getattr(source, key) for source, keys in sources.items() for key in keys.split()}, **others
    )
    return module


ovrtx = _module(
    "ovrtx",
    {
        _types: "BindingFlag DataAccess Device PrimMode Semantic",
        bindings: "AttributeBinding AttributeMapping Operation",
        outputs: "MappedRenderVar RenderVarOutput",
        renderer: "Renderer RendererConfig RenderProductSetOutputs",
    },
)
population = _module("ovstage.population", {}, open_usd=open_usd, open_usd_from_string=open_usd_from_string)
ovstage = _module(
    "ovstage",
    {
        stage: "Query Read ReadGroup Stage",
        stage_types: "AttributeSemantic ErrorCode HierarchyComputationModel Operation OrdinalRange OvstageError "
        "OvxError PathDictionary PathList Placement PrimMode Scope StageConfig WriteDesc",
        tensors: "DLDataType DLDataTypeCode DLDevice DLDeviceType DLTensor make_dltensor numpy_to_dldatatype",
    },
    population=population,
    __version__="0.3.0",
)
