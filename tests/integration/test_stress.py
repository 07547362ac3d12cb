"""Run random sequences of operations on two stages or two renderers, and compare the stored values with a model.

A fault can be injected at every step. ``OVRTX_DEVICE_STRESS=2000`` runs that many unseeded sequences instead of the few
seeded ones.
"""

import contextlib
import gc
import itertools
import os
import re
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import warp as wp
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device._core.device import adapt
from ovrtx_device._core.lifetimes import run_postponed_clean_ups
from ovrtx_device._core.published import published_through
from ovrtx_device.stage import StageWriter, read_attribute, stage_config
from ovrtx_device.stage._shared import shared_state
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.gpu_support import delay, non_blocking_stream
from tests.support import PATHS, held, make_renderer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(garbage-collected without release|never released):ResourceWarning"),
]
wp.set_module_options({"enable_backward": False})

FAULTS_THAT_LOSE_DATA = ["refused", "fails late"]
FAULTS = st.sampled_from(
    [None] * 6 + FAULTS_THAT_LOSE_DATA + [f"^C {t} {c}" for t in ("before", "after") for c in ("submit", "wait")]
)
INSIDE = st.sampled_from([None] * 5 + ["raise", "^C", "nest", "commit", "switch", "discard", "close", "close all"])
SIZES = st.sampled_from([None, [2, 2, 2], [3, 0, 1], [0, 0, 0], []])
PICK = st.integers(0, 11)
WAYS = st.sampled_from(["map", "map", "map", "flat", "list", "copy", "copy list", "set"])
BODIES = ["/Env/left", "/Env/right"]
USDA = '#usda 1.0\ndef Xform "Env" {\ndef Cube "left" {\n}\ndef Cube "right" {\n}\n}'


@wp.kernel
def stamp(number: int, first: int, out: wp.array[wp.vec3f]):
    out[wp.tid()] = wp.vec3f(float(number), float(first + wp.tid()), 1.0)


class SabotagedOperation:
    """An operation whose ``wait`` may raise an injected fault.

    After Ctrl-C interrupts a wait, the library waits again on a new operation that it builds from the old one's
    ``status``. The wait function is therefore stored as the status.
    """

    ok = True

    def __init__(self, stage, status, op_id):
        self.wait, self.status, self.op_id = status, status, op_id


class Saboteur:
    """Injects faults into the library's calls to a store, and tracks unwaited operations and unreported failures."""

    def __init__(self):
        self.fault, self.interrupts, self.numbers = None, True, itertools.count()
        self.unwaited, self.unreported, self.lost = set(), set(), []

    def submit(self, call, *arguments, **options):
        fault, self.fault, name = self.fault, None, f"failure {next(self.numbers)}!"
        if fault in FAULTS_THAT_LOSE_DATA:
            self.unreported.add(name)
        if fault in ("refused", "^C before submit"):
            raise RuntimeError(name) if fault == "refused" else KeyboardInterrupt
        real = None if fault == "fails late" else call(*arguments, **options)
        if not getattr(real, "ok", True):  # the stage itself rejected the call, so keep the fault for the retry
            self.fault = fault
            return real
        if fault == "^C after submit":
            self.lost.append(real)
            raise KeyboardInterrupt
        self.unwaited.add(name)
        script = [fault]

        def wait():
            now = script.pop() if script and self.interrupts else None
            if now == "^C before wait":
                raise KeyboardInterrupt
            self.unwaited.discard(name)
            if real is None:
                raise RuntimeError(name)
            real.wait()
            if now == "^C after wait":
                raise KeyboardInterrupt

        return SabotagedOperation(None, wait, getattr(real, "op_id", -1))

    def before(self, call):
        """Wrap ``call`` to inject faults. A seal of ordinal 0 is exempt: writers use it as a marker and never wait."""
        return lambda *arguments, **options: (
            call(ordinal=0) if options == {"ordinal": 0} else self.submit(call, *arguments, **options)
        )

    def account_for(self, error):
        """Return the text of ``error``, its notes and its contexts. Each injected failure may be reported only once."""
        said = ""
        while error is not None:
            said += " ".join([repr(error), *getattr(error, "__notes__", ())])
            error = error.__context__
        for name in re.findall(r"failure \d+!", said):
            self.unreported.remove(name)
        return said


