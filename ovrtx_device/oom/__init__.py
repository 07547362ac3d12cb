"""Write a report on GPU and host memory at the first out-of-memory error, before that state changes."""

import contextlib as _contextlib
import os as _os
import pathlib as _pathlib

from ovrtx_device.oom import _recorder

__all__ = ["report_first_oom"]


def report_first_oom(
    directory: str | _os.PathLike[str], *, label: str | None = None
) -> "_contextlib.AbstractContextManager[None, None]":
    """Write a report, as text and JSON, if this process's first allocation failure propagates out of the block.

    The same exception propagates, with an added note that gives the diagnosed cause and the report's path. Later
    failures get a note that points to the first report. Making the report blocks for under 5 s, allocates no GPU
    memory, synchronizes no stream and does not change the current CUDA context. The ``with`` blocks may be nested,
    and used on any thread.

    Args:
        directory: The folder for the two files. It is created only when there is something to write.
        label: What the block is doing, such as ``"frame 120"``. Under pytest, the default is the current test.

    Raises:
        TypeError: ``directory`` is not a path.
        ValueError: ``directory`` is empty.

    Example:
        >>> import warp as wp
        >>> from ovrtx_device.oom import report_first_oom
        >>> with report_first_oom("oom-reports", label="frame 120"):
        ...     images = wp.zeros((4, 240, 320, 4), wp.uint8, "cpu")
    """
    if not isinstance(directory, str | _os.PathLike):
        raise TypeError(f'Expected a folder for the report, found {directory!r}. Pass a path, such as "oom-reports".')
    if directory == "":
        raise ValueError('Expected a folder for the report, found an empty string. Pass "." for the current folder.')
    return _ReportingBlock(_pathlib.Path(_os.path.expanduser(directory)).absolute(), label)


class _ReportingBlock:
    # Not a generator: contextlib.contextmanager would assign to the exception's __traceback__.
    def __init__(self, directory: _pathlib.Path, label: str | None) -> None:
        self._directory, self._label = directory, label

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, KeyboardInterrupt):
            _recorder.PROCESS.record(error, self._directory, self._label)
