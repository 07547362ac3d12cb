import contextlib
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from PIL import Image

from ovrtx_device.cli import demo as demo_command
from ovrtx_device.cli import main
from ovrtx_device.demo import _run, builtin, renderer
from ovrtx_device.demo._ray_caster import RayCaster
from ovrtx_device.demo.scene import BODIES, COLOR, PARTICLE_RADIUS, PRODUCT, SPACING, Scene
from ovrtx_device.demo.simulation import Simulation
from ovrtx_device.stage import read_attribute
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.processes import child_environment, python
from tests.support import remove_the_consumers_fence

BACKENDS = ["builtin", pytest.param("ovstage", marks=pytest.mark.ovstage)]
SMALL = Scene(environments=3, width=24, height=16)


def demo(tmp_path, *arguments):
    return main(["demo", "--frames", "2", "--output", str(tmp_path / "out.png"), *arguments])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_command_writes_a_picture_and_reports_its_back_end_and_checks(backend, device, tmp_path):
    command = ["demo", "--device", str(device), "--backend", backend, "--frames", "3", "--output", tmp_path / "a.png"]
    done = python("-m", "ovrtx_device", *command)
    assert done.returncode == 0, done.stderr
    for said in (
        f"device:   {device}",
        f"back end: {backend}",
        "not RTX",
        "ms a frame",
        "the store held",
        "depth matched",
    ):
        assert said in done.stdout
    assert "frame 1 of" not in done.stderr  # progress is shown only on a terminal
    picture = np.asarray(Image.open(tmp_path / "a.png"))
    assert picture.shape == (328, 976, 3)
    assert len(np.unique(picture[:, :488].reshape(-1, 3), axis=0)) > 1000


@pytest.mark.ovstage
def test_both_stores_give_the_same_picture(cpu):
    one, other = (_run.run(cpu, backend, 4, SMALL) for backend in ("builtin", "ovstage"))
    assert np.array_equal(one.color, other.color)
    assert np.array_equal(one.depth, other.depth)
    assert not np.array_equal(one.color, _run.run(cpu, "builtin", 1, SMALL).color)
    assert not np.array_equal(one.color[0], one.color[1])
    assert 3 < one.depth.min() < 7  # the camera is 6.6 m from the fountain


@pytest.mark.parametrize("backend", BACKENDS)
def test_wrong_values_in_the_store_change_the_picture_and_fail_the_check(backend, cpu, monkeypatch, tmp_path, capsys):
    right = _run.run(cpu, backend, 2, SMALL)
    write = renderer.write_attribute_from_warp
    monkeypatch.setattr(renderer, "write_attribute_from_warp", lambda b, data, d: write(b, wp.zeros_like(data), d))
    assert not np.array_equal(_run.run(cpu, backend, 2, SMALL).depth, right.depth)
    assert demo(tmp_path, "--backend", backend, "--device", "cpu") == 1
    assert "points of /World/env_0/fountain is not the simulation's" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_late_simulation_on_a_non_blocking_stream_gives_the_same_picture(backend, monkeypatch):
    gpu = wp.get_device("cuda:0")
    prompt = _run.run(gpu, backend, 5, SMALL)
    kind = renderer.BindingsRenderer if backend == "builtin" else renderer.StageRenderer
    update = kind.update
    monkeypatch.setattr(kind, "update", lambda *arguments: (delay(gpu), update(*arguments)))
    with wp.ScopedStream(non_blocking_stream(gpu), sync_exit=True):
        late = _run.run(gpu, backend, 5, SMALL)
    assert late.differences == late.picture_faults == []
    assert np.array_equal(late.color, prompt.color)
    remove_the_consumers_fence(monkeypatch)
    with racing_on_purpose(), wp.ScopedStream(non_blocking_stream(gpu), sync_exit=True):
        assert _run.run(gpu, backend, 5, SMALL).differences


def test_the_demo_runs_on_a_second_gpu_and_explains_its_default_device(tmp_path, capsys):
    with simulated_gpus(2) as gpus:
        with wp.ScopedStream(gpus.non_blocking_stream("cuda:1")), wp.ScopedDevice("cuda:0"):
            assert _run.run(gpus.devices[1], "builtin", 3, SMALL).differences == []
        assert demo(tmp_path, "--backend", "builtin", "--frames", "1") == 0
    assert "because no --device was given and there is a GPU" in capsys.readouterr().out