class Store:
    """A stage or a renderer, with a model that lists, for each binding, which numbered writes the store may hold."""

    def __init__(self, kind, device, stack, follows):
        self.device, self.saboteur, self.models, self.buffers = device, Saboteur(), [], []
        self.writer = self.stage = self.renderer = None
        self.ordinal, self.sealed, self.destroyed = 1, True, False
        self.follows, self.overtaken, self.poses, self.may_be_at = follows, False, None, {None}
        if kind == "renderer":
            self.renderer = make_renderer(device)
            stack.callback(self.renderer.destroy)
            return
        import ovstage

        self.stage = stage = stack.enter_context(ovstage.Stage("stress", stage_config(device)))
        ovstage.population.open_usd_from_string(stage, USDA, ordinal=1)
        shared_state(stage).may_have_earlier_edits = False  # so that the fault of a commit always hits its seal
        self.seal = stage.advance_write_floor
        stage.write_attribute, stage.advance_write_floor = map(self.saboteur.before, (stage.write_attribute, self.seal))

    def attempt(self, call, fault=None, *allowed):
        """Return the text of what ``call`` raised, or "". Re-raise all but injected faults and ``allowed`` messages."""
        self.saboteur.fault = fault
        try:
            call()
        except (RuntimeError, KeyboardInterrupt) as error:
            said = self.saboteur.account_for(error)
            if not re.search("|".join(["KeyboardInt", r"failure \d", *allowed, *["destroyed"] * self.destroyed]), said):
                raise
            return said
        finally:
            self.unused, self.saboteur.fault = self.saboteur.fault, None
        return ""

    def bind(self, sizes, slots):
        name, paths = f"a{len(self.models)}", PATHS if self.renderer else ["/Welt/Würfel", "/世界/立方体", "/a"]
        model = SimpleNamespace(name=name, paths=[] if sizes == [] else paths, sizes=sizes, may_hold={None}, open=True)
        model.slots, model.sizes_of = slots, {None: sizes}
        if self.renderer:
            bind = self.renderer.bind_attribute if sizes is None else self.renderer.bind_array_attribute
            raw = bind(paths, name, dtype="float32", shape=(3,))
            raw.write_async = self.saboteur.before(raw.write_async)
            model.binding = BufferedBinding(raw, self.device, count=len(model.paths), sizes=sizes, slots=slots)
            model.published = published_through(raw, adapt(self.device))
        else:
            if self.writer is None:
                self.seal(self.ordinal - 1).wait()  # in case the last writer's seal was made to fail
                self.writer = StageWriter(self.stage, self.device, None if self.follows else self.ordinal)
                self.overtaken = self.follows
            model.binding = self.writer.bind(model.paths, name, wp.vec3f, sizes, slots=slots, must_exist=False)
        self.models.append(model)

    def close(self, model=None):
        """Close one binding or everything, and retry after each injected Ctrl-C."""
        models = [model] if model else self.models
        for owner in [self.writer] if self.writer and not model else [m.binding for m in models if m.binding]:
            assert any("KeyboardInt" not in self.attempt(owner.close) for _ in range(50))
            assert not self.attempt(owner.close)
        for closed in models:
            closed.open = False
        if not model:
            self.writer = self.poses = None
            assert not self.saboteur.unwaited and not self.saboteur.unreported

    def check(self):
        for model in self.models:
            if not model.paths or self.destroyed or (self.renderer and None in model.may_hold):
                continue
            if self.stage:
                rows = held(self.stage, model.paths, model.name)
            elif model.sizes is None:
                rows = np.from_dlpack(self.renderer.read_attribute(model.name, PATHS))
            else:
                rows = map(np.from_dlpack, self.renderer.read_array_attribute(model.name, PATHS).values())
            found = [None if row is None else row.ravel().tolist() for row in rows]
            assert found in [expected(number, model.sizes_of[number] or [1, 1, 1]) for number in model.may_hold]
            if self.stage and found[0] is not None:
                read = read_attribute(self.stage, model.paths[::-1], model.name, self.device)
                rows = read.numpy() if model.sizes is None else [row.numpy() for row in read]
                assert [row.ravel().tolist() for row in rows] == found[::-1]
        if self.stage and not self.destroyed and None not in self.may_be_at:
            places = [matrix[12:14].tolist() for matrix in held(self.stage, BODIES, "omni:xform")]
            assert places in [[[number, 1], [number, 0]] for number in self.may_be_at]
            assert np.all(held(self.stage, BODIES, "omni:resetXformStack"))


