"""Reads render products and values from an attached ovstage stage, and checks that the stage can be drawn."""

from __future__ import annotations

import sys
from typing import Any

from numpy.typing import NDArray

from ovrtx_device._core.ovrtx_api import ECO_MODE, GPU_CAMERA_READS
from ovrtx_device.stage._columns import read_by_path
from ovrtx_device.stage._operations import write_floor
from ovrtx_device.stage._ovstage import import_ovstage, path_text, raw_id, token_text
from ovrtx_device.stage._prims import Prims
from ovrtx_device.testing._doubles import formats
from ovrtx_device.testing._doubles.engine import Engine
from ovrtx_device.testing._doubles.usda import Product
from ovrtx_device.testing._ordering.reports import Findings
from ovrtx_device.testing._ordering.sites import user_site
from ovrtx_device.testing._ordering.tracker import running_tracker
from ovrtx_device.testing._ordering.watcher import running_watcher

_WAIT_FOR_THE_STEP = (
    "Call wait() on the operation that step_async returned first. A step reads the stage at some time before then: "
    "it fails if it finds a write that is not sealed, and draws a later frame if it finds one that is."
)


class Attachment:
    """A renderer's link to its attached stage. It reports any change to the stage while a step is in flight."""

    def __init__(self, engine: Engine, stage: Any) -> None:
        self._engine, self._stage = engine, stage
        self._history = engine.state.stages.history(stage)
        self._history.listeners.append(self._changing)

    def close(self) -> None:
        self._history.listeners.remove(self._changing)

    def require_drawable(self, ordinal: int) -> None:
        floor, written = write_floor(self._stage), self._history.last_written
        if ordinal > floor:
            raise RuntimeError(f"Ordinal {ordinal} is above the write floor, {floor}: seal it first.")
        if written > floor:
            raise RuntimeError(
                f"The stage has changes at ordinal {written}, above its write floor, {floor}, and ovrtx does not step "
                "while any are unsealed. Step before you write the next frame, or seal it and step at its ordinal."
            )
        if written > ordinal or (floor > ordinal and self._engine.version >= (0, 7)):
            raise RuntimeError(
                f"Ordinal {ordinal} cannot be drawn any more: the stage is at {floor}, and keeps only its latest "
                f"values. Step at {floor}, or before you write the next frame."
            )

    def _changing(self, call: str) -> None:
        report_step_in_flight(self._engine, call)


def report_step_in_flight(engine: Engine, call: str) -> None:
    """Report ``call`` if a step is still running. While another exception is active, record it and do not raise."""
    if engine.is_strict and (step := engine.step_in_flight()) and step.step_site:
        findings = _findings()
        report = findings.record if sys.exception() else findings.found
        steps = ("started by Renderer.step_async", step.step_site), (call, user_site())
        report(f"Step in flight: {call} was called before the wait for a step.", *steps, fix=_WAIT_FOR_THE_STEP)


def report_missing_cameras(engine: Engine, path: str, product: Product) -> None:
    if not (engine.is_strict and product.cameras):
        return
    if engine.stage is None:
        missing = [camera for camera in product.cameras if not engine.scene.may_have(camera, beside=path)]
    else:
        with Prims.open(engine.stage, list(dict.fromkeys(product.cameras))) as cameras:
            missing = cameras.missing()
    if missing:
        headline = f"No such camera: the render product {path} draws from {missing[0]}, which the scene does not have."
        fix = "Correct the product's `camera` relationship, or add that prim before the step."
        _findings().found(headline, ("stepped", user_site()), fix=fix)


def _findings() -> Findings:
    watcher = running_watcher()
    tracker = watcher.tracker if watcher else running_tracker()
    return tracker.findings if tracker else Findings()


def read_stage(stage: Any, paths: list[str], attribute: str, ordinal: int) -> list[NDArray[Any]]:
    """Each prim's value of ``attribute`` at ``ordinal``, as a flat copy on the host."""
    found = read_by_path(stage, list(paths), attribute, ordinal)
    if missing := [path for path in paths if path not in found]:
        raise RuntimeError(f"The stage has no {attribute} for {missing[0]}.")
    return [found[path] for path in paths]


def products_of(stage: Any, ordinal: int, *, with_settings: bool = True) -> dict[str, Product]:
    """The render products that a stage holds at ``ordinal``. ``with_settings`` costs several more reads."""

    def read(kind: str, attribute: str) -> dict[str, NDArray[Any]]:
        return read_by_path(stage, _of_kind(kind), attribute, ordinal)

    names = {path: name.tobytes().decode() for path, name in read("RenderVar", "sourceName").items()}
    gpus, ordered = read("RenderProduct", "deviceIds"), read("RenderProduct", "orderedVars")
    windows = read("RenderProduct", "dataWindowNDC") if with_settings else {}
    modes = read("RenderProduct", "omni:rtx:rendermode") if with_settings else {}
    cameras = read("RenderProduct", "camera") if with_settings else {}
    eco_modes = read("RenderProduct", ECO_MODE) if with_settings else {}
    gpu_camera_reads = not with_settings or all(read("RenderSettings", GPU_CAMERA_READS).values())
    products = {}
    with import_ovstage().PathDictionary(stage) as dictionary:
        has_own_names = not all(map(formats.is_known, names.values()))
        graph_outputs = _graph_outputs(stage, dictionary, ordinal) if has_own_names else set()
        for path, (width, height) in read("RenderProduct", "resolution").items():
            targets = [path_text(dictionary, target) for target in ordered.get(path, ())]
            sources = {target: names[target] for target in targets if target in names}
            product = Product(int(width), int(height), [int(gpu) for gpu in gpus.get(path, ())], sources)
            product.window = [float(edge) for edge in windows.get(path, ())]
            if (mode := modes.get(path)) is not None:  # authored as a string, or as a token
                product.render_mode = mode.tobytes().decode() if mode.itemsize == 1 else token_text(dictionary, mode[0])
            product.cameras = [path_text(dictionary, target) for target in cameras.get(path, ())]
            product.eco_mode = bool(eco_modes.get(path, True))
            product.gpu_camera_reads = gpu_camera_reads
            product.graph_outputs = graph_outputs & set(sources)
            products[path] = product
    return products


def _of_kind(kind: str) -> Any:
    ovstage = import_ovstage()
    return ovstage.Filter([ovstage.Predicate("usd-prim-type", ovstage.FilterOp.IN, [kind])])


def _graph_outputs(stage: Any, dictionary: Any, ordinal: int) -> set[str]:
    """The prims that shaders' outputs are bound to. ovstage keeps a render var's connection on the shader."""
    shaders = _of_kind("Shader")
    with stage.query(shaders) as query:
        attributes = [token_text(dictionary, raw_id(token)) for token in query.result().attributes]
    return {
        path_text(dictionary, target)
        for attribute in attributes
        if attribute.startswith("bind:outputs:")
        for targets in read_by_path(stage, shaders, attribute, ordinal).values()
        for target in targets
    }
