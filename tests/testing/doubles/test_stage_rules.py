"""The calls that ovstage accepts and refuses. Unpatched ovstage runs these tests too, as the reference."""

import contextlib
import importlib

import numpy as np
import pytest
import warp as wp

from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.support import held
from tests.testing.doubles.stages import PATHS, StageRig, simulated_stage

pytestmark = pytest.mark.ovstage

SCENE = """#usda 1.0
def Xform "a" {
    def Xform "child" {}
}
def Xform "b" {
    double3 xformOp:translate = (1, 2, 3)
    uniform token[] xformOpOrder = ["xformOp:translate"]
}
"""


@contextlib.contextmanager
def stage_on(device, library):
    if library == "bare":
        with StageRig(importlib.import_module("ovstage"), wp.get_device(device)) as rig:
            yield rig
    elif device == "simulated":
        with simulated_stage() as rig:
            yield rig
    else:
        with ovrtx_doubles() as doubles, StageRig(doubles.ovstage, wp.get_device(device), doubles) as rig:
            yield rig


@pytest.fixture(
    params=[
        pytest.param(("cuda:0", "bare"), marks=pytest.mark.gpu),
        pytest.param(("cuda:0", "wrapped"), marks=pytest.mark.gpu),
        ("simulated", "wrapped"),
    ],
    ids="-".join,
)
def on_gpu(request):
    with stage_on(*request.param) as rig:
        yield rig


@pytest.fixture
def on_cpu():
    with stage_on("cpu", "bare") as rig:
        yield rig


def require_refused(operation, code):
    assert not operation.ok
    with pytest.raises(RuntimeError, match=code):
        operation.wait()


@pytest.mark.parametrize("case", ["pinned", "strided", "strided rows", "mixed", "built-in", "host with a stream"])
def test_unsupported_gpu_writes_are_refused_and_store_nothing(on_gpu, case):
    rig, host = on_gpu, np.zeros(2, np.float32)
    strided = wp.zeros(4, device=rig.device)[::2]
    wp.synchronize_device(rig.device)
    writes = {
        "pinned": lambda: rig.write(wp.zeros(2, device="cpu", pinned=True)),
        "strided": lambda: rig.fenced_write(strided),
        "strided rows": lambda: rig.fenced_write([strided, strided], is_array=True),
        "mixed": lambda: rig.fenced_write([rig.buffer, host], is_array=True),
        "built-in": lambda: rig.fenced_write(wp.zeros(2, wp.uint64, rig.device), "usd-prim-type"),
        "host with a stream": lambda: rig.fenced_write(host),
    }
    require_refused(writes[case](), "NOT_SUPPORTED")
    rig.seal()
    assert held(rig.stage, PATHS, "v") == [None, None]


@pytest.mark.parametrize("attribute", ["ragged", "usd-path"])
def test_gpu_reads_of_array_and_built_in_attributes_are_refused(on_gpu, attribute):
    on_gpu.write(np.zeros(2, np.float32), "ragged", is_array=True).wait()
    on_gpu.seal()
    with on_gpu.read(attribute, placement=on_gpu.placement()) as read:
        require_refused(read.op, "NOT_SUPPORTED")


def test_a_placement_on_a_gpu_that_is_not_there_is_refused(on_gpu):
    require_refused(on_gpu.fenced_write(on_gpu.buffer, placement=on_gpu.placement(gpu=70)), "INVALID_ARGUMENT")


@pytest.mark.parametrize("where", [pytest.param(("cuda:0", "bare"), marks=pytest.mark.gpu), ("simulated", "wrapped")])
def test_an_array_cannot_be_mapped_on_a_gpu(where):
    with stage_on(*where) as rig:
        options = {"dtype": rig.ovstage.DLDataType(2, 32, 1), "element_sizes": [4, 8], "placement": rig.placement()}
        with rig.stage.map_attribute(rig.query, "v", 1, **options) as mapping:
            require_refused(mapping.op, "NOT_SUPPORTED")