@pytest.fixture
def fake_ovrtx(monkeypatch):
    """Install the built-in renderer as the ovrtx module. This tests which calls are made, not that ovrtx takes them."""
    configs = []

    def make(config):
        configs.append(config)
        return builtin.Renderer(config, painter=RayCaster(Scene()))

    fake = SimpleNamespace(Renderer=make, RendererConfig=builtin.RendererConfig, Device=builtin.Device)
    monkeypatch.setitem(sys.modules, "ovrtx", fake)
    return configs


@pytest.mark.ovstage
def test_the_ovrtx_back_end_makes_ovrtx_calls_only(cpu, fake_ovrtx):
    result = _run.run(cpu, "ovrtx", 2)
    assert result.differences == result.picture_faults == []
    assert np.array_equal(result.color, _run.run(cpu, "builtin", 2).color)
    assert fake_ovrtx[0].suppress_deprecation_warnings


def test_ovrtxs_slow_start_is_announced_and_its_grey_picture_fails(tmp_path, capsys):
    with simulated_gpus(2), ovrtx_doubles() as doubles:
        assert demo(tmp_path, "--backend", "ovrtx", "--device", "cuda:1") == 1
    said = capsys.readouterr()
    assert "first step can take minutes" in said.out
    assert "the store held" in said.out
    assert "FAILED: in frame 1, tile 0, 100.0% of the depth pixels lie on no surface" in said.err
    assert len(doubles.calls("Renderer.step")) == 2


def grey(images):
    images[COLOR].fill_(128)


def shuffled(images):
    for image in images.values():
        image.assign(np.roll(image.numpy(), image.shape[1] // 2, axis=1))


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("ovrtx", marks=pytest.mark.ovstage)])
@pytest.mark.parametrize(("spoil", "said"), [(grey, "their colours"), (shuffled, "on no surface")])
def test_a_wrong_picture_of_the_right_store_fails(backend, spoil, said, cpu, fake_ovrtx, monkeypatch):
    paint = RayCaster.__call__
    monkeypatch.setattr(RayCaster, "__call__", lambda self, read, images: (paint(self, read, images), spoil(images)))
    result = _run.run(cpu, backend, 1)
    assert result.differences == []
    assert [said in fault for fault in result.picture_faults] == [True] * 4


@pytest.mark.parametrize("nothing", [{}, {PRODUCT: SimpleNamespace(frames=[])}])
@pytest.mark.parametrize(
    ("lost", "status", "said"),
    [([True, False, True], 0, "in the 1 of 3 frames that were drawn"), ([True] * 3, 1, "no step gave a frame")],
)
def test_steps_without_a_frame_fail_the_demo_only_if_none_is_drawn(
    nothing, lost, status, said, monkeypatch, tmp_path, capsys
):
    step, turns = builtin.Renderer.step, iter(lost)
    monkeypatch.setattr(builtin.Renderer, "step", lambda *given: nothing if next(turns) else step(*given))
    assert demo(tmp_path, "--backend", "builtin", "--device", "cpu", "--frames", "3") == status
    assert said in "".join(capsys.readouterr())


