"""Test which errors count as allocation failures. Stand-in classes copy the real ones' module, name and bases."""

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device.oom import _failure
from ovrtx_device.oom._failure import find_failure
from tests.oom.machine import GIB, MIB, warp_error


def like(name, *bases):
    module, _, name = name.rpartition(".")
    return type(name, bases, {"__module__": module})


def raised_by(function):
    with pytest.raises(Exception) as raised:
        function()
    return raised.value


TorchOom = like("torch.OutOfMemoryError", RuntimeError)
CupyOom = like("cupy.cuda.memory.OutOfMemoryError", MemoryError)
CupyError = like("cupy_backends.cuda.api.runtime.CUDARuntimeError", RuntimeError)
CoreError = like("cuda.core._utils.cuda_utils.CUDAError", Exception)
CoreOom = like("cuda.core._utils.cuda_utils.CUDAOutOfMemoryError", CoreError, MemoryError)
StageError = like("ovstage._src.types.OvstageError", RuntimeError)


@pytest.mark.parametrize(
    ("error", "memory", "size", "ordinal"),
    [
        (warp_error(4096, "cuda:1"), "gpu", 4096, 1),
        (warp_error(4096, "renamed"), "gpu", 4096, None),
        (RuntimeError("Failed to allocate 8 bytes with CudaManagedAllocator on device 'cuda:0': why"), "gpu", 8, 0),
        (RuntimeError("Graph creation error: Warp CUDA error 2: out of memory (in function f)"), "gpu", None, None),
        (TorchOom("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total"), "gpu", 3 * GIB // 2, 3),
        (TorchOom("CUDA out of memory. Tried to allocate 20.00 MiB (GPU 1; 8.00 GiB total"), "gpu", 20 * MIB, 1),
        (TorchOom("Allocation on device 2 would exceed allowed memory.\nRequested : 5.00 MiB"), "gpu", 5 * MIB, 2),
        (TorchOom("Allocation on device "), "gpu", None, None),
        (like("torch.AcceleratorError", RuntimeError)("CUDA error: out of memory"), "gpu", None, None),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), "gpu", None, None),
        (CupyOom("Out of memory allocating 8,589,934,592 bytes (allocated so far: 1,024 bytes)"), "gpu", 8 * GIB, None),
        (CupyError("cudaErrorMemoryAllocation: out of memory"), "gpu", None, None),
        (CoreError("CUDA_ERROR_OUT_OF_MEMORY: The API call failed"), "gpu", None, None),
        (CoreOom("cudaErrorMemoryAllocation: The API call failed"), "gpu", None, None),
        (StageError("OP_FAILED: CUDA staging allocation failed (bytes=64, device=1, error=2)"), "gpu", 64, 1),
        (StageError("OP_FAILED: advance_write_floor: out of memory sealing dirty history"), None, None, None),
        (StageError("OP_FAILED: Failed to allocate CPU memory for attribute mapping (bytes=64)"), "host", 64, None),
        (StageError("OP_FAILED: std::bad_alloc"), "host", None, None),
        (StageError("Failed to allocate CUDA memory for attribute mapping (bytes=64, device_id=1)"), "gpu", 64, 1),
        (StageError("Failed to allocate device memory for bucket base pointers (bytes=64)"), "gpu", 64, None),
        (MemoryError(), "host", None, None),
    ],
    ids=str,
)
def test_an_allocation_failure_gives_its_memory_size_and_gpu(error, memory, size, ordinal):
    failure = find_failure(error)
    assert (failure.memory, failure.requested_bytes, failure.ordinal) == (memory, size, ordinal)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Warp CUDA error 700: an illegal memory access was encountered"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("Warp CUDA error 201: invalid device context"),
        RuntimeError(f"{warp_error(8)}:  Failed to allocate memory during graph capture because memory pools are not"),
        CoreError("CUDA_ERROR_ILLEGAL_ADDRESS: While executing a kernel"),
        StageError("OP_FAILED: CUDA staging allocation failed (bytes=64, device=1, error=201)"),
        AssertionError(f"assert 'x' == \"{warp_error(8)}\""),
        ValueError("no room in the zoom buffer: out of memory slots"),
        Exception("Failed to load CUDA module 'm'"),
    ],
    ids=str,
)
def test_other_errors_are_not_allocation_failures(error):
    assert find_failure(error) is None


