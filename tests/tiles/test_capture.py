"""Splitting tiles inside a graph capture."""

import warp as wp

from ovrtx_device import split_tiles
from ovrtx_device._core.warp_internals import owner_of


def test_a_captured_split_references_the_callers_arrays(device, mocker):
    tiled, out = wp.ones((2, 2, 4), wp.uint8), wp.zeros((1, 2, 2, 4), wp.uint8)
    split_tiles(tiled, out)
    launch = mocker.spy(wp, "launch")
    with wp.ScopedCapture(device):
        split_tiles(tiled, out)
    _, _, (source, _, target) = launch.call_args.args
    assert owner_of(source) is tiled and owner_of(target) is out


def test_a_graph_keeps_its_addresses_when_the_same_split_runs_on_others(device):
    first, second = (wp.full((4, 4), value, dtype=float) for value in (1, 2))
    captured, eager = (wp.zeros((1, 4, 4), float) for _ in range(2))
    split_tiles(first, captured, scale=10)
    with wp.ScopedCapture(device) as capture:
        split_tiles(first, captured, scale=10)
    split_tiles(second, eager, scale=10)
    first.fill_(3)
    wp.capture_launch(capture.graph)
    assert (captured.numpy() == 30).all() and (eager.numpy() == 20).all()
