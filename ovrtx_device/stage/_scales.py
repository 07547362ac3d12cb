"""The scale that a scene has authored for each prim, in world space. A pose has none, so it has to be put back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovrtx_device.stage._attributes import RESET_XFORM_STACK, WORLD_MATRIX, XFORM
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._prims import Prims

_MIRRORS = np.array([[-1, 1, 1], [1, -1, 1], [1, 1, -1], [-1, -1, -1]], np.float64)


def world_scales(prims: Prims) -> NDArray[np.float64]:
    """The ``(N, 3)`` scales along each prim's own axes. Any shear is lost."""
    try:
        world = _read(prims, WORLD_MATRIX, np.full(16, np.nan)).reshape(-1, 4, 4)[:, :3, :3]
        lacking = np.isnan(world[:, 0, 0])  # a prim that a write made has no world matrix
        if lacking.any():
            prims.require_existing()
            world[lacking] = np.eye(3)
        scales: NDArray[np.float64] = _lengths(world)
        if (hard := np.flatnonzero(lacking | (_volumes(world) < 0))).size:
            composed, turns = _compose(prims.stage, [prims.paths[index] for index in hard])
            matrices = np.where(lacking[hard, None, None], composed, world[hard])
            scales[hard] = _lengths(matrices) * _signs(matrices, turns)
    except RuntimeError as error:
        if has_code(error, "WRITE_FLOOR_VIOLATION"):
            raise RuntimeError(
                "bind_poses cannot read the scales of prims that were cloned or moved in the open frame, because "
                "ovstage reads only sealed values. Call commit() first, or pass scales=."
            ) from error
        raise
    return scales


def _compose(stage: Any, paths: list[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Multiply the local matrices from each prim up to the root: as they are, and with only their rotations."""
    chains = [[path.rsplit("/", up)[0] for up in range(path.count("/"))] for path in paths]
    position = {path: index for index, path in enumerate({path: None for chain in chains for path in chain})}
    with Prims.open(stage, position) as everyone:
        local = _read(everyone, XFORM, np.eye(4).ravel()).reshape(-1, 4, 4)[:, :3, :3]
        resets = _read(everyone, RESET_XFORM_STACK, np.zeros(1))[:, 0] != 0
    turn = _unit(local) * _signs(local, np.eye(3))[:, :, None]

    matrices, turns = np.tile(np.eye(3), (2, len(paths), 1, 1))
    climbing = np.arange(len(paths))
    for up in range(max(map(len, chains))):
        climbing = np.array([index for index in climbing if up < len(chains[index])], int)
        levels = np.array([position[chains[index][up]] for index in climbing], int)
        matrices[climbing] = matrices[climbing] @ local[levels]
        turns[climbing] = turns[climbing] @ turn[levels]
        climbing = climbing[~resets[levels]]
    return matrices, turns


def _signs(matrices: NDArray[Any], turns: NDArray[Any]) -> NDArray[Any]:
    """A matrix says that it mirrors, but not along which axis. Take the axes that leave it nearest to ``turns``."""
    agreement = (_unit(matrices) * turns).sum(axis=2)
    mirrors = _MIRRORS[np.argmax((agreement @ _MIRRORS.T).round(6), axis=1)]
    return np.where(_volumes(matrices)[:, None] < 0, mirrors, 1.0)


def _lengths(matrices: NDArray[Any]) -> Any:
    return np.sqrt(np.einsum("nij,nij->ni", matrices, matrices))


def _unit(matrices: NDArray[Any]) -> Any:
    return matrices / np.maximum(_lengths(matrices), 1e-300)[:, :, None]


def _volumes(matrices: NDArray[Any]) -> Any:
    return np.einsum("ni,ni->n", matrices[:, 0], np.cross(matrices[:, 1], matrices[:, 2]))


def _read(prims: Prims, attribute: str, default: NDArray[Any]) -> NDArray[Any]:
    values = np.tile(default, (len(prims), 1))
    with prims.read(attribute) as columns:
        for column in columns:
            values[prims.positions(column)] = column.host_values()
    return values
