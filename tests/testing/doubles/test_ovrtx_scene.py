"""The ovrtx double's names and settings, and its calls on its own scene."""

import dataclasses
import importlib.metadata
import inspect
import sys

import numpy as np
import pytest
import warp as wp

from ovrtx_device import stream_handle
from ovrtx_device.testing import NotModelledError, SimulationError, ovrtx_doubles
from tests.testing.doubles.ovrtx_support import BALLS, PRODUCT, make_renderer, matrices, scene, simulated_renderer


@pytest.fixture
def doubles():
    with ovrtx_doubles("0.6") as doubles:
        yield doubles


@pytest.fixture
def renderer(doubles):
    return make_renderer(doubles)


def installed_version():
    return next((found.version for found in importlib.metadata.distributions(name="ovrtx")), None)


@pytest.mark.parametrize(("asked", "said"), [("0.4", "0.4.0"), ("0.7", "0.7.0"), ("0.5.1.385782", "0.5.1.385782")])
def test_the_release_is_in_the_metadata_during_the_block(asked, said):
    before, finders = installed_version(), list(sys.meta_path)
    with ovrtx_doubles(asked) as doubles:
        assert importlib.metadata.version("ovrtx") == doubles.ovrtx.__version__ == said
        assert importlib.metadata.version("numpy") == np.__version__
        assert not hasattr(doubles.ovrtx, "__file__")
    assert (installed_version(), sys.meta_path) == (before, finders)


def test_the_config_has_ovrtxs_fields_and_the_renderer_keeps_a_copy(doubles):
    ovrtx = doubles.ovrtx
    config = ovrtx.RendererConfig(True, texture_streaming_mode=ovrtx.TextureStreamingMode.SYNCHRONOUS)
    assert {name for name, value in dataclasses.asdict(config).items() if value} == {
        "sync_mode",
        "texture_streaming_mode",
    }
    config.log_level = "error"
    renderer = ovrtx.Renderer(config=config)
    config.log_level = "info"
    assert (renderer.config.log_level, renderer.config.read_gpu_transforms) == ("error", None)
    with pytest.raises(TypeError, match="active_gpus"):
        ovrtx.RendererConfig(active_gpus="1")
    for wrong, said in [
        ({"active_cuda_gpus": 1}, "a string such as '1'"),
        ({"sync_mode": "1"}, "sync_mode to be a bool"),
    ]:
        with pytest.raises(TypeError, match=said):
            ovrtx.Renderer(ovrtx.RendererConfig(**wrong))


def test_blocking_and_asynchronous_calls_have_the_same_signature(doubles):
    kind = doubles.ovrtx.Renderer
    twins = [name for name in dir(kind) if name.endswith("_async")]
    assert len(twins) > 20
    for name in twins:
        assert inspect.signature(getattr(kind, name)) == inspect.signature(getattr(kind, name.removesuffix("_async")))


def test_open_usd_takes_ovrtxs_keywords_and_is_recorded_under_them(doubles, renderer, tmp_path):
    (file := tmp_path / "scene.usda").write_text(scene("LdrColor"), "utf-8-sig")
    renderer.open_usd(usd_file_path=file)
    renderer.open_usd_from_string(root_layer_content=scene())
    assert doubles.calls("Renderer.open_usd")[0].arguments == {"usd_file_path": file}
    assert doubles.calls("Renderer.open_usd_from_string")[-1].arguments["root_layer_content"] == scene()
    with pytest.raises(ValueError, match="empty"):
        renderer.open_usd_from_string(" \n")


@pytest.mark.parametrize(("version", "is_typed"), [("0.6", False), ("0.7", True)])
def test_handles_are_typed_from_0_7(version, is_typed):
    with ovrtx_doubles(version) as doubles:
        renderer = make_renderer(doubles)
        binding = renderer.bind_attribute(BALLS, "radius", "float64")
        reference = renderer.add_usd_reference_from_string(scene(), "/More")
        for handle in (binding.handle, reference):
            assert (hasattr(handle, "raw_id"), isinstance(handle, int)) == (is_typed, not is_typed)
        assert hasattr(doubles.ovrtx, "UsdHandle") == is_typed
        renderer.remove_usd(reference)
        binding.unbind()


def test_each_call_on_the_scene_warns_once_at_its_line_and_a_step_does_not(doubles):
    with pytest.warns(DeprecationWarning, match=r".* is deprecated in ovrtx 0\.4\.") as warned:
        renderer = make_renderer(doubles, suppress_deprecation_warnings=None)
        binding = renderer.bind_attribute(BALLS, "omni:xform", "float64", (4, 4))
        binding.write(matrices(1))
        binding.map().unmap()
        binding.unbind()
        renderer.step({PRODUCT}, 0.1)
    calls = ["Renderer.open_usd_from_string", "Renderer.bind_attribute", "AttributeBinding.write"]
    calls += ["AttributeBinding.map", "AttributeMapping.unmap", "AttributeBinding.unbind"]
    assert [str(warning.message).split()[0] for warning in warned] == calls
    assert {warning.filename for warning in warned[1:]} == {__file__}


