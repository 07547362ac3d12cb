"""Choose a GPU for each worker process from the rank and GPU assignment that its launcher provides."""

from __future__ import annotations

import os
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import warp as wp

from ovrtx_device._device import resolve_device
from ovrtx_device.gpus._slurm import slurm_worker
from ovrtx_device.gpus._worker import Assignment, Worker, env_number, env_text


def device_for_rank(*, share: bool = False) -> wp.Device:
    """Return this worker's GPU under torchrun, Slurm, Open MPI or Ray, or ``resolve_device("cuda")`` with no launcher.

    If all of the node's GPUs are visible, the worker gets the one whose ordinal is its local rank. If the launcher
    assigned GPUs to the worker, it gets one of those. Warp's default device and torch's current device do not change.

    Args:
        share: Let workers share GPUs round-robin when there are more workers than GPUs.

    Warns:
        RuntimeWarning: Slurm bound this task to the same GPU as another, and ``share`` is false.

    Raises:
        ValueError: There is no GPU for this worker, or a launcher's environment variable has an invalid value.

    Example:
        >>> import os
        >>> from unittest import mock
        >>> from ovrtx_device import device_for_rank
        >>> from ovrtx_device.testing import simulated_gpus
        >>> with simulated_gpus(2), mock.patch.dict(os.environ, LOCAL_RANK="1"):  # as torchrun sets it
        ...     print(device_for_rank())
        cuda:1
    """
    worker = current_worker()
    if worker is None:
        return resolve_device("cuda")
    if worker.local_rank is None and not worker.ray_gpu_ids:
        raise ValueError("Ray assigned this worker no GPU. Give the task or actor num_gpus=1.")
    count = sum(gpu.is_primary for gpu in wp.get_cuda_devices())
    if not share and (assignment := worker.assignment(count)) and assignment.shared:
        warnings.warn(
            f"Slurm bound local rank {worker.local_rank} to a GPU that it also gave to another task. Ask for a GPU "
            "for each task, or pass share=True if they are meant to share.",
            RuntimeWarning,
            stacklevel=2,
        )
    # With no GPU at all, resolve_device raises and says why there is none.
    return resolve_device(ordinal_for(worker, count, share=share) if count else "cuda")


def current_worker() -> Worker | None:
    """Describe this process as a launcher's worker, or return ``None`` if there is no launcher. Does not start Warp.

    Launchers can be nested (``srun torchrun ...``), and the outer launcher's variables are inherited, so the innermost
    launcher takes precedence.
    """
    if ray := _ray():
        return ray
    inner = _torchrun() or _open_mpi()
    if inner is None:
        return slurm_worker()
    rank = inner.local_rank or 0
    slurm = slurm_worker() if env_text("SLURM_LOCALID") == str(rank) and not env_text("TORCHELASTIC_RUN_ID") else None
    if slurm is None or slurm.local_size == 1:
        return inner
    # The ranks are equal, so assume that a script copied Slurm's rank into another launcher's variable. Slurm's GPU
    # binding then applies to this process. The ranks may instead be equal by chance, in a task that has several
    # workers. To cover that case, choose among the task's own GPUs by rank.
    by_rank = (replace(own, ordinal=rank % own.count) if own.all_its_own else own for own in slurm.assignments)
    return Worker("Slurm", rank, slurm.local_size or inner.local_size, (*by_rank, *inner.assignments))


def global_rank() -> int | None:
    """Return this worker's rank across all nodes, or ``None`` if there is no launcher.

    Use it in file names: nodes may share a folder, so the local rank is not unique there.
    """
    if (worker := current_worker()) is None:
        return None
    variables = {"torchrun": "RANK", "Open MPI": "OMPI_COMM_WORLD_RANK", "Slurm": "SLURM_PROCID"}
    texts = map(env_text, [variables.get(worker.launcher, "RANK"), *variables.values()])
    return next((int(text) for text in texts if text.isdecimal()), worker.local_rank)


def ordinal_for(worker: Worker, count: int, *, share: bool = False) -> int:
    """Return the ordinal of the worker's GPU, among the ``count`` GPUs that are visible to this process."""
    rank, mask = worker.local_rank, os.environ.get("CUDA_VISIBLE_DEVICES")
    if rank is None:
        return _ray_ordinal(worker.ray_gpu_ids, count, mask)
    assignment = worker.assignment(count)
    ordinal = assignment.ordinal if assignment else _ordinal_by_rank(rank, worker.local_size, count, mask)
    if ordinal is not None or share:
        return rank % count if ordinal is None else ordinal
    of = "" if worker.local_size is None else f" of {worker.local_size}"
    masked = "" if mask is None else f" through CUDA_VISIBLE_DEVICES={mask!r}"
    slurm = " `srun --gpus-per-task=1` gives each task its own GPU." if worker.launcher == "Slurm" else ""
    own = " If you gave each worker its own GPU yourself, use resolve_device('cuda:0')." if count == 1 else ""
    raise ValueError(
        f"There is no GPU for local rank {rank}{of} ({worker.launcher}): it sees {count} GPU(s){masked}, which other "
        "workers may be using. Start no more workers on a node than it has GPUs, or let them share with "
        f"device_for_rank(share=True).{slurm}{own}"
    )


def _ordinal_by_rank(rank: int, size: int | None, count: int, mask: str | None) -> int | None:
    # A single visible GPU may belong to this worker, or be visible to all workers. If CUDA_VISIBLE_DEVICES equals the
    # rank, assume that a script set it to give this worker its own GPU.
    only = mask.strip() if mask is not None and count == 1 else None
    if only == str(rank):
        return 0
    # If two workers both inherit CUDA_VISIBLE_DEVICES=1, rank 1 mistakes that GPU for its own (above). Only rank 0 can
    # detect the conflict, so rank 0 gets no GPU.
    return rank if rank < count and not (only == "1" and size == 2) else None


def _ray_ordinal(ids: tuple[str, ...], count: int, mask: str | None) -> int:
    """Return the lowest CUDA ordinal among the GPUs that Ray assigned.

    Ray identifies a GPU by its entry in ``CUDA_VISIBLE_DEVICES``, which may also list other workers' GPUs. If that
    variable is unset, Ray uses the GPU's index.
    """
    entries = [str(index) for index in range(count)] if mask is None else [part.strip() for part in mask.split(",")]
    if len(entries) != count or not set(ids) <= set(entries):
        raise ValueError(
            f"This worker cannot find the GPUs that Ray assigned it ({', '.join(ids)}) among the {count} it sees with "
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
    # Training scripts set LOCAL_RANK to -1 to mean "not distributed".
    if env_text("LOCAL_RANK") == "-1" or (rank := env_number("LOCAL_RANK")) is None:
        return None
    size = env_number("LOCAL_WORLD_SIZE")
    # With --virtual-local-rank, every worker has LOCAL_RANK=0 and sees only its own GPU. RANK reveals this mode to
    # every worker but the node's first, which has to read torchrun's command line.
    virtual = rank == 0 and size and ((env_number("RANK") or 0) % size or _parent_has_virtual_local_rank())
    return Worker("torchrun", rank, size, (Assignment(1),) if virtual else ())


def _parent_has_virtual_local_rank() -> bool:
    try:
        arguments = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    except OSError:  # not Linux
        return False
    return re.search(rb"\0--virtual[-_]local[-_]rank\0", arguments) is not None


def _open_mpi() -> Worker | None:
    rank = env_number("OMPI_COMM_WORLD_LOCAL_RANK")
    return None if rank is None else Worker("Open MPI", rank, env_number("OMPI_COMM_WORLD_LOCAL_SIZE"))
