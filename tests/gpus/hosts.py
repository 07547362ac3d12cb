"""A fake host for tests: physical GPUs, and each library's listing of them in that library's own format."""

import uuid
from dataclasses import dataclass
from types import SimpleNamespace

from ovrtx_device.gpus._survey import listing_from

SOFTWARE = "software"


@dataclass(frozen=True)
class Card:
    number: int

    @property
    def id(self):
        return uuid.uuid5(uuid.NAMESPACE_OID, str(self.number))

    @property
    def uuid(self):
        return f"GPU-{self.id}"

    @property
    def bus(self):
        return f"{0x3A + 0x11 * self.number:02X}"

    @property
    def memory(self):
        return (self.number + 1) * 8 * 2**30


def device(number, ordinal, name="Model X"):
    """A stand-in for Warp's device for physical GPU ``number``. It has no stream or context attribute."""
    card = Card(number)
    return SimpleNamespace(
        is_cuda=True, ordinal=ordinal, name=name, uuid=card.uuid, pci_bus_id=f"00000000:{card.bus}:00"
    )


def answers(cuda, nvml=None, egl=None, vulkan=None, egl_names_by="uuid"):
    """Build the probes' results. Each argument lists physical GPU numbers (or SOFTWARE) in one library's order.

    ``cuda`` lists only the GPUs that ``CUDA_VISIBLE_DEVICES`` makes visible.
    """

    def entry(api, index, number):
        if number == SOFTWARE:
            return {"index": index, "name": "llvmpipe", "software": True, "nvidia": False}
        card, common = Card(number), {"index": index, "name": "Model X"}
        if api == "cuda":
            return common | {"uuid": card.id.hex, "pci": f"0000:{card.bus}:00.0", "memory": card.memory - 2**20}
        if api == "nvml":
            return common | {"uuid": card.uuid, "pci": f"00000000:{card.bus}:00.0", "memory": card.memory}
        if api == "vulkan" or egl_names_by == "uuid":
            return common | {"uuid": card.id.hex}
        if egl_names_by == "cuda":
            return common | {"cuda": cuda.index(number) if number in cuda else None}
        return common | {"pci": f"0000:{card.bus.lower()}:00.0"}

    orders = {"cuda": cuda, "nvml": nvml, "egl": egl, "vulkan": vulkan}
    found = {
        api: {"entries": [entry(api, *item) for item in enumerate(cuda if order is None else order)]}
        for api, order in orders.items()
    }
    found["cuda"]["version"], found["nvml"]["version"] = "13.0", "580.95.05"
    return found | {"warp": {"version": "13.4"}}


def survey_of(found):
    return lambda names, timeout=None: {name: listing_from(found[name]) for name in names}


def with_mig(found, parent, instance):
    """Make physical GPU ``instance`` of the CUDA list a MIG instance inside ``parent``."""
    (holder,) = [entry for entry in found["nvml"]["entries"] if entry["uuid"] == Card(parent).uuid]
    part = {"uuid": f"MIG-{Card(instance).id}", "parent": holder["uuid"], "memory": 5 * 2**30}
    found["nvml"]["entries"].append(holder | part)
    return found
