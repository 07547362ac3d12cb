"""Reads from real ovstage."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import write_attribute_from_warp
from ovrtx_device.stage import read_attribute
from ovrtx_device.stage._columns import read_by_path
from tests.gpu_support import delay, non_blocking_stream
from tests.stage.scenes import CAMERAS, CUBES

pytestmark = pytest.mark.ovstage

WORLD = "omni:fabric:worldMatrix"


def test_values_are_copies_in_the_order_of_the_callers_paths(room, stage, device):
    stage.clone("/Room", [f"/Copy{index}" for index in range(20)], room.ordinal)
    names = ("box", "bare", "left", "flag")  # ovstage returns each kind of prim in a separate group
    paths = [f"/Copy{index}/{name}" for index in range(20) for name in names]
    xforms = np.tile(np.eye(4), (80, 1, 1))
    xforms[:, 3, 0] = range(80)
    room.set(paths, "omni:xform", each=xforms)
    ordinal = room.commit()
    order = np.random.default_rng(0).permutation(80)[:50]
    some = [paths[index] for index in order]
    found = [read_attribute(stage, some, name, device, ordinal=ordinal) for name in ("omni:xform", WORLD)]
    room.set(paths, "omni:xform", np.eye(4))  # this would fail if a read had not been released
    room.commit()
    for array in found:
        assert (array.dtype, array.device, array.shape) == (wp.mat44d, device, (50,))
        assert np.array_equal(array.numpy(), xforms[order])


@pytest.mark.parametrize(
    ("paths", "attribute", "dtype", "expected"),
    [
        (CAMERAS[::-1], "focalLength", wp.float32, [35, 24]),
        (CUBES, "size", wp.float64, [2, 3]),
        (["/Product"], "resolution", wp.vec2i, [[8, 4]]),
        (["/Room/flag"], "doubleSided", wp.bool, [False]),
    ],
)
def test_a_fixed_size_attribute_is_read_as_one_warp_array(paths, attribute, dtype, expected, room, stage, device):
    found = read_attribute(stage, paths, attribute, device)
    assert (found.dtype, found.device, found.numpy().tolist()) == (dtype, device, expected)


@pytest.mark.parametrize(
    ("paths", "attribute", "dtype", "expected"),
    [
        (["/Room/dust", "/Room/flag"], "points", wp.vec3f, [[], [[0, 0, 0], [1, 2, 3]]]),
        (["/Room/dust"], "points", wp.vec3f, [[]]),
        (["/Room/crowd"], "orientations", wp.quath, [[[0, 0, 0.5, 1]]]),
    ],
)
def test_an_array_attribute_is_read_as_one_warp_array_for_each_prim(
    paths, attribute, dtype, expected, room, stage, device
):
    found = read_attribute(stage, paths, attribute, device)
    assert [(row.dtype, row.device, row.numpy().tolist()) for row in found] == [(dtype, device, e) for e in expected]


@pytest.mark.parametrize(
    ("paths", "attribute", "expected"),
    [
        (CAMERAS, "projection", ["perspective", "orthographic"]),
        (["/Color"], "sourceName", ["LdrColor"]),
        (["/Room/sky"], "inputs:texture:file", ["noon.hdr"]),
        (CUBES, "material:binding", [["/Room/Paint"], []]),
        (["/Room/box", "/Room/left"], "usd-prim-type", ["Cube", "Camera"]),
        (CUBES, "usd-parent", ["/Room"] * 2),
        ([], "size", []),
    ],
)
def test_text_attributes_are_read_as_strings(paths, attribute, expected, room, stage, device):
    assert read_attribute(stage, paths, attribute, device) == expected


@pytest.mark.parametrize(
    ("paths", "attribute", "said"),
    [
        (["/Room/box", "/Room/bxo"], "size", "1 of 2 missing, the first of them '/Room/bxo'"),
        (["/Room/box", "/Room/left"], "size", "1 of the 2 prims have no 'size', the first of them '/Room/left'"),
        (CAMERAS, "focallength", "Did you mean 'focalLength'"),
        (["/Room/Paint"], "worldMatrix", f"Did you mean '{WORLD}'"),
    ],
)
def test_the_error_names_the_missing_prim_or_attribute(paths, attribute, said, room, stage, device):
    with pytest.raises(ValueError, match=said):
        read_attribute(stage, paths, attribute, device)


def test_prims_that_hold_different_types_are_refused(room, stage, device):
    room.set(CUBES[:1], "mine", 1)
    room.set(CUBES[1:], "mine", 1.0)
    room.commit()
    with pytest.raises(TypeError, match="each type in a call of their own"):
        read_attribute(stage, CUBES, "mine", device)


def test_a_read_of_unsealed_values_or_of_an_overwritten_ordinal_raises(room, stage, device):
    room.set(CUBES, "size", 7)
    with pytest.raises(RuntimeError, match="Commit, and then read"):
        read_attribute(stage, CUBES, "size", device)
    ordinal = room.commit(wait=False)
    assert read_attribute(stage, CUBES, "size", device, ordinal=ordinal).numpy().tolist() == [7, 7]
    assert read_attribute(stage, CAMERAS, "focalLength", device, ordinal=ordinal - 1).numpy().tolist() == [24, 35]
    for attribute in ("size", WORLD):
        with pytest.raises(RuntimeError, match="keeps only the latest"):
            read_attribute(stage, CUBES, attribute, device, ordinal=ordinal - 1)


def test_a_read_during_a_capture_is_refused(room, stage, device):
    with wp.ScopedCapture(device), pytest.raises(RuntimeError, match="capture"):
        read_attribute(stage, CUBES, "size", device)


def test_a_read_on_a_busy_stream_returns_the_values_of_its_own_frame(room, stage, device, mocker):
    import ovstage

    binding, found = room.bind(CUBES, "size", wp.float64), []
    on_host = mocker.spy(ovstage.ReadGroup, "array")
    with wp.ScopedStream(non_blocking_stream(device) if device.is_cuda else None):
        for size in range(4):
            write_attribute_from_warp(binding, wp.full(2, size, wp.float64), device, wait=False)
            room.commit()
            delay(device, 5)
            found.append(read_attribute(stage, CUBES, "size", device))
        assert [array.numpy().tolist() for array in found] == [[size] * 2 for size in range(4)]
    assert on_host.called != (device.is_cuda and hasattr(ovstage, "Placement"))


def test_read_groups_in_the_format_of_ovstage_0_4_are_understood(room, stage, device, mocker):
    """In 0.4, ordinals are signed, a group holds columns, a mask may hide prims, and the path list may differ."""
    import ovstage

    paths = ["/Room/twin", "/Room/bare"]
    read, release = stage.read_attributes, stage.release_group
    with ovstage.PathDictionary(stage) as dictionary, dictionary.create_path_list_from_strings(paths[::-1]) as other:
        words = (ctypes.c_uint64 * 1)(0b11)

        def as_columns(query, tokens, ordinals, **options):
            assert ordinals.end_ordinal < 2**63
            reading = read(query, tokens, ordinals)
            groups = list(reading.groups())
            for group in groups:
                group.raw.data.mask = words
            reading.groups = lambda: [
                SimpleNamespace(
                    columns=[group, SimpleNamespace(is_delete=True)],
                    prim_list=int(other),
                    prim_count=group.prim_count,
                    prim_offset=group.prim_offset,
                    raw=group.raw,
                )
                for group in groups
            ]
            return reading

        stage.clone("/Room/bare", ["/Room/twin"], room.ordinal)  # ovstage keeps both prims in the same group
        room.set(["/Room/twin"], "size", 2)
        room.commit()
        mocker.patch.object(stage, "read_attributes", as_columns)
        mocker.patch.object(stage, "release_group", lambda group: release(group.columns[0]))
        assert read_attribute(stage, paths, "size", device).numpy().tolist() == [3, 2]
        seen = []
        for words[0] in (0b01, 0b10):
            seen.append([(path, *size) for path, size in read_by_path(stage, paths, "size").items()])
        assert sorted(seen) == [[("/Room/bare", 2)], [("/Room/twin", 3)]]
