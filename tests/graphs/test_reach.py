"""A change in anything that the function can reach is captured again, and no other change is."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import operator
import sys
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device.graphs import CapturedFill
from tests.graphs.test_captured import full, result, scaled
from tests.support import needs


class Holder:
    gain = 0

    def __init__(self, **values):
        vars(self).update(values)


def by_item(container, key):
    return lambda: container[key], functools.partial(operator.setitem, container, key)


def by_attribute(owner, read=lambda owner: owner.gain, name="gain"):
    return lambda: read(owner), functools.partial(setattr, owner, name)


def through_a_special_method():
    class Gain(Holder):
        def __float__(self):
            return float(self.hidden)

    return by_attribute(Gain(hidden=0), float, "hidden")


def through_a_decorator():
    holder = Holder(gain=0)

    @contextlib.contextmanager
    def gain():
        yield holder.gain

    def read():
        with gain() as value:
            return value

    return read, functools.partial(setattr, holder, "gain")


def through_a_constructor():
    holder = Holder(gain=0)

    class Settings:
        def __init__(self):
            self.value = holder.gain

    made = Settings()
    return lambda: type(made)().value, functools.partial(setattr, holder, "gain")


def through_super():
    class Base:
        def read(self):
            return self.gain

    class Derived(Base):
        def read(self):
            return super().read()

    owner = Derived()
    owner.gain = 0
    return owner.read, functools.partial(setattr, owner, "gain")


def through_a_default():
    def read(gains={"gain": 0}):  # noqa: B006
        return gains["gain"]

    return read, functools.partial(read.__defaults__[0].__setitem__, "gain")


def through_an_import():
    def read():
        from a_users_settings import gain

        return gain

    sys.modules["a_users_settings"] = module = types.ModuleType("a_users_settings")
    return read, functools.partial(setattr, module, "gain")


def through_a_comparison():
    @dataclasses.dataclass
    class Settings:
        gain: int

    now, choices = Settings(0), [Settings(1), Settings(2)]
    return lambda: 1 if now == choices[0] else 2, functools.partial(setattr, now, "gain")


def through_a_weak_reference():
    holder = Holder(gain=0)
    reference = weakref.ref(holder)
    return lambda: reference().gain, functools.partial(setattr, holder, "gain")


def through_a_class():
    kind = type("Settings", (), {"gain": 0})
    return by_attribute(kind())[0], functools.partial(setattr, kind, "gain")


def through_a_bound_method():
    gains = {}
    get = gains.get
    return lambda: get("gain"), functools.partial(gains.__setitem__, "gain")


WATCHED = {
    "NumPy": lambda: by_item(np.zeros(3), 2),
    "deque": lambda: by_item(collections.deque([0]), 0),
    "item 300 of a list": lambda: by_item([0] * 400, 300),
    "item 200 of a dict": lambda: by_item(dict.fromkeys(range(300), 0), 200),
    "UserDict": lambda: by_item(collections.UserDict(), "gain"),
    "ChainMap": lambda: by_item(collections.ChainMap({}, {"gain": 0}), "gain"),
    "OrderedDict": lambda: by_item(collections.OrderedDict(), "gain"),
    "Warp vector": lambda: by_item(wp.vec3(), 1),
    "argparse": lambda: by_attribute(argparse.Namespace()),
    "a function's attribute": lambda: by_attribute(lambda: None),
    "a module": lambda: by_attribute(types.ModuleType("settings")),
    "computed name": lambda: by_attribute(Holder(), lambda owner: getattr(owner, "GAIN".lower())),
    "constant name": lambda: by_attribute(Holder(), lambda owner: getattr(owner, "other", 0), "other"),
    "vars": lambda: by_attribute(Holder(), lambda owner: sum(vars(owner).values())),
    "attrgetter": lambda: by_attribute(Holder(), operator.attrgetter("gain")),
    "format": lambda: by_attribute(Holder(), lambda owner: "{0.gain}".format(owner)),  # noqa: UP030, UP032
    "an array's attribute": lambda: by_attribute(full(0)),
    "repr": lambda: by_attribute(SimpleNamespace(), lambda owner: int(f"{owner}"[-2])),
    **{name: make for name, make in list(globals().items()) if name.startswith("through_")},
}


@pytest.mark.parametrize("make", WATCHED.values(), ids=WATCHED)
def test_a_change_in_what_the_function_reaches_is_captured_again(make, device):
    read, change = make()
    fill = CapturedFill(lambda out: out.fill_(float(read())), device)
    for value in (1, 1, 2, 2, 1):
        change(value)
        assert result(fill) == value
    assert (fill.counts.captures, fill.counts.direct) == (2, 0)


def test_an_attribute_that_appears_or_a_method_that_is_replaced_is_seen(device):
    class Renderer(Holder):
        def read(self):
            return self.gain

    renderer = Renderer()
    fill = CapturedFill(lambda out: out.fill_(float(renderer.read())), device)
    assert result(fill) == 0
    renderer.gain = 1
    assert result(fill) == 1
    Renderer.read = lambda self: 2
    assert result(fill) == 2
    renderer.read = lambda: 3
    assert result(fill) == 3


def test_an_ordinary_renderer_replays_whatever_else_it_holds(device):
    class Renderer:
        Mode = enum.Enum("Mode", "FAST EXACT")

        def __init__(self):
            self.source, self.mode, self.frame, self.log = full(3), self.Mode.FAST, 0, logging.getLogger("renderer")
            self.lock, self.worker, self.history = threading.Lock(), threading.Thread(), [0.0] * 10**6

        def __repr__(self):
            return f"<frame {self.frame}>"

        def fill(self, out):
            with self.lock, wp.ScopedDevice(device):
                self.log.debug("filling")
                scaled(out, self.source, float(np.sqrt(4)) if self.mode is self.Mode.FAST else 1.0)

    renderer = Renderer()
    fill = CapturedFill(renderer.fill, device)
    assert [result(fill) for renderer.frame in range(4)] == [6] * 4
    assert (fill.counts.captures, fill.counts.direct) == (1, 0)


@needs("newton")
def test_a_newton_model_replays_and_an_array_that_is_replaced_in_it_is_seen(device):
    import newton

    builder = newton.ModelBuilder()
    for _ in range(4):
        builder.add_body(mass=1.0, inertia=wp.diag(wp.vec3(1.0)))
    model, fill = builder.finalize(), CapturedFill(lambda out, model: wp.copy(out, model.body_mass), device)
    assert [result(fill, model), result(fill, model)] == [1, 1]
    model.body_mass = full(2)
    assert (result(fill, model), fill.counts.captures, fill.counts.direct) == (2, 2, 0)
