"""``StageWriter.set``, which writes host values, on real ovstage."""

import pathlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device import ClosedError, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, read_attribute
from tests.stage.scenes import CAMERAS, CUBES, add_ball, load, numbers, texts
from tests.support import needs

pytestmark = pytest.mark.ovstage

SHIFT = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0.1, 2, 3, 1]]


@pytest.mark.parametrize(
    ("paths", "attribute", "value", "flat"),
    [
        (CAMERAS, "focalLength", 50, [50]),
        (CAMERAS, "focalLength", np.float64(1.5), [1.5]),
        (CUBES, "size", 0.1, [0.1]),
        (CUBES, "size", wp.float32(3), [3]),
        (CAMERAS, "clippingRange", (1, 9), [1, 9]),
        (CAMERAS, "clippingRange", wp.vec2(1, 9), [1, 9]),
        (["/Product"], "resolution", [64.0, 32], [64, 32]),
        (["/Room/flag"], "doubleSided", True, [True]),
        (["/Room/flag"], "doubleSided", 1, [True]),
        (CUBES, "omni:resetXformStack", True, [True]),
        (CUBES, "omni:xform", SHIFT, np.ravel(SHIFT).tolist()),
        (CUBES, "omni:xform", wp.mat44d(SHIFT), np.ravel(SHIFT).tolist()),
        (CUBES, "extent", [(-1, -2, -3), (1, 2, 3)], [-1, -2, -3, 1, 2, 3]),
        (CUBES, "primvars:displayColor", (0, 0.5, 1), [0, 0.5, 1]),
        (["/Room/bare"], "primvars:displayColor", [(0, 0.5, 1), (1, 1, 1)], [0, 0.5, 1, 1, 1, 1]),
        (["/Room/flag", "/Room/dust"], "points", [], []),
        (["/Room/flag"], "faceVertexIndices", range(2), [0, 1]),
        (["/Room/flag"], "points", np.arange(12.0).reshape(3, 4).T[::-2], [3, 7, 11, 1, 5, 9]),
    ],
)
def test_one_value_reaches_every_prim_in_the_stages_type(paths, attribute, value, flat, room, stage):
    room.set(paths, attribute, value)
    room.commit()
    assert numbers(stage, paths, attribute) == [flat] * len(paths)


@pytest.mark.parametrize(
    ("paths", "attribute", "each", "flat"),
    [
        (CAMERAS[::-1], "focalLength", [1, 2.5], [[1], [2.5]]),
        (CAMERAS, "focalLength", lambda: (n for n in (1, 2)), [[1], [2]]),
        (CAMERAS, "focalLength", lambda: wp.array([1.0, 2.0], device="cpu"), [[1], [2]]),
        (CUBES, "primvars:displayColor", np.eye(3)[:2], [[1, 0, 0], [0, 1, 0]]),
        (CUBES, "primvars:displayColor", [(1, 0, 0), [(0, 1, 0), (0, 0, 1)]], [[1, 0, 0], [0, 1, 0, 0, 0, 1]]),
        (["/Room/flag", "/Room/dust"], "points", [[], np.ones((1, 3))], [[], [1, 1, 1]]),
        (CUBES, "ids", [[], [4, 5, 6]], [[], [4, 5, 6]]),
    ],
)
def test_each_gives_every_prim_its_own_value(paths, attribute, each, flat, room, stage):
    room.set(paths, attribute, each=each() if callable(each) else each)
    room.commit()
    assert numbers(stage, paths, attribute) == flat


@pytest.mark.parametrize(
    ("value", "dtype", "is_array"),
    [
        (1.5, wp.float32, False),
        (7, wp.int32, False),
        (False, wp.bool, False),
        ((1, 0.5, 0), wp.vec3f, False),
        (SHIFT, wp.mat44d, False),
        (np.float64([1, 2]), wp.vec2d, False),
        (np.int16(3), wp.int32, False),
        (wp.vec3d(1, 2, 3), wp.vec3d, False),
        ([1, 2, 3, 4, 5], wp.int32, True),
        ([(1.0, 2, 3)], wp.vec3f, True),
    ],
)
def test_a_new_attribute_takes_its_type_from_the_value(value, dtype, is_array, room, stage, device):
    room.set(CUBES, "mine", value)
    room.commit()
    found = read_attribute(stage, CUBES, "mine", device)
    assert (isinstance(found, list), (found[0] if is_array else found).dtype) == (is_array, dtype)
    assert numbers(stage, CUBES, "mine")[1] == np.ravel(value).tolist()