@pytest.mark.parametrize("attribute", ["omni:xfrom", "mas", "point", "primvars:displayColour", "inputs:tint"])
def test_a_missing_attribute_is_skipped_or_refused_or_created(attribute, doubles, renderer):
    modes, values = doubles.ovrtx.PrimMode, np.ones(2, np.float32)
    renderer.write_attribute(BALLS, attribute, values)
    with pytest.raises(KeyError):
        doubles.committed(BALLS[0], attribute)
    with pytest.raises(RuntimeError, match=f"/World/A has no attribute '{attribute}'"):
        renderer.bind_attribute(BALLS, attribute, "float32", prim_mode=modes.MUST_EXIST)
    renderer.write_attribute(BALLS, attribute, values, prim_mode=modes.CREATE_NEW)
    renderer.write_attribute(BALLS, attribute, 2 * values, prim_mode=modes.MUST_EXIST)
    assert doubles.committed(BALLS[1], attribute) == 2


def test_an_authored_attribute_exists_only_on_its_own_prim(doubles, renderer):
    renderer.write_attribute(BALLS, "mass", np.float32([3, 4]))
    assert doubles.committed(BALLS[0], "mass") == 3
    with pytest.raises(KeyError):
        doubles.committed(BALLS[1], "mass")


@pytest.mark.parametrize(
    ("prim", "attribute"),
    [
        ('def Camera "C" {}', "focalLength"),
        ('def Mesh "C" {}', "primvars:displayColor"),
        ('def Shader "C" {}', "inputs:tint"),
        ('def Xform "C" (prepend references = @robot.usd@) {}', "anything"),
        ('def Xform "C" (prepend apiSchemas = ["PhysicsMassAPI"]) {}', "physics:mass"),
        ('def OmniLidar "C" {}', "omni:sensor:tickRate"),
    ],
)
def test_an_attribute_that_a_schema_or_reference_could_supply_is_writable(prim, attribute, doubles):
    renderer = make_renderer(doubles, scene(extra=prim))
    renderer.write_attribute(["/World/C"], attribute, np.float32([5]), prim_mode=doubles.ovrtx.PrimMode.MUST_EXIST)
    assert doubles.committed("/World/C", attribute) == 5
    with pytest.raises(RuntimeError, match="no attribute"):  # one prim's references do not affect its siblings
        renderer.write_attribute(BALLS, "anything", np.float32([5, 5]), prim_mode=doubles.ovrtx.PrimMode.MUST_EXIST)


def test_a_clone_has_the_prims_attributes_and_values_of_its_source(doubles, renderer):
    must_exist = doubles.ovrtx.PrimMode.MUST_EXIST
    renderer.write_attribute(BALLS, "made", np.float32([1, 2]), prim_mode=doubles.ovrtx.PrimMode.CREATE_NEW)
    renderer.clone_usd("/World", ["/One", "/Two"])
    renderer.write_attribute(["/Two/B"], "made", np.float32([7]), prim_mode=must_exist)
    renderer.write_attribute(["/One/A"], "mass", np.float32([7]), prim_mode=must_exist)
    assert renderer.read_attribute("made", ["/World/B", "/One/B", "/Two/B"]).tolist() == [2, 2, 7]
    for source, targets, error in [("/World", ["/One"], RuntimeError), ("/No", ["/X"], RuntimeError)]:
        with pytest.raises(error, match="prim"):
            renderer.clone_usd(source, targets)
    with pytest.raises(ValueError, match="at least one"):
        renderer.clone_usd("/World", [])


def test_opening_a_new_scene_clears_the_written_values(renderer):
    renderer.write_attribute(BALLS, "omni:xform", matrices(1))
    renderer.open_usd_from_string(scene())
    with pytest.raises(RuntimeError, match="Nothing has written"):
        renderer.read_attribute("omni:xform", BALLS)
    renderer.reset_stage()
    with pytest.raises(RuntimeError, match="no render product"):
        renderer.step({PRODUCT}, 0.1)


