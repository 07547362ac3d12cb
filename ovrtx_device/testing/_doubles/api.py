"""``ovrtx_doubles``: the public face of the doubles."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from ovrtx_device._core.errors import run_all
from ovrtx_device.testing._doubles import record
from ovrtx_device.testing._doubles.modules import installed_as
from ovrtx_device.testing._doubles.ovrtx.module import ovrtx, set_release
from ovrtx_device.testing._doubles.ovstage import module as ovstage_double
from ovrtx_device.testing._doubles.ovstage.committed import CommittedValues
from ovrtx_device.testing._doubles.ovstage.layer import stage_layer


class Doubles:
    """What ``ovrtx_doubles`` yields."""

    def __init__(self, state: record.Record, ovrtx: Any, ovstage: Any, stage_values: CommittedValues) -> None:
        self._record, self._stage_values = state, stage_values
        self.ovrtx: Any = ovrtx
        """The module that ``import ovrtx`` gives inside the block."""
        self.ovstage: Any = ovstage
        """The module that ``import ovstage`` gives inside the block."""

    def calls(self, name: str | None = None) -> list[Any]:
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
        self._stage_values.catch_up()
        if (path, attribute) in self._record.committed:
            return self._record.committed[path, attribute]()
        if (value := self._stage_values.read(path, attribute)) is not None:
            return value
        known = ", ".join(f"{name} of {prim}" for prim, name in list(self._record.committed)[:5]) or "nothing"
        raise KeyError(
            f"Expected a committed {attribute} of {path}; found {known}. Does the scene have that prim? A value that "
            "was loaded from USD, cloned, mapped or written through a filter query can be read only once it is sealed, "
            "and until the stage is destroyed."
        )

    def fail_next(self, name: str, error: BaseException | None = None, *, on_wait: bool = False) -> None:
        """Make the next call of ``name`` raise ``error``, by default a ``RuntimeError``. Repeat it to fail more.

        A failed write commits nothing; a failed unmap still ends its mapping. With ``on_wait`` the call returns, and
        the first wait that covers its operation raises: in ovrtx that may be a later call's, such as ``step``'s.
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
    pixels: Callable[[str, tuple[int, ...]], ArrayLike | Mapping[str, Any] | None] | None = None,
    real_ovstage: bool = False,
) -> Iterator[Doubles]:
    """Make ``import ovrtx`` and ``import ovstage`` give doubles. Enter it inside ``simulated_gpus``.

    They also work on the CPU and on a real GPU, where nothing checks the order of work.

    Args:
        version: The ovrtx release to behave as: from ``"0.4"`` to ``"0.7"``. Later ones behave as 0.7.
        pixels: Given a render var's source name and shape, returns its image. By default every value of every image
            is the number of the renderer's step, counted from 1, modulo 256. It may also return a dictionary of named
            tensors, or ``None`` to leave the render var's product without a frame in this step.
        real_ovstage: Replace only ovrtx. Its double then attaches to a real stage, and finds the render products in
            it. On simulated GPUs each access is checked, and ovstage is given the data on the host.

    Raises:
        ValueError: ``version`` is not an ovrtx release from 0.4 on.
        RuntimeError: Another such block is open.

    Example:
        >>> import numpy as np
        >>> from ovrtx_device.testing import ovrtx_doubles
        >>> with ovrtx_doubles() as doubles:
        ...     import ovrtx
        ...     renderer = ovrtx.Renderer(ovrtx.RendererConfig(suppress_deprecation_warnings=True))
        ...     renderer.open_usd_from_string('#usda 1.0\\ndef Sphere "Ball" {}')
        ...     renderer.write_attribute(["/Ball"], "radius", np.array([2.0]))
        >>> float(doubles.committed("/Ball", "radius"))
        2.0
    """
    parsed = re.fullmatch(r"0\.([0-9]+)(?:\.([0-9]+)(\.[0-9]+)?)?", version) if isinstance(version, str) else None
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
    ovstage = importlib.import_module("ovstage") if real_ovstage else ovstage_double.ovstage
    state = record.Record((0, int(parsed[1]), int(parsed[2] or 0)), pixels=pixels, real_ovstage=real_ovstage)
    set_release(state.version, ".".join(map(str, state.version)) + (parsed[3] or ""))
    replaced = [ovrtx] if real_ovstage else [ovrtx, ovstage_double.ovstage, ovstage_double.population]
    doubles = {module.__name__: module for module in replaced}
    displaced = {name: sys.modules[name] for name in doubles if name in sys.modules}
    sys.modules.update(doubles)
    record.records.append(state)
    try:
        with (
            installed_as("ovrtx", ovrtx.__version__),
            contextlib.nullcontext() if real_ovstage else installed_as("ovstage", ovstage.__version__),
            stage_layer(ovstage, state) as stage_values,
        ):
            yield Doubles(state, ovrtx, ovstage, stage_values)
    finally:
        record.records.clear()
        for name in doubles:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
        run_all(reversed(state.on_exit))
