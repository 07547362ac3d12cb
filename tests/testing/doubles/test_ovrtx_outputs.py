"""What a step of the ovrtx double returns, in each release."""

import dataclasses
import weakref

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_render_var_for_warp_reads, resolve_device, stream_handle
from ovrtx_device.testing import SimulationError, ovrtx_doubles
from tests.testing.doubles.ovrtx_support import PRODUCT, make_renderer, render_vars, scene, simulated_renderer

CLOUD = {"Coordinates": np.float32([[1, 2], [3, 4], [5, 6]]), "Counts": np.int32([2]), "params": {"frameId": 7}}


def contents_of(source, version="0.6", **options):
    """An output's tensors and its params."""
    with ovrtx_doubles(version, **options) as doubles:
        result = make_renderer(doubles, scene(source)).step({PRODUCT}, 0.1)
        (render_var,) = render_vars(result).values()
        with render_var.map() as mapped:
            return [{name: np.from_dlpack(part[name]).copy() for name in part} for part in (mapped, mapped.params)]


def tensors_of(source, version="0.6", **options):
    return contents_of(source, version, **options)[0]


def layout(arrays):
    return {name: (array.dtype.name, *array.shape) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("source", "dtype", "channels"),
    [
        ("DiffuseAlbedoSD", np.uint8, 4),
        ("DiffuseAlbedo", np.uint8, 4),
        ("HdrColor", np.float16, 4),
        ("EmissionAndForegroundMask", np.float16, 4),
        ("DisocclusionMask", np.float16, 1),
        ("XRDepth", np.float32, 1),
        ("Motion2dDilated", np.float32, 2),
        ("Motion2dXYZ", np.float32, 4),
        ("DepthSD", np.float32, 1),
        ("NormalSD", np.float32, 4),
        ("TargetMotionSD", np.float32, 4),
        ("Camera3dPositionSD", np.float32, 4),
        ("SemanticSegmentation", np.uint32, 1),
        ("StableIdSegmentation", np.uint32, 4),
        ("PtReflections", np.float16, 4),
        ("E<RD>.*L", np.float16, 4),
        ("LdrColor2", np.uint32, 1),
        ("MyOwnPass", np.uint32, 1),
    ],
)
def test_each_image_has_ovrtxs_format(source, dtype, channels):
    [(name, image)] = tensors_of(source).items()
    assert (name, image.dtype, image.shape, image.max(), image.min()) == (source, dtype, (2, 3, channels), 1, 1)


def test_an_id_map_is_bytes_until_0_7_and_named_tensors_from_then():
    assert {name: data.tobytes() for name, data in tensors_of("SemanticIdMap").items()} == {"SemanticIdMap": bytes(4)}
    assert tensors_of("SemanticIdMap", pixels=lambda *_: b"abcd")["SemanticIdMap"].tobytes() == b"abcd"
    assert tensors_of("SemanticIdMap", pixels=lambda *_: 9)["SemanticIdMap"].tobytes() == bytes(4)
    shapes = {name: data.shape for name, data in tensors_of("SemanticIdMap", "0.7").items()}
    assert shapes == {"id": (0, 4), "label_offsets": (1,), "label_data": (0,)}


def test_semantic_boxes_have_ids_of_four_words_and_a_count():
    assert layout(tensors_of("SemanticBoundingBox2DTight", "0.7")) == {
        "id": ("uint32", 0, 4),
        "semantic_id": ("uint32", 0, 4),
        "valid_count": ("uint32", 1),
        "extent": ("int32", 0, 2, 2),
    }


@pytest.mark.parametrize(
    ("source", "size"), [("BoundingBox3DSD", 0), ("SemanticBoundingBox3D", 4), ("InstanceIdTokenMapSD", 24)]
)
def test_an_empty_table_keeps_its_count_or_its_header_before_0_7(source, size):
    assert tensors_of(source)[source].tobytes() == bytes(size)


