"""Sorts, scans, sums, meshes, BVHs, hash grids and volumes: their results, and the memory that each touches."""

import dataclasses
import gc
from collections.abc import Callable

import numpy as np
import pytest
import warp as wp
import warp.sparse

from ovrtx_device.testing import NotModelledError, simulated_gpus
from tests.testing import kernels
from tests.testing.simulation.streams import on, raises, two_streams

TRIANGLE = [[0, 0, 2], [1, 0, 2], [0, 1, 2]]


def ints(*values):
    return wp.array(values, dtype=int)


def floats(*values):
    return wp.array(values, dtype=float)


def points(rows=TRIANGLE):
    return wp.array(rows, dtype=wp.vec3)


@dataclasses.dataclass
class Case:
    read: Callable[[], list]
    written: Callable[[], list]
    call: Callable
    expected: list
    """The start of the first array that is written."""


CASES = {
    "array_sum": Case(lambda: [floats(1, 2, 3)], lambda: [floats(0)], wp.utils.array_sum, [6]),
    "array_inner": Case(lambda: [floats(1, 2), floats(3, 4)], lambda: [floats(0)], wp.utils.array_inner, [11]),
    "array_scan": Case(lambda: [ints(1, 2, 3)], lambda: [ints(0, 0, 0)], wp.utils.array_scan, [1, 3, 6]),
    "radix_sort_pairs": Case(
        list, lambda: [ints(5, 4, 0, 0), ints(0, 1, 0, 0)], lambda k, v: wp.utils.radix_sort_pairs(k, v, 2), [4, 5]
    ),
    "segmented_sort_pairs": Case(
        lambda: [ints(0), ints(2)],
        lambda: [floats(5, 4, 0, 0), ints(0, 1, 0, 0)],
        lambda starts, ends, keys, values: wp.utils.segmented_sort_pairs(keys, values, 2, starts, ends),
        [4, 5],
    ),
    "runlength_encode": Case(
        lambda: [ints(7, 7, 8)], lambda: [ints(0, 0, 0), ints(0, 0, 0), ints(0)], wp.utils.runlength_encode, [7, 8]
    ),
}
ARRAY_COUNTS = dict(zip(CASES, [(1, 1), (2, 1), (1, 1), (0, 2), (2, 2), (1, 3)], strict=True))  # read, written
TOUCHES = [(name, index) for name, counts in ARRAY_COUNTS.items() for index in range(sum(counts))]


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_utility_computes_on_the_second_gpu(name, captured):
    case = CASES[name]
    with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
        read, written = case.read(), case.written()
        if captured:
            with wp.ScopedCapture() as capture:
                case.call(*read, *written)
            assert written[0].numpy()[: len(case.expected)].tolist() != case.expected
            wp.capture_launch(capture.graph)
        else:
            case.call(*read, *written)
        assert written[0].numpy()[: len(case.expected)].tolist() == case.expected


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize(("name", "index"), TOUCHES)
def test_each_array_of_a_utility_is_checked_to_its_last_element(name, index, writes):
    case = CASES[name]
    is_read_only = index < ARRAY_COUNTS[name][0]
    with two_streams(None if is_read_only and not writes else f"wp.utils.{name}") as (first, second, _, _):
        arrays = case.read() + case.written()
        wp.synchronize()
        with on(first):
            case.call(*arrays)
        with on(second):
            last = arrays[index][len(arrays[index]) - 1 :]
            last.zero_() if writes else wp.copy(wp.empty(1, last.dtype, "cpu"), last)
        wp.synchronize()


@pytest.mark.skipif(not hasattr(wp.utils, "array_scan_temp_storage_size"), reason="this Warp takes no storage")
def test_two_scans_may_not_share_their_temporary_storage():
    with two_streams("Race") as (first, second, a, b):
        storage = wp.empty(wp.utils.array_scan_temp_storage_size(8, wp.float32), wp.uint8)
        wp.synchronize()
        for stream, values in ((first, a), (second, b)):
            with on(stream):
                wp.utils.array_scan(values, values, temp_storage=storage)


