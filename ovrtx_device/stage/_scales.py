"""Reading each prim's world scale and shear, which a pose binding must reapply because a pose has neither."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ovrtx_device._core.prim_paths import lineage
from ovrtx_device.stage._attributes import RESET_XFORM_STACK, WORLD_MATRIX, XFORM
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._prims import Prims

_ROUNDING = 1e-6  # less shear than this is the rounding of a rotation that was authored as float32


class Earlier(NamedTuple):
    """The stretches that a binding has, and the matrices that it last wrote, if it has written any."""

    stretches: NDArray[np.float64]
    written: NDArray[np.float64] | None


def world_stretches(prims: Prims, is_physics: bool, earlier: Earlier | None) -> NDArray[np.float64]:
    """Return each prim's stretch: its world matrix without the pose.

    A stretch is a symmetric 3 by 3 matrix, which is diagonal unless there is shear.

    With ``is_physics``, a mirrored prim gets a negative scale along all three axes, as in USD's physics parser.

    A prim keeps its earlier stretch in two cases: its matrix is the one that the binding wrote, whose scales may have
    been for one frame only; or its matrix is not finite, as after a simulation has diverged.
    """
    world = _world_matrices(prims)
    is_kept = ~np.isfinite(world).all(axis=(1, 2))
    if earlier is None and is_kept.any():
        raise ValueError(
            f"The world matrix of {prims.paths[is_kept.argmax()]!r} is not finite, as after a NaN pose, so its scale "
            "is lost. Pass scales= to bind_poses, or set a valid omni:xform first."
        )
    if earlier is not None and earlier.written is not None:
        is_kept |= np.isclose(world, earlier.written[:, :3, :3], rtol=0, atol=1e-12).all(axis=(1, 2))
    world[is_kept] = np.eye(3)
    products = world @ world.transpose(0, 2, 1)
    lengths = np.sqrt(np.einsum("nii->ni", products))
    volumes = np.einsum("ni,ni->n", world[:, 0], np.cross(world[:, 1], world[:, 2]))
    is_mirrored = volumes < -(_ROUNDING**2) * lengths.prod(axis=1)
    if is_mirrored.any() and not is_physics:
        raise ValueError(
            f"{prims.paths[is_mirrored.argmax()]!r} is mirrored, and its matrix does not say along which axis. Pass "
            "scales='physics' to bind_poses if your simulator imported this USD. Otherwise pass scales= with the signs "
            "that it assumes, such as (-1, 1, 1)."
        )
    stretches: NDArray[np.float64] = lengths[:, :, None] * np.eye(3)
    skew = np.abs(products * (1 - np.eye(3))) > _ROUNDING * lengths[:, :, None] * lengths[:, None, :]
    if (is_sheared := skew.any(axis=(1, 2))).any():
        axes, scales, _ = np.linalg.svd(world[is_sheared])
        stretches[is_sheared] = (axes * scales[:, None, :]) @ axes.transpose(0, 2, 1)
    stretches[is_mirrored] *= -1
    if earlier is not None:
        stretches[is_kept] = earlier.stretches[is_kept]
    return stretches


def _world_matrices(prims: Prims) -> NDArray[np.float64]:
    try:
        values, is_lacking = _read(prims, WORLD_MATRIX, np.eye(4).ravel())
        world = values.reshape(-1, 4, 4)[:, :3, :3].copy()
        if (lacking := np.flatnonzero(is_lacking)).size:  # a prim created by a write has no world matrix
            world[lacking] = _compose(prims.stage, [prims.paths[index] for index in lacking])
    except RuntimeError as error:
        if has_code(error, "WRITE_FLOOR_VIOLATION"):
            raise RuntimeError(
                "A pose binding cannot read the scales of prims that were spawned, cloned or moved in the open frame, "
                "because ovstage reads only sealed values. Call commit() first, or pass scales= to bind_poses."
            ) from error
        raise
    return world


def _compose(stage: Any, paths: list[str]) -> NDArray[Any]:
    """Multiply the local matrices from each prim up to the root."""
    chains = [lineage(path) for path in paths]
    position = {path: index for index, path in enumerate({path: None for chain in chains for path in chain})}
    with Prims.open(stage, position) as everyone:
        local = _read(everyone, XFORM, np.eye(4).ravel())[0].reshape(-1, 4, 4)[:, :3, :3]
        resets = _read(everyone, RESET_XFORM_STACK, np.zeros(1))[0][:, 0] != 0
    matrices = np.tile(np.eye(3), (len(paths), 1, 1))
    for matrix, chain in zip(matrices, chains, strict=True):
        for path in chain:
            matrix[:] = matrix @ local[position[path]]
            if resets[position[path]]:
                break
    return matrices


def _read(prims: Prims, attribute: str, default: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return each prim's value, and a mask of the prims that have none and were given ``default``."""
    values, is_lacking = np.tile(default, (len(prims), 1)), np.ones(len(prims), bool)
    with prims.read(attribute) as columns:
        for column in columns:
            positions = prims.positions(column)
            values[positions], is_lacking[positions] = column.host_values(), False
    return values, is_lacking
