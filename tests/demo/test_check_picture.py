import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device.demo import _run
from ovrtx_device.demo._check_picture import picture_fault
from ovrtx_device.demo.renderer import RenderSpec
from ovrtx_device.demo.scene import FAR_CLIP, Scene
from ovrtx_device.demo.simulation import Simulation

SCENE = Scene()


def simulation(steps=15):
    """The simulation after ``steps`` steps. The default is enough for the fountains to rise."""
    state = Simulation(SCENE, wp.get_device("cpu"))
    for _ in range(steps):
        state.step()
    return state


def views_of(state):
    return _run._views(SCENE, state.body_poses.numpy(), state.camera_poses.numpy(), state.points.numpy())


def draw(state, scene=SCENE):
    with contextlib.closing(_run._renderer_for("builtin", scene)) as renderer:
        data = renderer.create_render_data(RenderSpec("cpu", scene))
        renderer.update(state)
        renderer.render(data)
        return SimpleNamespace(depth=data.depth.numpy(), color=data.color.numpy())


def faults(views, depth, color=None):
    return [picture_fault(view, depth[i, ..., 0], None if color is None else color[i]) for i, view in enumerate(views)]


@pytest.fixture(scope="module")
def drawn():
    return draw(simulation())


@pytest.fixture(scope="module")
def views():
    return views_of(simulation())


def test_the_ray_casters_picture_passes(drawn, views):
    assert faults(views, drawn.depth, drawn.color) == [None] * 4


def test_another_renderers_sampling_clipping_and_exposure_pass(views):
    fine = draw(simulation(), Scene(width=2 * SCENE.width, height=2 * SCENE.height))
    for corner in (0, 1):
        depth, color = (images[:, corner::2, corner::2] for images in (fine.depth, fine.color))
        depth = np.where(depth > FAR_CLIP, np.inf, depth + np.random.default_rng(0).uniform(0, 0.01, depth.shape))
        assert faults(views, depth, color // 3 + 40) == [None] * 4


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda depth: np.full_like(depth, np.inf), id="empty"),
        pytest.param(lambda depth: np.full_like(depth, np.nan), id="nan"),
        pytest.param(np.zeros_like, id="zero"),
        pytest.param(lambda depth: np.full_like(depth, 6.6), id="flat"),
        pytest.param(lambda depth: depth[[1, 0, 3, 2]], id="shuffled"),
        pytest.param(lambda depth: depth[:, ::-1], id="upside-down"),
        pytest.param(lambda depth: depth[:, :, ::-1], id="mirrored"),
        pytest.param(lambda depth: np.roll(depth, 4, axis=2), id="shifted"),
        pytest.param(lambda depth: depth * 1.02, id="too-far"),
    ],
)
def test_a_wrong_depth_fails_in_every_tile(drawn, views, spoil):
    assert all("lie on no surface" in fault for fault in faults(views, spoil(drawn.depth)))


def test_a_picture_that_is_one_frame_old_fails(drawn):
    assert all(faults(views_of(simulation(16)), drawn.depth))


@pytest.mark.parametrize("part", ["body_poses", "points"])
def test_a_picture_that_leaves_things_out_fails(views, part):
    state = simulation()
    getattr(state, part).numpy()[:, 2] = -5  # under the ground
    assert all("does not show" in fault for fault in faults(views, draw(state).depth))


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda color: np.full_like(color, 128), id="flat-grey"),
        pytest.param(lambda color: color[..., [1, 1, 1]], id="shades-of-grey"),
        pytest.param(lambda color: color[[1, 0, 3, 2]], id="shuffled"),
        pytest.param(lambda color: color[..., ::-1], id="bgr"),
    ],
)
def test_wrong_colours_over_the_right_depth_fail(drawn, views, spoil):
    assert faults(views, drawn.depth, spoil(drawn.color)) == ["the bodies do not have their colours"] * 4


def test_particles_that_the_scene_lacks_fail(drawn, views):
    views = [dataclasses.replace(view, points=view.points[:0]) for view in views]
    assert all("lie on no surface" in fault for fault in faults(views, drawn.depth))
