"""Test which physical GPU each task on a node chooses, given the variables of a whole Slurm launch."""

import os
import warnings
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovrtx_device import device_for_rank
from ovrtx_device.gpus._rank import current_worker, ordinal_for
from ovrtx_device.testing import simulated_gpus

pytestmark = pytest.mark.usefixtures("bare_environment")


def task_variables(binding, shown, rank, cgroups):
    """Return one task's variables. ``shown`` lists each task's visible GPUs, which cgroups renumber from 0."""
    return {
        "SLURM_LOCALID": str(rank),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_TASKS_PER_NODE": str(len(shown)),
        "SLURM_GPUS_ON_NODE": str(len(set("".join(shown)))),
        "SLURM_STEP_GPUS": ",".join(shown[rank]),
        "CUDA_VISIBLE_DEVICES": ",".join("0123"[: len(shown[rank])] if cgroups else shown[rank]),
    } | ({"SLURMD_TRES_BIND": binding} if binding else {})


def launch(binding, shown, *, cgroups=True, copied_to=None, **inherited):
    """Return each task's physical GPU as text, with "-" if the task raised, and a "!" suffix if it got a warning."""
    shown, taken = shown.split(), []
    for rank, gpus in enumerate(shown):
        variables = task_variables(binding, shown, rank, cgroups) | ({copied_to: str(rank)} if copied_to else {})
        with simulated_gpus(len(gpus)), mock.patch.dict(os.environ, variables | inherited):
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    taken.append(gpus[device_for_rank().ordinal] + "!" * len(warned))
                except ValueError as error:
                    assert "share=True" in str(error)
                    taken.append("-")
            with warnings.catch_warnings(action="error"):
                assert device_for_rank(share=True).ordinal < len(gpus)
    return " ".join(taken)


# The first two columns are what srun 22.05 set for these options, on a node whose four GPUs were stand-in files.
@pytest.mark.parametrize(
    ("binding", "shown", "taken"),
    [
        pytest.param(None, "0123 0123", "0 1", id="--gpus=4"),
        pytest.param("gpu:per_task:1", "0 1", "0 1", id="--gpus-per-task=1"),
        pytest.param("gpu:per_task:2", "01 23", "0 2", id="--gpus-per-task=2"),
        pytest.param("gpu:single:1", "0 1 2 3", "0 1 2 3", id="--ntasks-per-gpu=1"),
        ("gpu:closest", "0123 0123 0123 0123", "0 1 2 3"),
        ("gpu:map_gpu:3,2,1,0", "3 2 1 0", "3 2 1 0"),
        ("gpu:verbose,mask_gpu:0x8,4,2,1", "3 2 1 0", "3 2 1 0"),
        ("gpu:mask_gpu:0x3*2,0xc*2", "01 01 23 23", "0 1 2 3"),
        ("gpu:mask_gpu:0x3,0xc", "01 23 01 23", "0 3 1 2"),
        ("gpu:mask_gpu:0x1,0x6,0x8", "0 12 3", "0 2 3"),
        ("gpu:mask_gpu:0x3,0x6", "01 12", "0 2"),
        ("gpu:single:2", "0 0 1 1", "0 - - -"),
        ("gpu:single:1", "0 1 0 1", "0 1 0! 1!"),
        ("gpu:per_task:1", "0 1 0", "0 1 0!"),
        ("gpu:map_gpu:0*2,1*2", "0 0 1 1", "0 0! 1 1!"),
        ("gpu:map_gpu:2,3", "2 3 2", "2 3 2!"),
    ],
)
@pytest.mark.parametrize("cgroups", [False, True])
def test_each_task_gets_the_expected_gpu_in_launches_recorded_from_srun(binding, shown, taken, cgroups):
    assert launch(binding, shown, cgroups=cgroups) == taken


