"""Isolates Warp's global caches of GPU arrays during a simulation.

Warp caches arrays for isosurfaces, sparse matrices and ``wp.fem`` permanently, keyed by a GPU's alias or ordinal.
"""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ovrtx_device.testing._simulation.driver import SimulatedDriver
from ovrtx_device.testing._simulation.running import EndedDevice

_CACHE_OF_ARRAYS = re.compile(r"_(mc|sn)_\w+_cache|_transfer_buffer_cache")
_KEYS_OF_THE_CPU = (-1, "cpu")


@contextlib.contextmanager
def caches_set_aside(driver: SimulatedDriver) -> Iterator[None]:
    """Remove the caches' GPU entries for the duration of the block, and restore them afterwards.

    A simulation must not share cached arrays with a real GPU or with another simulation. The block must end after the
    simulated devices have ended.
    """
    saved = [(cache, _take_entries(cache)) for cache in _caches()]
    try:
        yield
    finally:
        driver.kept_until_verdict += map(_take_entries, _caches())  # freeing them now could be reported as a fault
        for cache, entries in saved:
            cache.update(entries)
        # A sparse matrix's finalizer returns its transfer buffer to the cache.
        for finalizer in list(vars(weakref.finalize)["_registry"]):
            if (call := finalizer.peek()) and _is_for_an_ended_device(*call[1:3]):
                driver.kept_until_verdict.append(finalizer.detach())


def _is_for_an_ended_device(function: object, arguments: tuple[object, ...]) -> bool:
    return getattr(function, "__name__", "") == "_redeem_transfer_buf" and isinstance(arguments[0], EndedDevice)


def _caches() -> Iterator[dict[Any, Any]]:
    for name, module in list(sys.modules.items()):
        if name.startswith("warp._src.") and name.endswith(("marching_cubes", "surface_nets", "sparse")):
            yield from (value for key, value in vars(module).items() if _CACHE_OF_ARRAYS.fullmatch(key))
        elif name == "warp._src.fem.quadrature.quadrature":
            yield module.RegularQuadrature.CachedFormula._cache


def _take_entries(cache: dict[Any, Any]) -> dict[Any, Any]:
    return {key: cache.pop(key) for key in list(cache) if key not in _KEYS_OF_THE_CPU}
