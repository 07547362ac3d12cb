"""``calls``, ``committed`` and ``fail_next`` with a stage, its history, and the queries that it leaks."""

import gc
import warnings

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import ovrtx_doubles
from tests.gpu_support import delay, non_blocking_stream, racing_on_purpose
from tests.testing.doubles.stages import PATHS, StageRig, simulated_stage

pytestmark = pytest.mark.ovstage

SCENE = '#usda 1.0\ndef Cube "a" {\n    double size = 3\n}\ndef Cube "b" {}\n'


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def rig(request):
    if request.param == "simulated":
        with simulated_stage() as rig:
            yield rig
    else:
        with (
            ovrtx_doubles() as doubles,
            StageRig(doubles.ovstage, wp.get_device(request.param), doubles) as rig,
        ):
            yield rig


def values(rig, *numbers):
    return wp.array(numbers, dtype=float, device=rig.device)


def test_calls_are_recorded_once_as_they_were_made(rig):
    before = len(rig.doubles.calls())
    rig.fenced_write(rig.buffer).wait()
    rig.stage.advance_write_floor(ordinal=1).wait()
    rig.committed()
    rig.stage.release_query(rig.query).wait()
    write, _, seal, *_ = calls = rig.doubles.calls()[before:]
    assert [call.name for call in calls[::2]] == ["Stage.write_attribute", "Stage.advance_write_floor", "Query.release"]
    assert [call.name for call in calls[1::2]] == ["Operation.wait"] * 3
    assert write.arguments["query"] is rig.query and "tensors" not in write.arguments
    assert write.arguments["cuda_stream"] == (rig.device.stream.cuda_stream if rig.device.is_cuda else None)
    assert (seal.arguments["ordinal"], seal.arguments["scope"]) == (1, 0)


def test_a_value_is_committed_before_its_seal_and_outlives_its_source_and_its_stage(rig):
    source = wp.array(np.arange(18).reshape(2, 3, 3), dtype=wp.mat33f, device=rig.device)
    expected = source.numpy().tolist()
    operation = rig.fenced_write(source)
    assert rig.committed() == expected
    operation.wait()
    source.zero_()
    wp.synchronize_device(rig.device)
    assert rig.committed() == expected
    rig.seal()
    assert rig.committed() == expected
    rig.close()
    assert rig.committed() == expected


@pytest.mark.parametrize("covered_by", ["wait", "seal"])
def test_committed_keeps_the_written_value_after_the_source_is_refilled(rig, covered_by):
    source = values(rig, 1, 2)
    operation = rig.fenced_write(source)
    operation.wait() if covered_by == "wait" else rig.seal()
    source.zero_()
    wp.synchronize_device(rig.device)
    if covered_by == "seal":
        operation.wait()
    rig.close()
    assert rig.committed() == [1, 2]


@pytest.mark.parametrize(
    ("numbers", "options", "expected"),
    [
        ((1, 2), {"mask": [0b10], "count": 2}, [0, 2]),
        ((1, 2, 3), {"index_map": [2, 0]}, [3, 1]),
        ((1,), {"count": 1}, [1, 0]),
        ((1, 2, 3, 4), {"is_array": True, "index_map": [1, 0]}, [[3, 4], [1, 2]]),
    ],
)
def test_a_partial_write_commits_what_the_stage_takes(rig, numbers, options, expected):
    rig.fenced_write(rig.buffer, is_array=options.get("is_array", False)).wait()
    rig.fenced_write(values(rig, *numbers), **options).wait()
    assert rig.committed() == expected  # from the copy
    rig.seal()
    assert rig.committed() == expected  # from the stage


def test_what_was_loaded_cloned_filtered_or_deleted_is_read_from_the_stage(rig):
    ovstage, committed = rig.ovstage, rig.doubles.committed
    ovstage.population.open_usd_from_string(rig.stage, SCENE, 1)
    rig.write(np.zeros(2, np.float32)).wait()
    rig.write(np.zeros(2, np.float32), "w").wait()
    rig.seal()
    rig.stage.clone("/a", ["/c"], 2)
    with rig.stage.query(ovstage.Filter([ovstage.Predicate("usd-prim-type", ovstage.FilterOp.IN, ["Cube"])])) as cubes:
        cubes.wait()
        rig.stage.write_attribute(cubes, "v", 3, np.ones(3, np.float32), is_array=False).wait()
    rig.stage.delete_attributes(rig.query_of(["/a"]), ["w"], 3).wait()
    with pytest.raises(KeyError, match="only once it is sealed"):
        committed("/a", "v")
    rig.seal(3)
    assert (committed("/c", "size"), rig.committed(), committed("/b", "w")) == (3, [1, 1], 0)
    with pytest.raises(KeyError):
        committed("/a", "w")