@pytest.mark.parametrize(
    ("binding", "shown", "taken"),
    [
        ("gres/gpu:per_task:1", "2 3", "2 3"),
        ("gpu:per_task:a100:1", "2 3", "2 3"),
        ("gres/gpu:verbose,map:3,2+gres/nic:closest", "3 2", "3 2"),
        ("gres/nic:single:2+gres/gpu:mask:0x4,0x8", "2 3", "2 3"),
        ("gres/nic:single:1", "0 0", "0 -"),
        ("gres/gpu:none", "23 23", "2 3"),
        ("gres/gpu:mask:0x1*2", "0 0", "0 -"),
        ("gres/gpu:mask:0x3*99999999999", "01 01 01", "0 1 -"),
        ("gres/gpu:closest", "01 23", "0 3"),
        ("gres/gpu:closest", "01 01 23 23", "0 1 2 3"),
        ("gres/gpu:closest", "0 1 2 3", "0 1 2 3"),
        # In these, a task cannot tell whether another is shown the same GPUs.
        ("gres/gpu:closest", "01 23 01 23", "0 - - 3"),
        ("gres/gpu:closest", "3 2 1 0", "- - - -"),
    ],
)
def test_each_task_gets_the_expected_gpu_in_launches_from_slurms_manual(binding, shown, taken):
    assert launch(binding, shown) == taken


@pytest.mark.parametrize(
    ("binding", "inherited"),
    [
        (None, {"SLURM_GPUS_PER_TASK": "1"}),
        (None, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu:a100=1"}),
        (None, {"SLURM_TRES_PER_TASK": "cpu:4,gres:gpu:1"}),
        (None, {"SLURM_NTASKS_PER_GPU": "1"}),
        (None, {"SLURM_GPU_BIND": "mask_gpu:8,4,2,1"}),
        ("gres/gpu:closest", {"SLURM_GPUS_PER_TASK": "1"}),
        ("gpu:single:1", {"SLURM_GPU_BIND": "none", "SLURM_TRES_BIND": "gres/gpu:none"}),
    ],
)
def test_options_inherited_from_sbatch_are_a_fallback_for_sruns_own_binding(binding, inherited):
    assert launch(binding, "3 2 1 0", **inherited) == "3 2 1 0"


@pytest.mark.parametrize("name", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"])
@pytest.mark.parametrize(
    ("binding", "shown", "taken"),
    [
        ("gpu:per_task:1", "0 1 2 3", "0 1 2 3"),
        ("gpu:per_task:2", "01 23 45", "0 3 4"),
        ("gpu:mask_gpu:0x3,0xc", "01 23 01 23", "0 3 1 2"),
        (None, "012 012 012", "0 1 2"),
        (None, "0 0", "0 -"),
    ],
)
def test_slurms_binding_applies_if_a_script_copies_its_rank_to_another_variable(name, binding, shown, taken):
    assert launch(binding, shown, copied_to=name) == taken


@pytest.mark.parametrize(
    ("tasks", "inner", "count", "expected"),
    [
        ("2", {"TORCHELASTIC_RUN_ID": "none"}, 1, None),
        ("1", {}, 1, None),
        ("2", {}, 2, 1),
    ],
)
def test_a_launcher_inside_a_task_is_not_mistaken_for_a_copied_rank(tasks, inner, count, expected):
    task = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_GPUS_PER_TASK": str(count)}
    with mock.patch.dict(os.environ, task | inner, LOCAL_RANK="1"):
        if expected is None:
            with pytest.raises(ValueError, match="There is no GPU for local rank 1"):
                ordinal_for(current_worker(), count)
        else:
            assert ordinal_for(current_worker(), count) == expected


@given(st.lists(st.integers(1, 15), min_size=2, max_size=6), st.booleans())
def test_mask_binding_never_puts_two_tasks_on_one_gpu(masks, cgroups):
    binding = "gres/gpu:mask:" + ",".join(map(hex, masks))
    shown = ["".join(str(bit) for bit in range(4) if mask >> bit & 1) for mask in masks]
    taken = []
    for rank, gpus in enumerate(shown):
        with mock.patch.dict(os.environ, task_variables(binding, shown, rank, cgroups)):
            try:
                taken.append(gpus[ordinal_for(current_worker(), len(gpus))])
            except ValueError:
                assert set(gpus) <= set(taken)
    assert len(set(taken)) == len(taken)