@pytest.mark.parametrize(
    ("source", "tensors", "params"),
    [
        ("PointCloud", {"Flags": ("uint8", 0), "Coordinates": ("float32", 3, 0)}, {}),
        ("SignalWays", {"Amplitudes": ("float32", 0)}, {"numSignalWays": "uint32", "sampleDurationUs": "float32"}),
        ("Contributions", {"Valid": ("uint32", 0), "HitPosWorld": ("float32", 0, 3)}, {"raysPerTx": "uint32"}),
        ("InstanceIdTokenMapSD", {"prim_token": ("uint64", 0)}, {"min_instance_id": "uint32"}),
    ],
)
def test_an_output_with_no_rows_has_its_named_tensors_and_params(source, tensors, params):
    found, found_params = contents_of(source, "0.7")
    assert layout(found).items() >= tensors.items()
    assert layout(found_params).items() >= {name: (dtype, 1) for name, dtype in params.items()}.items()


def test_camera_params_are_one_record_until_0_7_and_only_params_from_then():
    packed = tensors_of("CameraParams")["CameraParams"].tobytes()
    assert (len(packed), packed[132:140], packed[148:156]) == (260, np.uint32([3, 2]).tobytes(), b"pinhole\0")
    tensors, params = contents_of("CameraParams", "0.7")
    assert (tensors, len(params), params["camera_model"].tobytes()) == ({}, 23, b"pinhole")
    assert (params["render_product_resolution"].tolist(), params["view_matrix"].shape) == ([3, 2], (4, 4))


@pytest.mark.parametrize("source", ["LdrColour", "ldrcolor", "DistanceToImagePlane"])
def test_a_mistyped_source_is_left_out_or_from_0_7_fails(source):
    with ovrtx_doubles("0.6") as doubles:
        result = make_renderer(doubles, scene(source, "HdrColor")).step({PRODUCT}, 0.1)
        assert list(render_vars(result)) == [f"{PRODUCT}/Var1"]
    with ovrtx_doubles("0.7") as doubles:
        result = make_renderer(doubles, scene(source, "HdrColor")).step({PRODUCT}, 0.1)
        failed, drawn = render_vars(result).values()
        assert (failed.status.name, drawn.status.name, drawn.error_message) == ("FAILURE", "COMPLETED", "")
        with pytest.raises(RuntimeError, match=f"'{source}'. Did you mean '(LdrColor|DistanceToImagePlaneSD)'"):
            failed.map()


@pytest.mark.parametrize(("version", "by_name"), [("0.6", False), ("0.7", True)])
def test_a_render_var_is_found_by_its_prims_name_from_0_7(version, by_name):
    with ovrtx_doubles(version) as doubles:
        found = render_vars(make_renderer(doubles).step({PRODUCT}, 0.1))
    assert ("Var0" in found, found.get("Var0") is found[f"{PRODUCT}/Var0"]) == (by_name, by_name)
    assert (list(found), "LdrColor" in found) == ([f"{PRODUCT}/Var0"], False)


def test_an_output_with_several_tensors_is_read_by_name():
    with simulated_renderer(usda=scene("PointCloud"), pixels=lambda *_: CLOUD) as (doubles, renderer):
        device, result = resolve_device("cuda:1"), renderer.step({PRODUCT}, 0.1)
        (cloud,), copy = render_vars(result).values(), wp.zeros((3, 2), dtype=float)
        with map_render_var_for_warp_reads(cloud, device, tensor="Coordinates") as coordinates:
            wp.copy(copy, coordinates)
        with cloud.map(device=doubles.ovrtx.Device.CUDA, sync_stream=stream_handle(device)) as mapped:
            assert (list(mapped), len(mapped), "Counts" in mapped) == (["Coordinates", "Counts"], 2, True)
            assert (mapped["Counts"].device.device_id, mapped["Counts"].dtype.bits) == (1, 32)
            assert int(np.from_dlpack(mapped.params["frameId"])) == 7
            with pytest.raises(RuntimeError, match="take one by name"):
                wp.from_dlpack(mapped)
            with pytest.raises(KeyError, match="Coordinates"):
                mapped["Points"]
        with pytest.raises(RuntimeError, match="unmapped"):
            mapped["Counts"]
        wp.synchronize_device(device)
        assert copy.numpy().tolist() == CLOUD["Coordinates"].tolist()