def test_a_write_that_the_stage_refuses_or_fails_commits_nothing(rig):
    rig.fenced_write(values(rig, 1, 2), ordinal=3).wait()
    with pytest.raises(RuntimeError, match="INVALID_ARGUMENT"):
        rig.write(np.zeros(2, np.float64), ordinal=3).wait()
    if not rig.ovstage.__version__.startswith("0.2"):  # ovstage 0.2 accepts a write at an older ordinal
        with pytest.raises(RuntimeError, match="OP_FAILED"):
            rig.fenced_write(values(rig, 8, 9), ordinal=2).wait()
    assert rig.committed() == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(("fenced", "expected"), [(True, [2, 2]), (False, [1, 1])])
def test_a_race_on_a_real_gpu_shows_in_what_is_committed(fenced, expected):
    device = wp.get_device("cuda:0")
    with ovrtx_doubles() as doubles, StageRig(doubles.ovstage, device, doubles) as rig:
        tensor = rig.ovstage.make_dltensor(rig.buffer)
        for ordinal in (1, 2):  # set-up costs would hide the race
            delay(device)
            rig.buffer.fill_(1)
            rig.fenced_write(tensor, ordinal=ordinal).wait()
            rig.seal(ordinal)
        with racing_on_purpose(not fenced), wp.ScopedStream(non_blocking_stream(device)):
            delay(device)
            rig.buffer.fill_(2)
            (rig.fenced_write if fenced else rig.write)(tensor, ordinal=3).wait()
            wp.synchronize_device(device)
        rig.seal(3)
        assert rig.committed() == expected


@pytest.mark.parametrize("on_wait", [False, True])
def test_an_injected_failure_writes_and_seals_nothing(rig, on_wait):
    rig.fenced_write(values(rig, 1, 2)).wait()
    calls = {
        "Stage.write_attribute": lambda: rig.fenced_write(rig.buffer),
        "Stage.advance_write_floor": lambda: rig.stage.advance_write_floor(1),
    }
    for name, call in calls.items():
        rig.doubles.fail_next(name, OSError("lost"), on_wait=on_wait)
        operation = call() if on_wait else None
        with pytest.raises(OSError, match="lost"):
            operation.wait() if on_wait else call()
    assert rig.committed() == [1, 2]
    rig.fenced_write(values(rig, 5, 6)).wait()
    assert rig.committed() == [5, 6]


def test_an_on_wait_failure_is_raised_at_once_by_a_blocking_call_and_at_the_wait_otherwise(rig):
    for name in ("Stage.read_attributes", "open_usd_from_string"):
        rig.doubles.fail_next(name, on_wait=True)
    with rig.read() as read, pytest.raises(RuntimeError, match=r"injected failure of Stage\.read_attributes"):
        read.wait()
    with pytest.raises(RuntimeError, match="injected failure of open_usd_from_string"):
        rig.ovstage.population.open_usd_from_string(rig.stage, SCENE, 1)


def test_garbage_collection_records_no_call_and_uses_no_injected_failure(rig):
    rig.doubles.fail_next("Stage.destroy")
    rig.ovstage.PathDictionary(rig.ovstage.Stage("dropped"))
    gc.collect()
    assert rig.doubles.calls("Stage.destroy") == []
    with pytest.raises(RuntimeError, match="injected"):
        rig.stage.destroy()


def test_the_history_calls_its_listeners_before_each_change(rig):
    history, heard = rig.doubles._state.stages.history(rig.stage), []
    history.listeners.append(lambda call: heard.append((call, history.last_written, history.destroyed)))
    rig.ovstage.population.open_usd_from_string(rig.stage, SCENE, 2)
    rig.stage.clone("/a", ["/c"], 3)
    rig.fenced_write(rig.buffer, ordinal=4).wait()
    with pytest.raises(RuntimeError, match="INVALID_ARGUMENT"):
        rig.write(np.zeros(3), ordinal=9).wait()
    rig.seal(7)
    rig.close()
    rig.stage.destroy()
    assert heard == [
        ("open_usd_from_string", 0, False),
        ("Stage.clone", 2, False),
        ("Stage.write_attribute", 3, False),
        ("Stage.write_attribute", 4, False),
        ("Stage.destroy", 4, False),
    ]


@pytest.mark.parametrize("released", [True, False])
def test_a_query_that_is_never_released_is_a_warning_at_its_line(released):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ovrtx_doubles() as doubles, doubles.ovstage.Stage("s") as stage:
            path_list = doubles.ovstage.PathDictionary(stage).create_path_list_from_strings(PATHS)
            query = stage.query_from_path_list(path_list)
            if released:
                query.release().wait()
    assert [(each.category, each.filename) for each in caught] == [(ResourceWarning, __file__)] * (not released)


def test_ovstage_is_unpatched_after_the_block_and_its_stage_stays_usable():
    import ovstage

    owners = (ovstage.Stage, ovstage.Operation, ovstage.ReadGroup, ovstage.Query, ovstage.population)
    before = [dict(vars(owner)) for owner in owners]
    with ovrtx_doubles() as doubles:
        rig = StageRig(ovstage, wp.get_device("cpu"), doubles)
        operation = rig.write(np.ones(2))
    assert [dict(vars(owner)) for owner in owners] == before
    with rig:
        operation.wait()
        assert rig.committed() == [1, 1]