def test_a_sparse_matrix_is_built_and_transposed_in_one_simulation_after_another(lost_errors):
    for _ in range(2):
        with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
            matrix = wp.sparse.bsr_from_triplets(2, 2, ints(0, 0), ints(1, 1), floats(2, 3))
            assert matrix.nnz_sync() == 1
            assert (wp.sparse.bsr_transposed(matrix) @ floats(1, 0)).numpy().tolist() == [0, 5]
        del matrix
        gc.collect()
    assert lost_errors == []


def new_mesh():
    mesh = wp.Mesh(points(), ints(0, 1, 2))
    return mesh, mesh.refit, mesh.points


def new_bvh():
    bvh = wp.Bvh(points([[0, 0, 0], [1, 1, 1], [5, 5, 5]]), points([[1, 1, 1], [2, 2, 2], [6, 6, 6]]), leaf_size=2)
    return bvh, bvh.rebuild, bvh.uppers


def new_grid():
    grid, positions = wp.HashGrid(8, 8, 8), points([[1, 1, 1], [1.2, 1, 1], [5, 5, 5]])
    grid.build(positions, 1.0)
    return grid, lambda: grid.build(positions, 1.0), positions


def new_volume():
    volume = wp.Volume.allocate_by_tiles(wp.zeros(1, dtype=wp.vec3i), 1.0, bg_value=2.0)
    return volume, lambda: wp.launch(kernels.store_voxel, 1, [volume.id, 2.0]), volume.array()


GEOMETRY = {
    "mesh": (new_mesh, kernels.mesh_height),
    "BVH": (new_bvh, kernels.count_boxes),
    "hash grid": (new_grid, kernels.count_neighbours),
    "volume": (new_volume, kernels.load_voxel),
}
each_geometry = pytest.mark.parametrize("kind", GEOMETRY)


@each_geometry
@pytest.mark.parametrize("fenced", [True, False])
def test_a_query_must_be_ordered_after_an_update(kind, fenced):
    make, query = GEOMETRY[kind]
    with two_streams(None if fenced else f"Race on the {kind} with id") as (first, second, out, _):
        geometry, update, _ = make()
        wp.synchronize()
        with on(first):
            update()
        if fenced:
            second.wait_stream(first)
        wp.launch(query, 1, [geometry.id, out], stream=second)
        wp.synchronize()
        assert out.numpy()[0] == 2


@each_geometry
def test_two_queries_need_no_order(kind):
    make, query = GEOMETRY[kind]
    with two_streams() as (first, second, a, b):
        geometry, *_ = make()
        wp.synchronize()
        wp.launch(query, 1, [geometry.id, a], stream=first)
        wp.launch(query, 1, [geometry.id, b], stream=second)
        wp.synchronize()
        assert a.numpy()[0] == b.numpy()[0] == 2


@each_geometry
@pytest.mark.parametrize("user", ["query", "update"])
def test_the_arrays_of_a_geometry_are_checked_when_its_id_is_used(kind, user):
    make, query = GEOMETRY[kind]
    keeps_no_array = (kind, user) == ("hash grid", "query")
    with two_streams(None if keeps_no_array else "Race") as (first, second, out, _):
        geometry, update, array = make()
        wp.synchronize()
        with on(first):
            update() if user == "update" else wp.launch(query, 1, [geometry.id, out])
        with on(second):
            array.zero_()
        wp.synchronize()


@each_geometry
@pytest.mark.parametrize("home", ["cuda:1", "cpu"])
def test_an_id_is_checked_for_its_device(kind, home):
    make, query = GEOMETRY[kind]
    with two_streams("Wrong device") as (_, _, out, _):
        with wp.ScopedDevice(home):
            geometry, *_ = make()
        wp.launch(query, 1, [geometry.id, out])


