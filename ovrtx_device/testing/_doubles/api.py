"""The ``ovrtx_doubles`` context manager, which installs the ovrtx double and records calls to it and to ovstage."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from ovrtx_device._core.errors import run_all
from ovrtx_device._core.versions import ovrtx_release_for
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.testing._doubles.distribution import installed_as
from ovrtx_device.testing._doubles.module import ovrtx, set_release
from ovrtx_device.testing._doubles.state import State, states
from ovrtx_device.testing._intercept import call_log
from ovrtx_device.testing._intercept.ovstage.committed import CommittedValues
from ovrtx_device.testing._intercept.ovstage.install import intercept_ovstage


class Doubles:
    """What ``ovrtx_doubles`` yields."""

    def __init__(self, state: State, log: call_log.CallLog, stage_values: CommittedValues | None) -> None:
        self._state, self._log, self._stage_values = state, log, stage_values
        self.ovrtx: Any = ovrtx
        """The module that ``import ovrtx`` gives inside the block."""

    @property
    def ovstage(self) -> Any:
        """Real ovstage. If that is not installed, this raises a ``ModuleNotFoundError`` that says how to get it."""
        return import_ovstage()

    def calls(self, name: str | None = None) -> list[Any]:
        """The calls recorded so far, in order, or only those of one ``name``, such as ``"AttributeMapping.unmap"``.

        Each call has a ``name`` and ``arguments``, a dictionary keyed by parameter name that leaves out the tensors.
        """
        if name is not None:
            _require_known(name, call_log.CALL_NAMES)
        return [call for call in self._log.calls if name in (None, call.name)]

    def committed(self, path: str, attribute: str) -> NDArray[Any]:
        """A copy of the last value that a renderer or a stage accepted for one attribute of one prim.

        On a real GPU this blocks. On a simulated GPU it synchronises nothing, and also works after the simulation ends.
        """
        if self._stage_values:
            self._stage_values.catch_up()
        if (path, attribute) in self._state.committed:
            return self._state.committed[path, attribute]()
        if self._stage_values and (value := self._stage_values.read(path, attribute)) is not None:
            return value
        known = ", ".join(f"{name} of {prim}" for prim, name in list(self._state.committed)[:5]) or "nothing"
        raise KeyError(
            f"Expected a committed {attribute} of {path}; found {known}. Does the scene have that prim? A value that "
            "was loaded from USD, cloned, mapped or written through a filter query can be read only once it is sealed, "
            "and until the stage is destroyed."
        )

    def fail_next(self, name: str, error: BaseException | None = None, *, on_wait: bool = False) -> None:
        """Make the next call of ``name`` raise ``error``, by default a ``RuntimeError``. Repeat to fail more calls.

        A failed write commits nothing; a failed unmap still ends its mapping. With ``on_wait`` the call returns, and
        the error is raised by the first wait that completes its operation. In ovrtx a wait also completes all earlier
        operations, so the error may come from a later call, such as ``step``.
        """
        _require_known(name, call_log.CALL_NAMES - {"Operation.wait"})
        if not isinstance(error, BaseException | None):
            raise TypeError(f"Expected an exception such as RuntimeError('lost'), found {error!r}.")
        error = error or RuntimeError(f"An injected failure of {name}.")
        self._log.failures.setdefault(name, []).append((error, on_wait))


def _require_known(name: str, known: set[str]) -> None:
    if name not in known:
        raise ValueError(f"Expected the name of a call, found {name!r}. Choose from: {', '.join(sorted(known))}.")


@contextlib.contextmanager
def ovrtx_doubles(
    version: str | None = None,
    *,
    pixels: Callable[[str, tuple[int, ...]], ArrayLike | Mapping[str, Any] | None] | None = None,
    real_ovstage: bool = False,
) -> Iterator[Doubles]:
    """Make ``import ovrtx`` give a double, and record the calls to it and to ovstage.

    Enter it inside ``simulated_gpus``. ovstage is the real library, patched to accept a simulated GPU's memory. The
    block also works on the CPU and on a real GPU, where it does not check for races.

    Args:
        version: The ovrtx release to behave as: from ``"0.4"`` to ``"0.7"``. Later ones behave as 0.7. By default it
            is the release that goes with the installed ovstage, and 0.5.1 if there is none.
        pixels: Given a render var's source name and shape, returns its image. By default every value of every image
            is the number of the renderer's step, counted from 1, modulo 256. It may also return a dictionary of named
            tensors, or ``None`` to leave the render var's product without a frame in this step.
        real_ovstage: Raise if ovstage is not installed. By default the block then runs without ovstage.

    Raises:
        ValueError: ``version`` is not an ovrtx release from 0.4 on.
        RuntimeError: Another such block is open.
        ModuleNotFoundError: ``real_ovstage`` is true, and ovstage is not installed.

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
    if _placed and not _placed[-1].serves_a_run:
        raise RuntimeError(
            "Expected one set of doubles at a time, found one in place. Use it, or leave its block first."
        )
    with _Placement(version, pixels, import_ovstage() if real_ovstage else _ovstage_if_installed()) as doubles:
        yield doubles


