"""``ovrtx-device demo``: simulate and render a small scene, then check the stored scene data and the image."""

from __future__ import annotations

import argparse
import importlib.util
import shlex
import statistics
import sys
from pathlib import Path

import warp as wp

from ovrtx_device import device_for_rank, resolve_device
from ovrtx_device._core.versions import describe_mismatch, ovstage_requirement, release_of
from ovrtx_device.gpus._environment import installed_version
from ovrtx_device.gpus._rank import current_worker, global_rank

HELP = "Render a small Warp simulation through the hand-offs, check the result, and write a picture."

_NEEDS = {"builtin": [], "ovstage": ["ovstage"], "ovrtx": ["ovrtx", "ovstage"]}
_DRAWN_BY = {
    "builtin": "the built-in scene store, drawn by the demo's Warp ray caster (not RTX)",
    "ovstage": "the real scene store, drawn by the demo's Warp ray caster (not RTX)",
    "ovrtx": "the real scene store, drawn by ovrtx",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:1, cpu or a GPU UUID (default: this worker's GPU, else the CPU)")
    parser.add_argument("--backend", type=str.lower, choices=list(_NEEDS), help="default: ovstage if installed")
    parser.add_argument("--frames", type=_frames, default=40, help="how many frames to run (default: 40)")
    parser.add_argument("--output", type=Path, default=Path("demo.png"), metavar="FILE.png", help="default: demo.png")


def run(args: argparse.Namespace) -> int:
    backend = args.backend or ("ovstage" if _installed("ovstage") else "builtin")
    _require_packages(backend)
    output = _output(args.output.expanduser())
    wp.config.log_level = wp.LOG_WARNING
    device, why = _device(args.device)
    if backend == "ovrtx" and not device.is_cuda:
        raise ValueError(f"ovrtx needs a GPU, and the device is {device}. Use --device cuda, or another --backend.")
    print(f"device:   {device} ({device.name}){why}")
    print(f"back end: {backend}: {_DRAWN_BY[backend]}", flush=True)
    if backend == "ovrtx":
        print("note:     ovrtx's first step can take minutes, while it compiles its shaders", flush=True)

    # Import the demo only here, because defining its kernels would slow down the other commands.
    from ovrtx_device.demo import _picture, _run

    try:
        result = _run.run(
            device, backend, args.frames, on_frame=lambda n: _show_progress(f"frame {n} of {args.frames}")
        )
    finally:
        _show_progress("")
    output.write_bytes(_picture.encode_png(_picture.compose(result.color, result.depth)))
    print(f"time:     {statistics.median(result.seconds) * 1e3:.2f} ms a frame (median of {args.frames})")
    print(f"picture:  {output} (colour on the left, depth on the right)")
    drawn = f"the {result.frames_drawn} of {args.frames} frames that were drawn"
    for faults, passed in (
        (result.differences, "the store held the simulation's transforms and points in every frame"),
        (result.picture_faults, f"each tile's depth matched the scene in {drawn}, and its colours in the last"),
    ):
        if faults:
            print(f"check:    FAILED: {faults[0]} ({len(faults)} in all)", file=sys.stderr)
        else:
            print(f"check:    {passed}", flush=True)
    return 1 if result.differences or result.picture_faults else 0


def _require_packages(backend: str) -> None:
    # An ovrtx that is already imported may be the test double, so ignore the installed version. If it is the real
    # ovrtx, renderer_config checks that it matches ovstage.
    ovrtx = None if sys.modules.get("ovrtx") else installed_version("ovrtx")
    if () < release_of(ovrtx) < (0, 5):  # ovrtx before 0.5 needs an older ovstage than this library supports
        if backend == "ovrtx":
            raise RuntimeError(f"This back end needs ovrtx 0.5.1 or later, and {ovrtx} is installed.")
        ovrtx = None
    requirements = {"ovrtx": "ovrtx", "ovstage": shlex.quote(ovstage_requirement(ovrtx))}
    if missing := [name for name in _NEEDS[backend] if not _installed(name)]:
        names = " ".join(requirements[name] for name in missing)
        raise RuntimeError(f"This back end needs {' and '.join(missing)}: pip install {names}")
    if backend == "ovrtx" and (mismatch := describe_mismatch(ovrtx, installed_version("ovstage"))):
        raise RuntimeError(f"{mismatch} To match them: pip install {requirements['ovstage']}")


def _show_progress(text: str) -> None:
    """Overwrite the terminal's last line with ``text``. Print nothing if stderr is not a terminal."""
    if sys.stderr.isatty():
        print(f"\r{text:40}\r", end="", file=sys.stderr, flush=True)


def _frames(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, found {text!r}")
    return int(text)


def _installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def _device(asked: str | None) -> tuple[wp.Device, str]:
    if asked is not None:
        return resolve_device(asked), ""
    if not wp.get_cuda_devices():
        return resolve_device("cpu"), ", because no --device was given and there is no GPU"
    which = "there is a GPU" if current_worker() is None else "it is this worker's GPU"
    return device_for_rank(), f", because no --device was given and {which}"


def _output(path: Path) -> Path:
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() != ".png":
        raise ValueError(f"Expected --output to name a .png file in a folder that exists, found {str(path)!r}.")
    rank = global_rank()
    return path if rank is None else path.with_stem(f"{path.stem}-rank{rank}")