def test_unmapping_without_a_fence_races_with_a_read_of_a_named_tensor():
    with (
        pytest.raises(SimulationError, match=r"(?s)^Race.*ovrtx's reuse"),
        simulated_renderer(usda=scene("PointCloud"), pixels=lambda *_: CLOUD) as (doubles, renderer),
    ):
        result, copy = renderer.step({PRODUCT}, 0.1), wp.zeros(1, dtype=int)
        (cloud,) = render_vars(result).values()
        with cloud.map(doubles.ovrtx.Device.CUDA, stream_handle(copy.device)) as mapped:
            wp.copy(copy, wp.from_dlpack(mapped["Counts"]))
        del mapped


def test_empty_tensors_can_be_mapped_on_a_gpu():
    with simulated_renderer("0.7", scene("StableIdMap")) as (doubles, renderer):
        result = renderer.step({PRODUCT}, 0.1)
        with render_vars(result)["Var0"].map(device=doubles.ovrtx.Device.CUDA) as mapped:
            assert wp.from_dlpack(mapped["id"]).shape == (0, 4)


@pytest.mark.parametrize(("device", "library"), [("CPU", np), ("CUDA", wp)])
def test_a_view_keeps_its_mapping_alive(device, library):
    with simulated_renderer() as (doubles, renderer):
        result = renderer.step({PRODUCT}, 0.1)
        with render_vars(result)[f"{PRODUCT}/Var0"].map(doubles.ovrtx.Device[device]) as mapped:
            view, alive = library.from_dlpack(mapped), weakref.ref(mapped)
        del mapped
        assert alive() is not None
        del view
        assert alive() is None


def test_a_mapped_image_is_read_only_to_numpy_and_is_never_copied():
    with ovrtx_doubles() as doubles:
        result = make_renderer(doubles).step({PRODUCT}, 0.1)
        with render_vars(result)[f"{PRODUCT}/Var0"].map() as mapped:
            assert not np.from_dlpack(mapped).flags.writeable
            assert wp.from_dlpack(mapped).ptr == mapped.data
            with pytest.raises(BufferError):
                mapped.__dlpack__(copy=True)


def test_a_product_has_no_frame_when_pixels_gives_none():
    answers = iter([5, None, 6])
    with ovrtx_doubles(pixels=lambda *_: next(answers)) as doubles:
        renderer = make_renderer(doubles)
        assert [len(renderer.step({PRODUCT}, 0.1)[PRODUCT].frames) for _ in range(3)] == [1, 0, 1]


def test_build_info_exists_from_0_6_and_identifies_the_double():
    with ovrtx_doubles("0.6.1") as doubles:
        assert dataclasses.asdict(doubles.ovrtx.get_build_info())["build_string"] == "0.6.1+double"
    with ovrtx_doubles("0.5") as doubles:
        assert not hasattr(doubles.ovrtx, "get_build_info")


def test_the_clock_runs_from_the_last_reset_and_history_can_be_cleared():
    with ovrtx_doubles("0.7") as doubles:
        renderer = make_renderer(doubles)

        def step():
            result = renderer.step({PRODUCT}, 0.5)
            (frame,) = result[PRODUCT].frames
            assert (result[PRODUCT].name, frame.end_time) == (PRODUCT, result.simulation_end_time)
            return result.simulation_start_time, result.simulation_end_time, frame.progression

        assert [step(), step()] == [(0, 0.5, 1), (0.5, 1, 2)]
        renderer.clear_history({PRODUCT})
        assert step() == (1, 1.5, 1)
        renderer.reset(time=10)
        assert step() == (10, 10.5, 1)
        for seconds in (-1, float("nan"), float("inf")):
            with pytest.raises(ValueError, match="delta_time"):
                renderer.step({PRODUCT}, seconds)