def expected(number, sizes):
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [number and [x for index in range(*span) for x in (number, index, 1)] for span in spans]


class History(RuleBasedStateMachine):
    def __init__(self, kind, world):
        super().__init__()
        self.stack, self.numbers, self.kept = contextlib.ExitStack(), itertools.count(1), []
        devices, self.streams = world(self.stack), {}
        self.stores = [Store(kind, device, self.stack, bool(index)) for index, device in enumerate(devices)]
        for device in (device for device in devices if device.is_cuda and device.alias not in self.streams):
            others = [non_blocking_stream(device), non_blocking_stream(device), device.null_stream]
            self.streams[device.alias] = [*others, device.stream]
            self.stack.callback(device.set_stream, device.stream, sync=False)

    @initialize(sizes=SIZES, slots=st.integers(1, 3), stream=PICK)
    def begin(self, sizes, slots, stream):
        for index in (0, 1):
            self.switch(index, stream)
            self.bind(index, sizes if index else None, slots)

    @rule(pick=PICK, sizes=SIZES, slots=st.integers(0, 3))
    def bind(self, pick, sizes, slots):
        store = self.stores[pick % 2]
        said = store.attempt(lambda: store.bind(sizes, slots))
        assert bool(said) == store.destroyed or (sizes == [] and not said)  # an empty binding may not touch the stage

    @rule(pick=PICK, stream=PICK)
    def switch(self, pick, stream):
        device = self.stores[pick % 2].device
        if device.is_cuda:
            device.set_stream(self.streams[device.alias][stream % 4], sync=False)

    @rule(pick=PICK, steps=st.lists(st.tuples(PICK, WAYS, FAULTS, INSIDE), min_size=1, max_size=4))
    def write(self, pick, steps):
        store = self.stores[pick % 2]
        for which, way, fault, inside in steps:
            models = [model for model in store.models if model.binding][::-1][:3]
            if models:
                self.write_once(store, models[which % len(models)], way, fault, inside if way == "map" else None)

    def write_once(self, store, model, way, fault, inside):
        if way == "set" and (not store.writer or not model.open or None in model.may_hold or not model.paths):
            return
        if model.open and not model.slots and way in ("map", "copy", "copy list"):
            with pytest.raises(ValueError, match="slots=0"), map_attribute_for_warp_writes(model.binding, store.device):
                pass
            way, inside = "flat", None
        number = next(self.numbers)
        model.sizes_of[number] = model.sizes
        call = {"map": self.mapped, "set": self.set_from_host}.get(way, self.written)
        said = store.attempt(lambda: call(store, model, number, inside or way), fault, "closed", "the fill")
        store.sealed = False
        if inside == "discard" and model.open:
            assert not said or "failure" in said or "KeyboardInt" in said  # errors from the slot's previous write
        elif (
            not model.open
            or inside in ("raise", "^C")
            or (store.destroyed and model.paths and fault not in FAULTS_THAT_LOSE_DATA)
        ):
            assert said
        elif fault in FAULTS_THAT_LOSE_DATA:
            assert said or not model.paths or (fault == "fails late" and way not in ("flat", "list"))
        elif "KeyboardInt" in said:
            model.may_hold.add(number)
        elif said:
            assert "failure" in said or store.destroyed
        else:
            model.may_hold = {number}

    def mapped(self, store, model, number, inside):
        device, binding = store.device, model.binding
        with map_attribute_for_warp_writes(binding, device) as out:
            store.buffers.append(weakref.ref(out))
            fault, first, split = store.saboteur.fault, device.stream if device.is_cuda else None, len(out) // 2
            if inside in ("close", "close all"):
                store.close(model if inside == "close" else None)
            elif inside == "discard":
                binding.discard()
            elif inside == "nest":
                assert store.attempt(lambda: self.mapped(store, model, -1, None), None, "mapped already")
            elif inside == "commit" and store.writer:
                assert store.attempt(store.writer.commit, None, "still mapped")
            elif inside == "switch" and first:
                self.switch(self.stores.index(store), number)
                with wp.ScopedDevice(device):
                    device.stream.wait_stream(first)  # for the buffer, not for the fill that follows
            store.saboteur.fault = fault
            delay(device, 1)
            if split:
                wp.launch(stamp, split, [number, 0, out[:split]], device=device, stream=first)
            if len(out):
                wp.launch(stamp, len(out) - split, [number, split, out[split:]], device=device)
            if inside in ("raise", "^C"):
                raise RuntimeError("the fill") if inside == "raise" else KeyboardInterrupt

    def written(self, store, model, number, way):
        device, ends = store.device, [0, *itertools.accumulate([1, 1, 1] if model.sizes is None else model.sizes)]
        data = flat = wp.empty(ends[-1], wp.vec3f, device)
        self.kept.append(flat)
        delay(device, 1)
        wp.launch(stamp, len(flat), [number, 0, flat], device=device)
        if way.endswith("list") and model.sizes is not None:
            data = [flat[a:b] if b > a else wp.empty(0, wp.vec3f, device) for a, b in itertools.pairwise(ends)]
        write_attribute_from_warp(model.binding, data, device, wait=not way.startswith("copy"))
        if number % 2:
            wp.launch(stamp, len(flat), [-1, 0, flat], device=device)
        else:
            self.kept.pop()

    def set_from_host(self, store, model, number, way):
        shape = (3,) if model.sizes is None else (-1, 3)
        rows = [np.float32(row).reshape(shape) for row in expected(number, model.sizes or [1, 1, 1])]
        store.writer.set(model.paths, model.name, each=rows)
        for row in rows:
            row[:] = -1

    @rule(pick=PICK, sizes=st.lists(st.integers(0, 9), min_size=3, max_size=3))
    def resize(self, pick, sizes):
        for model in self.stores[pick % 2].models:
            if model.open and model.sizes:
                model.binding.resize(sizes)
                model.sizes = sizes

    @rule(pick=PICK, fault=FAULTS)
    def pose(self, pick, fault):
        store, number = self.stores[pick % 2], next(self.numbers)
        if not store.writer or store.destroyed:
            return
        store.poses = store.poses or store.writer.bind_poses(BODIES, indices=[1, 0], scales=2)
        positions, turns = wp.empty(2, wp.vec3f, store.device), wp.zeros(2, wp.quatf, store.device)
        delay(store.device, 1)
        wp.launch(stamp, 2, [number, 0, positions], device=store.device)
        said = store.attempt(lambda: store.poses.write((positions, turns)), fault)
        store.sealed = False
        if said:
            self.kept.append((positions, turns))
        if fault not in FAULTS_THAT_LOSE_DATA and (not said or "KeyboardInt" in said):
            store.may_be_at = {number, *(store.may_be_at if said else ())}

    @rule(pick=PICK, ahead=st.integers(0, 1))
    def someone_else_seals(self, pick, ahead):
        store = self.stores[pick % 2]
        if store.writer and not store.destroyed:
            store.seal(store.ordinal + ahead).wait()
            store.ordinal, store.overtaken = store.ordinal + ahead + 1, store.follows
            if not store.follows:
                store.writer.ordinal = store.ordinal

    @rule(pick=PICK, wait=st.booleans(), fault=FAULTS)
    def commit(self, pick, wait, fault):
        store, returned = self.stores[pick % 2], []
        if store.writer:
            fault = None if store.overtaken or (store.follows and store.destroyed) else fault
            said = store.attempt(lambda: returned.append(store.writer.commit(wait=wait)), fault or "none")
            assert said or (returned == [store.ordinal] and not (wait and store.saboteur.unreported))
            store.ordinal += store.unused is None  # a commit that raises before its seal leaves the frame open
            store.overtaken &= store.unused is not None
            # Reading writer.ordinal affects the next commit, so only read it sometimes.
            if (pick < 4 or not store.follows) and not store.destroyed:
                assert store.writer.ordinal == store.ordinal
            store.sealed = not said and fault not in FAULTS_THAT_LOSE_DATA
            if store.sealed and wait:
                store.check()

    @rule(pick=PICK)
    def look(self, pick):
        store = self.stores[pick % 2]
        if store.writer and not store.attempt(store.writer.flush):
            assert not store.saboteur.unwaited and not store.saboteur.unreported
            if store.sealed:
                store.check()
        elif store.renderer:
            store.check()

    @rule(pick=PICK, how=st.sampled_from(["one", "one", "all", "drop", "drop", "destroy"]))
    def end(self, pick, how):
        store = self.stores[pick % 2]
        if how == "destroy" and store.stage:
            store.stage.destroy()
            store.destroyed = True
        elif how == "drop":
            self.drop(store)
        else:
            store.close(store.models[pick // 2 % len(store.models)] if how == "one" else None)
        if store.sealed and not store.writer:
            store.check()

    def drop(self, store):
        saboteur, owners = store.saboteur, [weakref.ref(model.binding) for model in store.models if model.binding]
        saboteur.interrupts = False
        with mock.patch.object(sys, "unraisablehook", lambda report: saboteur.account_for(report.exc_value)):
            store.writer = store.poses = None
            for model in store.models:
                model.binding, model.open = None, False
            gc.collect()
        saboteur.interrupts = True
        run_postponed_clean_ups(adapt(store.device))  # as the next write would: an outgrown buffer is kept until then
        assert not any(owner() for owner in owners) and not saboteur.unwaited and not saboteur.unreported

    def teardown(self):
        with self.stack:
            for store in self.stores:
                store.close()
                if store.stage and not store.destroyed:
                    store.seal(store.ordinal).wait()
                store.check()
                for operation in store.saboteur.lost:
                    store.attempt(operation.wait)
                store.saboteur.lost.clear()
                wp.synchronize_device(store.device)
                for model in store.models if store.renderer else []:
                    model.published.forget()  # an ovrtx binding keeps its last values, and nothing else
                run_postponed_clean_ups(adapt(store.device))
            gc.collect()
            assert not any(buffer() is not None for store in self.stores for buffer in store.buffers)


def stress(kind, world, histories):
    longer = int(os.environ.get("OVRTX_DEVICE_STRESS", 0))
    phases = list(Phase) if longer else [Phase.generate]  # shrinking a failure takes five minutes
    options = settings(max_examples=longer or histories, stateful_step_count=30, derandomize=not longer, phases=phases)
    gc.collect()
    gc.freeze()  # so that each collection looks only at what the test made
    try:
        run_state_machine_as_test(lambda: History(kind, world), settings=options)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("kind", [pytest.param("stage", marks=pytest.mark.ovstage), "renderer"])
def test_any_random_sequence_gives_right_data_or_a_clear_error(kind, device):
    stress(kind, lambda stack: (device, device), 40)


@pytest.mark.parametrize("kind", [pytest.param("stage", marks=pytest.mark.ovstage), "renderer"])
@pytest.mark.parametrize("other", [0, 1], ids=["two GPUs", "one GPU"])
def test_no_random_sequence_has_a_race(kind, other):
    def world(stack):
        devices = stack.enter_context(simulated_gpus(2)).devices
        stack.enter_context(ovrtx_doubles())
        return devices[1], devices[other]

    stress(kind, world, 40)
