"""What publishing adds to a training loop whose simulation step keeps the GPU busy for 10 ms."""

import functools
from collections.abc import Callable, Iterator

import warp as wp

from benchmarks.harness import CAREFUL, TODAY, Effort, Row, against_glue
from benchmarks.publishers import CarefulGlue, Ours
from benchmarks.stages import three_ways
from benchmarks.world import World

_KERNELS_A_STEP, _NANOSECONDS_A_KERNEL = 20, 500_000
_SPIN = """
#if defined(__CUDA_ARCH__)
unsigned long long start, now;
asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
} while (now - start < nanoseconds);
#endif
"""


@wp.func_native(_SPIN)
def spin(nanoseconds: int) -> None: ...


@wp.kernel(enable_backward=False)
def stay_busy(nanoseconds: int) -> None:
    spin(nanoseconds)


def loop(device: wp.Device, effort: Effort) -> Iterator[Row]:
    def step_and(publish: Callable[[], object]) -> None:
        for _ in range(_KERNELS_A_STEP):
            wp.launch(stay_busy, 1, [_NANOSECONDS_A_KERNEL], device=device)
        publish()

    streams = {"Warp's stream": device.stream if device.is_cuda else None}
    if device.is_cuda:
        import torch

        torchs = torch.cuda.Stream(device.ordinal)
        streams["a non-blocking stream"] = wp.Stream(device, cuda_stream=torchs.cuda_stream)
    count = effort.size(65536)
    for kind, stream in streams.items():
        with wp.ScopedStream(stream):
            world = World(device, count)
            ways = three_ways(world)
            ways |= {"careful, pipelined": CarefulGlue(world, pipelined=True), "pipelined": Ours(world, pipelined=True)}
            frames = {name: functools.partial(step_and, publish) for name, publish in ways.items()}
            us = world.race(effort.with_long_bursts(), frames, beside={"alone": lambda: step_and(lambda: None)})
        work = f"Loop, {count:,} poses on {kind}"
        yield Row(work, "the step alone", us["alone"], us["ours"])
        yield from against_glue(work, us)
        allowed = 300 if "non-blocking" in kind else None
        yield Row(f"{work}, pipelined", "the step alone", us["alone"], us["pipelined"], at_most_extra_us=allowed)
        times = {TODAY: us[TODAY], CAREFUL: us["careful, pipelined"], "ours": us["pipelined"]}
        yield from against_glue(f"{work}, pipelined", times)
