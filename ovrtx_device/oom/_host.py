"""Read the host's memory use, and the limits on this process's address space."""

from __future__ import annotations

import ctypes
import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Host:
    total_bytes: int | None = None
    available_bytes: int | None = None
    resident_bytes: int | None = None
    container_limit_bytes: int | None = None
    container_used_bytes: int | None = None
    address_space_bytes: int | None = None
    address_space_limit_bytes: int | None = None
    data_limit_bytes: int | None = None
    mappings: int | None = None
    mappings_limit: int | None = None
    overcommit_mode: int | None = None
    graphics_loaded: bool = False  # Vulkan and OpenGL hold GPU memory that CUDA cannot see


def ask_host(host: Host) -> None:
    host.graphics_loaded = "ovrtx" in sys.modules
    if sys.platform == "win32":
        _ask_windows(host)
        return
    import resource

    limits = [resource.getrlimit(which)[0] for which in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    host.address_space_limit_bytes, host.data_limit_bytes = (
        None if limit == resource.RLIM_INFINITY else limit for limit in limits
    )
    sizes = _read("/proc/meminfo") + _read("/proc/self/status")
    found = {name: int(size) * 1024 for name, size in re.findall(r"^(\w+):\s+(\d+) kB$", sizes, re.MULTILINE)}
    host.total_bytes, host.available_bytes = found.get("MemTotal"), found.get("MemAvailable")
    host.resident_bytes, host.address_space_bytes = found.get("VmRSS"), found.get("VmSize")
    host.container_limit_bytes = _number("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    host.container_used_bytes = _number("/sys/fs/cgroup/memory.current", "/sys/fs/cgroup/memory/memory.usage_in_bytes")
    host.overcommit_mode = _number("/proc/sys/vm/overcommit_memory")
    host.mappings_limit = _number("/proc/sys/vm/max_map_count")
    maps = _read("/proc/self/maps")
    host.mappings = maps.count("\n") or None
    host.graphics_loaded |= re.search(r"libnvidia-e?glcore", maps) is not None


def reserved_ranges() -> list[range]:
    """Return this process's reserved address ranges that the CPU cannot access. CUDA maps device memory there."""
    found = re.findall(r"^(\w+)-(\w+) ---", _read("/proc/self/maps"), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def _read(path: str) -> str:
    """Read a file in /proc or /sys. Return an empty string if it is missing or unreadable."""
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _number(*paths: str) -> int | None:
    numbers = (int(text) for path in paths if (text := _read(path).strip()).isdigit())
    return next((number for number in numbers if number < 2**62), None)  # cgroup v1 reports "no limit" as about 2**63


def _ask_windows(host: Host) -> None:
    # MEMORYSTATUSEX as eight words: its size and the load, then total and available bytes of physical memory,
    # of the commit limit and of the address space.
    status = (ctypes.c_uint64 * 8)(64)
    if not ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status):
        raise OSError("GlobalMemoryStatusEx failed")
    host.total_bytes, host.available_bytes = status[1], min(status[2], status[4])
    host.address_space_limit_bytes, host.address_space_bytes = status[5], status[5] - status[6]
