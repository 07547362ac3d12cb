"""``ovrtx_doubles``: the public face of the doubles."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import ArrayLike, NDArray

from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._simulation import running_driver


class Doubles:
    """What ``ovrtx_doubles`` yields."""

    def __init__(self, state: record.Record, ovrtx: Any, ovstage: Any) -> None:
        self._record = state
        self.ovrtx: Any = ovrtx
        """The module that ``import ovrtx`` gives inside the block."""
        self.ovstage: Any = ovstage
        """The module that ``import ovstage`` gives inside the block."""

    def calls(self, name: str | None = None) -> list[record.Call]:
        """The calls so far, in order: all of them, or those of one ``name``, such as ``"AttributeMapping.unmap"``.

        Each has a ``name``, and ``arguments``, a dictionary by parameter that leaves out the tensors.
        """
        if name is not None:
            _require_known(name, record.CALL_NAMES)
        return [call for call in self._record.calls if name in (None, call.name)]

    def committed(self, path: str, attribute: str) -> NDArray[Any]:
        """A copy of the value that a renderer or a stage last took for one attribute of one prim.

        On a real GPU it blocks. On a simulated one it orders nothing, and works after the simulation too.
        """
        if (path, attribute) not in self._record.committed:
            known = ", ".join(f"{name} of {prim}" for prim, name in list(self._record.committed)[:5]) or "nothing"
            hint = "What went to a real stage is not recorded: read the stage."
            hint = hint if self._record.real_ovstage else "Does the scene have that prim?"
            raise KeyError(f"Expected a committed {attribute} of {path}; found {known}. {hint}")
        return self._record.committed[path, attribute]()

    def fail_next(self, name: str, error: BaseException | None = None, *, on_wait: bool = False) -> None:
        """Make the next call of ``name`` raise ``error``, by default a ``RuntimeError``. Repeat it to fail more.

        A failed write commits nothing; a failed unmap still ends its mapping. With ``on_wait`` the call returns, and
        the ``wait`` of its operation raises.
        """
        _require_known(name, record.CALL_NAMES - {"Operation.wait"})
        if not isinstance(error, BaseException | None):
            raise TypeError(f"Expected an exception such as RuntimeError('lost'), found {error!r}.")
        error = error or RuntimeError(f"An injected failure of {name}.")
        self._record.failures.setdefault(name, []).append((error, on_wait))


def _require_known(name: str, known: set[str]) -> None:
    if name not in known:
        raise ValueError(f"Expected the name of a call, found {name!r}. Choose from: {', '.join(sorted(known))}.")


@contextlib.contextmanager
def ovrtx_doubles(
    version: str = "0.5",
    *,
    pixels: Callable[[str, tuple[int, ...]], ArrayLike] | None = None,
    real_ovstage: bool = False,
) -> Iterator[Doubles]:
    """Make ``import ovrtx`` and ``import ovstage`` give doubles. Enter it inside ``simulated_gpus``.

    They also work on the CPU and on a real GPU, where nothing checks the order of work.

    Args:
        version: The ovrtx release to behave as: ``"0.4"``, or ``"0.5"`` or later, which all behave as 0.5.
        pixels: Given a render var's source name and shape, returns its image. By default every value of every image
            is the number of the renderer's step, counted from 1, modulo 256.
        real_ovstage: Replace only ovrtx. Its double then attaches to a real stage, and finds the render products in
            it. For the CPU or a real GPU, not for simulated ones.
    """
    parsed = re.fullmatch(r"0\.([0-9]+)(?:\.([0-9]+))?", version) if isinstance(version, str) else None
    if parsed is None or int(parsed[1]) < 4:
        raise ValueError(f"Expected an ovrtx version from '0.4' up, as a string; found {version!r}.")
    if pixels is not None and not callable(pixels):
        raise TypeError(
            f"Expected pixels to be a function of a source name and a shape, found {type(pixels).__name__}."
        )
    if record.records:
        raise RuntimeError(
            "Expected one set of doubles at a time, found one in place. Use it, or leave its block first."
        )
    if real_ovstage and running_driver():
        raise RuntimeError(
            "Expected the CPU or a real GPU for real_ovstage=True, found simulated GPUs, which ovstage does not know. "
            "Leave out one or the other."
        )
    ovstage = importlib.import_module("ovstage") if real_ovstage else None
    from ovrtx_device.testing._doubles import modules  # here, since it brings the demo's back end with it

    state = record.Record((0, int(parsed[1]), int(parsed[2] or 0)), pixels=pixels, real_ovstage=real_ovstage)
    vars(modules.ovrtx)["__version__"] = ".".join(map(str, state.version))
    replaced = [modules.ovrtx] if real_ovstage else [modules.ovrtx, modules.ovstage, modules.population]
    doubles = {module.__name__: module for module in replaced}
    displaced = {name: sys.modules[name] for name in doubles if name in sys.modules}
    sys.modules.update(doubles)
    record.records.append(state)
    try:
        yield Doubles(state, modules.ovrtx, ovstage or modules.ovstage)
    finally:
        record.records.clear()
        for name in doubles:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
        while state.owners:
            state.owners.pop()._drain()
