import os
import subprocess
import sys
import types

import numpy as np
import pytest
import warp as wp
from PIL import Image

from ovrtx_device.cli import main
from ovrtx_device.demo import _run, builtin, renderer
from ovrtx_device.demo._ray_caster import RayCaster
from ovrtx_device.demo.scene import Scene
from ovrtx_device.demo.simulation import Simulation
from ovrtx_device.testing import simulated_gpus
from tests.gpu_support import delay, non_blocking_stream

BACKENDS = ["builtin", pytest.param("ovstage", marks=pytest.mark.ovstage)]
SMALL = Scene(environments=3, width=24, height=16)


def demo(tmp_path, *arguments):
    return main(["demo", "--frames", "2", "--output", str(tmp_path / "out.png"), *arguments])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_command_draws_checks_and_says_who_drew(backend, device, tmp_path):
    command = ["demo", "--device", str(device), "--backend", backend, "--frames", "3", "--output", tmp_path / "a.png"]
    done = subprocess.run([sys.executable, "-m", "ovrtx_device", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for said in (f"device:   {device}", f"back end: {backend}", "not RTX", "ms a frame", "the store held"):
        assert said in done.stdout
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
def test_the_picture_is_of_the_store_and_a_wrong_store_fails_the_check(backend, cpu, monkeypatch, tmp_path, capsys):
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
    update = renderer.DemoRenderer.update
    monkeypatch.setattr(renderer.DemoRenderer, "update", lambda *arguments: (delay(gpu), update(*arguments)))
    with wp.ScopedStream(non_blocking_stream(gpu), sync_exit=True):
        late = _run.run(gpu, backend, 5, SMALL)
    assert late.differences == []
    assert np.array_equal(late.color, prompt.color)


def test_it_runs_on_the_second_of_two_gpus_and_says_why_it_took_a_gpu(tmp_path, capsys):
    with simulated_gpus(2) as gpus:
        with wp.ScopedStream(gpus.non_blocking_stream("cuda:1")), wp.ScopedDevice("cuda:0"):
            assert _run.run(gpus.devices[1], "builtin", 3, SMALL).differences == []
        assert demo(tmp_path, "--backend", "builtin", "--frames", "1") == 0
    assert "because no --device was given and there is a GPU" in capsys.readouterr().out


@pytest.mark.ovstage
def test_the_ovrtx_back_end_makes_ovrtx_calls_only(cpu, monkeypatch):
    """The built-in renderer stands in for ovrtx here, so this shows the calls and not that ovrtx accepts them."""

    def make(config):
        made = builtin.Renderer(config, painter=RayCaster(SMALL))
        made.open_usd_from_string(SMALL.usda([]))
        return made

    fake = types.SimpleNamespace(Renderer=make, RendererConfig=builtin.RendererConfig, Device=builtin.Device)
    monkeypatch.setitem(sys.modules, "ovrtx", fake)
    result = _run.run(cpu, "ovrtx", 2, SMALL)
    assert result.differences == []
    assert np.array_equal(result.color, _run.run(cpu, "builtin", 2, SMALL).color)


@pytest.mark.parametrize("backend", ["ovrtx", "ovstage"])
def test_a_missing_back_end_is_one_line(backend, monkeypatch, tmp_path, capsys):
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
def test_bad_arguments_are_explained(arguments, said, tmp_path, capsys):
    assert demo(tmp_path, "--backend", "builtin", *arguments) == 2
    assert said in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("frames", ["0", "-1", "many"])
def test_frames_must_be_positive(frames, tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo(tmp_path, f"--frames={frames}")
    assert "a whole number from 1 up" in capsys.readouterr().err


def test_the_simulation_keeps_every_body_in_its_environment(cpu):
    simulation = Simulation(SMALL, cpu)
    for _ in range(3000):
        simulation.step()
    positions = simulation.body_poses.numpy()[:6, :3]
    assert np.abs(positions).max() < 3


def torchrun(tmp_path, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["demo", "--backend", "builtin", "--frames", "1", "--output", tmp_path / "out.png"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", *program, *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["out-rank0.png", "out-rank1.png"]
    assert done.stdout.count("the store held") == 2
    return done.stdout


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
