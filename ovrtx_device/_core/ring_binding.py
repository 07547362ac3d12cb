"""The base class of ``BufferedBinding`` and ``StageBinding``."""

from __future__ import annotations

from typing import Self

from ovrtx_device._core.errors import close_after
from ovrtx_device._core.mocks import is_mock
from ovrtx_device._core.ring import Ring
from ovrtx_device.typing import _Sizes


class RingBinding:
    """A binding that owns a ring of reusable buffers. As a context manager, it closes itself on exit."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def discard(self) -> None:
        """Make this binding's open ``map_attribute_for_warp_writes`` block publish nothing when it ends.

        The scene keeps the values that it had. Does not block.

        Raises:
            RuntimeError: The binding is not mapped.
            ClosedError: The binding is closed.
        """
        self._ring.discard()

    def resize(self, sizes: _Sizes) -> None:
        """Give each prim's array a new length, from the next write on. Keeps the prims, and publishes nothing.

        The next block starts with as many of each prim's published values as fit, followed by zeros. A buffer that is
        too short grows when it is next mapped, on the stream that is current then. Buffers never shrink. Blocks only to
        read ``sizes`` if they are on the GPU.

        Raises:
            TypeError: The attribute is not an array attribute, or ``sizes`` is a set.
            ValueError: There is not one length for each prim. The old lengths stay.
            BusyError: The binding is mapped.
            ClosedError: The binding is closed.
        """
        self._ring.resize(sizes)

    def close(self) -> None:
        """Block until ovrtx or ovstage is done with every buffer, then free them. Safe to call more than once.

        A ``BufferedBinding`` keeps the last published buffer alive for as long as its ovrtx binding lives, so that
        later mappings of that binding start with its values.

        Raises:
            RuntimeError: A write failed and nothing has reported it yet. The buffers are still freed.
        """
        self._ring.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_after(error, self.close)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._ring}>"


def ring_of(binding: RingBinding) -> Ring:
    """The ring of ``binding``. This is a function so that the ring is not a public attribute of the binding."""
    if is_mock(binding):
        raise TypeError(
            f"A mock with the spec of a {binding.__class__.__name__} has no buffers to write to. Use a MagicMock with "
            "no spec, which stands for an ovrtx binding. Or use a real binding: a StageWriter's runs on a CPU, and a "
            "BufferedBinding runs on ovrtx_device.testing.ovrtx_doubles()."
        )
    return binding._ring
