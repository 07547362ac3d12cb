"""One GPU a worker: read what the launcher says about this process, and pick its device."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass

import warp as wp

from ovrtx_device._device import resolve_device


@dataclass(frozen=True)
class Worker:
    """This process, as its launcher describes it."""

    launcher: str
    local_rank: int | None = None  # None under Ray, which assigns GPUs instead of ranks
    local_size: int | None = None
    own_gpus: int = 0  # how many GPUs the launcher says it set aside for this worker alone
    ray_gpu_ids: tuple[str, ...] = ()


def device_for_rank(*, share: bool = False) -> wp.Device:
    """This worker's GPU under torchrun, Slurm, Open MPI or Ray; with no launcher, ``resolve_device("cuda")``.

    A worker that sees the node's GPUs gets the one numbered like its rank on that node. A worker that was given a GPU
    of its own gets that one. Warp's default device and torch's current device stay as they are.

    Args:
        share: Let workers share GPUs, in rotation, when there are too few to go round.

    Raises:
        ValueError: There is no GPU for this worker, or a launcher's variable cannot be read.
    """
    worker = current_worker()
    if worker is None:
        return resolve_device("cuda")
    if worker.local_rank is None and not worker.ray_gpu_ids:
        raise ValueError("Expected Ray to assign this worker a GPU, found none. Give the task or actor num_gpus=1.")
    count = sum(gpu.is_primary for gpu in wp.get_cuda_devices())
    # With no GPU at all, resolve_device raises and says why there is none.
    return resolve_device(ordinal_for(worker, count, share=share) if count else "cuda")


def current_worker() -> Worker | None:
    """Who this process is under a launcher, or ``None`` under none. Does not start Warp.

    Launchers nest (``srun torchrun ...``) and the outer one's variables are inherited, so the innermost comes first.
    """
    return _ray() or _torchrun() or _open_mpi() or _slurm()


def ordinal_for(worker: Worker, count: int, *, share: bool = False) -> int:
    """Which of the ``count`` GPUs that CUDA shows this process is the worker's."""
    rank, mask = worker.local_rank, os.environ.get("CUDA_VISIBLE_DEVICES")
    if rank is None:
        return _ray_ordinal(worker.ray_gpu_ids, count, mask)
    if share:
        return 0 if count == worker.own_gpus else rank % count
    # One visible GPU may be this worker's own or everybody's, so it counts as its own only on evidence.
    only = mask.strip() if mask is not None and count == 1 else None
    if count == worker.own_gpus or only == str(rank):
        return 0
    # If two workers inherit the mask "1", rank 1 takes it for its own. Rank 0 is the one that can tell.
    taken = only == "1" and worker.local_size == 2
    if rank < count and not taken:
        return rank
    of = "" if worker.local_size is None else f" of {worker.local_size}"
    masked = "" if mask is None else f" through CUDA_VISIBLE_DEVICES={mask!r}"
    own = " If you gave each worker its own GPU yourself, use resolve_device('cuda:0')." if count == 1 else ""
    raise ValueError(
        f"Expected a GPU for each worker on this node, found {count}{masked} for local rank {rank}{of} "
        f"({worker.launcher}). Start no more workers on a node than it has GPUs, or let them share with "
        f"device_for_rank(share=True).{own}"
    )


def _ray_ordinal(ids: tuple[str, ...], count: int, mask: str | None) -> int:
    """Ray names a GPU by its entry in the mask, which may list other workers' too, or by its index if there is none."""
    entries = [str(index) for index in range(count)] if mask is None else [part.strip() for part in mask.split(",")]
    if len(entries) != count or not set(ids) <= set(entries):
        raise ValueError(
            f"Expected to see the GPUs that Ray assigned ({', '.join(ids)}), found {count} with "
            f"CUDA_VISIBLE_DEVICES={mask!r}. Leave that variable to Ray, and do not start CUDA in a worker before its "
            "task or actor does."
        )
    return min(entries.index(gpu) for gpu in ids)


def _ray() -> Worker | None:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    return Worker("Ray", ray_gpu_ids=tuple(str(gpu).strip() for gpu in ray.get_gpu_ids()))


def _torchrun() -> Worker | None:
    # Training scripts spell "not distributed" as -1.
    if _text("LOCAL_RANK") == "-1" or (rank := _number("LOCAL_RANK")) is None:
        return None
    size = _number("LOCAL_WORLD_SIZE")
    # With --virtual-local-rank every worker is told that it is local rank 0, and sees only its own GPU.
    virtual = rank == 0 and size and (_number("RANK") or 0) % size
    return Worker("torchrun", rank, size, own_gpus=1 if virtual else 0)


def _open_mpi() -> Worker | None:
    rank = _number("OMPI_COMM_WORLD_LOCAL_RANK")
    return None if rank is None else Worker("Open MPI", rank, _number("OMPI_COMM_WORLD_LOCAL_SIZE"))


def _slurm() -> Worker | None:
    rank = _number("SLURM_LOCALID")
    if rank is None or (rank == 0 and not _text("SLURM_STEP_ID")):  # a batch script has a local id but is in no step
        return None
    binding = f"{_text('SLURM_GPU_BIND')} {_text('SLURM_TRES_BIND')}"
    per_task = re.search(r"per_task:([0-9]+)", binding) or re.search(r"([0-9]+)$", _text("SLURM_GPUS_PER_TASK"))
    own = 1 if re.search(r"single:1\b|map_gpu:", binding) else int(per_task[1]) if per_task else 0
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", _text("SLURM_STEP_TASKS_PER_NODE"))  # "2(x3),1" is 2, 2, 2, 1
    sizes = dict(enumerate(int(n) for n, times in runs for _ in range(int(times or 1))))
    return Worker("Slurm", rank, sizes.get(_number("SLURM_NODEID") or 0), own_gpus=own)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str) -> int | None:
    text = _text(name)
    if text and not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"Expected {name} to be a whole number from 0 up, found {text!r}. Correct it or unset it.")
    return int(text) if text else None
