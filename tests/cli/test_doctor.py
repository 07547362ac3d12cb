import argparse
import json
import sys

import pytest

from ovrtx_device.cli import doctor
from tests.gpus.hosts import SOFTWARE, Card, answers, with_mig
from tests.processes import python, story

NO_DRIVER = {"status": "unavailable", "detail": "no such file"}
NO_GPU = answers(cuda=[], egl=[SOFTWARE], vulkan=[SOFTWARE]) | {"cuda": NO_DRIVER, "nvml": NO_DRIVER}
CRASHED = {"status": "crashed", "detail": "Segmentation fault"}
SILENT = {"status": "timeout", "detail": "stopped after 2 s"}


@pytest.fixture
def examine(host, capsys, monkeypatch):
    """Runs ``doctor`` with and without ``--json``, checks that the two agree, and returns the report with its text."""
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def run(found, kernel="6.8.0-generic", require=(), **packages):
        monkeypatch.setattr("platform.uname", lambda: argparse.Namespace(release=kernel))
        host(found, **packages)
        capsys.readouterr()
        status = doctor.run(argparse.Namespace(json=True, timeout=2, require=require))
        report = json.loads(capsys.readouterr().out)
        assert doctor.run(argparse.Namespace(json=False, timeout=2, require=require)) == status
        text = capsys.readouterr().out
        assert text == doctor.as_text(report) + "\n"
        assert status == any(finding["severity"] == "error" for finding in report["findings"]) != report["ok"]
        assert all(finding["fix"] for finding in report["findings"])
        return report | {"text": text, "said": {item["code"]: item["severity"] for item in report["findings"]}}

    return run


def on_cuda_12(found):
    found["cuda"]["version"] = "12.8"
    return found


@pytest.mark.parametrize(
    ("found", "packages", "said"),
    [
        (answers([0, 1], egl=[0, 1, SOFTWARE]), {}, {}),
        (answers([0, 1], egl=[1, 0]), {}, {"indices-differ": "warning"}),
        (answers([0], egl=[SOFTWARE]), {}, {"egl-missing": "warning"}),
        (answers([0, 1], vulkan=[0]), {}, {"vulkan-missing": "warning"}),
        (answers([0], vulkan=[0, 0]), {}, {"vulkan-duplicate": "warning"}),
        (answers([0]) | {"vulkan": CRASHED}, {}, {"vulkan-missing": "error"}),
        (answers([0]) | {"vulkan": SILENT}, {}, {"timeout": "warning"}),
        (answers([0]) | {"cuda": SILENT}, {}, {"timeout": "warning"}),
        (answers([0]) | {"cuda": CRASHED}, {}, {"cuda-unusable": "error"}),
        (answers([0]) | {"cuda": NO_DRIVER}, {}, {"cuda-unusable": "error"}),
        (answers([0]) | {"nvml": CRASHED}, {}, {"nvml-missing": "note"}),
        (answers([0]) | {"warp": CRASHED}, {}, {"warp-unreadable": "warning"}),
        (answers([0]) | {"warp": {}}, {}, {"warp-without-cuda": "error"}),
        (on_cuda_12(answers([0])), {}, {"driver-too-old": "error"}),
        (on_cuda_12(answers([0])) | {"warp": {"version": "12.9"}}, {}, {}),
        (answers([0]), {"ovrtx": "0.6.0.123456", "ovstage": "0.3.0.1791986420"}, {}),
        (answers([0]), {"ovrtx": "0.5.1", "ovstage": "0.3.0"}, {"ovstage-mismatch": "error"}),
        (answers([0]), {"ovrtx": "0.5.0.1", "ovstage": "0.2.0"}, {"ovrtx-grey-frames": "warning"}),
        (answers([0]), {"ovrtx": "0.40.0", "ovstage": "0.3.0"}, {}),
        (answers([0]), {"ovrtx": "0.6.0"}, {}),
        (NO_GPU, {}, {"no-gpu": "warning", "nvml-missing": "note"}),
        (NO_GPU | {"egl": NO_DRIVER}, {}, {"no-gpu": "warning", "nvml-missing": "note", "egl-missing": "note"}),
        (NO_GPU, {"ovrtx": "0.6.0"}, {"no-gpu": "error", "nvml-missing": "note"}),
    ],
)
def test_each_set_up_gives_the_expected_findings_and_severities(examine, found, packages, said):
    assert examine(found, **packages)["said"] == said