def doubles_for_a_run() -> contextlib.AbstractContextManager[Doubles]:
    """Install the doubles for a whole program. They are suspended while the program is in its own ``ovrtx_doubles``."""
    return _Placement(None, None, _ovstage_if_installed(), serves_a_run=True)


class _Placement:
    def __init__(self, version: str | None, pixels: Any, ovstage: Any, *, serves_a_run: bool = False) -> None:
        if version is None:
            version = ovrtx_release_for(getattr(ovstage, "__version__", None))
        parsed = re.fullmatch(r"0\.([0-9]+)(?:\.([0-9]+)(\.[0-9]+)?)?", version) if isinstance(version, str) else None
        if parsed is None or int(parsed[1]) < 4:
            raise ValueError(f"Expected an ovrtx version from '0.4' up, as a string; found {version!r}.")
        if pixels is not None and not callable(pixels):
            raise TypeError(
                f"Expected pixels to be a function of a source name and a shape, found {type(pixels).__name__}."
            )
        self._state, self._log = State((0, int(parsed[1]), int(parsed[2] or 0)), pixels=pixels), call_log.CallLog()
        self._release = ".".join(map(str, self._state.version)) + (parsed[3] or "")
        self._ovstage, self._stack, self.serves_a_run = ovstage, contextlib.ExitStack(), serves_a_run

    def __enter__(self) -> Doubles:
        for outer in _placed:
            outer._stack.close()
        values = self._put()
        _placed.append(self)
        return Doubles(self._state, self._log, values)

    def __exit__(self, *error: Any) -> None:
        _placed.remove(self)
        steps = [lambda: self._stack.__exit__(*error), *reversed(self._state.on_exit)]
        run_all([*steps, *(outer._put for outer in _placed)])

    def _put(self) -> CommittedValues | None:
        state, ovstage = self._state, self._ovstage
        set_release(state.version, self._release)
        with contextlib.ExitStack() as stack:
            stack.callback(sys.modules.update, {"ovrtx": sys.modules["ovrtx"]} if "ovrtx" in sys.modules else {})
            stack.callback(sys.modules.pop, "ovrtx", None)
            sys.modules["ovrtx"] = ovrtx
            states.append(state)
            stack.callback(states.clear)
            call_log.logs.append(self._log)
            stack.callback(call_log.logs.clear)
            stack.enter_context(installed_as("ovrtx", ovrtx.__version__))
            values = ovstage and stack.enter_context(intercept_ovstage(ovstage, state.stages, state.committed))
            self._stack = stack.pop_all()
        return values


_placed: list[_Placement] = []


def _ovstage_if_installed() -> Any:
    try:
        return import_ovstage()
    except ModuleNotFoundError as error:
        if error.name != "ovstage":  # ovstage is installed, but a module that it imports is missing
            raise
        return None
