"""What importing costs, which way imports point, and what is public."""

import ast
import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ovrtx_device

PACKAGE = Path(ovrtx_device.__file__).parent
PUBLIC = ["", ".stage", ".graphs", ".gpus", ".oom", ".testing", ".testing.contract"]
FEATURES = {"_mixin", "_rank", "_torch", "stage", "graphs", "gpus", "oom"}
LAYERS = [
    {"_device", "_arrays", "_rows", "_prim_paths", "_ovrtx", "_in_flight", "_errors"},
    {"_writes", "_reads", "_buffers", "_ring", "_tiles", "_tile_kernels"},
    FEATURES,
    {"__init__"},
    {"demo"},
    {"cli", "testing", "__main__"},
]


@pytest.mark.parametrize("module", PUBLIC)
def test_importing_starts_nothing(module):
    script = f"""
import os, sys, warp
before = dict(os.environ)
import ovrtx_device{module}
assert warp._src.context.runtime is None
assert dict(os.environ) == before
loaded = {{"ovrtx", "ovstage", "torch", "pynvml", "pytest", "cuda.bindings"}} & sys.modules.keys()
assert not loaded, loaded
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def imports():
    """Each (importing part, imported part, imported dotted name) within the package."""
    parts = set().union(*LAYERS)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for alias in node.names:
                    name = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
                    if name[0] == "ovrtx_device":
                        target = name[1] if name[1:] and name[1] in parts else "__init__"
                        yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), target, name


def test_imports_point_down_and_features_stand_alone():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    assert {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()} == {
        *height
    }
    edges = {(source, target) for source, target, _ in imports() if source != target}
    assert ("stage", "_ring") in edges
    assert [edge for edge in edges if height[edge[1]] > height[edge[0]] or set(edge) <= FEATURES] == []


def test_the_demo_uses_the_public_api_alone():
    used = [name for source, target, name in imports() if source == "demo" and target != "demo"]
    assert used
    assert [name for name in used if any(part.startswith("_") for part in name)] == []


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def surface():
    for suffix in PUBLIC:
        module = importlib.import_module(f"ovrtx_device{suffix}")
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield path + signature(thing)
            elif issubclass(thing, Exception):
                yield f"{path} is a {thing.__base__.__name__}"
            else:
                made_by_users = name in ("BufferedBinding", "StageWriter", "CapturedFill", "CapturedRead")
                yield path + (signature(thing) if made_by_users else "")
                fields = (
                    {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
                )
                for member in sorted(fields | {*dir(thing)} - {*dir(tuple)}):
                    if not member.startswith("_") or member in ("__call__", "__enter__"):
                        value = getattr(thing, member, None)
                        yield f"{path}.{member}" + (signature(value) if inspect.isfunction(value) else "")


def test_the_public_names_and_signatures_are_pinned():
    """A line may be added to the file, or gain an optional argument. Anything else breaks users' programs."""
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text("utf-8").splitlines()


def test_the_reference_names_everything_public():
    reference = (PACKAGE.parent / "docs" / "api.md").read_text("utf-8")
    names = [name for suffix in PUBLIC for name in importlib.import_module(f"ovrtx_device{suffix}").__all__]
    assert [name for name in names if f"`{name}" not in reference] == []
