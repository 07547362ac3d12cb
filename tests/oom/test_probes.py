import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from ovrtx_device.oom import _cuda, _evidence, _host
from tests.oom.machine import GIB, MIB, warp_error


def test_the_report_records_the_context_pools_cards_and_processes(machine, report_on):
    machine.thread.context = 100
    vars(machine.gpus[0]).update(pool=GIB, compute={7: 2 * GIB})
    report = report_on(warp_error(4096))
    gpu, card = report["gpu"], report["cards"][1]
    assert (gpu["current_context"], gpu["name"], gpu["free_bytes"]) == (100, "Card 0", 23 * GIB)
    assert gpu["pools"]["current"]["used_bytes"] == gpu["pools"]["default"]["reserved_bytes"] == GIB
    assert gpu["mapped_bytes"] == pytest.approx(GIB, rel=0.02)
    assert (card["name"], card["compute_mode"], card["driver_model"]) == ("Card 0", "Exclusive_Process", None)
    assert card["processes"] == [{"pid": 7, "used_bytes": 2 * GIB, "name": "program-7"}]
    assert report["unanswered"] == gpu["errors"] == {}


def test_no_context_is_made_on_an_unused_gpu(machine, report_on):
    gpu = report_on(warp_error(4096, "cuda:1"))["gpu"]
    assert not machine.gpus[1].active
    assert (gpu["has_context"], gpu["total_bytes"]) == (False, 48 * GIB)


def test_the_callers_context_and_the_reference_counts_are_left_as_found(machine, report_on):
    machine.thread.context, machine.gpus[1].active = 100, True
    assert report_on(warp_error(4096, "cuda:1"))["gpu"]["free_bytes"] == 47 * GIB
    assert machine.context == 100
    assert machine.calls["cuDevicePrimaryCtxRetain"] == machine.calls["cuDevicePrimaryCtxRelease"] == 1
    assert machine.calls["nvmlInit"] == machine.calls["nvmlShutdown"] == 1


@pytest.mark.parametrize(
    ("function", "probe"),
    [
        ("cuDriverGetVersion", "cuda-bindings"),
        ("cuCtxGetCurrent", "current context"),
        ("cuMemGetInfo", "cuda-bindings"),
        ("nvmlDeviceGetMemoryInfo", "nvml"),
    ],
)
def test_a_probe_that_raises_is_named(machine, report_on, function, probe):
    machine.trouble[function] = OSError("broken")
    assert report_on(warp_error(4096))["unanswered"] == {probe: "OSError: broken"}


def test_a_query_that_the_driver_lacks_does_not_affect_the_other_results(machine, report_on):
    machine.gpus[1].compute = {7: GIB}
    machine.trouble["nvmlDeviceGetGraphicsRunningProcesses"] = sys.modules["pynvml"].NVMLLibraryMismatchError()
    assert [len(card["processes"]) for card in report_on(warp_error(4096))["cards"]] == [1, 0]


def test_probes_that_hang_keep_what_they_had_found(machine, report_on, monkeypatch):
    monkeypatch.setattr(_evidence, "_PROBE_SECONDS", 1)
    hang = machine.trouble["cuDeviceGetMemPool"] = machine.trouble["nvmlDeviceGetMemoryInfo"] = threading.Event()
    try:
        report = report_on(warp_error(4096))
    finally:
        hang.set()
    assert report["unanswered"] == {"cuda-bindings": "no answer in 1 s", "nvml": "no answer in 1 s"}
    assert report["gpu"]["free_bytes"] == 23 * GIB


def test_a_process_that_cannot_start_threads_still_reports(machine, report_on, mocker):
    machine.host["address_space_limit_bytes"] = 20 * GIB
    mocker.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread"))
    report = report_on(warp_error(4096))
    assert "limited to 20.0 GiB" in report["verdict"]["summary"]
    assert "can't start new thread" in report["unanswered"]["thread for driver"]


def test_warp_and_nvidia_smi_are_used_without_the_cuda_extra(machine, report_on, monkeypatch, mocker):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    common = {"is_primary": True, "name": "Card", "is_mempool_supported": True}
    unused = SimpleNamespace(ordinal=0, uuid="GPU-aa", has_context=False, **common)
    full = SimpleNamespace(ordinal=1, uuid="GPU-bb", has_context=True, free_memory=0, total_memory=8 * GIB, **common)
    monkeypatch.setattr(_cuda, "warp_runtime", object)
    warp = mocker.patch.object(_cuda, "wp")
    warp.get_cuda_devices.return_value = [unused, full]
    warp.get_mempool_used_mem_current.return_value = MIB
    warp.get_mempool_release_threshold.return_value = 0
    outputs = [
        "GPU-bb, 580.1, WDDM, Default, 0, 8192, Card, large\nGPU-aa, 580.1, [N/A], Default, [N/A], [N/A], Card\n",
        f"GPU-bb, {os.getpid()}, 500, python\nGPU-bb, 7, 7000, /opt/a, b\nGPU-aa, 8, [N/A], other\n",
    ]
    run = mocker.patch("subprocess.run", side_effect=[subprocess.CompletedProcess([], 0, out, "") for out in outputs])

    report = report_on(RuntimeError("CUDA error: out of memory"))
    assert (report["gpu"]["source"], report["gpu"]["pools"]["default"]["used_bytes"]) == ("warp", MIB)
    assert "pid 7, with 6.8 GiB" in report["verdict"]["summary"]
    assert [(card["driver_model"], card["name"]) for card in report["cards"]] == [
        ("WDDM", "Card, large"),
        (None, "Card"),
    ]
    assert report["cards"][0]["processes"][1]["name"] == "/opt/a, b"
    assert [0 < call.kwargs["timeout"] <= 3 for call in run.call_args_list] == [True, True]


def test_windows_host_memory_is_read_from_the_right_fields(monkeypatch, mocker):
    def status(words):
        assert words[0] == 64
        words[1:7] = [64 * GIB, 40 * GIB, 80 * GIB, 3 * GIB, 2**47, 2**47 - GIB]
        return 1

    mocker.patch.object(_host.ctypes, "CDLL").return_value.GlobalMemoryStatusEx = status
    monkeypatch.setattr(_host, "sys", SimpleNamespace(platform="win32", modules={}))
    _host.ask_host(host := _host.Host())
    assert (host.total_bytes, host.available_bytes, host.address_space_bytes) == (64 * GIB, 3 * GIB, GIB)


def test_reserved_ranges_and_graphics_drivers_are_read_from_the_memory_map(monkeypatch):
    maps = "1000-3000 ---p 0 00:00 0\n3000-4000 rw-p 0 00:00 0\n4000-5000 r-xp 0 08:01 9 /lib/libnvidia-glcore.so.1\n"
    monkeypatch.setattr(_host, "_read", lambda path: maps if path.endswith("maps") else "")
    assert _host.reserved_ranges() == [range(0x1000, 0x3000)]
    if sys.platform != "win32":
        _host.ask_host(host := _host.Host())
        assert (host.graphics_loaded, host.mappings) == (True, 3)
