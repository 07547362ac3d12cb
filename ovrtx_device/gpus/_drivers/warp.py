"""Read the CUDA version that Warp was built with.

The version comes directly from Warp's native library, because initializing Warp would also initialize the driver.
"""

import ctypes
import importlib.util
import os
import sys
from typing import Any


def probe() -> dict[str, Any]:
    spec = importlib.util.find_spec("warp")
    if spec is None or spec.origin is None:
        raise ImportError("Warp is not on the module search path")
    name = {"win32": "warp.dll", "darwin": "libwarp.dylib"}.get(sys.platform, "warp.so")
    number = ctypes.CDLL(os.path.join(os.path.dirname(spec.origin), "bin", name)).wp_cuda_toolkit_version()
    return {"version": f"{number // 1000}.{number % 1000 // 10}" if number else None}
