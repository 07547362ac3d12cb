"""Run MuJoCo Warp and Warp's own multi-GPU tests, from their installed packages, under ``check --simulate``."""

import pytest

from tests.processes import python, story
from tests.support import needs

pytestmark = pytest.mark.slow

CHECK = ["-m", "ovrtx_device", "check", "--simulate", "2"]
HUMANOID = """
import importlib.resources, mujoco, mujoco_warp as mjw, numpy as np, warp as wp
wp.config.log_level = wp.LOG_WARNING
humanoid = mujoco.MjModel.from_xml_path(str(importlib.resources.files(mjw) / "test_data/humanoid/humanoid.xml"))
poses = []
for device in ("cpu", "cuda:1"):
    with wp.ScopedDevice(device):
        model, data = mjw.put_model(humanoid), mjw.make_data(humanoid, nworld=2)
        for _ in range(20):
            mjw.step(model, data)
        poses.append(data.qpos.numpy())
print(data.nacon.numpy()[0] > 0, np.allclose(*poses, rtol=0, atol=1e-5))
mjw.step(model, data)  # outside its ScopedDevice
"""


@needs("mujoco_warp", "mujoco-warp")
def test_mujoco_warp_matches_the_cpu_and_a_step_on_the_wrong_device_gives_one_short_finding(tmp_path):
    (tmp_path / "app.py").write_text(HUMANOID)
    result = python(*CHECK, "app.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "True True\n"), story(result)
    report = result.stderr[result.stderr.index("ovrtx-device check:") :].splitlines()
    assert len(report) < 30
    assert report[1].endswith("# outside its ScopedDevice")
    assert "ovrtx-device check: 1 finding." in report


def test_warps_tests_of_peers_pools_and_copies_pass(tmp_path):
    """Warp has thousands of copy tests. Run those for contiguous arrays, and for strided sources between two GPUs."""
    modules = [f"warp.tests.cuda.test_{name}" for name in ("peer", "mempool", "async")]
    chosen = [word for text in ("test_peer", "test_mempool", "c2c", "s2i_p2p") for word in ("-k", text)]
    result = python(*CHECK, "-m", "unittest", *chosen, *modules, cwd=tmp_path)
    assert result.returncode == 0, story(result)
    assert int(result.stderr.partition("\nRan ")[2].split()[0]) > 200
