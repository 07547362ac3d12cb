"""The two modules that stand in ``sys.modules``. They hold no state, so one that a test imported serves the next."""

from __future__ import annotations

import importlib.machinery
import os
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ovrtx_device.demo.builtin import _types
from ovrtx_device.testing._doubles import bindings, outputs, record, renderer, stage, stage_types, tensors


@record.recorded
def open_usd_from_string(stage: Any, usda: str, ordinal: int = 1, **options: Any) -> None:
    """An attached renderer finds its render products in the text. No attribute is loaded."""
    stage._require_alive()
    stage._layers.open(usda)
    stage._prims = stage._layers.prims()


@record.recorded
def open_usd(stage: Any, path: str | os.PathLike[str], ordinal: int = 1, **options: Any) -> None:
    open_usd_from_string(stage, Path(path).read_text(encoding="utf-8", errors="replace"), ordinal)


@record.recorded
def add_usd_reference_from_string(stage: Any, ref_str: str, target_path: str) -> int:
    """Like ``remove_usd``, it changes the stage only at the next ``apply_usd_changes``."""
    stage._require_alive()
    return int(stage._layers.add(ref_str, target_path))


@record.recorded
def remove_usd(stage: Any, handle: int) -> None:
    stage._require_alive()
    stage._layers.remove(handle)


@record.recorded
def apply_usd_changes(stage: Any, ordinal: int) -> None:
    stage._require_alive()
    before, stage._prims = stage._prims, stage._layers.prims()
    gone = before.keys() - stage._prims.keys()
    stage._cells = {key: cell for key, cell in stage._cells.items() if key[0] not in gone}


def _module(name: str, sources: dict[Any, str], **others: Any) -> ModuleType:
    def missing(key: str) -> NoReturn:
        way_out = "Leave that part out of this test" + ", or pass real_ovstage=True" * name.startswith("ovstage")
        raise AttributeError(f"The double of {name} has no {key!r}. It may be unmodelled. {way_out}.")

    module = ModuleType(name, f"A test double of {name}, from ovrtx_device.testing.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(
        {key: getattr(source, key) for source, keys in sources.items() for key in keys.split()},
        __getattr__=missing,
        **others,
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
_POPULATION = (open_usd, open_usd_from_string, add_usd_reference_from_string, remove_usd, apply_usd_changes)
population = _module("ovstage.population", {}, **{function.__name__: function for function in _POPULATION})
ovstage = _module(
    "ovstage",
    {
        stage: "Query Read ReadGroup Stage",
        stage_types: "AttributeSemantic ErrorCode HierarchyComputationModel Operation OrdinalRange OvstageError "
        "OvxError PathDictionary PathList Placement PopulationDomain PrimMode Scope StageConfig WriteDesc",
        tensors: "DLDataType DLDataTypeCode DLDevice DLDeviceType DLTensor make_dltensor numpy_to_dldatatype",
    },
    population=population,
    __version__="0.3.0",
)
