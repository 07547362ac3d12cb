"""The plugin fails a skip or an xfail that hides a compile error.

Warp kernels that really fail to compile share one pytest subprocess. Other libraries' errors are imitated.
"""

from xml.etree import ElementTree

import pytest

from tests.processes import python

FILES = {
    "bad_python.py": """
import warp as wp

@wp.kernel
def kernel():
    wp.printf("%d", no_such_name)

def launch():
    wp.launch(kernel, 1, device="cpu")
""",
    "bad_native.py": """
import warp as wp

@wp.func_native('#include "no_such_header.h"')
def snippet(): ...

@wp.kernel
def kernel():
    snippet()

def launch():
    wp.launch(kernel, 1, device="cpu")

def build(arch, folder):
    wp.compile_aot_module(kernel.module, arch=arch, module_dir=folder, use_ptx=True)
""",
    "test_collection.py": """
import pytest, bad_python

try:
    bad_python.launch()
except Exception:
    pytest.skip("no kernels here", allow_module_level=True)
""",
    "test_kernels.py": """
import contextlib, unittest, pytest, bad_native, bad_python

@contextlib.contextmanager
def hidden(how=pytest.skip):
    try:
        yield
    except Exception:
        how("this architecture is unsupported")

def raise_skip(reason):
    raise unittest.SkipTest(reason) from None

@pytest.fixture(scope="module")
def compiled():
    with hidden(): bad_python.launch()

def test_skip():
    with hidden(): bad_python.launch()
def test_xfail():
    with hidden(pytest.xfail): bad_python.launch()
def test_skiptest():
    with hidden(raise_skip): bad_python.launch()
@pytest.mark.xfail(reason="flaky")
def test_xfail_mark(): bad_python.launch()
def test_fixture(compiled): assert 0
def test_cached_fixture(compiled): assert 0
class TestOld(unittest.TestCase):
    def test_unittest(self):
        with hidden(self.skipTest): bad_python.launch()
def test_header():
    with hidden(): bad_native.launch()
def test_header_again():
    with hidden(): bad_native.launch()
def test_nvrtc(tmp_path):
    with hidden(): bad_native.build(90, tmp_path)
def test_old_architecture(tmp_path):
    with hidden(): bad_native.build(35, tmp_path)
def test_other_error():
    with hidden(): open("no such scene")
def test_expected():
    with pytest.raises(Exception): bad_python.launch()
""",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for name, source in FILES.items():
        (folder / name).write_text(source)
    options = ["-p", "ovrtx_device.testing.plugin", "--continue-on-collection-errors", "--junitxml=results.xml"]
    done = python("-m", "pytest", *options, cwd=folder)
    assert done.returncode == 1, done.stdout + done.stderr
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return {case.get("name"): [(child.tag, child.text) for child in case] for case in cases}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("test_collection", "error", "no_such_name"),
        ("test_skip", "failure", "no_such_name"),
        ("test_xfail", "failure", "no_such_name"),
        ("test_skiptest", "failure", "no_such_name"),
        ("test_xfail_mark", "failure", "no_such_name"),
        ("test_fixture", "error", "no_such_name"),
        ("test_cached_fixture", "error", "no_such_name"),
        ("test_unittest", "failure", "no_such_name"),
        ("test_header", "failure", "'no_such_header.h' file not found"),
        ("test_header_again", "failure", "'no_such_header.h' file not found"),
        ("test_nvrtc", "failure", 'open source file "no_such_header.h"'),
    ],
)
def test_a_hidden_compile_error_fails_with_the_compilers_message(outcomes, name, outcome, words):
    ((found, text),) = outcomes[name]
    assert found == outcome
    assert text.startswith("A compile error was reported as")
    assert words in text


@pytest.mark.slow
def test_legitimate_skips_and_expected_errors_keep_their_outcomes(outcomes):
    assert [tag for tag, _ in outcomes["test_old_architecture"] + outcomes["test_other_error"]] == ["skipped"] * 2
    assert outcomes["test_expected"] == []


@pytest.mark.parametrize(
    ("kind", "message", "outcome"),
    [
        ("NVRTCError", "6: NVRTC_ERROR_COMPILATION, compilation log: cannot open cuda_fp16.h for sm_90", "failed"),
        ("NVRTCError", "5: NVRTC_ERROR_INVALID_OPTION: nvrtc: error: unrecognized option --fast found", "failed"),
        ("CompileException", "kernel.cu(1): error: CUDA 13.0 requires sm_75 or higher", "failed"),
        ("RuntimeError", "Failed to compile LTO 'dot_8_8'.", "failed"),
        ("Exception", "Failed to load CUDA module 'kernels'", "failed"),
        ("NVRTCError", "nvrtc: error: invalid value for --gpu-architecture (-arch)", "skipped"),
        ("RuntimeError", "CUDA 13.0 requires sm_75 or higher, but sm_70 was specified.", "skipped"),
    ],
)
def test_other_compilers_errors_fail_a_skip_unless_the_architecture_is_unsupported(
    pytester, run, kind, message, outcome
):
    pytester.makepyfile(f"""
        import pytest

        def test_it():
            try:
                raise type({kind!r}, (Exception,), {{}})({message!r})
            except Exception:
                pytest.skip("unsupported")
    """)
    result = run()
    result.assert_outcomes(**{outcome: 1})
    assert result.ret == (message in result.stdout.str()) == (outcome == "failed")
