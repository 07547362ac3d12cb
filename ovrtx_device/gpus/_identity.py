"""Find the same physical GPU in the lists of CUDA, NVML, EGL and Vulkan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import warp as wp

from ovrtx_device._core.device import adapt
from ovrtx_device.gpus import _survey
from ovrtx_device.gpus._survey import APIS, LABELS, Entry, Listing, Survey


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One physical GPU, and its index in each library's list. An index that could not be found is ``None``.

    Attributes:
        name: The product name.
        uuid: ``GPU-`` and the UUID, in Warp's format.
        pci_address: Such as ``0000:3b:00.0``.
        total_memory: In bytes.
        mig: Whether this is a MIG instance. ``nvml`` is then the index of its parent GPU.
        cuda: The CUDA ordinal, which counts only the GPUs that ``CUDA_VISIBLE_DEVICES`` makes visible.
        nvml: The index in NVML and ``nvidia-smi``.
        egl: The index in ``eglQueryDevicesEXT``.
        vulkan: The index in ``vkEnumeratePhysicalDevices``.
        missing: Maps the name of each index that is ``None``, such as ``"egl"``, to the reason.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import gpus
        >>> found = [gpus.identify(device) for device in wp.get_cuda_devices()]
        >>> without_vulkan = {gpu.name: gpu.missing["vulkan"] for gpu in found if gpu.vulkan is None}
    """

    name: str
    uuid: str | None
    pci_address: str | None
    total_memory: int | None
    mig: bool
    cuda: int | None
    nvml: int | None
    egl: int | None
    vulkan: int | None
    missing: Mapping[str, str] = field(hash=False)


def identify(device: wp.Device) -> Gpu:
    """Find a resolved CUDA device in NVML, EGL and Vulkan.

    Blocks while child processes query the drivers, so call it once and keep the result. Creates no CUDA context
    and loads no graphics library into this process. A library that is missing or broken is noted in ``Gpu.missing``.

    Raises:
        TypeError: ``device`` is not resolved.
        ValueError: ``device`` is the CPU.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device import gpus
        >>> egl_indices = {str(device): gpus.identify(device).egl for device in wp.get_cuda_devices()}
    """
    return locate(entry_of(device), _survey.survey(APIS), known_in="cuda")


def entry_of(device: wp.Device) -> Entry:
    """Build an ``Entry`` from the attributes of a Warp device, without creating a context on it."""
    if not adapt(device).is_cuda:
        raise ValueError(f"Expected a CUDA device, found {device}. Pass a GPU, such as resolve_device('cuda:0').")
    return Entry(device.ordinal, device.name, _survey.uuid_text(device.uuid), _survey.pci_text(device.pci_bus_id))


def locate(target: Entry, lists: Survey, *, known_in: str) -> Gpu:
    """Find, in the other lists, the device that the library ``known_in`` lists as ``target``."""
    found = {api: next(iter(matches(target, api, lists)), None) for api in APIS if api in lists}
    indices = {api: entry.index for api, entry in found.items() if entry} | {known_in: target.index}
    sources = [entry for entry in (found.get("nvml"), found.get("cuda"), target) if entry]
    return Gpu(
        name=target.name,
        uuid=target.uuid,
        pci_address=next((entry.pci for entry in sources if entry.pci), None),
        total_memory=next((entry.memory for entry in sources if entry.memory), None),
        mig=mig_parent_uuid(target, lists) is not None or " MIG " in target.name,
        cuda=indices.get("cuda"),
        nvml=indices.get("nvml"),
        egl=indices.get("egl"),
        vulkan=indices.get("vulkan"),
        missing={api: _why_missing(api, lists[api]) for api in found if api not in indices},
    )


def every_device(lists: Survey) -> list[Gpu]:
    """Return every listed device once: CUDA's first, then GPUs hidden from CUDA, non-NVIDIA and software devices."""
    devices, seen = [], set[tuple[str, Entry]]()
    for api in APIS:
        for entry in lists[api].entries:
            if (api, entry) not in seen:
                gpu = locate(entry, lists, known_in=api)
                devices.append(replace(gpu, missing={}) if entry.software or not entry.nvidia else gpu)
                seen.update((other, match) for other in APIS for match in matches(entry, other, lists))
    return devices


def matches(target: Entry, api: str, lists: Survey) -> list[Entry]:
    """Return the entries of one list that match ``target`` by UUID, CUDA ordinal or PCI address, never by index."""
    entries = lists[api].entries
    if target.uuid is None:
        return []
    if same := [entry for entry in entries if entry.uuid == target.uuid]:
        return same
    # CUDA ordinals depend on the environment, which may have changed since Warp started. Convert EGL's ordinals to
    # UUIDs with the CUDA list from the same survey.
    uuids = {entry.index: entry.uuid for entry in lists.get("cuda", Listing()).entries}
    anonymous = [entry for entry in entries if entry.uuid is None and entry.nvidia]
    if same := [entry for entry in anonymous if entry.cuda is not None and uuids.get(entry.cuda) == target.uuid]:
        return same
    parent = mig_parent_uuid(target, lists)
    if parent and api in ("egl", "vulkan") and (same := [entry for entry in entries if entry.uuid == parent]):
        return same
    same = [entry for entry in anonymous if entry.pci and entry.pci == target.pci and entry.cuda not in uuids]
    return same if len(same) == 1 else []


def mig_parent_uuid(target: Entry, lists: Survey) -> str | None:
    """Return the UUID of the parent GPU of ``target``, if NVML lists ``target`` as a MIG instance."""
    return next((entry.parent for entry in lists.get("nvml", Listing()).entries if entry.uuid == target.uuid), None)


def _why_missing(api: str, listing: Listing) -> str:
    label = LABELS[api]
    if listing.status != "ok":
        return _survey.describe_failure(api, listing)
    names = ", ".join(entry.name or "an unnamed device" for entry in listing.entries)
    if api in ("egl", "vulkan") and not any(entry.nvidia for entry in listing.entries):
        kind = "software devices" if all(entry.software for entry in listing.entries) else "other drivers' devices"
        listed = f"only {kind} ({names})" if names else "no device"
        return f"NVIDIA's graphics driver did not load: {label} lists {listed}."
    hidden = " CUDA_VISIBLE_DEVICES may hide it." if api == "cuda" else ""
    return (f"{label} lists {names}, but not this GPU." if names else f"{label} lists no device.") + hidden
