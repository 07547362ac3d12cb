import ctypes
import functools
import sys
from types import SimpleNamespace

import pytest

from ovrtx_device.gpus._drivers import cuda
from ovrtx_device.testing.plugin import _needs

MARKERS = ["gpu", "multi_gpu", "egl", "ovrtx", "ovstage", "torch"]


def marked(*markers):
    return "import pytest\n" + "".join(f"@pytest.mark.{marker}\n" for marker in markers) + "def test_it(): assert 1"


@pytest.fixture
def system(monkeypatch):
    """A Linux machine with the given driver, or with no system library at all."""

    def system(status=None, shown=0, usable=0, load_error=None):
        def count(pointer):
            pointer[0] = shown
            return 0

        def load(name):
            loaded.append(name)
            if status is None:
                raise OSError(load_error or f"{name}: cannot open shared object file: No such file or directory")
            return SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=count, cuGetErrorName=lambda *_: 0)

        loaded = []
        warp = SimpleNamespace(
            get_cuda_devices=lambda: [SimpleNamespace(is_primary=True)] * usable,
            get_cuda_toolkit_version=lambda: (13, 0),
            get_cuda_driver_version=lambda: (12, 8),
        )
        monkeypatch.setattr(_needs, "wp", warp)
        monkeypatch.setattr(_needs, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
        monkeypatch.setattr(cuda, "load_driver", functools.cache(lambda: load(cuda.LIBRARY)))
        monkeypatch.setattr(_needs, "sys", SimpleNamespace(platform="linux", meta_path=[]))
        monkeypatch.setattr(_needs.importlib.metadata, "distributions", lambda **filters: [])
        return loaded

    return system


@pytest.mark.parametrize(
    ("marker", "machine", "outcome", "words"),
    [
        ("gpu", {}, "skipped", "no NVIDIA driver is installed"),
        ("gpu", {"status": 34}, "skipped", "stub"),
        ("gpu", {"status": 100}, "skipped", "shows no GPU under CUDA_VISIBLE_DEVICES='7'"),
        ("gpu", {"status": 803}, "errors", "cuInit returned an error (803)"),
        ("gpu", {"status": 0, "shown": 1}, "errors", "built for CUDA (13, 0); the driver has (12, 8)"),
        ("gpu", {"load_error": "/lib/libcuda.so.1: file too short"}, "errors", "file too short"),
        ("gpu", {"status": 0, "shown": 1, "usable": 1}, "passed", "1 passed"),
        ("multi_gpu", {"status": 0, "shown": 1, "usable": 1}, "skipped", "shows only one GPU"),
        ("multi_gpu", {"status": 0, "shown": 2, "usable": 1}, "errors", "but Warp can use 1"),
        ("multi_gpu", {"status": 0, "shown": 2, "usable": 2}, "passed", "1 passed"),
        ("egl", {}, "skipped", "libEGL is not installed"),
        ("egl", {"load_error": "libGLdispatch.so.0: cannot open: No such file"}, "errors", "libGLdispatch"),
        ("egl", {"status": 0}, "passed", "1 passed"),
    ],
)
def test_a_marker_skips_only_if_its_requirement_is_known_to_be_absent(
    pytester, run, system, monkeypatch, marker, machine, outcome, words
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    system(**machine)
    pytester.makepyfile(marked(marker))
    result = run()
    result.assert_outcomes(**{outcome: 1})
    assert words in result.stdout.str()


def test_windows_looks_for_the_drivers_dll(system, monkeypatch, mocker):
    loaded = system(status=0, shown=1, usable=1)
    monkeypatch.setattr(_needs.sys, "platform", "win32")
    mocker.patch("ctypes.util.find_library", {cuda.LIBRARY: "C:/nvcuda.dll"}.get)
    assert (_needs._gpus(1), _needs._egl()) == (None, "libEGL is not installed")
    assert loaded == [cuda.LIBRARY]


@pytest.mark.parametrize("option", [*MARKERS, "multi-gpu"])
def test_a_require_option_fails_the_tests_of_its_own_marker_only(pytester, run, system, option):
    system()
    pytester.makepyfile(**{f"test_{marker}": marked(marker) for marker in MARKERS})
    result = run(f"--require-{option}")
    result.assert_outcomes(errors=1, skipped=5)
    result.stdout.fnmatch_lines([f"ERROR test_{option.replace('-', '_')}.py*"])


@pytest.mark.parametrize(
    ("other", "outcome"), [("xfail", "errors"), ("ovrtx", "errors"), ("skip(reason='on purpose')", "skipped")]
)
def test_only_the_tests_own_skip_mark_overrides_a_require_option(pytester, run, system, other, outcome):
    system()
    pytester.makepyfile(marked("gpu", other))
    result = run("--require-gpu")
    result.assert_outcomes(**{outcome: 1})
    assert result.ret == (outcome == "errors")


@pytest.mark.parametrize(
    ("files", "outcome", "words"),
    [
        ({"ovrtx.py": "VERSION = 1"}, "passed", "1 passed"),
        ({"ovrtx.py": "import a_missing_dependency"}, "errors", "No module named 'a_missing_dependency'"),
        ({"ovrtx.py": "raise OSError('no renderer library')"}, "errors", "no renderer library"),
        ({"ovrtx.py": "raise SystemExit('bad licence')"}, "errors", "bad licence"),
        ({"ovrtx-1.dist-info/METADATA": "Name: ovrtx"}, "errors", "its module is missing"),
        ({"ovrtx/notes.txt": ""}, "skipped", "ovrtx is not installed"),
    ],
)
def test_an_installed_package_that_fails_to_import_fails_the_test(pytester, run, monkeypatch, files, outcome, words):
    name = "ovrtx_stand_in"  # whether or not the real one is installed
    need = _needs.Need("ovrtx", "ovrtx", lambda: _needs._package(name))
    monkeypatch.setattr(_needs, "NEEDS", [need])
    for file, content in files.items():
        path = pytester.path / file.replace("ovrtx", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(content.replace("ovrtx", name))
    pytester.syspathinsert()
    pytester.makepyfile(marked("ovrtx"))
    result = run()
    result.assert_outcomes(**{outcome: 1})
    assert words in result.stdout.str().replace(name, "ovrtx")


def test_a_double_in_sys_modules_is_not_an_installation(monkeypatch):
    monkeypatch.setitem(sys.modules, "ovrtx_stand_in", SimpleNamespace())
    assert _needs._package("ovrtx_stand_in") == "ovrtx_stand_in is not installed"


def test_the_summary_counts_the_tests_that_did_not_run_by_reason(pytester, run, system):
    loaded = system()
    pytester.makepyfile(
        test_module="import pytest; pytest.skip('no scene files', allow_module_level=True)",
        test_mixed="""
        import pytest

        @pytest.fixture
        def renderer(): raise RuntimeError("a fixture of a skipped test ran")

        @pytest.mark.gpu
        @pytest.mark.parametrize("n", range(3))
        def test_gpu(renderer, n): assert 0

        @pytest.mark.xfail(run=False, reason="crashes")
        def test_crash(): assert 0

        def test_bare(): pytest.skip()
        def test_cpu(): assert 1
        """,
    )
    result = run("-q", "-rs")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "*= not run =*",
            "    3 tests   gpu: no NVIDIA driver is installed",
            "    1 module  no scene files",
            "    1 test    no reason given",
            "    1 test    xfail: crashes",
        ],
        consecutive=True,
    )
    assert "SKIPPED [3] test_mixed.py:6: gpu:" in result.stdout.str()
    assert loaded == ["libcuda.so.1"]


def test_a_run_without_markers_loads_no_library_and_prints_no_summary(pytester, run, system):
    loaded = system()
    pytester.makepyfile(marked())
    result = run("--require-gpu")
    result.assert_outcomes(passed=1)
    assert loaded == []
    assert "not run" not in result.stdout.str()
