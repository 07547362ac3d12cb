import json
import os
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import warp as wp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ovrtx_device.gpus._rank import current_worker, device_for_rank, ordinal_for
from ovrtx_device.testing import simulated_gpus
from tests.processes import python, story

pytestmark = pytest.mark.usefixtures("bare_environment")
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")


def torchrun(rank, size):  # on the second node
    return {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size), "RANK": str(size + rank)}


def open_mpi(rank, size):
    return {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank), "OMPI_COMM_WORLD_LOCAL_SIZE": str(size)}


def slurm(rank, size):  # on the fourth node
    layout = {"SLURM_NODEID": "3", "SLURM_STEP_TASKS_PER_NODE": f"9(x2),7,{size}(x2),1"}
    return {"SLURM_LOCALID": str(rank), "SLURM_STEP_ID": "0"} | layout


LAUNCHERS = [torchrun, open_mpi, slurm]


def chosen(variables, count, mask=None, **options):
    masked = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    with simulated_gpus(count), mock.patch.dict(os.environ, variables | masked):
        return str(device_for_rank(**options))


@pytest.mark.parametrize(
    "variables", [{}, {"LOCAL_RANK": ""}, {"LOCAL_RANK": "-1"}, {"SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}]
)
def test_with_no_launcher_the_device_is_warps_current_gpu(variables):
    with simulated_gpus(2) as simulation, wp.ScopedDevice("cuda:1"), mock.patch.dict(os.environ, variables):
        assert current_worker() is None
        assert device_for_rank() is simulation.devices[1]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_worker_that_sees_every_gpu_takes_its_local_rank(launcher):
    assert chosen(launcher(2, 4), count=4) == "cuda:2"
    assert chosen(launcher(1, 2), count=2, mask="5,6") == "cuda:1"


def test_a_padded_rank_is_read():
    assert chosen({"LOCAL_RANK": " 02 "}, count=4) == "cuda:2"


def test_warps_default_device_is_left_alone():
    with simulated_gpus(2) as simulation, mock.patch.dict(os.environ, torchrun(1, 2)):
        assert device_for_rank() is simulation.devices[1]
        assert wp.get_device() is simulation.devices[0]


@pytest.mark.parametrize(
    ("variables", "count", "mask"),
    [
        *((launcher(rank, 2), 1, str(rank)) for launcher in LAUNCHERS for rank in (0, 1)),
        (torchrun(0, 2) | {"RANK": "1"}, 1, "1"),  # --virtual-local-rank
        (torchrun(0, 2) | {"RANK": "0"}, 1, "4"),
        (slurm(3, 4) | {"SLURM_GPUS_PER_TASK": "1"}, 1, "0"),
        (slurm(0, 2) | {"SLURM_GPUS_PER_TASK": "1"}, 1, "1"),
        (slurm(1, 2) | {"SLURM_GPUS_PER_TASK": "a100:2"}, 2, "0,1"),
        (slurm(3, 4) | {"SLURM_GPU_BIND": "verbose,single:1"}, 1, "0"),
        (slurm(3, 4) | {"SLURM_GPU_BIND": "map_gpu:3,2,1,0"}, 1, "0"),
        (slurm(3, 4) | {"SLURM_TRES_BIND": "gres/gpu:per_task:1"}, 1, "GPU-1234"),
    ],
)
def test_a_worker_that_sees_only_its_own_gpu_takes_it(variables, count, mask):
    assert chosen(variables, count, mask) == chosen(variables, count, mask, share=True) == "cuda:0"


def test_gpus_per_task_without_binding_goes_by_rank():
    assert chosen(slurm(3, 4) | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, count=4) == "cuda:3"


@pytest.mark.parametrize(
    ("variables", "count", "mask", "shared"),
    [
        (torchrun(1, 2), 1, None, "cuda:0"),
        (torchrun(1, 2), 1, "0", "cuda:0"),
        (torchrun(1, 2), 1, "3", "cuda:0"),
        (torchrun(0, 2), 1, "1", "cuda:0"),
        (open_mpi(3, 4), 2, None, "cuda:1"),
        (slurm(1, 4) | {"SLURM_GPU_BIND": "single:12"}, 1, "0", "cuda:0"),
        (slurm(0, 1) | {"SLURM_GPUS_PER_TASK": "1"} | torchrun(1, 2), 1, "0", "cuda:0"),
    ],
)
def test_sharing_a_gpu_raises_unless_share_is_true(variables, count, mask, shared):
    with pytest.raises(ValueError, match=rf"There is no GPU for local rank .* it sees {count}.*share=True"):
        chosen(variables, count, mask)
    assert chosen(variables, count, mask, share=True) == shared


def test_the_innermost_launcher_takes_precedence():
    assert chosen(slurm(0, 1) | open_mpi(1, 4) | torchrun(2, 4), count=4) == "cuda:2"
    assert chosen(slurm(0, 1) | open_mpi(1, 4), count=4) == "cuda:1"


@pytest.mark.parametrize("text", ["one", "1.0", "-2", "$SLURM_LOCALID"])
def test_an_invalid_rank_raises_and_the_error_quotes_it(text):
    with pytest.raises(ValueError, match="Expected LOCAL_RANK to be a whole number") as caught:
        chosen({"LOCAL_RANK": text}, count=2)
    assert repr(text) in str(caught.value)


def test_with_no_gpu_there_is_no_fallback_to_the_cpu():
    code = "from ovrtx_device.gpus._rank import device_for_rank; device_for_rank(share=True)"
    result = python("-c", code, CUDA_VISIBLE_DEVICES="-1", LOCAL_RANK="1")
    assert "ValueError: There is no device 'cuda'" in result.stderr, story(result)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(LAUNCHERS), st.integers(1, 9), st.permutations(range(8)), st.integers(1, 8))
def test_a_job_that_starts_never_has_two_workers_on_one_gpu(launcher, size, order, count):
    for visible in [order[:count], *([gpu] for gpu in order)]:
        taken = []
        for rank in range(size):
            with mock.patch.dict(os.environ, launcher(rank, size), CUDA_VISIBLE_DEVICES=",".join(map(str, visible))):
                try:
                    taken.append(visible[ordinal_for(current_worker(), len(visible))])
                except ValueError:
                    break
        started = len(taken) == size
        assert started == (size <= len(visible))
        assert not started or len(set(taken)) == size


def fake_ray(monkeypatch, ids, mode=1):
    context = SimpleNamespace(worker=SimpleNamespace(mode=mode))
    ray = SimpleNamespace(
        WORKER_MODE=1, is_initialized=lambda: True, get_runtime_context=lambda: context, get_gpu_ids=lambda: ids
    )
    monkeypatch.setitem(sys.modules, "ray", ray)


@pytest.mark.parametrize(
    ("ids", "count", "mask", "expected"),
    [
        ([3], 1, "3", "cuda:0"),
        (["6"], 3, "4,6,7", "cuda:1"),  # Ray Train shows a worker its neighbours' GPUs
        (["GPU-b"], 2, "GPU-a,GPU-b", "cuda:1"),
        ([3, 2], 4, None, "cuda:2"),
    ],
)
def test_ray_assigns_the_gpu_whatever_rank_was_inherited(monkeypatch, ids, count, mask, expected):
    fake_ray(monkeypatch, ids)
    assert chosen(slurm(0, 1) | torchrun(0, 3), count, mask) == expected


@pytest.mark.parametrize(
    ("ids", "count", "mask", "said"),
    [([], 2, None, "num_gpus=1"), ([3], 4, "3", "do not start CUDA"), ([3], 1, "0", "Leave that variable to Ray")],
)
def test_a_ray_worker_that_cannot_see_its_gpu_is_refused(monkeypatch, ids, count, mask, said):
    fake_ray(monkeypatch, ids)
    with pytest.raises(ValueError, match=said):
        chosen({}, count, mask)


def test_rays_driver_process_is_not_a_worker(monkeypatch):
    fake_ray(monkeypatch, [], mode=0)
    assert current_worker() is None


WORKER = """
import json, os, pathlib
from ovrtx_device.gpus._rank import device_for_rank
from ovrtx_device.testing import simulated_gpus

def outcome(count, **options):
    with simulated_gpus(count):
        try:
            return str(device_for_rank(**options))
        except ValueError:
            return "refused"

outcomes = [outcome(2), outcome(1), outcome(1, share=True)]
pathlib.Path(__file__).with_name(os.environ["RANK"]).write_text(json.dumps(outcomes))
"""


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("flags", "mask", "expected"),
    [
        ([], "5,6", [["cuda:0", "cuda:0", "cuda:0"], ["cuda:1", "refused", "cuda:0"]]),
        # The first worker has the same variables in these two launches, and shares its GPU only in the first.
        ([], "1", [["cuda:0", "refused", "cuda:0"], ["cuda:1", "cuda:0", "cuda:0"]]),
        pytest.param(["--virtual-local-rank"], "1,2", [["cuda:0"] * 3] * 2, marks=linux),
    ],
)
def test_two_workers_under_real_torchrun_get_the_expected_gpus(tmp_path, flags, mask, expected):
    (tmp_path / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *flags]
    result = python("-m", "torch.distributed.run", *options, tmp_path / "worker.py", CUDA_VISIBLE_DEVICES=mask)
    assert result.returncode == 0, story(result)
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == expected
