"""Contract checks of the recommended use of ovrtx: an attached stage, with tiled cameras moved from the GPU."""

from __future__ import annotations

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import warp as wp

from ovrtx_device import map_render_var_for_warp_reads, render_product_usda, renderer_config, split_tiles
from ovrtx_device._core.versions import release_of
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.testing._doubles.module import ovrtx as double
from ovrtx_device.testing._doubles.state import current_state
from ovrtx_device.testing.contract._checks import Checks, expect, late_stream, raises

# Each camera looks straight down at a floor, so its depth is its height. Five make a grid with a tile to spare.
_CAMERAS = [f"/World/Camera{index}" for index in range(5)]
_COLUMNS, _ROWS, _WIDTH, _HEIGHT = 3, 2, 64, 48
_PRODUCT, _DEPTH = "/Tiles", "DistanceToImagePlaneSD"
_WARM_UP_STEPS = 3


def _usda(device: wp.Device) -> str:
    cameras = "".join(f'    def Camera "{path.rpartition("/")[2]}" {{\n    }}\n' for path in _CAMERAS)
    return f"""#usda 1.0
(
    upAxis = "Z"
    metersPerUnit = 1
    renderSettingsPrimPath = "{_PRODUCT}/Settings"
)
def Xform "World" {{
    def DomeLight "Sky" {{
    }}
    def Mesh "Floor" {{
        point3f[] points = [(-500, -500, 0), (500, -500, 0), (500, 500, 0), (-500, 500, 0)]
        int[] faceVertexCounts = [4]
        int[] faceVertexIndices = [0, 1, 2, 3]
    }}
{cameras}}}
{render_product_usda(_PRODUCT[1:], _CAMERAS, device, size=(_WIDTH, _HEIGHT), outputs=[_DEPTH])}"""


def _paint_heights(read: Callable[[list[str], str], wp.array], images: dict[str, wp.array]) -> None:
    """Fill the double's depth image with what ovrtx is expected to draw. The double draws no scene by itself."""
    xforms = read(_CAMERAS, "omni:xform")
    wp.synchronize_device(xforms.device)
    grid = np.append(xforms.numpy().reshape(-1, 4, 4)[:, 3, 2], math.inf).reshape(_ROWS, _COLUMNS)
    images[_DEPTH].assign(np.kron(grid, np.ones((_HEIGHT, _WIDTH))).astype(np.float32)[..., None])


def _heights(lowest: float) -> list[float]:
    return [lowest + 2 * index for index in range(len(_CAMERAS))]


class TiledScene:
    def __init__(self, device: wp.Device, renderer: Any, writer: StageWriter) -> None:
        self.device, self.renderer, self.writer = device, renderer, writer
        self.cameras = writer.bind_poses(_CAMERAS, scales=1.0)
        self._depth = wp.zeros((len(_CAMERAS), _HEIGHT, _WIDTH, 1), wp.float32, device)

    def poses(self, lowest: float) -> wp.array:
        return wp.array([(0, 0, z, 0, 0, 0, 1) for z in _heights(lowest)], dtype=wp.transform, device=self.device)

    def move(self, lowest: float) -> int:
        self.cameras.write(self.poses(lowest))
        return self.writer.commit()

    def step(self, ordinal: int | None) -> Any:
        return self.renderer.step({_PRODUCT}, 1 / 60, ordinal=ordinal)

    def heights_in(self, products: Any) -> list[float]:
        """The depth at the centre of each tile, to a tenth of a metre."""
        (render_var,) = products[_PRODUCT].frames[-1].render_vars.values()
        with map_render_var_for_warp_reads(render_var, self.device) as tiled:
            split_tiles(tiled, self._depth)
        wp.synchronize_device(self.device)
        return [round(float(depth), 1) for depth in self._depth.numpy()[:, _HEIGHT // 2, _WIDTH // 2, 0]]


def reason_to_skip(ovrtx: Any) -> str | None:
    if importlib.util.find_spec("ovstage") is None:
        return "it needs ovstage"
    if ovrtx is not double and release_of(ovrtx.__version__) < (0, 5):
        return "it needs ovrtx 0.5 or later, whose ovstage this library can write to"
    return None


@contextlib.contextmanager
def _scene(ovrtx: Any, device: wp.Device) -> Iterator[TiledScene]:
    ovstage = import_ovstage()
    with contextlib.ExitStack() as stack:
        if ovrtx is double:
            stack.callback(setattr, current_state(), "painter", current_state().painter)
            current_state().painter = _paint_heights
        renderer = ovrtx.Renderer(renderer_config(device))
        stack.callback(renderer.destroy)
        stage = stack.enter_context(ovstage.Stage("contract", stage_config(device)))
        renderer.attach_ovstage(stage)
        stack.callback(renderer.detach_ovstage)
        writer = stack.enter_context(StageWriter(stage, device))
        ovstage.population.open_usd_from_string(stage, _usda(device), ordinal=writer.ordinal)
        writer.commit()
        scene = TiledScene(device, renderer, writer)
        for _ in range(_WARM_UP_STEPS):
            scene.step(scene.move(5))
        yield scene


checks = Checks(_scene)


@checks.anywhere
def tiles_are_in_the_order_of_the_cameras_row_by_row(scene: TiledScene) -> None:
    expect(scene.heights_in(scene.step(scene.move(10))), _heights(10))


@checks.anywhere
def each_step_draws_the_cameras_of_its_own_frame(scene: TiledScene) -> None:
    for lowest in (20, 30, 21):
        expect(scene.heights_in(scene.step(scene.move(lowest))), _heights(lowest))


@checks.anywhere
def an_asynchronous_step_keeps_its_frame_once_it_is_waited_for(scene: TiledScene) -> None:
    pending = scene.renderer.step_async({_PRODUCT}, 1 / 60, ordinal=scene.move(40)).wait()
    scene.move(50)
    expect(scene.heights_in(pending.fetch()), _heights(40))


@checks.anywhere
def a_step_needs_an_ordinal_that_is_sealed(scene: TiledScene) -> None:
    for ordinal in (None, scene.move(60) + 1):
        with raises(RuntimeError):
            scene.step(ordinal)


@checks.anywhere
def a_step_is_refused_while_a_later_write_is_unsealed(scene: TiledScene) -> None:
    sealed = scene.move(70)
    scene.cameras.write(scene.poses(80))
    scene.writer.flush()
    try:
        with raises(RuntimeError):
            scene.step(sealed)
    finally:
        sealed = scene.writer.commit()
    expect(scene.heights_in(scene.step(sealed)), _heights(80))


@checks.anywhere
def an_attached_renderer_refuses_direct_writes(scene: TiledScene) -> None:
    with raises(RuntimeError):
        scene.renderer.write_attribute(_CAMERAS[:1], "omni:xform", np.eye(4).reshape(1, 4, 4))


@checks.on_a_gpu
def cameras_that_are_moved_on_a_late_stream_are_drawn_in_that_frame(scene: TiledScene) -> None:
    poses, fresh = scene.poses(1), scene.poses(90)
    with late_stream(scene.device) as hold_up:
        hold_up()
        wp.copy(poses, fresh)
        scene.cameras.write(poses)
        expect(scene.heights_in(scene.step(scene.writer.commit())), _heights(90))