def test_values_written_from_a_gpu_can_be_read_back_on_that_gpu(on_gpu):
    rig, event, values = on_gpu, wp.Event(on_gpu.device), [[1, 2, 3], [4, 5, 6]]
    placement, source = rig.placement(rig.device.stream, event), wp.array(values, wp.vec3f, device=rig.device)
    rig.fenced_write(source, placement=placement).wait()
    wp.synchronize_event(event)
    rig.seal()
    with rig.read(placement=placement) as read:
        group = read.wait().fetch_next()
        wp.synchronize_event(event)
        found = wp.from_dlpack(group.dlpack(0))
        assert (found.device, found.numpy().tolist()) == (rig.device, values)
        with pytest.raises(NotImplementedError):
            group.array(0)
        rig.stage.release_group(group)


def test_a_simulation_may_start_inside_the_doubles():
    with ovrtx_doubles() as doubles:
        for value in (1, 2):
            with simulated_gpus() as gpus, StageRig(doubles.ovstage, gpus.devices[0], doubles) as rig:
                rig.fenced_write(wp.full(2, float(value))).wait()
            assert rig.committed() == [value, value]


def test_the_gpu_hierarchy_models_give_world_matrices_on_a_simulated_gpu():
    with simulated_gpus(2) as gpus, ovrtx_doubles() as doubles:
        device, ovstage = gpus.devices[1], doubles.ovstage
        models = ovstage.HierarchyComputationModel
        with ovstage.Stage("gpu", stage_config(device)) as stage:
            ovstage.population.open_usd_from_string(stage, SCENE, 1)
            stage.advance_write_floor(1).wait()
            with StageWriter(stage, device) as writer:
                poses = wp.array([wp.transform((4, 5, 6), wp.quat_identity())], wp.transform, device=device)
                writer.bind_poses(["/a"]).write(poses)
                stage.compute_hierarchy(1, writer.ordinal, models.GPU_GLOBAL)
                writer.commit()
            world = read_attribute(stage, ["/a/child", "/b"], "omni:fabric:worldMatrix", device)
            assert world.numpy()[:, 3, :3].tolist() == [[4, 5, 6], [1, 2, 3]]
            if hasattr(stage, "config"):  # from ovstage 0.3
                assert stage.config.runtime_default_hierarchy_computation_model == models.GPU_INCREMENTAL
            ovstage.Stage("the same", stage_config(device)).destroy()
            for other in (models.CPU_INCREMENTAL, models.GPU_GLOBAL):
                with pytest.raises(ovstage.OvstageError):
                    ovstage.Stage("another", ovstage.StageConfig(other))


@pytest.mark.parametrize("scalar", ["int8", "int16", "uint16"])
@pytest.mark.parametrize("is_array", [False, True])
def test_unsupported_scalar_types_are_refused(on_cpu, scalar, is_array):
    require_refused(on_cpu.write(np.zeros(2, scalar), is_array=is_array), "NOT_SUPPORTED")


def test_operations_are_numbered_and_the_floor_and_the_attributes_can_be_asked_for(on_cpu):
    rig = on_cpu
    first, second = rig.write(np.zeros(2)), rig.stage.advance_write_floor(4)
    assert second.op_id == first.op_id + 1
    first.wait(), second.wait()
    with rig.stage.get_attribute_write_floor() as floor:
        floor.wait()
        assert floor.fetch() == 4
    assert rig.names.intern_token("v") in rig.query.result().attributes
    with rig.names.create_path_list_from_strings(PATHS) as path_list:
        assert rig.names.get_paths(path_list) == [rig.names.intern_path(path) for path in PATHS]
    assert rig.names.path_to_string(rig.names.intern_path("/x/y")) == "/x/y"


@pytest.mark.parametrize("ordinal", [2, 3])
def test_a_write_while_a_map_is_open_fails_and_does_not_hang(ordinal):
    with stage_on("simulated", "wrapped") as rig:
        rig.fenced_write(rig.buffer).wait()
        with rig.stage.map_attribute(rig.query, "v", 2) as mapping:
            mapping.wait()
            with pytest.raises(rig.ovstage.OvstageError):
                rig.fenced_write(rig.buffer, ordinal=ordinal).wait()


def test_a_read_group_that_is_held_stops_writes_to_its_values(on_cpu):
    rig, values = on_cpu, np.zeros(2)
    for attribute in ("v", "w"):
        rig.write(values, attribute).wait()
    rig.seal()
    with rig.read() as read:
        read.wait()
        group = read.fetch_next()
    require_refused(rig.write(values, ordinal=2), "OP_FAILED")
    rig.write(values, "w", 2).wait()
    rig.stage.release_group(group)
    rig.write(values, ordinal=2).wait()
