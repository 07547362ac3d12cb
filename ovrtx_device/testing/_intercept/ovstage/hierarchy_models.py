"""Replaces ovstage's GPU hierarchy models with its CPU model during a simulation.

Real ovstage cannot compute world matrices on a simulated GPU.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

from ovrtx_device.testing._intercept.ovstage.history import Stages
from ovrtx_device.testing._intercept.patching import Depth, Intercepted, Patches
from ovrtx_device.testing._simulation.running import running_driver

_MODEL = "runtime_default_hierarchy_computation_model"
_CPU_INCREMENTAL, _GPU_INCREMENTAL, _GPU_GLOBAL = 1, 2, 3


def compute_on_the_cpu(patches: Patches, ovstage: Any, stages: Stages) -> None:
    models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the model that each stage reports

    def create(call: Intercepted) -> None:
        if not running_driver():
            call.run()
            return
        config = call["config"]
        asked = getattr(config, _MODEL, None)
        in_force = next((models[stage] for stage in stages.alive() if stage in models), None)
        if asked in (_CPU_INCREMENTAL, _GPU_INCREMENTAL, _GPU_GLOBAL):
            # All live stages must use one model. On a conflict, pass a model other than the CPU one that is really in
            # use, so that ovstage raises its own error.
            given = _CPU_INCREMENTAL if in_force in (None, asked) else _GPU_GLOBAL
            config = dataclasses.replace(config, **{_MODEL: given})
        call.run(config=config)
        models[call.receiver] = in_force or (asked if asked in (_GPU_INCREMENTAL, _GPU_GLOBAL) else _CPU_INCREMENTAL)

    def compute(call: Intercepted) -> Any:
        on_a_gpu = running_driver() and call["model"] in (_GPU_INCREMENTAL, _GPU_GLOBAL)
        return call.run(model=_CPU_INCREMENTAL) if on_a_gpu else call.run()

    def as_asked(real: Any) -> property:
        def config(stage: Any) -> Any:
            found = real.fget(stage)
            if stage in models and getattr(found, _MODEL) == _CPU_INCREMENTAL:
                setattr(found, _MODEL, ovstage.HierarchyComputationModel(models[stage]))
            return found

        return property(config)

    patches.intercept(ovstage.Stage, "__init__", Depth.TRANSPORT, create)
    patches.intercept(ovstage.Stage, "compute_hierarchy_async", Depth.TRANSPORT, compute)
    patches.replace(ovstage.Stage, "config", as_asked)