def test_tokens_and_paths_are_written_as_text(doubles, renderer):
    ovrtx = doubles.ovrtx
    renderer.write_attribute(BALLS, "visibility", ["invisible", "inherited"])
    renderer.write_array_attribute([PRODUCT], "camera", [BALLS])
    binding = renderer.bind_attribute(BALLS, "purpose", dtype="token")
    binding.write(["guide", "proxy"], dirty_bits=b"\x02")
    assert [doubles.committed(path, "visibility") for path in BALLS] == ["invisible", "inherited"]
    assert doubles.committed(PRODUCT, "camera").tolist() == BALLS
    assert (doubles.committed(BALLS[1], "purpose"), binding.semantic) == ("proxy", ovrtx.Semantic.TOKEN_STRING)
    for call, error, said in [
        (lambda: binding.write(["a", "b"], data_access=ovrtx.DataAccess.ASYNC), ValueError, "SYNC"),
        (lambda: binding.write(np.zeros(2)), TypeError, "list of strings"),
        (lambda: binding.write(["a"]), RuntimeError, "2 prims"),
        (binding.map, RuntimeError, "cannot be mapped"),
        (lambda: renderer.bind_attribute(BALLS, "camera", "path"), ValueError, "array attribute"),
    ]:
        with pytest.raises(error, match=said):
            call()
    binding.unbind()


def test_flat_rows_are_refused_with_a_matrix_semantic_and_accepted_with_a_shape(doubles, renderer):
    semantics = doubles.ovrtx.Semantic
    shaped = renderer.bind_attribute(BALLS, "omni:xform", "float64", (4, 4))
    shaped.write(matrices(1).reshape(2, 16))
    for semantic in (semantics.XFORM_MAT4x4, semantics.MATRIX):
        binding = renderer.bind_attribute(BALLS, "omni:xform", semantic=semantic)
        with pytest.raises(ValueError, match=r"shape \(4, 4\) for .* found shape \(2, 16\)"):
            binding.write(matrices(2).reshape(2, 16))
        binding.unbind()
    assert doubles.committed(BALLS[0], "omni:xform").tolist() == matrices(1)[0].tolist()
    renderer.write_attribute(BALLS, "mass", np.ones((2, 3, 3)), semantic=semantics.MATRIX)
    assert doubles.committed(BALLS[0], "mass").shape == (3, 3)
    shaped.unbind()


def test_the_matrix_semantic_is_refused_before_0_6():
    with ovrtx_doubles("0.5") as doubles, pytest.raises(ValueError, match=r"0\.6"):
        make_renderer(doubles).bind_attribute(BALLS, "omni:xform", semantic=doubles.ovrtx.Semantic.MATRIX)


def test_a_binding_with_lanes_can_be_mapped_but_takes_no_tensor_without_them(doubles, renderer):
    binding = renderer.bind_attribute(BALLS, "omni:xform", doubles.ovrtx.DLDataType(code=2, bits=64, lanes=16))
    assert (binding.shape, binding.dtype.code.value, binding.dtype.lanes) == (None, 2, 16)
    with pytest.raises(ValueError, match="16 lanes"):
        binding.write(matrices(1).reshape(2, 16))
    with binding.map() as mapping:
        assert (mapping.shape, mapping.ndim, mapping.dtype.lanes, mapping.device.device_type) == ((2, 16), 2, 1, 1)
        np.from_dlpack(mapping)[:] = 3
    assert doubles.committed(BALLS[1], "omni:xform").tolist() == [3] * 16
    binding.unbind()


def test_writes_accept_read_only_boolean_and_empty_arrays(doubles, renderer):
    frozen = matrices(2)
    frozen.flags.writeable = False
    renderer.write_attribute(BALLS[:1], "omni:xform", np.eye(4)[None])
    assert doubles.committed(BALLS[0], "omni:xform").tolist() == np.eye(4).tolist()
    renderer.write_attribute(BALLS, "omni:xform", frozen)
    renderer.write_attribute(BALLS, "omni:resetXformStack", np.array([False, True]))
    renderer.write_array_attribute(BALLS, "points", (np.ones((2, 3), np.float32), np.ones((0, 3), np.float32)))
    assert doubles.committed(BALLS[1], "omni:xform")[0, 0] == 2
    assert doubles.committed(BALLS[1], "omni:resetXformStack").item() is True
    assert [doubles.committed(path, "points").shape for path in BALLS] == [(2, 3), (0, 3)]