@pytest.mark.parametrize("text", ["env_0", "12", "/Room/box", 'a" }\ndef Cube "b', "@x@", "Würfel 立方体", ""])
def test_text_is_stored_unchanged_as_a_token_a_string_or_an_asset_path(text, room, stage):
    room.set(CUBES, "label", text)
    room.set(["/Color"], "sourceName", text)
    room.set(["/Room/sky"], "inputs:texture:file", text)
    room.commit()
    assert texts(stage, CUBES, "label") == [[text]] * 2
    assert bytes(numbers(stage, ["/Color"], "sourceName")[0]).decode() == text
    assert texts(stage, ["/Room/sky"], "inputs:texture:file") == [[text, text]]


def test_tokens_file_paths_and_relationship_targets_are_written(room, stage, device):
    room.set(CUBES, "visibility", each=np.array(["invisible", "inherited"]))
    room.set(CUBES, "texture", pathlib.PurePosixPath("/maps/wood.png"))
    room.set(CUBES, "tags", each=[iter("ab"), []])
    room.set(["/Product"], "camera", reversed(CAMERAS))
    room.set(CUBES, "material:binding", each=[[], "/Room/Paint"])
    room.commit()
    assert texts(stage, CUBES, "visibility") == [["invisible"], ["inherited"]]
    assert texts(stage, CUBES, "texture") == [["/maps/wood.png"] * 2] * 2
    assert texts(stage, CUBES, "tags") == [["a", "b"], []]
    assert texts(stage, ["/Product"], "camera", "path_to_string") == [CAMERAS[::-1]]
    assert texts(stage, CUBES, "material:binding", "path_to_string") == [[], ["/Room/Paint"]]


