import os

import pytest

from ovrtx_device.oom import _cuda
from tests.oom.machine import GIB, MIB, Status, warp_error

ME = os.getpid()
OTHER = 5_000_000  # above any real pid, and the same in every xdist worker
NO_SIZE = "CUDA error: out of memory"


@pytest.mark.parametrize(
    ("gpu", "host", "code", "words"),
    [
        ({"pool": 23 * GIB}, {}, "this_process", "it holds 23.0 GiB of the 23.9 GiB in use"),
        ({"pool": 23 * GIB, "pool_unused": 22 * GIB}, {}, "this_process", "22.0 GiB of it lies unused in its pool"),
        ({"direct": 23 * GIB}, {}, "this_process", "it holds 23.0 GiB"),
        ({"graphics": {ME: 22 * GIB}}, {"graphics_loaded": True}, "this_process", "it holds 22.0 GiB"),
        ({"compute": {ME: GIB, OTHER: 22 * GIB}}, {}, "other_process", f"pid {OTHER}, with 22.0 GiB"),
        ({"compute": {ME: 8 * GIB}, "graphics": {ME: 8 * GIB}}, {}, "other_process", "this one holds 8.0 GiB"),
        # Current and default are the same pool, counted once.
        ({"pool": 8 * GIB}, {}, "other_process", "about 8.0 GiB"),
        ({"active": False}, {}, "other_process", "about 0 bytes"),
        # In a container the one listed process may be this one, under its process id on the host.
        ({"direct": 23 * GIB, "compute": {OTHER: 23 * GIB}}, {}, "this_process", "it holds"),
        ({"compute": {OTHER: 23 * GIB}}, {"graphics_loaded": True}, "unknown", "who filled it is unknown"),
        ({}, {"graphics_loaded": True}, "unknown", "Vulkan"),
        ({"compute": {ME: None, OTHER: None}}, {"graphics_loaded": True}, "unknown", "The card is full"),
    ],
)
def test_a_full_card_is_attributed_to_this_process_another_or_unknown(machine, report_on, gpu, host, code, words):
    vars(machine.gpus[0]).update(gpu, free=100 * MIB)
    machine.host.update(host)
    verdict = report_on(warp_error(GIB))["verdict"]
    assert verdict["code"] == code
    assert words in verdict["summary"]


def test_an_empty_process_list_gives_an_unknown_verdict(machine, report_on, monkeypatch, tmp_path):
    monkeypatch.setattr(_cuda, "reserved_ranges", list)  # as on Windows
    machine.gpus[0].free = 0
    assert report_on(warp_error(GIB))["verdict"]["code"] == "unknown"
    assert "proves nothing" in next(tmp_path.glob("*.txt")).read_text()


def test_memory_reserved_by_torch_counts_for_this_process(machine, report_on, monkeypatch):
    monkeypatch.setattr(_cuda, "_held_by_torch", lambda ordinal: 20 * GIB)
    machine.gpus[0].free = 0
    assert report_on(warp_error(GIB))["verdict"]["code"] == "this_process"


def test_memory_on_another_gpu_is_not_counted(machine, report_on):
    machine.gpus[0].free, machine.gpus[1].direct = 0, 40 * GIB
    assert report_on(warp_error(GIB))["gpu"]["mapped_bytes"] == 0


@pytest.mark.parametrize(("size", "free"), [(25 * GIB, 23 * GIB), (25 * GIB, 0), (24 * GIB - MIB, 23 * GIB + 1)])
def test_a_request_that_could_never_fit_is_reported_as_too_large(machine, report_on, size, free):
    machine.gpus[0].free = free
    assert report_on(warp_error(size))["verdict"]["code"] == "request_too_large"


