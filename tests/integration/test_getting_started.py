"""The commands of the getting-started page do what it says."""

import re

import pytest

from tests.processes import ROOT, python, story


@pytest.mark.ovstage
@pytest.mark.slow
def test_check_passes_the_pages_renderer_and_finds_the_fault_that_the_page_plants(tmp_path):
    page = (ROOT / "docs" / "getting-started.md").read_text("utf-8")
    right = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    removed, added = ("\n".join(re.findall(rf"^\{sign}( {{4}}.*)", page, re.MULTILINE)) for sign in "-+")
    for code, status in ((right, 0), (right.replace(removed, added), 1)):
        (tmp_path / "renderer.py").write_text(code, "utf-8")
        done = python("-m", "ovrtx_device", "check", "--simulate", 2, "renderer.py", cwd=tmp_path)
        assert (done.returncode, "rendered (48, 64, 4)" in done.stdout) == (status, True), story(done)
    assert "poses_to_matrices(poses, xforms)" in done.stderr
    assert "with map_attribute_for_warp_writes(" in done.stderr
