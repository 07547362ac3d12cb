"""Random histories of two scene stores in one process, with faults at every step, against a plain model.

``OVRTX_DEVICE_STRESS=2000`` runs that many unseeded histories in place of the seeded few.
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
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.stage import StageWriter, stage_config
from ovrtx_device.testing import ovrtx_doubles, simulated_gpus
from tests.gpu_support import delay, non_blocking_stream
from tests.support import PATHS, held, make_renderer

pytestmark = pytest.mark.filterwarnings("ignore:.*garbage-collected without release:ResourceWarning")
wp.set_module_options({"enable_backward": False})

LOSES = ["refused", "fails late"]
FAULTS = st.sampled_from([None] * 6 + LOSES + [f"^C {t} {c}" for t in ("before", "after") for c in ("submit", "wait")])
INSIDE = st.sampled_from([None] * 5 + ["raise", "^C", "nest", "commit", "switch", "close", "close all"])
SIZES = st.sampled_from([None, [2, 2, 2], [3, 0, 1], [0, 0, 0], []])
PICK = st.integers(0, 11)


@wp.kernel
def stamp(number: int, first: int, out: wp.array[wp.vec3f]):
    out[wp.tid()] = wp.vec3f(float(number), float(first + wp.tid()), 1.0)


class Saboteur:
    """Stands between the library and a store. It knows which operations are unwaited and which failures unreported."""

    def __init__(self):
        self.fault, self.interrupts, self.numbers = None, True, itertools.count()
        self.unwaited, self.unreported, self.lost = set(), set(), []

    def submit(self, call, *arguments, **options):
        fault, self.fault, name = self.fault, None, f"failure {next(self.numbers)}!"
        if fault in LOSES:
            self.unreported.add(name)
        if fault in ("refused", "^C before submit"):
            raise RuntimeError(name) if fault == "refused" else KeyboardInterrupt
        real = None if fault == "fails late" else call(*arguments, **options)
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

        return SimpleNamespace(wait=wait)

    def before(self, call):
        return lambda *arguments, **options: self.submit(call, *arguments, **options)

    def account_for(self, error):
        """What ``error``, its notes and its context say, with each injected failure ticked off exactly once."""
        said = ""
        while error is not None:
            said += " ".join([repr(error), *getattr(error, "__notes__", ())])
            error = error.__context__
        for name in re.findall(r"failure \d+!", said):
            self.unreported.remove(name)
        return said


class Store:
    """A stage or a renderer, and the model: for each binding, the numbers of the writes that the store may hold."""

    def __init__(self, kind, device, stack):
        self.device, self.saboteur, self.models, self.buffers = device, Saboteur(), [], []
        self.writer = self.stage = self.renderer = None
        self.ordinal, self.sealed, self.destroyed = 1, True, False
        if kind == "renderer":
            self.renderer = make_renderer(device)
            stack.callback(self.renderer.destroy)
            return
        import ovstage

        self.stage = stage = stack.enter_context(ovstage.Stage("stress", stage_config(device)))
        self.seal = stage.advance_write_floor
        stage.write_attribute, stage.advance_write_floor = map(self.saboteur.before, (stage.write_attribute, self.seal))

    def attempt(self, call, fault=None, *allowed):
        """What ``call`` raised, or "". Only injected faults and the ``allowed`` refusals may be."""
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
        if self.renderer:
            bind = self.renderer.bind_attribute if sizes is None else self.renderer.bind_array_attribute
            raw = bind(paths, name, dtype="float32", shape=(3,))
            raw.write_async = self.saboteur.before(raw.write_async)
            model.binding = BufferedBinding(raw, self.device, count=len(model.paths), sizes=sizes, slots=slots)
        else:
            self.writer = self.writer or StageWriter(self.stage, self.device, self.ordinal)
            model.binding = self.writer.bind(model.paths, name, wp.vec3f, sizes, slots=slots)
        self.models.append(model)

    def close(self, model=None):
        """Close one binding or everything, again after each Ctrl-C."""
        models = [model] if model else self.models
        for owner in [self.writer] if self.writer and not model else [m.binding for m in models if m.binding]:
            assert any("KeyboardInt" not in self.attempt(owner.close) for _ in range(50))
            assert not self.attempt(owner.close)
        for closed in models:
            closed.open = False
        if not model:
            self.writer = None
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
            assert found in [expected(number, model.sizes or [1, 1, 1]) for number in model.may_hold]


def expected(number, sizes):
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [number and [x for index in range(*span) for x in (number, index, 1)] for span in spans]


class History(RuleBasedStateMachine):
    def __init__(self, kind, world):
        super().__init__()
        self.stack, self.numbers, self.kept = contextlib.ExitStack(), itertools.count(1), []
        devices, self.streams = world(self.stack), {}
        self.stores = [Store(kind, device, self.stack) for device in devices]
        for device in (device for device in devices if device.is_cuda and device.alias not in self.streams):
            others = [non_blocking_stream(device), non_blocking_stream(device), device.null_stream]
            self.streams[device.alias] = [*others, device.stream]
            self.stack.callback(device.set_stream, device.stream, sync=False)

    @initialize(sizes=SIZES, slots=st.integers(1, 3), stream=PICK)
    def begin(self, sizes, slots, stream):
        for index in (0, 1):
            self.switch(index, stream)
            self.bind(index, sizes if index else None, slots)

    @rule(pick=PICK, sizes=SIZES, slots=st.integers(1, 3))
    def bind(self, pick, sizes, slots):
        store = self.stores[pick % 2]
        assert bool(store.attempt(lambda: store.bind(sizes, slots))) == store.destroyed

    @rule(pick=PICK, stream=PICK)
    def switch(self, pick, stream):
        device = self.stores[pick % 2].device
        if device.is_cuda:
            device.set_stream(self.streams[device.alias][stream % 4], sync=False)

    @rule(pick=PICK, steps=st.lists(st.tuples(PICK, st.sampled_from("mmfl"), FAULTS, INSIDE), min_size=1, max_size=4))
    def write(self, pick, steps):
        store = self.stores[pick % 2]
        for which, way, fault, inside in steps:
            models = [model for model in store.models if model.binding][::-1][:3]
            if models:
                self.write_once(store, models[which % len(models)], way, fault, inside if way == "m" else None)

    def write_once(self, store, model, way, fault, inside):
        number = next(self.numbers)
        call = self.mapped if way == "m" else self.written
        said = store.attempt(lambda: call(store, model, number, inside or way), fault, "closed", "the fill")
        store.sealed = False
        if not model.open or inside in ("raise", "^C") or (store.destroyed and model.paths and fault not in LOSES):
            assert said
        elif fault in LOSES:
            assert said or not model.paths or (fault, way) == ("fails late", "m")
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
                wp.launch(stamp, len(out) - split, [number, split, out[split:]], device=device)
            if inside in ("raise", "^C"):
                raise RuntimeError("the fill") if inside == "raise" else KeyboardInterrupt

    def written(self, store, model, number, way):
        device, ends = store.device, [0, *itertools.accumulate([1, 1, 1] if model.sizes is None else model.sizes)]
        data = flat = wp.empty(ends[-1], wp.vec3f, device)
        self.kept.append(flat)
        delay(device, 1)
        wp.launch(stamp, len(flat), [number, 0, flat], device=device)
        if way == "l" and model.sizes is not None:
            data = [flat[a:b] if b > a else wp.empty(0, wp.vec3f, device) for a, b in itertools.pairwise(ends)]
        write_attribute_from_warp(model.binding, data, device)
        if number % 2:
            wp.launch(stamp, len(flat), [-1, 0, flat], device=device)
        else:
            self.kept.pop()

    @rule(pick=PICK, wait=st.booleans(), fault=FAULTS)
    def commit(self, pick, wait, fault):
        store, returned = self.stores[pick % 2], []
        if store.writer:
            said = store.attempt(lambda: returned.append(store.writer.commit(wait=wait)), fault or "none")
            assert said or (returned == [store.ordinal] and not (wait and store.saboteur.unreported))
            store.ordinal += store.unused is None  # a commit that raises before its seal leaves the frame open
            assert store.writer.ordinal == store.ordinal
            store.sealed = not said and fault not in LOSES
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
            store.writer = None
            for model in store.models:
                model.binding, model.open = None, False
            gc.collect()
        saboteur.interrupts = True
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
            gc.collect()
            assert not any(buffer() is not None for store in self.stores for buffer in store.buffers)


def stress(kind, world, histories):
    longer = int(os.environ.get("OVRTX_DEVICE_STRESS", 0))
    options = settings(max_examples=longer or histories, stateful_step_count=30, derandomize=not longer)
    gc.collect()
    gc.freeze()  # so that each collection looks only at what the test made
    try:
        run_state_machine_as_test(lambda: History(kind, world), settings=options)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("kind", [pytest.param("stage", marks=pytest.mark.ovstage), "renderer"])
def test_any_history_gives_right_data_or_a_clear_error(kind, device):
    stress(kind, lambda stack: (device, device), 40)


@pytest.mark.parametrize("kind", ["stage", "renderer"])
@pytest.mark.parametrize("other", [0, 1], ids=["two GPUs", "one GPU"])
def test_no_history_has_a_race(kind, other):
    def world(stack):
        devices = stack.enter_context(simulated_gpus(2)).devices
        stack.enter_context(ovrtx_doubles())
        return devices[1], devices[other]

    stress(kind, world, 40)
