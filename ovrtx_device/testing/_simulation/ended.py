"""What is left of a simulated GPU when its simulation is over."""

from __future__ import annotations

from typing import NoReturn

import warp as wp


class EndedDevice(wp.Device):  # type: ignore[misc]
    """What a simulated device becomes afterwards, so that its handles never reach the real driver."""

    def _refuse(self) -> NoReturn:
        raise RuntimeError(f"The simulation has ended. Use {self} and its arrays inside the simulated_gpus() block.")

    context = runtime = property(_refuse)
    __hash__ = _refuse  # wp.get_device looks up what is not exactly a Device