@pytest.mark.parametrize(
    ("error", "host", "broken_pool", "words"),
    [
        (warp_error(4096), {}, False, "23.0 GiB is free and 4.0 KiB was requested"),
        (RuntimeError(NO_SIZE), {}, True, "cuDeviceGetDefaultMemPool returned CUDA_ERROR_OUT_OF_MEMORY"),
        (RuntimeError(NO_SIZE), {"address_space_limit_bytes": 32 * GIB}, False, "limited to 32.0 GiB"),
        (RuntimeError(NO_SIZE), {"mappings": 65500, "mappings_limit": 65530}, False, "65500 memory mappings"),
    ],
)
def test_a_failure_with_free_memory_is_attributed_to_the_pool_or_address_space(
    machine, report_on, error, host, broken_pool, words
):
    machine.host.update(host)
    if broken_pool:
        machine.trouble["cuDeviceGetDefaultMemPool"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    verdict = report_on(error)["verdict"]
    assert verdict["code"] == "pool_or_address_space"
    assert words in verdict["summary"]


def test_the_verdict_is_unknown_if_memory_is_free_and_the_size_is_not_known(machine, report_on):
    machine.host["address_space_limit_bytes"] = 2**47
    assert report_on(RuntimeError(NO_SIZE))["verdict"]["code"] == "unknown"


@pytest.mark.parametrize(("peak", "code"), [(23 * GIB, "unknown"), (2 * GIB, "pool_or_address_space")])
def test_a_pool_that_may_just_have_been_emptied_is_not_called_broken(machine, report_on, peak, code):
    machine.gpus[0].pool_peak = peak
    assert report_on(warp_error(GIB))["verdict"]["code"] == code


def test_a_host_failure_is_not_blamed_on_a_full_card(machine, report_on):
    machine.gpus[0].free = 0
    assert report_on(warp_error(100 * GIB, "cpu"))["verdict"]["code"] == "host_memory"


def stage_error():
    return type("OvstageError", (RuntimeError,), {"__module__": "ovstage"})("OP_FAILED: out of memory")


@pytest.mark.parametrize(("active", "code"), [(False, "host_memory"), (True, "other_process")])
def test_an_ovstage_error_is_attributed_to_a_full_card_only_if_the_process_uses_a_gpu(machine, report_on, active, code):
    vars(machine.gpus[0]).update(free=0, active=active)
    assert report_on(stage_error())["verdict"]["code"] == code


@pytest.mark.parametrize(("runtime", "words"), [(object(), "Host memory ran out"), (None, "host or GPU memory")])
def test_with_no_driver_an_ovstage_error_means_host_memory_only_if_warp_finds_no_gpu(
    machine, report_on, monkeypatch, runtime, words
):
    machine.gpus.clear()
    machine.trouble["cuDriverGetVersion"] = OSError("no driver")
    monkeypatch.setattr(_cuda, "warp_runtime", lambda: runtime)
    monkeypatch.setattr(_cuda.wp, "get_cuda_devices", list)
    assert words in report_on(stage_error())["verdict"]["summary"]


def test_a_gpu_failure_on_an_exhausted_host_is_attributed_to_host_memory(machine, report_on):
    machine.host["available_bytes"] = MIB
    assert report_on(warp_error(4096))["verdict"]["code"] == "host_memory"


def test_a_faulted_context_is_not_blamed_on_the_pool(machine, report_on):
    machine.trouble["cuMemGetInfo"] = Status.CUDA_ERROR_ILLEGAL_ADDRESS
    verdict = report_on(warp_error(4096))["verdict"]
    assert verdict["code"] == "unknown"
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in verdict["summary"]


def test_cuda_and_nvml_devices_are_matched_by_uuid(machine, report_on):
    machine.gpus[0].compute = {ME: 23 * GIB}  # NVML's GPU 1
    vars(machine.gpus[1]).update(active=True, free=0, compute={ME: GIB, OTHER: 47 * GIB})
    report = report_on(warp_error(GIB, "cuda:1"))
    assert report["gpu"]["uuid"] == report["cards"][0]["uuid"]
    assert f"pid {OTHER}, with 47.0 GiB" in report["verdict"]["summary"]


@pytest.mark.parametrize(
    ("context", "active", "ordinal"), [(101, [True, True], 1), (0, [False, True], 1), (0, [True, True], None)]
)
def test_an_error_that_names_no_gpu_is_not_taken_to_mean_gpu_0(machine, report_on, context, active, ordinal):
    machine.thread.context = context
    machine.gpus[0].active, machine.gpus[1].active = active
    assert report_on(RuntimeError(NO_SIZE))["gpu"]["ordinal"] == ordinal