@pytest.mark.parametrize(
    ("call", "error", "said"),
    [
        (lambda r: r.write_attribute(BALLS, "radius", np.ones(4)[::2]), RuntimeError, "not contiguous"),
        (lambda r: r.write_attribute(BALLS, "radius", np.ones(3)), RuntimeError, "for 2 prims"),
        (lambda r: r.write_attribute(BALLS, "radius", np.ones(2), dirty_bits=b""), RuntimeError, "dirty_bits"),
        (lambda r: r.write_attribute([], "radius", np.ones(0)), ValueError, "prim paths"),
        (lambda r: r.write_attribute(BALLS, "radius", (1.0, 2.0)), TypeError, "__dlpack__"),
        (lambda r: r.write_array_attribute(BALLS, "points", np.ones((2, 3))), TypeError, "a list"),
        (lambda r: r.write_array_attribute(BALLS, "ids", [np.ones(1), np.ones(1, "i4")]), ValueError, "float64"),
        (lambda r: r.bind_attribute(BALLS, "radius", "real"), ValueError, "found 'real'"),
        (lambda r: r.read_attribute("mass", BALLS[:1], dest=np.ones(2)), RuntimeError, "dest"),
        (lambda r: r.set_selection_outline_group_strings(BALLS, [1]), ValueError, "each of the 2"),
        (lambda r: r.set_selection_outline_group_strings(BALLS, 256), ValueError, "0 to 255"),
        (lambda r: r.query_prims(), NotModelledError, "query_prims"),
        (lambda r: r.step({"ovrtx_debug_dump_stage"}, 0), NotModelledError, "dump of its scene"),
    ],
)
def test_bad_input_is_refused(call, error, said, renderer):
    renderer.write_attribute(BALLS[:1], "mass", np.ones(1))
    with pytest.raises(error, match=said):
        call(renderer)


def one_off_write(renderer, source, stream):
    renderer.write_attribute(BALLS, "omni:xform", source, data_access=renderer.DataAccess.ASYNC, cuda_stream=stream)


def one_off_mapping(renderer, source, stream):
    mapping = renderer.map_attribute(BALLS, "omni:xform", "float64", (4, 4), device=renderer.Device.CUDA, device_id=1)
    wp.copy(wp.from_dlpack(mapping.tensor, dtype=wp.mat44d), source)
    renderer.unmap_attribute(mapping, stream=stream)


@pytest.mark.parametrize("write", [one_off_write, one_off_mapping])
def test_a_write_with_no_binding_needs_its_fence(write):
    def run(fence):
        with simulated_renderer() as (doubles, renderer):
            source = wp.full(2, wp.mat44d(4.0), dtype=wp.mat44d)
            try:
                write(renderer, source, fence(source.device))
            finally:
                renderer.destroy()
                wp.synchronize_device()
        return doubles.committed(BALLS[1], "omni:xform")[3, 3]

    assert run(stream_handle) == 4
    with pytest.raises(SimulationError, match=r"^Race"):
        run(lambda device: None)


def test_a_read_into_a_gpu_array_is_ordered_on_its_stream_both_ways():
    def run(fence, *, waits=True):
        with simulated_renderer() as (_, renderer):
            renderer.write_attribute(BALLS, "omni:xform", matrices(6))
            dest, copy = wp.zeros(2, dtype=wp.mat44d), wp.zeros(2, dtype=wp.mat44d)
            operation = renderer.read_attribute_async("omni:xform", BALLS, dest=dest, cuda_stream=fence(dest.device))
            try:
                assert not waits or operation.wait().fetch() is dest
                wp.copy(copy, dest)
            finally:
                operation.wait().fetch()
                wp.synchronize_device()
            return copy.numpy().tolist()

    assert run(stream_handle) == matrices(6).tolist()
    with pytest.raises(SimulationError, match=r"(?s)^Race.*ovrtx's read"):
        run(lambda device: None)
    with pytest.raises(SimulationError, match=r"(?s)^Race.*Wait for the read"):
        run(stream_handle, waits=False)


def test_removing_a_prim_deletes_its_values(renderer):
    layer = '#usda 1.0\n(\n defaultPrim = "A"\n)\ndef Sphere "A" {\n}'
    reference = renderer.add_usd_reference_from_string(layer, "/A")
    renderer.write_attribute(["/A", BALLS[0]], "radius", np.array([2.0, 3.0]))
    renderer.remove_usd(reference)
    renderer.add_usd_reference_from_string(layer, "/A")
    with pytest.raises(RuntimeError, match="Nothing has written radius of /A"):
        renderer.read_attribute("radius", ["/A"])
    assert renderer.read_attribute("radius", BALLS[:1]).tolist() == [3.0]


def test_two_prims_and_their_clones_may_hold_one_attribute_in_different_shapes(renderer):
    for path, width in zip(BALLS, (4, 2), strict=True):
        renderer.write_attribute([path], "v", np.ones((1, width)), prim_mode=renderer.PrimMode.CREATE_NEW)
    renderer.clone_usd(BALLS[0], ["/Clone"])
    assert [renderer.read_attribute("v", [path]).shape for path in (*BALLS, "/Clone")] == [(1, 4), (1, 2), (1, 4)]
