"""Sets up checking as each process of a checked program starts. It first runs any ``sitecustomize`` that it shadows."""

import importlib.util
import os
import sys
from types import ModuleType


def _load(*path: str) -> ModuleType:
    """Load one file of the package on its own, since importing the package would import Warp."""
    file = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), *path)
    spec = importlib.util.spec_from_file_location("ovrtx_device._startup", file)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _this)
        _load("_run", "startup.py").prepare(_load("_intercept", "imports.py").when_imported)
