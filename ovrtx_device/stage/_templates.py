"""Loading USD into a stage without disturbing what is there.

A reference that is added under an existing prim makes ovstage load that prim again, which undoes our writes and deletes
any clones below it. So USD is loaded at a temporary root, cloned from there to its destination, and then removed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ovrtx_device.stage._columns import paths_where
from ovrtx_device.stage._errors import has_code
from ovrtx_device.stage._frames import Frames
from ovrtx_device.stage._ovstage import import_ovstage
from ovrtx_device.stage._prims import Prims, has_opened_usd

_NO_INSTANCE = '#usda 1.0\n(defaultPrim = "Root")\nover "Root" (instanceable = false) {\n}\n'


@contextlib.contextmanager
def template(frames: Frames, root: str, usd: str | Path) -> Iterator[None]:
    """Load the default prim of USDA text, or of a file, at ``root``, and remove it when the block ends."""
    population, stage = import_ovstage().population, frames.stage
    with frames.shared.our_calls(), contextlib.ExitStack() as references:

        def add(source: str | Path, path: str) -> None:
            call = population.add_usd_reference_from_string if isinstance(source, str) else population.add_usd_reference
            references.callback(population.remove_usd, stage, call(stage, str(source), path))

        _require_population(frames)
        references.callback(_apply, frames)
        add(_NO_INSTANCE, root)
        try:
            add(usd, root)
        except RuntimeError as error:
            if not has_code(error, "OP_FAILED"):
                raise
            what = "the text" if isinstance(usd, str) else repr(str(usd))
            raise ValueError(f"ovstage cannot read {what} as USD. Check it with usdchecker. It says: {error}") from None
        _apply(frames)
        # An instance's prototype would be removed with the reference, so turn instancing off to give each instance its
        # own geometry.
        done: set[str] = set()
        while instances := set(paths_where(stage, has="_isSceneGraphInstancingRoot", below=[root])) - done:
            for path in sorted(instances):
                add(_NO_INSTANCE, path)
            _apply(frames)
            done |= instances
        yield


def clone(frames: Frames, source: str, targets: list[str]) -> None:
    with frames.shared.our_calls():
        frames.stage.clone(source, targets, frames.ordinal)
    frames.edited_at = frames.ordinal
    frames.shared.needs_hierarchy = frames.shared.needs_render_settings = True


def delete_subtrees(frames: Frames, roots: list[str]) -> None:
    """Delete these prims and their descendants. ovstage itself deletes only the prims that it is given."""
    paths = {*roots, *paths_where(frames.stage, below=roots)}
    with Prims.open(frames.stage, sorted(paths)) as prims, frames.shared.our_calls():
        frames.shared.note_edit(paths)
        frames.stage.delete_attributes(prims.query, [], frames.ordinal).wait()


def _apply(frames: Frames) -> None:
    shared = frames.shared
    if shared.has_unapplied_usd:  # the application's own edits, which this applies too
        shared.note_edit()
        shared.has_unapplied_usd = False
    import_ovstage().population.apply_usd_changes(frames.stage, frames.ordinal)


def _require_population(frames: Frames) -> None:
    """Open an empty USD scene if none is open, since ovstage accepts a reference only after it has opened one.

    Raises instead if the stage has prims, because ovstage 0.2 would delete them when it opens the scene.
    """
    if has_opened_usd(frames.stage):
        return
    with frames.stage.query() as everything:
        everything.wait()
        if everything.result().total_prim_count:
            raise ValueError("This stage has only prims that writes have made. Load a scene first, even an empty one.")
    import_ovstage().population.open_usd_from_string(frames.stage, "#usda 1.0\n", frames.ordinal)
