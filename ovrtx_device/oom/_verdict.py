"""Diagnose the cause of an allocation failure from the measurements, or report that the cause is unknown."""

from __future__ import annotations

from dataclasses import dataclass

from ovrtx_device.oom._evidence import Evidence
from ovrtx_device.oom._failure import format_bytes

_ROUNDING = 64 * 1024**2  # allocators round a request up, and the driver keeps the last few pages
_NEARLY_NONE = 256 * 1024**2  # less free memory than this counts as full when the request's size is unknown
_CONTEXT = 1024**3  # an allowance for a context and its loaded kernels, which no allocator counts


@dataclass(frozen=True)
class Verdict:
    code: str
    summary: str


def verdict_for(evidence: Evidence) -> Verdict:
    failure, gpu, card = evidence.failure, evidence.gpu, evidence.card
    asked = failure.requested_bytes
    if failure.memory == "host" or (failure.memory is None and gpu.in_use is False):
        return _host_memory(evidence)

    free, total = gpu.free_bytes, gpu.total_bytes
    if free is None and card is not None:
        free, total = card.free_bytes, total or card.total_bytes
    if asked is not None and total is not None and asked > total:
        return Verdict(
            "request_too_large",
            f"The request exceeds the card: {format_bytes(asked)} was requested on a GPU that has "
            f"{format_bytes(total)} in all. Check the shape and dtype of the array.",
        )
    faults = [error for error in gpu.errors.values() if "ILLEGAL" in error or "LAUNCH_FAILED" in error]
    if faults:
        return Verdict("unknown", f"The CUDA context is broken ({faults[0]}). Look for a kernel that failed earlier.")
    if free is None or total is None:
        return _card_not_full(evidence, None)
    if free >= (_NEARLY_NONE if asked is None else asked + _ROUNDING):
        return _card_not_full(evidence, free)
    if asked is not None and total - free <= min(_CONTEXT, total // 4):
        return Verdict(
            "request_too_large",
            f"The request exceeds the card: {format_bytes(asked)} was requested on a nearly empty GPU that has "
            f"{format_bytes(free)} free. Check the shape and dtype of the array.",
        )
    return _card_full(evidence, free, total - free)


def _host_memory(evidence: Evidence) -> Verdict:
    host, asked = evidence.host, evidence.failure.requested_bytes
    request = "" if asked is None else f"{format_bytes(asked)} asked, "
    limit = host.address_space_limit_bytes
    limited = "" if limit is None else f" {_address_space(evidence)}"
    available = format_bytes(host.available_bytes)
    return Verdict("host_memory", f"Host memory ran out: {request}{available} available.{limited}")


def _address_space(evidence: Evidence) -> str:
    used, limit = evidence.host.address_space_bytes, evidence.host.address_space_limit_bytes
    return f"This process uses {format_bytes(used)} of an address space limited to {format_bytes(limit)}."


def _card_not_full(evidence: Evidence, free: int | None) -> Verdict:
    """Return the verdict for a GPU that has enough free memory, or whose free memory could not be read."""
    failure, host = evidence.failure, evidence.host
    if host.available_bytes is not None and host.available_bytes < _NEARLY_NONE:
        return _host_memory(evidence)

    signs = [
        f"{function} returned {error}."
        for function, error in evidence.gpu.errors.items()
        if "MemPool" in function and "OUT_OF_MEMORY" in error
    ]
    if host.address_space_limit_bytes is not None and host.address_space_bytes is not None:
        # A CUDA memory pool reserves address space comparable to the GPU's total memory, even for a small request.
        wanted = max(failure.requested_bytes or 0, evidence.gpu.total_bytes or 0, _NEARLY_NONE)
        if host.address_space_limit_bytes - host.address_space_bytes < 2 * wanted:
            signs.append(_address_space(evidence))
    if host.mappings and host.mappings_limit and host.mappings > 0.99 * host.mappings_limit:
        signs.append(f"This process has {host.mappings} memory mappings of {host.mappings_limit} allowed.")

    if free is None:
        gap = "the GPU's free memory could not be read" if failure.memory else "host or GPU memory may have run out"
        return Verdict("unknown", " ".join([f"The cause is unknown: {gap}.", *signs]))
    # Arrays held only by an unfinished expression, such as a list comprehension, are freed as the exception propagates.
    # The GPU may therefore have been full at the failure, which the pool's peak size would show.
    pools = evidence.gpu.pools.values()
    released = max(((pool.reserved_peak_bytes or 0) - (pool.reserved_bytes or 0) for pool in pools), default=0)
    if not signs and failure.requested_bytes is not None and free - released < failure.requested_bytes:
        return Verdict(
            "unknown",
            f"The cause is unknown: {format_bytes(free)} is free now, but this process's pool was "
            f"{format_bytes(released)} larger at its peak. The pool may have filled the card, and then freed that "
            "memory as the error was raised.",
        )
    if signs or (failure.requested_bytes is not None and failure.memory == "gpu"):
        request = (
            "" if failure.requested_bytes is None else f" and {format_bytes(failure.requested_bytes)} was requested"
        )
        hint = "Check for a limit on the pool or the allocator, or for memory that was freed just after the failure."
        opening = f"Memory is free, so the pool or the address space failed: {format_bytes(free)} is free{request}."
        return Verdict("pool_or_address_space", " ".join([opening, *(signs or [hint])]))
    return Verdict(
        "unknown",
        f"The cause is unknown: the GPU has {format_bytes(free)} free, and the error does not say how much memory "
        "was requested, or whether it was host or GPU memory.",
    )


def _card_full(evidence: Evidence, free: int, used: int) -> Verdict:
    gpu = evidence.gpu
    processes = evidence.card.processes if evidence.card else []
    state = f"of the {format_bytes(used)} in use, and {format_bytes(free)} is free"

    # In a container, the process list may be empty or use the host's process ids. Trust it only if it has our id.
    listed = next((process.used_bytes for process in processes if process.pid == evidence.pid), None)
    pools = {pool.handle: pool.reserved_bytes or pool.used_bytes or 0 for pool in gpu.pools.values()}
    own = max(listed or 0, sum(pools.values()) + (gpu.torch_bytes or 0), gpu.mapped_bytes or 0)
    if 2 * own >= used:
        summary = f"This process filled the card: it holds {format_bytes(min(own, used))} {state}."
        idle = max(((pool.reserved_bytes or 0) - (pool.used_bytes or 0) for pool in gpu.pools.values()), default=0)
        # A pool grows before an allocation fails, and its release threshold may let it keep that memory.
        if 2 * idle > own:
            summary += f" {format_bytes(idle)} of it lies unused in its pool, as after a request that is too large."
        return Verdict("this_process", summary)

    if listed:
        others = [process for process in processes if process.pid != evidence.pid and process.used_bytes]
        top = max(others, key=lambda process: process.used_bytes or 0, default=None)
        culprit = f" The largest other is pid {top.pid}, with {format_bytes(top.used_bytes)}." if top else ""
        return Verdict(
            "other_process", f"Another process filled the card: this one holds {format_bytes(own)} {state}.{culprit}"
        )
    measured = gpu.mapped_bytes is not None or gpu.has_context is False
    if measured and not evidence.host.graphics_loaded and 2 * own + _CONTEXT < used:
        return Verdict(
            "other_process",
            f"Another process filled the card: this one's CUDA allocations come to about {format_bytes(own)} {state}.",
        )
    return Verdict(
        "unknown",
        f"The card is full, but who filled it is unknown: this process is known to hold {format_bytes(own)} {state}. "
        "The rest may be another process's, or this one's through Vulkan, OpenGL or another allocator.",
    )
