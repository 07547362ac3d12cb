"""Test the probes in real child processes, with a stand-in ``pynvml`` in place of the driver."""

import os
import subprocess
import sys

import pytest
import warp as wp

from ovrtx_device.gpus._survey import Entry, pci_text, survey, uuid_text
from tests.gpus.hosts import Card

FAKE_NVML = f"""
import os
from types import SimpleNamespace

class NVMLError(Exception): pass
class NVMLError_LibraryNotFound(NVMLError): pass
class NVMLError_DriverNotLoaded(NVMLError): pass
class NVMLLibraryMismatchError(Exception): pass

def known(table):
    def look_up(*key):
        if key not in table:
            raise NVMLError("Not Supported")
        return table[key]
    return look_up

def nvmlInit(): os.write(1, b"chatter from the driver")
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return 3
def nvmlSystemGetDriverVersion(): return b"580.95.05"
nvmlDeviceGetHandleByIndex = known({{(1,): "whole", (2,): "split"}})
nvmlDeviceGetName = str
nvmlDeviceGetUUID = known({{("whole",): "{Card(1).uuid}", ("split",): "{Card(2).uuid}", ("part",): "MIG-{Card(9).id}"}})
nvmlDeviceGetPciInfo = known({{("split",): SimpleNamespace(busId="00000000:3B:00.0")}})
nvmlDeviceGetMemoryInfo = known({{("part",): SimpleNamespace(total=5)}})
nvmlDeviceGetMigMode = known({{("split",): [1, 1]}})
nvmlDeviceGetMaxMigDeviceCount = known({{("split",): 7}})
nvmlDeviceGetMigDeviceHandleByIndex = known({{("split", 4): "part"}})
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda more="": (tmp_path / "pynvml.py").write_text(FAKE_NVML + more)


def test_nvml_lists_lost_gpus_and_mig_instances_despite_driver_output(nvml):
    nvml()
    listing = survey(["nvml"])["nvml"]
    assert (listing.status, listing.version) == ("ok", "580.95.05")
    assert listing.entries == (
        Entry(0, "a GPU that NVML cannot open"),
        Entry(1, "whole", Card(1).uuid),
        Entry(2, "split", Card(2).uuid, "0000:3b:00.0"),
        Entry(2, "part", Card(9).uuid, "0000:3b:00.0", memory=5, parent=Card(2).uuid),
    )


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        ("raise NVMLError_LibraryNotFound('no library')", "unavailable", "no library"),
        ("raise NVMLError('version mismatch')", "failed", "version mismatch"),
        ("os.write(2, b'bad state'); os._exit(3)", "crashed", "exit status 3, after 'bad state'"),
        ("os.kill(os.getpid(), 9)", "crashed", "exit status 9" if sys.platform == "win32" else "Killed"),
    ],
)
def test_a_failing_driver_is_reported_and_the_others_still_answer(nvml, fault, status, detail):
    nvml(f"def nvmlInit(): {fault}")
    lists = survey(["nvml", "warp"])
    assert (lists["nvml"].status, lists["warp"].status) == (status, "ok")
    assert detail in lists["nvml"].detail


def test_a_hanging_driver_is_stopped(nvml, monkeypatch):
    nvml("def nvmlInit(): import time; time.sleep(600)")
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    listing = survey(["nvml"], timeout=0.5)["nvml"]
    assert (listing.status, listing.detail) == ("timeout", "stopped after 0.5 s")
    assert children[0].wait(timeout=60) != 0


def test_without_nvidia_ml_py_the_detail_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not os.path.exists(os.path.join(path, "pynvml.py"))])
    listing = survey(["nvml"])["nvml"]
    assert listing.status == "unavailable"
    assert "pip install nvidia-ml-py" in listing.detail


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", ""), ("executable", "no-such-python")])
def test_without_an_interpreter_nothing_is_started(monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    assert survey(["warp"])["warp"].status == "failed"


def test_the_cuda_version_read_from_warps_library_is_the_one_warp_reports():
    expected = wp.get_cuda_toolkit_version()
    assert survey(["warp"])["warp"].version == (expected and f"{expected[0]}.{expected[1]}")


def test_uuids_and_pci_addresses_are_normalized_to_one_format():
    card = Card(0)
    assert {uuid_text(text) for text in (card.uuid, card.uuid.upper(), f"MIG-{card.id}", card.id.hex)} == {card.uuid}
    assert {pci_text(text) for text in ("00000001:3B:00", "00000001:3B:00.0", "0001:3b:00.0")} == {"0001:3b:00.0"}
    assert [uuid_text(f"MIG-{card.uuid}/1/0"), uuid_text(None), pci_text("virtio0"), pci_text(None)] == [None] * 4