@pytest.mark.parametrize(
    ("paths", "attribute", "options", "error", "said"),
    [
        (CAMERAS, "focalLength", {"value": "50"}, TypeError, "numbers .* one float32; found '50'"),
        (CAMERAS, "focalLength", {"value": True}, TypeError, "found bools"),
        (CAMERAS, "focalLength", {"value": [1, 2]}, ValueError, "each="),
        (CAMERAS, "focalLength", {"value": 1e300}, ValueError, r"found 1e\+300"),
        (CAMERAS, "focalLength", {"each": [1, None]}, TypeError, "found None"),
        (CAMERAS, "focalLength", {"each": [1, 2, 3]}, ValueError, "2 prims, found 3"),
        (CAMERAS, "focalLength", {"each": {1, 2}}, TypeError, "one value for each"),
        (CAMERAS, "focalLength", {"each": 1}, TypeError, "one value for each"),
        (CAMERAS, "focalLength", {}, TypeError, "either"),
        (CAMERAS, "focalLength", {"value": 1, "each": [1, 2]}, TypeError, "either"),
        (["/Product"], "resolution", {"value": (8.5, 8)}, ValueError, "found 8.5"),
        (["/Product"], "resolution", {"value": (2**31, 8)}, ValueError, "found 2147483648"),
        (["/Product"], "resolution", {"value": 8}, ValueError, "vec2i"),
        (["/Room/flag"], "doubleSided", {"value": 2}, ValueError, "found 2"),
        (["/Room/flag"], "points", {"value": [(1, 2), (3, 4), (5, 6)]}, ValueError, r"shape \(3, 2\)"),
        (["/Room/flag"], "points", {"value": [(1, 2, 3), (3, 4)]}, TypeError, "numbers"),
        (CUBES, "visibility", {"each": ["invisible", "visible"]}, ValueError, "'inherited' .* found 'visible'"),
        (CUBES, "visibility", {"value": False}, TypeError, "text .* one token"),
        (CUBES, "visibility", {"value": ["invisible", "inherited"]}, TypeError, "pass each="),
        (CUBES, "purpose", {"value": "a\0"}, ValueError, "NUL"),
        (CUBES, "material:binding", {"value": "Paint"}, ValueError, "absolute path"),
        (CUBES, "xformOp:translate", {"value": (1, 2, 3)}, ValueError, "omni:xform"),
        (["/Room/box", "/Room/bxo"], "size", {"value": 1}, ValueError, "missing, the first of them '/Room/bxo'"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(paths, attribute, options, error, said, room, stage):
    before = numbers(stage, paths, attribute)
    with pytest.raises(error, match=said):
        room.set(paths, attribute, **options)
    room.commit()
    assert numbers(stage, paths, attribute) == before


def test_prims_that_hold_different_types_are_refused(room):
    room.set(CUBES[:1], "mine", 1)
    room.set(CUBES[1:], "mine", 1.0)
    room.commit()
    with pytest.raises(TypeError, match="one float32 and as one int32"):
        room.set(CUBES, "mine", 1)


def test_a_misspelled_attribute_is_refused(room):
    with pytest.raises(ValueError, match="Did you mean 'focalLength'"):
        room.set(CAMERAS, "focallength", 1.0)


def test_a_value_on_a_gpu_is_refused(gpu, doubles):
    with (
        doubles.ovstage.Stage("scene") as stage,
        StageWriter(stage, gpu) as writer,
        pytest.raises(TypeError, match="GPU"),
    ):
        writer.set(["/a"], "size", each=wp.empty(1, float, gpu))


def test_set_finds_the_attribute_types_of_an_unsealed_clone(room, stage):
    stage.clone("/Room", ["/Copy"], room.ordinal)
    stage.clone("/Color", ["/Depth"], room.ordinal)
    room.set(["/Copy/box"], "size", 5)
    room.set(["/Copy/left"], "clippingRange", (1, 2))
    room.set(["/Copy/flag"], "faceVertexCounts", [3, 3])
    room.set(["/Copy/sky"], "inputs:texture:file", "dusk.hdr")
    with pytest.raises(TypeError, match="sourceName"):
        room.set(["/Depth"], "sourceName", 5)
    room.set(["/Depth"], "sourceName", "Depth")
    with pytest.raises(TypeError, match="numbers or bools for 'size', which is one float64"):
        room.set(["/Copy/box"], "size", "large")
    with pytest.raises(TypeError, match="focalLength"):
        room.set(["/Copy/left"], "focalLength", "long")
    room.commit()
    assert numbers(stage, ["/Copy/box", "/Room/box"], "size") == [[5], [2]]
    assert numbers(stage, ["/Copy/left"], "clippingRange") == [[1, 2]]
    assert numbers(stage, ["/Copy/flag"], "faceVertexCounts") == [[3, 3]]
    assert texts(stage, ["/Copy/sky"], "inputs:texture:file") == [["dusk.hdr"] * 2]
    assert bytes(numbers(stage, ["/Depth"], "sourceName")[0]) == b"Depth"


def test_host_and_device_writes_of_one_frame_keep_their_order(room, stage, device):
    binding, values = room.bind(CAMERAS, "focalLength", float), np.float32([8])
    room.set(CAMERAS, "focalLength", 1)
    write_attribute_from_warp(binding, wp.full(2, 2.0), device, wait=False)
    room.set(CAMERAS[1:], "focalLength", each=values)
    values[:] = -1  # set has copied the values, so the caller may change them
    room.commit()
    assert numbers(stage, CAMERAS, "focalLength") == [[2], [8]]


def test_repeated_sets_make_no_query_or_read_and_wait_for_no_write(room, stage, mocker):
    import ovstage

    names = ["focalLength", "fStop", "focusDistance", "horizontalAperture", "verticalAperture"]
    spies = [mocker.spy(stage, name) for name in ("query_from_path_list", "read_attributes", "write_attribute")]
    wait = mocker.spy(ovstage.Operation, "wait")
    for frame in range(2):
        mocker.resetall()
        for name in names:
            room.set(CAMERAS, name, each=[frame, 2])
        waited = [call.args[0] for call in wait.call_args_list]
        assert not any(write in waited for write in spies[2].spy_return_list[-5:])
        room.commit(wait=False)
    assert [spy.call_count for spy in spies] == [0, 0, 5]


def test_nothing_is_read_while_a_write_is_queued(room, stage, device, mocker):
    """On a machine with many cores, such a read makes the write fail."""
    import ovstage

    write, read, queued = mocker.spy(stage, "write_attribute"), stage.read_attributes, []

    def noting(*arguments, **options):
        if write.called:
            queued.append(stage.wait_op_raw(write.spy_return.op_id, 0) == ovstage.ErrorCode.TIMEOUT)
        return read(*arguments, **options)

    mocker.patch.object(stage, "read_attributes", noting)
    for ask in (
        lambda: room.set(CAMERAS, "exposure", 1),
        lambda: room.bind(CAMERAS, "clippingRange", wp.vec2f, must_exist=True),
        lambda: read_attribute(stage, CAMERAS, "projection", device),
    ):
        room.set(["/Room/flag"], "points", np.zeros((2_000_000, 3), np.float32))
        ask()
    assert queued and not any(queued)


def test_first_writes_of_five_attributes_to_many_cameras_all_succeed(room, stage):
    cameras = [f"/Camera{index}" for index in range(1024)]
    names = ["focalLength", "fStop", "focusDistance", "exposure", "horizontalAperture"]
    stage.clone(CAMERAS[0], cameras, room.ordinal)
    room.commit()
    for value, name in enumerate(names):
        room.set(cameras, name, value)
    room.commit()
    assert [numbers(stage, cameras[-1:], name) for name in names] == [[[value]] for value in range(5)]


def test_a_write_interrupted_by_ctrl_c_finishes_before_its_memory_is_freed(room, stage, mocker):
    import ovstage

    write, lost = stage.write_attribute, []

    def interrupted(*arguments, **options):
        lost.append(write(*arguments, **options))
        raise KeyboardInterrupt

    mocker.patch.object(stage, "write_attribute", interrupted)
    with pytest.raises(KeyboardInterrupt):
        room.set(["/Room/flag"], "points", np.zeros((2_000_000, 3), np.float32))
    assert stage.wait_op_raw(lost[0].op_id, 0) == ovstage.ErrorCode.OK
    lost[0].wait()


def test_many_subsets_and_many_sets_hold_few_handles(room, stage, mocker):
    paths = [f"/Copy{index}" for index in range(300)]
    stage.clone("/Room/box", paths, room.ordinal)
    room.commit()
    made, released = mocker.spy(stage, "query_from_path_list"), mocker.spy(stage, "release_query")
    for index, path in enumerate(paths):
        room.set([path], "size", index)
    assert made.call_count - released.call_count == 32
    room.commit()
    room.close()
    assert made.call_count == released.call_count
    assert numbers(stage, paths, "size") == [[index] for index in range(300)]
    with pytest.raises(ClosedError):
        room.set(paths, "size", 1)


@pytest.mark.parametrize("path", ["/Ball", "/Ball/Tag"])
def test_a_removed_prim_does_not_come_back(path, room, stage):
    remove = add_ball(stage, room)
    room.set([path], "purpose", "render")
    room.commit()
    remove()
    with pytest.raises(ValueError, match=f"'{path}'"):
        room.set([path], "purpose", "guide")


def test_set_follows_an_attribute_that_was_recreated_with_another_type(room, stage):
    import ovstage

    room.set(CUBES, "mine", 1)
    room.commit()
    with (
        ovstage.PathDictionary(stage) as dictionary,
        dictionary.create_path_list_from_strings(CUBES) as paths,
        stage.query_from_path_list(paths) as query,
    ):
        stage.delete_attributes(query, ["mine"], room.ordinal).wait()
        stage.write_attribute(query, "mine", room.ordinal, np.zeros(2), is_array=False).wait()
    room.commit()
    room.set(CUBES, "mine", 2)
    room.commit()
    assert numbers(stage, CUBES, "mine") == [[2], [2]]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (lambda: wp.vec3h(1.0, 0.5, 0.0), wp.vec3h, [1, 0.5, 0]),
        (lambda: [wp.quath(0.0, 0.0, 0.5, 1.0)], [wp.vec4h], [0, 0, 0.5, 1]),
        ([wp.vec4d(0.1)] * 4, [wp.vec4d], [0.1] * 16),
        (wp.mat44d(*range(16)), wp.mat44d, list(range(16))),
        (wp.mat33f(*range(9)), wp.mat33f, list(range(9))),
        ((np.float64(0.1), np.float64(0.2)), wp.vec2d, [0.1, 0.2]),
    ],
)
def test_a_new_attribute_has_the_type_and_the_numbers_of_its_value(value, dtype, expected, room, stage, device):
    # Float16 values can be made only once Warp is initialized.
    room.set(["/Room/box"], "mine", value() if callable(value) else value)
    room.commit()
    found = read_attribute(stage, ["/Room/box"], "mine", device)
    assert ([found[0].dtype] if isinstance(found, list) else found.dtype) == dtype
    assert found[0 if isinstance(found, list) else slice(1)].numpy().ravel().tolist() == expected


@needs("pxr")
def test_usds_own_values_keep_their_type(room, stage, device):
    from pxr import Gf, Vt

    room.set(["/Room/box"], "weights", Vt.FloatArray([1, 2, 3]))
    room.set(["/Room/box"], "centre", Gf.Vec3d(0.1, 0.2, 0.3))
    room.commit()
    weights, centre = (read_attribute(stage, ["/Room/box"], name, device) for name in ("weights", "centre"))
    assert (weights[0].numpy().tolist(), centre.numpy().tolist()) == ([1, 2, 3], [[0.1, 0.2, 0.3]])


def test_bytes_and_empty_arrays_reach_an_unsealed_clone_and_ids_with_no_text_are_not_read(writer, stage, device):
    primvars = 'uchar[] primvars:mask = [1]\nfloat3[] primvars:speed = [(1, 1, 1)]\ntoken[] primvars:names = ["a"]'
    load(stage, writer, f'#usda 1.0\ndef Mesh "M" {{\n{primvars}\n}}')
    stage.clone("/M", ["/N"], writer.ordinal)
    writer.set(["/N"], "primvars:speed", [])
    writer.set(["/N"], "primvars:mask", [1, 0, 1, 1, 0])
    writer.commit()
    assert [numbers(stage, ["/N"], f"primvars:{name}") for name in ("speed", "mask")] == [[[]], [[1, 0, 1, 1, 0]]]
    with pytest.raises(RuntimeError, match="no text for the ids"):
        read_attribute(stage, ["/M"], "primvars:names", device)
