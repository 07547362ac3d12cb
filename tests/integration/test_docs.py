"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.processes import ROOT, python, story

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def scripts():
    for page in PAGES:
        blocks = re.findall(r"(<!-- needs: gpu -->\n)?```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        for needs_gpu in (False, True):
            if code := "\n\n".join(block for mark, block in blocks if bool(mark) == needs_gpu):
                marks = [pytest.mark.gpu] * needs_gpu + [pytest.mark.ovstage] * ("import ovstage" in code)
                yield pytest.param(code, id=page.stem + "-gpu" * needs_gpu, marks=marks)


@pytest.mark.parametrize("code", list(scripts()))
def test_the_code_of_a_page_runs(code, tmp_path):
    (tmp_path / "page.py").write_text(code, "utf-8")
    runner = ["-m", "pytest", "-p", "ovrtx_device.testing.plugin"] if "\ndef test_" in code else []
    done = python(*runner, "page.py", cwd=tmp_path)
    assert done.returncode == 0, story(done)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
