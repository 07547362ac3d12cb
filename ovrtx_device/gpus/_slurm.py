"""Work out from Slurm's environment variables which GPUs ``srun`` bound to this task."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ovrtx_device.gpus._worker import Assignment, Worker, env_number, env_text

_BINDING = re.compile(r"\b(closest|none|single|per_task|map|mask)(?:_gpu)?\b:?(.*)")


def slurm_worker() -> Worker | None:
    rank = env_number("SLURM_LOCALID")
    if rank is None or (rank == 0 and not env_text("SLURM_STEP_ID")):  # a batch script has a local id, but no step
        return None
    sizes = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", env_text("SLURM_STEP_TASKS_PER_NODE"))  # "2(x3),1" is 2, 2, 2, 1
    size = next(itertools.islice(_repeated(sizes, 10), env_number("SLURM_NODEID") or 0, None), None)
    return Worker("Slurm", rank, size, tuple(_assignments(rank, size)))


def _assignments(rank: int, size: int | None) -> Iterator[Assignment]:
    kind, argument = _binding()
    number = re.search(r"[1-9][0-9]*$", argument)  # it may follow a GPU type, as in "a100:2"
    if kind in ("map", "mask"):
        entries = re.findall(r"((?:0x)?[0-9a-f]+)(?:\*([0-9]+))?", argument.lower())  # "0*2,1" is 0, 0, 1
        # Slurm starts the list again when it is shorter than the number of tasks.
        if listed := list(itertools.islice(itertools.cycle(_repeated(entries, 16)), rank + 1)):
            yield Assignment(1, shared=listed[-1] in listed[:-1]) if kind == "map" else _from_masks(listed)
    elif number and (kind == "per_task" or int(number[0]) == 1):  # "single:2" puts two tasks on each GPU
        yield _in_blocks(rank, int(number[0]))

    # Fall back to the number of GPUs that the job requested for each task. With "closest" binding, such a request means
    # that the GPUs visible to a task belong to that task.
    asked = re.search(r"([1-9][0-9]*)$", env_text("SLURM_GPUS_PER_TASK")) or re.search(
        r"gres[/:]gpu[^,]*[=:]([1-9][0-9]*)", env_text("SLURM_TRES_PER_TASK")
    )
    if asked:
        yield _in_blocks(rank, int(asked[1]))
    elif not kind and env_text("SLURM_NTASKS_PER_GPU") == "1":
        yield _in_blocks(rank, 1)

    near = env_text("SLURM_STEP_GPUS").split(",")
    if kind == "closest" and any(near) and size is not None and size > len(near):
        # No variable shows which tasks see the same GPUs. To avoid conflicts, each task takes only the GPU whose index
        # on the node equals its rank.
        yield Assignment(len(near), near.index(str(rank)) if str(rank) in near else None, all_its_own=False)


def _binding() -> tuple[str, str]:
    """Return the kind of GPU binding and its argument, such as ``("map", "3,2,1,0")``, or two empty strings if unbound.

    Only ``SLURMD_TRES_BIND`` shows srun's own options. The other variables are inherited from sbatch or salloc.
    """
    parts = [part for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND") for part in re.split("[+;]", env_text(name))]
    options = [*(part for part in parts if re.match("(gres[/:])?gpu:", part)), env_text("SLURM_GPU_BIND")]
    found = _BINDING.search(options[0])
    return (found[1], found[2]) if found else ("", "")


def _in_blocks(rank: int, count: int) -> Assignment:
    """Assign each task the next ``count`` GPUs. When the node's GPUs run out, Slurm reuses the first ones."""
    on_node = env_number("SLURM_GPUS_ON_NODE")
    return Assignment(count, shared=on_node is not None and rank * count >= on_node)


def _from_masks(masks: list[int]) -> Assignment:
    """Choose this task's GPU from ``masks``, the GPU bit masks of the tasks from rank 0 up to this one.

    In rank order, each task takes a GPU in its mask that no earlier task took.
    """
    taken = set[int]()
    for rank, mask in enumerate(masks):
        gpus = [bit for bit in range(mask.bit_length()) if mask >> bit & 1]
        in_turn = ((rank + step) % len(gpus) for step in range(len(gpus)))
        ordinal = next((ordinal for ordinal in in_turn if gpus[ordinal] not in taken), None)
        if ordinal is not None:
            taken.add(gpus[ordinal])
    return Assignment(len(gpus), ordinal, all_its_own=False)


def _repeated(entries: list[tuple[str, str]], base: int) -> Iterator[int]:
    for number, times in entries:
        yield from itertools.repeat(int(number, base), int(times or 1))