def test_a_terminal_shows_progress_and_is_left_clean(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert demo(tmp_path, "--backend", "builtin", "--device", "cpu") == 0
    shown = [text.strip() for text in capsys.readouterr().err.split("\r")[1::2]]
    assert shown == ["frame 1 of 2", "frame 2 of 2", ""]


@pytest.mark.parametrize(
    ("backend", "versions", "said"),
    [
        ("ovstage", {"ovrtx": "0.5.1.7"}, "pip install 'ovstage==0.2.*'"),
        ("ovstage", {"ovrtx": "0.4.1"}, "pip install ovstage"),
        ("ovrtx", {"ovrtx": "0.7.0"}, "pip install 'ovstage==0.4.*'"),
        (
            "ovrtx",
            {"ovrtx": "0.5.1", "ovstage": "0.3.0"},
            "0.3.0 is installed. To match them: pip install 'ovstage==0.2.*'",
        ),
        ("ovrtx", {"ovrtx": "0.4.1", "ovstage": "0.1.0"}, "needs ovrtx 0.5.1 or later, and 0.4.1 is installed."),
    ],
)
def test_the_advice_names_the_ovstage_that_goes_with_ovrtx(backend, versions, said, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo_command, "installed_version", versions.get)
    monkeypatch.setattr(demo_command, "_installed", versions.__contains__)
    assert demo(tmp_path, "--backend", backend) == 2
    assert capsys.readouterr().err.strip().endswith(said)


@pytest.mark.parametrize("backend", ["ovrtx", "ovstage"])
def test_a_missing_back_end_gives_one_line_of_install_advice(backend, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, backend, None)
    assert demo(tmp_path, "--backend", backend) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"pip install {backend}" in line


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--device", "cuda:99"], "There is no device 'cuda:99'"),
        (["--output", "nowhere/a.png"], "a folder that exists"),
        (["--output", "a.jpg"], "a .png file"),
    ],
)
def test_bad_arguments_are_explained(arguments, said, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert demo(tmp_path, "--backend", "builtin", *arguments) == 2
    assert said in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("frames", ["0", "-1", "many"])
def test_frames_must_be_positive(frames, tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo(tmp_path, f"--frames={frames}")
    assert "a whole number from 1 up" in capsys.readouterr().err


@pytest.mark.ovstage
def test_the_stage_has_the_camera_setting_and_extents_that_hold_the_fountains(cpu):
    with contextlib.closing(_run._renderer_for("ovstage", SMALL)) as made:
        made.create_render_data(renderer.RenderSpec(cpu, SMALL))
        setting = "omni:rtx:scene:hydra:readGPUCameraTransformsFromFabricInRenderDelegate"
        assert read_attribute(made.stage, [f"{PRODUCT}/Settings"], setting, cpu).numpy().tolist() == [False]
        extents = read_attribute(made.stage, SMALL.fountain_paths, "extent", cpu).numpy().reshape(-1, 2, 3)
    low, high = np.repeat(extents, SMALL.fountain_sizes, axis=0).transpose(1, 0, 2)
    simulation = Simulation(SMALL, cpu)
    for _ in range(300):
        simulation.step()
        points = simulation.points.numpy()
        assert (low < points - PARTICLE_RADIUS).all() and (points + PARTICLE_RADIUS < high).all()


def test_the_simulation_keeps_every_body_in_its_environment(cpu):
    simulation = Simulation(SMALL, cpu)
    origins = np.repeat([(SPACING * index, 0, 0) for index in range(SMALL.environments)], len(BODIES), axis=0)
    for _ in range(3000):
        simulation.step()
        assert np.abs(simulation.body_poses.numpy()[:, :3] - origins).max() < 3


def torchrun(tmp_path, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["demo", "--backend", "builtin", "--frames", "1", "--output", tmp_path / "out.png"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", *program, *arguments],
        capture_output=True,
        text=True,
        env=child_environment(),
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["out-rank0.png", "out-rank1.png"]
    assert done.stdout.count("the store held") == 2
    return done.stdout


@pytest.mark.slow
@pytest.mark.torch
def test_two_torchrun_workers_each_take_their_own_simulated_gpu(tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(
        "from ovrtx_device.cli import main\n"
        "from ovrtx_device.testing import simulated_gpus\n"
        "with simulated_gpus(2):\n"
        "    status = main()\n"
        "raise SystemExit(status)\n"
    )
    said = torchrun(tmp_path, script)
    assert said.count("device:   cuda:0") == said.count("device:   cuda:1") == 1


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.gpu
def test_two_torchrun_workers_share_a_real_gpu_when_told_to(tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(
        "import sys\n"
        "from ovrtx_device import device_for_rank\n"
        "from ovrtx_device.cli import main\n"
        "raise SystemExit(main([*sys.argv[1:], '--device', str(device_for_rank(share=True))]))\n"
    )
    assert torchrun(tmp_path, script).count("device:   cuda:") == 2
