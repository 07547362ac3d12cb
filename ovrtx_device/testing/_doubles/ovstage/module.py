"""What ``import ovstage`` gives inside ``ovrtx_doubles``, and its population functions."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from ovrtx_device.testing._doubles.modules import make_module
from ovrtx_device.testing._doubles.ovstage import handles, tensors, types
from ovrtx_device.testing._doubles.ovstage.stage import Stage
from ovrtx_device.testing._layer import dlpack


def open_usd_from_string(stage: Stage, usda: str, ordinal: int = 1, time: float = math.nan, **options: Any) -> None:
    """An attached renderer finds its render products in the text. No attribute is loaded."""
    stage.require_alive()
    stage.layers.open(usda)
    stage.load_layers(drop_removed=False)


def open_usd(
    stage: Stage, path: str | os.PathLike[str], ordinal: int = 1, time: float = math.nan, **options: Any
) -> None:
    open_usd_from_string(stage, Path(path).read_text(encoding="utf-8", errors="replace"), ordinal)


def add_usd_reference_from_string(stage: Stage, ref_str: str, target_path: str) -> int:
    """Like ``remove_usd``, it changes the stage only at the next ``apply_usd_changes``."""
    stage.require_alive()
    return stage.layers.add(ref_str, target_path)


def remove_usd(stage: Stage, handle: int) -> None:
    stage.require_alive()
    stage.layers.remove(handle)


def apply_usd_changes(stage: Stage, ordinal: int) -> None:
    stage.require_alive()
    stage.load_layers(drop_removed=True)


_POPULATION = (open_usd, open_usd_from_string, add_usd_reference_from_string, remove_usd, apply_usd_changes)
population = make_module("ovstage.population", {}, **{function.__name__: function for function in _POPULATION})
ovstage = make_module(
    "ovstage",
    {
        handles: "OrdinalQuery Query Read ReadGroup",
        types: "AttributeSemantic ErrorCode HierarchyComputationModel Operation OrdinalRange OvstageError "
        "OvxError PathDictionary PathList Placement PopulationDomain PrimMode Scope StageConfig WriteDesc",
        dlpack: "DLDataType DLDevice DLDeviceType DLTensor",
        tensors: "DLDataTypeCode make_dltensor numpy_to_dldatatype",
    },
    Stage=Stage,
    population=population,
    __file__=__file__,
    __version__="0.3.0",
)