@each_geometry
@pytest.mark.parametrize("fault", ["Used after it was freed", "Freed while in use"])
def test_freeing_geometry_whose_id_is_still_used_is_reported(kind, fault):
    make, query = GEOMETRY[kind]
    with two_streams(f"{fault}: the {kind}") as (first, _, out, _):
        geometry, _update, _array = make()
        arrays = list(vars(geometry).values())
        wp.synchronize()
        stale = geometry.id
        wp.launch(query, 1, [stale, out], stream=first if "in use" in fault else None)
        del geometry, _update
        gc.collect()
        if "after" in fault:
            wp.launch(query, 1, [stale, out])
        wp.synchronize()
        del arrays


def test_a_mesh_uses_only_its_new_points_after_they_are_replaced():
    with two_streams() as (first, second, out, _):
        mesh, _, old = new_mesh()
        mesh.points = points(np.add(TRIANGLE, [0, 0, 3]))
        wp.synchronize()
        wp.launch(kernels.mesh_height, 1, [mesh.id, out], stream=first)
        with on(second):
            old.zero_()
        wp.synchronize()
        assert out.numpy()[0] == pytest.approx(5)


@pytest.mark.parametrize("fault", [None, "as the mesh's points"])
def test_meshes_whose_ids_are_in_an_array_are_checked(fault):
    with two_streams(fault) as (first, second, out, _):
        mesh, *_ = new_mesh()
        ids = wp.array([mesh.id], dtype=wp.uint64)
        wp.synchronize()
        wp.launch(kernels.first_corners, 1, [ids, out], stream=first)
        with on(second if fault else first):
            mesh.points.zero_()
        wp.synchronize()
        assert out.numpy()[0] == 2


def test_a_volume_is_loaded_listed_and_aliased():
    with simulated_gpus(2), wp.ScopedDevice("cuda:1"):
        volume, out = wp.Volume.load_from_numpy(np.full((2, 2, 2), 3.0, np.float32)), wp.zeros(1)
        assert volume.get_tiles().numpy().tolist() == [[0, 0, 0]]
        data = wp.clone(volume.array())
        for other in (wp.Volume(data), wp.Volume(data, copy=False)):
            wp.launch(kernels.load_voxel, 1, [other.id, out])
            assert out.numpy()[0] == 3
            out.zero_()


def test_making_a_volume_blocks_the_host():
    with two_streams() as (first, second, a, b):
        with on(first):
            a.fill_(1.0)
            volume, *_ = new_volume()
        wp.copy(b, a, stream=second)
        wp.launch(kernels.load_voxel, 1, [volume.id, a], stream=second)
        wp.synchronize()
        assert (a.numpy()[0], b.numpy()[0]) == (2, 1)


def test_a_replay_after_its_mesh_was_freed_is_reported():
    with raises("Used after it was freed: the mesh"), simulated_gpus():
        mesh = wp.Mesh(points(), ints(0, 1, 2))
        with wp.ScopedCapture() as capture:
            mesh.refit()
        del mesh
        wp.capture_launch(capture.graph)


def test_geometry_is_updated_in_a_graph_but_not_made_there():
    with simulated_gpus():
        (mesh, *_), out = new_mesh(), wp.zeros(1)
        with wp.ScopedCapture() as capture:
            mesh.refit()
            wp.launch(kernels.mesh_height, 1, [mesh.id, out])
            with pytest.raises(NotModelledError, match=r"wp\.Mesh during a graph capture"):
                wp.Mesh(mesh.points, mesh.indices)
        mesh.points.assign(np.add(TRIANGLE, [0, 0, 5]))
        wp.capture_launch(capture.graph)
        assert out.numpy()[0] == pytest.approx(7)


@pytest.mark.parametrize("mistake", [None, "not timed", "not recorded", "not waited for"])
def test_events_time_the_work_between_them(mistake, mocker):
    mocker.patch("ovrtx_device.testing._simulation.driver.time").perf_counter.side_effect = [2.0, 2.5]
    with raises(mistake and "No elapsed time"), simulated_gpus():
        start, end = wp.Event(enable_timing=mistake != "not timed"), wp.Event(enable_timing=True)
        if mistake != "not recorded":
            wp.record_event(start)
        wp.zeros(4)
        wp.record_event(end)
        assert wp.get_event_elapsed_time(start, end, synchronize=mistake != "not waited for") == 500