def test_real_host_failures_of_warp_and_numpy_are_recognized():
    for allocate in (lambda: wp.empty((GIB, GIB), dtype=wp.uint8, device="cpu"), lambda: np.empty(GIB**2, np.uint8)):
        failure = find_failure(raised_by(allocate))
        assert (failure.memory, failure.requested_bytes) == ("host", GIB**2)


@pytest.mark.torch
def test_real_errors_of_torch_are_recognized():
    import torch

    failure = find_failure(raised_by(lambda: torch.empty(GIB**2, dtype=torch.uint8, device="cpu")))
    assert (failure.memory, failure.requested_bytes) == ("host", GIB**2)
    assert find_failure(torch.cuda.OutOfMemoryError("any words")).memory == "gpu"


@pytest.mark.ovstage
def test_real_errors_of_ovstage_are_recognized():
    import ovstage

    with ovstage.Stage("too large") as stage, ovstage.PathDictionary(stage) as paths:
        with paths.create_path_list_from_strings(["/a"]) as prims, stage.query_from_path_list(prims) as query:
            matrices = {"dtype": ovstage.DLDataType(2, 64, 16), "element_sizes": [2**45]}
            error = raised_by(lambda: stage.map_attribute(query, "points", 1, **matrices).wait())
        assert find_failure(error).type.endswith("OvstageError"), error
    assert find_failure(ovstage.OvstageError(ovstage.ErrorCode.OUT_OF_MEMORY, "any words")).memory is None
    assert find_failure(ovstage.OvstageError(ovstage.ErrorCode.QUEUE_FULL, "any words")) is None


@pytest.mark.parametrize(("code", "counts"), [(2, True), (700, False), (719, False), (900, False), (35, False)])
def test_warps_allocation_error_is_classified_by_the_underlying_cuda_error(monkeypatch, code, counts):
    wp.init()
    runtime = _failure.warp_runtime()
    monkeypatch.setattr(runtime.core, "wp_alloc_pinned", lambda *arguments: None)
    monkeypatch.setattr(runtime, "get_error_string", lambda: f"Warp CUDA error {code}: words")
    pinned = raised_by(lambda: wp.empty(8, dtype=wp.uint8, device="cpu", pinned=True))
    assert (find_failure(pinned) is not None) == counts
    # Plain host memory never goes through CUDA, so an old CUDA error says nothing about it.
    assert find_failure(raised_by(lambda: wp.empty((GIB, GIB), dtype=wp.uint8, device="cpu"))).native_error is None


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.sampled_from(["__cause__", "__context__", "group"]), max_size=6), st.booleans())
def test_a_failure_is_found_in_any_exception_chain_that_contains_one(links, there):
    error = innermost = warp_error(77) if there else RuntimeError("something else")
    for link in links:
        inner, error = error, ValueError("outer")
        if link == "group":
            error = ExceptionGroup("several", [KeyError(), inner])
        else:
            setattr(error, link, inner)
    innermost.__context__ = error  # a cycle
    failure = find_failure(error)
    assert (failure and failure.requested_bytes) == (77 if there else None)


def test_the_chained_exception_that_gives_a_size_is_preferred():
    outer = MemoryError("the frame does not fit")
    outer.__cause__ = warp_error(77)
    assert find_failure(outer).memory == "gpu"


def test_an_exception_whose_str_raises_does_not_hide_its_context():
    class Mute(RuntimeError):
        def __str__(self):
            raise TypeError

    error = Mute()
    error.__context__ = warp_error(77)
    assert find_failure(error).requested_bytes == 77
