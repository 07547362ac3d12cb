"""What ``ovrtx-device check`` costs: time on the Newton example, and memory over many frames. Both need a GPU."""

import contextlib
import io
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

import warp as wp

from benchmarks import frames
from benchmarks.harness import Effort, Row
from ovrtx_device.testing import checked_gpus


def newton(device: wp.Device, effort: Effort) -> Iterator[Row]:
    """The example in this process, which leaves out the imports, and then as a command. It must print the same."""
    if not device.is_cuda:
        return
    from examples import newton_stage

    count = effort.size(60)
    options = ["--device", str(device), "--frames", str(count)]
    printed: set[str] = set()

    def here(checked: bool) -> None:
        with (
            checked_gpus() if checked else contextlib.nullcontext(),
            mock.patch.object(sys, "argv", ["newton_stage", *options]),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            newton_stage.main()
        printed.add(output.getvalue())

    def as_a_command(checked: bool) -> None:
        check = ["-m", "ovrtx_device", "check"] if checked else []
        subprocess.run([sys.executable, *check, newton_stage.__file__, *options], check=True, capture_output=True)

    here(False)  # compiles and loads the kernels
    for run, how in ((here, "without its imports"), (as_a_command, "as a command")):
        pairs = [(_microseconds(run, False), _microseconds(run, True)) for _ in range(max(effort.rounds // 5, 1))]
        if len(printed) != 1:
            raise AssertionError(f"The Newton example's output differs from run to run: {printed}")
        plain, checked = map(statistics.median, zip(*pairs, strict=True))
        yield Row(f"Checker, {count} frames of the Newton example, {how}", "unchecked", plain, checked, at_least=0.5)


def _microseconds(run: Callable[[bool], None], checked: bool) -> float:
    start = time.perf_counter()
    run(checked)
    return (time.perf_counter() - start) * 1e6


def memory(device: wp.Device, effort: Effort) -> dict[str, float | None] | None:
    """How far memory moves over the frames of ``frames.memory`` while they are being checked."""
    if not device.is_cuda:
        return None
    with checked_gpus():
        return frames.memory(device, effort)
