"""List every GPU of the machine and the processes that use it, with NVML or, as a fallback, ``nvidia-smi``."""

from __future__ import annotations

import subprocess
import time
from dataclasses import dataclass, field

from ovrtx_device.gpus._drivers.nvml import Nvml

_COMPUTE_MODES = {0: "Default", 1: "Exclusive_Thread", 2: "Prohibited", 3: "Exclusive_Process"}
_DRIVER_MODELS = {0: "WDDM", 1: "TCC", 2: "MCDM"}  # Windows only


@dataclass
class Process:
    pid: int
    used_bytes: int | None
    name: str | None


@dataclass
class Card:
    source: str
    uuid: str
    name: str | None = None
    driver_version: str | None = None
    driver_model: str | None = None
    compute_mode: str | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    processes: list[Process] = field(default_factory=list)


def ask_nvml(cards: list[Card]) -> None:
    with Nvml() as nvml:
        ask = nvml.ask
        for handle in nvml.handles():
            if handle is None or (uuid := ask("nvmlDeviceGetUUID", handle)) is None:
                continue
            card = Card("nvml", uuid, ask("nvmlDeviceGetName", handle), ask("nvmlSystemGetDriverVersion"))
            cards.append(card)
            card.driver_model = _DRIVER_MODELS.get(ask("nvmlDeviceGetCurrentDriverModel", handle))
            card.compute_mode = _COMPUTE_MODES.get(ask("nvmlDeviceGetComputeMode", handle))
            if (memory := ask("nvmlDeviceGetMemoryInfo", handle)) is not None:
                card.free_bytes, card.total_bytes = memory.free, memory.total
            lists = ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetGraphicsRunningProcesses")
            # A process that uses both compute and graphics is in both lists with its total usage, so do not add the
            # two.
            held = {(entry.pid, entry.usedGpuMemory) for query in lists for entry in ask(query, handle) or ()}
            largest = dict(sorted(held, key=lambda entry: entry[1] or 0))
            card.processes = [Process(pid, largest[pid], ask("nvmlSystemGetProcessName", pid)) for pid in largest]


def ask_nvidia_smi(cards: list[Card], deadline: float) -> None:
    def rows(query: str, *columns: str) -> list[list[str]]:
        command = ["nvidia-smi", f"--query-{query}={','.join(columns)}", "--format=csv,noheader,nounits"]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=max(deadline - time.monotonic(), 0),
        )
        if done.returncode:
            raise RuntimeError(f"exit status {done.returncode}: {(done.stdout + done.stderr).strip()}")
        # The last column is a name, which may contain commas.
        split = (line.split(",", len(columns) - 1) for line in done.stdout.splitlines())
        return [[cell.strip() for cell in row] for row in split if len(row) == len(columns)]

    def size(mebibytes: str) -> int | None:
        return int(mebibytes) * 1024**2 if mebibytes.isdigit() else None

    columns = ("uuid", "driver_version", "driver_model.current", "compute_mode", "memory.free", "memory.total", "name")
    for uuid, version, model, mode, free, total, name in rows("gpu", *columns):
        known_model = None if "N/A" in model else model
        cards.append(Card("nvidia-smi", uuid, name, version, known_model, mode, size(free), size(total)))
    for uuid, pid, used, name in rows("compute-apps", "gpu_uuid", "pid", "used_gpu_memory", "process_name"):
        for card in cards:
            if card.uuid == uuid and pid.isdigit():
                card.processes.append(Process(int(pid), size(used), name))
