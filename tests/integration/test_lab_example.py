"""Compare the Isaac Lab example with the renderer that it replaces, on real ovstage and the ovrtx double."""

import contextlib
import importlib
import importlib.util
import warnings

import numpy as np
import pytest
import warp as wp
from packaging.version import Version

from ovrtx_device import DeviceMismatchError, renderer_config
from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus
from tests.gpu_support import non_blocking_stream
from tests.integration import isaac_lab
from tests.integration.isaac_lab import PATHS, Pixels, each, running
from tests.support import held, needs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.torch,
    pytest.mark.ovstage,
    needs("isaaclab"),
]
on_each_path = pytest.mark.parametrize("path", PATHS)
on_each_gpu = pytest.mark.parametrize("gpu_kind", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
COLOR_ONLY = (("rgba",), ("rgba",))


@pytest.fixture(scope="module")
def example():
    with ovrtx_doubles("0.5.1"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # warnings from importing Isaac Lab and its dependencies
        return importlib.import_module("examples.lab_renderer")


@contextlib.contextmanager
def lab_on(gpu_kind, path, renderer_type, *, stream="non-blocking", pixels=None, **options):
    """Yield a ``Lab`` on a real GPU, or on the second of two simulated GPUs.

    Warp's default device is cuda:0, except for the original renderer (``renderer_type=None``), where it is the lab's
    GPU.
    """
    with contextlib.ExitStack() as stack:
        gpus = stack.enter_context(simulated_gpus(2)) if gpu_kind == "simulated" else None
        device = gpus.devices[1] if gpus else wp.get_device("cuda:0")
        make_stream = gpus.non_blocking_stream if gpus else non_blocking_stream
        if stream != "Warp's":
            stack.enter_context(wp.ScopedStream(device.null_stream if stream == "default" else make_stream(device)))
        stack.enter_context(wp.ScopedDevice("cuda:0" if renderer_type else device))
        doubles = stack.enter_context(ovrtx_doubles("0.5.1", pixels=pixels or Pixels()))
        lab = stack.enter_context(running(doubles, device, path, renderer_type, **options))
        lab.make_stream = make_stream
        yield lab


def set_up_values(lab):
    """Read the attributes that are written once at set-up, which the per-frame checks do not cover."""
    cameras = each("Front", "Wrist")
    wanted = [(lab.bodies + lab.clouds + cameras, "omni:resetXformStack"), (lab.clouds + each(""), "omni:xform")]
    wanted += [(cameras, "omni:scenePartition"), (each(""), "primvars:omni:scenePartition")]
    values = {}
    for paths, attribute in wanted:
        paths = [path.rstrip("/") for path in paths]
        if lab.path != "ovstage":
            found = [lab.doubles.committed(path, attribute) for path in paths]
        else:
            found = held(lab.renderer.backend.stage, paths, attribute)
            if "scenePartition" in attribute:
                found = [lab.renderer.backend.paths.token_to_string(int(token[0])) for token in found]
        values |= {(path, attribute): np.ravel(value).tolist() for path, value in zip(paths, found, strict=True)}
    return values


@on_each_gpu
@on_each_path
@pytest.mark.parametrize("stream", ["Warp's", "non-blocking", "default"])
def test_the_example_gives_the_same_scene_and_images_as_the_original(example, gpu_kind, path, stream):
    def run(renderer_type, stream):
        with lab_on(gpu_kind, path, renderer_type, stream=stream, materials=True) as lab:
            frames = lab.run(4, late=True)
            lab.check(frames)
            return (
                frames,
                set_up_values(lab),
                [call.arguments.get("ordinal") for call in lab.doubles.calls("Renderer.step")],
            )

    (their_frames, *theirs), (our_frames, *ours) = run(None, "Warp's"), run(example.LabRenderer, stream)
    assert ours == theirs
    for their, our in zip(their_frames, our_frames, strict=True):
        assert our.scene.keys() == their.scene.keys() and our.images.keys() == their.images.keys()
        for (prim, attribute), value in our.scene.items():
            # The original makes a camera's matrix in single precision. Everything else has the same bits.
            is_camera_pose = attribute == "omni:xform" and prim.endswith(("Front", "Wrist"))
            expected = their.scene[prim, attribute]
            np.testing.assert_allclose(np.ravel(value), np.ravel(expected), rtol=0, atol=1e-6 * is_camera_pose)
        for key, image in our.images.items():
            np.testing.assert_array_equal(image, their.images[key])


@on_each_path
def test_each_hand_off_goes_through_the_library(example, path, mocker):
    from isaaclab_ov.renderers import ovrtx_renderer as original

    names = [
        "map_attribute_for_warp_writes",
        "write_attribute_from_warp",
        "map_render_var_for_warp_reads",
        "split_tiles",
    ]
    with lab_on("simulated", path, example.LabRenderer, outputs=[("rgba", "depth")], materials=True) as lab:
        lab.step()
        spies, launch = [mocker.spy(example, name) for name in names], mocker.spy(wp, "launch")
        lab.step()  # the frame with new intrinsics
        lab.step()
        counts, kernels = (
            [spy.call_count for spy in spies],
            {call.args[0].key for call in launch.call_args_list if call.args},
        )
        mocker.resetall()  # or the spies would keep the render outputs mapped
    mapped_points = path == "asynchronous"
    # Over two frames: bodies, cameras and perhaps points; five intrinsics, materials and perhaps points; two images.
    # The asynchronous path has no new image in its second frame.
    assert counts == [2 * (2 + mapped_points), 5 + 2 * (2 - mapped_points), *[4 - 2 * mapped_points] * 2]
    assert not {original.create_camera_transforms_kernel.key, original.extract_all_tiles_kernel.key} & kernels


@on_each_gpu
@on_each_path
@pytest.mark.parametrize("why", ["nothing moved", "no poses yet"])
def test_a_frame_with_nothing_new_leaves_the_last_values(example, gpu_kind, path, why, mocker):
    with lab_on(gpu_kind, path, example.LabRenderer, outputs=COLOR_ONLY) as lab:
        last = lab.run(3)[-1]
        lab.points.advance(9)  # move the points without updating their timestamp
        if why == "no poses yet":
            lab.physics.transforms_timestamp += 1
            mocker.patch.object(lab.renderer._sdp, "get_transforms", return_value=False)
        for _ in range(2):  # once for each buffer
            lab.renderer.update_transforms()
            lab.renderer.update_geometries()
            lab.renderer.render(lab.cameras[0].render_data)
            lab.renderer.drain_pending_renders()
            for key, value in last.scene.items():
                np.testing.assert_array_equal(lab.doubles.committed(*key), value, err_msg=str(key))
        mocker.stopall()


@pytest.mark.parametrize("path", ["bindings", "ovstage"])
def test_points_may_change_in_number(example, path):
    with lab_on("simulated", path, example.LabRenderer, outputs=COLOR_ONLY) as lab:
        lab.run(1)
        cloth = lab.clouds[0]
        lab.ranges[cloth] = (0, 2)
        lab.renderer._sdp._cache.clear()
        frames = lab.run(2)
        lab.check(frames)
    assert np.size(frames[-1].scene[cloth, "points"]) == 6


@on_each_path
def test_a_step_with_no_frame_is_reported_and_the_next_one_works(example, path):
    pixels, is_due = Pixels(), [True]
    with lab_on(
        "simulated", path, example.LabRenderer, outputs=[("rgba",)], pixels=lambda *a: pixels(*a) if is_due[0] else None
    ) as lab:
        (camera,), before = lab.cameras, lab.run(1)[0].images["Front", "rgba"]
        lab.renderer.reset(camera.render_data)  # so that the asynchronous path shows this very step
        is_due[0] = False
        with pytest.raises(RuntimeError, match="no frame for render product"):
            lab.step()
        wp.synchronize_stream(lab.device)
        np.testing.assert_array_equal(camera.data.output["rgba"].warp.numpy(), before)
        lab.renderer.reset(camera.render_data)
        is_due[0] = True
        (frame,) = lab.run(1)
        np.testing.assert_array_equal(frame.images["Front", "rgba"], camera.expected_image("rgba", 2))
        frame.images = {}
        lab.check([frame])


@on_each_gpu
@on_each_path
def test_a_camera_can_be_removed_in_the_middle_of_a_frame_and_closing_can_be_repeated(example, gpu_kind, path):
    with lab_on(gpu_kind, path, example.LabRenderer, outputs=COLOR_ONLY, materials=True) as lab:
        lab.run(2)
        removed = lab.cameras.pop()
        lab.renderer.update_camera(removed.render_data, *removed.pose, None)
        lab.renderer.cleanup(removed.render_data)
        lab.renderer.update_camera(removed.render_data, *removed.pose, None)
        lab.check(lab.run(2))
        lab.materials.close()
        lab.renderer.close()
        names = [call.name for call in lab.doubles.calls()]
    assert names.count("AttributeBinding.unbind") == sum(name.startswith("Renderer.bind_") for name in names)


@on_each_path
def test_materials_that_another_stream_fills_are_waited_for(example, path, monkeypatch):
    def fill_on_another_stream():
        with lab_on("simulated", path, example.LabRenderer, outputs=[("rgba",)], materials=True) as lab:
            lab.run(1)
            with wp.ScopedStream(lab.make_stream(lab.device)):
                lab.colors.advance(7)
                lab.materials({"color": None})
            lab.renderer.render(lab.cameras[0].render_data)
            lab.renderer.drain_pending_renders()
            return lab.doubles.committed(each("Paint/Shader")[1], "inputs:diffuseColor"), lab.colors.at(7)[1]

    np.testing.assert_allclose(*map(np.ravel, fill_on_another_stream()), rtol=1e-6)
    monkeypatch.setattr(example.MaterialWriter, "__call__", lambda self, *_: self._changed.add("color"))
    with pytest.raises(SimulationError, match="Race"):
        fill_on_another_stream()


def test_intrinsics_are_changed_only_after_the_cameras_step_has_been_waited_for(example):
    with lab_on("simulated", "asynchronous", example.LabRenderer, outputs=[("rgba",)]) as lab:
        lab.run(3)
        (camera,), earlier = lab.cameras, len(lab.doubles.calls())
        lab.renderer.update_camera_intrinsics(camera.render_data, None, camera.intrinsics.array)
        names = [call.name for call in lab.doubles.calls()[earlier:]]
    assert "Operation.wait" in names[: names.index("AttributeBinding.write_async")]


def test_the_example_renders_on_the_simulations_gpu_and_rejects_a_camera_on_another(example):
    from isaaclab.renderers.camera_render_spec import CameraRenderSpec

    with lab_on("simulated", "bindings", example.LabRenderer, outputs=()) as lab:
        from isaaclab.sensors.camera import CameraCfg

        paths = each("Front")
        config = CameraCfg(prim_path=paths[0], width=2, height=2, data_types=["rgba"], spawn=None)
        with pytest.raises(DeviceMismatchError, match="on cuda:1, found it on cuda:0"):
            lab.renderer.create_render_data(CameraRenderSpec(config, "cuda:0", len(paths), paths[:1], len(paths)))
        wp.get_device("cuda:0").make_current()
        lab.renderer.create_render_data(CameraRenderSpec(config, "cuda", len(paths), paths[:1], len(paths)))
        assert lab.renderer.warp_device is lab.device
        theirs, ours = lab.renderer.backend.renderer.config, renderer_config(lab.device)
        for name in ("active_cuda_gpus", "read_gpu_transforms", "suppress_deprecation_warnings"):
            assert getattr(theirs, name) == getattr(ours, name)


@pytest.mark.parametrize(("version", "settings"), [("0.6.0", None), ("0.7.0.dev1", None), ("0.7.0", "/Own/Settings")])
def test_ovrtx_0_7_is_told_to_read_camera_poses_on_the_host(example, version, settings, monkeypatch):
    from pxr import Sdf, Usd

    stage = isaac_lab._usd_stage()
    if settings:
        stage.SetMetadata("renderSettingsPrimPath", settings)
    monkeypatch.setattr(isaac_lab, "_usd_stage", lambda: stage)
    monkeypatch.setattr(example.lab, "OVRTX_VERSION", Version(version))
    with lab_on("simulated", "bindings", example.LabRenderer, outputs=()) as lab:
        layer = Sdf.Layer.CreateAnonymous()
        layer.ImportFromString(lab.renderer._exported_usd_string)
    exported = Usd.Stage.Open(layer)
    named = exported.GetMetadata("renderSettingsPrimPath")
    assert named == (settings or "/Render/Settings" * version.startswith("0.7"))
    if named:
        prim = exported.GetPrimAtPath(named)
        assert (prim.GetTypeName(), prim.GetAttribute(example.GPU_CAMERA_READS).Get()) == ("RenderSettings", False)