def test_a_masked_host_shows_the_physical_gpus(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    monkeypatch.setenv("LOCAL_RANK", "1")
    report = examine(answers(cuda=[5, 6], nvml=range(8), egl=[SOFTWARE, *range(8)], vulkan=range(7, -1, -1)))
    rows = [" ".join(line.split()) for line in report["text"].splitlines()]
    assert rows[0] == "CUDA NVML EGL Vulkan Name Memory PCI UUID"
    assert rows[2] == f"1 6 7 1 Model X 56 GiB 0000:a0:00.0 {Card(6).uuid}"
    assert rows[3] == f"- 0 1 7 Model X 8 GiB 0000:3a:00.0 {Card(0).uuid}"
    assert rows[9:11] == ["- - 0 - llvmpipe - - -", ""]
    assert report["worker"] == {"launcher": "torchrun", "local_rank": 1, "local_size": None, "device": "cuda:1"}
    assert "CUDA_VISIBLE_DEVICES is '5,6'" in rows
    assert "cuda:1 is NVML 6, EGL 7." in report["findings"][0]["message"]


def test_software_only_vulkan_blames_the_driver_and_not_the_index(examine):
    report = examine(answers(cuda=[0], vulkan=[SOFTWARE]))
    assert report["said"] == {"vulkan-missing": "error"}
    assert "NVIDIA's graphics driver did not load" in report["findings"][0]["message"]
    assert "index" not in report["text"]


def direct3d(found, card):
    found["vulkan"]["entries"] = [{"index": 0, "name": "Microsoft Direct3D12 (Model X)", "uuid": Card(card).uuid}]
    return found


@pytest.mark.parametrize(
    ("found", "errors", "fix"),
    [
        (answers([0], vulkan=[SOFTWARE]), ["wsl", "vulkan-missing"], "Run on Windows itself"),
        (direct3d(answers([0]), card=7), ["wsl", "vulkan-missing"], "Run on Windows itself"),
        (direct3d(answers([0]), card=0), ["wsl"], "Run on Windows itself"),
        (NO_GPU, ["no-gpu"], "driver on Windows and none in Linux"),
        (answers([0]), [], None),
    ],
)
def test_under_wsl_no_linux_driver_is_advised(examine, found, errors, fix):
    report = examine(found, kernel="6.6.87.2-microsoft-standard-WSL2", ovrtx="0.6.0")
    fixes = {finding["code"]: finding["fix"] for finding in report["findings"] if finding["severity"] == "error"}
    assert list(fixes) == errors
    assert all(fix in text and "WSL" in text for text in fixes.values())
    assert "WSL" not in examine(found, ovrtx="0.6.0")["text"]


def test_mig_alone_is_a_warning(examine):
    report = examine(with_mig(answers(cuda=[9], nvml=[0]), parent=0, instance=9))
    assert report["said"] == {"mig": "warning"}
    assert "graphics context" in report["findings"][0]["message"]


def test_a_mask_that_hides_every_gpu_is_named(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = examine(answers(cuda=[], nvml=[0]))
    assert report["said"] == {"cuda-unusable": "error"}
    assert "CUDA_VISIBLE_DEVICES is ''" in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("rank", "said"),
    [
        ("0", {"vulkan-missing": "warning"}),
        ("1", {"vulkan-missing": "error"}),
        ("2", {"vulkan-missing": "warning", "no-gpu-for-rank": "warning"}),
        ("two", {"vulkan-missing": "warning", "no-gpu-for-rank": "warning"}),
    ],
)
def test_missing_vulkan_is_an_error_only_on_the_workers_own_gpu(examine, monkeypatch, rank, said):
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert examine(answers([0, 1], vulkan=[0]))["said"] == said


@pytest.mark.parametrize(("platform", "said"), [("linux", {"stream-wait": "note"}), ("win32", {})])
def test_the_stream_wait_note_is_for_linux(examine, monkeypatch, platform, said):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS")
    monkeypatch.setattr("ovrtx_device.cli._doctor_report.sys", argparse.Namespace(platform=platform))
    assert examine(answers([0]))["said"] == said


def test_control_characters_from_drivers_and_the_environment_are_escaped(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0\nerror: forged {0} \u00e9")
    found = answers([0])
    found["cuda"]["entries"][0]["name"] = "\x1b[2JCard"
    text = examine(found)["text"]
    assert r"\x1b[2JCard" in text
    assert r"CUDA_VISIBLE_DEVICES is '0\nerror: forged {0} \xe9'" in text


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(text, capsys):
    parser = argparse.ArgumentParser()
    doctor.add_arguments(parser)
    assert parser.parse_args(["--timeout", "1.5s"]).timeout == 1.5
    with pytest.raises(SystemExit):
        parser.parse_args([f"--timeout={text}"])
    assert "expected a number of seconds" in capsys.readouterr().err


def test_the_real_command_prints_json_alone_and_survives_a_crash(tmp_path):
    (tmp_path / "pynvml.py").write_text("import os; os.write(1, b'chatter'); os._exit(70)")
    code = (
        f"import sys, runpy; sys.path.insert(0, {str(tmp_path)!r}); sys.argv[1:] = 'doctor --json --timeout 60'.split()"
        "; runpy.run_module('ovrtx_device', run_name='__main__')"
    )
    result = python("-c", code, SOME_TOKEN="not-for-the-report")
    report = json.loads(result.stdout or "null")
    assert report, story(result)
    assert (report["version"], result.returncode, result.stderr) == (1, 0 if report["ok"] else 1, "")
    assert report["libraries"]["nvml"] == {"status": "crashed", "detail": "exit status 70, after 'chatter'"}
    assert report["versions"]["warp"] == sys.modules["warp"].__version__
    assert "not-for-the-report" not in result.stdout


def test_what_is_required_and_absent_is_an_error(examine):
    bare = answers([]) | {"cuda": NO_DRIVER}
    assert examine(bare)["ok"] and examine(answers([0]), require=["gpu", "ovrtx"], ovrtx="0.6.0")["ok"]
    for found, absent in ((bare, "gpu"), (answers([0]) | {"cuda": SILENT}, "gpu"), (answers([0]), "ovrtx")):
        assert examine(found, require=[absent])["said"][f"{absent}-required"] == "error"
