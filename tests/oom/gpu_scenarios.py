"""Cause an allocation failure on a real GPU. Run each scenario in its own process: ``python gpu_scenarios.py NAME``.

The report goes to the current folder.
"""

import sys
import traceback

import warp as wp

from ovrtx_device.oom import report_first_oom

MIB, GIB = 1024**2, 1024**3


def allocate(size):
    return wp.empty((size // MIB, MIB // 4), dtype=wp.float32, device="cuda:0")


def too_large(gpu):
    allocate(2 * gpu.total_memory)


def too_large_without_the_cuda_extra(gpu):
    sys.modules["cuda.bindings.driver"] = sys.modules["pynvml"] = None
    too_large(gpu)


def too_large_for_torch(gpu):
    import torch

    torch.empty(2 * gpu.total_memory, dtype=torch.uint8, device="cuda:0")


def too_large_for_cupy(gpu):
    import cupy

    cupy.empty(2 * gpu.total_memory, dtype=cupy.uint8)


def too_large_for_cuda_core(gpu):
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    device.allocate(2 * gpu.total_memory, stream=device.default_stream)


def half_the_card(gpu):
    allocate(gpu.total_memory // 2)


def own_pool(gpu):
    size = gpu.free_memory * 3 // 4
    held = allocate(size)  # a local variable, so that the traceback keeps the array alive
    return held, allocate(size)


def own_plain_allocations(gpu):
    wp.set_mempool_enabled(gpu, False)
    own_pool(gpu)


def capped_pool(gpu):
    from cuda.bindings import driver

    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    properties.maxSize = 64 * MIB
    status, pool = driver.cuMemPoolCreate(properties)
    assert not int(status), status
    (status,) = driver.cuDeviceSetMemPool(gpu.ordinal, pool)
    assert not int(status), status
    allocate(GIB)


def during_capture(gpu):
    wp.set_mempool_enabled(gpu, False)
    wp.capture_begin(gpu, force_module_load=False)
    try:
        allocate(MIB)
    finally:
        try:
            wp.capture_end(gpu)
        except RuntimeError as error:  # the refused call may have ended the capture
            print(error)


def hold(gpu):
    """Allocate all but 2 GiB, which leaves room for one more context, and hold it until standard input closes."""
    wp.set_mempool_enabled(gpu, False)
    held = allocate(gpu.free_memory - 2 * GIB)
    print(f"holding {held.capacity} bytes", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    try:
        with report_first_oom(".", label=sys.argv[1]):
            wp.set_device("cuda:0")
            globals()[sys.argv[1]](wp.get_device())
    except Exception:
        traceback.print_exc()
        print("still usable:", wp.ones(2, dtype=int).numpy().tolist())
