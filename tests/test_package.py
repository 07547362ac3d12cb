"""Checks the side effects of importing the package, the layering of its imports, and its public API."""

import ast
import dataclasses
import graphlib
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import ovrtx_device
from tests.processes import python

PACKAGE = Path(ovrtx_device.__file__).parent
PUBLIC = ["", ".stage", ".graphs", ".gpus", ".oom", ".typing", ".testing", ".testing.contract"]
MADE_BY_USERS = ("BufferedBinding", "StageWriter", "CapturedFill", "CapturedRead")
FEATURES = {"stage", "graphs", "gpus", "oom"}
LAYERS = [
    {"typing"},
    {"_core"},
    {
        "_device",
        "_poses",
        "_render_product",
        "_renderer_config",
        "_mixin",
        "_torch",
        "_writes",
        "_reads",
        "_buffers",
        "_tiles",
    },
    FEATURES,
    {"__init__"},
    {"testing"},
    {"demo"},
    {"cli", "__main__"},
]


@pytest.mark.parametrize("module", PUBLIC)
def test_importing_does_not_initialize_warp_or_load_optional_libraries(module):
    script = f"""
import os, sys, warp
before = dict(os.environ)
import ovrtx_device{module}
assert warp._src.context.runtime is None
assert dict(os.environ) == before
loaded = {{"ovrtx", "ovstage", "torch", "pynvml", "pytest", "cuda.bindings"}} & sys.modules.keys()
assert not loaded, loaded
"""
    done = python("-c", script, cwd=PACKAGE.parent)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def imported_by(path):
    """Each dotted name within the package that a file imports, as a list of its parts."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                name = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
                if name[0] == "ovrtx_device":
                    yield name


def imports(without=None):
    """Each (importing part, imported part, imported dotted name) within the package."""
    parts = set().union(*LAYERS)
    for path in (path for path in PACKAGE.rglob("*.py") if path.name != without):
        for name in imported_by(path):
            target = name[1] if name[1:] and name[1] in parts else "__init__"
            yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), target, name


def test_no_layer_imports_a_higher_one_and_features_are_independent():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    assert {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()} == {
        *height
    }
    edges = {(source, target) for source, target, _ in imports() if source != target}
    assert ("stage", "_core") in edges
    assert [edge for edge in edges if height[edge[1]] > height[edge[0]] or set(edge) <= FEATURES] == [("oom", "gpus")]


def test_there_are_no_import_cycles():
    """Imports inside functions count too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    needs = {
        module: {".".join(name[:end]) for name in imported_by(path) for end in (-1, None)} & paths.keys()
        for module, path in paths.items()
    }
    assert "ovrtx_device._core.ring" in needs["ovrtx_device._buffers"]
    graphlib.TopologicalSorter(needs).prepare()  # its CycleError names the cycle


def test_the_demo_uses_the_public_api_alone():
    """Its built-in back end is the ovrtx double, given a painter."""
    used = [name for source, target, name in imports(without="builtin.py") if source == "demo" and target != "demo"]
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
            if suffix == ".typing":
                yield path
            elif not inspect.isclass(thing):
                yield path + signature(thing)
            elif issubclass(thing, Exception):
                yield f"{path} is a {thing.__base__.__name__}"
            else:
                made_by_users = name in MADE_BY_USERS
                yield path + (signature(thing) if made_by_users else "")
                fields = (
                    {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
                )
                for member in sorted(fields | {*dir(thing)} - {*dir(tuple)}):
                    if not member.startswith("_") or member in ("__call__", "__enter__"):
                        value = getattr(thing, member, None)
                        yield f"{path}.{member}" + (signature(value) if inspect.isfunction(value) else "")


def test_the_public_names_and_signatures_are_listed():
    """A public name cannot be withdrawn, so each new one must be added to public_api.txt on purpose."""
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text("utf-8").splitlines()


def test_no_public_signature_names_a_private_type():
    public, private = set(public_things()), set()
    for thing in public:
        functions = [member for name, member in inspect.getmembers(thing, inspect.isfunction) if name[0] != "_"]
        functions += [thing] if inspect.isfunction(thing) else [thing.__init__] * (thing.__name__ in MADE_BY_USERS)
        for function in functions:
            for annotation in typing.get_type_hints(inspect.unwrap(function)).values():
                private |= set(our_types_in(annotation)) - public
    # Users never have to name a protocol.
    assert [kind for kind in private if not getattr(kind, "_is_protocol", False)] == []


def public_things():
    for suffix in (suffix for suffix in PUBLIC if suffix != ".typing"):
        module = importlib.import_module(f"ovrtx_device{suffix}")
        yield from (getattr(module, name) for name in module.__all__)


def our_types_in(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("ovrtx_device"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from our_types_in(argument)


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", ovrtx_device.__version__)


def test_the_reference_names_everything_public():
    reference = (PACKAGE.parent / "docs" / "api.md").read_text("utf-8")
    names = [name for suffix in PUBLIC for name in importlib.import_module(f"ovrtx_device{suffix}").__all__]
    assert [name for name in names if f"`{name}" not in reference] == []
