"""Gather the data for ``ovrtx-device doctor``: the GPUs, the versions, and any problems found."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import warp as wp

from ovrtx_device._core.versions import describe_mismatch, ovstage_requirement, release_of
from ovrtx_device.gpus import _survey
from ovrtx_device.gpus._environment import installed_version
from ovrtx_device.gpus._identity import Gpu, every_device
from ovrtx_device.gpus._rank import current_worker, ordinal_for
from ovrtx_device.gpus._survey import APIS, LABELS, Survey, describe_failure

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_DEVICE_MAX_CONNECTIONS")
_INSTALL_DRIVER = "Install NVIDIA's driver and check it with nvidia-smi. Start a container with --gpus all."
_INSTALL_GRAPHICS = (
    "Install the {} loader and the graphics libraries of NVIDIA's driver. Start a container with "
    "NVIDIA_DRIVER_CAPABILITIES=all. {}"
)
_GRAPHICS_FIXES = {
    "egl": _INSTALL_GRAPHICS.format("EGL", "glvnd's egl_vendor.d folder must hold NVIDIA's file."),
    "vulkan": _INSTALL_GRAPHICS.format("Vulkan", "`VK_LOADER_DEBUG=error vulkaninfo` names a library that is missing."),
}
_WSL_DRIVER = "Under WSL, install NVIDIA's driver on Windows and none in Linux. Check it with nvidia-smi."
_WSL_GRAPHICS = "No Linux package adds NVIDIA's graphics driver to WSL. Run on Windows itself, or on native Linux."

Versions = dict[str, str | None]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning", "note"]  # an error is known to break rendering
    message: str
    fix: str


def gather(timeout: float, required: Sequence[str] = ()) -> dict[str, Any]:
    """Return the whole report as JSON-compatible data. Initializes neither Warp nor any driver in this process."""
    lists = _survey.survey((*APIS, "warp"), timeout)
    devices = every_device(lists)
    gpus = [gpu for gpu in devices if gpu.cuda is not None]
    versions = {
        "driver": lists["nvml"].version,
        "driver_cuda": lists["cuda"].version,
        "warp": str(wp.__version__),
        "warp_cuda": lists["warp"].version,
        "ovrtx": installed_version("ovrtx"),
        "ovstage": installed_version("ovstage"),
    }
    worker, ordinal, rank_findings = _worker(len(gpus))
    findings = [
        *_required(required, lists, versions),
        *_cuda(lists, versions),
        *_libraries_without_a_list(lists, have_gpus=bool(gpus)),
        *_packages(lists, versions),
        *rank_findings,
        *_wsl(lists, gpus),
        *_graphics(lists, gpus, ordinal),
        *_advice(gpus),
    ]
    findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
    return {
        "version": 1,
        "ok": all(finding.severity != "error" for finding in findings),
        "gpus": [asdict(gpu) for gpu in devices],
        "libraries": {api: {"status": lists[api].status, "detail": lists[api].detail} for api in APIS},
        "versions": versions,
        "environment": {name: os.environ.get(name) for name in _VARIABLES},
        "worker": worker,
        "findings": [asdict(finding) for finding in findings],
    }


def _worker(count: int) -> tuple[dict[str, Any] | None, int | None, list[Finding]]:
    worker, ordinal, findings = None, None, []
    try:
        worker = current_worker()
        ordinal = ordinal_for(worker, count) if worker and count else None
    except ValueError as error:
        # Only a warning: the program may share GPUs on purpose, or not choose by rank at all.
        fix = "Change the launch: device_for_rank() raises this error in this worker."
        findings.append(Finding("no-gpu-for-rank", "warning", str(error), fix))
    if worker is None:
        return None, None, findings
    found = {"launcher": worker.launcher, "local_rank": worker.local_rank, "local_size": worker.local_size}
    return found | {"device": None if ordinal is None else f"cuda:{ordinal}"}, ordinal, findings


def _required(required: Sequence[str], lists: Survey, versions: Versions) -> Iterator[Finding]:
    if "gpu" in required and not lists["cuda"].entries:
        yield Finding("gpu-required", "error", "--require gpu was given, and CUDA listed no GPU.", _INSTALL_DRIVER)
    if "ovrtx" in required and not versions["ovrtx"]:
        fix = "Install ovrtx in this Python environment."
        yield Finding("ovrtx-required", "error", "--require ovrtx was given, and it is not installed.", fix)


def _cuda(lists: Survey, versions: Versions) -> Iterator[Finding]:
    cuda, mask = lists["cuda"], os.environ.get("CUDA_VISIBLE_DEVICES")
    if cuda.entries or cuda.status == "timeout":
        return
    cause = "CUDA lists no GPU." if cuda.status == "ok" else describe_failure("cuda", cuda)
    fix = _WSL_DRIVER if _is_wsl() else _INSTALL_DRIVER
    if mask is not None and cuda.status in ("ok", "failed"):
        cause += f" CUDA_VISIBLE_DEVICES is {mask!r}."
        fix = "Unset CUDA_VISIBLE_DEVICES, or name GPUs that exist, once each. Then check the driver with nvidia-smi."
    if cuda.status == "crashed" or any(entry.nvidia for api in APIS for entry in lists[api].entries):
        yield Finding("cuda-unusable", "error", cause, fix)
    elif versions["ovrtx"]:
        yield Finding("no-gpu", "error", f"{cause} ovrtx cannot render without an NVIDIA GPU.", fix)
    else:
        yield Finding("no-gpu", "warning", f'{cause} Only the device "cpu" can be used.', fix)


def _libraries_without_a_list(lists: Survey, *, have_gpus: bool) -> Iterator[Finding]:
    """Report the libraries whose probe failed. If CUDA lists a GPU, ``_graphics`` reports EGL and Vulkan errors."""
    for name, listing in lists.items():
        if listing.status == "timeout":
            fix = "Run again with --timeout 60: an idle driver starts slowly. If it still times out, try nvidia-smi."
            yield Finding("timeout", "warning", describe_failure(name, listing), fix)
        elif listing.status != "ok" and name == "warp":
            yield Finding("warp-unreadable", "warning", describe_failure(name, listing), "Reinstall warp-lang.")
        elif listing.status != "ok" and name == "nvml":
            fix = "NVML needs NVIDIA's driver and the nvidia-ml-py package. Rendering does not depend on it."
            yield Finding("nvml-missing", "note", describe_failure(name, listing), fix)
        elif listing.status != "ok" and name != "cuda" and not have_gpus:
            yield Finding(f"{name}-missing", "note", describe_failure(name, listing), _GRAPHICS_FIXES[name])


def _packages(lists: Survey, versions: Versions) -> Iterator[Finding]:
    driver, needed = release_of(versions["driver_cuda"]), release_of(versions["warp_cuda"])
    if lists["cuda"].entries and driver and needed and driver[0] < needed[0]:
        older = " Or install 'warp-lang<1.18', whose wheels are built with CUDA 12." if driver[0] == 12 else ""
        yield Finding(
            "driver-too-old",
            "error",
            f"Warp {versions['warp']} needs a CUDA {needed[0]} driver, and this one supports "
            f"{versions['driver_cuda']}. Warp will see no GPU.",
            f"Update the driver.{older}",
        )
    if lists["cuda"].entries and lists["warp"].status == "ok" and not needed:
        yield Finding("warp-without-cuda", "error", "This build of Warp has no CUDA.", "Install the warp-lang wheel.")
    ovrtx, ovstage = versions["ovrtx"], versions["ovstage"]
    if mismatch := describe_mismatch(ovrtx, ovstage):
        fix = f"Install '{ovstage_requirement(ovrtx)}', or the ovrtx that goes with this ovstage."
        yield Finding("ovstage-mismatch", "error", mismatch, fix)
    if ovstage and release_of(ovrtx) == (0, 5, 0):
        message = "ovrtx 0.5.0 can render plain grey once a stage is written from a GPU."
        yield Finding("ovrtx-grey-frames", "warning", message, "Install ovrtx 0.5.1 or later.")


def _is_wsl() -> bool:
    # Unlike WSL's environment variables, this works in a container.
    return "microsoft" in platform.uname().release.lower()


def _wsl(lists: Survey, gpus: list[Gpu]) -> Iterator[Finding]:
    # Mesa's layer over Direct3D 12 lists the card under NVIDIA's vendor id.
    native = any(entry.nvidia and "Direct3D12" not in entry.name for entry in lists["vulkan"].entries)
    if gpus and _is_wsl() and not native:
        message = "This is WSL, where Warp's CUDA works but ovrtx cannot render: it needs NVIDIA's own Vulkan driver."
        yield Finding("wsl", "error", message, _WSL_GRAPHICS)


def _graphics(lists: Survey, gpus: list[Gpu], own: int | None) -> Iterator[Finding]:
    for api, users in (("vulkan", "ovrtx"), ("egl", "Headless OpenGL")):
        absent = [gpu for gpu in gpus if api in gpu.missing]
        if absent and lists[api].status != "timeout":
            # ovrtx renders with Vulkan. Rendering may still work if only EGL is missing, or if Vulkan lists another GPU
            # that this worker can use.
            fatal = api == "vulkan" and (absent == gpus or own in [gpu.cuda for gpu in absent])
            fix = _GRAPHICS_FIXES[api]
            if any(entry.nvidia for entry in lists[api].entries):
                fix = f"Use a GPU that has an index under {LABELS[api]}, or check that this GPU supports graphics."
            fix = _WSL_GRAPHICS if _is_wsl() else fix
            message = f"{users} cannot use {_names(absent)}. {absent[0].missing[api]}"
            yield Finding(f"{api}-missing", "error" if fatal else "warning", message, fix)
    uuids = [entry.uuid for entry in lists["vulkan"].entries if entry.nvidia and entry.uuid]
    if len(uuids) != len(set(uuids)):
        fix = "NVIDIA's driver is probably registered twice: keep one of its files in the vulkan/icd.d folders."
        yield Finding("vulkan-duplicate", "warning", "Vulkan lists the same GPU more than once.", fix)


def _advice(gpus: list[Gpu]) -> Iterator[Finding]:
    if instances := [gpu for gpu in gpus if gpu.mig]:
        yield Finding(
            "mig",
            "warning",
            f"MIG partitions {_names(instances)}. A compute-only instance can be listed by EGL or Vulkan and still "
            "refuse a graphics context.",
            "If no context can be made, use a whole GPU or a MIG profile that supports graphics.",
        )
    if differing := [text for gpu in gpus if (text := _other_indices(gpu))]:
        yield Finding(
            "indices-differ",
            "warning",
            f"The libraries number the GPUs differently: {'; '.join(differing)}.",
            "Give ovrtx the CUDA index. Pin GL libraries with `ovrtx-device run` or gpus.graphics_environment, and "
            "take the other indices from gpus.identify.",
        )
    if gpus and sys.platform == "linux" and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() != "1":
        yield Finding(
            "stream-wait",
            "note",
            "On Linux, a pending CUDA stream wait slows ovrtx's Vulkan work on the same GPU.",
            "map_render_var_for_warp_reads avoids it by waiting on the host. For stream waits of your own, measure "
            "with CUDA_DEVICE_MAX_CONNECTIONS=1, which also stops CUDA streams from overlapping.",
        )


def _other_indices(gpu: Gpu) -> str:
    others = [f"{LABELS[api]} {index}" for api in APIS if (index := getattr(gpu, api)) not in (None, gpu.cuda)]
    return f"cuda:{gpu.cuda} is {', '.join(others)}" if others else ""


def _names(gpus: list[Gpu]) -> str:
    return ", ".join(f"cuda:{gpu.cuda}" for gpu in gpus)
